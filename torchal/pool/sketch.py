"""A random linear map from gradients to a few hundred numbers that keeps their inner products.

It is a CountSketch: each entry is added, with a random sign, to one of `width` buckets. Entry
(i, j) of a factored weight goes to the sum of i's and j's buckets, so the sketch of an outer
product is the circular convolution of its factors' sketches, as in TensorSketch. That takes two
FFTs, where projecting each factor by a dense matrix would cost as much as the layer itself.
"""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchal.pool.gradients import Gradients
from torchal.pool.layers import Outer


class Sketch:
    def __init__(self, parameters: Mapping[str, Tensor], width: int, seed: int) -> None:
        self._parameters, self._width, self._seed = parameters, width, seed
        self._hashes: dict[tuple[str, int | None], _Hash | _Fold] = {}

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

    def _hash(self, name: str, axis: int | None) -> "_Hash | _Fold":
        """The hash of all a parameter's entries, or of its first axis (0), or of the rest (1)."""
        if (name, axis) not in self._hashes:
            parameter = self._parameters[name]
            size = parameter.numel() if axis is None else parameter.flatten(1).shape[axis]
            place = list(self._parameters).index(name)
            generator = np.random.default_rng([place, 2 if axis is None else axis, self._seed])
            settings = self._width, generator, parameter.device
            is_long = axis is None and size > self._width
            self._hashes[name, axis] = (
                _Fold(parameter.shape, *settings) if is_long else _Hash(size, *settings)
            )
        return self._hashes[name, axis]


class _Fold:
    """Deals a long gradient into buckets in turn, which is far faster than shuffling it first."""

    def __init__(
        self, shape: torch.Size, width: int, generator: np.random.Generator, device: torch.device
    ) -> None:
        # One input can rule a weight's gradient, so a round must not be in step with its rows.
        row = shape[1:].numel()
        self._round = max(range(width, 0, -1), key=lambda length: length // math.gcd(length, row))
        self._signs = torch.from_numpy(_signs(generator, shape.numel())).to(device)
        self._shuffle = _Hash(self._round, width, generator, device)

    def __call__(self, vectors: Tensor) -> Tensor:
        """Sketches, (n, width), of vectors, (n, size)."""
        signed, rest = vectors * self._signs, vectors.shape[1] % self._round
        buckets = signed[:, rest:].unflatten(1, (-1, self._round)).sum(1)
        buckets[:, self._round - rest :] += signed[:, :rest]
        return self._shuffle(buckets)


class _Hash:
    """Deals `size` entries evenly into buckets: a shuffle, signs, and a sum over rounds."""

    def __init__(
        self, size: int, width: int, generator: np.random.Generator, device: torch.device
    ) -> None:
        self._width = width
        order = generator.permutation(-(-size // width) * width)
        signs = _signs(generator, len(order)) * (order < size)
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


def _signs(generator: np.random.Generator, count: int) -> np.ndarray:
    return generator.choice(np.array([-1, 1], np.float32), count)


def _add_up(terms: Tensor) -> Tensor:
    return terms[:, 0] if terms.shape[1] == 1 else terms.sum(1)


def _total(parts: list[Tensor]) -> Tensor:
    for part in parts[1:]:
        parts[0].add_(part)
    return parts[0]
