"""Coordinates in which a design problem is well conditioned, and what they cannot see."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.design.losses import MatrixCriterion, root_of, transform
from torchal.design.weights.problem import Frame
from torchal.numerics.linalg import estimable, whiten

FLOOR = 1e-8
"""A root of information, relative to equal weights, that is lost in rounding. Every direction gets
this much, which gives singular designs their generalised inverse."""


class Information(NamedTuple):
    """Matrices M = U'U of any rank. Each tensor field is (..., P, P)."""

    root: Tensor
    basis: Tensor
    """W, with W W' a generalised inverse of M."""
    null: Tensor
    """Columns that span what M does not see, and zeros elsewhere."""

    @classmethod
    def of(cls, *factors: Tensor) -> "Information":
        """The sum of F'F over factors, (..., rows, P), whose leading axes agree."""
        root = root_of(torch.cat([compress(part) for part in factors], -2))
        return cls(root, *(each.view_as(root) for each in whiten(root.flatten(0, -3))))

    @property
    def unseen(self) -> Tensor:
        """1 for each column of `null` that is in use, else 0."""
        return self.null.ne(0).any(-2).to(self.root.dtype)

    @property
    def rank(self) -> Tensor:
        return self.root.shape[-1] - self.unseen.sum(-1)

    def sees(self, target: Tensor) -> Tensor:
        return estimable(target, self.root.norm(dim=-2), self.null, together=True)

    def variances(self, rows: Tensor) -> Tensor:
        """c' M^-1 c for each row c, (..., rows): infinite where M does not determine it."""
        seen = estimable(rows, self.root.norm(dim=-2), self.null)
        return (rows @ self.basis).square().sum(-1).masked_fill(~seen, math.inf)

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

    def frame(self, cells: Tensor, fixed: Tensor, target: Tensor) -> Frame:
        """The problem in coordinates where this M is the identity, unseen directions included."""
        background = torch.diag_embed(self.unseen.clamp(min=FLOOR))
        if fixed.numel():
            background = root_of(torch.cat([fixed @ self.basis, background], -2))
        return Frame(transform(cells, self.basis), background, target @ self.basis, self.rank)

    def offset(self, criterion: MatrixCriterion, target: Tensor) -> Tensor:
        """What to add to a loss in those coordinates, to have it in the original ones."""
        if criterion.target is None:
            return -self.log_volume() / self.rank
        return torch.zeros_like(self.rank).masked_fill(~self.sees(target), math.inf)


def compress(factors: Tensor) -> Tensor:
    """Factors with the same F'F, and no more rows than columns."""
    return root_of(factors) if factors.shape[-2] > factors.shape[-1] else factors
