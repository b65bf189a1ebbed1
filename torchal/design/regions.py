"""Spaces described by their factors and a constraint, on which support points can move."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeAlias

import torch
from torch import Tensor

from torchal.design import layouts
from torchal.design.spaces import Space
from torchal.models.data import Array, Device, as_names, require_count
from torchal.models.model import BoundModel, Model
from torchal.models.population import Quadrature

Constraint: TypeAlias = Callable[[Tensor], Array]
"""Maps rows, (n, inputs), to n booleans: True where a row is allowed."""

GRID_SIZE = 5000
"""About how many points a starting grid has."""

_SAMPLE_SIZE = 2**16


class Region(Space):
    """Inputs between `low` and `high`. Its cells are a grid, from which searches start."""

    def __init__(self, low: Tensor, high: Tensor, constraint: Constraint | None) -> None:
        if constraint is not None and not callable(constraint):
            raise TypeError(
                f"constraint={constraint!r} is not valid; pass a function from rows to booleans, "
                "such as lambda x: x[:, 0] + x[:, 1] <= 1."
            )
        self.low, self.high, self.constraint = low, high, constraint
        self.names: tuple[str, ...] | None = None
        self.continuous = low < high
        """Which inputs can take any value between their ends."""
        self.spacing = 0.1
        """The grid's step, as a share of a continuous input's range."""
        self.is_listed = False
        """Whether the grid is the whole space."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.low.shape)

    def cells(self, device: Device = None) -> tuple[Tensor, Tensor]:
        grid = self._grid.to(device=device)
        return grid[:, None], grid.new_ones(1)

    def uniform(self, device: Device = None) -> Quadrature:
        rule = self._exact_rule() or layouts.equally_weighted(self._feasible_sample())
        return Quadrature(*(part.to(device=device) for part in rule))

    def nearest(self, rows: Tensor) -> Tensor:
        rows = self.snap(rows)
        (outside,) = torch.where(~self.allows(rows))
        if len(outside) == 0:
            return rows
        return rows.index_copy(0, outside, super().nearest(rows[outside]))

    def allows(self, rows: Tensor) -> Tensor:
        """Which of the rows, (..., inputs), meet the constraint."""
        if self.constraint is None or rows.numel() == 0:
            return rows.new_ones(rows.shape[:-1], dtype=torch.bool)
        flat = rows.flatten(0, -2).to("cpu", copy=True)
        answer = torch.as_tensor(self.constraint(flat), device=rows.device)
        if answer.dtype != torch.bool or answer.shape not in ((len(flat),), (len(flat), 1)):
            raise ValueError(
                f"The constraint returned {answer.dtype} of shape {tuple(answer.shape)} for "
                f"{len(flat)} rows; it must return one boolean a row, as x[:, 0] <= x[:, 1] does."
            )
        return answer.reshape(rows.shape[:-1])

    def project(self, rows: Tensor) -> Tensor:
        """The closest rows within the ends. Levels and the constraint are not looked at."""
        return rows.clamp(self.low.to(rows.device), self.high.to(rows.device))

    def snap(self, rows: Tensor) -> Tensor:
        """`project`, and then each input that has levels at its closest one."""
        return self.project(rows)

    def jumps(self, rows: Tensor) -> Tensor:
        """Rows, (n, J, inputs), one change of level away, if the grid may have missed them."""
        return rows[:, None][:, :0]

    @abstractmethod
    def _layout(self) -> Tensor:
        """The grid, before the constraint."""

    @abstractmethod
    def _sample(self, count: int) -> Tensor:
        """At most `count` rows, spread uniformly, before the constraint."""

    @abstractmethod
    def _exact_rule(self) -> Quadrature | None:
        """A product rule for the uniform distribution, if one is small enough and applies."""

    @cached_property
    def _grid(self) -> Tensor:
        layout = self._layout()
        grid = layout[self.allows(layout)]
        if not self.is_listed and len(grid) < min(len(layout), GRID_SIZE) / 10:
            grid = torch.cat([grid, self._feasible_sample(fallback=grid)[:GRID_SIZE]]).unique(dim=0)
        return self._require_rows(grid, len(layout))

    def _feasible_sample(self, fallback: Tensor | None = None) -> Tensor:
        sample = self._sample(_SAMPLE_SIZE)
        sample = sample[self.allows(sample)]
        if len(sample):
            return sample
        return self._require_rows(self._grid if fallback is None else fallback, _SAMPLE_SIZE)

    def _require_rows(self, rows: Tensor, tried: int) -> Tensor:
        if len(rows) == 0:
            raise ValueError(
                f"The region is empty or infeasible: the constraint allows none of {tried:,} "
                f"points of {self!r}. Loosen it, or draw the ends in around what it allows."
            )
        return rows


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
        # Multiples of 6 put the halves and thirds of the classical designs on the grid.
        sizes = {p: math.comb(p + count - 1, p) for p in (1, 2, 3, 4, 6, 12, 24, 60, 240)}
        self._parts = max(p for p, size in sizes.items() if size <= GRID_SIZE or p <= 2)
        self.spacing = 1 / self._parts

    def __repr__(self) -> str:
        return f"Simplex({len(self.low)}, low={self.low.tolist()}, high={self.high.tolist()})"

    def bind(self, model: Model | BoundModel) -> "Simplex":
        order = input_order(self.names, model)
        if self.names is None or order == sorted(order):
            return self
        back = [order.index(column) for column in range(len(order))]
        own = self.constraint
        constraint = None if own is None else lambda rows: own(rows[:, back])
        names = [self.names[column] for column in order]
        return Simplex(names, self.low[order], self.high[order], constraint=constraint)

    def project(self, rows: Tensor) -> Tensor:
        # The projection is clamp(rows - shift), whose sum falls piecewise linearly in the shift.
        low, high = self.low.to(rows.device), self.high.to(rows.device)
        knots = torch.cat([rows - high, rows - low], -1).sort().values
        sums = (rows[..., None, :] - knots[..., None]).clamp(low, high).sum(-1)
        after = (sums >= 1).sum(-1, keepdim=True).clamp(1, knots.shape[-1] - 1)
        above, below = sums.gather(-1, after - 1), sums.gather(-1, after)
        share = ((above - 1) / (above - below)).nan_to_num(0.0).clamp(0, 1)
        shift = knots.gather(-1, after - 1).lerp(knots.gather(-1, after), share)
        mixtures = (rows - shift).clamp(low, high)
        return torch.where(mixtures < low + 1e-15, low, mixtures)

    def _layout(self) -> Tensor:
        count = len(self.low)
        centre = self.low.new_full((1, count), 1 / count)
        mixtures = self.low + self._spare * torch.cat([layouts.lattice(count, self._parts), centre])
        mixtures = self.project(mixtures) if self._is_capped else mixtures
        return torch.cat([mixtures, self._sample(256)]).unique(dim=0)

    def _sample(self, count: int) -> Tensor:
        unit = layouts.sobol(count, len(self.low) - 1)
        left = layouts.evenly(len(self.low) - 1, 1, len(self.low) - 1)
        mixtures = self.low + self._spare * layouts.break_stick(1 - unit ** (1 / left))
        return mixtures[(mixtures <= self.high).all(1)]

    def _exact_rule(self) -> Quadrature | None:
        free = len(self.low) - 1
        if self.constraint is not None or self._is_capped or 3**free > _SAMPLE_SIZE:
            return None
        rules = [layouts.gauss(gauss_nodes(free), power) for power in reversed(range(free))]
        fractions, weights = layouts.product_rule(rules)
        return Quadrature(self.low + self._spare * layouts.break_stick(fractions), weights)


def gauss_nodes(inputs: int) -> int:
    """How many quadrature nodes each of so many continuous inputs gets."""
    return 256 if inputs <= 1 else max(3, min(64, int((4 * GRID_SIZE) ** (1 / inputs))))


def input_order(names: Sequence[str] | None, model: Model | BoundModel) -> list[int]:
    """Which of the named factors each input of the module is. Unnamed ones keep their order."""
    module = model.module if isinstance(model, Model) else model.function.module
    inputs = getattr(module, "input_names", None)
    if names is None or inputs is None:
        return list(range(len(names or ())))
    if set(names) != set(inputs):
        raise ValueError(
            f"The space has the factors {list(names)}, but {type(module).__name__} takes "
            f"{list(inputs)}; give both the same names."
        )
    return [names.index(name) for name in inputs]
