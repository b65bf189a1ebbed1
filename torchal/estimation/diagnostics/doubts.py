"""Searches that ended where the gradient vanishes, but at no optimum worth the name."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.diagnostics.lack_of_fit import lack_of_fit
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.objective import Objective
from torchal.estimation.tiles import outputs_and_effects
from torchal.models.model import BoundModel
from torchal.numerics.streams import Streams

_NUDGES = 8
_CHANCE = 1e-4
"""How often data with no signal may be taken for data with some, by each test."""


class Doubts(NamedTuple):
    """What is suspect about each of R fits."""

    unexplained: Tensor
    """The share of y's variance that the fit leaves, (R,)."""
    trivial: Tensor
    """Whether it explains no more than a constant would, with luck, (R,)."""
    idle: Tensor
    """Parameters that have no effect where the search ended, (R, P)."""
    misses: Tensor
    """Whether such a fit misses something that the data plainly show, (R,)."""
    adrift: Tensor
    """Whether it is both, and neither a bound nor the model's shape is the reason, (R,)."""


def doubts(model: BoundModel, data: Observations, fits: Estimate) -> Doubts:
    theta = fits.theta
    outputs, effects = outputs_and_effects(model, data, theta, fits.starts.shape[1])
    idle = effects * theta.square().clamp(min=1) <= 1e-20 * _information(model, data, outputs)

    errors = data.y - model.likelihood.mean(outputs)
    left = unexplained_share(data, errors)
    # Each parameter explains about one response's worth of pure noise.
    explained = responses(data) * (1 / left - 1)
    trivial = (left > 0.5) & (explained < 3 * theta.shape[1] + 10)

    misses = idle.all(1)
    (suspects,) = torch.where((trivial | idle.any(1)) & ~misses)
    if len(suspects):
        own = data[suspects]
        misses[suspects] = lack_of_fit(model, own, fits.select(suspects)).p_value < _CHANCE
        misses[suspects] |= _in_runs(own, own.scaled_factors(errors[suspects, ..., None])[..., 0])
    adrift = trivial & misses
    if adrift.any():
        gaps = torch.minimum(theta - model.lower, model.upper - theta)
        held = (gaps <= 1e-8 * (theta - model.start).abs()) & ~model.positive
        adrift &= ~held.any(1) & ~_follows(data, data.y - errors)
    return Doubts(left, trivial, idle, misses, adrift)


def unexplained_share(data: Observations, errors: Tensor) -> Tensor:
    """Of y's variance, (R,), as a mean over the outputs that have any."""
    centred = _centred(data, data.y)
    shares = _products(data, errors, errors) / _products(data, centred, centred)
    return shares.nan_to_num(torch.nan, torch.nan).nanmean(1)


def responses(data: Observations) -> Tensor | int:
    """How many of each data set's count."""
    return data.y[0].numel() if data.scale is None else data.counted.sum((1, 2))


def _centred(data: Observations, values: Tensor) -> Tensor:
    if data.scale is None:
        return values - values.mean(1, keepdim=True)
    return values - data.scaled(values).sum(1, keepdim=True) / data.scale.sum(1, keepdim=True)


def _products(data: Observations, left: Tensor, right: Tensor) -> Tensor:
    """Weighted, and summed over the rows, (R, c)."""
    return torch.linalg.vecdot(data.scaled(left), right, dim=1)


def _follows(data: Observations, means: Tensor) -> Tensor:
    """Whether the fit moves with y, as does a line forced through the origin."""
    y, means = _centred(data, data.y), _centred(data, means)
    both, own, total = (_products(data, *pair) for pair in ((y, means), (means, means), (y, y)))
    return ((both.square() > 0.25 * own * total) & (own > 0.01 * total)).any(1)


def _information(model: BoundModel, data: Observations, outputs: Tensor) -> Tensor:
    """The squared size of the responses in units of their noise, (R, 1)."""
    y = model.likelihood.rough_output(data.y)
    return data.scaled(y.square() * model.likelihood.information(outputs)).sum((1, 2))[:, None]


def _in_runs(data: Observations, errors: Tensor) -> Tensor:
    """Whether neighbours along some input err alike, as around a wave that the fit missed."""
    errors = errors.masked_fill(~data.counted, torch.nan)
    signs = (errors - errors.nanmedian(1, keepdim=True).values).nan_to_num(0).sign()
    order = data.x.flatten(2)[..., :8].argsort(dim=1, stable=True)
    ordered = signs[:, :, None].take_along_dim(order[..., None], 1)
    scores = (ordered[:, 1:] * ordered[:, :-1]).sum((1, 3)) / data.counted.sum((1, 2))[
        :, None
    ] ** 0.5
    return torch.special.ndtr(-scores.amax(1)) < _CHANCE / order.shape[2]


def on_saddle(model: BoundModel, data: Observations, fits: Estimate) -> Tensor:
    """The numbers of the fits that stand still only because parameters at 0 have no gradient."""
    (suspects,) = torch.where((fits.theta == 0).any(1))
    if len(suspects) == 0:
        return suspects
    fits, owners = fits.select(suspects), torch.arange(len(suspects), device=model.device)
    weighed, theta = fits.weighed(model, data[suspects]), fits.theta
    objective = Objective(model, weighed, owners, fits.prior_precision(model))
    value, gradient, _ = objective(theta, owners, False)
    stuck = (theta == 0) & (gradient == 0)
    if not stuck.any():
        return suspects[:0]
    nudges = Streams(0, range(1), model.device).normal("saddle", _NUDGES, len(model.start))
    nearby = (theta[:, None] + 1e-2 * nudges * stuck[:, None]).clamp(model.lower, model.upper)
    values = objective(nearby.flatten(0, 1), owners.repeat_interleave(_NUDGES), False).value
    lower = values.view(-1, _NUDGES) < (value - 1e-10 * value.abs())[:, None]
    return suspects[lower.any(1)]
