"""A pool's rows by their positions, and the positions that a user means."""

import copy
import itertools
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from torchal.models.arrays import Array, require_same_index


def take(pool: Any, indices: Array) -> Any:
    """The rows of `pool` at these positions, in their order and in the pool's own form.

    `indices` may also be a mask, or a `pandas.Index` of a frame's labels. A `Dataset` or a stream
    gives a `Subset`, and a `DataLoader` gives a loader over one of those. A tuple is taken to hold
    the parts of each row.
    """
    if isinstance(pool, data.DataLoader):
        return _from_loader(pool, indices)
    if isinstance(pool, data.IterableDataset):
        return _from_stream(pool, indices)
    if isinstance(pool, Mapping):
        parts = {key: take(part, indices) for key, part in pool.items()}
        kind: Any = type(pool) if isinstance(pool, UserDict) else dict  # such as a BatchEncoding
        return kind(parts)
    if isinstance(pool, tuple) and all(hasattr(part, "shape") for part in pool):
        return tuple(take(part, indices) for part in pool)
    if isinstance(pool, list | tuple) and pool and is_batch_of_tokens(pool[0]):
        return list(_from_stream(_one_by_one(pool), indices))
    places = _places(pool, len(pool), indices)
    if isinstance(pool, data.Dataset):
        return data.Subset(pool, places.tolist())
    if is_hub_dataset(pool):
        return pool.select(places)
    if isinstance(pool, Sequence):
        return [pool[place] for place in places.tolist()]
    if hasattr(pool, "iloc"):
        return pool.iloc[places]
    return pool.take(places) if type(pool).__module__.startswith("pyarrow") else pool[places]


def _from_loader(loader: data.DataLoader[Any], indices: Array) -> data.DataLoader[Any]:
    items = loader.dataset
    if not isinstance(items, data.IterableDataset):
        return reload(loader, take(items, indices), loader.collate_fn)
    if loader.batch_size is None:
        return data.DataLoader(
            _Stream(_from_stream(_one_by_one(own_stream(loader)), indices)), None
        )
    # Workers take turns, so a stream is numbered as the loader reads it.
    stream = itertools.chain.from_iterable(reload(loader, items, list))
    return reload(loader, _from_stream(stream, indices), loader.collate_fn)


def _from_stream(stream: Iterable[Any], indices: Array) -> Any:
    values = _as_array(indices)
    wanted = set((np.flatnonzero(values) if _is_mask(values) else values).tolist())
    wanted |= {0, 1} if _is_mask(values) else set()
    found: Any = {}
    count = 0
    for count, item in enumerate(stream, 1):
        if count - 1 in wanted:
            found[count - 1] = item
    return data.Subset(found, _places(stream, count, indices).tolist())


def _one_by_one(batches: Iterable[Any]) -> Iterator[Any]:
    """Each row of the batches as a batch of its own."""
    for batch in batches:
        whole = tuple(batch) if isinstance(batch, list) else batch
        first = whole
        while isinstance(first, Mapping | tuple):
            first = next(iter(first.values() if isinstance(first, Mapping) else first))
        yield from (take(whole, [row]) for row in range(len(first)))


@dataclass(eq=False)
class _Stream(data.IterableDataset[Any]):
    batches: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def _places(pool: Any, extent: int, indices: Array) -> np.ndarray:
    values = _as_array(indices)
    if hasattr(pool, "iloc") and _is_index(indices):
        _require_labels(pool.index, values, "indices")
        return np.asarray(pool.index.get_indexer_for(indices))
    if values.dtype == bool or (_is_mask(values) and len(values) == extent):
        return np.flatnonzero(marked(pool, extent, indices, "indices"))
    return _within(values, extent, "indices")


def is_batch_of_tokens(item: object) -> bool:
    """A list of these is a pool whose rows are numbered end to end."""
    return isinstance(item, Mapping) and getattr(item.get("input_ids"), "ndim", 0) == 2


def is_hub_dataset(source: object) -> bool:
    """Whether it is a `datasets.Dataset`, which is indexed as a torch one is."""
    return hasattr(type(source), "with_format") and hasattr(type(source), "__len__")


def reload(
    loader: data.DataLoader[Any],
    items: Any,
    collate: Any,
    numbering: list[int] | None = None,
    size: int | None = None,
) -> data.DataLoader[Any]:
    """A loader like this one that gives all of `items`, or those in `numbering`, in order."""
    return data.DataLoader(
        items,
        size or loader.batch_size or 256,
        sampler=numbering,
        num_workers=loader.num_workers,
        collate_fn=collate,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator("cpu"),  # or each reading would draw from torch's own
    )


def own_stream(loader: data.DataLoader[Any]) -> data.DataLoader[Any]:
    """A copy of a loader, whose readings do not draw from torch's own generator."""
    loader = copy.copy(loader)
    loader.generator = torch.Generator("cpu")
    return loader


def marked(pool: Any, extent: int, rows: Array, name: str) -> np.ndarray:
    """A mask over the `extent` rows of `pool`, for `rows` as a mask, positions or index labels."""
    values = _as_array(rows)
    if _is_mask(values) and not _is_index(rows):
        if len(values) == extent:
            require_same_index({"pool": pool, name: rows})
            return values.astype(bool)
        values = values.astype(bool)
    elif hasattr(pool, "iloc") and len(values) and not isinstance(rows, Tensor):
        values = _positions_in(pool.index, values, name, are_labels=_is_index(rows))
    mask = np.zeros(extent, dtype=bool)
    mask[_within(values, extent, name)] = True
    return mask


def _within(values: np.ndarray, extent: int, name: str) -> np.ndarray:
    if len(values) and (
        values.dtype.kind not in "iu" or values.min() < 0 or values.max() >= extent
    ):
        raise ValueError(
            f"{name} holds {len(values)} {values.dtype} values from {min(values)} to {max(values)}"
            f"; give indices from 0 to {extent - 1}, or a mask of length {extent}."
        )
    return values.astype(np.int64)


def _is_mask(values: np.ndarray) -> bool:
    is_binary = len(values) > 2 and values.dtype.kind in "iuf" and np.isin(values, (0, 1)).all()
    return values.dtype == bool or bool(is_binary)


def _positions_in(index: Any, values: np.ndarray, name: str, are_labels: bool) -> np.ndarray:
    labelled = np.flatnonzero(index.isin(values))
    if are_labels or values.dtype.kind not in "iu":
        _require_labels(index, values, name)
        return labelled
    if np.isin(values, index).all() and set(labelled) != set(values):
        raise ValueError(
            f"{name} holds numbers such as {values[0]} that may be the pool's positions or its "
            f"index labels, which name other rows. Pass torch.tensor({name}) for positions, as "
            f"select gives them, or pandas.Index({name}) for labels."
        )
    return values


def _require_labels(index: Any, values: np.ndarray, name: str) -> None:
    if len(strays := values[~np.isin(values, index)]):
        raise ValueError(f"{name} holds {strays[0]!r}, which is not in the pool's index.")


def _is_index(rows: object) -> bool:
    return hasattr(rows, "get_indexer")


def _as_array(rows: Array) -> np.ndarray:
    if isinstance(rows, Tensor):
        rows = rows.detach().cpu().numpy()
    return np.asarray(sorted(rows) if isinstance(rows, Set) else rows).reshape(-1)
