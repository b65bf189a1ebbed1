"""Square roots and inverses of F'F that do not square the condition number of F.

Every function takes one leading batch axis. A NaN in one matrix reaches no other.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain

import torch
from torch import Tensor

from torchal.numerics.chunks import slices

_RANK_TOLERANCE = 1e-13
"""With columns scaled to unit length, a smaller singular value is rounding noise."""

_BLOCK = 56
_MIN_PIVOT = 1e-4
_SHIFT = 1e-12
_LEAST_SQUARE = torch.finfo(torch.float64).tiny / _SHIFT
"""A column with a smaller squared length counts as empty, since its shift would underflow."""
_MOST_RIGHT_SIDES = 2**18
"""With twice as many, some CUDA builds' batched triangular solve is silently wrong."""
_MOST_EIGENPROBLEMS = 4096
"""cuSOLVER keeps a workspace for each matrix, and counts it in 32 bits."""


def identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def is_long(width: int, count: int) -> bool:
    """Whether so many matrices are better worked on entry by entry than one at a time."""
    return width <= 16 and count >= 128


def gram(factors: Tensor) -> Tensor:
    """F'F, (B, P, P), for F, (B, m, P). A large one is computed above its diagonal alone."""
    count, rows, width = factors.shape
    if width < 2 * _BLOCK or rows < width:
        return factors.mT.bmm(factors)
    product = factors.new_empty(count, width, width)
    for part in slices(width, max(_BLOCK, width // 8)):
        block = factors[..., part].mT.bmm(factors[..., part.start :])
        product[:, part, part.start :], product[:, part.start :, part] = block, block.mT
    return product


def gram_root(
    factors: Tensor, ridge: Tensor | None = None, *, min_pivot: float = _MIN_PIVOT, passes: int = 4
) -> Tensor:
    """Upper-triangular U, (B, P, P), with U'U = F'F + diag(ridge), for F, (B, m, P), of any rank.

    `ridge` is (B, P). This is shifted Cholesky QR: as accurate as Householder QR, but made of
    matrix products, so it is fast on many small matrices. A matrix takes another pass only if
    some column has less than `min_pivot` of its squared length outside the earlier columns' span.
    """
    matrix = gram(factors)
    lower, rough = cholesky(matrix, ridge, min_pivot)
    if not rough.numel():
        return lower.mT
    matrix = matrix[rough]
    squared_lengths = matrix.diagonal(0, 1, 2)
    empty = squared_lengths < _LEAST_SQUARE
    squared_lengths += _SHIFT * squared_lengths + empty
    coarse = torch.linalg.cholesky_ex(matrix).L.mT
    if passes > 1:
        factors = factors[rough] if len(rough) < len(factors) else factors
        if ridge is not None:
            factors = torch.cat([factors, torch.diag_embed(ridge[rough].sqrt())], dim=1)
        parts = [
            torch.linalg.solve_triangular(coarse, part, upper=True, left=False)
            for part in factors.split(_MOST_RIGHT_SIDES, dim=1)
        ]
        flattened = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        coarse = gram_root(flattened, min_pivot=min_pivot, passes=passes - 1) @ coarse
    return lower.mT.index_copy(0, rough, coarse * ~empty[:, None, :])


def solve_gram(factors: Tensor, ridge: Tensor, vector: Tensor, min_pivot: float) -> Tensor:
    """(F'F + diag(ridge))^-1 `vector`, (B, P), with no move in a direction that it cannot see."""
    lower, rough = cholesky(gram(factors), ridge, min_pivot)
    solution = torch.cholesky_solve(vector.unsqueeze(2), lower).squeeze(2)
    if rough.numel():
        basis = whiten(gram_root(factors[rough], ridge[rough], min_pivot=min_pivot))[0]
        solution[rough] = vector[rough, None].bmm(basis).bmm(basis.mT)[:, 0]
    return solution


def cholesky(
    matrix: Tensor, ridge: Tensor | None = None, min_pivot: float = _MIN_PIVOT
) -> tuple[Tensor, Tensor]:
    """Add the ridge in place. Give the lower factors, and the numbers of those that lost digits."""
    squared_lengths = matrix.diagonal(0, 1, 2)
    if ridge is not None:
        squared_lengths += ridge
    lower, failed = torch.linalg.cholesky_ex(matrix)
    # CUDA can give NaN and report no failure.
    sound = lower.diagonal(0, 1, 2).square() >= squared_lengths * min_pivot
    return lower, torch.where(sound.all(1).logical_not_().logical_or_(failed))[0]


def join_roots(first: Tensor, second: Tensor) -> Tensor:
    """The root of the sum of two Gram matrices, given their roots."""
    return gram_root(torch.cat([first, second], dim=1))


def root_of_tiles(tiles: Callable[[], Iterator[Tensor]]) -> Tensor:
    """`gram_root` of a tall F, given as tiles of its rows, (B, m, P), which may be read twice.

    The tiles' Gram matrices are simply added, if that keeps the digits. It does so for a singular
    F too, such as a softmax's, whose blind directions are the first tile's: those are filled in
    for the Cholesky factor, and then projected out of it.
    """
    rest = tiles()
    first = gram_root(next(rest))
    if (second := next(rest, None)) is None:
        return first
    null, lengths = whiten(first)[1], torch.linalg.vector_norm(first, dim=1)
    mixture = null @ torch.arange(2, null.shape[2] + 2, device=null.device).to(null).log()[:, None]
    total, seen = gram(first), torch.zeros_like(lengths[:, 0])
    for tile in chain([second], rest):
        total += gram(tile)
        seen += (tile @ mixture).square().sum((1, 2))
    empty, totals = lengths == 0, total.diagonal(0, 1, 2)
    growth = (totals / lengths.square()).masked_fill(empty, 0).amax(1)
    blind = (seen <= _RANK_TOLERANCE**2 * growth) & ~(empty & (totals > 0)).any(1)
    dual = null * blind[:, None, None] * lengths.masked_fill(empty, 1).square()[..., None]
    lower, rough = cholesky(total + growth[:, None, None] * dual @ dual.mT)
    if rough.numel():
        return reduce(join_roots, map(gram_root, tiles()))
    return gram_root((lower.mT - lower.mT @ null @ dual.mT) * (totals > 0)[:, None])


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues, and their vectors. An entry that is not finite counts as 0."""
    parts = matrices.nan_to_num(0, 0, 0).split(_MOST_EIGENPROBLEMS)
    values, vectors = zip(*map(torch.linalg.eigh, parts), strict=True)
    return torch.cat(values), torch.cat(vectors)


def svd(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The thin kind. CUDA loops over matrices wider than 32, so those go to the host."""
    is_looped = not matrices.is_cpu and len(matrices) > 1 and 32 < max(matrices.shape[1:]) <= 256
    parts = torch.linalg.svd(matrices.cpu() if is_looped else matrices, full_matrices=False)
    left, values, right = (part.to(matrices.device) for part in parts)
    return left, values, right


def whiten(root: Tensor) -> tuple[Tensor, Tensor]:
    """`Information`'s basis and null space of U'U, given `gram_root`'s U, in any units.

    The null columns are orthonormal once each coordinate is multiplied by the length of its column
    of U (by 1 for an empty column).
    """
    by_entry = root.ndim == 3 and is_long(root.shape[1], root.shape[0])
    if by_entry:
        root = root.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    lengths = root.square().sum(-2, keepdim=True).sqrt_()
    lengths = torch.where(lengths > 0.0, lengths, 1.0)
    scaled = root / lengths
    if by_entry:
        basis = _inverse_by_entry(scaled.permute(1, 2, 0)).permute(2, 0, 1)
    else:
        basis = torch.linalg.solve_triangular(scaled, identity_like(root), upper=True)
    null = torch.zeros_like(basis, memory_format=torch.contiguous_format)
    # The inverse's norm bounds the smallest singular value, so few matrices need an SVD.
    regular = basis.square().sum((-2, -1)) < _RANK_TOLERANCE**-2
    if not regular.all():
        (doubtful,) = torch.where(~regular & scaled.sum((-2, -1)).isfinite())
        _, singular_values, directions = svd(scaled[doubtful])
        seen = singular_values > _RANK_TOLERANCE
        inverses = torch.where(seen, 1 / singular_values, 0.0)
        basis = basis.index_copy(0, doubtful, directions.mT * inverses[:, None, :])
        null = null.index_copy(0, doubtful, directions.mT * ~seen[:, None, :])
        null /= lengths.mT
    basis = basis / lengths.mT
    return basis.contiguous() if by_entry else basis, null


def _inverse_by_entry(upper: Tensor) -> Tensor:
    """Of triangular matrices, (P, P, B)."""
    rows = identity_like(upper[..., 0]).unsqueeze(2).repeat(1, 1, upper.shape[2])
    for last in reversed(range(len(rows))):
        rows[last, last:] /= upper[last, last]
        rows[:last, last:] -= upper[:last, last, None] * rows[last, last:]
    return rows
