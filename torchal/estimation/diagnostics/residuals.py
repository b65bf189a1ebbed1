"""Residuals on a common scale, and the outliers among them."""

import scipy
import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import traits_of
from torchal.estimation.tiles import linearised
from torchal.estimation.uncertainty.levels import critical_value
from torchal.models.model import BoundModel
from torchal.numerics.chunks import halving_tiles


def pearson(model: BoundModel, data: Observations, fits: Estimate) -> Tensor:
    """Residuals over their sd, (R, n, c), whatever their weights; 0 for a missing output."""
    outputs, likelihood = fits.outputs(model, data.x), model.likelihood
    data, traits = fits.weighed(model, data), traits_of(model)
    if traits.is_normal:
        errors = data.y - outputs
        if data.censored is not None:  # the error to be expected, given the side that it fell on
            expected = -data.slope(likelihood, outputs) * likelihood.noise_variance(outputs)
            errors = errors.where(data.censored == 0, expected)
        residuals = errors / likelihood.noise_variance(outputs).sqrt()
    else:
        variance = likelihood.mean(outputs) if traits.is_choice else likelihood.information(outputs)
        residuals = -data.slope(likelihood, outputs) / variance.clamp(min=1e-300).sqrt()
    return _in_noise_units(residuals, data, fits)


@halving_tiles
def leverages(model: BoundModel, data: Observations, fits: Estimate, whitener: Tensor) -> Tensor:
    """How far each response, (R, n, c), pulls its own fitted value."""
    leverage = torch.zeros_like(data.y)
    for tile in linearised(model, fits.weighed(model, data), fits.theta):
        whitened = tile.factors() @ whitener[tile.group, None]
        leverage[tile.group, tile.part] = whitened.square().sum(3)
    return leverage


def studentised(
    model: BoundModel, data: Observations, fits: Estimate, leverage: Tensor | None
) -> Tensor:
    """Residuals that are about N(0, 1) at any leverage, (R, n, c); NaN where none can be told.

    Counts get deviance residuals, whose tails are far nearer to normal than Pearson's, and a class
    gets one for the whole row. Without each response's `leverage`, (R, n, c), that is ignored.
    """
    weighed, likelihood = fits.weighed(model, data), model.likelihood
    counted = weighed.counted
    leverage = torch.zeros_like(data.y) if leverage is None else leverage
    traits = traits_of(model)
    if traits.is_normal:
        residuals = pearson(model, data, fits)
    else:
        outputs = fits.outputs(model, data.x)
        deviance = 2 * weighed.loss(likelihood, outputs)
        sign = (weighed.y - likelihood.mean(outputs)).sign()
        if data.censored is not None:
            sign = sign.where(data.censored == 0, data.censored)
        if traits.is_choice:
            deviance, leverage = deviance.sum(2, keepdim=True), leverage.amax(2, keepdim=True)
            sign, counted = torch.ones_like(deviance), counted[..., :1]
        residuals = _in_noise_units(sign * deviance.clamp(min=0).sqrt(), weighed, fits)
    return (residuals / (1 - leverage).sqrt()).masked_fill(
        ~counted | (leverage > 1 - 1e-8), torch.nan
    )


def outlying(residuals: Tensor, freedom: float, level: float) -> Tensor:
    """Which rows of studentised `residuals`, (n, c), fail Bonferroni's test at `level`."""
    if freedom <= 1:
        return torch.zeros_like(residuals[:, 0], dtype=torch.bool)
    # Judge each residual by the sd of the others, which it cannot inflate.
    others = (1 - residuals.square() / freedom).clamp(min=0) / (1 - 1 / freedom)
    tested = max(int(residuals.isfinite().sum()), 1)
    reach = critical_value(1 - level / tested, freedom - 1)
    return (residuals.abs() > reach * others.sqrt()).any(1)


def overdispersion(model: BoundModel, data: Observations, fit: Estimate, rank: int) -> float | None:
    """One fit's Pearson statistic over its degrees of freedom, if it has any."""
    data = data.filled()
    counted = data.counted
    spare = int(counted.sum()) - rank
    if traits_of(model).is_choice:  # a row of class shares sums to 1
        spare -= int(counted.any(2).sum())
    return float(pearson(model, data, fit)[counted].square().sum()) / spare if spare > 0 else None


def is_overdispersed(model: BoundModel, data: Observations, ratio: float) -> bool:
    """Whether one fit's `overdispersion` is both large and beyond chance."""
    # A single trial's scatter follows from its mean, and cannot be too large.
    traits = traits_of(model)
    if ratio <= 1.5 or traits.is_choice or (traits.trials == 1 and not data.y.frac().any()):
        return False
    spare = max(int(data.counted.any(2).sum()) - len(model.start), 1)
    return bool(scipy.special.chdtrc(spare, ratio * spare) < 0.01)


def is_exact(model: BoundModel, data: Observations, fits: Estimate) -> Tensor:
    """Which fits, (R,), leave residuals that are only rounding, and so show nothing."""
    if not model.likelihood.estimates_dispersion:
        return torch.zeros_like(fits.status, dtype=torch.bool)
    y = model.likelihood.rough_output(data.filled().y)
    size = (y.square() / model.likelihood.noise_variance(y)).mean((1, 2))
    return ~(fits.dispersion > 1e-26 * size)


def _in_noise_units(residuals: Tensor, data: Observations, fits: Estimate) -> Tensor:
    residuals = residuals * fits.dispersion.rsqrt()[:, None, None]
    return residuals if data.precision is None else residuals * data.precision.sqrt()
