"""Which parts of a user's batch are a module's inputs. Only its labels are ever left out."""

import copy
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from torchal.models.arrays import Array, as_tensor
from torchal.models.columns import Columns
from torchal.models.derivatives.batch import Batch, Inputs, parts_of
from torchal.models.model import Model

LABELS = {"label", "labels", "label_ids", "start_positions", "end_positions"}
_LABELS_UNLESS_TAKEN = {"y", "target", "targets"}


@dataclass(frozen=True)
class Reader:
    """Turns batches of the argument `name` into inputs, by what the module's forward takes."""

    name: str
    columns: Columns
    has_forward: bool
    keywords: frozenset[str]
    places: tuple[str, ...]
    """The names of the forward's positional arguments, of which the first `required` must come."""
    required: int
    keeps_last: bool = False
    """Whether an item's last number, for which the forward has an optional place, is an input."""

    @classmethod
    def of(cls, model: Model, name: str) -> "Reader":
        formals = inspect.signature(model.module.forward).parameters.values()
        places = [p for p in formals if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return cls(
            name,
            model.columns,
            model.forward is not None,
            frozenset(p.name for p in formals),
            tuple(p.name for p in places) or ("x",),
            max(sum(p.default is p.empty for p in places), 1),
        )

    @property
    def has_optional_place(self) -> bool:
        return not self.has_forward and len(self.places) > self.required

    def __call__(self, batch: Any) -> Inputs:
        """One batch from a loader, which may hold labels."""
        if isinstance(batch, Mapping):
            return self.named(batch)
        if not isinstance(batch, tuple | list) or isinstance(batch[0], str):
            return self.in_order([batch])
        if isinstance(batch[0], Mapping) and len(batch) <= 2:
            return self.named(batch[0])
        return self.in_order(batch if self.has_forward else self._without_label(batch))

    def is_table(self, parts: Mapping[str, Any]) -> bool:
        """Whether these are the columns of one input, and not several inputs."""
        keys = self.input_keys(parts)
        if self.has_forward or not all(_is_flat(parts[key]) for key in keys):
            return bool(self.columns.names)
        return bool(self.columns.names) or len(keys) < 2 or not self.keywords.issuperset(keys)

    def named(self, parts: Mapping[str, Any]) -> Inputs:
        keys = self.input_keys(parts)
        if self.is_table(parts):
            table = parts if self.columns.names else {key: parts[key] for key in keys}
            return self.columns.rows(table, self.name)
        later_keywords = self.keywords - {self.places[0]}
        if len(keys) == 1 and not self.has_forward and keys[0] not in later_keywords:
            return self.in_order([parts[keys[0]]])
        return self._batch({key: parts[key] for key in keys}, by_name=True)

    def in_order(self, parts: Sequence[Any]) -> Inputs:
        names = [*self.places, *map(str, range(len(self.places), len(parts)))]
        batch = self._batch(dict(zip(names, parts, strict=False)), by_name=False)
        first = batch.parts[names[0]]
        if len(parts) > 1 or not isinstance(first, Tensor):
            return batch
        return first[:, None] if first.ndim == 1 else first

    def input_keys(self, parts: Mapping[str, Any]) -> list[str]:
        labels = LABELS | (_LABELS_UNLESS_TAKEN - self.keywords)
        return [key for key in parts if key not in labels]

    def _without_label(self, parts: Sequence[Any]) -> Sequence[Any]:
        count, most = len(parts), len(self.places)
        if count <= self.required:
            return parts
        if count > most + 1 or (count <= most and not _is_flat(parts[-1])):
            raise self.unclear(count)
        is_label = count > most or self.places[count - 1] in LABELS | _LABELS_UNLESS_TAKEN
        return parts if self.keeps_last and not is_label else parts[:-1]

    def unclear(self, count: int) -> ValueError:
        return ValueError(
            f"{self.name} has items of {count} parts, and the module takes {list(self.places[:4])}"
            ", so it is not clear which are inputs and which are labels. Make each item a dict "
            "with the forward's names, or pass Model(forward=lambda module, batch: ...)."
        )

    def _batch(self, parts: dict[str, Any], by_name: bool) -> Batch:
        parts = {key: as_part(part, f"{self.name}[{key!r}]") for key, part in parts.items()}
        lengths = {key: len(part) if part.ndim else None for key, part in parts.items()}
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise ValueError(
                f"The inputs in {self.name} have the lengths {lengths}; give each of them one row "
                "for each item, along its first axis."
            )
        return Batch(parts, by_name)


@dataclass(frozen=True)
class Collator:
    """Collates items into inputs, and makes sure that row i is item i."""

    collate: Callable[[Any], Any]
    read: Reader
    takes_batch: bool = False
    """Whether it is given a whole batch, and not a list of items."""

    def __call__(self, items: Any) -> list[Inputs]:
        """The items' rows, in as many batches as their shapes call for."""
        if self.takes_batch:
            return [self.read(self.collate(items))]
        if self.collate is default_collate:
            return [self.read(_stack(list(run))) for _, run in itertools.groupby(items, _shape)]
        # A collator that keeps the order gives a shuffled batch's rows in the shuffled order.
        order = np.random.default_rng(0).permutation(len(items)).tolist()
        order = order[::-1] if order == sorted(order) else order
        rows, shuffled = (
            self.read(self.collate([copy.copy(items[place]) for place in places]))
            for places in (range(len(items)), order)
        )
        if len(rows) != len(items) or not same_rows(rows[order], shuffled):
            raise ValueError(
                f"The collate_fn of {self.read.name} sorts, drops or randomly alters rows, so an "
                "index would name the wrong one. Pass one that keeps each item in its place; "
                "pack_padded_sequence takes unsorted rows with enforce_sorted=False."
            )
        return [rows]


def as_part(values: Array, name: str) -> Any:
    """A tensor in the values' own dtype or, for text, an array of objects."""
    if isinstance(values, Tensor):
        return values.detach()
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(
            f"The rows of {name} differ in length; pad them, or pass a DataLoader with a "
            "collate_fn that does, such as DataCollatorWithPadding(tokenizer)."
        ) from None
    if array.dtype.kind in "OSU":
        return array.astype(object)
    kept = array.dtype in (np.float32, np.uint8, np.int32, np.int64, np.bool_)
    # A copy, since torch takes neither read-only memory nor negative strides.
    return torch.from_numpy(np.array(array)) if kept else as_tensor(array, name)


def is_text(column: Any) -> bool:
    return isinstance(next(iter(column), None), str)


def _stack(items: list[Any]) -> Any:
    """As `default_collate`, which would take a list of numbers for several parts."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _stack([item[key] for item in items]) for key in first}
    if _has_parts(first):
        return tuple(_stack(list(part)) for part in zip(*items, strict=True))
    if isinstance(first, Tensor):
        return torch.stack(items)
    try:
        return np.array(items)
    except ValueError:  # ragged, which a label may be
        return np.fromiter(items, object)


def _has_parts(item: Any) -> bool:
    if not isinstance(item, list):
        return isinstance(item, tuple)
    return not all(isinstance(p, Number | str) for p in item) and not all(
        isinstance(p, list) for p in item
    )


def _shape(item: Any) -> object:
    """Items can be stacked if this is the same for them."""
    if isinstance(item, Mapping):
        return [(key, _shape(part)) for key, part in item.items()]
    if isinstance(item, list | tuple):
        is_numbers = not item or (isinstance(item[0], Number) and isinstance(item, list))
        return len(item) if is_numbers else [*map(_shape, item)]
    return tuple(getattr(item, "shape", ()))


def _is_flat(part: Any) -> bool:
    """Whether it holds one value for each row."""
    if hasattr(part, "shape"):
        return len(part.shape) < 2
    return not isinstance(part, Sequence) or not len(part) or np.ndim(part[0]) == 0


def same_rows(first: Inputs, second: Inputs) -> bool:
    return all(
        a.nan_to_num().equal(b.nan_to_num()) if isinstance(a, Tensor) else np.array_equal(a, b)
        for a, b in zip(parts_of(first), parts_of(second), strict=True)
    )
