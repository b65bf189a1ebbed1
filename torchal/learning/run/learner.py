"""All that a run needs to know of its rows and its fits. `Trainer` does the rest alike for all."""

from abc import ABC, abstractmethod

from torch import Tensor

from torchal.learning.run.result import Result
from torchal.learning.run.state import State
from torchal.learning.run.storage import Saved
from torchal.models.arrays import Array


class Learner(ABC):
    """A row is whatever the loop stores for an input: its values, or its index in a pool."""

    output_count: int

    @abstractmethod
    def begin(self, seed: int, replicate: int, given: tuple[Array, Array] | None) -> State:
        """A state with only the `given` labels, and no plan."""

    @abstractmethod
    def restore(self, saved: Saved) -> State:
        """The state that was saved, with this learner's budget."""

    @abstractmethod
    def accept(self, state: State) -> State:
        """A state with no larger a budget as this learner's, or an error if it cannot be."""

    @abstractmethod
    def plan(self, state: State) -> State:
        """The state, which is not done, with rows in its queue."""

    def show(self, rows: Tensor) -> Tensor:
        """Rows as `ask` gives them."""
        return rows.clone()

    @abstractmethod
    def read(self, x: Array, name: str) -> Tensor:
        """Rows as a user hands them back."""

    def skip(self, state: State, rows: Tensor, y: Array) -> tuple[State, Tensor, Array]:
        """The state, rows and answers without the rows that these answers pass over."""
        return state, rows, y

    @abstractmethod
    def answered(self, state: State, rows: Tensor) -> list[int]:
        """The id of the waiting row that each of these answers."""

    @abstractmethod
    def next_check(self, state: State) -> int:
        """At how many labels to look at the error again."""

    def error(self, state: State) -> float:
        """What `until` is compared with."""
        return self.result(state).error

    @abstractmethod
    def result(self, state: State) -> Result:
        """The fit to the labels so far, which has not warned of anything."""
