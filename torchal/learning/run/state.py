"""Where a run stands, and the error that keeps it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from torchal.learning.run.storage import Saved
from torchal.learning.strategy import Batch
from torchal.models.model import BoundModel, Model


@dataclass(frozen=True, repr=False)
class State:
    """Where a run stands. It never changes: `tell` returns a new one."""

    batch: Batch
    budget: int
    model: BoundModel | Model
    given: int = 0
    """How many of the first labels were in hand at the start. The budget does not count them."""
    until: float | None = None
    error: float | None = None
    """With `until`, the latest estimate of the predictions' rms error."""
    checked: int = 0
    # How many labels that estimate had.

    @property
    def x(self) -> Tensor:
        """The inputs labelled so far, (n, k)."""
        return self.batch.data.x[0].clone()

    @property
    def y(self) -> Tensor:
        """Their labels, (n,) or (n, c)."""
        return self.model.likelihood.decode(self.batch.data.y[0]).clone()

    @property
    def spent(self) -> int:
        """How much of the budget is used."""
        return self.batch.labels - self.given

    @property
    def done(self) -> bool:
        """Whether the budget is spent, or the predictions are as good as `until` asked."""
        is_accurate = self.error is not None and self.error <= (self.until or 0)
        return self.spent == self.budget or is_accurate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file, which `Trainer.load` opens in this release and every later one."""
        self._saved().write(path)

    def _saved(self) -> Saved:
        counts = self.budget, self.given, self.checked
        return Saved.of(self.batch, self.model.columns, *counts, self.error)

    def __repr__(self) -> str:
        given = f", and {self.given} given" * bool(self.given)
        return f"State({self.spent} of {self.budget} labels{given})"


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


@contextmanager
def keeping(state: State, what: str, answer: object = None) -> Iterator[None]:
    """Whatever goes wrong inside, hand the caller the labels already paid for."""
    try:
        yield
    except Exception as error:
        raise RunError(f"{what}: {type(error).__name__}: {error}", state, answer) from error
    except BaseException as interrupt:
        # An interrupt or an exit must stay one, or a retrying caller would swallow it.
        vars(interrupt)["state"] = state
        interrupt.add_note("The labels so far are in this exception's `state`.")
        raise
