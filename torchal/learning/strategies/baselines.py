"""Strategies that never look at a label."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchal.design.design import Design
from torchal.design.exact.plans import ExactDesign
from torchal.learning.strategy import Batch, Plan, Setting, Strategy
from torchal.models.arrays import require_row_shape
from torchal.numerics.matching import new_rows


@dataclass(frozen=True)
class Passive(Strategy):
    """Draw every input from the population."""

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        return Plan(batch.arrivals[:, batch.labels :])


@dataclass(frozen=True)
class SpaceFilling(Strategy):
    """Cover the population evenly: scrambled Sobol points, or a stratified choice of its rows."""

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        return Plan(spread_on(setting, batch, setting.budget - batch.labels))


def spread_on(setting: Setting, batch: Batch, count: int) -> Tensor:
    """The next `count` rows of the run's space-filling sequence, past any that are labelled."""
    rows = setting.spread(batch, "space-filling", 2 * batch.labels + count)[:, batch.labels :]
    if batch.labels == 0:
        return rows
    pairs = zip(rows, batch.data.x, strict=True)
    return torch.stack([own[(~new_rows(own, x)).argsort(stable=True)[:count]] for own, x in pairs])


@dataclass(frozen=True)
class Fixed(Strategy):
    """Draw every input independently from a design, as the paper's D-optimal baseline does.

    A plan from `exact_design` is run as it stands, in random order, and again while budget remains.
    """

    design: Design

    def __post_init__(self) -> None:
        if not isinstance(self.design, Design):
            raise TypeError(f"design={self.design!r} is not valid; pass Design(points, weights).")

    def prepare(self, setting: Setting) -> None:
        row_shape = self.design.bind(setting.model).space.row_shape
        require_row_shape(setting.population.row_shape, "The population", row_shape, "the design")

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        design = self.design.bind(setting.model)
        if isinstance(design, ExactDesign):
            order = batch.streams.uniform("design", len(design.points)).argsort(1)
            slots = torch.arange(batch.labels, setting.budget, device=order.device)
            return Plan(design.points.to(order.device)[order[:, slots % len(design.points)]])
        uniform = batch.streams.uniform("design", setting.budget, design.space.uniforms_per_draw)
        weights = design.weights.to(uniform.device)
        return Plan(design.space.draw(weights[None], uniform[:, batch.labels :]))
