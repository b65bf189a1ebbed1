"""Tests of whether the data depart from the model's shape, for many fits at once.

Both tests ask how much of the residuals a richer model explains, beyond what a change of the
parameters would. So they hold at any estimate near the truth: weighted, bounded or under a prior.
"""

from dataclasses import replace
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from torchal.estimation.diagnostics.residuals import is_exact
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import FitPlan, traits_of
from torchal.estimation.tiles import fitted_outputs, information_root, linearised
from torchal.estimation.uncertainty.covariance import require_dense
from torchal.models.derivatives.backends import transposed_product
from torchal.models.model import BoundModel
from torchal.numerics.chunks import halving_tiles, slices, tile_size
from torchal.numerics.information import Information
from torchal.numerics.linalg import eigh
from torchal.numerics.samplers import golden
from torchal.numerics.streams import Streams


class LackOfFit(NamedTuple):
    """The result of `Fit.lack_of_fit`: a test of the model's shape against a richer rival."""

    statistic: float
    """F where the noise was estimated, and otherwise chi-squared."""
    freedom: int
    """The statistic's degrees of freedom: the rival's extra parameters."""
    residual_freedom: float
    """F's second number of degrees of freedom; infinite for chi-squared."""
    p_value: float
    """A small one says that the data contradict the model's shape."""
    pure_error: bool
    """Whether the rival gave each distinct input its own mean, or added smooth departures."""


class Tests(NamedTuple):
    """`LackOfFit`'s fields, each (R,). The p-value is NaN where the data allow no test."""

    statistic: Tensor
    freedom: Tensor
    residual_freedom: Tensor
    p_value: Tensor
    pure_error: Tensor


@halving_tiles
def lack_of_fit(model: BoundModel, data: Observations, fits: Estimate, spent: int = 0) -> Tests:
    """Against a free mean for each input if inputs repeat, and else against smooth departures.

    Data with `weights` get a test that trusts neither the weights nor the likelihood's variance.
    `spent` counts parameters beside theta, such as random effects.
    """
    require_dense(model)
    traits = traits_of(model)
    exact, robust = is_exact(model, data, fits), data.weights is not None
    data = fits.weighed(model, data)
    if data.weights is not None:
        data = replace(data, weights=(data.weights > 0).to(data.weights))
    basis = Information.from_root(information_root(model, data, fits.theta)).basis
    outputs = fitted_outputs(model, data.x, fits.theta)
    slope = data.scaled(data.slope(model.likelihood, outputs))
    information, counted = data.information(model.likelihood, outputs), data.counted
    if data.censored is not None:  # a reading that was bound to be censored tests nothing
        counted = data.measured | (counted & (data.tail(model.likelihood, outputs).share > 0.2))
        slope, information = slope * counted, information * counted
    rank, count = basis.any(1).sum(1) + spent, counted.sum((1, 2))
    if traits.is_choice:
        count = count - data.counted[..., 0].sum(1)

    linear, explained, freedom = _smooth_departures(
        model, data, fits.theta, outputs, basis, (count - rank) // 2, robust
    )
    pure_error = torch.zeros_like(exact)
    unknown = model.likelihood.estimates_dispersion and not robust
    if not robust and not traits.is_choice and _may_repeat(model, data, outputs):
        slopes, sizes = _sums_by_input(data.x, outputs, slope, information)
        between, groups = _ratios(slopes, sizes).sum((1, 2)), (sizes > 0).sum((1, 2))
        repeated = 4 * (count - groups) >= count
        if not unknown:  # known noise needs no repeats, but many free means dilute the test
            repeated |= groups - rank <= 20
        if traits.saturates:  # chi-squared fails for small expected counts
            repeated &= 4 * (sizes >= 2).sum((1, 2)) >= 3 * groups
        pure_error = repeated & (groups > rank)
        explained = torch.where(pure_error, between - linear, explained).clamp(min=0)
        freedom = torch.where(pure_error, groups - rank, freedom)

    freedom = freedom.to(explained)
    if unknown:
        spare = count - rank - freedom
        left = (_ratios(slope, information).sum((1, 2)) - linear - explained).clamp(min=0)
        statistic = explained / freedom / (left / spare)
        host = torch.stack([freedom, spare, statistic]).cpu().numpy()
        p_value = torch.from_numpy(scipy.special.fdtrc(*host)).to(statistic)
    else:
        spare, statistic = torch.full_like(freedom, torch.inf), explained
        p_value = torch.special.gammaincc(freedom / 2, statistic / 2)
    p_value = p_value.masked_fill(exact | (freedom < 1), torch.nan)
    return Tests(statistic, freedom, spare, p_value, pure_error)


def _may_repeat(model: BoundModel, data: Observations, outputs: Tensor) -> bool:
    """Among very many rows, inputs that seldom repeat in a sample are too many for a mean each."""
    if not (plan := FitPlan.of(model, data)).has_many_rows:
        return True
    rows = (plan.rows * golden(plan.sample_size, outputs.device)).long()
    (counts,) = _sums_by_input(data.x[:, rows], outputs[:, rows], torch.ones_like(outputs[:, rows]))
    return bool(((counts > 1) * counts).mean((1, 2)).max() > 0.25)


def _smooth_departures(
    model: BoundModel,
    data: Observations,
    theta: Tensor,
    outputs: Tensor,
    basis: Tensor,
    most: Tensor,
    robust: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The score statistics of the parameters and of the departures, and how many those are.

    The departures are the leading components of random smooth waves, once the part that the
    model can follow is taken out: the smoothest shapes that it lacks.
    """
    count, width = theta.shape
    inputs = data.x.flatten(2)
    wanted = min(2 * inputs.shape[2] + 1, 12)
    # Any functions of the inputs make a valid test, so where they cost time they may be rough.
    dtype = torch.float32 if FitPlan.of(model, data).has_many_rows else torch.float64
    waves = _Waves.over(inputs, outputs, 2 * wanted + min(width, 40) + 8, dtype)
    mixtures = _mixtures(model, data, outputs)
    columns = width + waves.frequencies.shape[1] * mixtures.shape[2]
    gram, score = theta.new_zeros(count, columns, columns), theta.new_zeros(count, columns)
    scatter = torch.zeros_like(gram)
    for tile in linearised(model, data, theta):
        slopes, own = tile.slope(), tile.jacobian @ basis[tile.group, None]
        for part in slices(own.shape[1], tile_size(theta.device) // own[:, 0, :, 0].numel() // 32):
            shapes = waves.at(tile.group, tile.data.x[:, part].flatten(2), tile.outputs[:, part])
            shapes = (shapes[:, :, None, None, :] * mixtures[tile.group, None, :, :, None]).flatten(
                3
            )
            jacobian, slope = torch.cat([own[:, part], shapes], dim=3), slopes[:, part]
            factors = tile.data[:, part].factors(model.likelihood, tile.outputs[:, part], jacobian)
            factors = factors.flatten(1, 2)
            gram[tile.group] += factors.mT @ factors
            score[tile.group] += transposed_product(jacobian, slope)
            if robust:
                rows = (slope[..., None] * jacobian).sum(2)
                scatter[tile.group] += rows.mT @ rows

    followed, raw = gram[:, :width, width:], gram[:, width:, width:]
    independent = min(outputs.shape[2] - traits_of(model).is_choice, FitPlan(model).tested_outputs)
    sizes, shapes = _leading(raw - followed.mT @ followed, wanted * independent)
    trace = raw.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)
    order = torch.arange(sizes.shape[1], device=theta.device)
    kept = (sizes > 1e-11 * trace) & (order < most[:, None])
    shapes = shapes * torch.where(kept, sizes.rsqrt(), 0.0)[:, None]
    shapes = torch.cat([-followed @ shapes, shapes], dim=1)
    scores = score[:, None] @ shapes
    if robust:
        variances, axes = _leading(shapes.mT @ scatter @ shapes, sizes.shape[1])
        kept = variances > 1e-12 * variances[:, :1]
        scores = scores @ axes * torch.where(kept, variances.rsqrt(), 0.0)[:, None]
    return score[:, :width].square().sum(1), scores.square().sum((1, 2)), kept.sum(1)


def _mixtures(model: BoundModel, data: Observations, outputs: Tensor) -> Tensor:
    """The directions, (R, c, k), in which the outputs may depart: each alone, if they are few."""
    count, _, width = outputs.shape
    if width <= (tested := FitPlan(model).tested_outputs):
        return torch.eye(width, dtype=outputs.dtype, device=outputs.device).expand(count, -1, -1)
    information = data.scaled(model.likelihood.information(outputs).expand_as(outputs)).sum(1)
    normal = Streams(0, range(1), outputs.device).normal("mixtures", width, tested)
    return normal * information.rsqrt().nan_to_num(0, 0)[..., None]


class _Waves(NamedTuple):
    """Cosines of each data set's standardised inputs, about two sds long."""

    centre: Tensor
    scale: Tensor
    frequencies: Tensor
    phases: Tensor

    @classmethod
    def over(cls, inputs: Tensor, outputs: Tensor, count: int, dtype: torch.dtype) -> "_Waves":
        spread, centre = torch.std_mean(
            _coordinates(inputs, outputs), 1, correction=0, keepdim=True
        )
        scale = torch.where(spread > 1e-12 * centre.abs(), 1 / spread, 0.0)
        scale[..., : inputs.shape[2]] /= inputs.shape[2] ** 0.5
        streams = Streams(0, range(1), inputs.device)
        frequencies = streams.normal("frequencies", scale.shape[2], count)[0]
        phases = 2 * torch.pi * streams.uniform("phases", count)
        return cls(centre, scale, frequencies.to(dtype), phases.to(dtype))

    def at(self, group: slice, inputs: Tensor, outputs: Tensor) -> Tensor:
        standard = (_coordinates(inputs, outputs) - self.centre[group]) * self.scale[group]
        # Squashing keeps a skewed input's far tail from taking all the shapes. This is asinh,
        # which torch computes several times as slowly.
        squashed = (standard.abs() + (standard.square() + 1).sqrt()).log().copysign(standard)
        angles = squashed.to(self.phases) @ self.frequencies
        return angles.add_(self.phases).cos_().to(inputs)


def _coordinates(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Among many inputs, a wrong link or transformation shows along the fitted value."""
    return torch.cat([inputs, outputs], 2) if inputs.shape[2] > 1 == outputs.shape[2] else inputs


def _leading(matrices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, vectors = eigh(matrices)
    return values.flip(1)[:, :count], vectors.flip(2)[..., :count]


def _sums_by_input(x: Tensor, outputs: Tensor, *terms: Tensor) -> list[Tensor]:
    """Each of the `terms`, (R, n, c), summed over rows with equal inputs, and padded with 0."""
    # Inputs a hair apart are one, unless the model tells them apart, as in a long dilution series.
    inputs = torch.cat([x.flatten(2), outputs], dim=2)
    low, high = inputs.aminmax(dim=1, keepdim=True)
    inputs = (inputs - low) / (high - low + 1e-6 * high.abs()).clamp(min=1e-300)
    mixture = Streams(0, range(1), x.device).uniform("mixture", inputs.shape[2]) + 1
    order = (inputs * mixture).sum(2).argsort(1)
    ordered = inputs.gather(1, order[..., None].expand_as(inputs))
    changes = ((ordered - ordered.roll(1, 1)).abs() > 1e-6).any(2)
    changes[:, 0] = False
    group = torch.empty_like(order).scatter_(1, order, changes.cumsum(1))[..., None]
    return [torch.zeros_like(term).scatter_add_(1, group.expand_as(term), term) for term in terms]


def _ratios(slope: Tensor, information: Tensor) -> Tensor:
    return torch.where(information > 0, slope.square() / information, 0.0)
