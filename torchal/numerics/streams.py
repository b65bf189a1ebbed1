"""Random draws that depend only on the seed, their purpose and the replicate's number."""

import math
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import numpy as np
import torch
from torch import Tensor

Sampler = Callable[[np.random.Generator, int], np.ndarray]
"""Draws for a given number of replicates, along the first axis."""

_BLOCK = 64
_FEW = 1024


@dataclass(frozen=True)
class Streams:
    """The random streams of consecutive replicates. Asking twice gives the same numbers.

    Draws are made on the host, a fixed block of replicates at a time, so they depend on neither
    the chunk size nor the device, and strategies that share a seed share their random numbers.
    """

    seed: int
    replicates: range
    device: torch.device

    def draw(self, purpose: str, sampler: Sampler) -> Tensor:
        return self._join(purpose, lambda generator, count, kept: sampler(generator, count)[kept])

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        def only_kept(generator: np.random.Generator, count: int, kept: slice) -> np.ndarray:
            # Each number takes one step of the generator, so other replicates' can be skipped.
            cast(np.random.PCG64, generator.bit_generator).advance(kept.start * math.prod(shape))
            return generator.random((kept.stop - kept.start, *shape))

        return self._join(purpose, only_kept)

    def normal(self, purpose: str, *shape: int) -> Tensor:
        if self.replicates == range(1) and math.prod(shape) <= _FEW:
            return torch.tensor(_few_normals(self.seed, purpose, shape), device=self.device)
        return torch.special.ndtri(self.uniform(purpose, *shape))

    def _join(
        self, purpose: str, part: Callable[[np.random.Generator, int, slice], np.ndarray]
    ) -> Tensor:
        """`part` gets each block's generator, its size, and the slice of it that is wanted."""
        first, stop = self.replicates.start, self.replicates.stop

        def of_block(block: range) -> np.ndarray:
            generator = np.random.default_rng([zlib.crc32(purpose.encode()), block[0], self.seed])
            kept = slice(max(first, block.start) - block.start, min(stop, block.stop) - block.start)
            return part(generator, len(block), kept)

        if self.device.type != "cpu" and len(self.replicates) > _BLOCK:
            # One thread would keep a GPU waiting. NumPy releases the GIL while it draws.
            with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as threads:
                parts = list(threads.map(of_block, self._blocks()))
        else:
            parts = [of_block(block) for block in self._blocks()]
        return torch.from_numpy(np.concatenate(parts)).to(self.device)

    def _blocks(self) -> Iterator[range]:
        """Replicate 0 is a block by itself, so that a single run draws only what it uses."""
        replicate = self.replicates.start
        while replicate < self.replicates.stop:
            first = replicate - (replicate - 1) % _BLOCK
            block = range(first, first + _BLOCK) if replicate else range(1)
            yield block
            replicate = block.stop


@lru_cache(64)
def _few_normals(seed: int, purpose: str, shape: tuple[int, ...]) -> np.ndarray:
    """Small fits ask for the same ones again and again, and seeding costs more than drawing."""
    uniform = Streams(seed, range(1), torch.device("cpu")).uniform(purpose, *shape)
    return torch.special.ndtri(uniform).numpy()


class SharedStreams(Streams):
    """Every replicate draws what a single run would, wherever it stands in the batch."""

    def _join(
        self, purpose: str, part: Callable[[np.random.Generator, int, slice], np.ndarray]
    ) -> Tensor:
        first = Streams(self.seed, range(1), self.device)._join(purpose, part)
        return first.expand(len(self.replicates), *first.shape[1:])
