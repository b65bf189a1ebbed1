"""A pool's rows by their positions, and the positions that a user means."""

from collections import UserDict
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from torchal.models.arrays import Array, require_same_index


def take(pool: Any, indices: Array) -> Any:
    """The rows of `pool` at these positions, in their order and in the pool's own form.

    A `Dataset` or a stream gives a `Subset`, and a `DataLoader` gives a loader over one of
    those. A tuple is taken to hold the parts of each row.
    """
    places = _as_array(indices).astype(np.int64)
    if isinstance(pool, data.DataLoader):
        return reload(pool, take(pool.dataset, places), pool.collate_fn)
    if isinstance(pool, data.IterableDataset):
        wanted = set(places.tolist())
        found: Any = {place: item for place, item in enumerate(pool) if place in wanted}
        return data.Subset(found, places.tolist())
    if isinstance(pool, data.Dataset):
        return data.Subset(pool, places.tolist())
    if isinstance(pool, Mapping):
        parts = {key: take(part, places) for key, part in pool.items()}
        kind: Any = type(pool) if isinstance(pool, UserDict) else dict  # such as a BatchEncoding
        return kind(parts)
    if isinstance(pool, tuple) and all(hasattr(part, "shape") for part in pool):
        return tuple(take(part, places) for part in pool)
    if isinstance(pool, list | tuple) and pool and is_batch_of_tokens(pool[0]):
        rows = [(b, row) for b in pool for row in range(len(next(iter(b.values()))))]
        return [take(rows[place][0], [rows[place][1]]) for place in places]
    if isinstance(pool, list | tuple | range):
        return [pool[place] for place in places]
    if hasattr(pool, "iloc"):
        return pool.iloc[places]
    if is_hub_dataset(pool):
        return pool.select(places)
    return pool.take(places) if type(pool).__module__.startswith("pyarrow") else pool[places]


def is_batch_of_tokens(item: object) -> bool:
    """A list of these is a pool whose rows are numbered end to end."""
    return isinstance(item, Mapping) and getattr(item.get("input_ids"), "ndim", 0) == 2


def is_hub_dataset(source: object) -> bool:
    """Whether it is a `datasets.Dataset`, which is indexed as a torch one is."""
    return hasattr(type(source), "with_format") and hasattr(type(source), "__len__")


def reload(
    loader: data.DataLoader[Any], items: Any, collate: Any, numbering: list[int] | None = None
) -> data.DataLoader[Any]:
    """A loader like this one that gives all of `items`, or those in `numbering`, in order."""
    return data.DataLoader(
        items,
        loader.batch_size or 256,
        sampler=numbering,
        num_workers=loader.num_workers,
        collate_fn=collate,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator("cpu"),  # or each reading would draw from torch's own
    )


def marked(pool: Any, extent: int, rows: Array, name: str) -> np.ndarray:
    """A mask over the `extent` rows of `pool`, for `rows` as a mask, positions or index labels."""
    values = _as_array(rows)
    is_binary = len(values) > 2 and values.dtype.kind in "iuf" and np.isin(values, (0, 1)).all()
    if values.dtype == bool or (is_binary and not _is_index(rows)):
        if len(values) == extent:
            require_same_index({"pool": pool, name: rows})
            return values.astype(bool)
        values = values.astype(bool)
    elif hasattr(pool, "iloc") and len(values) and not isinstance(rows, Tensor):
        values = _positions_in(pool.index, values, name, are_labels=_is_index(rows))
    if len(values) and (
        values.dtype.kind not in "iu" or values.min() < 0 or values.max() >= extent
    ):
        raise ValueError(
            f"{name} holds {len(values)} {values.dtype} values from {min(values)} to {max(values)}"
            f"; give indices from 0 to {extent - 1}, or a mask of length {extent}."
        )
    mask = np.zeros(extent, dtype=bool)
    mask[values.astype(int)] = True
    return mask


def _positions_in(index: Any, values: np.ndarray, name: str, are_labels: bool) -> np.ndarray:
    known, labelled = np.isin(values, index), np.flatnonzero(index.isin(values))
    if are_labels or values.dtype.kind not in "iu":
        if not known.all():
            raise ValueError(
                f"{name} holds {values[~known][0]!r}, which is not in the pool's index."
            )
        return labelled
    if known.all() and set(labelled) != set(values):
        raise ValueError(
            f"{name} holds numbers such as {values[0]} that may be the pool's positions or its "
            f"index labels, which name other rows. Pass torch.tensor({name}) for positions, as "
            f"select gives them, or pandas.Index({name}) for labels."
        )
    return values


def _is_index(rows: object) -> bool:
    return hasattr(rows, "get_indexer")


def _as_array(rows: Array) -> np.ndarray:
    if isinstance(rows, Tensor):
        rows = rows.detach().cpu().numpy()
    return np.asarray(sorted(rows) if isinstance(rows, Set) else rows).reshape(-1)
