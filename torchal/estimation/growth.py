"""How the noise grows with the mean, from the likelihood of the residuals around a fit."""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torchal.estimation.log_likelihood import log_likelihood_at
from torchal.estimation.observations import Observations
from torchal.estimation.solve.noise import known_noise, noise_of
from torchal.estimation.solve.plan import FitPlan
from torchal.models.derivatives.backends import transposed_product
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.information import Information
from torchal.numerics.quadrature import product
from torchal.numerics.samplers import golden

if TYPE_CHECKING:
    from torchal.estimation.result import Fit

_MOST_ROUNDS = 12
_NODES = 9
_SHOWN, _CLEAR = 3.84 / 2, 6.63 / 2
"""Gains in log-likelihood that chance gives in 2.5% and in 0.5% of fits to even noise."""
_LEAST_SPARE = 5
"""With fewer responses beyond the parameters, chance gives far more."""
_FLOORS = math.log(0.01), math.log(3)
"""As shares of the greatest mean. A lower one would let a reading near 0 take all the weight."""


class Growth(NamedTuple):
    likelihood: Likelihood
    gain: float
    """In log-likelihood, over constant noise."""


class Scatter(NamedTuple):
    """One fit's responses around its means, under a `model` with constant noise."""

    model: BoundModel
    data: Observations
    means: Tensor

    @classmethod
    def of(cls, fit: "Fit", unbiased: bool) -> "Scatter":
        """`unbiased` gives the residuals back what their leverage took, which few rows need."""
        model, data = fit._model, fit._data.filled()
        plan = FitPlan.of(model, data)
        if has_many := plan.rows > plan.scatter_rows:
            data = data[:, (plan.rows * golden(plan.scatter_rows, model.device)).long()]
        means = fit._best.outputs(model, data.x)
        if unbiased and not has_many and (leverage := fit._leverage()) is not None:
            y = means + (data.y - means) * (1 - leverage).clamp(min=1e-3).rsqrt()
            data = replace(data, y=y.where(data.measured, data.y)).sharpened(
                (leverage < 0.99).to(y)
            )
        return cls(model.with_likelihood(_shaped(model.likelihood, 0.0, 0.0)), data, means)

    @property
    def is_one_signed(self) -> bool:
        """Whether noise may vanish at a mean of 0: no mean or reading gets there."""
        values = torch.cat([self.means[self.data.counted], self.data.y[self.data.counted]])
        return bool((values > 0).all() | (values < 0).all()) and self.data.censored is None

    def estimated(self, floor: float) -> Growth:
        """The likeliest power, with a floor too if none is stated and one is needed."""
        if floor or self.is_one_signed:
            return self._best((0, 3), None, floor, zooms=7)
        return self._best((0, 3), _FLOORS, zooms=5)

    def chosen(self, floor: float, zooms: int = 3) -> Growth:
        """The likelier of two shapes with one parameter each: a power, or a floor at power 1.

        A power above 1 is mostly chance, and would let a few faint readings take over the fit.
        """
        shapes = [] if floor else [self._best((1, 1), _FLOORS, zooms=zooms)]
        if floor or self.is_one_signed:
            shapes.append(self._best((0, 1), None, floor, zooms=zooms))
        return max(shapes, key=lambda shape: shape.gain)

    def without_the_wildest(self, theta: Tensor) -> "Scatter":
        """The others, around the means that one step from `theta` gives them alone."""
        errors = self.data.y - self.means
        sizes = self.data.scaled(errors.square())
        data = self.data.sharpened((sizes < sizes.max()).to(sizes))
        jacobian = self.model.jacobian(theta, data.x)[1]
        basis = Information.of(data.scaled_factors(jacobian).flatten(1, 2)).basis[0]
        step = transposed_product(jacobian, data.scaled(errors))[0] @ basis @ basis.T
        return Scatter(self.model, data, self.means + jacobian @ step)

    def _best(
        self,
        powers: tuple[float, float],
        floors: tuple[float, float] | None,
        floor: float = 0,
        *,
        zooms: int,
    ) -> Growth:
        """By grids that close in, within those ranges. The floors' is on a log scale."""
        size = float(self.means.abs().max())
        lowest, highest = self.means.new_tensor([powers, floors or (0, 0)]).T
        low, high, gain = lowest, highest, 0.0
        for _ in range(zooms):
            axes = [
                torch.linspace(a, b, _NODES if b > a else 1, dtype=low.dtype, device=low.device)
                for a, b in zip(low.tolist(), high.tolist(), strict=True)
            ]
            nodes = torch.cat([torch.zeros_like(low)[None], product(axes)])
            levels = size * nodes[:, 1].exp() if floors else torch.full_like(nodes[:, 1], floor)
            values = self._log_likelihoods(nodes[:, 0], levels).nan_to_num(-torch.inf)
            best = 1 + int(values[1:].argmax())
            gain, step = float(values[best] - values[0]), (high - low) / (_NODES - 1)
            low, high = (nodes[best] - step).maximum(lowest), (nodes[best] + step).minimum(highest)
        power = round(float(nodes[best, 0]), 3)
        floor = float(f"{levels[best]:.3g}") if power else 0.0
        return Growth(_shaped(self.model.likelihood, power, floor), gain)

    def _log_likelihoods(self, powers: Tensor, floors: Tensor) -> Tensor:
        """The shapes are a batch of data sets, each with its own precisions."""
        precision = (self.means.square() + floors.square()[:, None, None]) ** -powers[:, None, None]
        data = self.data[torch.zeros_like(powers, dtype=torch.long)].sharpened(precision)
        means, spent = self.means.expand_as(data.y), torch.zeros_like(powers[:, None])
        noise = noise_of(self.model, data, means, spent, known_noise(data.y))
        return log_likelihood_at(self.model, data, means, noise)


def with_growth(constant: "Fit", stated: Likelihood) -> "Fit":
    """From a fit under `constant` noise, find any shape that is left to the data, by turns."""
    if not stated.learns_power:
        return constant
    power, floor = stated.growth
    fit, choosing = constant, power == "choose"
    is_too_few = choosing and int(constant._data.counted.sum()) - constant._rank < _LEAST_SPARE
    for _ in range(_MOST_ROUNDS if constant._has_residuals and not is_too_few else 0):
        scatter = Scatter.of(fit, unbiased=choosing)
        if not (scatter.means.isfinite().all() and scatter.means.any()):
            break
        found = scatter.chosen(floor) if choosing else scatter.estimated(floor)
        if choosing and fit is constant and not found.gain > _SHOWN:
            break
        before, means = fit._model.likelihood.noise_variance(scatter.means), scatter.means
        change = (found.likelihood.noise_variance(means) / before).expand_as(means).log().std()
        if not change > (0.05 if choosing else 1e-4):
            break
        again = fit._refitted(found.likelihood)
        if not again.converged and fit.converged:
            break
        fit = again
    found_power, found_floor = fit._model.likelihood.growth
    fit = copy(fit)
    fit._growth_was_sought = True
    estimated = [found_power not in (0, 1), found_floor not in (0, floor)]
    fit._growth_parameters = sum(estimated)
    if any(estimated) and (slopes := _covariance_slopes(fit, estimated)) is not None:
        fit._uncertainty = copy(fit._uncertainty)
        fit._uncertainty.covariance = replace(fit._uncertainty.covariance, growth_slopes=slopes)
    return fit


def _covariance_slopes(fit: "Fit", estimated: list[bool]) -> Tensor | None:
    """For one error in the power or in the log floor, unless so many rows leave them no doubt."""
    model, data = fit._model, fit._data.filled()
    plan, (power, floor) = FitPlan.of(model, data), model.likelihood.growth
    if plan.rows > plan.scatter_rows or (leverage := fit._leverage()) is None:
        return None
    squares = fit._best.outputs(model, data.x)[0].square() + floor**2
    # The derivatives of each response's log variance, less the part that its sd takes up.
    terms = torch.stack([squares.log(), 2 * float(power) * floor**2 / squares], 2)[..., estimated]
    spare = ((1 - leverage).clamp(min=0) * data.measured)[0, ..., None]
    terms = (terms - (spare * terms).sum(0) / spare.sum(0)).nan_to_num(0, 0, 0)
    basis = Information.of((terms * (spare / 2).sqrt()).flatten(0, 1)[None]).basis[0]
    influences = fit._influences()
    return torch.einsum("mv,mp,mr->vpr", terms.flatten(0, 1) @ basis, influences, influences)


def growth_remarks(fit: "Fit") -> Iterator[str]:
    if fit._growth_was_sought and fit._traits.grows:
        yield f"The data chose noise that grows with the mean: {fit._model.likelihood}."
    elif fit._growth_was_sought:
        yield "The noise is taken as constant: the data do not show it growing with the mean."
    elif fit._uneven_noise is not None:
        yield (
            f"The noise clearly grows with the mean, about as in {fit._uneven_noise}, so these "
            'errors are unreliable; fit again with power="auto".'
        )


def uneven_noise(fit: "Fit") -> Likelihood | None:
    """Noise that suits a least-squares fit clearly better, and not for one wild reading's sake."""
    likelihood = fit._model.likelihood
    is_plain = not likelihood.growth[0] and likelihood.with_growth(0.0, 0.0) is not None
    if not is_plain or fit.sandwich or fit._growth_was_sought:
        return None
    if not (FitPlan(fit._model).affords_fisher and fit._has_residuals):
        return None
    scatter = Scatter.of(fit, unbiased=True)
    if not scatter.chosen(0, zooms=1).gain > _CLEAR:
        return None
    rest = scatter.without_the_wildest(fit._best.theta)
    return scatter.chosen(0).likelihood if rest.chosen(0, zooms=1).gain > _SHOWN else None


def _shaped(likelihood: Likelihood, power: float, floor: float) -> Likelihood:
    if (shaped := likelihood.with_growth(power, floor)) is None:
        raise TypeError(f"{likelihood} leaves its power to the fit; define its with_growth.")
    return shaped
