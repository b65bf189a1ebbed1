"""`Auto` for a network: a space-filling start, then rounds of picks by integrated variance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchal.design.greedy.picks import greedy
from torchal.design.losses import TraceCriterion
from torchal.design.spaces import Space
from torchal.estimation.evidence.layers import is_network
from torchal.estimation.fitter import as_fit, makes_ensemble
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import FitPlan
from torchal.learning.strategies.auto.stage import AutoStage
from torchal.learning.strategies.baselines import spread_on
from torchal.learning.strategy import Batch, Look, Plan, Setting, Strategy
from torchal.models.model import BoundModel
from torchal.numerics.linalg import identity_like
from torchal.numerics.matching import new_rows

_PILOT_SHARE = 1 / 3
_PILOT_PER_INPUT, _LEAST_PILOT = 10, 32
"""A large budget's pilot is the greater of these, and not its share."""
_ROUNDS = 4
"""Or more, where a round would otherwise add over half to the labels."""
_MOST_PICKS = 256
_CANDIDATES = 1024
"""For each look, and at least four for each pick. Several outputs share them."""
_LANDMARKS = 256
"""The rank to which the covariance among the candidates is kept."""


@dataclass(frozen=True)
class _NetworkLook(Look):
    picks: int

    def stage(self, model: BoundModel, data: Observations) -> AutoStage:
        return AutoStage(self.labels, as_fit(model, data, self.fits), 0.0, 0.0, self.picks)


@dataclass(frozen=True)
class NetworkAuto(Strategy):
    space: Space | None
    """Bound to the model."""

    @staticmethod
    def suits(setting: Setting) -> bool:
        model, rows = setting.model, setting.population.examples.to(setting.model.device)
        plan = FitPlan(model, setting.budget)
        has_ensemble = plan.affords_posterior and makes_ensemble(plan, rows[None], is_wary=True)
        return has_ensemble and is_network(model, rows[None])

    def footprint(self, setting: Setting) -> int:
        model = setting.model
        rows = _LANDMARKS + setting.budget * model.output_count
        return 4 * (_CANDIDATES * _LANDMARKS + rows * len(model.start))

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        most = max(_PILOT_PER_INPUT * math.prod(setting.model.row_shape), _LEAST_PILOT)
        pilot = min(math.ceil(_PILOT_SHARE * setting.budget), most)
        if batch.labels < pilot:
            return Plan(self._reachable(spread_on(setting, batch, pilot - batch.labels)))
        rounds = _ROUNDS - sum(isinstance(look, _NetworkLook) for look in batch.looks)
        even = math.ceil((setting.budget - batch.labels) / max(rounds, 1))
        count = min(even, math.ceil(batch.labels / 2), _MOST_PICKS)
        fits = setting.fitter(batch, wary=True, brief=True)(batch.data, setting.starts(batch))
        look = _NetworkLook(batch.labels, fits, count)
        return Plan(self._picks(setting, batch, fits, count), look)

    def conclude(self, setting: Setting, batch: Batch) -> tuple[Observations, Estimate]:
        return batch.data, setting.fitter(batch, wary=True)(batch.data, setting.starts(batch))

    def _picks(self, setting: Setting, batch: Batch, fits: Estimate, count: int) -> Tensor:
        """The `count` candidates whose labels would most lower the population's expected loss."""
        model, outputs = setting.model, setting.model.output_count
        size = max(_CANDIDATES // outputs, 4 * count)
        rows = drawn = setting.spread(batch, f"candidates {batch.labels}", size)
        landmarks = max(_LANDMARKS // outputs, 1)
        if self.space is not None:  # the population's own rows still say where predictions matter
            rows = torch.cat([drawn, self._reachable(drawn)], 1)
        assert fits.ensemble is not None
        factors = fits.ensemble.factors(model, batch.data, rows, landmarks)
        candidates = rows[:, -size:]
        picks = greedy(
            factors[:, -size:],
            TraceCriterion(factors[:, :size].flatten(1, 2)),
            count,
            fixed=identity_like(factors).expand(len(factors), -1, -1),
            repeats=False,
            available=torch.stack(list(map(_new, batch.data.x, candidates, [count] * len(rows)))),
        )
        return candidates[torch.arange(len(rows), device=rows.device)[:, None], picks.indices]

    def _reachable(self, rows: Tensor) -> Tensor:
        return rows if self.space is None else self.space.nearest(rows.flatten(0, 1)).view_as(rows)


def _new(x: Tensor, candidates: Tensor, count: int) -> Tensor:
    """The candidates that repeat no row, or all of them if fewer than `count` are such.

    A recorded row's label, or a simulator's, would be the same again.
    """
    new = new_rows(candidates, x)
    return new | (new.sum() < count)
