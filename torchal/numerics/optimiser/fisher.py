"""Two ways to hold the Fisher matrices F of B problems, and to solve with them.

A `Gram` is F itself: quick, and free of host reads, but it squares the condition number. A `Root`
keeps every digit. Vectors are (P, B), so that torch's loops run along the long axis.
"""

from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from torchal.numerics.branches import is_branchless
from torchal.numerics.linalg import gram, is_long, solve_gram

PRECONDITIONER_PIVOT = 1e-11
"""`gram_root`'s `min_pivot` where a few digits will do, as the iterations mend the rest."""

SHIFT = 1e-14
"""The share of its diagonal that keeps a singular Gram matrix positive, despite its rounding."""


class Fisher(Protocol):
    def diagonal(self) -> Tensor: ...

    def times(self, vector: Tensor) -> Tensor: ...

    def only(self, free: Tensor) -> Self:
        """With zeros in the rows and columns that are not `free`."""

    def solve(self, diagonal: Tensor, ridge: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        """(F + diag(ridge))^-1 `vector`, and the pivots of a triangular factorisation."""

    def solve_damped(self, ridge: Tensor, vector: Tensor, wanted: Tensor) -> Tensor:
        """The solution alone, for a heavy ridge. Only the `wanted` problems' need be right."""

    def replaced(self, chosen: Tensor, other: Self) -> Self:
        """With `other`'s matrices for the `chosen` problems."""

    def select(self, index: Tensor) -> Self: ...


class Gram(NamedTuple):
    matrix: Tensor
    """(P, P, B)."""

    def diagonal(self) -> Tensor:
        return self.matrix.diagonal().T

    def times(self, vector: Tensor) -> Tensor:
        return (self.matrix * vector).sum(1)

    def only(self, free: Tensor) -> "Gram":
        return Gram(self.matrix * (free & free.unsqueeze(1)))

    def solve(self, diagonal: Tensor, ridge: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        return self._solved(ridge.add(diagonal, alpha=SHIFT), vector)

    def solve_damped(self, ridge: Tensor, vector: Tensor, wanted: Tensor) -> Tensor:
        return self._solved(ridge, vector)[0]

    def replaced(self, chosen: Tensor, other: "Gram") -> "Gram":
        return Gram(torch.where(chosen, other.matrix, self.matrix))

    def select(self, index: Tensor) -> "Gram":
        return Gram(take(self.matrix, index))

    def _solved(self, ridge: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        matrix = self.matrix.clone()
        matrix.diagonal().add_(ridge.clamp(min=1e-290).T)  # a parameter may have no effect at all
        if is_long(*vector.shape) or is_branchless():
            return _eliminated(matrix, vector)
        lower, failed = torch.linalg.cholesky_ex(matrix.permute(2, 0, 1))
        solution = torch.cholesky_solve(vector.T.unsqueeze(2), lower).squeeze(2)
        roots = lower.diagonal(0, 1, 2).T
        return solution.T, roots * roots * failed.logical_not()


def take(values: Tensor, index: Tensor) -> Tensor:
    """The entries `index` of the last axis, which stays innermost or outermost as it was."""
    if values.ndim == 1 or values.stride(-1) == 1:
        return values.gather(-1, index.expand(*values.shape[:-1], -1))
    return values.movedim(-1, 0).index_select(0, index).movedim(0, -1)


def _eliminated(matrix: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
    """Gaussian elimination, which needs no exchange of rows in a positive matrix."""
    rest, ratios, pivots = torch.cat([matrix, vector.unsqueeze(1)], 1), [], []
    for _ in vector:
        pivot, row = rest[0, 0], rest[0, 1:]
        pivots.append(pivot)
        ratios.append(row * pivot.reciprocal())
        rest = rest[1:, 1:].addcmul(ratios[-1][:-1].unsqueeze(1), row, value=-1)
    solution = ratios[-1]
    for row in reversed(ratios[:-1]):
        solution = torch.cat([row[-1:] - (row[:-1] * solution).sum(0), solution])
    return solution, torch.stack(pivots)


class Root(NamedTuple):
    """Its repairs read the host, so it serves what a `Gram` cannot."""

    factors: Tensor
    """U, (B, m, P), where F is U'U: upper triangular, or any matrix if no ridge is ever 0."""

    def diagonal(self) -> Tensor:
        return self.factors.square().sum(1).T

    def times(self, vector: Tensor) -> Tensor:
        return (vector.T.unsqueeze(1) @ self.factors.mT @ self.factors).squeeze(1).T

    def only(self, free: Tensor) -> "Root":
        return Root(self.factors * free.T.unsqueeze(1))

    def solve(self, diagonal: Tensor, ridge: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        _, rows, width = self.factors.shape
        if rows < width:
            return solve_regular(self.factors, ridge.T, vector.T)[0].T, diagonal
        solution = solve_gram(self.factors, ridge.T, vector.T, PRECONDITIONER_PIVOT)
        return solution.T, self.factors.diagonal(0, 1, 2).square().T

    def solve_damped(self, ridge: Tensor, vector: Tensor, wanted: Tensor) -> Tensor:
        (index,) = torch.where(wanted)
        ridge = ridge.T[index].clamp_(min=1e-300)
        solution, failed = solve_regular(self.factors[index], ridge, vector.T[index])
        solution.masked_fill_(failed.unsqueeze(1), 0.0)
        return torch.zeros_like(vector.T).index_copy_(0, index, solution).T

    def replaced(self, chosen: Tensor, other: "Root") -> "Root":
        return Root(torch.where(chosen.view(-1, 1, 1), other.factors, self.factors))

    def select(self, index: Tensor) -> "Root":
        return Root(self.factors.index_select(0, index))


def solve_regular(root: Tensor, ridge: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
    """(U'U + diag(ridge))^-1 `vector`, (B, P), for a positive ridge, and where that failed, (B,).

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
