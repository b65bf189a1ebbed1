"""Spaces described by their factors and a constraint, on which support points can move."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchal.design.spaces.constraints import Constraint, evaluate, excess, require_no_indicator
from torchal.design.spaces.flat import Flat
from torchal.design.spaces.space import Space
from torchal.errors import DesignError
from torchal.models.arrays import Device
from torchal.models.population import Mapped, Population, Recorded
from torchal.numerics.quadrature import Quadrature, equally_weighted
from torchal.numerics.samplers import sobol

GRID_SIZE = 5000
"""About how many points a starting grid has."""

SAMPLE_SIZE = 2**16
_WALKERS = 4096


class Region(Space):
    """Inputs between `low` and `high`. Its cells are a grid, from which searches start."""

    def __init__(self, low: Tensor, high: Tensor, constraint: Constraint | None) -> None:
        if constraint is not None and not callable(constraint):
            raise TypeError(
                f"constraint={constraint!r} is not valid; pass a function from rows to booleans, "
                "such as lambda x: x[:, 0] + x[:, 1] <= 1."
            )
        self.low, self.high, self.constraint = low, high, constraint
        self._stated = constraint
        self.continuous = low < high
        """Which inputs can take any value between their ends."""
        self.flat: Flat | None = None
        """The equalities, which `project`, `move` and `scatter` keep to."""
        self.spacing = 0.1
        """The grid's step, as a share of a continuous input's range."""
        self.is_listed = False
        """Whether the grid is the whole space."""
        self._dimensions, self._fills_cube = len(low), True

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.low.shape)

    def cells(self, device: Device = None) -> tuple[Tensor, Tensor]:
        grid = self._grid.to(device=device)
        return grid[:, None], grid.new_ones(1)

    def uniform(self, device: Device = None) -> Quadrature:
        rule = self._exact_rule() or equally_weighted(self._feasible_sample())
        return Quadrature(*(part.to(device=device) for part in rule))

    def population(self) -> Population:
        if self.is_listed or self.constraint is not None or not self._fills_cube:
            return Recorded((self._grid if self.is_listed else self._feasible_sample()).numpy())
        return Mapped(self._from_unit, self._dimensions)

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
        answer = evaluate(self.constraint, rows, "constraint")
        return (answer if answer.dtype == torch.bool else answer <= 0).all(1).view(rows.shape[:-1])

    def or_else(self, rows: Tensor, others: Tensor) -> Tensor:
        """The `rows`, with one of the `others` in place of each that breaks the constraint."""
        return rows if self.constraint is None else rows.where(self.allows(rows)[..., None], others)

    def excess(self, rows: Tensor) -> Tensor:
        """By how much each row breaks the constraint: infinitely, if that only says no."""
        if self.constraint is None:
            return rows.new_zeros(rows.shape[:-1])
        return excess(self.constraint, rows)

    @cached_property
    def has_values(self) -> bool:
        """Whether the constraint says how far inside or outside it a row is."""
        return bool((self.excess(self._grid[:GRID_SIZE]) < 0).any())

    def sample(self, count: int) -> Tensor:
        """Those of `count` evenly spread rows that meet the constraint, on the CPU."""
        rows = self.scatter(count)
        return rows[self.allows(rows)]

    def faces(self, count: int = 4096) -> Tensor:
        """Rows with any share of their inputs at an end, before the constraint, on the CPU.

        A rule such as "one additive or the other" allows nothing else.
        """
        cuts, unit = sobol(count, 2 + len(self.low)).tensor_split([2], 1)
        bottom, top = cuts.aminmax(dim=1, keepdim=True)
        rows = self.low.lerp(self.high, ((unit - bottom) / (top - bottom)).clamp(0, 1))
        rows = self.snap(self.move(rows, torch.zeros_like(rows)))
        return rows if self.flat is None else rows[self.flat.contains(rows)]

    def project(self, rows: Tensor) -> Tensor:
        """The closest rows within the ends. Levels and the constraint are not looked at."""
        if self.flat is not None:
            return self.flat.project(rows)
        return rows.clamp(self.low.to(rows.device), self.high.to(rows.device))

    def move(self, origins: Tensor, offsets: Tensor) -> Tensor:
        """Rows as close to `origins + offsets` as the ends allow."""
        if self.flat is not None:
            return self.flat.move(origins, offsets)
        return self.project(origins + offsets)

    def settled(self, rows: Tensor) -> Tensor:
        """Rows within the ends and on the equalities. An input at or past an end is left on it."""
        noise = 1e-12 * (self.high - self.low)
        rows = rows.where(rows > self.low + noise, self.low)
        rows = rows.where(rows < self.high - noise, self.high)
        return rows if self.flat is None else self.flat.move(rows, rows.new_zeros(()))

    @cached_property
    def axes(self) -> Tensor:
        """(k, inputs): a move across the range of each continuous input."""
        return (self.high - self.low).diag()[self.continuous]

    @cached_property
    def ruler(self) -> Tensor:
        """(inputs, k): it turns a move into multiples of the `axes`."""
        return self.axes.T / self.axes.square().sum(1)

    def room(self, rows: Tensor) -> Tensor:
        """(2, n, k): how far each row is from the upper and the lower ends, along the `axes`."""
        return torch.stack([self.high - rows, rows - self.low]) @ self.ruler

    def stencil(self, rows: Tensor, radii: Tensor) -> Tensor:
        """(n, 1 + 2k, inputs): each row, and then `radii`, (n, k), up and down the `axes`."""
        offsets = radii[..., None] * self.axes
        return torch.cat(
            [rows[:, None], self.move(rows[:, None], torch.cat([offsets, -offsets], 1))], 1
        )

    def differences(self, rows: Tensor, radii: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        """Slopes and minus curvatures, (n, k), from `values` on a `stencil`, and the sides, (2, n,
        k), that had one. On equalities, the slopes are right but for a multiple of their normals.
        """
        sides = (values[:, 1:] - values[:, :1]).view(len(rows), 2, len(self.axes)).transpose(0, 1)
        is_open = sides.isfinite() & (self.room(rows) >= radii)
        up, down = sides.where(is_open, 0.0) / radii
        return (
            (up - down) / is_open.sum(0).clamp(min=1),
            -(up + down) * is_open.all(0) / radii,
            is_open,
        )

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
    def _from_unit(self, unit: Tensor) -> Tensor:
        """Uniform rows for uniform points, (n, _dimensions). Some may lie past the ends."""

    def scatter(self, count: int) -> Tensor:
        """At most `count` rows, spread uniformly, before the constraint."""
        rows = self._from_unit(sobol(count, self._dimensions))
        return rows if self._fills_cube else rows[((rows >= self.low) & (rows <= self.high)).all(1)]

    @abstractmethod
    def _exact_rule(self) -> Quadrature | None:
        """A product rule for the uniform distribution, if one is small enough and applies."""

    @cached_property
    def _grid(self) -> Tensor:
        layout = self._layout()
        if self._stated is not None:
            require_no_indicator(self._stated, layout[:: 1 + len(layout) // GRID_SIZE])
        grid = layout[self.allows(layout)]
        if self.constraint is not None and not self.is_listed and len(self.sample(1024)) == 0:
            faces = self.faces(SAMPLE_SIZE // 4)
            grid = torch.cat([grid, faces[self.allows(faces)][:GRID_SIZE]]).unique(dim=0)
        if not self.is_listed and len(grid) < min(len(layout), GRID_SIZE) / 10:
            grid = torch.cat([grid, self._feasible_sample(fallback=grid)[:GRID_SIZE]]).unique(dim=0)
        return self._require_rows(grid, len(layout))

    def _feasible_sample(self, fallback: Tensor | None = None) -> Tensor:
        """Rows spread uniformly over what the constraint allows, however little that is."""
        rows = self.sample(SAMPLE_SIZE)
        if len(rows) >= _WALKERS / 2:
            return rows
        if len(rows) == 0:
            rows = self._grid if fallback is None else fallback
        # Metropolis walks, with steps of every scale. With no row known, values lead them inside.
        rows = rows if len(rows) else self.faces()
        generator, inputs = np.random.default_rng(0), len(self.low)
        rows = self._require_rows(rows, SAMPLE_SIZE).repeat(-(-_WALKERS // len(rows)), 1)
        excess = self.excess(rows).clamp(min=0)
        for step in range(min(100 * inputs, 2000)):
            draws = torch.from_numpy(generator.random((2, len(rows))))
            trial = self._step(rows.clone(), step % inputs, *draws)
            inside = ((trial >= self.low) & (trial <= self.high)).all(1, keepdim=True)
            found = self.excess(trial := trial.where(inside, rows)).clamp(min=0)
            rows, excess = trial.where((found <= excess)[:, None], rows), found.minimum(excess)
        return self._require_rows(rows[excess == 0][:_WALKERS], SAMPLE_SIZE).unique(dim=0)

    def _step(self, rows: Tensor, column: int, place: Tensor, scale: Tensor) -> Tensor:
        """Change one input of `rows`, as likely one way as back, given two uniform draws each."""
        rows[:, column] += (self.high - self.low)[column] * (2 * place - 1) * 1e-3 ** scale.square()
        return rows

    def _require_rows(self, rows: Tensor, tried: int) -> Tensor:
        if len(rows) == 0:
            raise DesignError(
                f"The region is empty or infeasible: the constraint allows none of {tried:,} "
                f"points of {self!r}. Loosen it, or draw the ends in around what it allows. "
                "In place of ==, use equality=."
            )
        return rows


def gauss_nodes(inputs: int) -> int:
    """How many quadrature nodes each of so many continuous inputs gets."""
    return 256 if inputs <= 1 else max(3, min(64, int((4 * GRID_SIZE) ** (1 / inputs))))
