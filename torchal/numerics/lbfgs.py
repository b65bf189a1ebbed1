"""L-BFGS on many problems at once, preconditioned by a Fisher matrix.

Each row has its own damping, curvature pairs and status, and follows the path it would follow
alone. An iteration tries one point per row, so there is no inner line search: a row that rejects
its trial raises its damping, which shortens and turns its next step.

With F the Fisher matrix, D its largest diagonal so far and lambda the damping, the recursion starts
from (F + lambda D)^-1 and is corrected by the pairs (s, y + lambda D s) gathered since F was
computed. Measuring every step in D makes the path independent of the parameters' units.

Far from a minimum, valleys curve so fast that an old F misleads, and it is refreshed at each step.
Near one, F is held, and the pairs learn the part of the Hessian that F leaves out.
"""

import dataclasses
import enum
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.linalg import vecdot

from torchal.numerics.linalg import gram_root, whiten

_ROUNDING = 4 * torch.finfo(torch.float64).eps

PRECONDITIONER_PIVOT = 1e-11
"""`gram_root`'s `min_pivot` where a few digits will do, as the iterations mend the rest."""


class Status(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    OUT_OF_ITERATIONS = 2
    STALLED = 3
    NOT_FINITE = 4


class Evaluation(NamedTuple):
    value: Tensor
    """(B,), never negative, so that a relative tolerance means something."""
    gradient: Tensor
    """(B, P)."""
    root: Tensor | None
    """Upper-triangular U, (B, P, P), where U'U is the Fisher matrix; None unless it was asked for."""


class Objective(Protocol):
    def __call__(self, point: Tensor, rows: Tensor, with_root: bool) -> Evaluation:
        """Evaluate the problems numbered `rows`, (B,), at `point`, (B, P)."""


class Minimum(NamedTuple):
    point: Tensor
    value: Tensor
    status: Tensor
    iterations: Tensor


@dataclass
class _Rows:
    """The unfinished rows. Every field has them on its first axis."""

    number: Tensor
    point: Tensor
    value: Tensor
    gradient: Tensor
    root: Tensor
    scale: Tensor  # D
    damping: Tensor
    growth: Tensor  # what the next rejection divides the step by
    steps: Tensor  # (B, history, P), newest first, zero where unused
    changes: Tensor  # the gradient's change over each of those steps
    tried_undamped: Tensor  # since the last real progress

    def select(self, index: Tensor) -> "_Rows":
        return _Rows(*(getattr(self, field.name)[index] for field in dataclasses.fields(self)))


class _Step(NamedTuple):
    move: Tensor
    promised: Tensor  # the fall in value that the damped model expects
    floor: Tensor  # how much rounding the parameters moves the value, even at a perfect fit
    negligible: Tensor
    refreshes: Tensor


@dataclass(frozen=True)
class LBFGS:
    """The solver's settings."""

    tolerance: float = 1e-12
    """Stop when an undamped step promises to lower the value by less than this share of it."""
    max_iterations: int = 1000
    near: float = 1e-7
    """A row is near its minimum once a step promises less than this share of the value."""
    refresh: int = 5
    """Iterations from one Fisher matrix to the next, near a minimum."""
    damping: float = 1e-3
    """The first damping. With 0, a quadratic whose Hessian is the Fisher matrix takes one step."""

    def minimize(self, objective: Objective, start: Tensor) -> Minimum:
        """Minimise each row of `start`, (B, P)."""
        rows = self._begin(objective, start)
        counts = torch.zeros_like(rows.number)
        minimum = Minimum(start.clone(), rows.value.clone(), counts, counts.clone())
        for iteration in range(self.max_iterations + 1):
            step = self._propose(rows, iteration)
            status = self._judge(rows, step, iteration)
            (running,) = torch.where(status == Status.RUNNING)
            if len(running) < len(status):
                minimum.point[rows.number], minimum.value[rows.number] = rows.point, rows.value
                minimum.status[rows.number] = status
                minimum.iterations.index_fill_(0, rows.number, iteration)
                if len(running) == 0:
                    break
                rows, step = rows.select(running), _Step(*(field[running] for field in step))
            trial = objective(rows.point + step.move, rows.number, bool(step.refreshes.any()))
            _update(rows, step, trial)
        return minimum

    def _begin(self, objective: Objective, start: Tensor) -> _Rows:
        number = torch.arange(len(start), device=start.device)
        value, gradient, root = objective(start, number, True)
        assert root is not None
        pairs = start.new_zeros(len(start), max(self.refresh - 1, 1), start.shape[1])
        return _Rows(
            number,
            start,
            value,
            gradient,
            root,
            scale=root.square().sum(1),
            damping=torch.full_like(value, self.damping),
            growth=torch.full_like(value, 2),
            steps=pairs,
            changes=pairs,
            tried_undamped=torch.zeros_like(value, dtype=torch.bool),
        )

    def _propose(self, rows: _Rows, iteration: int) -> _Step:
        move = _two_loop(rows)
        promised = -0.5 * vecdot(rows.gradient, move)
        floor = _ROUNDING**2 * (rows.root * rows.point[:, None]).square_().sum((1, 2))
        negligible = promised <= self.tolerance * rows.value + floor
        due = (iteration + 1) % self.refresh == 0
        return _Step(move, promised, floor, negligible, (promised > self.near * rows.value) | due)

    def _judge(self, rows: _Rows, step: _Step, iteration: int) -> Tensor:
        # Heavy damping also makes a step negligible, so it counts only if an undamped one failed.
        # That is a minimum where F misses the curvature, unless the gradient says otherwise.
        stuck = step.negligible & rows.tried_undamped
        slope = (rows.gradient.square() / rows.scale).nan_to_num_().amax(1)
        level = slope <= 1e-8 * rows.value + 1e4 * step.floor
        converged = (step.negligible & (rows.damping == 0)) | (stuck & level)
        last = iteration == self.max_iterations
        status = torch.full_like(rows.number, Status.OUT_OF_ITERATIONS if last else Status.RUNNING)
        status.masked_fill_(stuck, Status.STALLED).masked_fill_(converged, Status.CONVERGED)
        return status.masked_fill_(~(step.promised + rows.value).isfinite(), Status.NOT_FINITE)


def _two_loop(rows: _Rows) -> Tensor:
    ridge = rows.damping[:, None] * rows.scale
    basis = whiten(gram_root(rows.root, ridge, min_pivot=PRECONDITIONER_PIVOT)).basis
    changes = rows.changes + ridge[:, None] * rows.steps
    curvatures = vecdot(rows.steps, changes)
    inverses = torch.where(curvatures > 0, 1 / curvatures, 0.0)
    pairs = list(zip(rows.steps.unbind(1), changes.unbind(1), inverses.unbind(1), strict=True))

    direction, shares = -rows.gradient, []
    for step, change, inverse in pairs:
        shares.append(inverse * vecdot(step, direction))
        direction = direction - shares[-1][:, None] * change
    direction = (direction[:, None] @ basis @ basis.mT)[:, 0]
    for (step, change, inverse), share in zip(pairs[::-1], shares[::-1], strict=True):
        direction = direction + (share - inverse * vecdot(change, direction))[:, None] * step
    return direction


def _update(rows: _Rows, step: _Step, trial: Evaluation) -> None:
    """Accept or reject each trial point, and set the damping by how well it was foreseen."""
    length = vecdot(rows.scale, step.move.square())
    foreseen = step.promised + 0.5 * rows.damping * length
    # Where the values differ by rounding alone, the gradients still tell how far the value fell.
    noise = _ROUNDING * rows.value + (step.floor * rows.value).sqrt() + step.floor
    fall = rows.value - trial.value
    fall_by_slopes = step.promised - 0.5 * vecdot(trial.gradient, step.move)
    fall = torch.where(fall.abs() < noise, fall_by_slopes, fall)
    gain = fall / foreseen
    accepted = (gain > 1e-4) & fall_by_slopes.isfinite()

    # Damping acts once it rivals the curvature along the step, so raise it in that unit.
    factor = torch.where(accepted, (1 - (2 * gain - 1) ** 3).clamp(min=1 / 3), rows.growth)
    raised = rows.damping + (factor - 1) * 2 * step.promised / length
    rows.damping = torch.where(factor > 1, raised, rows.damping * factor)
    rows.damping.masked_fill_(step.negligible, 0)
    rows.growth = torch.where(accepted | step.negligible, 2.0, 2 * rows.growth)
    progressed = accepted & (fall > 1e-9 * rows.value + noise)
    rows.tried_undamped = (rows.tried_undamped & ~progressed) | step.negligible

    moved, refreshed = accepted[:, None], (accepted & step.refreshes)[:, None, None]
    steps = torch.cat([step.move[:, None], rows.steps[:, :-1]], dim=1)
    changes = torch.cat([(trial.gradient - rows.gradient)[:, None], rows.changes[:, :-1]], dim=1)
    # Pairs from before a refresh describe another point, and would slow the search down.
    rows.steps = torch.where(moved[:, None], steps, rows.steps).masked_fill_(refreshed, 0)
    rows.changes = torch.where(moved[:, None], changes, rows.changes)
    if trial.root is not None:
        rows.root = torch.where(refreshed, trial.root, rows.root)
        rows.scale = torch.maximum(rows.scale, rows.root.square().sum(1))
    rows.point = torch.where(moved, rows.point + step.move, rows.point)
    rows.gradient = torch.where(moved, trial.gradient, rows.gradient)
    rows.value = torch.where(accepted, trial.value, rows.value)
