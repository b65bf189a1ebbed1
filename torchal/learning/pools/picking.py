"""Which of a pool's rows a strategy would train on next."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchal.learning.pools.fits import Fits
from torchal.learning.pools.state import PoolState, index_tensor
from torchal.learning.strategies.auto.strategy import Auto
from torchal.learning.strategies.baselines import Passive, SpaceFilling
from torchal.models.model import Model
from torchal.pool import Selection, cover, select
from torchal.pool.reading import Part, read_rows

Pick = Callable[..., Selection | Tensor]
"""Called as `select` is: `pick(model, pool, n, given=, exclude=, seed=)`."""


class Picker:
    def __init__(self, strategy: object, fits: Fits) -> None:
        self._fits = fits
        self._unfitted: Pick = _at_random if strategy == Passive() else cover
        self._fitted: Pick | None = select if strategy == Auto() else None
        if callable(strategy) and not isinstance(strategy, type):
            self._fitted = strategy
        elif strategy not in (Auto(), Passive(), SpaceFilling()):
            raise TypeError(
                f"strategy={strategy!r} cannot pick from a Pool; pass Auto(), Passive(), "
                "SpaceFilling(), or a function that is called as select is."
            )

    def picks(self, state: PoolState, count: int, free: Tensor) -> Tensor:
        """`count` of the `free` rows."""
        if count in (0, len(free)):
            return free[:count]
        pool = self._fits.pool
        pick, model = self._unfitted, pool.model
        if self._fitted is not None and self._fits.are_enough(state):
            pick, model = self._fitted, self._fits.latest(state).model
        # Skipped rows count as given, or each round would ask for more of their like.
        known = torch.cat([state.training[0], state.skipped.sort().values])
        options = {
            "given": pool.take(known) if len(known) else None,
            "seed": state.seed(f"picks {len(known)}"),
        }
        rows = pool.pool.rows
        # These two serve every row that they see, so they would flatter the test sample.
        if state.ledger.reserve and getattr(pick, "func", pick) in (select, cover):
            rows = Part(rows, pool.without(index_tensor(state.ledger.reserve)))
        return _checked(
            pick(model, rows, count, exclude=pool.without(free), **options), count, free
        )


def _checked(picks: Selection | Tensor, count: int, free: Tensor) -> Tensor:
    """A user's function could otherwise have a row asked twice, or a test row trained on."""
    indices = picks.indices if isinstance(picks, Selection) else picks
    indices = torch.as_tensor(indices, device="cpu")
    fresh = int(torch.isin(free, indices).sum())
    if indices.shape != (count,) or fresh < count:
        raise ValueError(
            f"the strategy returned {indices.numel()} indices, of which {fresh} are distinct rows "
            f"outside exclude; return {count} such indices, as a tensor of shape ({count},)."
        )
    return indices.long()


def _at_random(
    model: Model, pool: Any, n: int, *, given: Any, exclude: Tensor, seed: int
) -> Tensor:
    rows = read_rows(pool, "pool", model)
    free = np.flatnonzero(rows.available(pool, exclude, n).numpy())
    return rows.numbers(torch.from_numpy(np.random.default_rng(seed).permutation(free)[:n]))
