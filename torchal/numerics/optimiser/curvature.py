"""The quadratic model behind each L-BFGS step, and its minimum inside a box.

Everything has a leading axis of B independent problems.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from torchal.numerics.linalg import gram, solve_gram

PRECONDITIONER_PIVOT = 1e-11
"""`gram_root`'s `min_pivot` where a few digits will do, as the iterations mend the rest."""

_PINNING_PASSES = 8


class Limits(NamedTuple):
    """The box that a point must stay in. Each field is (P,)."""

    lower: Tensor
    upper: Tensor
    positive: Tensor
    """Entries that never reach 0: one step takes at most nine tenths of them away."""

    def contain(self, point: Tensor) -> Tensor:
        return (point >= self.lower) & (point <= self.upper) & ((point > 0) | ~self.positive)

    def around(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The least and greatest values that a step from `point` may reach."""
        tenth = (point * 0.1).clamp(min=1e-150)
        return torch.where(self.positive, tenth.maximum(self.lower), self.lower), self.upper


class Pair(NamedTuple):
    """A step, zero where unused, and the change of the gradient over it. Each is (B, P)."""

    step: Tensor
    change: Tensor


class Curvature(NamedTuple):
    """U'U + diag(ridge), corrected by the pairs (s, y + ridge s), oldest first."""

    root: Tensor | None
    """U, (B, m, P). Without it, U'U is taken to be its diagonal. If m < P, no ridge may be 0."""
    diagonal: Tensor
    ridge: Tensor
    pairs: Sequence[Pair] = ()

    def newton_step(self, gradient: Tensor, free: Tensor | None = None) -> Tensor:
        """-H^-1 g by the two-loop recursion, moving only the entries marked `free`."""
        direction, history = -gradient if free is None else -gradient * free, []
        for step, change in reversed(self.pairs):
            change = change.addcmul(self.ridge, step)
            if free is not None:
                step, change = step * free, change * free
            inverse = vecdot(step, change).reciprocal_().nan_to_num_(0, 0, 0).clamp_(min=0.0)
            share = inverse * vecdot(step, direction)
            direction = direction.addcmul(share[:, None], change, value=-1)
            history.append((step, change, inverse, share))
        direction = self._solve(direction, free)
        for step, change, inverse, share in reversed(history):
            amount = share.addcmul(inverse, vecdot(change, direction), value=-1)
            direction = direction.addcmul(amount[:, None], step)
        return direction

    def boxed_step(
        self, gradient: Tensor, low: Tensor, high: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """A step between `low` and `high`, the fall that it promises, and its free entries.

        An entry that would leave the box is pinned to its face, and the rest are solved again.
        The free entries are None if all are.
        """
        move = -gradient / (self.diagonal + self.ridge)
        pinned = (move < low) | (move > high)
        if not pinned.any():
            move = self.newton_step(gradient)
            pinned = (move < low) | (move > high)
            if not pinned.any():
                return move, -0.5 * vecdot(gradient, move), None
        for _ in range(_PINNING_PASSES):
            free, fixed = ~pinned, torch.where(pinned, move.clamp(low, high), 0.0)
            shifted = gradient + self._times(fixed)
            rest = self.newton_step(shifted, free) * free
            move = fixed + rest
            leaving = (move < low) | (move > high)
            if not leaving.any():
                break
            pinned = pinned | leaving
        return move, -0.5 * (vecdot(gradient + shifted, fixed) + vecdot(shifted, rest)), free

    def _times(self, vector: Tensor) -> Tensor:
        if self.root is None:
            return (self.diagonal + self.ridge) * vector
        return (vector[:, None] @ self.root.mT @ self.root)[:, 0] + self.ridge * vector

    def _solve(self, vector: Tensor, free: Tensor | None) -> Tensor:
        if self.root is None:
            return vector / (self.diagonal + self.ridge)
        root, ridge = self.root, self.ridge
        if free is not None:
            root, ridge = root * free.unsqueeze(1), torch.where(free, ridge, 1.0)
        if root.shape[1] < root.shape[2]:
            return solve_regular(root, ridge, vector)[0]
        return solve_gram(root, ridge, vector, PRECONDITIONER_PIVOT)


def solve_regular(root: Tensor, ridge: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
    """(U'U + diag(ridge))^-1 `vector` for a positive ridge, and where that failed, (B,).

    The one matrix that is factorised has the smaller of U's two sizes, by Woodbury's identity.
    """
    if root.shape[1] >= root.shape[2]:
        matrix = gram(root)
        matrix.diagonal(0, 1, 2).add_(ridge)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        return torch.cholesky_solve(vector.unsqueeze(2), lower).squeeze(2), failed != 0
    widths = ridge.rsqrt()
    root, vector = root * widths.unsqueeze(1), vector * widths
    seen = vector.unsqueeze(1).bmm(root.mT).squeeze(1)
    duals, failed = solve_regular(root.mT, torch.ones_like(seen), seen)
    return (vector - duals.unsqueeze(1).bmm(root).squeeze(1)) * widths, failed
