"""One iteration of L-BFGS, as a pure function: learn from a trial, and propose the next.

It reads nothing on the host, and changes no shape. It runs batched on any device, and a recording
of it is compiled. Problems lie along the last axis: numbers are (B,), and vectors (P, B).

With few problems, the time goes on the number of torch calls and not on their arithmetic. Hence the
fused operations, the float literals (an int is converted on each call) None for "nothing", and
`a > b` for "a and not b".
"""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.numerics.branches import somewhere
from torchal.numerics.optimiser.curvature import Curvature, Limits, Pair, dot
from torchal.numerics.optimiser.fisher import Fisher, take

ROUNDING = 4 * torch.finfo(torch.float64).eps

_GOOD_GAIN = 0.75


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
    ILL_CONDITIONED = 7
    """Its Gram matrix has lost too many digits, and the search must go on with a root."""
    SLOW = 8
    """It is closing in slowly, and should go on with curvature pairs."""


class Trial(NamedTuple):
    """The objective at a point."""

    value: Tensor
    """Near 0 only for a perfect fit, so that a relative tolerance means something."""
    gradient: Tensor
    fisher: Fisher | None
    """None unless asked for."""


class Rules(NamedTuple):
    """What all the problems share. Numbers are tensors, so that one recording serves any values."""

    tolerance: Tensor
    max_iterations: Tensor
    least_pivot: Tensor
    """As a share of the diagonal. A smaller one ends the search as `ILL_CONDITIONED`."""
    slight: Tensor
    """A ridge below this share of every pivot counts as none."""
    box: Limits | None = None
    by_size: Tensor | None = None
    """Whether D is to charge the same for the same relative change of each parameter."""


class State(NamedTuple):
    """B searches. One that has ended keeps its point, value, status and iterations."""

    point: Tensor
    value: Tensor
    gradient: Tensor
    fisher: Fisher | None
    diagonal: Tensor
    """Of the Fisher matrix; without one, the latest pair's curvature."""
    scale: Tensor
    """D."""
    size: Tensor
    """How large each parameter has lately been."""
    damping: Tensor
    growth: Tensor
    """What the next rejection divides the step by."""
    tried_undamped: Tensor
    """Since the last real progress."""
    least_floor: Tensor
    iterations: Tensor
    status: Tensor
    pairs: tuple[Pair, ...]
    """A ring, oldest first."""
    bend: Tensor | None
    """Taken from a step that is tried again."""
    shy: Tensor | None
    """Entries that only near their bound, as the objective failed on it: say, b in sqrt(b)."""
    prior: Tensor | None
    """A precision that is in the value but not in the Fisher matrix. It then serves as D."""

    # What `proposed` adds.
    target: Tensor
    promised: Tensor
    length: Tensor
    """Of the step: squared, and measured in D."""
    floor: Tensor
    """How much rounding moves the value, even at a perfect fit."""
    negligible: Tensor
    """Whether the step promises less than the tolerance."""
    pivots: Tensor
    free: Tensor | None

    def select(self, index: Tensor) -> "State":
        chosen = {k: take(v, index) for k, v in self._asdict().items() if isinstance(v, Tensor)}
        pairs = tuple(Pair(take(step, index), take(change, index)) for step, change in self.pairs)
        fisher = None if self.fisher is None else self.fisher.select(index)
        return self._replace(**chosen, pairs=pairs, fisher=fisher)


def begun(point: Tensor, first: Trial, damping: Tensor, floor: Tensor, history: int = 0) -> State:
    """Searches from `point`, with no step proposed yet."""
    value, gradient, fisher = first
    if fisher is None:  # a first step that promises a tenth of the value
        diagonal = 5 * dot(gradient, gradient) / value.abs()
        diagonal = diagonal.nan_to_num(1.0).clamp(min=1e-150).unsqueeze(0)
    else:
        diagonal = fisher.diagonal()
    zeros, no = torch.zeros_like(value), torch.zeros_like(value, dtype=torch.bool)
    pairs = (Pair(*[torch.zeros_like(point)] * 2),) * history if history else ()
    known = point, value, gradient, fisher, diagonal, diagonal, point, damping, zeros + 2.0, no
    unproposed = point, zeros, zeros, floor, no, diagonal, None
    return State(*known, floor, zeros, zeros, pairs, None, None, None, *unproposed)


def step(state: State, trial: Trial, rules: Rules, refreshes: Tensor | None = None) -> State:
    """`trial` is at the state's `target`. Only the rows that `refreshes` marks take its matrix."""
    return judged(proposed(learned(state, trial, rules, refreshes), rules), rules)


def noise(value: Tensor, floor: Tensor) -> Tensor:
    """The differences in value that rounding can explain."""
    size = value.abs()
    return (floor * size).sqrt_().add_(floor).add_(size, alpha=1e-12)


def proposed(state: State, rules: Rules) -> State:
    point, scale, diagonal = state.point, state.scale, state.diagonal
    model = Curvature(state.fisher, diagonal, _ridge(state, state.damping), state.pairs)
    if rules.box is None:
        drop, promised, pivots, free = model.descent(state.gradient)
    else:
        low, high = rules.box.around(point)
        if state.shy is not None:
            near = [point.add(end - point, alpha=0.9) for end in (low, high)]
            low, high = near[0].where(state.shy, low), near[1].where(state.shy, high)
        drop, promised, pivots, free = model.boxed_descent(
            state.gradient, point - high, point - low
        )
    target = point - (drop if state.bend is None else drop + state.bend)
    if rules.box is not None:
        target = target.clamp(low, high)
    promised, length = promised.abs(), dot(scale * drop, drop)
    floor = state.least_floor.add(dot(diagonal * point, point), alpha=ROUNDING**2)
    negligible = promised <= floor.addcmul(state.value.abs(), rules.tolerance)
    return State(*state[:-7], target, promised, length, floor, negligible, pivots, free)


def judged(state: State, rules: Rules) -> State:
    """With a status for each search that has nothing more to try."""
    sound = (state.pivots >= rules.least_pivot * state.diagonal).all(0)
    finite = (state.promised + state.value).abs() < torch.inf
    in_time = state.iterations < rules.max_iterations
    running = state.status.logical_not()
    if not somewhere(running > ((sound & finite & in_time) > state.negligible)):
        return state

    # Heavy damping also makes a step negligible, so it counts only if an undamped one failed.
    # Either way F may have missed a direction, so the gradient has the last word.
    slight = (state.damping * state.scale <= rules.slight * state.pivots).all(0)
    undamped = state.negligible & slight
    ended = undamped | (state.negligible & state.tried_undamped)
    gradient = state.gradient if state.free is None else state.gradient * state.free
    share = (4.0 * rules.tolerance).clamp(min=1e-8)
    allowed = (1e4 * state.floor).addcmul_(state.value.abs(), share)
    drop = gradient / state.scale
    if rules.box is not None:
        drop = drop.clamp(state.point - rules.box.upper, state.point - rules.box.lower)
    steep = (gradient * drop > allowed).any(0)
    defined = (state.value + dot(gradient, gradient).add_(state.diagonal.sum(0))).abs() < torch.inf

    status = in_time.logical_not() * state.status.new_full((), Status.OUT_OF_ITERATIONS)
    status.masked_fill_(ended, Status.STALLED).masked_fill_(ended > steep, Status.CONVERGED)
    status.masked_fill_(~finite, Status.NOT_FINITE)
    status.masked_fill_(defined > sound, Status.ILL_CONDITIONED)
    # The last step costs nothing, and needs no test if it is short as well as negligible.
    short = state.length <= 1e-12 * dot(state.scale * state.point, state.point)
    point = torch.where(running & undamped & sound & short, state.target, state.point)
    return state._replace(point=point, status=torch.where(running, status, state.status))


def learned(state: State, trial: Trial, rules: Rules, refreshes: Tensor | None = None) -> State:
    """Accept, retry or reject each trial, and set the damping by how well it was foreseen."""
    running, negligible = state.status.logical_not(), state.negligible
    foreseen = state.promised.addcmul(state.damping, state.length, value=0.5)
    fall, rounding = state.value - trial.value, noise(state.value, state.floor)
    # Where the values differ by rounding alone, the gradients still tell the fall. They also
    # carry a NaN in the gradient into the gain.
    by_slopes = dot(state.gradient + trial.gradient, state.point - state.target).mul_(0.5)
    gain = torch.where(fall.abs() < rounding, by_slopes, fall.add(by_slopes, alpha=0)) / foreseen
    along = (state.promised / state.length).mul_(2.0)  # the step's curvature, in units of D

    shy = state.shy
    if state.free is not None and rules.box and somewhere(undefined := ~(gain.abs() < torch.inf)):
        on_bound = (state.target == rules.box.lower) | (state.target == rules.box.upper)
        on_bound &= undefined & (state.target != state.point)
        shy = on_bound if shy is None else shy | on_bound

    fisher, diagonal, scale, bend, held = state.fisher, state.diagonal, state.scale, None, None
    if trial.fisher is not None:
        new_diagonal, poor = trial.fisher.diagonal(), running & (gain < _GOOD_GAIN)
        if somewhere(poor := poor if refreshes is None else poor & refreshes):
            if state.prior is None:
                # A poor step that all but silences a parameter has left it on a plateau for good.
                silenced = poor & (new_diagonal < 0.01 * diagonal).any(0)
                gain, poor = gain.masked_fill_(silenced, -1.0), poor > silenced
            bend, held = _bend(state, trial, poor > negligible, gain, foreseen, along)
    accepted = running & (gain > 1e-4)

    # Damping acts once it rivals the curvature along the step, so raise it in that unit.
    easing = (gain - 0.5).pow(3.0).mul_(-8.0).add_(1.0).clamp_(min=1 / 3)
    factor = torch.where(accepted, easing, state.growth)
    growth = (state.growth + state.growth).masked_fill_(accepted | negligible, 2.0)
    if held is not None:
        accepted, factor = accepted > held, factor.masked_fill_(held, 1.0)
        growth = torch.where(held, state.growth, growth)
    raised = state.damping.addcmul(factor - 1.0, along)
    damping = torch.where(factor > 1.0, raised, state.damping * factor)
    progress = rounding.mul_(1e3).addcmul_(state.value.abs(), rules.tolerance, value=2)
    tried_undamped = (state.tried_undamped > (accepted & (fall > progress))) | negligible

    pairs = state.pairs
    if pairs:
        pairs, diagonal = _remembered(state, trial, refreshes)
    if trial.fisher is not None and fisher is not None:
        refreshed = accepted if refreshes is None else accepted & refreshes
        fisher = fisher.replaced(refreshed, trial.fisher)
        diagonal = torch.where(refreshed, new_diagonal, diagonal)
        scale = torch.maximum(scale, diagonal) if state.prior is None else scale
    point, size = torch.where(accepted, state.target, state.point), state.size
    if rules.by_size is not None:
        size = torch.maximum(size * 0.5, point.abs())
        relative = levelled(diagonal, size).fmin(1e12 * diagonal).maximum(diagonal)
        scale = torch.where(rules.by_size, relative, scale)
    return State(
        point,
        torch.where(accepted, trial.value, state.value),
        torch.where(accepted, trial.gradient, state.gradient),
        fisher,
        diagonal,
        scale,
        size,
        damping.masked_fill_(negligible, 0.0),
        growth,
        tried_undamped,
        state.least_floor,
        state.iterations + running,
        state.status,
        pairs,
        bend,
        shy,
        *state[-8:],
    )


def levelled(diagonal: Tensor, size: Tensor) -> Tensor:
    """The least D above `diagonal` that charges alike for moving each parameter by its `size`."""
    squares = size * size
    return (diagonal * squares).amax(0) / squares


def _ridge(state: State, damping: Tensor) -> Tensor:
    return (
        damping * state.scale if state.prior is None else state.prior.addcmul(damping, state.scale)
    )


def _remembered(
    state: State, trial: Trial, refreshes: Tensor | None
) -> tuple[tuple[Pair, ...], Tensor]:
    """The ring with the trial's pair, accepted or not; and the diagonal that goes with it."""
    move, change = state.target - state.point, trial.gradient - state.gradient
    unused, earlier = ~((change.sum(0) + trial.value).abs() < torch.inf), state.pairs[1:]
    if refreshes is not None and somewhere(refreshes):
        # Pairs from before a refresh describe another point, and would slow the search down.
        earlier = tuple(Pair(old.step.masked_fill(refreshes, 0), old.change) for old in earlier)
        unused |= refreshes
    pairs = (*earlier, Pair(move.masked_fill_(unused, 0), change.masked_fill_(unused, 0)))
    if state.fisher is not None:
        return pairs, state.diagonal
    curvature = dot(change, change) / dot(move, change)
    usable = (curvature > 0.0) & (curvature < torch.inf) & (trial.value < state.value)
    return pairs, torch.where(usable, curvature, state.diagonal)


def _bend(
    state: State, trial: Trial, poor: Tensor, gain: Tensor, foreseen: Tensor, along: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """A second try of the `poor` steps that merely left the floor of a curved valley, and whose.

    A heavily damped step from the trial point moves across the valley and not along it.
    """
    if state.bend is not None:
        poor = poor > state.bend.any(0)
    if not somewhere(poor):
        return None, None
    fisher, gradient = trial.fisher, trial.gradient
    assert fisher is not None
    if state.free is not None:
        fisher, gradient = fisher.only(state.free), gradient * state.free
    bend = fisher.solve_damped(_ridge(state, state.damping.add(along, alpha=10)), gradient, poor)
    hoped = gain.addcdiv(dot(bend, gradient), foreseen, value=0.5)
    held = poor & (hoped > gain.clamp(min=0.0).add_(0.3)) & (hoped < torch.inf)
    return torch.where(held, bend, 0.0), held
