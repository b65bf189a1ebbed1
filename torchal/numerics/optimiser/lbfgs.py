"""L-BFGS on many problems at once, preconditioned by a Fisher matrix.

Each row has its own damping, curvature pairs and status, and follows the path it would follow
alone. An iteration tries one point per row, so there is no inner line search: a row that rejects
its trial raises its damping, which shortens and turns its next step.

With F the Fisher matrix, D its largest diagonal so far and lambda the damping, the recursion starts
from (F + lambda D)^-1 and is corrected by the pairs (s, y + lambda D s) gathered since F was
computed. Measuring every step in D makes the path independent of the parameters' units.

Far from a minimum, valleys curve so fast that an old F misleads, and it is refreshed at each step.
Near one, F is held, and the pairs learn the part of the Hessian that F leaves out. Without F, this
is plain L-BFGS, in time and memory linear in the parameters.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.linalg import vecdot

from torchal.numerics.optimiser.curvature import Limits
from torchal.numerics.optimiser.step import Descent, Evaluation, Step

_PHASE = 100
"""A row that is still crawling after this many iterations measures its steps in another way."""

_AGREEMENT = 1e-4
"""Values that differ by less than this share are taken for one minimum."""

_LAP = 5
"""Iterations over which a row's pace is measured."""


class Status(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    OUT_OF_ITERATIONS = 2
    STALLED = 3
    NOT_FINITE = 4
    OUTRUN = 5
    """A rival reached a minimum that this row had little hope of beating."""
    UNBOUNDED = 6
    """The value falls for ever along some direction. Only the objective's owner can tell."""


class Objective(Protocol):
    def __call__(self, point: Tensor, rows: Tensor, with_root: bool) -> Evaluation:
        """Evaluate the problems numbered `rows`, (B,), at `point`, (B, P)."""


class Minimum(NamedTuple):
    point: Tensor
    value: Tensor
    status: Tensor
    iterations: Tensor
    noise: Tensor
    """The differences in value that rounding can explain."""


class Quorum(NamedTuple):
    """Once `votes` rivals have found the best minimum so far, those above it are dropped.

    A plateau, where some parameter has no effect, gets no votes: far starts all reach it at once.
    The first `favourites` rivals run on until one of them is among the voters.
    """

    votes: int
    favourites: int = 1

    def outvoted(self, rows: Descent, minimum: Minimum, flat: Tensor, rivals: int) -> Tensor:
        """Which rows to drop. `flat` marks the rivals whose Fisher matrix was last singular."""
        leads = _leads(minimum, rivals).unsqueeze(1)
        values = minimum.value.index_copy(0, rows.number, rows.value).view(-1, rivals)
        gaps = (values - leads) / leads.abs()
        voters = (gaps.abs() < _AGREEMENT) & ~flat.view(-1, rivals)
        dropped = (gaps > -1e-12) & (voters.sum(1, keepdim=True) >= self.votes)
        # A favourite that has come this close ends by itself, and keeps its claim in a tie.
        arrived = voters[:, : self.favourites]
        dropped[:, : self.favourites] &= arrived.any(1, keepdim=True) & ~arrived
        return dropped.flatten()[rows.number]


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
    """The most curvature pairs to keep."""
    damping: float = 1e-3
    """The first damping. With 0, a quadratic whose Hessian is the Fisher matrix takes one step."""
    patience: float = 100
    """A rival is dropped if, at its pace, it needs more iterations than this to get close."""
    quorum: Quorum | None = None
    """Without one, each rival that has hope runs to its end."""

    def minimize(
        self,
        objective: Objective,
        start: Tensor,
        *,
        box: Limits | None = None,
        floor: Tensor | None = None,
        rivals: int = 1,
    ) -> Minimum:
        """Minimise each row of `start`, (B, P), which lies in the `box`.

        Changes of value below `floor`, (B,), are rounding. Each run of `rivals` rows is one
        problem, of which only the best minimum matters. The first is never dropped for its pace.
        """
        counts = torch.zeros(len(start), dtype=torch.long, device=start.device)
        first = objective(start, torch.arange(len(start), device=start.device), self.preconditioned)
        zeros = torch.zeros_like(first.value)
        rows = Descent.begin(start, first, self.damping, zeros if floor is None else floor, box)
        minimum = Minimum(start.clone(), first.value.clone(), counts, counts.clone(), zeros.clone())
        flat = torch.zeros_like(counts, dtype=torch.bool)
        for iteration in range(self.max_iterations + 1):
            if self.preconditioned:
                _alternate_measures(rows, iteration)
            step = rows.propose()
            negligible = step.promised <= step.floor.add(step.magnitude, alpha=self.tolerance)
            ended = negligible & (rows.tried_undamped | (rows.damping == 0.0))
            going = (step.promised + step.magnitude < torch.inf).masked_fill_(ended, False)
            unfinished = Status.OUTRUN
            if iteration == self.max_iterations:
                going, unfinished = torch.zeros_like(going), Status.OUT_OF_ITERATIONS
            elif rivals > 1 and iteration % _LAP == 0 and iteration:
                going &= ~self._outrun(rows, minimum, rivals)
            if not going.all():
                _record(
                    minimum, rows, step, negligible, going, unfinished, iteration, self.tolerance
                )
                if self.quorum is not None and rivals > self.quorum.votes:
                    flat[rows.number] = rows.is_flat()
                    outvoted = going & self.quorum.outvoted(rows, minimum, flat, rivals)
                    minimum.status[rows.number[outvoted]] = Status.OUTRUN
                    going &= ~outvoted
                (running,) = torch.where(going)
                if not running.numel():
                    break
                rows, step = rows.select(running), step.select(running)
                negligible = negligible[running]
            self._try(objective, rows, step, negligible, iteration)
        return minimum

    def _try(
        self, objective: Objective, rows: Descent, step: Step, negligible: Tensor, iteration: int
    ) -> None:
        if self.preconditioned and (iteration + 1) % self.refresh:
            refreshes = step.promised > step.magnitude * self.near
        else:
            refreshes = torch.full_like(negligible, self.preconditioned)
        refreshing = int(refreshes.count_nonzero())
        trial = objective(step.target, rows.number, refreshing > 0)
        if refreshing == refreshes.numel() or self.history == 0:
            rows.pairs = []
        else:
            rows.remember(step, trial, refreshes, self.history)
        rows.advance(step, trial, refreshes, negligible)

    def _outrun(self, rows: Descent, minimum: Minimum, rivals: int) -> Tensor:
        """Which rows to drop. While a row runs, `minimum` holds its value of one lap ago."""
        lead = _leads(minimum, rivals)[rows.number // rivals]
        pace = (minimum.value[rows.number] - rows.value) / _LAP
        minimum.value[rows.number] = rows.value
        # Plateaus that are nearly as low as the lead often end in something lower.
        behind = rows.value - self.patience * pace > lead + 0.05 * lead.abs()
        return behind & (rows.number % rivals > 0)


def _leads(minimum: Minimum, rivals: int) -> Tensor:
    """The least value at which any rival of each problem has converged."""
    reached = minimum.value.masked_fill(minimum.status != Status.CONVERGED, torch.inf)
    return reached.view(-1, rivals).amin(1)


def _alternate_measures(rows: Descent, iteration: int) -> None:
    """Under D, one parameter can shrink through dozens of decades while the others stand still."""
    phase, into = divmod(iteration, _PHASE)
    if phase and not into:
        rows.scale, rows.size = rows.diagonal, rows.point.abs()
        rows.damping = rows.damping.clamp(max=1e-6)
        rows.bend = None
    if phase % 2:
        rows.measure_by_size()


def _record(
    minimum: Minimum,
    rows: Descent,
    step: Step,
    negligible: Tensor,
    going: Tensor,
    unfinished: Status,
    iteration: int,
    tolerance: float,
) -> None:
    (index,) = torch.where(~going)
    # Heavy damping also makes a step negligible, so it counts only if an undamped one failed.
    # Either way F may have missed a direction, so the gradient has the last word.
    stuck, undamped = negligible & rows.tried_undamped, negligible & (rows.damping == 0.0)
    gradient = rows.gradient if step.free is None else rows.gradient * step.free
    slope = (gradient.square() / rows.scale).nan_to_num_().amax(1)
    level = slope <= (1e4 * step.floor).add_(step.magnitude, alpha=max(1e-8, 4 * tolerance))
    ended = stuck | undamped
    status = torch.full_like(rows.number, unfinished).masked_fill_(ended, Status.STALLED)
    status.masked_fill_(ended & level, Status.CONVERGED)
    status.masked_fill_(~(step.promised + rows.value).isfinite(), Status.NOT_FINITE)
    # The last step costs nothing, and needs no test if it is short as well as negligible.
    short = undamped & (step.length <= 1e-12 * vecdot(rows.scale, rows.point.square()))
    point = torch.where(short[:, None], step.target, rows.point)
    found = point, rows.value, status, torch.full_like(status, iteration), step.noise()
    number = rows.number[index]
    for field, values in zip(minimum, found, strict=True):
        field[number] = values[index]
