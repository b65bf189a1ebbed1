"""Many data sets, however they are laid out, as one table of rows."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchal.estimation.groups.model import read_labels
from torchal.estimation.responses import require_sides
from torchal.models.arrays import Array, as_tensor, headings, is_table, require_same_index
from torchal.models.model import Model


class Table(NamedTuple):
    """The N rows of R data sets, one set after another. Nothing in them has been checked."""

    model: Model
    """With the names of x's columns, if it had none."""
    labels: Sequence[Hashable]
    lengths: Tensor
    """(R,)."""
    x: Tensor
    """(N, ...), or (n, ...) where every set has the same n inputs."""
    columns: dict[str, Tensor]
    """y, and any of weights, trials and censored, each (N, 1) or (N, c)."""


def read_table(model: Model, x: Array, columns: Mapping[str, Array], by: object) -> Table:
    if by is not None:
        return _from_long(model, x, columns, by)
    y = columns["y"]
    if isinstance(y, Mapping) or (isinstance(y, list | tuple) and _is_ragged(y)):
        return _from_parts(model, x, columns)
    require_same_index({k: v for k, v in columns.items() if np.ndim(_on_host(v)) > 1})
    block = as_tensor(y, "y", model.device)
    if block.ndim not in (2, 3) or not block.numel():
        raise ValueError(
            f"y has shape {tuple(block.shape)}; give one row of responses for each data set, or "
            "label each response's data set with by=. For one data set, use fit."
        )
    count, length = block.shape[:2]
    flat = {k: _spread(block if k == "y" else v, k, block) for k, v in columns.items()}
    labels = y.index.tolist() if hasattr(y, "iloc") else range(count)
    lengths = torch.full((count,), length, device=model.device)
    model, rows = _inputs_of_block(model, x, y, count, length)
    return Table(model, labels, lengths, rows, flat)


def _from_long(model: Model, x: Array, columns: Mapping[str, Array], by: object) -> Table:
    """The sets are numbered in the order of their first rows."""
    require_same_index({"x": x, **columns, "by": by})
    model = model.named_by(x)
    rows = _rows(model, x, "x")
    numbers: dict[Hashable, int] = {}
    owners = [numbers.setdefault(label, len(numbers)) for label in read_labels(by, len(rows), "by")]
    sets = torch.from_numpy(np.array(owners)).to(rows.device)
    order = sets.argsort(stable=True)
    flat = {k: _per_row(v, k, len(rows), rows.device)[order] for k, v in columns.items()}
    return Table(model, list(numbers), sets.bincount(), rows[order], flat)


def _from_parts(model: Model, x: Array, columns: Mapping[str, Array]) -> Table:
    """y has an entry for each set. So has any other argument, unless it is shared."""
    y = columns["y"]
    labels = list(y) if isinstance(y, Mapping) else range(len(y))
    if not labels:
        raise ValueError("y is empty; give at least one data set.")

    def parts(values: Array) -> list[Array] | None:
        if isinstance(values, Mapping):
            return [values[key] for key in labels] if values.keys() >= set(labels) else None
        is_listed = isinstance(values, list | tuple) and len(values) == len(labels)
        return list(values) if is_listed and all(map(_has_rows, values)) else None

    given = {"x": x, **columns}
    each = {name: parts(values) or [values] * len(labels) for name, values in given.items()}
    model = model.named_by(each["x"][0])
    joined: dict[str, list[Tensor]] = {name: [] for name in given}
    for place, label in enumerate(labels):
        own = {f"{name}[{label!r}]": values[place] for name, values in each.items()}
        require_same_index(own)
        (title, inputs), *others = own.items()
        joined["x"].append(rows := _rows(model, inputs, title))
        for name, (title, values) in zip(columns, others, strict=True):
            joined[name].append(_per_row(values, title, len(rows), rows.device))
    lengths = torch.tensor([len(rows) for rows in joined["x"]], device=model.device)
    flat = {name: _joined(values, name, labels) for name, values in joined.items()}
    return Table(model, labels, lengths, flat.pop("x"), flat)


def _inputs_of_block(
    model: Model, x: Array, y: Array, count: int, length: int
) -> tuple[Model, Tensor]:
    if isinstance(x, list | tuple) and x and is_table(x[0]) and _has_rows(x[0][headings(x[0])[0]]):
        model = model.named_by(x[0])
        parts = [_rows(model, part, f"x[{place}]") for place, part in enumerate(x)]
        if [len(part) for part in parts] != [length] * count:
            raise ValueError(f"y needs {count} tables of {length} rows in x; give it those.")
        return model, torch.cat(parts)
    if isinstance(x, Mapping) and any(np.ndim(_on_host(v)) != 1 for v in x.values()):
        x = {key: _spread_column(values, key, count, length) for key, values in x.items()}
        return (model := model.named_by(x)), _rows(model, x, "x")
    # A frame shaped as y holds one input for each response, unless the model names its columns.
    shape, names = np.shape(_on_host(x)), model.columns.names or ()
    is_each = shape[:2] == (count, length) and not (len(shape) == 2 and len(names) > 1)
    if is_each or (shape[:2] == (1, length) and length > 1):
        require_same_index({"x": x, "y": y})
        cells = (x if isinstance(x, Tensor) else np.asarray(x)).reshape(-1, *shape[2:])
        return model, _rows(model, cells, "x") if is_each else model.rows(cells)
    model = model.named_by(x)
    if len(rows := model.rows(x)) != length:
        turned = " If y has a column for each data set, pass y.T." * (len(rows) == count)
        if np.shape(_on_host(y))[2:] == (len(rows),):
            turned = f" If y is an image of curves, pass y.reshape(-1, {len(rows)})."
        raise ValueError(
            f"y has {count} data sets of {length} responses, but x has shape {tuple(rows.shape)}; "
            f"give {length} rows of inputs to share, or that many for each data set.{turned}"
        )
    return model, rows


def _rows(model: Model, values: Array, name: str) -> Tensor:
    return model.columns.unchecked_rows(values, name, model.device)


def _spread_column(values: Array, key: Hashable, count: int, length: int) -> np.ndarray:
    """One input, which may be shared, or be one for each data set, (R, 1)."""
    cells = np.asarray(_on_host(values))
    if cells.shape not in ((), (length,), (count, 1), (count, length)):
        raise ValueError(
            f"x[{key!r}] has shape {cells.shape}; give it the shape ({length},) to share it, "
            f"({count}, 1) for one value a data set, or ({count}, {length})."
        )
    return np.broadcast_to(cells, (count, length)).flatten()


def _spread(values: Array, name: str, y: Tensor) -> Tensor:
    """Values that are shaped as the block `y`, or as its rows, or that every set shares."""
    block = y if values is y else _numbers(values, name, y.device)
    shape = block.shape
    if shape in (y.shape, y.shape[:2]):
        return block.reshape(y.shape[0] * y.shape[1], -1)
    if shape in ((), y.shape[1:2], y.shape[1:]):
        return _per_row(block, name, y.shape[1], y.device).repeat(len(y), 1)
    raise ValueError(
        f"{name} has shape {tuple(shape)}; give it y's shape, {tuple(y.shape)}, or one value for "
        f"each of the {y.shape[1]} rows of a data set."
    )


def _per_row(values: Array, name: str, count: int, device: torch.device) -> Tensor:
    column = _numbers(values, name, device)
    column = column.expand(count) if column.ndim == 0 and not name.startswith("y") else column
    if column.ndim not in (1, 2) or len(column) != count:
        raise ValueError(
            f"{name} has shape {tuple(column.shape)}, but there are {count} rows of inputs; give "
            "one value for each row."
        )
    return column[:, None] if column.ndim == 1 else column


def _numbers(values: Array, name: str, device: torch.device) -> Tensor:
    if name.startswith("censored"):
        require_sides(values)
    return as_tensor(values, name, device)


def _joined(parts: list[Tensor], name: str, labels: Sequence[Hashable]) -> Tensor:
    filled = [pair for pair in zip(labels, parts, strict=True) if len(pair[1])]
    for label, part in filled:
        if part.shape[1:] != filled[0][1].shape[1:]:
            raise ValueError(
                f"{name}[{label!r}] has shape {tuple(part.shape)}, but {name}[{filled[0][0]!r}] "
                f"has {tuple(filled[0][1].shape)}; give every data set the same columns."
            )
    return torch.cat([part for _, part in filled] or parts)


def _is_ragged(values: Sequence[Array]) -> bool:
    return all(map(_has_rows, values)) and len({len(each) for each in values}) != 1


def _has_rows(values: Array) -> bool:
    is_sized = hasattr(values, "__len__") and not isinstance(values, str)
    return is_sized and getattr(values, "ndim", 1) > 0


def _on_host(values: Array) -> Array:
    return values.detach().cpu() if isinstance(values, Tensor) else values
