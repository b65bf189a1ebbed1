"""The steps that theta and the groups' effects take together, while the variances change."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.groups.effects import Linearisation, Marginal
from torchal.estimation.groups.model import GroupedModel
from torchal.estimation.observations import Observations
from torchal.numerics.optimiser.lbfgs import LBFGS, Status

_SEARCH = LBFGS(1e-8, max_iterations=15)
_MOST_FAILURES = 5
_ASTRAY = 2.0
"""In nats for each group. The alternation's answer is far closer than this to Laplace's."""


class Point(NamedTuple):
    theta: Tensor
    effects: Tensor
    expansion: tuple[Tensor, Tensor, Tensor]
    """The outputs, and their derivatives in theta and in the effects."""


class Path:
    """Each step lowers the penalised objective, and is Newton's if that one does.

    That objective leaves out Laplace's price for effects that the data pin down. So it can fall all
    the way to a curve that is a step, on which the slightest effects follow the noise. A path that
    clearly loses likelihood goes back to its best theta, and holds it.
    """

    def __init__(self, model: GroupedModel, data: Observations, theta: Tensor) -> None:
        self._model, self._x = model, data.x
        self.here = self._best = self._at(theta, model.effects)
        self._is_held, self._failures = False, 0
        self._lost = 0.0
        """The log-likelihood lost since the best point."""

    @property
    def has_failed(self) -> bool:
        return self._failures >= _MOST_FAILURES

    def step(
        self, marginal: Marginal, local: Linearisation, shift: Tensor, effects: Tensor
    ) -> Tensor:
        """From `here`, whose linearisation is `local`, try that step; give the objective."""
        before = marginal.penalised(*self.here[:2], local.losses.sum(1))
        there = self._at(self._model.shifted(self.here.theta, shift), effects)
        after, value = self._judged(marginal, there)
        is_allowed = self._model.limits.contain(there.theta).all()
        if self._is_held or not (is_allowed & (value <= before + 1e-9 * before.abs())):
            there = self._searched(marginal)
            after, value = self._judged(marginal, there)
        if not value.isfinite():
            self._failures = _MOST_FAILURES
            return before
        price = marginal.log_volume(after) - marginal.log_volume(local)
        self.here, self._lost = there, max(self._lost + float(value - before + price), 0.0)
        if not self._lost:
            self._best = there
        elif self._lost > _ASTRAY * len(self._model.labels) and not self._is_held:
            self.here, self._is_held = self._best, True
        return value

    def _at(self, theta: Tensor, effects: Tensor) -> Point:
        return Point(theta, effects, self._model.with_effects(effects).linearised(theta, self._x))

    def _judged(self, marginal: Marginal, point: Point) -> tuple[Linearisation, Tensor]:
        local = marginal.weighed(*point.expansion)
        return local, marginal.penalised(point.theta, point.effects, local.losses.sum(1))

    def _searched(self, marginal: Marginal) -> Point:
        model, theta = self._model, self.here.theta
        if self._is_held:
            marginal(theta, torch.zeros_like(marginal.groups[:1]), False)
        else:
            minimum = _SEARCH.minimize(
                marginal, theta, box=model.limits if model.is_bounded else None
            )
            theta = minimum.point
            self._failures += int(minimum.status != Status.CONVERGED)
        return self._at(theta, marginal.effects)
