"""Pools of any kind, read in order, a chunk at a time."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from torchal.models.arrays import Array, require_finite
from torchal.models.derivatives.batch import Batch, Inputs, join, row_shapes, tensors_in
from torchal.numerics.chunks import slices, tile_size
from torchal.pool.indexing import marked, reload
from torchal.pool.inputs import as_part, same_rows

_PROBE_ROWS = 8
_HOST = torch.device("cpu")


class Rows(ABC):
    """Inputs that the user passed as `name`: all `extent` of them, or those in `numbering`."""

    def __init__(self, name: str, extent: int, numbering: list[int] | None = None) -> None:
        self.name, self.extent, self._numbering = name, extent, numbering
        self.count = extent if numbering is None else len(numbering)
        self.weights: Tensor | None = None
        """How much each row counts, if not all alike. Their mean is 1."""

    @abstractmethod
    def _batches(self, size: int) -> Iterable[Inputs]:
        """The rows in order, if possible `size` at a time."""

    @abstractmethod
    def only(self, positions: Tensor) -> "Rows":
        """The rows at these rising positions, which keep the user's indices."""

    def by_length(self) -> "Rows":
        """The same rows, in an order in which few need padding and many share a pass."""
        return self

    def singly(self) -> Iterator[Inputs]:
        """Each row by itself, with no padding for the sake of another."""
        return (row for _, row in self.chunks(1, _HOST))

    def spread(self, count: int) -> "Rows":
        """At most `count` rows, drawn alike from any pool of this length."""
        drawn = np.random.default_rng(0).choice(self.count, min(count, self.count), replace=False)
        if self._numbering is not None:
            drawn = np.argsort(self._numbering)[drawn]
        return self.only(torch.from_numpy(np.sort(drawn)))

    def chunks(self, size: int, device: torch.device) -> Iterator[tuple[int, Inputs]]:
        """Finite rows in their own dtype, at most `size` at a time, and the first's position."""
        first = 0
        if self.count == 0:
            return
        for batch in self._batches(size):
            rows = batch.to(device)
            # A mask that is added to attention's scores holds infinities.
            for key, part in rows.parts.items() if isinstance(rows, Batch) else [("", rows)]:
                if isinstance(part, Tensor) and "mask" not in key:
                    self.require_finite(part, self.name, first)
            for chunk in rows[: self.count - first].split(size):
                yield first, chunk
                first += len(chunk)
            if first == self.count:
                return
        raise ValueError(
            f"{self.name} ended after {first} of its {self.count} rows; it must give the same rows "
            "each time that it is read."
        )

    def table(self, device: torch.device) -> Tensor:
        """Rows that are one array of numbers, as one float64 tensor."""
        return torch.cat([tensors_in(x)[0].double() for _, x in self.chunks(self.count, device)])

    def require_finite(self, values: Tensor, what: str, first: int) -> None:
        """Raise a ValueError that names the row as the user would, given the first's position."""
        if self._numbering is None:
            require_finite(values, what, first)
        elif not values.isfinite().all():
            for row, number in zip(values.split(1), self._numbering[first:], strict=False):
                require_finite(row, what, number)

    def numbers(self, positions: Tensor) -> Tensor:
        """The user's indices for rows at these `positions`."""
        if self._numbering is None:
            return positions
        return positions.new_tensor(self._numbering)[positions]

    @property
    def indices(self) -> Tensor:
        """The user's index for each row."""
        return self.numbers(torch.arange(self.count, device=_HOST))

    def available(self, source: Any, exclude: Array | None, n: int) -> Tensor:
        """A mask of the positions that may be picked, of which there must be `n`."""
        if self.count == 0:
            raise ValueError(f"{self.name} is empty; pass at least one unlabelled row.")
        mask = ~marked(source, self.extent, [] if exclude is None else exclude, "exclude")
        mask = mask if self._numbering is None else mask[self._numbering]
        if n > (count := int(mask.sum())):
            where = "in the pool" if count == self.count else "of the pool that are not excluded"
            raise ValueError(
                f"n={n} is more than the {count} rows {where}; ask for at most {count}."
            )
        return torch.from_numpy(mask)

    @cached_property
    def probe(self) -> Inputs:
        """A few rows to try a module on."""
        return next(self.chunks(_PROBE_ROWS, _HOST))[1]


class ArrayRows(Rows):
    def __init__(self, name: str, array: Any, numbering: list[int] | None = None) -> None:
        super().__init__(name, len(array), numbering)
        self._array = array

    def check(self) -> "ArrayRows":
        """Reading is cheap next to the network, so a bad row is reported before any real work."""
        tile = tile_size(self._array.device if isinstance(self._array, Tensor) else _HOST)
        for part in slices(self.count, 4 * tile // max(math.prod(self._array.shape[1:]), 1)):
            require_finite(as_part(self._array[part], self.name), self.name, part.start)
        return self

    def only(self, positions: Tensor) -> Rows:
        return ArrayRows(self.name, self._array, self.numbers(positions).tolist())

    def _batches(self, size: int) -> Iterable[Inputs]:
        for first in range(0, self.count, size):
            part = slice(first, first + size)
            yield self._at(part if self._numbering is None else self._numbering[part])

    def _at(self, index: Any) -> Inputs:
        if isinstance(self._array, Batch):
            return self._array[index]
        rows = as_part(self._array[index], self.name)
        return rows[:, None] if rows.ndim == 1 else rows

    @cached_property
    def probe(self) -> Inputs:
        return self._at(slice(None, None, -(-self.extent // _PROBE_ROWS)))


class LoadedRows(Rows):
    def __init__(
        self, name: str, loader: data.DataLoader[Any], extent: int, numbering: list[int] | None
    ) -> None:
        super().__init__(name, extent, numbering)
        self._loader = loader

    def only(self, positions: Tensor) -> Rows:
        return self._numbered(self.numbers(positions).tolist())

    def by_length(self) -> Rows:
        # Texts and tokens alone are sure to be quick to read once more.
        items, numbering = self._loader.dataset, self.indices.tolist()
        if not numbering or _length(items[numbering[0]]) == 0:
            return self
        rows = self._numbered(sorted(numbering, key=lambda index: _length(items[index])))
        rows.probe = self.probe  # which is likelier to show padding than the shortest rows are
        return rows

    def singly(self) -> Iterator[Inputs]:
        return Rows.singly(self._numbered(self.indices.tolist(), size=1))

    def _numbered(self, numbering: list[int], size: int | None = None) -> Rows:
        loader = self._loader
        chosen = reload(loader, loader.dataset, loader.collate_fn, numbering, size)
        return LoadedRows(self.name, chosen, self.extent, numbering)

    def _batches(self, size: int) -> Iterable[Inputs]:
        """Small batches of one shape are joined: each pass through the network has a fixed cost."""
        waiting: list[Inputs] = []
        for rows in self._read():
            full = sum(map(len, waiting)) + len(rows) > size
            if waiting and (full or row_shapes(rows) != row_shapes(waiting[0])):
                yield join(waiting)
                waiting = []
            waiting.append(rows)
        if waiting:
            yield join(waiting)

    def _read(self) -> Iterable[Inputs]:
        return itertools.chain.from_iterable(self._loader)


class StreamedRows(LoadedRows):
    """Rows that are known only by their place in a stream."""

    _first_row: Inputs | None = None
    by_length, singly = Rows.by_length, Rows.singly

    @classmethod
    def counted(cls, name: str, loader: data.DataLoader[Any]) -> Rows:
        rows = cls(name, loader, 0, None)
        rows.count = rows.extent = sum(map(len, rows._read()))
        return rows

    def only(self, positions: Tensor) -> Rows:
        return StreamedRows(self.name, self._loader, self.extent, self.numbers(positions).tolist())

    def _read(self) -> Iterable[Inputs]:
        first, wanted = 0, np.array(self._numbering or [])
        for rows in super()._read():
            if first == 0:
                self._require_same_start(rows[:1])
            if self._numbering is None:
                yield rows
            elif kept := (
                wanted[slice(*wanted.searchsorted([first, first + len(rows)]))] - first
            ).tolist():
                yield rows[kept]
            first += len(rows)

    def _require_same_start(self, row: Inputs) -> None:
        self._first_row = row if self._first_row is None else self._first_row
        if self.name == "pool" and not same_rows(row, self._first_row):  # others are only summed
            raise ValueError(
                f"{self.name} starts with another row each time that it is read, so indices "
                "into it would mean nothing; switch off its shuffling and random transforms."
            )


def _length(item: Any) -> int:
    """Of a text, or of an item's tokens. For anything else it is 0."""
    if isinstance(item, Mapping):
        return len(item.get("input_ids", ()))
    return len(item) if isinstance(item, str) else 0
