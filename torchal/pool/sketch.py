"""A random linear map from gradients to a few hundred numbers that keeps their inner products.

It is a CountSketch: each entry is added, with a random sign, to one of `width` buckets. Entry
(i, j) of a factored weight goes to the sum of i's and j's buckets, so the sketch of an outer
product is the circular convolution of its factors' sketches, as in TensorSketch. That takes two
FFTs, where projecting each factor by a dense matrix would cost as much as the layer itself.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchal.pool.gradients import Gradients
from torchal.pool.taps import Outer


class Sketch:
    def __init__(self, parameters: Mapping[str, Tensor], width: int, seed: int) -> None:
        self._parameters, self._width, self._seed = parameters, width, seed
        self._hashes: dict[tuple[str, int | None], _Hash] = {}

    def __call__(self, gradients: Gradients) -> Tensor:
        """(n, width), in float32."""
        parts, spectra = [], []
        for name, term in gradients:
            if isinstance(term, Outer):
                left, right = (
                    torch.fft.rfft(self._hash(name, axis)(side)) for axis, side in enumerate(term)
                )
                spectra.append(_add_up(left.mul_(right)))
            else:
                parts.append(self._hash(name, None)(term.reshape(len(term), -1)))
        if spectra:
            parts.append(torch.fft.irfft(_total(spectra), self._width))
        return _total(parts)

    def _hash(self, name: str, axis: int | None) -> "_Hash":
        """The hash of one axis of a parameter, or of all its entries."""
        if (name, axis) not in self._hashes:
            parameter = self._parameters[name]
            size = parameter.numel() if axis is None else parameter.shape[axis]
            place = list(self._parameters).index(name)
            generator = np.random.default_rng([place, 2 if axis is None else axis, self._seed])
            self._hashes[name, axis] = _Hash(size, self._width, generator, parameter.device)
        return self._hashes[name, axis]


class _Hash:
    """Deals `size` entries evenly into buckets: a shuffle, signs, and a sum over rounds."""

    def __init__(
        self, size: int, width: int, generator: np.random.Generator, device: torch.device
    ) -> None:
        self._width = width
        order = generator.permutation(-(-size // width) * width)
        signs = generator.choice(np.array([-1, 1], np.float32), len(order)) * (order < size)
        self._signs = torch.from_numpy(signs).to(device)
        self._order = torch.from_numpy(order).to(device)
        self._sources = self._order.clamp(max=size - 1)

    def __call__(self, vectors: Tensor) -> Tensor:
        """Sketches, (..., width), of vectors, (..., size), or of one-hot ones given as integers."""
        if not vectors.is_floating_point():
            slots = self._slots[vectors][..., None]
            buckets = self._signs.new_zeros(*vectors.shape, self._width)
            return buckets.scatter_(-1, slots % self._width, self._signs[slots])
        dealt = vectors.flatten(0, -2).float().index_select(1, self._sources).mul_(self._signs)
        return _add_up(dealt.view(len(dealt), -1, self._width)).unflatten(0, vectors.shape[:-1])

    @cached_property
    def _slots(self) -> Tensor:
        return self._order.argsort()


def _add_up(terms: Tensor) -> Tensor:
    return terms[:, 0] if terms.shape[1] == 1 else terms.sum(1)


def _total(parts: list[Tensor]) -> Tensor:
    for part in parts[1:]:
        parts[0].add_(part)
    return parts[0]
