"""Information matrices of any rank: what they determine, and how well."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.numerics.linalg import gram_root, whiten

_LEANING = 1e-6
"""A smaller share of a gradient in the unseen directions is rounding."""


class Information(NamedTuple):
    """Matrices M = U'U. Each field is (..., P, P), with at least one leading axis.

    What M is taken to see does not depend on the parameters' units.
    """

    root: Tensor
    basis: Tensor
    """W, with a zero column for each unseen direction. W W' is a generalised inverse of M."""
    null: Tensor
    """Columns that span what M does not see, and zeros elsewhere."""

    @classmethod
    def of(cls, *factors: Tensor) -> "Information":
        """The sum of F'F over factors, (..., rows, P), whose leading axes agree."""
        return cls.from_root(root_of(torch.cat([compress(part) for part in factors], -2)))

    @classmethod
    def from_root(cls, root: Tensor) -> "Information":
        """From an upper-triangular U, as `gram_root` gives it."""
        return cls(root, *(each.view_as(root) for each in whiten(root.flatten(0, -3))))

    @property
    def unseen(self) -> Tensor:
        """1 for each column of `null` that is in use, else 0."""
        return self.null.ne(0).any(-2).to(self.root.dtype)

    @property
    def rank(self) -> Tensor:
        return self.root.shape[-1] - self.unseen.sum(-1)

    def determines(self, rows: Tensor) -> Tensor:
        """Which of the gradients `rows`, (..., q, P), have no part that M does not see."""
        return self._spans(rows, (-1,))

    def sees(self, target: Tensor) -> Tensor:
        """One verdict, (...), for all the rows of `target`, as the root of one quadratic form."""
        return self._spans(target, (-2, -1))

    def variances(self, rows: Tensor) -> Tensor:
        """c' M^-1 c for each row c, (..., q): infinite where M does not determine it."""
        return (rows @ self.basis).square().sum(-1).masked_fill(~self.determines(rows), math.inf)

    def trace(self, target: Tensor) -> Tensor:
        """tr(C M^-1 C'), (...): infinite where M does not see the target C."""
        traces = (target @ self.basis).square().sum((-2, -1))
        return traces.masked_fill(~self.sees(target), math.inf)

    def log_volume(self) -> Tensor:
        """The log of the product of M's nonzero eigenvalues."""
        size, rank = self.root.shape[-1], self.rank
        volume = 2 * self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        singular = torch.where(rank < size)
        if len(singular[0]):
            logs = torch.linalg.svdvals(self.root[singular]).log()
            kept = torch.arange(size, device=rank.device) < rank[singular][:, None]
            volume[singular] = 2 * logs.where(kept, 0.0).sum(-1)
        return volume

    def _spans(self, rows: Tensor, axes: tuple[int, ...]) -> Tensor:
        lengths = self.root.norm(dim=-2, keepdim=True)
        empty = lengths == 0
        size = torch.linalg.vector_norm((rows / lengths).masked_fill(empty, 0), dim=axes)
        leaning = torch.linalg.vector_norm(rows @ self.null, dim=axes) > _LEANING * size
        return ~(leaning | (empty & (rows != 0)).any(axes))


def root_of(factors: Tensor) -> Tensor:
    """`gram_root`, with any number of leading axes."""
    return gram_root(factors.flatten(0, -3)).unflatten(0, factors.shape[:-2])


def compress(factors: Tensor) -> Tensor:
    """Factors with the same F'F, and no more rows than columns."""
    return root_of(factors) if factors.shape[-2] > factors.shape[-1] else factors
