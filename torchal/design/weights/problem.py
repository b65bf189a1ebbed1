"""A batch of weighting problems, in coordinates that can follow the current design."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchal.design.losses import (
    MatrixCriterion,
    over_scenarios,
    squared_lengths,
    transform,
)
from torchal.numerics.information import Information, root_of
from torchal.numerics.linalg import identity_like

FLOOR = 1e-8
"""A root of information, relative to equal weights, that is lost in rounding. Every direction gets
this much, which gives singular designs their generalised inverse."""


class Frame(NamedTuple):
    """R problems, each averaged over S scenarios, with M = fixed'fixed + sum_k w_k F_k'F_k."""

    cells: Tensor
    """(R, S, K, m, P)"""
    fixed: Tensor
    """(R, S, P, P)"""
    target: Tensor
    """(R, S, rows, P). It has no rows when the criterion is the determinant of all of M."""
    rank: Tensor
    """(R, S): how many directions the cells and the fixed information see."""

    @classmethod
    def of(cls, information: Information, cells: Tensor, fixed: Tensor, target: Tensor) -> Self:
        """The problem in coordinates where `information` is the identity, even where unseen."""
        basis, background = information.basis, torch.diag_embed(information.unseen.clamp(min=FLOOR))
        if fixed.numel():
            background = root_of(torch.cat([fixed @ basis, background], -2))
        return cls(transform(cells, basis), background, target @ basis, information.rank)

    def take(self, rows: Tensor) -> "Frame":
        return Frame(*(field[rows] for field in self))

    def times(self, basis: Tensor) -> Self:
        cells = transform(self.cells, basis)
        return self._replace(cells=cells, fixed=self.fixed @ basis, target=self.target @ basis)

    def factors(self, weights: Tensor) -> Tensor:
        """Rows F with F'F = M at weights (R, K)."""
        weighted = self.cells * weights.sqrt()[:, None, :, None, None]
        return torch.cat([weighted.flatten(-3, -2), self.fixed], -2)

    def root(self, weights: Tensor) -> Tensor:
        """Upper-triangular U with U'U = M, accurate however badly M is conditioned."""
        return root_of(self.factors(weights))

    def lens(self, criterion: MatrixCriterion) -> Tensor:
        """Where M is the identity, the matrix that turns cells into roots of sensitivities."""
        if criterion.target is None:
            return identity_like(self.fixed) * self.rank.rsqrt()[..., None, None]
        return criterion.focus(self.target)[1]

    def loss(self, criterion: MatrixCriterion, basis: Tensor) -> Tensor:
        """Each scenario's loss, (R, S), given the triangular `basis` that whitens M."""
        if criterion.target is None:
            return 2 * basis.diagonal(dim1=-2, dim2=-1).log().sum(-1) / self.rank
        return criterion.focus(self.target @ basis)[0]

    def derivatives(self, criterion: MatrixCriterion) -> tuple[Tensor, Tensor]:
        """Where M is the identity, sensitivities, (R, K), and the loss's Hessian, (R, K, K)."""
        focused = transform(self.cells, self.lens(criterion))
        sensitivity = squared_lengths(focused)
        curvature = criterion.curvature(self.cells, focused, sensitivity)
        return over_scenarios(sensitivity), curvature


def loss_offset(information: Information, criterion: MatrixCriterion, target: Tensor) -> Tensor:
    """What to add to a loss in the frame of `information`, to have it in the original one."""
    if criterion.target is None:
        return -information.log_volume() / information.rank
    return torch.zeros_like(information.rank).masked_fill(~information.sees(target), math.inf)


def inverse(root: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(root, identity_like(root), upper=True)
