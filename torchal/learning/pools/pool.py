"""A finite pool of unlabelled rows, and its rows by their indices."""

import copy
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchal.models.arrays import Array, as_tensor
from torchal.models.derivatives.batch import Inputs, parts_of
from torchal.models.derivatives.checks import checked_copy
from torchal.models.derivatives.copies import deep_copy
from torchal.models.model import Model
from torchal.models.population import is_distribution
from torchal.pool.chunking import Runner
from torchal.pool.indexing import marked, take
from torchal.pool.outputs import Positions
from torchal.pool.reading import named_by, read_rows
from torchal.pool.rows import Rows

_HOST = torch.device("cpu")
_MARKED_ROWS = 32
_DRIFT = 0.02
"""Features that were computed again may move a mark by this share of the marks' range."""


@dataclass(frozen=True, eq=False, repr=False)
class Pool:
    """Unlabelled rows as a Trainer's population. Each is asked at most once, by its position.

    `rows` is anything that `select` takes. It is not copied, and must keep its order.
    """

    rows: Any

    def __post_init__(self) -> None:
        if is_distribution(self.rows):
            raise TypeError("A Pool holds rows; pass a distribution or a space as it is.")

    def __repr__(self) -> str:
        return f"Pool({type(self.rows).__name__})"


class BoundPool:
    """A pool as a model reads it, with a copy of that model as it is now."""

    def __init__(self, pool: Pool, model: Model) -> None:
        self.pool = pool
        self.model = model = replace(named_by(model, pool.rows), module=copied(model.module))
        self._rows = rows = read_rows(pool.rows, "pool", model)
        if rows.count == 0:
            raise ValueError("The pool is empty; pass at least one unlabelled row.")
        self.size, self.marks = rows.count, _marks(rows)
        self._indices = rows.indices
        shape = Runner(model, rows).snapshot.output_shape
        self.output_count = shape.numel()
        self.positions = None
        """Where the outputs lie, if there are some for each token or pixel."""
        if len(shape) > 1:
            probe = rows.probe.to(model.device)
            self.positions = Positions(
                checked_copy(model.module, probe, model.frozen, model.forward)
            )
            self.output_count = self.positions.channels
        model.likelihood.check_outputs(self.output_count)
        traits = model.likelihood.traits(self.output_count, _HOST)
        self.is_choice = traits.is_choice
        self.is_classifier = traits.is_choice or traits.trials == 1

    def take(self, indices: Tensor) -> Any:
        return take(self.pool.rows, indices)

    def table(self, indices: Tensor) -> Tensor:
        """These rows as one float64 tensor, as torchal's own fit needs them."""
        rows = read_rows(self.take(indices), "pool", self.model)
        chunks = [chunk for _, chunk in rows.chunks(rows.count, self.model.device)]
        tensors = [chunk for chunk in chunks if isinstance(chunk, Tensor)]
        shapes = {chunk.shape[1:] for chunk in tensors}
        if len(tensors) < len(chunks) or len(shapes) > 1 or self.positions:
            raise TypeError(
                "torchal's own fit needs one array of numbers, with one label a row; pass train=, "
                "a function (module, x, y) that returns the trained module."
            )
        return torch.cat(tensors).double()

    def spread(self, count: int) -> Tensor:
        """At most `count` indices, at random but always the same."""
        return self._rows.spread(count).indices

    def without(self, indices: Tensor) -> Tensor:
        """The indices of all the other rows."""
        return self._indices[~torch.isin(self._indices, indices)]

    def read(self, x: Array, name: str) -> Tensor:
        """A user's indices, (n,), which name distinct rows."""
        values = as_tensor(x, name, _HOST)
        if values.ndim > 1 and values.shape[1:] != (1,):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but a Pool's rows go by their indices; "
                "pass those, (n,). Rows that are labelled already must be in the pool too."
            )
        values = values.flatten()
        if len(strays := values[~torch.isin(values, self._indices.double())]):
            raise ValueError(
                f"{name} holds {strays[0]:g}, which is not among the pool's {self.size} indices; "
                "pass positions in the pool, as ask gives them."
            )
        distinct, counts = values.unique(return_counts=True)
        if len(distinct) < len(values):
            raise ValueError(
                f"{name} holds row {int(distinct[counts.argmax()])} more than once; give each "
                "index once, and no mask."
            )
        return values.long()

    def unambiguous(self, x: Array, name: str) -> Tensor:
        """As `read`, where no ask shows whether a data frame's positions or labels are meant."""
        rows = self.pool.rows
        if not hasattr(rows, "iloc") or np.ndim(x) != 1:
            return self.read(x, name)
        meant = np.flatnonzero(marked(rows, self.size, x, name))
        if hasattr(x, "get_indexer") and rows.index.is_unique:
            x = rows.index.get_indexer(x)
        indices = self.read(x, name)
        if not np.array_equal(indices.sort().values, meant):
            raise ValueError(f"{name} holds no positions in the pool; pass a tensor of them.")
        return indices

    def require_in_order(self, indices: Tensor, y: Array) -> None:
        """Labels that were looked up in a frame may come in the frame's order, and not in ours."""
        if not hasattr(y, "iloc") or len(y) != len(indices):
            return
        ours, theirs, rows = indices.tolist(), y.index.tolist(), self.pool.rows
        for names in ours, rows.index[ours].tolist() if hasattr(rows, "iloc") else ours:
            is_numbered = {*names} == {*range(len(names))}  # as the lines of any sheet are
            if names != theirs and {*names} == {*theirs} and not is_numbered:
                raise ValueError(
                    f"The labels' pandas index begins {theirs[:5]}, but their rows begin "
                    f"{names[:5]}; put the labels in the rows' order with .loc."
                )

    def require_same(self, size: int, marks: tuple[float, ...]) -> None:
        """Indices into another pool, or into this one shuffled, would name the wrong rows."""
        if size != self.size:
            found = f"had {size} rows, and this one has {self.size}"
        elif not _agree(marks, self.marks):
            found = "had other rows, or had them in another order"
        else:
            return
        raise ValueError(
            f"The state's pool {found}; resume with the pool as it was, and pass its labels to a "
            "run on the new one as given=(indices, y)."
        )


def copied(module: nn.Module) -> nn.Module:
    return deep_copy(module, {id(p): copy.deepcopy(p) for p in module.parameters()})


def _marks(rows: Rows) -> tuple[float, ...]:
    """A number for each of a few rows, or none if reading them again gives others."""
    sample = rows.spread(_MARKED_ROWS)
    first, second = (tuple(sum(_terms(row)) for _, row in sample.chunks(1, _HOST)) for _ in "12")
    return first if first == second else ()


def _agree(theirs: tuple[float, ...], ours: tuple[float, ...]) -> bool:
    if theirs == ours or not theirs or not ours:
        return True
    return len(theirs) == len(ours) and np.allclose(theirs, ours, 0, _DRIFT * np.ptp(ours))


def _terms(row: Inputs) -> Iterator[float]:
    for part in parts_of(row):
        if isinstance(part, Tensor):
            values = part.double().nan_to_num(0, 0, 0).flatten().numpy()
            yield float(values @ np.sin(np.arange(1, len(values) + 1) ** 2.0))
        else:
            yield zlib.crc32(str(part.tolist()).encode())
