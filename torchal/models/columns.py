"""Data frames and labels as rows, for a module that names its inputs.

A module does so with `input_names`, one for each column, and may map some of those names to their
categories in `input_levels`. In a row, a text label is its index and a number stands for itself.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchal.models.arrays import Array, Device, as_rows, as_tensor, is_table


def as_inputs(
    module: nn.Module,
    values: Array,
    name: str,
    device: Device = None,
    inputs: Sequence[str] | None = None,
) -> Tensor:
    """`as_rows`, with columns matched to the module's inputs by name where both have names.

    `inputs` are names to use if the module has none of its own.
    """
    inputs = getattr(module, "input_names", inputs if is_table(values) else None)
    if inputs is None:
        return as_rows(values, name, device)
    levels = getattr(module, "input_levels", {})
    columns = _named_columns(values, inputs, name)
    named = columns is not None
    if not named and levels and not isinstance(values, Tensor):
        cells = np.array(values, dtype=object)
        if cells.ndim in (1, 2) and cells.size and cells.size == len(cells) * len(inputs):
            columns = list(cells.reshape(len(cells), -1).T)
    if columns is not None:
        values = {
            key: _encode(column, levels.get(key), f"{name}[{key!r}]", named)
            for key, column in zip(inputs, columns, strict=True)
        }
    rows = as_rows(values, name, device)
    _require_width(module, rows, inputs, name)
    for key, labels in levels.items():
        _require_codes(rows[:, list(inputs).index(key)], labels, f"{name}[{key!r}]")
    return rows


def column_names(values: Array) -> list[str] | None:
    """The names of a table's columns, if they are distinct words."""
    if not is_table(values):
        return None
    names = _headings(values)
    return names if len({name for name in names if isinstance(name, str)}) == len(names) else None


def input_columns(module: nn.Module, x: Tensor, inputs: Sequence[str]) -> dict[str, Tensor]:
    """Each named column, (n,), of a forward's argument, in the dtype of the parameters."""
    parameter = next(module.parameters())
    if not isinstance(x, Tensor):
        x = as_inputs(module, x, "x", parameter.device)
    rows = x[:, None] if x.ndim == 1 else x
    _require_width(module, rows, inputs, "x")
    return dict(zip(inputs, rows.to(parameter.dtype).unbind(1), strict=True))


def level_codes(labels: Sequence[Any]) -> list[float]:
    """The number that stands for each of a factor's labels in a row.

    A label that reads as a number stands for that number, so a 2 is never taken for another level.
    The others count up from 0, or from just above the largest such number.
    """
    values = [_as_number(label) for label in labels]
    unused = itertools.count(max((value + 1 for value in values if value is not None), default=0.0))
    return [next(unused) if value is None else value for value in values]


def _as_number(label: Any) -> float | None:
    try:
        return float(label) if math.isfinite(float(label)) else None
    except (TypeError, ValueError):
        return None


def _headings(table: Array) -> list[Any]:
    return list(table if isinstance(table, Mapping) else table.columns)


def _named_columns(values: Array, inputs: Sequence[str], name: str) -> list[Any] | None:
    if not is_table(values):
        return None
    present = _headings(values)
    if present == list(range(len(present))):  # a frame made from an array has no names to match
        return None
    if missing := [key for key in inputs if key not in present]:
        raise ValueError(
            f"{name} has no column named {', '.join(map(repr, missing))}; its columns are "
            f"{present}. Rename them, or the model's inputs."
        )
    if repeated := [key for key in inputs if present.count(key) > 1]:
        raise ValueError(f"{name} has several columns named {repeated[0]!r}; keep one.")
    return [values[key] for key in inputs]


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


def _require_width(module: nn.Module, rows: Tensor, inputs: Sequence[str], name: str) -> None:
    if rows.shape[1:] != (len(inputs),):
        raise ValueError(
            f"{name} has shape {tuple(rows.shape)}, but {type(module).__name__} takes "
            f"{len(inputs)} input(s) a row, {list(inputs)}; give one column for each. A parameter "
            "that has no starting value counts as an input."
        )
