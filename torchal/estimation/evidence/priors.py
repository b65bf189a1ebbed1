"""The normal priors whose widths the evidence chooses, and where their searches begin."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.evidence.layers import layers_of
from torchal.estimation.evidence.units import Units, is_trained
from torchal.estimation.observations import Observations
from torchal.models.model import BoundModel

_FIRST_GAIN, _HIDDEN_GAIN, _LAST_GAIN = 0.7, 1.5, 2.0
"""A weight's first width, times the root of its unit's inputs: a smooth function of y's size."""
_FIRST_BIAS = 2.0
"""Many units then bend beyond the inputs' range, and their tails make products and growth."""
_VARIETY = 2.0
"""The members' first layers range from this much smoother than that to this much rougher."""
_START, _ANCHOR = 0.6, 0.5
"""A member's start and its prior's mean are these multiples of one draw from the prior at 0.
With a mean of 0, spare units would fall silent, and could not be woken when the widths grow."""
_FIRST_NOISE = 0.012
"""As a share of y's variance. From much more, all of a rough function is put down to noise."""
_WARINESS = 4
"""Smoother members begin with more, by this power, since noisy data would wreck all the others."""
_PATIENCE = 0.4
"""A rough function takes many steps to find, and until then looks like noise."""
_FIRST_WIDTH = 10.0


class Search(NamedTuple):
    """B searches, each in standard coordinates and under its own prior. Fields are (B, P)."""

    point: Tensor
    widths: Tensor
    centre: Tensor
    anchor: Tensor
    """The prior's mean is `centre` plus this many `widths`."""
    drawn: Tensor
    """Which entries start at random: a layer's, unless the module as it came is kept."""
    groups: Tensor
    """Entries change their widths together if they have the same place here, that of the first."""
    families: Tensor
    """The same for sets of groups, which hold in step any that the data hardly see."""
    first_noise: Tensor
    """The share of y's variance that is taken for noise at first, (B,)."""
    patience: Tensor
    """The share of the rounds, (B,), for which the noise may not rise above that."""

    def select(self, index: Tensor | slice) -> "Search":
        return Search(*(field[index] for field in self))

    @property
    def mean(self) -> Tensor:
        return self.centre.addcmul(self.anchor, self.widths)


def by_layer(model: BoundModel, data: Observations, units: Units, normal: Tensor) -> Search:
    """M searches for each data set, from N(0, 1) draws, (R, M, P), flattened to one axis.

    There is a width for each input, and for each later tensor. Every other search has one for each
    weight of a first layer, so that a unit can attend to few inputs, as a sum of terms needs.
    If the module as it came suits the data, the last of several searches is centred on it.
    """
    count, members, size = normal.shape
    widths, places = sizes_of(model), torch.arange(size, device=model.device)
    parts = [part.flatten() for part in model.unflatten(places).values()]
    families = torch.cat([part[:1].expand_as(part) for part in parts])
    groups = families.clone()
    drawn, first, by_input = torch.zeros(3, size, dtype=torch.bool, device=model.device)
    for layer in layers_of(model, data.x):
        _, inputs, taps = layer.weights.shape
        inner = _FIRST_GAIN if layer.is_first else _HIDDEN_GAIN
        gain = inner if layer.reach is None else _LAST_GAIN
        widths[layer.weights] = gain / (inputs * taps) ** 0.5
        if layer.is_first and inputs <= data.y.shape[1]:  # more widths than rows would overfit
            groups[layer.weights], by_input[layer.weights] = layer.weights[:1, :, :1], True
        if layer.biases is not None:
            widths[layer.biases] = _FIRST_BIAS if layer.is_first else 1.0
        drawn[layer.places], first[layer.weights] = True, layer.is_first

    is_sparse = by_input & (torch.arange(members, 0, -1, device=model.device)[:, None] % 2 == 0)
    groups, families = places.where(is_sparse, groups), groups.where(is_sparse, families)

    spaced = torch.linspace(-1, 1, members - 1, dtype=normal.dtype, device=model.device)
    roughness = _VARIETY ** torch.cat([spaced * (members > 2), normal.new_zeros(1)])
    widths = (widths * roughness[:, None].where(first, 1.0)).expand_as(normal)
    own = units.standard(model.start.expand(count, -1))[:, None]
    blank = units.theta(own[:, 0].masked_fill(drawn, 0))
    kept = is_trained(model, data, model.start.expand(count, -1), blank) & (members > 1)
    drawn = drawn.repeat(count, members, 1)
    drawn[:, -1] &= ~kept[:, None]
    centre, normal = own.masked_fill(drawn, 0), normal * drawn * (not model.is_linear)
    point, anchor = centre + _START * widths * normal, _ANCHOR * normal
    entries = torch.broadcast_tensors(point, widths, centre, anchor, drawn, groups, families)
    schedule = (
        _FIRST_NOISE / roughness.minimum(roughness**_WARINESS),
        (_PATIENCE * roughness).clamp(max=0.6),
    )
    fields = *(each.flatten(0, 1) for each in entries), *(each.repeat(count) for each in schedule)
    return Search(*fields)


def one_width(model: BoundModel, starts: Tensor) -> Search:
    """A search from each of `starts`, (B, P), under a prior at 0 shaped like the module's start."""
    sizes = sizes_of(model)
    width = (starts / sizes).square().mean(1, keepdim=True).sqrt().clamp(min=_FIRST_WIDTH)
    zeros = torch.zeros_like(starts)
    group, noise, patience = zeros.long(), zeros[:, 0] + _FIRST_NOISE, zeros[:, 0] + _PATIENCE
    return Search(starts, width * sizes, zeros, zeros, zeros.bool(), group, group, noise, patience)


def sizes_of(model: BoundModel) -> Tensor:
    """How large the entries of each tensor start, (P,), or 1 if they are all 0."""
    return (model.scatter(torch.ones_like(model.start)) - model.start).clamp(min=1e-100)
