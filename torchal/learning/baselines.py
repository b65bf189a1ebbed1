"""Strategies that never look at a label."""

from dataclasses import dataclass

from torchal.design.design import Design
from torchal.design.spaces import Points
from torchal.learning.strategy import Batch, Plan, Setting, Strategy
from torchal.models.data import require_row_shape
from torchal.models.population import Population


@dataclass(frozen=True)
class Passive(Strategy):
    """Draw every input from the population."""

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        return Plan(batch.arrivals[:, batch.labels :])


@dataclass(frozen=True)
class Fixed(Strategy):
    """Draw every input independently from a design, as the paper's D-optimal baseline does."""

    design: Design

    def __post_init__(self) -> None:
        if not isinstance(self.design, Design):
            raise TypeError(f"design={self.design!r} is not valid; pass Design(points, weights).")

    def check(self, population: Population, budget: int) -> None:
        row_shape = self.design.points.shape[1:]
        require_row_shape(population.row_shape, "The population", row_shape, "the design")

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        uniform = batch.streams.uniform("design", setting.budget, 1)[:, batch.labels :]
        weights = self.design.weights.to(uniform.device)
        return Plan(Points(self.design.points).draw(weights[None], uniform))
