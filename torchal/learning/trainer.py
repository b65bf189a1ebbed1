"""One run of the loop, for a user with an oracle."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from torchal.estimation.result import Fit, warned
from torchal.estimation.solve.plan import DEFAULT_RESTARTS
from torchal.learning.loop import Loop, recorded
from torchal.learning.pools.fits import Fits
from torchal.learning.pools.learner import PoolLearner
from torchal.learning.pools.picking import Pick, Picker
from torchal.learning.pools.pool import BoundPool, Pool
from torchal.learning.pools.sample import share_of
from torchal.learning.pools.training import Train
from torchal.learning.run.dense import DenseLearner
from torchal.learning.run.learner import Learner
from torchal.learning.run.result import Result
from torchal.learning.run.state import State, keeping
from torchal.learning.run.storage import Saved, require_alike
from torchal.learning.strategies.auto.strategy import Auto
from torchal.learning.strategy import Setting, Strategy
from torchal.models.arrays import (
    Array,
    require_count,
    require_flag,
    require_positive,
    require_same_index,
)
from torchal.models.model import BoundModel, Model, require_model
from torchal.models.population import Recorded, as_population, is_distribution
from torchal.numerics.optimiser.lbfgs import LBFGS

Oracle = Callable[[Tensor], Array]
"""Takes rows, (n, k), or a Pool's indices, (n,), and returns their responses, (n,) or (n, c)."""


class Trainer:
    """Spends a `budget` of labels as `strategy`, by default `Auto()`, says, and fits `model`.

    `population` is where predictions matter: a scipy.stats or torch distribution, a list of
    independent SciPy ones, a space such as a `Box`, or an array of unlabelled inputs. One ask gives
    at most `batch` rows. With `until`, the run stops once `result.error` is that small.

    With a `Pool`, rows go by their indices, none is asked twice, and each round has `batch` of
    them. `train(module, x, y)` may then replace torchal's fit: it gets a copy of the module, and
    returns it trained. `test` is the share of the labels that go to measure the error, and
    `until` then waits for the upper limit of `result.test`.

    Each fit searches from the module's parameters as they are now, from the run's last estimate,
    and from `restarts` random points. A network's ensemble has 2 (`restarts` + 1) members.
    With `preconditioned=False`, other searches are textbook L-BFGS, without Fisher matrices.
    """

    def __init__(
        self,
        model: Model,
        strategy: Strategy | Pick | None = None,
        population: Any = None,
        budget: int | None = None,
        *,
        batch: int | None = None,
        until: float | None = None,
        train: Train | None = None,
        test: float | None = None,
        restarts: int = DEFAULT_RESTARTS,
        preconditioned: bool = True,
    ) -> None:
        require_model(model)
        model.likelihood.check_settled()
        model.require_one_group("Trainer")
        if is_distribution(strategy):
            raise TypeError("The second argument is the strategy; name population= and budget=.")
        if population is None:
            raise TypeError("population is missing; pass a distribution, or unlabelled inputs.")
        self.strategy: Any = Auto() if strategy is None else strategy
        self.budget = require_count(budget, "budget")
        self.batch = None if batch is None else require_count(batch, "batch")
        self.until = None if until is None else require_positive(until, "until")
        self.restarts = require_count(restarts, "restarts", minimum=0)
        self.preconditioned = require_flag(preconditioned, "preconditioned")
        self._solver = LBFGS(preconditioned=self.preconditioned)
        self.model, self.population = model, population
        if isinstance(population, Pool):
            self._learner = self._on_pool(train, test)
        elif train is None and test is None:
            self._learner = self._on_inputs()
        else:
            raise ValueError("train= and test= are for a pool; pass population=Pool(rows).")

    @property
    def loop(self) -> Loop:
        # What simulations and the theory work on.
        if not isinstance(self._learner, DenseLearner):
            raise ValueError(
                "A run on a Pool cannot be simulated in bulk; call trainer.run with several seeds, "
                "or pass the rows themselves as the population."
            )
        return self._learner.loop(0)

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

        `given` is a pair (x, y) of labels in hand, which the budget does not count. With a `Pool`,
        its x holds indices.
        """
        seed = require_count(seed, "seed", minimum=0)
        replicate = require_count(replicate, "replicate", minimum=0)
        if given is not None:
            if not isinstance(given, tuple | list) or len(given) != 2:
                raise TypeError(f"given is a {type(given).__name__}; pass a pair, (x, y).")
            require_same_index(dict(zip("xy", given, strict=True)))
        return self._advanced(
            replace(self._learner.begin(seed, replicate, given), until=self.until)
        )

    def ask(self, state: State) -> Tensor:
        """The inputs to label next, (n, k), or a Pool's indices, (n,): at most `batch` of them."""
        if (state := self.resume(state)).done:
            raise ValueError(f"All {state.spent} labels are in; call result(state).")
        count = self.batch
        if count is None and self.until is not None:
            count = self._learner.next_check(state) - state.batch.labels
        return self._learner.show(state.batch.queue[0, :count])

    def tell(self, state: State, x: Array, y: Array) -> State:
        """Add labels for some or all of the inputs asked, in any order.

        A row that was not asked for, such as the setting really applied, takes the place of the
        nearest unanswered one. With a `Pool`, `x` holds indices that were asked for, and a label of
        NaN or None skips its row, at no cost to the budget.
        """
        require_same_index({"x": x, "y": y})
        state, rows, y = self._learner.skip(self.resume(state), self._learner.read(x, "x"), y)
        labels = self.model.likelihood.encode(y, "y", self._label_shape(rows), rows.device)
        return self._advanced(self._told(state, rows, labels))

    def result(self, state: State) -> Result:
        """Fit the labels in `state`, which need not be done."""
        if (state := self._accepted(state)).batch.labels == 0:
            raise ValueError("The state has no labels to fit; call tell(state, x, y) first.")
        with keeping(state, "The final fit failed"):
            result = self._learner.result(state)
            if isinstance(result.fit, Fit):
                warned(result.fit)
        return result

    def resume(self, state: State) -> State:
        """Another Trainer's state as this one's, with its budget, if larger, and its `until`."""
        return self._advanced(self._accepted(state))

    def load(self, path: str | os.PathLike[str]) -> State:
        """The state that `state.save` wrote, as `resume` gives it.

        Its looks are made again. A run on a `Pool` has none, and repeats no past training.
        """
        saved = Saved.read(path)
        require_alike("budget", saved.budget, min(saved.budget, self.budget))
        state = self._learner.restore(saved)
        state = replace(state, until=self.until, error=saved.error, checked=saved.checked)
        return self._advanced(state)

    def _on_inputs(self) -> Learner:
        if not isinstance(self.strategy, Strategy):
            raise TypeError(f"strategy={self.strategy!r} is not valid; pass one such as Passive().")
        self.model = self.model.named_by(self.population, *vars(self.strategy).values())
        is_rows = not is_distribution(self.population)
        self.population = as_population(self.population, self.model)
        if is_rows and isinstance(self.population, Recorded) and len(self.population.rows) == 2:
            raise ValueError(
                "population has two rows, and could be meant as ranges; pass Box(lows, highs) "
                "for those, or Points(rows) if only these two inputs matter."
            )
        bound = BoundModel(self.model, self.population.examples.to(self.model.device))
        setting = Setting(bound, self.population, self.budget, self.restarts, self._solver)
        return DenseLearner(setting, self.strategy)

    def _on_pool(self, train: Train | None, test: float | None) -> Learner:
        pool = BoundPool(self.population, self.model)
        has_bands = train is None and not pool.is_classifier
        share = share_of(test, is_needed=self.until is not None and not has_bands)
        fits = Fits(pool, train, self.restarts, self._solver)
        return PoolLearner(fits, Picker(self.strategy, fits), self.budget, self.batch, share)

    def _accepted(self, state: State) -> State:
        if not isinstance(state, State):
            raise TypeError(f"state is a {type(state).__name__}; pass what start or tell returned.")
        require_alike("budget", state.budget, min(state.budget, self.budget))
        return replace(self._learner.accept(state), until=self.until)

    def _advanced(self, state: State) -> State:
        """The state, checked against `until` if that is due, and with a queue unless it is done."""
        labels = state.batch.labels
        with keeping(state, f"Planning failed after {labels} labels"):
            if self.until is not None and labels >= self._learner.next_check(state):
                state = replace(state, error=self._learner.error(state), checked=labels)
            return state if state.done else self._learner.plan(state)

    def _answered(self, state: State, oracle: Oracle) -> State:
        x, likelihood = self.ask(state), self.model.likelihood
        # A first failure is usually a function that expects NumPy, a table or separate arguments.
        form = "" if state.spent else f" on a {x.dtype} tensor of shape {tuple(x.shape)}"
        with keeping(state, f"The oracle failed{form}"):
            answer = oracle(x.clone())
        with keeping(state, "The oracle's answer cannot be used", answer):
            state, rows, labels = self._learner.skip(state, state.batch.queue[0, : len(x)], answer)
            y = likelihood.arrange(labels, "oracle(x)", self._label_shape(rows), rows.device)
        usable = likelihood.usable(y)
        state = self._told(state, rows[usable], y[usable])
        with keeping(state, "The oracle's answer cannot all be used", answer):
            likelihood.encode(labels, "oracle(x)", self._label_shape(rows))
        return state

    def _told(self, state: State, rows: Tensor, y: Tensor) -> State:
        ids = self._learner.answered(state, rows)
        return replace(state, batch=recorded(state.batch, rows[None], y[None], ids))

    def _label_shape(self, rows: Tensor) -> tuple[int, int]:
        return len(rows), self._learner.output_count
