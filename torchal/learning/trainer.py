"""One run of the loop, for a user with an oracle."""

import os
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchal.estimation.fitter import checked_fit
from torchal.estimation.result import warned
from torchal.estimation.solve.plan import DEFAULT_RESTARTS
from torchal.learning.loop import Loop, enqueued, recorded
from torchal.learning.run.result import Result, caveats
from torchal.learning.run.state import State, keeping
from torchal.learning.run.storage import Saved, require_alike
from torchal.learning.strategies.auto.strategy import Auto
from torchal.learning.strategy import Batch, Setting, Strategy
from torchal.models.arrays import Array, require_count, require_positive, require_same_index
from torchal.models.model import BoundModel, Model
from torchal.models.population import as_population
from torchal.numerics.matching import nearest_rows

Oracle = Callable[[Tensor], Array]
"""Takes rows, (n, k), and returns their responses, (n,) or (n, c)."""

_LEAST_STEP, _STEP_SHARE = 10, 0.2
"""`until` is checked once the labels have grown by both of these."""


class Trainer:
    """Spends a `budget` of labels as `strategy`, by default `Auto()`, says, and fits `model`.

    `population` is where predictions matter: a scipy.stats or torch distribution, a list of
    independent SciPy ones, a space such as a `Box`, or an array of unlabelled inputs. One ask gives
    at most `batch` rows. With `until`, the run stops once `result.error` is that small.

    Each fit searches from the module's parameters as they are now, from the run's last estimate,
    and from `restarts` random points. A network's ensemble has 2 (`restarts` + 1) members.
    """

    def __init__(
        self,
        model: Model,
        strategy: Strategy | None = None,
        population: Any = None,
        budget: int | None = None,
        *,
        batch: int | None = None,
        until: float | None = None,
        restarts: int = DEFAULT_RESTARTS,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model is a {type(model).__name__}; pass Model(module, likelihood).")
        if population is None:
            raise TypeError("population is missing; pass a distribution, or unlabelled inputs.")
        strategy = Auto() if strategy is None else strategy
        if not isinstance(strategy, Strategy):
            raise TypeError(f"strategy={strategy!r} is not valid; pass one such as Passive().")
        self.model = model.named_by(population, *vars(strategy).values())
        self.strategy, self.population = strategy, as_population(population, self.model)
        self.budget = require_count(budget, "budget")
        self.batch = None if batch is None else require_count(batch, "batch")
        self.until = None if until is None else require_positive(until, "until")
        self.restarts = require_count(restarts, "restarts", minimum=0)
        self._bound = BoundModel(self.model, self.population.examples.to(model.device))
        setting = Setting(self._bound, self.population, self.budget, self.restarts)
        self.loop = Loop(setting, strategy)
        self._loops = {0: self.loop}

    def run(
        self,
        oracle: Oracle,
        seed: int = 0,
        *,
        given: tuple[Array, Array] | None = None,
        state: State | None = None,
        progress: bool | None = None,
    ) -> Result:
        """Ask `oracle` for labels until the run is done, from the start or from `state`.

        `given` is as in `start`. By default a `progress` bar shows on a terminal, after a second.
        """
        if not callable(oracle):
            raise TypeError(f"oracle is a {type(oracle).__name__}; pass a function of the inputs.")
        if given is not None and state is not None:
            raise ValueError("A state has its labels already; pass given= or state=, not both.")
        state = self.start(seed, given=given) if state is None else self.resume(state)
        hidden = None if progress is None else not progress
        options = {"unit": "label", "delay": 0 if progress else 1, "leave": False}
        with tqdm(total=self.budget, initial=state.spent, disable=hidden, **options) as bar:
            while not state.done:
                state = self._answered(state, oracle)
                bar.update(state.spent - bar.n)
                state = self._advanced(state)
            return self.result(state)

    def start(
        self, seed: int = 0, *, given: tuple[Array, Array] | None = None, replicate: int = 0
    ) -> State:
        """A new run. It draws the inputs that this `replicate` of `risk` draws.

        `given` is a pair (x, y) of labels in hand, which the budget does not count.
        """
        seed = require_count(seed, "seed", minimum=0)
        replicate = require_count(replicate, "replicate", minimum=0)
        batch = self.loop.begin(seed, range(replicate, replicate + 1))
        if given is not None:
            if not isinstance(given, tuple | list) or len(given) != 2:
                raise TypeError(f"given is a {type(given).__name__}; pass a pair, (x, y).")
            x, y = (part[None] for part in self._read(*given))
            batch = self._loop(x.shape[1]).adopt(recorded(enqueued(batch, x), x, y))
        return self._advanced(State(batch, self.budget, self._bound, batch.labels, self.until))

    def ask(self, state: State) -> Tensor:
        """The inputs to label next, (n, k): all that can be chosen now, or at most `batch`."""
        if (state := self.resume(state)).done:
            raise ValueError(f"All {state.spent} labels are in; call result(state).")
        count = self.batch
        if count is None and self.until is not None:
            count = _next_check(state) - state.batch.labels
        return state.batch.queue[0, :count].clone()

    def tell(self, state: State, x: Array, y: Array) -> State:
        """Add labels for some or all of the inputs asked, in any order.

        A row that was not asked for, such as the setting really applied, takes the place of the
        nearest unanswered one.
        """
        rows, labels = self._read(x, y)
        state = self.resume(state)
        if len(rows) > (asked := len(state.batch.waiting)):
            raise ValueError(
                f"x has {len(rows)} rows, but only {asked} await a label; tell at most that many, "
                "then ask again."
            )
        return self._advanced(_told(state, rows, labels))

    def result(self, state: State) -> Result:
        """Fit the labels in `state`, which need not be done."""
        if (state := self._accepted(state)).batch.labels == 0:
            raise ValueError("The state has no labels to fit; call tell(state, x, y) first.")
        with keeping(state, "The final fit failed"):
            result = self._result(state)
            warned(result.fit)
        return result

    def resume(self, state: State) -> State:
        """Another Trainer's state as this one's, with its budget, if larger, and its `until`."""
        return self._advanced(self._accepted(state))

    def load(self, path: str | os.PathLike[str]) -> State:
        """The state that `state.save` wrote, as `resume` gives it. Its looks are made again."""
        saved = Saved.read(path)
        require_alike("budget", saved.budget, min(saved.budget, self.budget))
        batch = saved.restore(self._loop(saved.given), replay=saved.budget == self.budget)
        progress = saved.given, self.until, saved.error, saved.checked
        return self._advanced(State(batch, self.budget, self._bound, *progress))

    def _loop(self, given: int) -> Loop:
        if given not in self._loops:
            setting = replace(self.loop.setting, budget=given + self.budget)
            self._loops[given] = Loop(setting, self.strategy)
        return self._loops[given]

    def _read(self, x: Array, y: Array) -> tuple[Tensor, Tensor]:
        require_same_index({"x": x, "y": y})
        rows = self._bound.rows(x, "x")
        shape = self.loop.setting.label_shape(rows)
        return rows, self.model.likelihood.encode(y, "y", shape, rows.device)

    def _accepted(self, state: State) -> State:
        if not isinstance(state, State):
            raise TypeError(f"state is a {type(state).__name__}; pass what start or tell returned.")
        theirs, ours, batch = state.model, self._bound, state.batch
        require_alike("budget", state.budget, min(state.budget, self.budget))
        require_alike("input shape", theirs.row_shape, ours.row_shape)
        require_alike("outputs", theirs.output_count, ours.output_count)
        if theirs.columns.names and ours.columns.names:
            require_alike("inputs", theirs.columns.names, ours.columns.names)
        if state.budget < self.budget:
            batch = self._loop(state.given).adopt(batch)
        elif batch.looks:
            require_alike("parameters", len(theirs.start), len(ours.start))
        return replace(state, batch=batch, budget=self.budget, model=ours, until=self.until)

    def _advanced(self, state: State) -> State:
        """The state, checked against `until` if that is due, and with a queue unless it is done."""
        labels = state.batch.labels
        with keeping(state, f"Planning failed after {labels} labels"):
            if self.until is not None and labels >= _next_check(state):
                state = replace(state, error=self._result(state).error, checked=labels)
            batch = state.batch if state.done else self._loop(state.given).plan(state.batch)
            if batch.looks and batch.looks[-1].failed.any():
                raise ValueError(
                    "the module's output or gradient is NaN or infinite on the data or in the "
                    "space; give it other starting parameters, or narrow the space."
                )
        return replace(state, batch=batch)

    def _answered(self, state: State, oracle: Oracle) -> State:
        x, likelihood = self.ask(state), self.model.likelihood
        shape = self.loop.setting.label_shape(x)
        with keeping(state, "The oracle failed"):
            answer = oracle(x.clone())
        with keeping(state, "The oracle's answer cannot be used", answer):
            y = likelihood.arrange(answer, "oracle(x)", shape, x.device)
        usable = likelihood.usable(y)
        state = _told(state, x[usable], y[usable])
        with keeping(state, "The oracle's answer cannot all be used", answer):
            likelihood.encode(answer, "oracle(x)", shape)
        return state

    def _result(self, state: State) -> Result:
        setting, batch, model = self._loop(state.given).setting, state.batch, self._bound
        reached = self.strategy.reach(setting)
        stages = tuple(look.stage(model, batch.data[:, : look.labels]) for look in batch.looks)
        fit = checked_fit(model, *self.strategy.conclude(setting, batch), caveats(reached))
        return Result(state.x, state.y, fit, stages, reached, self.population)


def _next_check(state: State) -> int:
    return state.checked + max(_LEAST_STEP, round(_STEP_SHARE * state.checked))


def _told(state: State, x: Tensor, y: Tensor) -> State:
    return replace(state, batch=recorded(state.batch, x[None], y[None], _ids(state.batch, x)))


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
