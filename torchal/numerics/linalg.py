"""Square roots and inverses of F'F that do not square the condition number of F.

Every function takes one leading batch axis. A NaN in one matrix reaches no other.
"""

from typing import NamedTuple

import torch
from torch import Tensor

RANK_TOLERANCE = 1e-13
"""With columns scaled to unit length, a smaller singular value is rounding noise."""

_SHIFT = 1e-12
_LEANING = 1e-6


def identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def gram_root(
    factors: Tensor, ridge: Tensor | None = None, *, min_pivot: float = 1e-4, passes: int = 4
) -> Tensor:
    """Upper-triangular U, (B, P, P), with U'U = F'F + diag(ridge), for F, (B, m, P), of any rank.

    `ridge` is (B, P). This is shifted Cholesky QR: as accurate as Householder QR, but made of
    matrix products, so it is fast on many small matrices. A matrix takes another pass only if
    some column has less than `min_pivot` of its squared length outside the earlier columns' span.
    """
    gram = factors.mT @ factors
    squared_lengths = gram.diagonal(dim1=-2, dim2=-1)
    if ridge is not None:
        squared_lengths += ridge
    lower, failed = torch.linalg.cholesky_ex(gram)
    pivots = lower.diagonal(dim1=-2, dim2=-1).square()
    root = lower.mT
    (rough,) = torch.where((failed > 0) | (pivots < min_pivot * squared_lengths).any(-1))
    if len(rough) == 0:
        return root
    squared_lengths = squared_lengths[rough]
    empty = squared_lengths == 0
    shift = torch.diag_embed(_SHIFT * squared_lengths + empty)
    coarse = torch.linalg.cholesky_ex(gram[rough] + shift).L.mT
    if passes > 1:
        factors = factors[rough]
        if ridge is not None:
            factors = torch.cat([factors, torch.diag_embed(ridge[rough].sqrt())], dim=1)
        flattened = torch.linalg.solve_triangular(coarse, factors, upper=True, left=False)
        coarse = gram_root(flattened, min_pivot=min_pivot, passes=passes - 1) @ coarse
    return root.index_copy(0, rough, coarse * ~empty[:, None, :])


def join_roots(first: Tensor, second: Tensor) -> Tensor:
    """The root of the sum of two Gram matrices, given their roots."""
    return gram_root(torch.cat([first, second], dim=1))


class Whitening(NamedTuple):
    """A basis in which U'U is the identity on its range. Each field is (B, P, P)."""

    basis: Tensor
    """W, with a zero column for each direction that U does not see. W W' inverts U'U."""
    null: Tensor
    """Columns that span those directions, and zeros elsewhere. They are orthonormal once each
    coordinate is multiplied by the length of its column of U (by 1 for an empty column)."""


def whiten(root: Tensor, tolerance: float = RANK_TOLERANCE) -> Whitening:
    """Whiten U'U, given `gram_root`'s U. The rank found does not depend on the columns' units."""
    lengths = torch.linalg.vector_norm(root, dim=-2, keepdim=True)
    lengths = torch.where(lengths > 0, lengths, 1.0)
    scaled = root / lengths
    basis = torch.linalg.solve_triangular(scaled, identity_like(root), upper=True)
    null = torch.zeros_like(basis)
    # The inverse's norm bounds the smallest singular value, so few matrices need an SVD.
    regular = torch.linalg.matrix_norm(basis) * tolerance < 1
    (doubtful,) = torch.where(~regular & scaled.sum((-2, -1)).isfinite())
    if len(doubtful):
        _, singular_values, directions = torch.linalg.svd(scaled[doubtful])
        seen = singular_values > tolerance
        inverses = torch.where(seen, 1 / singular_values, 0.0)
        basis = basis.index_copy(0, doubtful, directions.mT * inverses[:, None, :])
        null = null.index_copy(0, doubtful, directions.mT * ~seen[:, None, :])
    return Whitening(basis / lengths.mT, null / lengths.mT)


def estimable(rows: Tensor, lengths: Tensor, null: Tensor, *, together: bool = False) -> Tensor:
    """Which `rows`, (..., q, P), have no part beyond rounding that U does not see: (..., q).

    `lengths`, (..., P), are those of U's columns, and `null` is `whiten`'s. Judged `together`, as
    the root of one quadratic form, the rows get one verdict, (...).
    """
    axes, empty = (-2, -1) if together else (-1,), (lengths == 0)[..., None, :]
    size = torch.linalg.vector_norm((rows / lengths[..., None, :]).masked_fill(empty, 0), dim=axes)
    leaning = torch.linalg.vector_norm(rows @ null, dim=axes) > _LEANING * size
    return ~(leaning | (empty & (rows != 0)).any(axes))
