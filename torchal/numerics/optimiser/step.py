"""One iteration of the batched L-BFGS: propose a point for each row, then learn from it.

With few rows, the time goes on the number of torch calls and not on their arithmetic. Hence the
fused operations, the float literals (an int is converted on each call) and None for "nothing".
"""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from torchal.numerics.optimiser.curvature import Curvature, Limits, Pair, solve_regular

ROUNDING = 4 * torch.finfo(torch.float64).eps

_GOOD_GAIN = 0.75


class Evaluation(NamedTuple):
    value: Tensor
    """(B,), near 0 only for a perfect fit, so that a relative tolerance means something."""
    gradient: Tensor
    """(B, P)."""
    root: Tensor | None
    """U, where U'U is the Fisher matrix; None unless asked for. It is (B, P, P) and upper
    triangular, or beside a `Descent.prior` any (B, m, P)."""


class Step(NamedTuple):
    target: Tensor
    promised: Tensor
    """The fall in value that the damped model expects."""
    length: Tensor
    """Squared, and measured in D."""
    free: Tensor | None
    """The entries that no bound holds; None for all."""
    magnitude: Tensor
    """Of the value that the step starts from."""
    floor: Tensor
    """How much rounding moves the value, even at a perfect fit."""

    def select(self, index: Tensor) -> "Step":
        return Step._make(part if part is None else part.index_select(0, index) for part in self)

    def noise(self) -> Tensor:
        """The differences in value that rounding can explain."""
        size = self.magnitude
        return (self.floor * size).sqrt_().add_(self.floor).add_(size, alpha=1e-12)


@dataclass
class Descent:
    """The unfinished rows. Every tensor has them on its first axis."""

    number: Tensor
    point: Tensor
    value: Tensor
    gradient: Tensor
    root: Tensor | None
    diagonal: Tensor  # of the Fisher matrix; without one, the latest pair's curvature
    scale: Tensor  # D
    size: Tensor  # how large each parameter has lately been
    damping: Tensor
    growth: Tensor  # what the next rejection divides the step by
    bend: Tensor | None  # added to the step, when it is tried again
    tried_undamped: Tensor  # since the last real progress
    least_floor: Tensor
    box: Limits | None
    pairs: list[Pair]
    prior: Tensor | None = None
    """A precision, (B, P), that is in the value but not in the root. It then serves as D."""

    @classmethod
    def begin(
        cls, point: Tensor, first: Evaluation, damping: float, floor: Tensor, box: Limits | None
    ) -> "Descent":
        value, gradient, root = first
        if root is None:  # a first step that promises a tenth of the value
            diagonal = 5 * gradient.square().sum(1, keepdim=True) / value.abs()[:, None]
            diagonal = diagonal.nan_to_num(1.0).clamp(min=1e-150)
        else:
            diagonal = root.square().sum(1)
        return cls(
            torch.arange(len(point), device=point.device),
            point,
            value,
            gradient,
            root,
            diagonal,
            scale=diagonal,
            size=point.abs(),
            damping=torch.full_like(value, damping),
            growth=torch.full_like(value, 2),
            bend=None,
            tried_undamped=torch.zeros_like(value, dtype=torch.bool),
            least_floor=floor,
            box=box,
            pairs=[],
        )

    def under(self, prior: Tensor, damping: Tensor) -> "Descent":
        """These rows, whose roots leave out this `prior`, going on from an earlier `damping`."""
        return dataclasses.replace(self, prior=prior, scale=prior, damping=damping)

    def select(self, index: Tensor) -> "Descent":
        tensors = {
            k: v.index_select(0, index) for k, v in vars(self).items() if isinstance(v, Tensor)
        }
        pairs = [Pair(step[index], change[index]) for step, change in self.pairs]
        return dataclasses.replace(self, **tensors, pairs=pairs, box=self.box)

    def propose(self) -> Step:
        model = Curvature(self.root, self.diagonal, self._ridge(self.damping), self.pairs)
        if self.box is None:
            move, free = model.newton_step(self.gradient), None
            promised = vecdot(self.gradient, move).mul_(0.5)
        else:
            low, high = self.box.around(self.point)
            move, promised, free = model.boxed_step(
                self.gradient, low - self.point, high - self.point
            )
        target = self.point + move
        if self.bend is not None:
            target += self.bend
        if self.box is not None:
            target.clamp_(low, high)
        length = vecdot(self.scale, move.square())
        floor = self.least_floor.add(vecdot(self.diagonal, self.point.square()), alpha=ROUNDING**2)
        return Step(target, promised.abs_(), length, free, self.value.abs(), floor)

    def remember(self, step: Step, trial: Evaluation, refreshes: Tensor, history: int) -> None:
        """Keep the trial's curvature pair, accepted or not. A row that refreshes keeps none."""
        move, change = step.target - self.point, trial.gradient - self.gradient
        unused = (refreshes | ~((change.sum(1) + trial.value).abs() < torch.inf))[:, None]
        pair = Pair(move.masked_fill_(unused, 0), change.masked_fill_(unused, 0))
        self.pairs = [*self.pairs, pair][-history:]
        if self.root is None:
            curvature = (vecdot(change, change) / vecdot(move, change))[:, None]
            usable = (curvature > 0) & curvature.isfinite() & (trial.value < self.value)[:, None]
            self.diagonal = torch.where(usable, curvature, self.diagonal)
        elif trial.root is not None:
            # Pairs from before a refresh describe another point, and would slow the search down.
            for earlier in self.pairs[:-1]:
                earlier.step.masked_fill_(refreshes[:, None], 0)

    def advance(self, step: Step, trial: Evaluation, refreshes: Tensor, negligible: Tensor) -> None:
        """Accept, retry or reject each trial, and set the damping by how well it was foreseen."""
        foreseen = step.promised.addcmul(self.damping, step.length, value=0.5)
        fall, noise = self.value - trial.value, step.noise()
        # Where the values differ by rounding alone, the gradients still tell the fall. They also
        # carry a NaN in the gradient into the gain.
        by_slopes = vecdot(self.gradient + trial.gradient, self.point - step.target).mul_(0.5)
        gain = torch.where(fall.abs() < noise, by_slopes, fall.add(by_slopes, alpha=0)) / foreseen
        along = (step.promised / step.length).mul_(2.0)  # the step's curvature, in units of D

        held = None
        if trial.root is not None:
            diagonal = trial.root.square().sum(1)
            poor = refreshes & (gain < _GOOD_GAIN)
            if poor.any():
                # A poor step that all but silences a parameter has left it on a plateau for good.
                silenced = (diagonal < 0.01 * self.diagonal).any(1) & (self.prior is None)
                gain.masked_fill_(poor & silenced, -1.0)
                poor &= ~(silenced | negligible)
                held = self._bend(step, trial, poor, gain, foreseen, along)
            else:
                self.bend = None
        accepted = gain > 1e-4

        # Damping acts once it rivals the curvature along the step, so raise it in that unit.
        easing = gain.sub_(0.5).pow_(3.0).mul_(-8.0).add_(1.0).clamp_(min=1 / 3)
        factor = torch.where(accepted, easing, self.growth)
        growth = (self.growth + self.growth).masked_fill_(accepted | negligible, 2.0)
        if held is not None:
            accepted, factor = accepted.masked_fill_(held, False), factor.masked_fill_(held, 1.0)
            growth = torch.where(held, self.growth, growth)
        raised = self.damping.addcmul(factor - 1.0, along)
        self.damping = torch.where(factor > 1.0, raised, self.damping * factor)
        self.damping.masked_fill_(negligible, 0.0)
        self.growth = growth
        progressed = accepted & (fall > noise.mul_(1e3))
        self.tried_undamped = self.tried_undamped.masked_fill_(progressed, False) | negligible

        moved = accepted.unsqueeze(1)
        if trial.root is not None and self.root is not None:
            refreshed = (accepted & refreshes).unsqueeze(1)
            self.root = torch.where(refreshed.unsqueeze(1), trial.root, self.root)
            self.diagonal = torch.where(refreshed, diagonal, self.diagonal)
            if self.prior is None:
                self.scale = torch.maximum(self.scale, self.diagonal)
        self.point = torch.where(moved, step.target, self.point)
        self.gradient = torch.where(moved, trial.gradient, self.gradient)
        self.value = torch.where(accepted, trial.value, self.value)

    def is_flat(self) -> Tensor:
        """Which rows have a direction that their Fisher matrix all but misses."""
        pivots = self.diagonal if self.root is None else self.root.diagonal(0, 1, 2).square()
        return (pivots <= ROUNDING * self.scale).any(1)

    def measure_by_size(self) -> None:
        """Let D charge the same for the same relative change of each parameter."""
        self.size = torch.maximum(self.size / 2, self.point.abs())
        squares = self.size.square()
        relative = (self.diagonal * squares).amax(1, keepdim=True) / squares
        self.scale = relative.fmin(1e12 * self.diagonal).maximum(self.diagonal)

    def _ridge(self, damping: Tensor) -> Tensor:
        ridge = damping.unsqueeze(1) * self.scale
        return ridge if self.prior is None else ridge.add_(self.prior)

    def _bend(
        self,
        step: Step,
        trial: Evaluation,
        poor: Tensor,
        gain: Tensor,
        foreseen: Tensor,
        along: Tensor,
    ) -> Tensor | None:
        """Plan a second try of the `poor` steps that merely left the floor of a curved valley.

        A heavily damped step from the trial point moves across the valley and not along it.
        """
        (index,) = torch.where(poor if self.bend is None else poor & ~self.bend.any(1))
        self.bend = None
        if not index.numel():
            return None
        assert trial.root is not None
        ridge = self._ridge(self.damping.add(along, alpha=10))
        root, gradient = trial.root, trial.gradient
        if step.free is not None:
            root, gradient = root * step.free.unsqueeze(1), gradient * step.free
        gradient, gain = gradient[index], gain[index]
        bend, failed = solve_regular(root[index], ridge[index].clamp_(min=1e-300), gradient)
        hoped = gain.addcdiv(vecdot(bend, gradient), foreseen[index], value=0.5)
        worthwhile = (hoped > gain.clamp(min=0.0) + 0.3) & (hoped < torch.inf) & ~failed
        self.bend = torch.zeros_like(self.point)
        self.bend[index] = torch.where(worthwhile.unsqueeze(1), -bend, 0.0)
        return self.bend.any(1)
