"""L-BFGS on many problems at once, preconditioned by a Fisher matrix.

Each row has its own damping, curvature pairs and status, and follows the path it would follow
alone. An iteration tries one point per row, so there is no inner line search: a row that rejects
its trial raises its damping, which shortens and turns its next step.

With F the Fisher matrix, D its largest diagonal so far and lambda the damping, the recursion starts
from (F + lambda D)^-1 and is corrected by the pairs (s, y + lambda D s) gathered since F was
computed. Measuring every step in D makes the path independent of the parameters' units.

Far from a minimum, valleys curve so fast that an old F misleads, and it is refreshed at each step.
Near one, F may be held, and the pairs learn the part of the Hessian that F leaves out. Without F,
this is plain L-BFGS, in time and memory linear in the parameters.

The iteration is in `step`. This is its driver, which looks at the rows every few steps, drops those
that have no hope, and takes out those that have ended.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.numerics.optimiser.curvature import Limits
from torchal.numerics.optimiser.fisher import SHIFT
from torchal.numerics.optimiser.rivals import Field, Quorum
from torchal.numerics.optimiser.step import (
    Rules,
    State,
    Status,
    begun,
    judged,
    levelled,
    noise,
    proposed,
)
from torchal.numerics.optimiser.walker import Holding, Objective, TorchWalker, Walker

__all__ = ["LBFGS", "Minimum", "Opening", "Quorum", "Status"]

_LEVEL = 30
"""An opening lasts for so many iterations."""

_PHASE = 100
"""A row that is still crawling after this many iterations measures its steps in another way."""

_KEPT = ("point", "value", "status", "iterations", "floor")


class Minimum(NamedTuple):
    point: Tensor
    value: Tensor
    status: Tensor
    iterations: Tensor
    noise: Tensor
    """The differences in value that rounding can explain."""

    def select(self, index: Tensor) -> "Minimum":
        return Minimum._make(field.index_select(0, index) for field in self)

    def replace(self, index: Tensor, other: "Minimum") -> "Minimum":
        return Minimum._make(a.index_copy(0, index, b) for a, b in zip(self, other, strict=True))


class Opening(NamedTuple):
    """How each of a problem's S rivals takes its first steps.

    Under D, a parameter that has little effect is free to go far, and tends to end on a plateau.
    """

    sizes: Tensor
    """(P, S). Moves of these sizes cost alike at first. One that is 0 is left to D."""
    caution: Tensor
    """Multiplies the first damping, (S,)."""


@dataclass(frozen=True)
class LBFGS:
    """The solver's settings."""

    tolerance: float = 1e-12
    """Stop when an undamped step promises to lower the value by less than this share of it."""
    max_iterations: int = 1000
    preconditioned: bool = True
    """Whether to ask for Fisher matrices at all."""
    near: float = 1e-7
    """A row is near its minimum once a step promises less than this share of the value."""
    refresh: int = 5
    """Iterations from one Fisher matrix to the next, near a minimum."""
    history: int = 10
    """The most curvature pairs to keep. With none, no Fisher matrix is held."""
    damping: float = 1e-3
    """The first damping. With 0, a quadratic whose Hessian is the Fisher matrix takes one step."""
    slight: float = 0.0
    """A step counts as undamped if its ridge is below this share of the curvature."""
    least_pivot: float = 0.0
    """A row ends once a pivot of its Gram matrix is below this share of the diagonal."""
    stint: float = torch.inf
    """A row that is near its minimum after so many iterations, but not at it, ends as `SLOW`."""
    patience: float = 100
    """A rival is dropped if, at its pace, it needs more iterations than this to get close."""
    quorum: Quorum | None = None
    """Without one, each rival that has hope runs to its end."""

    def minimize(
        self, objective: Objective, start: Tensor, *, box: Limits | None = None
    ) -> Minimum:
        """Minimise each row of `start`, (B, P), which lies in the `box`."""
        return self.run(TorchWalker.of(objective), start, box=box)

    def run(
        self,
        walker: Walker,
        start: Tensor,
        *,
        box: Limits | None = None,
        floor: Tensor | None = None,
        rivals: int = 1,
        opening: Opening | None = None,
        spent: Tensor | None = None,
    ) -> Minimum:
        """As `minimize`, with the steps taken by `walker`.

        Changes of value below `floor`, (B,), are rounding. Each run of `rivals` rows is one
        problem, of which only the best minimum matters. The first is never dropped for its pace.
        Earlier searches have `spent`, (B,), of the iterations.
        """
        rows = torch.arange(len(start), device=start.device)
        numbers = self.tolerance, self.max_iterations, self.least_pivot, self.slight
        rules = Rules(*start.new_tensor(numbers))._replace(
            box=None if box is None else box.columns()
        )
        state = self._begun(walker, start.T.contiguous(), rows, floor, opening, spent)
        state = judged(proposed(state, rules), rules)
        holding = Holding(self.near, self.refresh) if self.history else None
        record, done, left = _Record(state, rivals), 0, len(rows)
        for lap in _laps(rivals):
            while done < lap.stop:
                before, left = left, len(rows) - int(state.status.count_nonzero())
                if 0 < left < before and self.quorum is not None and rivals > self.quorum.votes:
                    state = record.outvote(state, rows, self.quorum)
                    left = len(rows) - int(state.status.count_nonzero())
                if not left:
                    return record.closed(state, rows)
                if left < len(rows) and walker.wastes(len(rows) - left, len(rows)):
                    record.enter(state, rows)
                    (running,) = torch.where(state.status == Status.RUNNING)
                    state, rows = state.select(running), rows.index_select(0, running)
                state, made = walker.walk(state, rows, rules, range(done, lap.stop), holding)
                done += made
            if rivals > 1:
                state = record.outrun(state, rows, self.patience / len(lap))
            if done >= self.stint:
                slow = (state.promised < self.near * state.value.abs()) > state.status.bool()
                state = state._replace(status=state.status.masked_fill(slow, Status.SLOW))
            if self.preconditioned:
                state, rules = _remeasured(state, rules, done, opening is not None)
        raise AssertionError("the laps have no end")

    def _begun(
        self,
        walker: Walker,
        point: Tensor,
        rows: Tensor,
        floor: Tensor | None,
        opening: Opening | None,
        spent: Tensor | None,
    ) -> State:
        first = walker.evaluate(point, rows, self.preconditioned)
        damping = torch.full_like(first.value, self.damping)
        floor = torch.zeros_like(damping) if floor is None else floor
        # A held matrix is refreshed before more pairs than this can gather.
        history = min(self.history, self.refresh - 1) if self.preconditioned else self.history
        state = begun(point, first, damping, floor, history)
        if opening is not None:
            sizes, caution = (part.tile(len(rows) // len(opening.caution)) for part in opening)
            scale = levelled(state.diagonal, sizes).nan_to_num_(0, 0).maximum(state.diagonal)
            state = state._replace(scale=scale, damping=damping * caution)
        return state if spent is None else state._replace(iterations=spent.to(damping))


def _laps(rivals: int) -> Iterator[range]:
    """Runs of iterations after which the driver looks. They grow, as few rows last so long."""
    early = (5, 10, 15, 20, 25, _LEVEL, 40, 50, 60, 80) if rivals > 1 else (5, 15, _LEVEL, 60)
    yield from map(range, (0, *early), (*early, _PHASE))
    yield from (range(first, first + 25) for first in count(_PHASE, 25))


def _remeasured(state: State, rules: Rules, done: int, is_level: bool) -> tuple[State, Rules]:
    """Under D, one parameter can shrink through dozens of decades while the others stand still."""
    if done == _LEVEL and is_level:
        return state._replace(scale=state.diagonal), rules
    phase, into = divmod(done, _PHASE)
    if into:
        return state, rules
    damping, by_size = state.damping.clamp(max=1e-6), state.negligible.new_ones(())
    state = state._replace(scale=state.diagonal, size=state.point.abs(), damping=damping)
    return state, rules._replace(by_size=by_size if phase % 2 else None)


class _Record:
    """Where every row stands, while fewer and fewer are searched."""

    def __init__(self, state: State, rivals: int) -> None:
        self._whole, self._shape, self._left = len(state.value), (-1, rivals), state
        self._earlier, self._flat = state.value, state.negligible.bool()

    def enter(self, state: State, rows: Tensor) -> None:
        """Keep what is needed of these `rows`, before some are taken out."""
        kept = {name: self._all(name, state, rows) for name in _KEPT}
        self._left = self._left._replace(**kept)  # type: ignore[arg-type]
        self._flat = self._merged(self._flat, _is_flat(state), rows)

    def closed(self, state: State, rows: Tensor) -> Minimum:
        point, value, status, iterations, floor = (self._all(name, state, rows) for name in _KEPT)
        point = point.T.contiguous()
        return Minimum(point, value, status.long(), iterations.long(), noise(value, floor))

    def outrun(self, state: State, rows: Tensor, laps: float) -> State:
        """Drop the rivals that would stay behind after so many more `laps` like the last."""
        field = self._field(state, rows)
        hope = (self._earlier.view(self._shape) - field.value) * laps
        self._earlier = field.value
        return _without(state, rows, field.outrun(hope))

    def outvote(self, state: State, rows: Tensor, quorum: Quorum) -> State:
        flat = self._merged(self._flat, _is_flat(state), rows).view(self._shape)
        return _without(state, rows, quorum.outvoted(self._field(state, rows), flat))

    def _field(self, state: State, rows: Tensor) -> Field:
        return Field(*(self._all(name, state, rows).view(self._shape) for name in Field._fields))

    def _all(self, name: str, state: State, rows: Tensor) -> Tensor:
        return self._merged(getattr(self._left, name), getattr(state, name), rows)

    def _merged(self, left: Tensor, new: Tensor, rows: Tensor) -> Tensor:
        if len(rows) == self._whole:
            return new
        return left.scatter(-1, rows.expand_as(new), new)


def _without(state: State, rows: Tensor, dropped: Tensor) -> State:
    dropped = dropped.flatten().index_select(0, rows) > state.status.bool()
    return state._replace(status=state.status.masked_fill(dropped, Status.OUTRUN))


def _is_flat(state: State) -> Tensor:
    """Which rows have a direction that their Fisher matrix all but misses."""
    return (state.pivots.minimum(state.diagonal) <= 10 * SHIFT * state.scale).any(0)
