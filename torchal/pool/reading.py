"""Whatever a user passes as a pool, as rows."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from torchal.models.arrays import headings, is_table
from torchal.models.derivatives.batch import Batch, Inputs, call
from torchal.models.derivatives.probe import trial
from torchal.models.derivatives.snapshot import Snapshot
from torchal.models.derivatives.torch_compat import raise_if_out_of_memory
from torchal.models.model import Model
from torchal.models.population import as_population, is_distribution
from torchal.pool.indexing import is_batch_of_tokens, is_hub_dataset, own_stream, reload
from torchal.pool.inputs import LABELS, Collator, Reader, is_text, same_rows
from torchal.pool.rows import ArrayRows, LoadedRows, Rows, StreamedRows

_BATCH = 256


@dataclass(frozen=True, eq=False)
class Part:
    """Some of a pool's rows, which keep their indices and are not copied."""

    pool: Any
    indices: Tensor
    """In rising order."""


def named_by(model: Model, *sources: Any) -> Model:
    """The model with the names of the first source that is a table of one input's columns."""
    read = Reader.of(model, "pool")
    return model.named_by(*(_as_table(source, read) for source in sources))


def _as_table(source: Any, read: Reader) -> Any:
    """What has the names of the source's columns, if it is a table."""
    source = _with_texts(source.pool if isinstance(source, Part) else source, read)
    if isinstance(source, Mapping):
        return {key: () for key in source if key not in LABELS} if read.is_table(source) else None
    first: Any
    items: Any = source.dataset if isinstance(source, data.DataLoader) else source
    if not (isinstance(items, data.Dataset | list | tuple) or is_hub_dataset(items)):
        return source
    if isinstance(items, data.IterableDataset):
        first = next(iter(items), None)
    else:
        first = items[0] if hasattr(items, "__len__") and len(items) else None
    keys = read.input_keys(first) if isinstance(first, Mapping) else []
    is_record = keys and all(isinstance(first[key], Number) for key in keys)
    return dict.fromkeys(keys, ()) if is_record and read.is_table(first) else None


def read_rows(source: Any, name: str, model: Model) -> Rows:
    """`source`, which may be empty, as rows. Arrays, memory maps and data sets are not copied."""
    if isinstance(source, Part):
        whole = read_rows(source.pool, name, model)
        return whole.only(torch.searchsorted(whole.indices, source.indices))
    read = Reader.of(model, name)
    rows = _read(_with_texts(source, read), read, model)
    has_items = isinstance(source, data.Dataset | data.DataLoader)
    if has_items and read.has_optional_place and rows.count and not _is_by_name(rows.probe):
        whole = _read(source, replace(read, keeps_last=True), model)
        _require_no_input_dropped(model, rows.probe, whole.probe, name)
    return rows


def _read(source: Any, read: Reader, model: Model) -> Rows:
    name = read.name
    if hasattr(source, "tocsr") or (isinstance(source, Tensor) and source.layout != torch.strided):
        raise TypeError(f"{name} is sparse; make it dense, or pass a Dataset of dense rows.")
    if isinstance(source, Iterator):
        raise TypeError(
            f"{name} is an iterator, which can be read only once; pass an array, a Dataset or a "
            "DataLoader."
        )
    if type(source) is data.TensorDataset:  # a subclass may transform its items
        return _in_memory(read(source.tensors), name)
    if isinstance(source, data.DataLoader):
        return _read_loader(source, read)
    if isinstance(source, Sized) and getattr(source, "ndim", None) != 0 and len(source) == 0:
        return ArrayRows(name, np.empty((0, 1)))
    if isinstance(source, data.Dataset) or is_hub_dataset(source):
        return _read_loader(data.DataLoader(source, _BATCH), read)
    if isinstance(source, Mapping):
        return _in_memory(read.named(source), name)
    if isinstance(source, list | tuple) and (rows := _read_sequence(source, read)) is not None:
        return rows
    numeric = type(source) in (np.ndarray, np.memmap) and source.dtype.kind in "biuf"
    direct = numeric or (isinstance(source, Tensor) and not source.is_complex())
    if not direct or source.ndim == 0 or model.columns.names:
        source = model.columns.rows(source, name)
    return _in_memory(source, name)


def read_population(source: Any, name: str, model: Model) -> Rows:
    """As `read_rows`, but never empty, and a distribution stands for its quadrature."""
    weights = None
    if is_distribution(source):
        source, weights = as_population(source, model).quadrature(model.device)
    rows = read_rows(source, name, model).by_length()
    rows.weights = None if weights is None else weights * rows.count
    if rows.count == 0:
        raise ValueError(f"{name} is empty; pass at least one row, or leave it out.")
    return rows


def _with_texts(source: Any, read: Reader) -> Any:
    """For a `forward`, a column of texts as a list, and a frame that has one as a dict."""
    if not read.has_forward or isinstance(source, Mapping | list) or read.columns.names:
        return source
    if is_table(source):
        columns = {key: np.asarray(source[key]) for key in headings(source)}
        has_texts = any(is_text(columns[key]) for key in read.input_keys(columns))
        return columns if has_texts else source
    is_column = isinstance(source, Sequence) or len(getattr(source, "shape", ())) == 1
    return list(source) if is_column and is_text(source) else source


def _is_by_name(rows: Inputs) -> bool:
    return isinstance(rows, Batch) and rows.by_name


def _require_no_input_dropped(model: Model, kept: Inputs, whole: Inputs, name: str) -> None:
    """An item's last number is a label only if the forward's next argument has no use for it."""
    if not isinstance(whole, Batch) or len(whole.parts) == len(getattr(kept, "parts", [kept])):
        return
    with trial():
        copy = Snapshot(model.module, kept := kept.to(model.device), (), precise=False)
        whole = whole.to(model.device).map(
            lambda part: part.to(copy.start.dtype if part.is_floating_point() else None, copy=True)
        )
        try:
            outputs = call(copy.module, whole, None).detach().flatten()
        except Exception as error:  # a forward may raise anything at a label
            raise_if_out_of_memory(error)
            return
        if not same_rows(outputs, copy.run(copy.module, kept).detach().flatten()):
            raise Reader.of(model, name).unclear(len(whole.parts))


def _in_memory(array: Any, name: str) -> Rows:
    rows = ArrayRows(name, array)
    return rows if isinstance(array, Batch) else rows.check()


def _read_sequence(source: Any, read: Reader) -> Rows | None:
    """A list or a tuple that holds something other than plain rows of numbers."""
    first = source[0]
    takes_several = read.has_forward or len(read.places) > 1
    if isinstance(source, tuple) and takes_several and getattr(first, "ndim", 0) > 0:
        return _in_memory(read.in_order(source), read.name)
    if isinstance(first, str) and read.has_forward:
        return _in_memory(read.in_order([source]), read.name)
    if not isinstance(first, Mapping):
        return None
    if is_batch_of_tokens(first):
        return _read_batches(data.DataLoader(source, None, collate_fn=dict), read)
    if all(getattr(part, "ndim", 0) < 2 for part in first.values()):
        return _read_loader(data.DataLoader(source, _BATCH), read)
    raise ValueError(
        f"{read.name} is a list of dicts that may be rows or batches. Pass DataLoader({read.name}) "
        "for rows, or join batches into one dict."
    )


def _read_loader(loader: data.DataLoader[Any], read: Reader) -> Rows:
    """A loader's rows, numbered as in its data set, whatever order it would shuffle them into."""
    name, items, collate = read.name, loader.dataset, Collator(loader.collate_fn, read)
    if isinstance(items, data.IterableDataset):
        if loader.batch_size is None:  # the stream makes its own batches
            return _read_batches(loader, read)
        return StreamedRows.counted(name, reload(loader, items, collate))
    if loader.batch_sampler is None:
        raise ValueError(f"{name} is a DataLoader with batch_size=None; give it a batch size.")
    if not isinstance(items, Sized):
        raise TypeError(f"{name} is a data set of unknown length; give it a __len__ method.")
    numbering = _reachable(loader.batch_sampler, len(items))
    return LoadedRows(name, reload(loader, items, collate, numbering), len(items), numbering)


def _read_batches(loader: data.DataLoader[Any], read: Reader) -> Rows:
    """A loader whose items are batches already. Their rows are numbered end to end."""
    loader = own_stream(loader)
    loader.collate_fn = Collator(loader.collate_fn, read, takes_batch=True)
    return StreamedRows.counted(read.name, loader)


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
