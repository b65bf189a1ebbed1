"""What a space is, and the two that list their cells: points, and bins of a box."""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchal.design import layouts
from torchal.models.arrays import (
    Array,
    Device,
    as_rows,
    is_table,
    require_count,
    require_same_index,
)
from torchal.models.columns import column_names
from torchal.models.model import BoundModel, Model
from torchal.models.population import Domain, Mapped, Population, Recorded
from torchal.numerics.matching import nearest_rows
from torchal.numerics.quadrature import Quadrature, equally_weighted, gauss, product_rule
from torchal.numerics.samplers import choose, sobol


class Space(Domain):
    """A set of inputs, divided into K cells that a design can weight."""

    uniforms_per_draw: int = 1

    @property
    @abstractmethod
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one input row."""

    @abstractmethod
    def cells(self, device: Device = None) -> tuple[Tensor, Tensor]:
        """Nodes, (K, q, *row_shape), and weights, (q,), that average a function over each cell."""

    def bind(self, model: Model | BoundModel) -> "Space":
        return self

    def population(self) -> Population:
        return Recorded(self.uniform("cpu").nodes.numpy())

    def uniform(self, device: Device = None) -> Quadrature:
        """A rule for averages over the uniform distribution on the space."""
        nodes, weights = self.cells(device)
        return Quadrature(nodes.flatten(0, 1), weights.repeat(len(nodes)) / len(nodes))

    def nearest(self, rows: Tensor) -> Tensor:
        """The closest row of the space to each of `rows`, with inputs scaled by their ranges."""
        nodes = self.cells(rows.device)[0].flatten(0, 1)
        return nodes[nearest_rows(rows, nodes)]

    def draw(self, weights: Tensor, uniform: Tensor) -> Tensor:
        """Rows, (R, m, *row_shape), from cells chosen in proportion to `weights`, (R or 1, K).

        `uniform`, (R, m, uniforms_per_draw or more), lies in [0, 1). Its first column chooses the
        cell by the inverse distribution function, and the others place the row in it.
        """
        chosen = choose(weights, uniform[..., 0])
        return self._place(chosen, uniform[..., 1 : self.uniforms_per_draw])

    def _place(self, cell: Tensor, position: Tensor) -> Tensor:
        return self.cells(cell.device)[0][cell, 0]


class Points(Space):
    """A finite list of candidate inputs, one per row of `x`."""

    def __init__(self, x: Array, *, name: str = "The space Points(x)") -> None:
        self._name, self.names = name, column_names(x)
        # Only a model can say what the names and labels in a table stand for.
        self._table = copy.deepcopy(x) if _has_names(x) else None
        if self._table is None or len(self) == 0:
            self.x = as_rows(x, name)

    def require_same_index(self, values: Array, name: str) -> None:
        # For `values` that hold something for each of the points.
        require_same_index({self._name: self._table, name: values})

    @cached_property
    def x(self) -> Tensor:
        return as_rows(self._table, self._name)

    def __len__(self) -> int:
        if isinstance(self._table, Mapping):
            return max((np.size(column) for column in self._table.values()), default=0)
        return len(self.x if self._table is None else self._table)

    def __repr__(self) -> str:
        return f"Points({len(self):,} rows)"

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:])

    def bind(self, model: Model | BoundModel) -> "Points":
        return self if self._table is None else Points(model.rows(self._table, self._name))

    def cells(self, device: Device = None) -> tuple[Tensor, Tensor]:
        x = self.x.to(device=device)
        return x[:, None], x.new_ones(1)


class Bins(Space):
    """A box cut into `count` equal bins along each input. Draws are uniform within a bin.

    Each argument is one number, or one per input. The last input varies fastest in the order of
    the bins. Averages over a bin use Gauss quadrature, with `nodes` nodes along each input.
    """

    def __init__(self, low: Array, high: Array, count: Array, *, nodes: int | None = None) -> None:
        self.low, self.high, counts = layouts.per_input(low=low, high=high, count=count)
        layouts.require_ordered(self.low, self.high, strict=True)
        self.count = tuple(
            require_count(int(each) if each.is_integer() else each, "count")
            for each in counts.tolist()
        )
        inputs = len(self.count)
        self.uniforms_per_draw = 1 + inputs
        default = {1: 8, 2: 6, 3: 4, 4: 4}.get(inputs, 3)
        self._stated_nodes = nodes
        self.nodes = default if nodes is None else require_count(nodes, "nodes")
        # A product rule grows exponentially with the inputs, so many get a Sobol rule instead.
        self._per_bin = min(self.nodes**inputs, 1024) if nodes is None else self.nodes**inputs
        layouts.require_size(math.prod(self.count) * self._per_bin, repr(self), "use fewer bins")
        self._width = (self.high - self.low) / counts

    def __repr__(self) -> str:
        return f"Bins({self.low.tolist()}, {self.high.tolist()}, count={list(self.count)})"

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (len(self.count),)

    def cells(self, device: Device = None) -> tuple[Tensor, Tensor]:
        position, weights = self._rule
        bins = torch.arange(math.prod(self.count), device="cpu")
        return self._place(bins[:, None], position).to(device=device), weights.to(device=device)

    def nearest(self, rows: Tensor) -> Tensor:
        return rows.clamp(self.low.to(rows.device), self.high.to(rows.device))

    def population(self) -> Population:
        return Mapped(self._from_unit, len(self.count))

    def _from_unit(self, unit: Tensor) -> Tensor:
        return self.low.lerp(self.high, unit)

    def permuted(self, order: list[int], weights: Tensor) -> tuple["Bins", Tensor]:
        # These bins, and a weight for each, with the inputs in another order.
        count = [self.count[axis] for axis in order]
        bins = Bins(self.low[order], self.high[order], count, nodes=self._stated_nodes)
        return bins, weights.view(self.count).permute(order).flatten()

    @cached_property
    def _rule(self) -> Quadrature:
        inputs = len(self.count)
        if self._per_bin < self.nodes**inputs:
            return equally_weighted(sobol(self._per_bin, inputs))
        return product_rule([gauss(self.nodes)] * inputs)

    def _place(self, cell: Tensor, position: Tensor) -> Tensor:
        strides = [math.prod(self.count[axis + 1 :]) for axis in range(len(self.count))]
        corner = cell[..., None] // cell.new_tensor(strides) % cell.new_tensor(self.count)
        return self.low.to(cell.device) + (corner + position) * self._width.to(cell.device)


class Centres(Points):
    """The centres of bins, as settings to measure at. Averages still run over the whole bins."""

    def __init__(self, bins: Bins) -> None:
        nodes, weights = bins.cells()
        super().__init__(weights @ nodes)
        self._bins = bins

    def uniform(self, device: Device = None) -> Quadrature:
        return self._bins.uniform(device)


def require_space(space: object) -> Space:
    if not isinstance(space, Space):
        raise TypeError(
            f"The space is a {type(space).__name__}; pass Points(x), Bins, Box, Simplex or Grid."
        )
    return space


def _has_names(values: Array) -> bool:
    """Whether `values` has named columns, or text among its cells."""
    if is_table(values):
        return True
    if isinstance(values, Tensor):
        return False
    try:
        return np.asarray(values).dtype.kind in "OUS" and np.ndim(values) > 0
    except (TypeError, ValueError, RuntimeError):  # `as_rows` will say what is wrong
        return False
