"""Arrangements of points that spaces are built from. They are made on the CPU."""

import math
from itertools import combinations

import torch
from torch import Tensor

from torchal.models.arrays import Array, as_tensor, require_finite

MAX_NODES = 20_000_000
"""The most rows that a space will lay out."""


def per_input(**settings: Array) -> list[Tensor]:
    """Settings, each one number or one per input, as vectors of a common length."""
    vectors = {name: as_tensor(values, name, "cpu") for name, values in settings.items()}
    lengths = {vector.numel() for vector in vectors.values() if vector.ndim}
    if len(lengths) > 1 or 0 in lengths or any(vector.ndim > 1 for vector in vectors.values()):
        found = ", ".join(f"{name}={vector.tolist()}" for name, vector in vectors.items())
        raise ValueError(f"{found} do not describe a space; give one number, or one per input.")
    expanded = [vector.expand(max(lengths, default=1)) for vector in vectors.values()]
    for name, vector in zip(vectors, expanded, strict=True):
        require_finite(vector, name)
    return expanded


def require_ordered(low: Tensor, high: Tensor, *, strict: bool) -> None:
    if (low >= high if strict else low > high).any():
        raise ValueError(
            f"The space is empty: low={low.tolist()} and high={high.tolist()}; "
            "make low less than high for every input."
        )


def require_size(rows: int, what: str, remedy: str) -> None:
    if rows > MAX_NODES:
        raise ValueError(f"{what} needs {rows:,} rows, and the limit is {MAX_NODES:,}; {remedy}.")


def evenly(low: float, high: float, count: int) -> Tensor:
    return torch.linspace(low, high, count, dtype=torch.float64, device="cpu")


def graded(count: int, per_decade: int) -> Tensor:
    """`count` even steps over [0, 1], and geometric ones toward its ends.

    A curve often does everything of interest in the first thousandth of its range of doses.
    """
    even = evenly(0, 1, count)
    if per_decade == 0:
        return even
    top = math.log10(per_decade / 2 / count)
    near = 10 ** evenly(-8, top, round((8 + top) * per_decade))
    return torch.cat([even, near, 1 - near[near > 1e-5][::2]]).unique()


def lattice(components: int, parts: int) -> Tensor:
    """Every mixture whose proportions are multiples of 1 / parts."""
    places = parts + components - 1
    bars = [(-1, *cuts, places) for cuts in combinations(range(places), components - 1)]
    return (torch.tensor(bars, dtype=torch.float64, device="cpu").diff() - 1) / parts


def break_stick(fractions: Tensor) -> Tensor:
    """Mixtures, (n, k + 1), whose components in turn take these fractions of what is left."""
    ones = fractions.new_ones(len(fractions), 1)
    return torch.cat([fractions, ones], 1) * torch.cat([ones, (1 - fractions).cumprod(1)], 1)
