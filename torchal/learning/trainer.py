"""One run of the loop, for a user with an oracle."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchal.design.layouts import nearest_rows
from torchal.estimation.result import Fit
from torchal.estimation.solve.pipeline import DEFAULT_RESTARTS
from torchal.estimation.uncertainty.covariance import MAX_PARAMETERS
from torchal.learning.loop import Loop
from torchal.learning.strategies.auto.strategy import Auto
from torchal.learning.strategy import Batch, Setting, Stage, Strategy
from torchal.models.arrays import Array, require_count
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel, Model
from torchal.models.population import as_population

Oracle = Callable[[Tensor], Array]
"""Takes rows, (n, k), and returns their responses, (n,) or (n, c)."""

_VERDICTS = {
    True: "the data contradict the model",
    False: "no sign that the model is wrong",
    None: "these data cannot test the model",
}


@dataclass(frozen=True, repr=False)
class State:
    """Where a run stands. It never changes: `tell` returns a new one."""

    batch: Batch
    budget: int
    likelihood: Likelihood

    @property
    def x(self) -> Tensor:
        """The inputs labelled so far, (n, k)."""
        return self.batch.data.x[0].clone()

    @property
    def y(self) -> Tensor:
        """Their labels, (n,) or (n, c)."""
        return self.likelihood.decode(self.batch.data.y[0]).clone()

    @property
    def done(self) -> bool:
        """Whether the budget is spent."""
        return self.batch.labels == self.budget

    def __repr__(self) -> str:
        return f"State({self.batch.labels} of {self.budget} labels)"


@dataclass(frozen=True, repr=False)
class Result:
    """A run's data, its final fit, and what each look estimated and decided."""

    x: Tensor
    """The inputs, (n, k), in the order that they were labelled."""
    y: Tensor
    """Their labels, (n,) or (n, c)."""
    fit: Fit
    """The final fit, with the strategy's weights if it has any."""
    stages: tuple[Stage, ...]
    """One for each time that the strategy looked at the labels."""

    @cached_property
    def contradicted(self) -> bool | None:
        """Whether the data reject the model's shape at the 1% level; see `fit.lack_of_fit()`.

        None if they cannot test it, as with no more distinct inputs than parameters.
        """
        small = sum(map(torch.numel, self.fit.parameters.values())) <= MAX_PARAMETERS
        test = self.fit.lack_of_fit() if small else None
        return None if test is None else test.p_value < 0.01

    def __repr__(self) -> str:
        verdict = _VERDICTS[self.contradicted]
        return f"Result({len(self.y)} labels, {len(self.stages)} looks; {verdict})\n{self.fit!r}"


class RunError(RuntimeError):
    """A run stopped early. `state` holds every label gathered, and resumes it.

    If the oracle's answer was at fault, `answer` is that answer, untouched.
    """

    def __init__(self, message: str, state: State, answer: object = None) -> None:
        super().__init__(message, state, answer)
        self.state, self.answer = state, answer

    def __str__(self) -> str:
        return (
            f"{self.args[0]}\nThe {self.state.batch.labels} labels so far are in this error's "
            "`state`; pass it to Trainer.run(oracle, state=...) to go on."
        )


class Trainer:
    """Spends a `budget` of labels as `strategy`, by default `Auto()`, says, and fits `model`.

    `population` is where predictions matter: a scipy.stats or torch distribution, a list of
    independent SciPy ones, or an array of unlabelled inputs. Each fit searches from the module's
    parameters as they are now, from the run's last estimate, and from `restarts` random points.
    """

    def __init__(
        self,
        model: Model,
        strategy: Strategy | None = None,
        population: Any = None,
        budget: int | None = None,
        *,
        restarts: int = DEFAULT_RESTARTS,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model is a {type(model).__name__}; pass Model(module, likelihood).")
        if population is None:
            raise TypeError("population is missing; pass a distribution, or unlabelled inputs.")
        strategy = Auto() if strategy is None else strategy
        if not isinstance(strategy, Strategy):
            raise TypeError(f"strategy={strategy!r} is not valid; pass one such as Passive().")
        self.model, self.strategy = model, strategy
        self.population = as_population(population, model)
        self.budget = require_count(budget, "budget")
        self.restarts = require_count(restarts, "restarts", minimum=0)
        bound = BoundModel(model, self.population.examples.to(model.device))
        self.loop = Loop(Setting(bound, self.population, self.budget, self.restarts), strategy)

    def run(self, oracle: Oracle, seed: int = 0, *, state: State | None = None) -> Result:
        """Ask `oracle` for labels until the budget is spent, from the start or from `state`."""
        if not callable(oracle):
            raise TypeError(f"oracle is a {type(oracle).__name__}; pass a function of the inputs.")
        state = self.start(seed) if state is None else self._accepted(state)
        likelihood, label_shape = self.model.likelihood, self.loop.setting.label_shape
        while not state.done:
            state = self._planned(state)
            x = self.ask(state)
            with _keeping(state, "The oracle failed"):
                answer = oracle(x.clone())
            with _keeping(state, "The oracle's answer cannot be used", answer):
                y = likelihood.arrange(answer, "oracle(x)", label_shape(x), x.device)
            usable = likelihood.usable(y)
            state = self._recorded(state, x[usable], y[usable])
            with _keeping(state, "The oracle's answer cannot all be used", answer):
                likelihood.encode(answer, "oracle(x)", label_shape(x))
        return self.result(state)

    def start(self, seed: int = 0, *, replicate: int = 0) -> State:
        """A run with no labels yet. It draws the inputs that this `replicate` of `risk` draws."""
        seed = require_count(seed, "seed", minimum=0)
        replicate = require_count(replicate, "replicate", minimum=0)
        batch = self.loop.begin(seed, range(replicate, replicate + 1))
        return self._planned(State(batch, self.budget, self.model.likelihood))

    def ask(self, state: State) -> Tensor:
        """The inputs to label next, (n, k): all that can be chosen before seeing more labels."""
        if self._accepted(state).done:
            raise ValueError(f"All {self.budget} labels are in; call result(state).")
        return self._planned(state).batch.queue[0].clone()

    def tell(self, state: State, x: Array, y: Array) -> State:
        """Add labels for some or all of the inputs asked, in any order.

        A row that was not asked for, such as the setting really applied, takes the place of the
        nearest unanswered one.
        """
        setting = self.loop.setting
        rows = setting.model.rows(x, "x")
        labels = self.model.likelihood.encode(y, "y", setting.label_shape(rows), rows.device)
        state = self._planned(self._accepted(state))
        if len(rows) > (asked := state.batch.queue.shape[1]):
            raise ValueError(
                f"x has {len(rows)} rows, but only {asked} await a label; tell at most that many, "
                "then ask again."
            )
        return self._planned(self._recorded(state, rows, labels))

    def result(self, state: State) -> Result:
        """Fit the labels in `state`, which need not be done."""
        setting, batch = self.loop.setting, self._accepted(state).batch
        if batch.labels == 0:
            raise ValueError("The state has no labels to fit; call tell(state, x, y) first.")
        with _keeping(state, "The final fit failed"):
            fit = Fit(setting.model, *self.strategy.conclude(setting, batch)).checked()
            stages = [
                look.stage(setting.model, batch.data[:, : look.labels]) for look in batch.looks
            ]
        return Result(state.x, state.y, fit, tuple(stages))

    def _accepted(self, state: State) -> State:
        """`state`, which another Trainer may have started, if this one can go on with it."""
        if not isinstance(state, State):
            raise TypeError(f"state is a {type(state).__name__}; pass what start or tell returned.")
        model, batch = self.loop.setting.model, state.batch
        theta = batch.looks[-1].theta[0] if batch.looks else model.start
        theirs_and_ours = {
            "budget": (state.budget, self.budget),
            "input shape": (tuple(batch.data.x.shape[2:]), model.row_shape),
            "outputs": (batch.data.y.shape[2], model.output_count),
            "parameters": (len(theta), len(model.start)),
        }
        for name, (theirs, ours) in theirs_and_ours.items():
            if theirs != ours:
                raise ValueError(
                    f"The state is from a run with {name}={theirs}, but this Trainer has "
                    f"{name}={ours}; resume it with a Trainer like the one that started it, or "
                    "use its labels in fit(model, state.x, state.y)."
                )
        return state

    def _planned(self, state: State) -> State:
        with _keeping(state, f"Planning failed after {state.batch.labels} labels"):
            batch = self.loop.plan(state.batch)
            if batch.looks and batch.looks[-1].failed.any():
                raise ValueError(
                    "the module's output or gradient is NaN or infinite on the data or in the "
                    "space; give it other starting parameters, or narrow the space."
                )
        return replace(state, batch=batch)

    def _recorded(self, state: State, x: Tensor, y: Tensor) -> State:
        batch = replace(state.batch, queue=_answered_first(state.batch.queue[0], x)[None])
        return replace(state, batch=self.loop.record(batch, x[None], y[None]))


def _answered_first(queue: Tensor, told: Tensor) -> Tensor:
    """The queue, with one row moved to the front for each row told: its equal, or its nearest."""
    if len(told) == len(queue) or torch.equal(queue[: len(told)], told):
        return queue
    unmatched = Counter(map(tuple, told.flatten(1).tolist()))
    answered = []
    for row in map(tuple, queue.flatten(1).tolist()):
        answered.append(unmatched[row] > 0)
        unmatched[row] -= 1
    waiting = ~torch.tensor(answered, device=queue.device)
    for row in unmatched.elements():
        (places,) = torch.where(waiting)
        waiting[places[nearest_rows(queue.new_tensor([row]), queue[places])]] = False
    return torch.cat([queue[~waiting], queue[waiting]])


@contextmanager
def _keeping(state: State, what: str, answer: object = None) -> Iterator[None]:
    """Whatever goes wrong inside, hand the caller the labels already paid for."""
    try:
        yield
    except Exception as error:
        raise RunError(f"{what}: {type(error).__name__}: {error}", state, answer) from error
    except KeyboardInterrupt as interrupt:
        # It must stay an interrupt, or a retrying caller would swallow it.
        vars(interrupt)["state"] = state
        interrupt.add_note("The labels so far are in this exception's `state`.")
        raise
