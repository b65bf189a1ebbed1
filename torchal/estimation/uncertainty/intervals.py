"""Confidence intervals for parameters, and bands for predictions."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import traits_of
from torchal.estimation.uncertainty.covariance import Covariance
from torchal.estimation.uncertainty.levels import critical_value
from torchal.models.derivatives.snapshot import gradient, recording
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.chunks import halving_tiles, slices

BandKind = Literal["mean", "output", "observation"]

_DRAWS = 987
_LATTICE_STEP = 610  # consecutive Fibonacci numbers spread points evenly over the square


class Interval(NamedTuple):
    """An estimate, its standard error and its confidence limits, all of one shape."""

    estimate: Tensor
    """The value at the fitted parameters."""
    stderr: Tensor
    """Its standard error; infinite if the data do not determine it."""
    low: Tensor
    """The lower confidence limit."""
    high: Tensor
    """The upper confidence limit."""


def wald(
    estimate: Tensor, stderr: Tensor, reach: Tensor | float, logarithmic: Tensor | bool
) -> Interval:
    """Limits at `reach` errors either side, on the log scale where `logarithmic`."""
    on_logs = torch.as_tensor(logarithmic, device=estimate.device)
    margin = reach * stderr
    fold = (margin / estimate).exp()
    low = torch.where(on_logs, estimate / fold, estimate - margin)
    return Interval(estimate, stderr, low, torch.where(on_logs, estimate * fold, estimate + margin))


@halving_tiles
def band(
    model: BoundModel,
    fit: Estimate,
    covariance: Covariance,
    x: Tensor,
    level: float,
    kind: BandKind,
) -> Interval:
    """Pointwise limits at rows `x`, each (n, c), for a batch of one fit."""
    centres, errors, reaches, as_odds = [], [], [], takes_log_odds(model, kind)
    for part in model.tiles(1, len(x))[1]:
        outputs, jacobian = model.jacobian(fit.theta, x[None, part])
        if as_odds:
            outputs, jacobian = log_odds(outputs, jacobian)
        centres.append(outputs[0])
        errors.append(covariance.stderr(jacobian.flatten(1, 2)).view_as(outputs[0]))
        reaches.append(covariance.reach(jacobian.flatten(0, 2), level).view_as(outputs[0]))
    linear, reach = (torch.cat(centres), torch.cat(errors)), torch.cat(reaches)
    return band_from(model, fit, linear, float(covariance.freedom), level, kind, reach)


def takes_log_odds(model: BoundModel, kind: BandKind) -> bool:
    """Whether such a band is built on each class's `log_odds`, and not on the outputs."""
    if kind not in ("mean", "output", "observation"):
        raise ValueError(f"kind={kind!r} is not valid; use 'mean', 'output' or 'observation'.")
    shares = traits_of(model).is_choice and kind != "output"
    if shares and kind == "observation":
        raise ValueError("A class has no interval; use kind='mean' for each class's probability.")
    return shares


def band_from(
    model: BoundModel,
    fit: Estimate,
    outputs_and_errors: tuple[Tensor, Tensor],
    freedom: float,
    level: float,
    kind: BandKind,
    reaches: Tensor | None = None,
) -> Interval:
    """The band around outputs, (n, c), or around log odds where it `takes_log_odds`."""
    likelihood = model.likelihood
    reach = critical_value(level, freedom) if reaches is None else reaches
    shares, linear = (
        takes_log_odds(model, kind),
        wald(*outputs_and_errors, reach, logarithmic=False),
    )
    if kind == "output":
        return linear

    with recording():
        leaf = linear.estimate.clone().requires_grad_()
        to_mean = torch.sigmoid if shares else likelihood.mean
        mean = to_mean(leaf)
        steepness = gradient(mean.sum(), leaf).abs()
    stderr = torch.where(linear.stderr.isinf(), torch.inf, steepness * linear.stderr)
    ends = torch.stack([to_mean(linear.low), to_mean(linear.high)])
    means = Interval(mean.detach(), stderr, ends.amin(0), ends.amax(0))
    if kind == "mean":
        return means
    if traits_of(model).is_normal:
        noise = fit.dispersion * fit.spread * likelihood.noise_variance(linear.estimate)
        total = (stderr.square() + noise).sqrt().nan_to_num(torch.inf, torch.inf)
        return wald(means.estimate, total, reach, logarithmic=False)
    scale = (fit.dispersion * fit.spread).sqrt()
    parts = [
        _predictive(likelihood, linear.estimate[part], linear.stderr[part], scale, level)
        for part in slices(len(stderr), 256)
    ]
    spread, low, high = (torch.cat(column) for column in zip(*parts, strict=True))
    known = stderr.isfinite()
    limits = low.where(known, means.low), high.where(known, means.high)
    return Interval(means.estimate, spread.where(known, torch.inf), *limits)


def log_odds(logits: Tensor, jacobian: Tensor) -> tuple[Tensor, Tensor]:
    """Each class against all the others, which no shift of the logits changes."""
    same = torch.eye(logits.shape[-1], dtype=torch.bool, device=logits.device)
    others = logits[..., None, :].masked_fill(same, -torch.inf)
    return logits - others.logsumexp(-1), jacobian - others.softmax(-1) @ jacobian


def _predictive(
    likelihood: Likelihood, output: Tensor, stderr: Tensor, scale: Tensor, level: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The sd and the limits of a new response, over the noise and the output's own error."""
    index = torch.arange(_DRAWS, dtype=output.dtype, device=output.device)[:, None, None]
    normal = torch.special.ndtri((index * _LATTICE_STEP % _DRAWS + 0.5) / _DRAWS)
    shifts = (stderr * normal).nan_to_num(0)
    is_log = not likelihood.mean(output).equal(output)
    outputs = output + (shifts.clamp(-20, 20) if is_log else shifts)
    draws = likelihood.sample(outputs, ((index + 0.5) / _DRAWS).expand_as(outputs))
    if likelihood.estimates_dispersion:
        means = likelihood.mean(outputs)
        draws = means + scale * (draws - means)
    draws = draws.sort(0).values
    outside = int(_DRAWS * (1 - level) / 2)
    return draws.std(0), draws[outside], draws[-1 - outside]
