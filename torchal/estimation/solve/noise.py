"""Noise of unknown size, measured from the residuals."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.plan import FitPlan, sample_rows
from torchal.estimation.tiles import fitted_outputs, information_root, linearised, new_roots
from torchal.models.likelihoods import Gaussian
from torchal.models.model import BoundModel
from torchal.numerics.linalg import gram_root, whiten


class Noise(NamedTuple):
    """Output j of data set r has the variance dispersion[r] spread[r, j]."""

    dispersion: Tensor
    spread: Tensor
    freedom: Tensor
    """The degrees of freedom of the least well measured variance, (R,)."""


def grows(model: BoundModel) -> bool:
    return isinstance(model.likelihood, Gaussian) and model.likelihood.power > 0


def differs_by_output(model: BoundModel) -> bool:
    """Whether each output has an unknown variance of its own."""
    likelihood = model.likelihood
    unknown = isinstance(likelihood, Gaussian) and likelihood.sd is None and not likelihood.shared
    return unknown and model.output_count > 1


def known_noise(y: Tensor) -> Noise:
    ones = y.new_ones(len(y))
    return Noise(ones, y.new_ones(len(y), y.shape[2]), ones * torch.inf)


def guess_noise(model: BoundModel, data: Observations) -> Noise:
    """A first guess, in the units of each output.

    It is small: with much noise, a prior can flatten the fit and leave the signal in the residuals.
    """
    if not isinstance(model.likelihood, Gaussian):
        return known_noise(data.y)
    counted = data.counted
    count = counted.sum(1, keepdim=True).clamp(min=1)
    centred = data.y - (data.y * counted).sum(1, keepdim=True) / count
    squares = centred.square() + 1e-12 * data.y.square()
    variances = (squares * counted / (count * model.likelihood.variance(data.y))).sum(1)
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
    relative = data.sharpened(1 / used.spread[:, None]) if apart else data
    outputs, parameters = _outputs_and_parameters(model, relative, theta, prior, apart)
    slope = model.likelihood.slope(outputs, data.y)
    squares = data.scaled(slope.square() / model.likelihood.information(outputs)).sum(1)
    counted = data.counted
    counts = counted.sum(1).to(squares)
    weights = counts if data.weights is None else (counted * data.weights[..., None]).sum(1)
    if not apart:
        squares, counts, weights = (sums.sum(1, True) for sums in (squares, counts, weights))
    freedom = counts - parameters
    variances = torch.where(freedom > 1e-4, squares / weights * counts / freedom, torch.nan)
    if not apart:
        return Noise(variances[:, 0], used.spread, freedom[:, 0])

    # An output that is fitted exactly must not swamp the others, nor one never measured spoil them.
    least = 1e-24 * (data.y.square() * model.likelihood.information(data.y)).mean(1) + 1e-200
    variances, absent = variances.maximum(least), counts == 0
    dispersion = variances.masked_fill(absent, 0).sum(1) / (~absent).sum(1)
    spread = variances / dispersion[:, None]
    spread = torch.where(spread.isnan(), used.spread, spread)
    return Noise(dispersion, spread, freedom.masked_fill(absent, torch.inf).amin(1))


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
        sampled = whiten(information_root(model, sample_rows(model, data), theta))
        if not sampled.null.any():  # what a sample determines, all the rows do
            return fitted_outputs(model, data.x, theta), theta.new_full((1, 1), theta.shape[1])
    outputs, roots = torch.empty_like(data.y), new_roots(theta)
    for tile in linearised(model, data, theta):
        outputs[tile.group, tile.part] = tile.outputs
        tile.absorb(roots, tile.factors())
    basis = whiten(roots if prior is None else gram_root(roots, prior)).basis
    if not apart:
        spent = (roots @ basis).square().sum((1, 2))[:, None]
        return outputs, spent.round() if prior is None else spent
    spent = torch.zeros_like(data.y[:, 0])
    for tile in linearised(model, data, theta):
        spent[tile.group] += (tile.factors() @ basis[tile.group, None]).square().sum((1, 3))
    return outputs, spent
