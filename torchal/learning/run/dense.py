"""The learner whose rows are the inputs themselves, fitted by torchal on a float64 copy."""

from collections import defaultdict, deque
from dataclasses import replace

import torch
from torch import Tensor

from torchal.estimation.fitter import checked_fit
from torchal.learning.loop import Loop, enqueued, recorded
from torchal.learning.run.learner import Learner
from torchal.learning.run.result import Result, caveats
from torchal.learning.run.state import State
from torchal.learning.run.storage import Saved, other_kind, require_alike
from torchal.learning.strategy import Batch, Setting, Strategy
from torchal.models.arrays import Array
from torchal.models.model import BoundModel
from torchal.numerics.matching import nearest_rows

_LEAST_STEP, _STEP_SHARE = 10, 0.2
"""`until` is checked once the labels have grown by both of these."""


class DenseLearner(Learner):
    def __init__(self, setting: Setting, strategy: Strategy) -> None:
        self._setting, self._model, self._strategy = setting, setting.model, strategy
        self._loops = {0: Loop(setting, strategy)}
        self.output_count = self._model.output_count

    def loop(self, given: int) -> Loop:
        """The loop for runs that start with so many labels."""
        if given not in self._loops:
            setting = replace(self._setting, budget=given + self._setting.budget)
            self._loops[given] = Loop(setting, self._strategy)
        return self._loops[given]

    def begin(self, seed: int, replicate: int, given: tuple[Array, Array] | None) -> State:
        batch = self.loop(0).begin(seed, range(replicate, replicate + 1))
        if given is not None:
            x = self.read(given[0], "x")
            y = self._model.likelihood.encode(given[1], "y", self._setting.label_shape(x), x.device)
            batch = self.loop(len(x)).adopt(recorded(enqueued(batch, x[None]), x[None], y[None]))
        return State(batch, self._setting.budget, self._model, batch.labels)

    def restore(self, saved: Saved) -> State:
        if saved.pool is not None:
            raise other_kind(on_pool=True)
        loop, budget = self.loop(saved.given), self._setting.budget
        if saved.inputs and self._model.columns.names:
            require_alike("inputs", tuple(saved.inputs), self._model.columns.names)
        empty = loop.begin(saved.seed, range(saved.replicate, saved.replicate + 1))
        whole = saved.restore(empty, self._model.likelihood)
        batch = _replayed(loop, empty, whole) if saved.budget == budget else None
        return State(batch or loop.adopt(whole), budget, self._model, saved.given)

    def accept(self, state: State) -> State:
        theirs, ours, batch = state.model, self._model, state.batch
        if not isinstance(theirs, BoundModel):
            raise other_kind(on_pool=True)
        require_alike("input shape", theirs.row_shape, ours.row_shape)
        require_alike("outputs", theirs.output_count, ours.output_count)
        if theirs.columns.names and ours.columns.names:
            require_alike("inputs", theirs.columns.names, ours.columns.names)
        if state.budget < self._setting.budget:
            batch = self.loop(state.given).adopt(batch)
        elif batch.looks:
            require_alike("parameters", len(theirs.start), len(ours.start))
        return replace(state, batch=batch, budget=self._setting.budget, model=ours)

    def plan(self, state: State) -> State:
        batch = self.loop(state.given).plan(state.batch)
        if batch.looks and batch.looks[-1].failed.any():
            raise ValueError(
                "the module's output or gradient is NaN or infinite on the data or in the "
                "space; give it other starting parameters, or narrow the space."
            )
        return replace(state, batch=batch)

    def read(self, x: Array, name: str) -> Tensor:
        return self._model.rows(x, name)

    def answered(self, state: State, rows: Tensor) -> list[int]:
        if len(rows) > (asked := len(state.batch.waiting)):
            raise ValueError(
                f"x has {len(rows)} rows, but only {asked} await a label; tell at most that many, "
                "then ask again."
            )
        return _ids(state.batch, rows)

    def next_check(self, state: State) -> int:
        return state.checked + max(_LEAST_STEP, round(_STEP_SHARE * state.checked))

    def result(self, state: State) -> Result:
        setting, batch, model = self.loop(state.given).setting, state.batch, self._model
        reached = self._strategy.reach(setting)
        stages = tuple(look.stage(model, batch.data[:, : look.labels]) for look in batch.looks)
        fit = checked_fit(model, *self._strategy.conclude(setting, batch), caveats(reached))
        return Result(state.x, state.y, fit, stages, reached, setting.population)


def _replayed(loop: Loop, empty: Batch, whole: Batch) -> Batch | None:
    """`whole` with the looks that led to it, unless `loop` would have asked for other rows."""
    batch = replace(enqueued(empty, whole.asked[:, : whole.given]), given=whole.given)
    while True:
        told = slice(batch.labels, batch.asked.shape[1])
        batch = recorded(batch, whole.data.x[:, told], whole.data.y[:, told], whole.ids[told])
        if told.stop == whole.asked.shape[1]:
            return batch
        batch = loop.plan(batch)
        if not _agree(batch.asked, whole.asked[:, : batch.asked.shape[1]]):
            return None


def _agree(planned: Tensor, saved: Tensor) -> bool:
    """Another machine may round the same plan differently."""
    return planned.shape == saved.shape and torch.allclose(planned, saved, rtol=1e-12, atol=0)


def _ids(batch: Batch, told: Tensor) -> list[int]:
    """The waiting row that each told one answers: its equal, or else the nearest that is left."""
    queue = batch.queue[0]
    if queue[: len(told)].equal(told):
        return list(batch.waiting[: len(told)])
    equals = defaultdict[tuple[float, ...], deque[int]](deque)
    for place, row in enumerate(queue.flatten(1).tolist()):
        equals[*row,].append(place)
    matches = (equals[*row,] for row in told.flatten(1).tolist())
    places = [match.popleft() if match else -1 for match in matches]
    left = torch.ones(len(queue), dtype=torch.bool, device=queue.device)
    left[[place for place in places if place >= 0]] = False
    for number, place in enumerate(places):
        if place < 0:
            (among,) = torch.where(left)
            places[number] = int(among[nearest_rows(told[number, None], queue[among])])
            left[places[number]] = False
    return [batch.waiting[place] for place in places]
