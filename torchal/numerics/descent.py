"""One iteration of the batched L-BFGS: propose a point for each row, then learn from it."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from torchal.numerics.curvature import Curvature, Limits, Pair

ROUNDING = 4 * torch.finfo(torch.float64).eps

_GOOD_GAIN = 0.75


class Evaluation(NamedTuple):
    value: Tensor
    """(B,), near 0 only for a perfect fit, so that a relative tolerance means something."""
    gradient: Tensor
    """(B, P)."""
    root: Tensor | None
    """Upper-triangular U, (B, P, P), where U'U is the Fisher matrix; None unless asked for."""


class Step(NamedTuple):
    target: Tensor
    promised: Tensor
    """The fall in value that the damped model expects."""
    length: Tensor
    """Squared, and measured in D."""
    free: Tensor
    """The entries that no bound holds."""
    floor: Tensor
    """How much rounding moves the value, even at a perfect fit."""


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
    bend: Tensor  # added to the step, when it is tried again
    tried_undamped: Tensor  # since the last real progress
    least_floor: Tensor
    box: Limits | None
    pairs: list[Pair]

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
            bend=torch.zeros_like(point),
            tried_undamped=torch.zeros_like(value, dtype=torch.bool),
            least_floor=floor,
            box=box and Limits(*(limit.expand_as(point) for limit in box)),
            pairs=[],
        )

    def select(self, index: Tensor) -> "Descent":
        tensors = {k: v[index] for k, v in vars(self).items() if isinstance(v, Tensor)}
        pairs = [Pair(step[index], change[index]) for step, change in self.pairs]
        box = self.box and Limits(*(limit[index] for limit in self.box))
        return dataclasses.replace(self, **tensors, pairs=pairs, box=box)

    def propose(self) -> Step:
        model = Curvature(self.root, self.diagonal, self.damping[:, None] * self.scale, self.pairs)
        if self.box is None:
            move = model.newton_step(self.gradient)
            promised = -0.5 * vecdot(self.gradient, move)
            free = torch.ones_like(move, dtype=torch.bool)
            target = self.point + move + self.bend
        else:
            low, high = self.box.around(self.point)
            move, promised, free = model.boxed_step(
                self.gradient, low - self.point, high - self.point
            )
            target = (self.point + move + self.bend).clamp(low, high)
        floor = vecdot(self.diagonal, self.point.square()).mul_(ROUNDING**2).add_(self.least_floor)
        return Step(target, promised.abs(), vecdot(self.scale, move.square()), free, floor)

    def remember(self, step: Step, trial: Evaluation, refreshes: Tensor, history: int) -> None:
        """Keep the trial's curvature pair, accepted or not. A row that refreshes keeps none."""
        move, change = step.target - self.point, trial.gradient - self.gradient
        unused = (refreshes | ~(change.sum(1) + trial.value).isfinite())[:, None]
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
        fall, noise = self.value - trial.value, self.noise(step)
        # Where the values differ by rounding alone, the gradients still tell the fall.
        by_slopes = 0.5 * vecdot(self.gradient + trial.gradient, self.point - step.target)
        gain = torch.where(fall.abs() < noise, by_slopes, fall + 0 * by_slopes) / foreseen
        along = 2 * step.promised / step.length  # the curvature along the step, in units of D

        held = None
        if trial.root is not None:
            diagonal = trial.root.square().sum(1)
            # A poor step that all but silences a parameter has left it on a plateau for good.
            silenced = (diagonal < 0.01 * self.diagonal).any(1)
            poor = refreshes & (gain < _GOOD_GAIN)
            gain.masked_fill_(poor & silenced, -1)
            held = self._bend(step, trial, poor & ~(silenced | negligible), gain, foreseen, along)
        accepted = gain > 1e-4

        # Damping acts once it rivals the curvature along the step, so raise it in that unit.
        factor = torch.where(accepted, (1 - (2 * gain - 1) ** 3).clamp_(min=1 / 3), self.growth)
        growth = (2 * self.growth).masked_fill_(accepted | negligible, 2)
        if held is not None:
            accepted, factor = accepted & ~held, factor.masked_fill_(held, 1)
            growth = torch.where(held, self.growth, growth)
        raised = self.damping.addcmul(factor - 1, along)
        self.damping = torch.where(factor > 1, raised, self.damping * factor)
        self.damping.masked_fill_(negligible, 0)
        self.growth = growth
        progressed = accepted & (fall > 1e3 * noise)
        self.tried_undamped = (self.tried_undamped & ~progressed) | negligible

        moved = accepted[:, None]
        if trial.root is not None and self.root is not None:
            refreshed = moved & refreshes[:, None]
            self.root = torch.where(refreshed[:, None], trial.root, self.root)
            self.diagonal = torch.where(refreshed, diagonal, self.diagonal)
            self.scale = torch.maximum(self.scale, self.diagonal)
        self.point = torch.where(moved, step.target, self.point)
        self.gradient = torch.where(moved, trial.gradient, self.gradient)
        self.value = torch.where(accepted, trial.value, self.value)

    def measure_by_size(self) -> None:
        """Let D charge the same for the same relative change of each parameter."""
        self.size = torch.maximum(self.size / 2, self.point.abs())
        squares = self.size.square()
        relative = (self.diagonal * squares).amax(1, keepdim=True) / squares
        self.scale = relative.fmin(1e12 * self.diagonal).maximum(self.diagonal)

    def noise(self, step: Step) -> Tensor:
        """The differences in value that rounding can explain."""
        size = self.value.abs()
        return (step.floor * size).sqrt_().add_(step.floor).add_(size, alpha=1e-12)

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
        (index,) = torch.where(poor & ~self.bend.any(1))
        self.bend = torch.zeros_like(self.bend)
        if len(index) == 0:
            return None
        assert trial.root is not None
        ridge = self.damping.add(along, alpha=10)[:, None] * self.scale
        free = step.free[index]
        root, gradient = trial.root[index] * free[:, None], trial.gradient[index] * free
        matrix = root.mT.bmm(root) + torch.diag_embed(ridge[index].clamp_(min=1e-300))
        lower, failed = torch.linalg.cholesky_ex(matrix)
        bend = -torch.cholesky_solve(gradient[..., None], lower)[..., 0]
        hoped = gain[index] - 0.5 * vecdot(bend, gradient) / foreseen[index]
        worthwhile = (hoped > gain[index].clamp(min=0) + 0.3) & (failed == 0) & hoped.isfinite()
        self.bend[index] = torch.where(worthwhile[:, None], bend, 0.0)
        return self.bend.any(1)
