"""Users' arrays and settings, converted and checked at the public boundary."""

import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = Any
"""A tensor, NumPy array, nested list, data frame or dict of columns."""

Device: TypeAlias = torch.device | str | None


def is_table(values: Array) -> bool:
    """Whether `values` has named columns: a data frame, or a dict of columns."""
    return isinstance(values, Mapping) or hasattr(values, "columns")


def headings(table: Array) -> list[Any]:
    if isinstance(table, Mapping):
        return list(table)
    # Arrow's `columns` are the data. Asking the type keeps pandas from answering with a column.
    return list(table.column_names if hasattr(type(table), "column_names") else table.columns)


def require_same_index(arguments: Mapping[str, Array]) -> None:
    """Rows are paired by position, so pandas objects must agree on which row is which."""
    indexes = [(name, index) for name, each in arguments.items() for index in _indexes(each)]
    for (name, index), (other, its) in itertools.pairwise(indexes):
        if len(index) == len(its) and not index.equals(its):
            raise ValueError(
                f"{name} and {other} have different pandas indexes, which begin "
                f"{index[:5].tolist()} and {its[:5].tolist()}, so their rows may not belong "
                "together. Put one in the other's order with .loc[other.index] or, to pair them "
                "by position, pass .to_numpy()."
            )


def _indexes(values: Array) -> list[Any]:
    parts = values.values() if isinstance(values, Mapping) else [values]
    return [part.index for part in parts if hasattr(part, "iloc")]


def as_tensor(values: Array, name: str, device: Device = None) -> Tensor:
    """A float64 copy of `values`, on `device` or else where they are."""
    if isinstance(values, Mapping):
        return _join_columns(values, name, device)
    if not isinstance(values, Tensor):
        values = torch.from_numpy(_as_array(values, name))
        return values.to(device=device)
    if values.is_complex():
        raise _complex(name)
    return values.detach().to(device=device).to(torch.float64, copy=True)  # not every device has it


def _as_array(values: Array, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind == "c":
        raise _complex(name)
    if array.dtype.kind in "mM":
        raise ValueError(f"{name} holds dates or durations; convert them to a unit such as hours.")
    if np.ma.isMaskedArray(values):
        array = np.where(np.ma.getmaskarray(values), np.nan, array)
    if array.dtype.kind in "OUS":
        cells = [_as_number(cell, name, place) for place, cell in np.ndenumerate(array)]
        array = np.reshape(cells, array.shape)
    return np.array(array, dtype=np.float64, order="C")


def _as_number(cell: Any, name: str, place: tuple[int, ...]) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError) as error:
        if cell is None or str(cell) == "<NA>":  # pandas' missing value, without importing pandas
            return float("nan")
        where = "".join(f", {axis} {i}" for axis, i in zip(("row", "column"), place, strict=False))
        raise ValueError(
            f"{name} must be a rectangular array of numbers, but holds {str(cell)[:40]!r}"
            f"{where.replace(',', ' in', 1)}; correct it, or leave it out."
        ) from error


def _complex(name: str) -> ValueError:
    return ValueError(f"{name} holds complex numbers; give their two parts as two columns.")


def _join_columns(table: Mapping[Any, Array], name: str, device: Device) -> Tensor:
    given = {f"{name}[{key!r}]": column for key, column in table.items()}
    require_same_index(given)
    columns = [as_tensor(column, label, device) for label, column in given.items()]
    shapes = {key: tuple(column.shape) for key, column in zip(table, columns, strict=True)}
    if len(set(shapes.values())) != 1 or columns[0].ndim != 1:
        raise ValueError(f"{name} has columns of shapes {shapes}; give lists of one length.")
    return torch.stack([column.to(columns[0].device) for column in columns], dim=1)


def as_rows(values: Array, name: str, device: Device = None) -> Tensor:
    """Finite inputs as rows, (n, ...), with n >= 1. A 1-D array is one input: (n, 1)."""
    rows = as_tensor(values, name, device)
    if rows.ndim == 0 or rows.numel() == 0:
        found = f"the single number {rows.item()}" if rows.ndim == 0 else "empty"
        raise ValueError(f"{name} is {found}; pass an array with at least one row.")
    rows = rows[:, None] if rows.ndim == 1 else rows
    require_finite(rows, name)
    return rows


def as_columns(values: Array, name: str, shape: tuple[int, int], device: Device = None) -> Tensor:
    """Responses or outputs as (n, c), accepting (n,) where c is 1. They are never broadcast."""
    columns = as_tensor(values, name, device)
    expected = shape[:1] if shape[1] == 1 else shape
    if columns.shape not in (shape, expected):
        raise ValueError(
            f"{name} has shape {tuple(columns.shape)}, but {shape[0]} rows of inputs need shape "
            f"{expected}; give one value for each row and each output of the module."
        )
    return columns.reshape(shape)


def finite_rows(rows: Tensor) -> Tensor:
    """Which entries along the first axis hold only finite numbers."""
    return rows.reshape(len(rows), -1).isfinite().all(1)


def require_finite(rows: Tensor, name: str, first_row: int = 0) -> None:
    if rows.sum().isfinite():
        return
    (bad,) = torch.where(~finite_rows(rows))
    if len(bad):
        first = rows[bad[0]].flatten()
        value = first[~first.isfinite()][0].item()
        others = f" (the first of {len(bad)} such rows)" if len(bad) > 1 else ""
        raise ValueError(
            f"{name} holds {value} in row {first_row + int(bad[0])}{others}; "
            "replace such values with finite numbers, or leave their rows out."
        )


def as_names(names: str | Iterable[str], name: str) -> tuple[str, ...]:
    """Distinct names, from one name or several."""
    found = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(item, str) for item in found) or len(set(found)) < len(found):
        raise ValueError(f"{name}={names!r} is not valid; give a list of names, each once.")
    return found


def require_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name}={value!r} is not valid; use True or False.")
    return bool(value)


def require_count(value: object, name: str, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name}={value!r} is not valid; use a whole number, {minimum} or more.")
    return int(value)


def require_positive(value: object, name: str) -> float:
    if not isinstance(value, numbers.Real | Tensor) or not 0 < float(value) < float("inf"):
        raise ValueError(f"{name}={value!r} is not valid; use a finite number above 0.")
    return float(value)


def require_row_shape(
    found: tuple[int, ...], name: str, expected: tuple[int, ...], owner: str
) -> None:
    if tuple(found) != tuple(expected):
        has, needs = (" x ".join(map(str, shape)) for shape in (found, expected))
        raise ValueError(
            f"{name} has {has} input(s) a row, but {owner} has {needs}; give both the same inputs."
        )


def as_device(device: torch.device | str) -> torch.device:
    """The named device, which must be present and hold float64 numbers."""
    try:
        probe = torch.ones(1, dtype=torch.float64, device=device)
        probe.item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(
            f"device={device!r} is not available here; use 'cpu'. ({reason}.)"
        ) from error
    return probe.device
