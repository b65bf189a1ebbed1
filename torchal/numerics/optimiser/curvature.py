"""The quadratic model behind each L-BFGS step, and its minimum inside a box.

Vectors are (P, B), for B independent problems.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.numerics.branches import somewhere
from torchal.numerics.optimiser.fisher import Fisher


class Limits(NamedTuple):
    """The box that a point must stay in. Each field is (P,), or (P, 1) as `columns`."""

    lower: Tensor
    upper: Tensor
    positive: Tensor
    """Entries that never reach 0: one step takes at most nine tenths of them away."""

    def columns(self) -> "Limits":
        return Limits._make(field.unsqueeze(1) for field in self)

    def contain(self, point: Tensor) -> Tensor:
        return (point >= self.lower) & (point <= self.upper) & ((point > 0) | ~self.positive)

    def around(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The least and greatest values that a step from `point` may reach."""
        tenth = (point * 0.1).clamp(min=1e-150)
        return torch.where(self.positive, tenth.maximum(self.lower), self.lower), self.upper


class Pair(NamedTuple):
    """A step, and the change of the gradient over it. Both are zero where unused."""

    step: Tensor
    change: Tensor


class Descent(NamedTuple):
    """The minimum of a quadratic model."""

    drop: Tensor
    """To be taken from the point."""
    promised: Tensor
    """The fall in value that the model expects, (B,)."""
    pivots: Tensor
    free: Tensor | None = None
    """The entries that no bound holds; None for all."""


class Curvature(NamedTuple):
    """F + diag(ridge), corrected by the pairs (s, y + ridge s), oldest first."""

    fisher: Fisher | None
    """Without it, F is taken to be its diagonal."""
    diagonal: Tensor
    ridge: Tensor
    pairs: Sequence[Pair] = ()

    def descent(self, gradient: Tensor, free: Tensor | None = None) -> Descent:
        """H^-1 g by the two-loop recursion, moving only the entries marked `free`."""
        drop, history = gradient if free is None else gradient * free, []
        for step, change in reversed(self.pairs):
            change = change.addcmul(self.ridge, step)
            if free is not None:
                step, change = step * free, change * free
            inverse = dot(step, change).reciprocal_().nan_to_num_(0, 0, 0).clamp_(min=0.0)
            share = inverse * dot(step, drop)
            drop = drop.addcmul(share, change, value=-1)
            history.append((step, change, inverse, share))
        drop, pivots = self._solve(drop, free)
        for step, change, inverse, share in reversed(history):
            drop = drop.addcmul(share.addcmul(inverse, dot(change, drop), value=-1), step)
        return Descent(drop, dot(gradient, drop).mul_(0.5), pivots, free)

    def boxed_descent(self, gradient: Tensor, least: Tensor, most: Tensor) -> Descent:
        """One whose drop is between `least` and `most`.

        An entry that would leave the box is pinned to its face, and the rest are solved again. What
        still leaves after a few passes is cut short by the caller, and pinned at the next step.
        """
        drop, pinned, found = gradient / (self.diagonal + self.ridge), None, None
        for _ in range(min(max(len(gradient) // 2, 3), 8)):
            leaving = (drop < least) | (drop > most)
            if somewhere(leaving):
                pinned = leaving if pinned is None else pinned | leaving
                found = self._pinned(gradient, pinned, drop.clamp(least, most))
            elif found is None:
                found = self.descent(gradient)
            else:
                break
            drop = found.drop
        assert found is not None
        return found

    def _pinned(self, gradient: Tensor, pinned: Tensor, faces: Tensor) -> Descent:
        fixed = torch.where(pinned, faces, 0.0)
        own = self.diagonal * fixed if self.fisher is None else self.fisher.times(fixed)
        shifted = gradient - own.addcmul(self.ridge, fixed)
        rest = self.descent(shifted, ~pinned)
        promised = rest.promised.add(dot(gradient + shifted, fixed), alpha=0.5)
        return Descent(torch.where(pinned, faces, rest.drop), promised, rest.pivots, rest.free)

    def _solve(self, vector: Tensor, free: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.fisher is None:
            return vector / (self.diagonal + self.ridge), self.diagonal
        if free is None:
            return self.fisher.solve(self.diagonal, self.ridge, vector)
        ridge = torch.where(free, self.ridge, self.diagonal + 1.0)
        drop, pivots = self.fisher.only(free).solve(self.diagonal, ridge, vector)
        return drop * free, pivots


def dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(0)
