"""Noise of unknown size, measured from the residuals."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.plan import FitPlan, sample_rows, traits_of
from torchal.estimation.tiles import fitted_outputs, information_root, linearised, outputs_and_root
from torchal.models.likelihoods import Gaussian, Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram_root

_SCALE_STEPS = 200


class Noise(NamedTuple):
    """Output j of data set r has the variance dispersion[r] spread[r, j]."""

    dispersion: Tensor
    spread: Tensor
    freedom: Tensor
    """The degrees of freedom of the least well measured variance, (R,)."""

    @property
    def variances(self) -> Tensor:
        return self.dispersion[:, None] * self.spread


def grows(model: BoundModel) -> bool:
    return traits_of(model).grows


def differs_by_output(model: BoundModel) -> bool:
    """Whether each output has an unknown variance of its own."""
    likelihood = model.likelihood
    return (
        likelihood.estimates_dispersion
        and not likelihood.shares_dispersion
        and model.output_count > 1
    )


def needs_scale(model: BoundModel, data: Observations) -> bool:
    """Whether the noise's unknown size changes the loss's shape: Student's t, or censoring."""
    if not model.likelihood.estimates_dispersion:
        return False
    traits = traits_of(model)
    return data.censored is not None or (traits.is_additive and not traits.is_normal)


def with_noise(model: BoundModel, data: Observations, noise: Noise) -> Observations:
    """The data as they count under this noise, in units of its dispersion."""
    if needs_scale(model, data):
        # Normal noise takes its output's spread from the precision, just below.
        spread = 1.0 if traits_of(model).is_normal else noise.spread
        data = _with_scale(data, noise.dispersion[:, None] * spread)
    return data.sharpened(1 / noise.spread[:, None]) if differs_by_output(model) else data


def with_noise_at(model: BoundModel, data: Observations, means: Tensor) -> Observations:
    """Noise that grows, held at its size for these means. `Gaussian(1.0)` then serves."""
    return data.sharpened(1 / model.likelihood.noise_variance(means))


def held(model: BoundModel, data: Observations, theta: Tensor) -> tuple[Observations, Likelihood]:
    """Data and a likelihood whose objective is least at the fits `theta`."""
    if not (grows(model) and model.likelihood.estimates_dispersion):
        return data, model.likelihood
    return with_noise_at(model, data, fitted_outputs(model, data.x, theta)), Gaussian(1.0)


def _with_scale(data: Observations, variances: Tensor) -> Observations:
    least = 1e-15 * data.y.abs().amax(1) + 1e-100
    return replace(data, noise_scale=variances.sqrt().fmax(least)[:, None].expand_as(data.y))


def known_noise(y: Tensor) -> Noise:
    ones = y.new_ones(len(y))
    return Noise(ones, y.new_ones(len(y), y.shape[2]), ones * torch.inf)


def guess_noise(model: BoundModel, data: Observations) -> Noise:
    """A first guess: a tiny share of the variance of each output.

    With much noise, a prior can flatten the fit and leave the signal in the residuals.
    """
    traits = traits_of(model)
    if not (traits.is_normal or traits.is_additive):
        return known_noise(data.y)
    counted = data.counted
    count = counted.sum(1, keepdim=True).clamp(min=1)
    centred = data.y - (data.y * counted).sum(1, keepdim=True) / count
    squares = centred.square() + 1e-12 * data.y.square()
    variances = (squares * counted / (count * model.likelihood.noise_variance(data.y))).sum(1)
    dispersion, spread, freedom = known_noise(data.y)
    dispersion = variances.mean(1)
    if differs_by_output(model):
        spread = torch.where(variances > 0, variances / dispersion[:, None], spread)
    return Noise(1e-4 * dispersion, spread, freedom)


def measure_noise(
    model: BoundModel, data: Observations, theta: Tensor, prior: Tensor | None, used: Noise
) -> Noise:
    """Pearson's sum over the responses less the effective parameters; NaN where that is 0 / 0.

    `used` is the noise that the fit assumed, and `prior` the precision in its units.
    """
    apart = differs_by_output(model)
    relative = with_noise(model, data, used)
    outputs, spent = _outputs_and_parameters(model, relative, theta, prior, apart)
    return noise_of(model, data, outputs, spent, used)


def noise_of(
    model: BoundModel,
    data: Observations,
    outputs: Tensor,
    spent: Tensor,
    used: Noise,
    *,
    always_pays: bool = False,
) -> Noise:
    """The noise around `outputs`. The parameters `spent` on them are (R, c) or (R, 1), as it is.

    Censored data get the likeliest noise, as is usual, unless it `always_pays` for them.
    """
    apart, scaled = differs_by_output(model), needs_scale(model, data)
    if scaled:
        squares = data.scaled((data.y - outputs).square()).sum(1)
    else:
        slope = data.slope(model.likelihood, outputs)
        squares = data.scaled(slope.square() / model.likelihood.information(outputs)).sum(1)
    counted = data.counted
    counts = counted.sum(1).to(squares)
    weights = counts if data.weights is None else (counted * data.weights[..., None]).sum(1)
    if not apart:
        squares, counts, weights = (sums.sum(1, True) for sums in (squares, counts, weights))
    freedom = counts - spent
    variances = torch.where(freedom > 1e-4, squares / weights * counts / freedom, torch.nan)
    if scaled:  # the last estimate, if there is one, is the better start
        last = used.variances[:, : variances.shape[1]]
        variances = last.where(
            used.freedom.isfinite()[:, None] & (last > 0) & (variances > 0), variances
        )
    if data.censored is not None:
        censored = (counted & ~data.measured).sum(1).sum_to_size(counts.shape)
        share = counts / (weights * freedom) if always_pays else 1 / weights
        freedom = freedom - censored
        sizes = _likeliest_scale(model, data, outputs, variances, share)
        variances = sizes.where((freedom > 1e-4) | (counts == 0), torch.nan)
    elif scaled:
        variances = _likeliest_scale(model, data, outputs, variances, counts / (weights * freedom))
    if not apart:
        return Noise(variances[:, 0], used.spread, freedom[:, 0])

    # An output that is fitted exactly must not swamp the others, nor one never measured spoil them.
    least = 1e-24 * (data.y.square() * model.likelihood.information(data.y)).mean(1) + 1e-200
    variances, absent = variances.maximum(least), counts == 0
    dispersion = variances.masked_fill(absent, 0).sum(1) / (~absent).sum(1)
    spread = variances / dispersion[:, None]
    spread = torch.where(spread.isnan(), used.spread, spread)
    return Noise(dispersion, spread, freedom.masked_fill(absent, torch.inf).amin(1))


def _likeliest_scale(
    model: BoundModel, data: Observations, outputs: Tensor, variances: Tensor, share: Tensor
) -> Tensor:
    """The squared scales, (R, c) or (R, 1), at which each residual times its pull averages 1.

    A censored reading counts with what that product is expected to be. That gives the step of the
    EM algorithm, which the secant rule lengthens.
    """
    errors, censored = outputs - data.y, (data.counted & ~data.measured).to(outputs)
    if data.weights is not None:
        censored = censored * data.weights[..., None]
    unseen = censored.sum(1).sum_to_size(share.shape)
    step = before = torch.zeros_like(variances)
    for _ in range(_SCALE_STEPS):
        pulls = _with_scale(data, variances).slope(model.likelihood, outputs)
        seen = data.scaled(pulls * errors).sum(1).sum_to_size(share.shape)
        gap = (share * (seen / variances + unseen)).log().nan_to_num(0, 0, 0)
        step = gap * (step / (before - gap)).nan_to_num(1, 1, 1).clamp(1, 10)
        variances, before = variances * step.exp(), gap
        if not (step.abs() > 1e-8).any():
            break
    return variances


def _outputs_and_parameters(
    model: BoundModel, data: Observations, theta: Tensor, prior: Tensor | None, apart: bool
) -> tuple[Tensor, Tensor]:
    """The outputs, and the parameters spent on each of them, (R, c), or on all, (R, 1)."""
    if not FitPlan(model).affords_fisher:
        # A large network's count is out of reach; take at most half the responses.
        counts = data.counted.sum(1) if apart else data.counted.sum((1, 2))[:, None]
        spent = (counts.to(theta) / 2).clamp(max=theta.shape[1] / counts.shape[1])
        return fitted_outputs(model, data.x, theta), spent
    if FitPlan.of(model, data).has_many_rows and prior is None and not apart:
        sampled = Information.from_root(information_root(model, sample_rows(model, data), theta))
        if not sampled.null.any():  # what a sample determines, all the rows do
            return fitted_outputs(model, data.x, theta), theta.new_full((1, 1), theta.shape[1])
    outputs, roots = outputs_and_root(model, data, theta)
    basis = Information.from_root(roots if prior is None else gram_root(roots, prior)).basis
    if not apart:
        spent = (roots @ basis).square().sum((1, 2))[:, None]
        return outputs, spent.round() if prior is None else spent
    spent = torch.zeros_like(data.y[:, 0])
    for tile in linearised(model, data, theta):
        spent[tile.group] += (tile.factors() @ basis[tile.group, None]).square().sum((1, 3))
    return outputs, spent
