"""Arithmetic on one small matrix per candidate.

With A = M^-1, a candidate F has the c x c *moments* V = F A F' and N = F A L A F'. Adding it lowers
tr(L A) by tr((I + V)^-1 N) and raises log det M by log det(I + V). Moments are laid out as
(S, R, c, c, K) and vectors as (S, R, c, K), so that every operation runs along the K candidates.
"""

import torch
from torch import Tensor


def pick_gains(variance: Tensor, reach: Tensor | None = None) -> Tensor:
    """tr((I + V)^-1 N), or log det(I + V) with no N, by elimination on all candidates at once."""
    pivot = 1 + variance[:, :, 0, 0]
    gains = variance[:, :, 0, 0].log1p() if reach is None else reach[:, :, 0, 0] / pivot
    if variance.shape[2] == 1:
        return gains
    column = variance[:, :, 1:, 0]
    ratios = column / pivot[:, :, None]
    variance = subtract_outer(variance[:, :, 1:, 1:].clone(), ratios, column)
    if reach is not None:
        partner = reach[:, :, 1:, 0].addcmul(ratios, reach[:, :, :1, 0], value=-0.5)
        reach = subtract_symmetric(reach[:, :, 1:, 1:].clone(), ratios, partner)
    return gains.add_(pick_gains(variance, reach))


def subtract_outer(matrices: Tensor, left: Tensor, right: Tensor, times: int = 1) -> Tensor:
    return matrices.addcmul_(left[:, :, :, None], right[:, :, None], value=-times)


def subtract_symmetric(matrices: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if matrices.shape[2] == 1:
        return subtract_outer(matrices, left, right, times=2)
    return subtract_outer(subtract_outer(matrices, left, right), right, left)


def squares(products: Tensor) -> Tensor:
    """The Gram matrices, (S, R, c, c, K), of products, (S, R, m, c, K)."""
    return torch.stack([(products * column).sum(2) for column in products.split(1, 3)], 2)
