"""Products of continuous, stepped and categorical factors."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchal.design import layouts
from torchal.design.spaces.constraints import Constraint, evaluate, excess
from torchal.design.spaces.flat import Flat
from torchal.design.spaces.regions import GRID_SIZE, Region, gauss_nodes
from torchal.models.arrays import Array, as_names, as_tensor, require_finite, require_positive
from torchal.models.columns import level_codes
from torchal.models.model import BoundModel, Model
from torchal.numerics.matching import first_rows
from torchal.numerics.quadrature import Quadrature, equally_weighted, gauss, product, product_rule

_MAX_LISTED = 1_000_000
"""With more combinations of levels, a grid is a sample of them, and searches go on from there."""
_MAX_MIXED = 60_000


@dataclass(frozen=True)
class Continuous:
    """A factor that can be set anywhere from `low` to `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        layouts.require_ordered(*layouts.per_input(low=self.low, high=self.high), strict=False)


@dataclass(frozen=True)
class Stepped(Continuous):
    """A factor that can be set to low, low + step, and so on as far as `high`."""

    step: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.high - self.low) / require_positive(self.step, "step") > _MAX_LISTED:
            raise ValueError(f"{self!r} has over {_MAX_LISTED:,} levels; use Continuous instead.")

    def levels(self) -> list[float]:
        # Decimal arithmetic gives 0.3, which the user will type back, for three steps of 0.1.
        low, high, step = (Decimal(str(float(x))) for x in (self.low, self.high, self.step))
        count = int((high - low) / step + Decimal("1e-9")) + 1
        return [min(float(low + index * step), float(high)) for index in range(count)]


Factor: TypeAlias = Continuous | Iterable[Any]


class Grid(Region):
    """Every combination of named factors: `Continuous`, `Stepped`, or a list of levels.

    `constraint` maps rows to booleans, or to values that must be 0 or less, and `equality` to
    linear values that must be 0. They see the factors in the order given here, with a text label as
    its place in its list. So does the module, unless it names its own inputs and levels.
    """

    def __init__(
        self,
        factors: Mapping[str, Factor],
        *,
        constraint: Constraint | None = None,
        equality: Constraint | None = None,
    ) -> None:
        if not isinstance(factors, Mapping) or not factors:
            raise ValueError(
                f"The space is empty: Grid needs a dict of factors, not {factors!r}; pass one such "
                'as {"time": Continuous(0, 1), "catalyst": ["A", "B"]}.'
            )
        self.factors = {name: _checked(name, factor) for name, factor in factors.items()}
        self._levels = [_codes(name, factor) for name, factor in self.factors.items()]
        """Each factor's values, or its two ends if it is continuous."""
        low, high = (
            torch.stack([f(each) for each in self._levels]) for f in (torch.amin, torch.amax)
        )
        super().__init__(low, high, constraint)
        self.names = as_names(factors, "The factors")
        ranges = [isinstance(factor, Continuous) for factor in self.factors.values()]
        self.continuous = low.new_tensor(ranges, dtype=torch.bool)
        self._discrete = {i: self._levels[i].sort().values for i, r in enumerate(ranges) if not r}
        self._moving = sum(ranges)
        self._combinations = math.prod(map(len, self._discrete.values()))
        # An odd number of steps puts the centre on the grid.
        steps = int((GRID_SIZE / self._combinations) ** (1 / max(self._moving, 1)))
        self._steps = min(max(3, steps - 1 | 1), 201 if self._moving == 1 else 41)
        self.spacing = 1 / (self._steps - 1)
        limit = _MAX_MIXED if self._moving else _MAX_LISTED
        self._is_sampled = self._combinations * self._steps**self._moving > limit
        self.is_listed = not self._moving and not self._is_sampled
        self._rules = {"constraint": constraint, "equality": equality}
        if equality is not None:
            self._keep_to(equality)

    def __repr__(self) -> str:
        sizes = {n: f if isinstance(f, Continuous) else f[:8] for n, f in self.factors.items()}
        return f"Grid({sizes})"

    def bind(self, model: Model | BoundModel) -> "Grid":
        names = list(self.factors)
        order = model.columns.order(self.names)
        declared = model.columns.levels
        if self.names is None or (order == sorted(order) and not declared):
            return self
        recoded = {n: _recode(n, self.factors[n], declared[n]) for n in names if n in declared}

        def in_own_terms(rule: Constraint, rows: Tensor) -> Array:
            rows = rows[:, [order.index(column) for column in range(len(order))]]
            for name, codes in recoded.items():
                column = names.index(name)
                place = (rows[:, column, None] == rows.new_tensor(codes)).int().argmax(1)
                rows[:, column] = self._levels[column][place]
            return rule(rows)

        factors = {names[i]: recoded.get(names[i], self.factors[names[i]]) for i in order}
        rules = {key: partial(in_own_terms, rule) for key, rule in self._rules.items() if rule}
        grid = Grid(factors, **rules)
        return grid.sampled() if self._is_sampled else grid

    def sampled(self) -> "Grid":
        # The same space, searched from a sample of its combinations however few they are.
        grid = Grid(self.factors, **self._rules)
        grid._is_sampled, grid.is_listed = True, False
        return grid

    def snap(self, rows: Tensor) -> Tensor:
        rows = rows.clone()
        for column, levels in self._discrete.items():
            rows[..., column] = levels.to(rows.device)[_place(rows[..., column], levels)]
        return self.project(rows)

    def landmarks(self) -> list[Tensor]:
        # Each factor's ends and middle or, if it has levels, up to nine of those.
        return [
            levels[layouts.evenly(0, len(levels) - 1, 9).round().long().unique()]
            if (levels := self._discrete.get(column)) is not None
            else ends[0].lerp(ends[1], layouts.evenly(0, 1, 3))
            for column, ends in enumerate(self._levels)
        ]

    def jumps(self, rows: Tensor) -> Tensor:
        changed = [super().jumps(rows)]
        for column, levels in self._discrete.items() if self._is_sampled else ():
            place = _place(rows[:, column], levels)[:, None]
            offsets = place.new_tensor([2**k for k in range((len(levels) - 1).bit_length() + 1)])
            places = (place + torch.cat([offsets, -offsets])).clamp(0, len(levels) - 1)
            if len(levels) <= 8:
                places = (place + torch.arange(1, len(levels), device=rows.device)) % len(levels)
            changed.append(rows[:, None].repeat(1, places.shape[1], 1))
            changed[-1][..., column] = levels.to(rows.device)[places]
        return self.project(torch.cat(changed, 1))

    def _keep_to(self, equality: Constraint) -> None:
        probes = self.scatter(8 * len(self.low) + 64)
        values = evaluate(equality, probes, "equality") if callable(equality) else None
        if values is None or values.dtype == torch.bool:
            raise TypeError(
                "equality must be a function whose values are 0 where it holds; for a sum of 1, "
                "pass lambda x: x.sum(1) - 1."
            )
        flat = Flat.of(probes, values.double(), self.low, self.high, self.continuous)
        if flat.is_solvable:
            self.flat, self._fills_cube = flat, False
        elif self._is_sampled or (flat.normals * flat.scales).any():
            raise ValueError(
                "equality ties factors that have levels, and they cannot all be listed; make one "
                "factor of each equality Continuous, or use constraint=."
            )
        if self.flat is None or not flat.is_always_reached:
            self.constraint = partial(_both, flat, self.constraint)

    def _layout(self) -> Tensor:
        grid = self._lattice()
        if self.flat is None:
            return grid
        grid = self.project(torch.cat([grid, self.faces(1024)]))
        span = (self.high - self.low).clamp(min=1e-300)
        return grid[first_rows(((grid - self.low) / span).round(decimals=12))]

    def _lattice(self) -> Tensor:
        if self._is_sampled:
            sample = self.scatter(2 * GRID_SIZE)
            # Optimal designs favour the ends and the middle of each factor.
            thirds = ((sample - self.low) / (self.high - self.low)).nan_to_num(0.0).mul(3).floor()
            extremes = self.snap(self.low.lerp(self.high, thirds.clamp(max=2) / 2))
            return torch.cat([extremes, sample]).unique(dim=0)
        per_decade = {201: 10, 41: 2}.get(self._steps, 2 if self._moving == 1 else 0)
        unit = layouts.graded(self._steps, per_decade)
        axes = [
            self._discrete[i] if i in self._discrete else ends[0].lerp(ends[1], unit)
            for i, ends in enumerate(self._levels)
        ]
        grid = product(axes)
        # Few steps cannot tell apart the higher powers of an input, which scattered points do.
        return torch.cat([grid, self.scatter(1024)]) if self._moving and self._steps < 41 else grid

    def _from_unit(self, unit: Tensor) -> Tensor:
        rows = self.low.lerp(self.high, unit)
        for column, levels in self._discrete.items():
            rows[:, column] = levels[(unit[:, column] * len(levels)).long()]
        return rows if self.flat is None else self.flat.solved(rows)

    def _step(self, rows: Tensor, column: int, place: Tensor, scale: Tensor) -> Tensor:
        if (levels := self._discrete.get(column)) is None:
            rows = super()._step(rows, column, place, scale)
        else:
            rows[:, column] = levels[(place * len(levels)).long()]
        return rows if self.flat is None else self.flat.solved(rows)

    def _exact_rule(self) -> Quadrature | None:
        if self.is_listed:
            return equally_weighted(self._grid)
        count = gauss_nodes(self._moving)
        is_cut = self.constraint is not None or self.flat is not None
        if is_cut or self._combinations * count**self._moving > 4 * _MAX_MIXED:
            return None
        unit, weights = gauss(count)
        return product_rule(
            [
                equally_weighted(self._discrete[i])
                if i in self._discrete
                else Quadrature(ends[0].lerp(ends[1], unit), weights)
                for i, ends in enumerate(self._levels)
            ]
        )


class Box(Grid):
    """Continuous inputs from `low` to `high`, each one number or one for each input."""

    def __init__(
        self,
        low: Array,
        high: Array,
        *,
        constraint: Constraint | None = None,
        equality: Constraint | None = None,
    ) -> None:
        low, high = layouts.per_input(low=low, high=high)
        layouts.require_ordered(low, high, strict=False)
        ends = enumerate(zip(low.tolist(), high.tolist(), strict=True))
        factors = {f"x{i}": Continuous(*pair) for i, pair in ends}
        super().__init__(factors, constraint=constraint, equality=equality)
        self.names = None

    def __repr__(self) -> str:
        return f"Box({self.low.tolist()}, {self.high.tolist()})"


def _both(flat: Flat, constraint: Constraint | None, rows: Tensor) -> Tensor:
    is_on = flat.contains(rows)
    return is_on if constraint is None else excess(constraint, rows).where(is_on, math.inf)


def _checked(name: str, factor: Factor) -> Continuous | list[Any]:
    """A range that has room in it, or else a list of distinct levels."""
    if isinstance(factor, Continuous):
        if isinstance(factor, Stepped):
            return factor.levels()
        return factor if factor.low < factor.high else [float(factor.low)]
    single = isinstance(factor, str) or not isinstance(factor, Iterable)
    levels = [factor] if single else list(getattr(factor, "tolist", lambda: factor)())
    if not levels:
        raise ValueError(f"The space is empty: {name!r} has no levels; list at least one.")
    if isinstance(factor, tuple) and len(levels) == 2 and isinstance(levels[0], numbers.Real):
        raise ValueError(
            f"{name!r} is {factor}, which could be a range or two levels; write "
            f"Continuous{factor} for the range, or {levels} for the levels."
        )
    return list(dict.fromkeys(levels))


def _codes(name: str, factor: Continuous | list[Any]) -> Tensor:
    values = [factor.low, factor.high] if isinstance(factor, Continuous) else level_codes(factor)
    codes = as_tensor(values, name)
    require_finite(codes, f"The factor {name!r}")
    return codes


def _recode(name: str, factor: Continuous | list[Any], labels: Sequence[Any]) -> list[float]:
    codes = level_codes(labels)
    lookup = dict(zip([*codes, *labels], codes * 2, strict=True))
    if isinstance(factor, Continuous) or any(level not in lookup for level in factor):
        raise ValueError(
            f"The space gives {name!r} as {factor}, but the module's levels for it are "
            f"{list(labels)}; list some or all of those."
        )
    return [lookup[level] for level in factor]


def _place(values: Tensor, levels: Tensor) -> Tensor:
    """The index of the closest of the sorted levels."""
    return torch.bucketize(values.contiguous(), ((levels[1:] + levels[:-1]) / 2).to(values.device))
