"""The learner whose rows are a pool's indices."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.learning.loop import enqueued, recorded
from torchal.learning.pools.answers import Answers
from torchal.learning.pools.fits import Fits
from torchal.learning.pools.maps import from_runs
from torchal.learning.pools.picking import Picker
from torchal.learning.pools.pool import BoundPool
from torchal.learning.pools.result import PoolResult
from torchal.learning.pools.sample import drawn, reserved
from torchal.learning.pools.state import Ledger, PoolState, as_indices, index_tensor
from torchal.learning.run.learner import Learner
from torchal.learning.run.state import State
from torchal.learning.run.storage import Saved, changed, other_kind, require_alike
from torchal.learning.strategy import Batch
from torchal.models.arrays import Array
from torchal.numerics.streams import Streams

_ROUNDS = 5
"""Without `batch`."""


class PoolLearner(Learner):
    """Each round trains afresh on the labels so far, so a state needs no memory of past fits."""

    def __init__(self, fits: Fits, picker: Picker, budget: int, batch: int | None, test: float):
        self._fits, self._picker, self._budget, self._test = fits, picker, budget, test
        self._pool: BoundPool = fits.pool
        self._answers = Answers(fits.pool, fits.maps)
        self._round = batch or math.ceil(budget / _ROUNDS)
        self.output_count = self._pool.output_count
        self._require_room(given=0)

    def begin(self, seed: int, replicate: int, given: tuple[Array, Array] | None) -> PoolState:
        batch, pool = self._empty(seed, replicate), self._pool
        state = self._state(batch, 0, Ledger(pool.size, pool.marks, self._test, ()))
        if given is not None:
            x = pool.unambiguous(given[0], "given's x")[:, None].double()
            labels, is_blank, maps = self._answers.read(as_indices(x), given[1])
            if is_blank.any():
                raise ValueError(
                    f"given has no label for row {int(x[is_blank][0])}; leave that row out."
                )
            y = pool.model.likelihood.encode(labels, "y", (len(x), self.output_count), x.device)
            batch = replace(recorded(enqueued(batch, x[None]), x[None], y[None]), given=len(x))
            state = replace(state, batch=batch, given=len(x), maps=maps)
            self._require_room(len(x))
        reserve = reserved(pool.without(state.used), self._test, self._budget, batch.streams)
        return replace(state, ledger=replace(state.ledger, reserve=reserve))

    def restore(self, saved: Saved) -> PoolState:
        if saved.pool is None:
            raise other_kind(on_pool=False)
        batch = saved.restore(self._empty(saved.seed, saved.replicate), self._pool.model.likelihood)
        ledger, runs = Ledger.read(saved.pool)
        state = self._state(batch, saved.given, ledger)
        try:
            maps = [from_runs(each, self._pool.is_choice) for each in runs]
            by_index = dict(zip(state.indices.tolist(), maps, strict=bool(maps)))
        except (KeyError, TypeError, ValueError):
            raise changed("The saved run") from None
        state = self.accept(replace(state, maps=by_index))
        if len(self._pool.without(state.used)) + len(state.used) != self._pool.size:
            raise changed("The saved run")
        return state

    def accept(self, state: State) -> PoolState:
        if not isinstance(state, PoolState):
            raise other_kind(on_pool=False)
        self._pool.require_same(state.ledger.size, state.ledger.marks)
        require_alike("outputs", state.batch.data.y.shape[2], self.output_count)
        if state.batch.labels:
            require_alike("labels for each position", bool(state.maps), bool(self._fits.maps))
        if self._test:  # a reserve drawn after some picks would be no sample of the pool
            require_alike("test", state.ledger.test, self._test)
        return replace(state, budget=self._budget, model=self._pool.model, pool=self._pool.pool)

    def plan(self, state: State) -> State:
        assert isinstance(state, PoolState)
        if state.batch.waiting:
            return state
        ledger = state.ledger
        free = self._pool.without(torch.cat([state.used, index_tensor(ledger.reserve)]))
        untested = len(ledger.reserve) - len(ledger.tested)
        count = min(self._round, state.budget - state.spent, len(free) + untested)
        due = round(ledger.test * (state.spent + count)) - int(state.is_test.sum())
        tests = min(max(due, count - len(free), 0), count, untested)
        picks = self._picker.picks(state, count - tests, free)
        if tests:
            has_classes = self._pool.is_classifier and not self._fits.maps
            can_doubt = has_classes and self._fits.are_enough(state)
            ledger = drawn(ledger, tests, self._fits.doubts(state) if can_doubt else None)
        indices = torch.cat([picks, index_tensor(ledger.tested[len(state.ledger.tested) :])])
        batch = enqueued(state.batch, indices[None, :, None].double())
        return replace(state, batch=batch, ledger=ledger)

    def show(self, rows: Tensor) -> Tensor:
        return as_indices(rows)

    def read(self, x: Array, name: str) -> Tensor:
        return self._pool.read(x, name)[:, None].double()

    def skip(self, state: State, rows: Tensor, y: Array) -> tuple[State, Tensor, Array]:
        assert isinstance(state, PoolState)
        return self._answers.sorted_out(state, rows, y)

    def answered(self, state: State, rows: Tensor) -> list[int]:
        assert isinstance(state, PoolState)
        queue = as_indices(state.batch.queue[0]).tolist()
        ids = dict(zip(queue, state.batch.waiting, strict=True))
        for index in as_indices(rows).tolist():
            if index not in ids:
                why = "has another label already" if index in state.used else "was not asked for"
                raise ValueError(
                    f"x holds row {index}, which {why}; tell only indices that ask gave. To add "
                    "or correct labels, pass them all to start(given=(indices, y))."
                )
        return [ids[index] for index in as_indices(rows).tolist()]

    def next_check(self, state: State) -> int:
        # The end of a round, when there is a training anyway.
        return max(state.batch.asked.shape[1], state.checked + 1)

    def error(self, state: State) -> float:
        assert isinstance(state, PoolState)
        if not self._fits.are_enough(state) or (state.ledger.test and not state.is_test.any()):
            return math.inf
        result = self.result(state)
        return result.error if result.test is None else result.test.high

    def result(self, state: State) -> PoolResult:
        assert isinstance(state, PoolState)
        return PoolResult(
            state.x,
            state.y,
            self._fits.latest(state),  # type: ignore[arg-type]
            (),
            None,
            self._fits.population,  # type: ignore[arg-type]
            state.indices,
            state.skipped,
            self._fits.measured(state) if state.is_test.any() else None,
        )

    def _empty(self, seed: int, replicate: int) -> Batch:
        streams = Streams(seed, range(replicate, replicate + 1), torch.device("cpu"))
        no_x, no_y = (torch.from_numpy(np.empty((1, 0, width))) for width in (1, self.output_count))
        return Batch(streams, Observations(no_x, no_y), no_x, no_x)

    def _state(self, batch: Batch, given: int, ledger: Ledger) -> PoolState:
        pool = self._pool
        return PoolState(batch, self._budget, pool.model, given, pool=pool.pool, ledger=ledger)

    def _require_room(self, given: int) -> None:
        if self._budget > (left := self._pool.size - given):
            raise ValueError(
                f"budget={self._budget} is more than the pool's {left} unlabelled rows, and none "
                f"is asked twice; ask for at most {left}."
            )
