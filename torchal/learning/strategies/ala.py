"""Kanamori's active learning algorithms: one rule, with one look (ALA) or two (ALA2).

At a look after t of T labels, a replicate fits its pilot and solves eq. 3.2 for the population's
share w and the cell weights xi. It closes if w < t/T or the look is the last. From then on, slots
before its switch, max(t, round(wT)), come from the population, and the rest from xi.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchal.design.identifiability import require_centred_if_linear
from torchal.design.losses import TraceCriterion
from torchal.design.spaces import Space, require_space
from torchal.design.weights.solver import OptimalWeights, optimal_weights
from torchal.estimation.fitter import as_fit
from torchal.estimation.observations import Observations
from torchal.learning.strategy import Batch, Look, Plan, Setting, Stage, Strategy
from torchal.models.arrays import require_count
from torchal.models.model import BoundModel
from torchal.numerics.information import compress
from torchal.numerics.linalg import gram_root


@dataclass(frozen=True)
class PilotStage(Stage):
    """What a look of ALA or ALA2 estimated and decided."""

    share: float
    """w: the share of the whole budget that should come from the population."""
    weights: Tensor | None
    """xi: each bin's or point's probability. None where w is 1, which leaves it undefined."""
    trace: float
    """Eq. 3.2 at its optimum: the pilot's forecast of 2T times the risk."""
    efficiency: float
    """A proved lower bound on the optimal trace over this one."""
    switch: int | None
    """How many labels come from the population in all, or None if a later look decides."""


@dataclass(frozen=True)
class _PilotLook(Look):
    optimum: OptimalWeights
    """Of the replicates that were still open, as are the `fits`."""
    estimates: Tensor
    """Every replicate's latest, (R, P)."""
    undecided: Tensor
    weights: Tensor
    """Every replicate's (1 - w) xi, (R, K)."""
    switch: Tensor
    closed: Tensor

    @property
    def theta(self) -> Tensor:
        return self.estimates

    @property
    def failed(self) -> Tensor:
        return self.undecided

    def stage(self, model: BoundModel, data: Observations) -> PilotStage:
        weights = self.weights[0]
        return PilotStage(
            self.labels,
            as_fit(model, data, self.fits),
            share=float(self.optimum.weights[0, -1]),
            weights=weights / weights.sum() if weights.any() else None,
            trace=float(self.optimum.value),
            efficiency=float(self.optimum.efficiency),
            switch=int(self.switch) if self.closed else None,
        )


def optimal_mixture(
    population_root: Tensor, cell_factors: Tensor, node_weights: Tensor, fixed: Tensor
) -> OptimalWeights:
    """Solve eq. 3.2, as an I-optimal design in which the population is one more cell, the last.

    `population_root`, (R, P, P), is a root of G. `cell_factors`, (R, K q, c, P), are taken at the
    nodes of a space. `fixed`, (R, m, P), is a root of what is known already, per label.
    """
    cells = cell_factors.unflatten(1, (-1, len(node_weights))) * node_weights[:, None, None].sqrt()
    return optimal_weights(
        cells.flatten(2, 3),
        TraceCriterion(population_root),
        extra=population_root,
        fixed=fixed if fixed.any() else None,
    )


@dataclass(frozen=True)
class _TwoStage(Strategy):
    space: Space

    def __post_init__(self) -> None:
        require_space(self.space)
        for name, labels in self._sizes_given.items():
            require_count(labels, name)

    @property
    def _sizes_given(self) -> dict[str, int]:
        return {
            name: size for name, size in vars(self).items() if name != "space" and size is not None
        }

    @property
    def least_budget(self) -> int:
        return max(self._sizes_given.values(), default=1)

    @abstractmethod
    def pilots(self, setting: Setting) -> list[int]:
        """The number of labels at each look."""

    def prepare(self, setting: Setting) -> None:
        setting.require_dense(type(self).__name__)
        require_centred_if_linear(
            setting.model, setting.bind(self.space).cells(setting.model.device)[0].flatten(0, 1)
        )
        budget = setting.budget
        for name, labels in self._sizes_given.items():
            if labels > budget:
                raise ValueError(
                    f"{name}={labels} is above budget={budget}; lower it or raise the budget."
                )

    def footprint(self, setting: Setting) -> int:
        nodes = setting.bind(self.space).cells()[0].shape[:2].numel()
        width = len(setting.model.start) * setting.model.output_count
        return 4 * width * (nodes + max(self.pilots(setting)))

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        # Labels that were given say nothing of the population, so the pilot comes on top of them.
        own = replace(setting, budget=setting.budget - batch.given)
        ends = (batch.given + min(labels, own.budget) for labels in self.pilots(own))
        ahead = [labels for labels in ends if labels > batch.labels]
        if batch.labels == batch.given:
            return Plan(batch.arrivals[:, batch.labels : ahead[0]])
        look = self._look(setting, batch, is_last=not ahead)
        slots = slice(batch.labels, setting.budget if look.closed.all() else ahead[0])
        space = setting.bind(self.space)
        uniform = batch.streams.uniform("design", setting.budget, space.uniforms_per_draw)
        inputs = space.draw(look.weights, uniform[:, slots])
        numbers = torch.arange(slots.start, slots.stop, device=inputs.device)
        early = (numbers < look.switch[:, None]).view(*inputs.shape[:2], *[1] * (inputs.ndim - 2))
        return Plan(torch.where(early, batch.arrivals[:, slots], inputs), look)

    def _look(self, setting: Setting, batch: Batch, is_last: bool) -> _PilotLook:
        model, given = setting.model, batch.given
        budget, labels = setting.budget - given, batch.labels - given
        earlier = next((look for look in batch.looks if isinstance(look, _PilotLook)), None)
        data, starts = batch.data, setting.starts(batch)
        if earlier is not None:
            (still_open,) = torch.where(~earlier.closed)
            data, starts = data[still_open], starts[still_open]

        fits = setting.fitter(batch, brief=True)(data, starts)
        nodes, node_weights = setting.bind(self.space).cells(model.device)
        known, drawn = fits.factors(model, data.x).split([given, labels], 1)
        prior = torch.diag_embed(fits.prior_precision(model).sqrt())
        optimum = optimal_mixture(
            gram_root(drawn.flatten(1, 2)) / labels**0.5,
            fits.factors(model, nodes.flatten(0, 1)[None]),
            node_weights,
            compress(torch.cat([known.flatten(1, 2), prior], 1)) / budget**0.5,
        )
        share = optimum.weights[:, -1]
        closed = (share < labels / budget) | is_last
        switch = torch.where(closed, (share * budget).round().clamp(min=labels), budget).long()
        decided = {
            "estimates": fits.theta,
            "undecided": ~(optimum.value + fits.objective).isfinite(),
            "weights": optimum.weights[:, :-1],
            "switch": given + switch,
            "closed": closed,
        }
        if earlier is not None:  # replicates that closed then keep what they decided
            decided = {
                name: getattr(earlier, name).index_copy(0, still_open, new)
                for name, new in decided.items()
            }
        return _PilotLook(labels=batch.labels, fits=fits, optimum=optimum, **decided)


@dataclass(frozen=True)
class ALA(_TwoStage):
    """ALA(t): draw `pilot` = t inputs from the population, then plan the rest over `space`.

    For d parameters the default is 1.5 sqrt(dT), and at most half the budget T.
    """

    pilot: int | None = None

    def pilots(self, setting: Setting) -> list[int]:
        return [self.pilot or _default_pilot(setting, 1.5, 0.5)]


@dataclass(frozen=True)
class ALA2(_TwoStage):
    """ALA2(t1, t2): as ALA(t1), but if the plan needs more of the population, look again at t2.

    The defaults, sqrt(d) T^0.5 and sqrt(d) T^0.6, are the paper's own for its cubic.
    """

    t1: int | None = None
    t2: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.t1 and self.t2 and self.t1 > self.t2:
            raise ValueError(f"t1={self.t1} is above t2={self.t2}; the first look comes first.")

    def pilots(self, setting: Setting) -> list[int]:
        second = self.t2 or max(_default_pilot(setting, 1, 0.6), self.t1 or 0)
        return [self.t1 or min(_default_pilot(setting, 1, 0.5), second), second]


def _default_pilot(setting: Setting, factor: float, power: float) -> int:
    labels = round(factor * len(setting.model.start) ** 0.5 * setting.budget**power)
    return max(1, min(labels, setting.budget // 2))
