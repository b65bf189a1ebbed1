"""Where measurements may be taken: listed points, or bins of a box."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from torchal.models.data import Array, Device, as_rows, as_tensor, require_count, require_finite

MAX_NODES = 20_000_000
"""The most rows that a space will lay out."""


class Space(ABC):
    """A set of inputs, divided into K cells that a design can weight."""

    row_shape: tuple[int, ...]
    """The shape of one input row."""
    uniforms_per_draw: int = 1

    @abstractmethod
    def cells(self, device: Device = None) -> tuple[Tensor, Tensor]:
        """Nodes, (K, q, *row_shape), and weights, (q,), that average a function over each cell."""

    def draw(self, weights: Tensor, uniform: Tensor) -> Tensor:
        """Rows, (R, m, *row_shape), from cells chosen in proportion to `weights`, (R or 1, K).

        `uniform`, (R, m, uniforms_per_draw or more), lies in [0, 1). Its first column chooses the
        cell by the inverse distribution function, and the others place the row in it.
        """
        cumulative = weights.cumsum(-1)
        cumulative = (cumulative / cumulative[:, -1:]).squeeze(0)
        chosen = torch.searchsorted(cumulative, uniform[..., 0].contiguous(), right=True)
        # A replicate with NaN weights sorts past the end.
        chosen = chosen.clamp(max=weights.shape[-1] - 1)
        return self._place(chosen, uniform[..., 1 : self.uniforms_per_draw])

    def _place(self, cell: Tensor, position: Tensor) -> Tensor:
        return self.cells(cell.device)[0][cell, 0]


class Points(Space):
    """A finite list of candidate inputs, one per row of `x`."""

    def __init__(self, x: Array) -> None:
        self.x = as_rows(x, "The space Points(x)")
        self.row_shape = tuple(self.x.shape[1:])

    def __repr__(self) -> str:
        return f"Points({len(self.x)} rows of shape {self.row_shape})"

    def cells(self, device: Device = None) -> tuple[Tensor, Tensor]:
        x = self.x.to(device=device)
        return x[:, None], x.new_ones(1)


class Bins(Space):
    """A box cut into `count` equal bins along each input. Draws are uniform within a bin.

    Each argument is one number, or one per input. The last input varies fastest in the order of
    the bins. Averages over a bin use Gauss quadrature, with `nodes` nodes along each input.
    """

    def __init__(self, low: Array, high: Array, count: Array, *, nodes: int | None = None) -> None:
        self.low, self.high, counts = per_input(low=low, high=high, count=count)
        require_ordered(self.low, self.high, strict=True)
        self.count = tuple(
            require_count(int(each) if each.is_integer() else each, "count")
            for each in counts.tolist()
        )
        inputs = len(self.count)
        self.row_shape = (inputs,)
        self.uniforms_per_draw = 1 + inputs
        default = {1: 8, 2: 6, 3: 4, 4: 4}.get(inputs, 3)
        self.nodes = default if nodes is None else require_count(nodes, "nodes")
        # A product rule grows exponentially with the inputs, so many get a Sobol rule instead.
        self._per_bin = min(self.nodes**inputs, 1024) if nodes is None else self.nodes**inputs
        require_size(math.prod(self.count) * self._per_bin, repr(self), "use fewer bins")
        self._width = (self.high - self.low) / counts

    def __repr__(self) -> str:
        return f"Bins({self.low.tolist()}, {self.high.tolist()}, count={list(self.count)})"

    def cells(self, device: Device = None) -> tuple[Tensor, Tensor]:
        inputs = len(self.count)
        if self._per_bin == self.nodes**inputs:
            roots, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(self.nodes))
            position = product([(roots + 1) / 2] * inputs)
            weights = product([weights / 2] * inputs).prod(-1)
        else:
            position = sobol(self._per_bin, inputs)
            weights = position.new_full((self._per_bin,), 1 / self._per_bin)
        bins = torch.arange(math.prod(self.count), device="cpu")
        return self._place(bins[:, None], position).to(device=device), weights.to(device=device)

    def _place(self, cell: Tensor, position: Tensor) -> Tensor:
        strides = [math.prod(self.count[axis + 1 :]) for axis in range(len(self.count))]
        corner = cell[..., None] // cell.new_tensor(strides) % cell.new_tensor(self.count)
        return self.low.to(cell.device) + (corner + position) * self._width.to(cell.device)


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


def product(axes: list[Tensor]) -> Tensor:
    """Every combination of one value from each axis, (n, axes), the last varying fastest."""
    return torch.cartesian_prod(*axes).reshape(-1, len(axes))


def sobol(count: int, inputs: int, seed: int = 0) -> Tensor:
    """Evenly spread points of the unit cube, (count, inputs), on the CPU."""
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(inputs, scramble=True, seed=seed)
        return engine.draw(count, dtype=torch.float64)
