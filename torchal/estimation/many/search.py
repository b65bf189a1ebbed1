"""The best fit of each of many data sets, without paying for `fit`'s restarts where none helps.

A few sets get the whole search. If a single start does as well on them, the others get that, and
the whole search again only where their fit fails or stands out from the rest.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.diagnostics.residuals import is_exact
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.solve.plan import FitPlan
from torchal.estimation.solve.refinement import with_starting_signs
from torchal.estimation.solve.starts import amplitudes_solved, starting_points
from torchal.models.model import BoundModel
from torchal.numerics.chunks import memory_budget, slices
from torchal.numerics.optimiser.lbfgs import LBFGS, Status
from torchal.numerics.samplers import golden
from torchal.numerics.streams import SharedStreams

_PILOT = 64
_NEAR_ENOUGH = 1e-12
"""This leaves an estimate about 1e-5 of its error short."""
_SLIGHT = 0.01
"""A gain in log-likelihood that moves no estimate by more than a seventh of its error."""
_UNUSUAL = 3 * 1.48
"""Three sds, in median absolute deviations."""

Route = Callable[[Observations], Estimate]


class Solved(NamedTuple):
    """The fits of some data sets. They replace any that came before."""

    numbers: Tensor
    data: Observations
    fits: Estimate


@dataclass(frozen=True)
class Search:
    model: BoundModel
    restarts: int | None
    seed: int
    max_iterations: int

    def __call__(self, numbers: Tensor, data: Observations) -> Iterator[Solved]:
        for found in self._searched(numbers, data):
            yield found._replace(fits=with_starting_signs(self.model, found.data, found.fits))

    def _searched(self, numbers: Tensor, data: Observations) -> Iterator[Solved]:
        plan = FitPlan.of(self.model, data)
        restarts = plan.restarts if self.restarts is None else self.restarts

        def whole(data: Observations) -> Estimate:
            return self._from_restarts(data, restarts)

        quick = None
        may_save = self.restarts is None and restarts and not self.model.is_linear
        if may_save and len(numbers) > 2 * _PILOT:
            chosen = (len(numbers) * golden(_PILOT, numbers.device)).long()
            quick = self._as_good(data[chosen], whole(data[chosen]))
        if quick is None:
            for part in self._chunks(data, restarts + 2):
                yield Solved(numbers[part], data[part], whole(data[part]))
            return
        for part in self._chunks(data, 2):
            first = Solved(numbers[part], data[part], quick(data[part]))
            yield first
            (doubtful,) = torch.where(_stands_out(self.model, first.data, first.fits))
            for few in self._chunks(first.data[doubtful], restarts + 2):
                own, before = first.data[doubtful[few]], first.fits.select(doubtful[few])
                again = whole(own)
                is_kept = _converged(before) & self._beats(own, before, again)
                (new,) = torch.where(~is_kept)
                if len(new):
                    yield Solved(first.numbers[doubtful[few][new]], own[new], again.select(new))

    def _as_good(self, pilot: Observations, best: Estimate) -> Route | None:
        """The cheapest route that settles nowhere worse than `best`, and seldom fails."""
        routes: list[Route] = []
        if (settled := _converged(best)).any():
            routes.append(partial(self._from_one, best.theta[settled].median(0).values))
        if FitPlan(self.model).model_starts_itself:  # which costs more than the fit does
            routes.append(partial(self._from_restarts, restarts=0))
        else:
            routes.append(partial(self._from_one, self.model.start))
        for route in routes:
            fits = route(pilot)
            is_misled = _converged(fits) & _converged(best) & self._beats(pilot, best, fits)
            if not is_misled.any() and 4 * (_converged(best) & ~_converged(fits)).sum() <= _PILOT:
                return route
        return None

    def _from_restarts(self, data: Observations, restarts: int) -> Estimate:
        """Each set has the starts that `fit` would give it."""
        model = self.model
        streams = SharedStreams(self.seed, range(len(data.y)), model.device)
        starts = starting_points(model, data, streams, restarts, "starts", thorough=True)
        solver = FitPlan.of(model, data).precise_solver(starts.shape[1], self.max_iterations)
        return estimate(model, data, starts, solver=solver)

    def _from_one(self, theta: Tensor, data: Observations) -> Estimate:
        model, starts = self.model.without_data_start(), theta.expand(len(data.y), 1, -1)
        solved = amplitudes_solved(model, data, starts)
        # One that needs longer will have the whole search anyway.
        solver = LBFGS(_NEAR_ENOUGH, min(self.max_iterations, 100))
        return estimate(model, data, starts if solved is None else solved, solver=solver)

    def _beats(self, data: Observations, fits: Estimate, others: Estimate) -> Tensor:
        is_close = others.objective - fits.objective <= _SLIGHT * fits.dispersion
        return ~(is_close | is_exact(self.model, data, others))

    def _chunks(self, data: Observations, starts: int) -> list[slice]:
        count, length, outputs = data.y.shape
        size = len(self.model.start)
        each = 16 * length * outputs + starts * size * (64 + 8 * size)
        return slices(count, memory_budget(self.model.device) // each)


def _converged(fits: Estimate) -> Tensor:
    return fits.status == Status.CONVERGED


def _stands_out(model: BoundModel, data: Observations, fits: Estimate) -> Tensor:
    """The fits, (R,), that failed, or whose residuals are unusually large or smooth."""
    data = data.filled()
    weights = data.scaled(torch.ones_like(data.y))
    errors = (data.y - model.likelihood.mean(fits.outputs(model, data.x))) * weights.sqrt()
    centre = (weights * data.y).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    squares, total = errors.square().sum((1, 2)), (weights * (data.y - centre) ** 2).sum((1, 2))
    first = data.x.flatten(2)[: 1 if data.x.stride(0) == 0 else None, :, :1]
    errors = errors.take_along_dim(first.argsort(dim=1, stable=True), 1)
    smoothness = (errors[:, 1:] * errors[:, :-1]).sum((1, 2)) / squares
    size = fits.objective / data.counted.sum((1, 2))
    signs = torch.stack([size.log(), (squares / total).log(), smoothness])
    signs = signs - signs.nanmedian(1, keepdim=True).values
    is_unusual = (signs > _UNUSUAL * signs.abs().nanmedian(1, keepdim=True).values).any(0)
    return ~_converged(fits) | (is_unusual & ~is_exact(model, data, fits))
