"""The two matrix criteria, with derivatives in the weights of cells.

Each is written as a loss, minus the log of a concave function of M that doubles when M doubles. So
exp(-difference in loss) is an efficiency, and losses can be averaged over parameter scenarios.
Methods work in coordinates where M is the identity. There a cell's *sensitivity*, minus the slope
of the loss in its weight, is the squared length of `cell @ lens`.
"""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from torchal.numerics.information import root_of


@dataclass(frozen=True)
class TraceCriterion:
    """Minimise tr(L M^-1), where L = C'C and `target` is C, (R or 1, [S,] rows, P)."""

    target: Tensor

    def focus(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, (...), and the lens, (..., P, rows)."""
        length = torch.linalg.matrix_norm(target)
        return 2 * length.log(), target.mT / length[..., None, None]

    def curvature(self, cells: Tensor, focused: Tensor, sensitivity: Tensor) -> Tensor:
        """The Hessian in the weights, (R, K, K), of the loss averaged over scenarios."""
        products, share = cell_products(cells, focused), 1 / cells.shape[1]
        return products.baddbmm_(sensitivity.mT, sensitivity, beta=2, alpha=-share)

    def value(self, loss: Tensor, rank: Tensor) -> Tensor:
        """The criterion in its usual form, from the scenarios' losses, (R, S)."""
        return loss.mean(1).exp()


@dataclass(frozen=True)
class DeterminantCriterion:
    """Maximise log det M or, given a `target` C with independent rows, -log det(C M^-1 C')."""

    target: Tensor | None = None

    def focus(self, target: Tensor) -> tuple[Tensor, Tensor]:
        rows = target.shape[-2]
        root = root_of(target.mT)
        lens = torch.linalg.solve_triangular(root, target.mT, upper=True, left=False)
        return 2 * root.diagonal(dim1=-2, dim2=-1).log().mean(-1), lens / rows**0.5

    def curvature(self, cells: Tensor, focused: Tensor, sensitivity: Tensor) -> Tensor:
        if self.target is None:
            return cell_products(cells, focused)
        rows = focused.shape[-1]
        return 2 * cell_products(cells, focused) - rows * cell_products(focused, focused)

    def value(self, loss: Tensor, rank: Tensor) -> Tensor:
        return -(loss * (rank if self.target is None else self.target.shape[-2])).mean(1)


MatrixCriterion: TypeAlias = TraceCriterion | DeterminantCriterion


def cell_products(left: Tensor, right: Tensor) -> Tensor:
    """Inner products, (R, K, K), between the matrices left_k' right_k, averaged over scenarios.

    Both are cells, (R, S, K, m, P). The matrices are formed only where that is less work.
    """
    scenarios, count, rank, size = left.shape[1:]
    if rank * rank >= size or (scenarios > 1 and size <= 8 * rank):
        moments = (left.mT @ right).transpose(1, 2).flatten(2)
        return (moments @ moments.mT).div_(scenarios)
    left, right = left.flatten(-3, -2), right.flatten(-3, -2)
    by_row = over_scenarios((left @ left.mT).mul_(right @ right.mT))
    if rank == 1:
        return by_row
    return by_row.unflatten(-1, (count, rank)).unflatten(-3, (count, rank)).sum((-3, -1))


def over_scenarios(values: Tensor) -> Tensor:
    return values[:, 0] if values.shape[1] == 1 else values.mean(1)


def squared_lengths(cells: Tensor) -> Tensor:
    return torch.linalg.vector_norm(cells.flatten(-2), dim=-1).square()


def transform(cells: Tensor, matrix: Tensor) -> Tensor:
    """Cells, (..., K, m, P), times a matrix, (..., P, Q), as one product."""
    return (cells.flatten(-3, -2) @ matrix).unflatten(-2, cells.shape[-3:-1])
