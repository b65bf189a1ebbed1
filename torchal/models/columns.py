"""What a row's columns are, and tables and labels as such rows.

A module names its inputs with `input_names`, one for each column, and may map some of those names
to their categories in `input_levels`. In a row, a text label is its index and a number stands for
itself. A module that names none takes the names of the first table that a call is given.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchal.models.arrays import (
    Array,
    Device,
    as_rows,
    as_tensor,
    headings,
    is_table,
    require_row_shape,
    require_same_index,
)


class Named:
    """Something other than a table that may have names for the inputs, as a space does."""

    names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Columns:
    """The names, levels and shape of a row of inputs, as far as they are known."""

    names: tuple[str, ...] | None = None
    levels: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The labels of each categorical input."""
    shape: tuple[int, ...] | None = None
    owner: str = "the model"
    check: Callable[[Tensor, str], None] | None = None
    """The module's `check_inputs(rows, name)`, which refuses rows outside its domain."""

    @classmethod
    def of(cls, module: nn.Module, names: Sequence[str] | None = None) -> "Columns":
        """What the module declares. `names` serve if it has none of its own."""
        names = getattr(module, "input_names", None) or names
        levels = getattr(module, "input_levels", {})
        owner, check = type(module).__name__, getattr(module, "check_inputs", None)
        return cls(None if names is None else tuple(names), levels, owner=owner, check=check)

    @property
    def categorical(self) -> list[int]:
        """The places in a row that hold codes for labels."""
        return [place for place, name in enumerate(self.names or ()) if name in self.levels]

    def rows(self, values: Array, name: str = "x", device: Device = None) -> Tensor:
        """Finite float64 rows, (n, ...). Where both sides have names, they are matched."""
        rows = as_rows(self._arranged(values, name), name, device)
        self.require_fits(rows, name)
        for place, key in enumerate(self.names or ()):
            if key in self.levels:
                _require_codes(rows[:, place], self.levels[key], f"{name}[{key!r}]")
        return rows

    def unchecked_rows(self, values: Array, name: str, device: Device = None) -> Tensor:
        """As `rows`, but there may be none, and they may lie outside the domain or hold NaN."""
        rows = as_tensor(self._arranged(values, name), name, device)
        rows = rows[:, None] if rows.ndim == 1 else rows
        if rows.ndim == 0:
            raise ValueError(f"{name} is the single number {rows.item()}; give one for each row.")
        if len(rows):
            replace(self, check=None).require_fits(rows, name)
        return rows

    def order(self, factors: Sequence[str] | None) -> list[int]:
        """Which of a space's factors each input is. Unnamed ones keep their order."""
        if factors is None or self.names is None:
            return list(range(len(factors or ())))
        if set(factors) != set(self.names):
            raise ValueError(
                f"The space has the factors {list(factors)}, but {self.owner} takes "
                f"{list(self.names)}; give both the same names."
            )
        return [factors.index(name) for name in self.names]

    def table(self, rows: Tensor) -> dict[str, list[Any]]:
        """Flat rows as named columns, with labels in place of their codes."""
        width = rows.shape[1]
        names = self.names or (["x"] if width == 1 else [f"x{i}" for i in range(width)])
        table = dict(zip(names, rows.T.tolist(), strict=True))
        for name in table.keys() & self.levels.keys():
            labels = dict(zip(level_codes(self.levels[name]), self.levels[name], strict=True))
            table[name] = [labels.get(code, code) for code in table[name]]
        return table

    def require_fits(self, rows: Tensor, name: str) -> None:
        if self.names is not None and rows.shape[1:] != (len(self.names),):
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}, but {self.owner} takes {len(self.names)} "
                f"input(s) a row, {list(self.names)}; give one column for each. A parameter that "
                "has no starting value counts as an input."
            )
        if self.shape is not None:
            require_row_shape(rows.shape[1:], name, self.shape, "the model's data")
        if self.check is not None:
            self.check(rows, name)

    def _arranged(self, values: Array, name: str) -> Array:
        """`values`, with named columns in order and labels as codes."""
        if self.names is None:
            return values
        columns = _named_columns(values, self.names, name)
        named = columns is not None
        if not named and self.levels and not isinstance(values, Tensor):
            cells = np.array(values, dtype=object)
            if cells.ndim in (1, 2) and cells.size and cells.size == len(cells) * len(self.names):
                columns = list(cells.reshape(len(cells), -1).T)
        if columns is None:
            return values
        return {
            key: _encode(column, self.levels.get(key), f"{name}[{key!r}]", named)
            for key, column in zip(self.names, columns, strict=True)
        }


def column_names(source: object) -> tuple[str, ...] | None:
    """The names that a table or a space has for its columns, if they are distinct."""
    if isinstance(source, Named):
        return source.names
    names = headings(source) if is_table(source) else []
    return tuple(names) if len(set(names)) == len(names) and not _are_places(names) else None


def input_columns(module: nn.Module, x: Tensor, inputs: Sequence[str]) -> dict[str, Tensor]:
    """Each named column, (n,), of a forward's argument, in the dtype of the parameters."""
    parameter = next(module.parameters())
    if not isinstance(x, Tensor):
        x = Columns.of(module).rows(x, "x", parameter.device)
    rows = x[:, None] if x.ndim == 1 else x
    if rows.shape[1:] != (len(inputs),):
        Columns.of(module, inputs).require_fits(rows, "x")
    return dict(zip(inputs, rows.to(parameter.dtype).unbind(1), strict=True))


def level_codes(labels: Sequence[Any]) -> list[float]:
    """The number that stands for each of a factor's labels in a row.

    A label that reads as a number stands for that number, so a 2 is never taken for another level.
    The others, and labels such as "1.1" and "1.10" that read as one number, count up from 0, or
    from just above the largest such number.
    """
    values = [_as_number(label) for label in labels]
    unused = itertools.count(max((value + 1 for value in values if value is not None), default=0.0))
    counts = Counter(values)
    return [next(unused) if value is None or counts[value] > 1 else value for value in values]


def _as_number(label: Any) -> float | None:
    try:
        return float(label) if math.isfinite(float(label)) else None
    except (TypeError, ValueError):
        return None


def _are_places(names: list[Any]) -> bool:
    """A frame made from an array has only 0, 1, 2... for names."""
    return names == list(range(len(names)))


def _are_records(values: Array, inputs: Sequence[str]) -> bool:
    """Whether `values` lists rows that name the inputs, as dicts or a frame's own rows do."""
    is_listed = isinstance(values, list | tuple) and all(hasattr(row, "keys") for row in values)
    return is_listed and any(key in row for row in values[:1] for key in inputs)


def _named_columns(values: Array, inputs: Sequence[str], name: str) -> list[Any] | None:
    if _are_records(values, inputs):
        return [[row.get(key) for row in values] for key in inputs]
    if not is_table(values):
        return None
    present = headings(values)
    counts = Counter(present)
    if missing := [key for key in inputs if key not in counts]:
        if _are_places(present):
            return None
        raise ValueError(
            f"{name} has no column named {', '.join(map(repr, missing))}; its columns are "
            f"{present}. Rename them, or the model's inputs."
        )
    if repeated := [key for key in inputs if counts[key] > 1]:
        raise ValueError(f"{name} has several columns named {repeated[0]!r}; keep one.")
    columns = {f"{name}[{key!r}]": values[key] for key in inputs}
    require_same_index(columns)
    return list(columns.values())


def _encode(column: Any, labels: Sequence[Any] | None, name: str, named: bool) -> Tensor:
    if labels is None or isinstance(column, Tensor):
        return as_tensor(column, name)
    codes = dict(zip(labels, level_codes(labels), strict=True))
    # Plain rows may hold codes, as a design's points do. A table must hold the labels.
    codes |= {code: code for label, code in codes.items() if not named or _as_number(label) == code}
    cells = np.asarray(column, dtype=object).tolist()
    encoded = [codes.get(cell) for cell in cells]
    if None in encoded:
        row = encoded.index(None)
        raise _unknown_level(name, cells[row], row, labels)
    return as_tensor(encoded, name)


def _require_codes(column: Tensor, labels: Sequence[Any], name: str) -> None:
    (unknown,) = torch.where(~torch.isin(column, column.new_tensor(level_codes(labels))))
    if len(unknown):
        raise _unknown_level(name, column[unknown[0]].item(), int(unknown[0]), labels)


def _unknown_level(name: str, value: object, row: int, labels: Sequence[Any]) -> ValueError:
    return ValueError(
        f"{name} holds {value!r} in row {row}, which is not one of its levels, {list(labels)}; "
        "correct it, or add it to the levels."
    )
