"""A network's parameters as they would be if its inputs and outputs were standardised.

Scaling the inputs is the same as changing the first layer, and scaling the outputs the last. So the
data stay in the user's units, and only the coordinates of the search change.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.evidence.layers import SILENT, Layer, layer_inputs, layers_of
from torchal.estimation.observations import Observations
from torchal.estimation.solve.plan import sample_rows, traits_of
from torchal.estimation.tiles import fitted_outputs
from torchal.models.model import BoundModel
from torchal.numerics.samplers import golden

_STRETCH, _CROWDED = 0.12, 0.2
"""An input is crowded at a quantile if the rows within this share of it take up less than so much
of the room that evenly spread ones would."""
_TRAINED = 0.8
_ROUNDING = 1e-12
_FENCE = 3.0
_LOGIT_RANGE = 8.0
"""The logits of a clear choice differ by about this much."""


class Units(NamedTuple):
    """The affine map from standard coordinates u, (R, P), to theta, for each of R data sets."""

    scale: Tensor
    offset: Tensor
    spill: Tensor
    """How far each weight's u moves its unit's bias."""
    bias: Tensor
    """The place of that bias, the same in every row."""

    @staticmethod
    def unchanged(model: BoundModel, count: int) -> "Units":
        zeros = model.start.new_zeros(count, len(model.start))
        return Units(zeros + 1, zeros, zeros.clone(), zeros.long())

    @staticmethod
    def of(model: BoundModel, data: Observations) -> "Units":
        """Those in which the first layers get inputs on [-1, 1], and the last give N(0, 1)."""
        data = sample_rows(model, data).filled()
        units, layers = Units.unchanged(model, len(data.y)), layers_of(model, data.x)
        last = [layer for layer in layers if layer.reach is not None]
        wanted = _wanted_outputs(model, data, last) if last else _before_link(model, data, layers)
        for layer, (mean, sd) in zip(last or layers[::-1], wanted, strict=False):
            units.scale[:, layer.weights] = sd[..., None, None].expand(-1, *layer.weights.shape)
            if layer.biases is not None:
                units.scale[:, layer.biases], units.offset[:, layer.biases] = sd, mean
        given = zip(*(layer_inputs(model, rows) for rows in data.x), strict=True)
        for layer, inputs in zip(layers, map(torch.stack, given), strict=False):
            low, high = inputs.aminmax(dim=1, keepdim=True)
            raw = (high - low > SILENT) | (high.abs() > 1) | layer.is_first
            if raw.any():
                centre, size = _centre_and_size(inputs, layer)
                units.scale[:, layer.weights] /= size.where(raw, 1.0)[..., None]
                if layer.biases is not None:
                    spill = -units.scale[:, layer.weights] * (centre * raw)[..., None]
                    units.spill[:, layer.weights] = spill
                    units.bias[:, layer.weights] = layer.biases[:, None, None]
        return units

    def select(self, index: Tensor | slice) -> "Units":
        return Units(*(field[index] for field in self))

    def around(self, mean: Tensor, widths: Tensor) -> "Units":
        """The coordinates in which a prior with this mean and these widths is N(0, 1)."""
        return Units(self.scale * widths, self.theta(mean), self.spill * widths, self.bias)

    def theta(self, u: Tensor) -> Tensor:
        moved = self.offset.addcmul(self.scale, u)
        return moved.scatter_add(1, self.bias.expand_as(u), self.spill * u)

    def standard(self, theta: Tensor) -> Tensor:
        rest = theta - self.offset
        spilt = self.spill * rest / self.scale
        return rest.scatter_add(1, self.bias.expand_as(theta), -spilt) / self.scale

    def chain(self, slopes: Tensor) -> Tensor:
        """Derivatives in theta, (R, ..., P), as derivatives in u."""
        scale, _, spill, bias = (
            field.view(len(field), *[1] * (slopes.ndim - 2), -1) for field in self
        )
        return slopes.gather(-1, bias.expand_as(slopes)).mul_(spill).addcmul_(slopes, scale)


def is_trained(model: BoundModel, data: Observations, theta: Tensor, blank: Tensor) -> Tensor:
    """Which of `theta`, (R, P), fit the data clearly better than the constant network `blank`.

    A network that the user's units saturate can be a fair constant, but is no place to start from.
    """
    data = sample_rows(model, data).filled()
    x = data.x.expand(len(theta), *data.x.shape[1:])
    own, constant = (
        data.total_loss(model.likelihood, fitted_outputs(model, x, each)) for each in (theta, blank)
    )
    return own < _TRAINED * constant


def typical_responses(model: BoundModel, data: Observations) -> Tensor:
    """y, with NaN where it does not count. Under heavy tails, blunders are drawn in to a fence."""
    y, traits = data.y.masked_fill(~data.counted, torch.nan), traits_of(model)
    if traits.is_normal or not traits.is_additive:
        return y
    low, high = y.nanquantile(y.new_tensor([0.25, 0.75]), dim=1, keepdim=True)
    return y.clamp(low - _FENCE * (high - low), high + _FENCE * (high - low))


def size_of(mean: Tensor, variance: Tensor) -> Tensor:
    """The sd. A constant has none, so its own size stands in, or else 1."""
    size = torch.where(variance > (_ROUNDING * mean).square(), variance.sqrt(), mean.abs())
    return size.where(size > 0, 1.0)


def _centre_and_size(inputs: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """For each unit and input, (R, units, inputs), given (R, observations, inputs).

    Where an input crowds into a sliver of its range, as doses and incomes do, no one scale serves.
    So each unit looks at another quantile, and if that is crowded takes the ranks' scale there.
    """
    ordered, (units, count, _) = inputs.sort(1).values, layer.weights.shape
    low, high = ordered[:, :1], ordered[:, -1:]
    size = torch.maximum(-low, high)  # that of a constant, or of what no bias can shift
    if layer.biases is not None:
        size = torch.where(high > low, (high - low) / 2, size)
    centre, size = inputs.mean(1, keepdim=True), size.where(size > 0, 1.0)
    if layer.biases is None or layer.reach is not None:
        return centre, size

    def at(share: Tensor) -> Tensor:
        ranks = (share * (ordered.shape[1] - 1)).round().long()
        return ordered.gather(1, ranks.expand(len(ordered), -1, -1))

    shifts = golden(units, inputs.device)[:, None] + 2**0.5 * torch.arange(
        count, device=inputs.device
    )
    share = _STRETCH + (1 - 2 * _STRETCH) * shifts.frac()
    local = (at(share + _STRETCH) - at(share - _STRETCH)) / (4 * _STRETCH)
    crowded = (local > 0) & (local < _CROWDED * size)
    return (at(share) - (2 * share - 1) * local).where(crowded, centre), local.where(crowded, size)


def _wanted_outputs(
    model: BoundModel, data: Observations, last: list[Layer]
) -> list[tuple[Tensor, Tensor]]:
    """The mean and sd, (R, units), with which each of the `last` layers would give y."""
    silent = model.start.clone()
    for layer in last:
        silent[layer.weights] = 0
        if layer.biases is not None:
            silent[layer.biases] = 0
    target = _target(model, data) - fitted_outputs(model, data.x, silent.expand(len(data.y), -1))
    mean = target.nanmean(1, keepdim=True).nan_to_num(0)
    reach = torch.cat([layer.reach for layer in last if layer.reach is not None], 1)
    inverse = torch.linalg.pinv(reach).T
    variance = (target - mean).square().nanmean(1).nan_to_num(0) @ inverse.square()
    sizes = [len(layer.weights) for layer in last]
    found = []
    for layer, centre, spread in zip(
        last, (mean[:, 0] @ inverse).split(sizes, 1), variance.split(sizes, 1), strict=True
    ):
        unshifted = centre.square() * (layer.biases is None)
        found.append((centre, size_of(centre, spread + unshifted)))
    return found


def _before_link(
    model: BoundModel, data: Observations, layers: list[Layer]
) -> list[tuple[Tensor, Tensor]]:
    """The same for the final layer, if a rising function such as softplus follows it.

    Bisection finds the biases that would give y's median, and an sd either side of it.
    """
    if not layers or (biases := layers[-1].biases) is None or len(biases) != model.output_count:
        return []
    goals = _target(model, data).nanquantile(data.y.new_tensor([0.16, 0.5, 0.84]), dim=1)
    theta = model.start.repeat(3 * len(data.y), 1)
    theta[:, layers[-1].weights] = 0
    found, rows = torch.zeros_like(goals), data.x[:, :1].repeat_interleave(3, 0)
    for power in range(4, -26, -1):  # on a scale that reaches 1e13, and is fine near 0
        theta[:, biases] = found.sinh().transpose(0, 1).flatten(0, 1)
        outputs = model.outputs(theta, rows).view(len(data.y), 3, -1).transpose(0, 1)
        found = found + 2.0**power * (goals - outputs).sign().nan_to_num(0)
    # A goal that the function never reaches runs off to the end of the scale.
    low, middle, high = found.sinh().masked_fill(found.abs() > 31.9, torch.nan)
    sd = torch.stack([middle - low, high - middle]).nanmean(0)
    return [(middle.nan_to_num(0), sd.where(sd > 0, 1.0))]


def _target(model: BoundModel, data: Observations) -> Tensor:
    """Outputs that would suit y, (R, n, c); NaN where it does not count."""
    target = model.likelihood.rough_output(typical_responses(model, data).nan_to_num(0))
    target = target.masked_fill(~data.counted, torch.nan)
    return _LOGIT_RANGE * target if traits_of(model).is_choice else target
