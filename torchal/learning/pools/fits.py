"""The fit to a state's training labels, made once, and what the test sample says of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from torchal.estimation.result import Fit
from torchal.learning.pools import sample
from torchal.learning.pools.own_fit import own_fit, population_of
from torchal.learning.pools.pool import BoundPool
from torchal.learning.pools.state import PoolState, index_tensor
from torchal.learning.pools.training import Train, Trained, outputs, trained

_LEAST_LABELS, _LEAST_SHARE = 10, 0.1
"""No fit steers a run before it has so many labels and one an output, or that of the budget."""


@dataclass
class _Latest:
    key: tuple[Any, ...]
    fit: Fit | Trained
    on_reserve: Tensor | None = None


class Fits:
    """A round's check of `until`, its picks and its result all share one training."""

    def __init__(self, pool: BoundPool, train: Train | None, restarts: int) -> None:
        if train is not None and not callable(train):
            raise TypeError(f"train is a {type(train).__name__}; pass train(module, x, y).")
        self.pool, self._train, self._restarts = pool, train, restarts
        self.population = population_of(pool) if train is None else None
        self._latest: _Latest | None = None

    def are_enough(self, state: PoolState) -> bool:
        """Whether a fit to the training labels could know more than the pool's inputs do."""
        _, y = state.training
        least = min(max(_LEAST_LABELS, y.shape[1]), max(_LEAST_SHARE * state.budget, 2))
        return len(y) >= least and bool((y != y[0]).any())

    def latest(self, state: PoolState) -> Fit | Trained:
        return self._made(state).fit

    def doubts(self, state: PoolState) -> np.ndarray:
        """For each reserved row, how nearly a classifier gives another answer. 0 is a tie."""
        logits = self._on_reserve(state)
        if not self.pool.is_choice:
            return -logits.abs().amin(1).numpy()
        return logits.topk(2).values.diff()[:, 0].numpy()

    def measured(self, state: PoolState) -> sample.ErrorEstimate:
        ledger, indices = state.ledger, state.indices[state.is_test]
        y = state.batch.data.y[0, state.is_test]
        places = sample.places_in_reserve(ledger, tuple(indices.tolist()))
        predicted, likelihood = self._on_reserve(state)[places], self.pool.model.likelihood
        if not self.pool.is_classifier:
            squares = (likelihood.mean(predicted) - y).square().nanmean(1)
            return sample.ErrorEstimate(*sample.rms_error(squares.numpy()), indices)
        if self.pool.is_choice:
            wrong = 1 - y.gather(1, predicted.argmax(1, keepdim=True))[:, 0]
        else:
            wrong = ((likelihood.mean(predicted) > 0.5).double() - y).abs().nanmean(1)
        chance = dict(zip(ledger.tested, ledger.chances, strict=True))
        chances = np.array([chance[index] for index in indices.tolist()])
        limits = sample.error_rate(wrong.numpy(), chances, places, self.doubts(state))
        return sample.ErrorEstimate(*limits, indices)

    def _on_reserve(self, state: PoolState) -> Tensor:
        latest, reserve = self._made(state), index_tensor(state.ledger.reserve)
        if latest.on_reserve is None:
            values = outputs(latest.fit.model, self.pool.take(reserve)).cpu()
            if len(bad := reserve[values.isnan().any(1)]):
                raise ValueError(
                    f"the trained module's output is NaN on row {int(bad[0])} of the pool; check "
                    "that training converges."
                )
            latest.on_reserve = values
        return latest.on_reserve

    def _made(self, state: PoolState) -> _Latest:
        indices, y = state.training
        if len(y) == 0:
            raise ValueError("every label so far is in the test sample; tell some more first.")
        seed = state.seed(f"train {len(y)}")
        key = seed, state.ledger.reserve, indices.numpy().tobytes(), y.numpy().tobytes()
        if (latest := self._latest) is None or latest.key != key:
            latest = self._latest = None  # so that two large modules are not held at once
            latest = self._latest = _Latest(key, self._fit(indices, y, seed))
        return latest

    def _fit(self, indices: Tensor, y: Tensor, seed: int) -> Fit | Trained:
        model, x = self.pool.model, self.pool.take(indices)
        if self._train is None:
            assert self.population is not None
            return own_fit(
                model, self.population, self.pool.table(indices), y, seed, self._restarts
            )
        fit = trained(self._train, model, x, y)
        if (count := outputs(fit.model, self.pool.take(indices[:2])).shape[1]) != y.shape[1]:
            raise ValueError(
                f"train returned a module with {count} outputs, but the model has {y.shape[1]}; "
                "give both the same."
            )
        return fit
