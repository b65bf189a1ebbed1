"""What comes back from whoever labels: new labels, blanks, late labels and ones told before."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchal.learning.pools.maps import Maps
from torchal.learning.pools.pool import BoundPool
from torchal.learning.pools.state import PoolState, as_indices
from torchal.models.arrays import Array, as_tensor


@dataclass(frozen=True)
class Answers:
    pool: BoundPool
    maps: Maps | None

    def read(self, indices: Tensor, y: Array) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
        """The labels of the rows that have any, a mask of the other rows, and any maps."""
        self.pool.require_in_order(indices, y)
        if self.maps:
            read = dict(zip(indices.tolist(), self.maps.read(indices, y, "y"), strict=True))
            maps = {index: each for index, each in read.items() if each is not None}
            is_blank = indices.new_tensor([index not in maps for index in read], dtype=torch.bool)
            return self.maps.first_labels([*maps.values()]), is_blank, maps
        if isinstance(y, list):  # where None may stand beside rows of several numbers
            shape = next((np.shape(label) for label in y if label is not None), ())
            y = [np.full(shape, np.nan) if label is None else label for label in y]
        values = as_tensor(y, "y", indices.device)
        self._arranged(values, len(indices))
        is_blank = values.isnan() if values.ndim == 1 else values.isnan().all(1)
        return values[~is_blank], is_blank, {}

    def sorted_out(
        self, state: PoolState, rows: Tensor, y: Array
    ) -> tuple[PoolState, Tensor, Tensor]:
        """The state with blank rows skipped, and the rows and labels that are news to it.

        So a sheet that has been filled in further can be told again, whole.
        """
        labels, is_blank, maps = self.read(as_indices(rows), y)
        blank, rows = as_indices(rows[is_blank]), rows[~is_blank]
        is_new = ~self._are_repeats(state, as_indices(rows), labels, maps)
        rows, labels = rows[is_new], labels[is_new]
        if len(strays := blank[~torch.isin(blank, state.used)]):
            raise ValueError(
                f"x holds row {int(strays[0])}, which was not asked for; tell only indices that "
                "ask gave."
            )
        state = _with_late(_skipping(state, blank), rows)
        return replace(state, maps={**state.maps, **maps}), rows, labels

    def _arranged(self, labels: Tensor, count: int) -> Tensor:
        return self.pool.model.likelihood.arrange(labels, "y", (count, self.pool.output_count))

    def _are_repeats(
        self, state: PoolState, indices: Tensor, labels: Tensor, maps: dict[int, Tensor]
    ) -> Tensor:
        told = dict(zip(indices.tolist(), self._arranged(labels, len(labels)), strict=True))
        known = dict(zip(state.indices.tolist(), state.batch.data.y[0], strict=True))
        ours, theirs = (state.maps, maps) if self.maps else (known, told)
        repeats = [index in ours and _same(ours[index], theirs[index]) for index in told]
        return indices.new_tensor(repeats, dtype=torch.bool)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, 0, 0, equal_nan=True)


def _skipping(state: PoolState, indices: Tensor) -> PoolState:
    """As if those of these rows that are waiting had never been asked for."""
    batch = state.batch
    waiting = dict(zip(as_indices(batch.queue[0]).tolist(), batch.waiting, strict=True))
    ids = {index: waiting[index] for index in indices.tolist() if index in waiting}
    kept = sorted({*range(batch.asked.shape[1])} - {*ids.values()})
    new = {old: place for place, old in enumerate(kept)}
    batch = replace(
        batch,
        asked=batch.asked[:, kept],
        ids=tuple(new[old] for old in batch.ids),
        waiting=tuple(new[old] for old in batch.waiting if old in new),
    )
    ledger = replace(state.ledger, skipped=(*state.ledger.skipped, *ids))
    return replace(state, batch=batch, ledger=ledger)


def _with_late(state: PoolState, rows: Tensor) -> PoolState:
    """With the skipped ones of these rows waiting again. Past the budget they count as given."""
    batch, late = state.batch, rows[torch.isin(as_indices(rows), state.skipped)]
    asked, back = torch.cat([batch.asked, late[None]], 1), {*as_indices(late).tolist()}
    given = max(state.given, asked.shape[1] - state.budget)
    waiting = (*batch.waiting, *range(batch.asked.shape[1], asked.shape[1]))
    skipped = tuple(index for index in state.ledger.skipped if index not in back)
    batch = replace(batch, asked=asked, waiting=waiting, given=given)
    return replace(state, batch=batch, given=given, ledger=replace(state.ledger, skipped=skipped))
