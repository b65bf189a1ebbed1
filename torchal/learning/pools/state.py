"""Where a run on a pool stands."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchal.learning.pools.maps import as_runs, stacked
from torchal.learning.pools.pool import Pool
from torchal.learning.run.state import State
from torchal.learning.run.storage import Saved, changed
from torchal.pool.indexing import take


@dataclass(frozen=True)
class Ledger:
    """All that such a run remembers beside its labels. Each field is a key of the file."""

    size: int
    """How many rows can be asked for."""
    marks: tuple[float, ...]
    """These tell a pool that has been shuffled or replaced."""
    test: float
    reserve: tuple[int, ...]
    """Random rows, in random order, which are never trained on."""
    tested: tuple[int, ...] = ()
    """Those of them that have been asked for."""
    chances: tuple[float, ...] = ()
    """The chance that each had of being asked for by now."""
    skipped: tuple[int, ...] = ()

    @staticmethod
    def read(content: dict[str, Any]) -> tuple["Ledger", tuple[Any, ...]]:
        """The ledger, and any maps that were saved beside it."""
        try:
            fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in content.items()}
            maps = fields.pop("maps", ())
            ledger = Ledger(**fields)
            if len(ledger.tested) == len(ledger.chances) and {*ledger.tested} <= {*ledger.reserve}:
                return ledger, maps
        except (TypeError, AttributeError):
            pass
        raise changed("The saved run")


@dataclass(frozen=True, repr=False, kw_only=True)
class PoolState(State):
    """The `State` of a run on a `Pool`. It holds no trained module."""

    pool: Pool
    ledger: Ledger
    maps: Mapping[int, Tensor] = field(default_factory=dict)
    # Each row's labels, by its index, if it has one for each token or pixel.

    @property
    def indices(self) -> Tensor:
        """The rows labelled so far, (n,), in the order of `y`."""
        return as_indices(self.batch.data.x[0])

    @property
    def x(self) -> Any:
        """Those rows, in the pool's own form."""
        return take(self.pool.rows, self.indices)

    @property
    def y(self) -> Tensor:
        """Their labels. Those for each token or pixel are padded with -100, or floats with NaN."""
        return stacked(self.maps_of(self.indices)) if self.maps else super().y

    @property
    def skipped(self) -> Tensor:
        """The rows that were asked for and passed over."""
        return index_tensor(self.ledger.skipped)

    @property
    def done(self) -> bool:
        """Whether the budget is spent, `until` is met, or every row is labelled or skipped."""
        return super().done or self.batch.labels + len(self.ledger.skipped) == self.ledger.size

    @property
    def is_test(self) -> Tensor:
        """Which of the labels belong to the test sample, (n,)."""
        return torch.isin(self.indices, index_tensor(self.ledger.tested))

    @property
    def training(self) -> tuple[Tensor, Tensor]:
        # The other rows and their encoded labels, in an order that does not depend on `tell`'s.
        indices, order = self.indices[~self.is_test].sort()
        return indices, self.batch.data.y[0, ~self.is_test][order]

    @property
    def used(self) -> Tensor:
        # Every row that was given or asked for.
        return torch.cat([as_indices(self.batch.asked[0]), self.skipped])

    def maps_of(self, indices: Tensor) -> list[Tensor]:
        return [self.maps[index] for index in indices.tolist()]

    def seed(self, purpose: str) -> int:
        return int(self.batch.streams.uniform(purpose) * 2**31)

    def _saved(self) -> Saved:
        maps = {"maps": [*map(as_runs, self.maps_of(self.indices))]} if self.maps else {}
        return replace(super()._saved(), pool=vars(self.ledger) | maps)


def as_indices(rows: Tensor) -> Tensor:
    """The indices, (n,), that the loop stores as rows, (n, 1)."""
    return rows[:, 0].long()


def index_tensor(indices: tuple[int, ...]) -> Tensor:
    return torch.tensor(indices, dtype=torch.long, device="cpu")
