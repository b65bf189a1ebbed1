"""Pools of any kind, read in order, a chunk at a time."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from torchal.models.arrays import Array, as_tensor, require_finite
from torchal.models.model import Model
from torchal.models.population import Population, as_population
from torchal.numerics.chunks import slices, tile_size

_PROBE_ROWS = 8
_BATCH = 256


class Rows(ABC):
    """Inputs that the user passed as `name`: all `extent` of them, or those in `numbering`."""

    def __init__(self, name: str, extent: int, numbering: list[int] | None = None) -> None:
        self.name, self._extent, self._numbering = name, extent, numbering
        self.count = extent if numbering is None else len(numbering)
        self.weights: Tensor | None = None
        """How much each row counts, if not all alike. Their mean is 1."""

    @abstractmethod
    def _batches(self, size: int) -> Iterable[Array]:
        """The rows in order, if possible `size` at a time."""

    def chunks(self, size: int, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        """Finite rows in their own dtype, at most `size` at a time, and the first's position."""
        first = 0
        if self.count == 0:
            return
        for batch in self._batches(size):
            rows = _as_batch(batch, self.name).to(device)
            self.require_finite(rows, self.name, first)
            for chunk in rows[: self.count - first].split(size):
                yield first, chunk
                first += len(chunk)
            if first == self.count:
                return
        raise ValueError(
            f"{self.name} ended after {first} of its {self.count} rows; it must give the same rows "
            "each time that it is read."
        )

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

    def marked(self, rows: Array, name: str) -> Tensor:
        """A mask over the positions, for `rows` given as the user's indices or as such a mask."""
        if isinstance(rows, Tensor):
            rows = rows.detach().cpu().numpy()
        rows = np.asarray(sorted(rows) if isinstance(rows, Set) else rows).reshape(-1)
        if rows.dtype == bool and len(rows) == self._extent:
            rows = np.flatnonzero(rows)
        if len(rows) and (
            rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= self._extent
        ):
            raise ValueError(
                f"{name} holds {len(rows)} {rows.dtype} values from {min(rows)} to {max(rows)}; "
                f"give indices from 0 to {self._extent - 1}, or a mask of length {self._extent}."
            )
        mask = np.zeros(self._extent, dtype=bool)
        mask[rows.astype(int)] = True
        return torch.from_numpy(mask if self._numbering is None else mask[self._numbering])

    @cached_property
    def probe(self) -> Tensor:
        """A few rows to try a module on."""
        return next(self.chunks(_PROBE_ROWS, torch.device("cpu")))[1]


class _ArrayRows(Rows):
    def __init__(self, name: str, array: Tensor | np.ndarray) -> None:
        super().__init__(name, len(array))
        self._array = array
        # Reading is cheap next to the network, so a bad row is reported before any real work.
        tile = tile_size(array.device if isinstance(array, Tensor) else torch.device("cpu"))
        for part in slices(len(array), tile // max(math.prod(array.shape[1:]), 1)):
            require_finite(_as_batch(array[part], name), name, part.start)

    def _batches(self, size: int) -> Iterable[Array]:
        return (self._array[first : first + size] for first in range(0, self.count, size))

    @cached_property
    def probe(self) -> Tensor:
        return _as_batch(self._array[:: -(-self.count // _PROBE_ROWS)], self.name)


class _LoadedRows(Rows):
    def __init__(
        self, name: str, loader: Iterable[Any], extent: int, numbering: list[int] | None = None
    ) -> None:
        super().__init__(name, extent, numbering)
        self._loader = loader

    def _batches(self, size: int) -> Iterable[Array]:
        """Small batches of one shape are joined: each pass through the network has a fixed cost."""
        waiting: list[Tensor] = []
        for batch in self._loader:
            rows = _as_batch(_inputs_of(batch, self.name), self.name)
            full = sum(map(len, waiting)) + len(rows) > size
            if waiting and (full or rows.shape[1:] != waiting[0].shape[1:]):
                yield torch.cat(waiting)
                waiting = []
            waiting.append(rows)
        if waiting:
            yield torch.cat(waiting)


class _StreamedRows(_LoadedRows):
    """Rows that are known only by their place in a stream, which is first read to count them."""

    def __init__(self, name: str, loader: Iterable[Any]) -> None:
        super().__init__(name, loader, 0)
        self._first_row: Tensor | None = None
        self.count = self._extent = sum(map(len, self._batches(1)))

    def _batches(self, size: int) -> Iterable[Array]:
        for place, rows in enumerate(super()._batches(size)):
            if self._first_row is None:
                self._first_row = rows[0].nan_to_num()
            moved = place == 0 and not rows[0].nan_to_num().equal(self._first_row)
            if moved and self.name == "pool":  # other rows are only summed over
                raise ValueError(
                    f"{self.name} starts with another row each time that it is read, so indices "
                    "into it would mean nothing; switch off its shuffling and random transforms."
                )
            yield rows


def read_rows(source: Any, name: str, model: Model) -> Rows:
    """`source`, which may be empty, as rows. Arrays, memory maps and data sets are not copied."""
    if hasattr(source, "tocsr") or (isinstance(source, Tensor) and source.layout != torch.strided):
        raise TypeError(f"{name} is sparse; make it dense, or pass a Dataset of dense rows.")
    if type(source) is data.TensorDataset:  # a subclass may transform its items
        source = source.tensors[0]
    if isinstance(source, data.Dataset):
        source = data.DataLoader(source, _BATCH, generator=torch.Generator("cpu"))
    if isinstance(source, data.DataLoader):
        return _read_loader(source, name)
    if isinstance(source, Iterator):
        raise TypeError(
            f"{name} is an iterator, which can be read only once; pass an array, a Dataset or a "
            "DataLoader."
        )
    if isinstance(source, Sized) and getattr(source, "ndim", None) != 0 and len(source) == 0:
        return _ArrayRows(name, np.empty((0, 1)))
    numeric = type(source) in (np.ndarray, np.memmap) and source.dtype.kind in "biuf"
    direct = numeric or (isinstance(source, Tensor) and not source.is_complex())
    if not direct or source.ndim == 0 or model.columns.names:
        source = model.columns.rows(source, name)
    return _ArrayRows(name, source)


def read_population(source: Any, name: str, model: Model) -> Rows:
    """As `read_rows`, but never empty, and a distribution stands for its quadrature."""
    parts = source if isinstance(source, list | tuple) else [source]
    weights = None
    if any(isinstance(p, Population) or hasattr(p, "icdf") or hasattr(p, "rvs") for p in parts[:1]):
        source, weights = as_population(source).quadrature(model.device)
    rows = read_rows(source, name, model)
    rows.weights = None if weights is None else weights * rows.count
    if rows.count == 0:
        raise ValueError(f"{name} is empty; pass at least one row, or leave it out.")
    return rows


def _read_loader(loader: data.DataLoader[Any], name: str) -> Rows:
    """A loader's rows, numbered as in its data set, whatever order it would shuffle them into."""
    if isinstance(loader.dataset, data.IterableDataset):
        loader = copy.copy(loader)
        loader.generator = torch.Generator("cpu")  # or each reading would draw from torch's own
        return _StreamedRows(name, loader)
    if loader.batch_sampler is None:
        raise ValueError(f"{name} is a DataLoader with batch_size=None; give it a batch size.")
    if not isinstance(loader.dataset, Sized):
        raise TypeError(f"{name} is a data set of unknown length; give it a __len__ method.")
    numbering = _reachable(loader.batch_sampler, len(loader.dataset))
    ordered = data.DataLoader(
        loader.dataset,
        loader.batch_size or _BATCH,
        sampler=numbering,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator("cpu"),
    )
    return _LoadedRows(name, ordered, len(loader.dataset), numbering)


def _reachable(batches: Iterable[list[int]], extent: int) -> list[int] | None:
    """The indices that a batch sampler can give, in order, or None for all `extent` of them."""
    sampler = getattr(batches, "sampler", None)
    indices: Iterable[int]
    if isinstance(sampler, data.SequentialSampler | data.RandomSampler):
        indices = range(len(sampler.data_source))
    elif isinstance(sampler, data.SubsetRandomSampler):
        indices = sampler.indices
    elif isinstance(sampler, data.WeightedRandomSampler):
        indices = sampler.weights.nonzero()[:, 0].tolist()
    else:
        indices = itertools.chain.from_iterable(batches) if sampler is None else sampler
    return None if indices == range(extent) else sorted(set(map(int, indices)))


def _inputs_of(batch: Any, name: str) -> Array:
    """A batch's inputs: the first item, where it also holds labels."""
    inputs = batch[0] if isinstance(batch, tuple | list) else batch
    if isinstance(inputs, Mapping) or not isinstance(inputs, Tensor | np.ndarray):
        raise TypeError(
            f"{name} gives batches of {type(inputs).__name__}; each item must be a tensor of "
            "inputs, or a tuple that starts with one."
        )
    return inputs


def _as_batch(values: Array, name: str) -> Tensor:
    if not isinstance(values, Tensor):
        kept = values.dtype in (np.float32, np.uint8, np.int32, np.int64)
        # A copy, since torch takes neither read-only memory nor negative strides.
        values = torch.from_numpy(np.array(values)) if kept else as_tensor(values, name)
    return values.detach()[:, None] if values.ndim == 1 else values.detach()
