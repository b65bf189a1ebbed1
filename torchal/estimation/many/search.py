"""The best fit of each of many data sets, without paying for `fit`'s restarts where none helps.

A few sets get the whole search. If a single start does as well on them, all get that, and the
whole search only where their fit then fails, leaves room for another, or stands out from the rest.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.compiled.choice import repeated
from torchal.estimation.diagnostics.doubts import responses, unexplained_share
from torchal.estimation.diagnostics.residuals import is_exact
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import ADRIFT, Estimate
from torchal.estimation.solve.pipeline import estimate, from_starts
from torchal.estimation.solve.plan import FitPlan
from torchal.estimation.solve.refinement import with_starting_signs
from torchal.estimation.solve.starts import amplitudes_solved, starting_points
from torchal.estimation.uncertainty.covariance import covariance
from torchal.models.model import BoundModel
from torchal.numerics.chunks import memory_budget, slices, tile_size
from torchal.numerics.optimiser.lbfgs import LBFGS, Status
from torchal.numerics.samplers import golden
from torchal.numerics.streams import SharedStreams

_FEW, _PILOT = 500, 64
"""So few sets all get the whole search in about the time that a pilot would save."""
_BRIEF = 100
"""A search that needs more iterations is left to the whole one."""
_ROUGH, _NEAR_ENOUGH = 1e-6, 1e-12
"""Tolerances that leave an estimate about 1e-2 and 1e-5 of its error short."""
_SLIGHT = 0.01
"""A gain in log-likelihood that moves no estimate by more than a seventh of its error."""
_UNUSUAL = 3 * 1.48
"""Three sds, in median absolute deviations."""
_ROOMY = 0.1
"""A better fit is within twice the residuals of this one. So if they hold less than this share of
y's variance, it draws much the same curve, whatever the noise of the other sets."""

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
        restarts = FitPlan.of(self.model, data).restarts if self.restarts is None else self.restarts
        may_save = self.restarts is None and restarts and not self.model.is_linear
        if may_save and len(numbers) > _FEW:
            brief = replace(self, max_iterations=min(self.max_iterations, _BRIEF))
            pilot = data[(len(numbers) * golden(_PILOT, numbers.device)).long()]
            with _as_large_as(len(numbers), _PILOT * restarts):
                best = brief._from_restarts(pilot, restarts, _ROUGH)
            with _as_large_as(len(numbers), _PILOT):
                route = brief._as_good(pilot, best, shares_x=data.x.stride(0) == 0)
            if route is not None and _converged(best).any():
                usual = best.theta[_converged(best)]
                for part in self._chunks(data, 2):
                    yield (quick := Solved(numbers[part], data[part], route(data[part])))
                    yield from self._mended(quick, usual, restarts)
                return
        for part in self._chunks(data, restarts + 2):
            yield Solved(numbers[part], data[part], self._from_restarts(data[part], restarts))

    def _mended(self, quick: Solved, usual: Tensor, restarts: int) -> Iterator[Solved]:
        """The whole search for doubtful fits, and for those unlike the `usual` estimates."""
        is_unlike = _is_unlike(usual, quick.fits.theta)
        (doubtful,) = torch.where(_stands_out(self.model, quick.data, quick.fits) | is_unlike)
        for part in self._chunks(quick.data[doubtful], restarts + 2):
            sets = doubtful[part]
            data, before = quick.data[sets], quick.fits.select(sets)
            with _as_large_as(len(quick.numbers), len(sets) * restarts):
                again = self._from_restarts(data, restarts)
            stays = _converged(before) & self._beats(data, before, again) & (again.status != ADRIFT)
            (new,) = torch.where(~stays)
            if len(new):
                yield Solved(quick.numbers[sets[new]], data[new], again.select(new))

    def _as_good(self, pilot: Observations, best: Estimate, shares_x: bool) -> Route | None:
        """The cheapest route that settles nowhere but at `best`, and seldom fails."""
        model, settled = self.model, _converged(best)
        errors = covariance(model, pilot, best).of_parameters()
        # From a degenerate fit, such as one whose two rates are equal, a search may go either way.
        is_vague = (errors > best.theta.abs()) & (errors > 10 * errors.median(0).values)
        sound = settled & ~is_vague.any(1)
        for route in self._routes(pilot[sound], best.select(sound), shares_x):
            fits = route(pilot)
            # An optimum as good may be another one: two rates swapped, or a phase a turn away.
            is_elsewhere = ((fits.theta - best.theta).abs() > errors / 2).any(1)
            is_misled = _converged(fits) & settled & (self._beats(pilot, best, fits) | is_elsewhere)
            if not is_misled.any() and 4 * (settled & ~_converged(fits)).sum() <= _PILOT:
                return route
        return None

    def _routes(self, known: Observations, fits: Estimate, shares_x: bool) -> Iterator[Route]:
        """From the most like of the `known` sets' fits, from their median, or from the module."""
        if len(fits.theta) > 1 and shares_x:
            yield lambda data: self._from_one(data, fits.theta[_most_like(known.y, data.y)])
        if len(fits.theta):
            yield lambda data: self._from_one(data, fits.theta.median(0).values, rescaled=True)
        if FitPlan(self.model).model_starts_itself:  # which costs more than the fit does
            yield lambda data: self._from_restarts(data, 0)
        else:
            yield lambda data: self._from_one(data, self.model.start, rescaled=True)

    def _from_restarts(self, data: Observations, restarts: int, tolerance: float = 0) -> Estimate:
        """Each set has the starts that `fit` would give it."""
        model = self.model
        streams = SharedStreams(self.seed, range(len(data.y)), model.device)
        starts = starting_points(model, data, streams, restarts, "starts", thorough=True)
        solver = FitPlan.of(model, data).precise_solver(starts.shape[1], self.max_iterations)
        solver = replace(solver, tolerance=max(solver.tolerance, tolerance))
        return with_starting_signs(model, data, estimate(model, data, starts, solver=solver))

    def _from_one(self, data: Observations, theta: Tensor, *, rescaled: bool = False) -> Estimate:
        model, starts = self.model.without_data_start(), theta.expand(len(data.y), -1)[:, None]
        solved = amplitudes_solved(model, data, starts) if rescaled else None
        solver = LBFGS(_NEAR_ENOUGH, self.max_iterations, damping=1e-5)
        # A fit that finds nothing leaves room for another, so the whole search will judge it.
        fits = from_starts(model, data.filled(), starts if solved is None else solved, None, solver)
        return with_starting_signs(model, data, fits)

    def _beats(self, data: Observations, fits: Estimate, others: Estimate) -> Tensor:
        is_close = others.objective - fits.objective <= _SLIGHT * fits.dispersion
        return ~(is_close | is_exact(self.model, data, others))

    def _chunks(self, data: Observations, starts: int) -> list[slice]:
        count, length, outputs = data.y.shape
        size = len(self.model.start)
        each = 16 * length * outputs + starts * size * (64 + 8 * size)
        return slices(count, memory_budget(self.model.device) // each)


def _as_large_as(whole: int, searches: int) -> AbstractContextManager[None]:
    """A few searches may as well run the code that is generated for the `whole` number anyway."""
    return repeated(max(whole // searches, 1))


def _converged(fits: Estimate) -> Tensor:
    return fits.status == Status.CONVERGED


def _is_unlike(usual: Tensor, theta: Tensor) -> Tensor:
    """Which estimates break an order that the `usual` ones keep, or are well outside their range.

    A fit that misses a small feature shrinks its height to nothing, or sends it far away.
    """
    low, high = usual.aminmax(dim=0)
    is_outside = (theta < low - low.abs() / 2) | (theta > high + high.abs() / 2)
    return is_outside.any(1) | (_order(usual).all(0) > _order(theta)).any((1, 2))


def _order(theta: Tensor) -> Tensor:
    """Which parameters are about as large as which, or larger, (R, P, P). Twins swap in that."""
    return theta[:, :, None] >= (theta - 0.02 * theta.abs())[:, None]


def _most_like(known: Tensor, y: Tensor) -> Tensor:
    """For each set's responses, the nearest `known` ones but its own: a trial must be fair."""
    known = known.flatten(1).nan_to_num()
    centre = known.median(0).values
    known, nearest = known - centre, []
    for part in y.flatten(1).split(max(tile_size(y.device) // max(known.shape), 1)):
        part = part.nan_to_num().sub_(centre)
        itself = (1e-9 - 1) * torch.linalg.vector_norm(part, dim=1, keepdim=True).square()
        distances = torch.addmm(known.square().sum(1), part, known.T, alpha=-2)
        nearest.append(distances.masked_fill_(distances <= itself, torch.inf).min(1).indices)
    return torch.cat(nearest)


def _stands_out(model: BoundModel, data: Observations, fits: Estimate) -> Tensor:
    """The fits, (R,), that failed, or whose residuals are large, or unusually large or smooth."""
    data, parts = data.filled(), []
    for group in slices(len(data.y), tile_size(model.device) // data.y[0].numel()):
        own, found = data[group], fits.select(group)
        errors = own.y - model.likelihood.mean(found.outputs(model, own.x))
        share, size = unexplained_share(own, errors), found.objective / responses(own)
        parts.append(torch.stack([size.log(), share.log(), _smoothness(own, errors)]))
    signs = torch.cat(parts, 1)
    offsets = signs - signs.nanmedian(1, keepdim=True).values
    is_unusual = (offsets > _UNUSUAL * offsets.abs().nanmedian(1, keepdim=True).values).any(0)
    is_unusual |= signs[1].exp() > _ROOMY
    (unusual,) = torch.where(is_unusual)
    is_unusual[unusual] = ~is_exact(model, data[unusual], fits.select(unusual))
    return ~_converged(fits) | is_unusual


def _smoothness(data: Observations, errors: Tensor) -> Tensor:
    """The correlation, (R,), between the errors of neighbours along the first input."""
    errors = data.scaled_factors(errors[..., None])[..., 0]
    first = data.x.flatten(2)[: 1 if data.x.stride(0) == 0 else None, :, :1]
    errors = errors.gather(1, first.argsort(dim=1, stable=True).expand_as(errors))
    return (errors[:, 1:] * errors[:, :-1]).sum((1, 2)) / errors.square().sum((1, 2))
