"""The fit to a state's training labels, made once, and what the test sample says of it."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from torchal.estimation.result import Fit
from torchal.learning.pools import sample
from torchal.learning.pools.maps import Maps, stacked
from torchal.learning.pools.own_fit import own_fit, population_of
from torchal.learning.pools.pool import BoundPool
from torchal.learning.pools.state import PoolState, index_tensor
from torchal.learning.pools.training import Train, Trained, as_told, outputs, trained
from torchal.numerics.optimiser.lbfgs import LBFGS

_LEAST_LABELS, _LEAST_SHARE = 10, 0.1
"""No fit steers a run before it has so many labels and one an output, or that of the budget."""


@dataclass
class _Latest:
    key: tuple[Any, ...]
    fit: Fit | Trained
    on_reserve: Tensor | None = None


class Fits:
    """A round's check of `until`, its picks and its result all share one training."""

    def __init__(self, pool: BoundPool, train: Train | None, restarts: int, solver: LBFGS) -> None:
        if train is not None and not callable(train):
            raise TypeError(f"train is a {type(train).__name__}; pass train(module, x, y).")
        self.pool, self._train, self._restarts = pool, train, restarts
        self._solver = solver
        self.population = population_of(pool) if train is None else None
        self.maps = Maps(pool, pool.positions) if pool.positions else None
        self._latest: _Latest | None = None

    def are_enough(self, state: PoolState) -> bool:
        """Whether a fit to the training labels could know more than the pool's inputs do."""
        _, y = state.training
        wanted = _LEAST_LABELS if self.maps else max(_LEAST_LABELS, y.shape[1])
        least = min(wanted, max(_LEAST_SHARE * state.budget, 2))
        return len(y) >= least and bool(self.maps or (y != y[0]).any())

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
        if self.maps:
            losses = self.maps.losses(self.latest(state).model, indices, state.maps_of(indices))
            _require_numbers(losses[:, None], indices)
            measure = sample.mean_share if self.pool.is_classifier else sample.rms_error
            return sample.ErrorEstimate(*measure(losses.numpy()), indices)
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
            _require_numbers(values, reserve)
            latest.on_reserve = values
        return latest.on_reserve

    def _made(self, state: PoolState) -> _Latest:
        indices, y = state.training
        if len(y) == 0:
            raise ValueError("every label so far is in the test sample; tell some more first.")
        seed = state.seed(f"train {len(y)}")
        labels = state.maps_of(indices) if self.maps else [y]
        marks = [zlib.crc32(each.numpy().tobytes()) for each in labels]
        key = seed, state.ledger.reserve, indices.numpy().tobytes(), marks
        if (latest := self._latest) is None or latest.key != key:
            latest = self._latest = None  # so that two large modules are not held at once
            y = stacked(labels) if self.maps else y
            latest = self._latest = _Latest(key, self._fit(indices, y, seed))
        return latest

    def _fit(self, indices: Tensor, y: Tensor, seed: int) -> Fit | Trained:
        pool, model = self.pool, self.pool.model
        if self._train is None:
            assert self.population is not None
            x = pool.table(indices)
            return own_fit(model, self.population, x, y, seed, self._restarts, self._solver)
        labels = y if self.maps else as_told(model.likelihood, y)
        fit = trained(self._train, model, pool.take(indices), labels, pool.output_count)
        axis = pool.positions.axis if pool.positions else 1
        if (count := outputs(fit.model, pool.take(indices[:2])).shape[axis]) != pool.output_count:
            raise ValueError(
                f"train returned a module with {count} outputs, but the model has "
                f"{pool.output_count}; give both the same."
            )
        return fit


def _require_numbers(values: Tensor, indices: Tensor) -> None:
    if len(bad := indices[values.isnan().any(1)]):
        raise ValueError(
            f"the trained module's output is NaN on row {int(bad[0])} of the pool; check that "
            "training converges."
        )
