"""Mixtures: proportions that sum to 1."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchal.design import layouts
from torchal.design.spaces.constraints import Constraint
from torchal.design.spaces.flat import Flat
from torchal.design.spaces.regions import (
    GRID_SIZE,
    SAMPLE_SIZE,
    Region,
    gauss_nodes,
)
from torchal.models.arrays import Array, as_names, require_count
from torchal.models.model import BoundModel, Model
from torchal.numerics.quadrature import Quadrature, gauss, product_rule


class Simplex(Region):
    """Mixtures: proportions of `components` (a count, or their names) that sum to 1.

    `low` and `high` limit each proportion, and are one number or one for each component.
    """

    def __init__(
        self,
        components: int | Sequence[str],
        low: Array = 0.0,
        high: Array = 1.0,
        *,
        constraint: Constraint | None = None,
    ) -> None:
        names = as_names(components, "components") if isinstance(components, Sequence) else None
        count = require_count(components if names is None else len(names), "components", 2)
        low, high, _ = layouts.per_input(low=low, high=high, components=range(count))
        layouts.require_ordered(low, high, strict=False)
        if low.min() < 0 or low.sum() > 1 + 1e-12 or high.sum() < 1 - 1e-12:
            raise ValueError(
                f"The region is empty or infeasible: no proportions from low={low.tolist()} to "
                f"high={high.tolist()} are all 0 or more and sum to 1; widen the limits."
            )
        self._spare = max(1 - float(low.sum()), 0.0)
        self._is_capped = bool((high < low + self._spare - 1e-12).any())
        super().__init__(low, torch.minimum(high, low + self._spare), constraint)
        self.names = names
        ones = torch.ones_like(low)
        self.flat = Flat(ones[None], ones[:1], self.low, self.high, ones)
        self._dimensions, self._fills_cube = count - 1, not self._is_capped
        self.is_listed = not self.continuous.any()
        # Multiples of 6 put the halves and thirds of the classical designs on the grid.
        sizes = {p: math.comb(p + count - 1, p) for p in (1, 2, 3, 4, 6, 12, 24, 60, 240)}
        self._parts = max(p for p, size in sizes.items() if size <= GRID_SIZE or p <= 2)
        self.spacing = 1 / self._parts

    def __repr__(self) -> str:
        return f"Simplex({len(self.low)}, low={self.low.tolist()}, high={self.high.tolist()})"

    def bind(self, model: Model | BoundModel) -> "Simplex":
        order = model.columns.order(self.names)
        if self.names is None or order == sorted(order):
            return self
        back = [order.index(column) for column in range(len(order))]
        own = self.constraint
        constraint = None if own is None else lambda rows: own(rows[:, back])
        names = [self.names[column] for column in order]
        return Simplex(names, self.low[order], self.high[order], constraint=constraint)

    def _layout(self) -> Tensor:
        count = len(self.low)
        centre = self.low.new_full((1, count), 1 / count)
        mixtures = self.low + self._spare * torch.cat([layouts.lattice(count, self._parts), centre])
        mixtures = self.project(mixtures) if self._is_capped else mixtures
        return torch.cat([mixtures, self.scatter(256)]).unique(dim=0)

    def _from_unit(self, unit: Tensor) -> Tensor:
        left = layouts.evenly(len(self.low) - 1, 1, len(self.low) - 1)
        return self.low + self._spare * layouts.break_stick(1 - unit ** (1 / left))

    def _step(self, rows: Tensor, column: int, place: Tensor, scale: Tensor) -> Tensor:
        # Another component makes up the difference. Late digits of a draw are a draw of their own.
        rows = super()._step(rows, column, place, scale)
        other = ((scale * 2**20).frac() * len(self.low)).long()
        return rows.scatter_add_(1, other[:, None], 1 - rows.sum(1, keepdim=True))

    def _exact_rule(self) -> Quadrature | None:
        free = len(self.low) - 1
        if self.constraint is not None or self._is_capped or 3**free > SAMPLE_SIZE:
            return None
        rules = [gauss(gauss_nodes(free), power) for power in reversed(range(free))]
        fractions, weights = product_rule(rules)
        return Quadrature(self.low + self._spare * layouts.break_stick(fractions), weights)
