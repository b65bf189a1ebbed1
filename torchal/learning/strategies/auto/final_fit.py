"""How far to move from the importance-weighted fit toward the plain one.

The weighted fit aims at the best model for the population, right or wrong. The plain fit is more
precise, but a wrong model biases it. Weights (1 - t) w + t join the two, and t minimises Mallows's
unbiased estimate of the risk: the squared distance from the weighted fit, plus twice the
covariance with it. Both are linearised at the weighted fit, and measured in its information.
"""

import torch
from torch import Tensor

from torchal.numerics.information import Information
from torchal.numerics.linalg import eigh, gram_root

_WORST_REGRET = 0.25
"""Choosing t from the data costs at most about this share of what a right model gains by it."""


def trust(
    factors: Tensor, scores: Tensor, weights: Tensor, prior: Tensor, dispersion: Tensor
) -> Tensor:
    """t, (R,), from each row's Fisher factors, (R, n, c, P), and score, (R, n, P).

    `weights`, (R, n), have mean 1. `prior`, (R, P), is a precision in the units of the factors, and
    `dispersion`, (R,), is the variance of the noise in those units.
    """
    rows = factors.flatten(1, 2)
    by_row = weights.repeat_interleave(factors.shape[2], 1)[..., None]
    basis = Information.from_root(gram_root(rows * by_row.sqrt(), prior)).basis
    whitened = rows @ basis
    plain = whitened.mT @ whitened + basis.mT @ (prior[..., None] * basis)
    # In these axes the weighted information is the identity and the plain one is diagonal.
    gains, axes = eigh(plain)
    squares = (whitened @ axes).square_()
    once, twice = (torch.cat([by_row, by_row.square()], 2).mT @ squares).unbind(1)
    scores = scores @ (basis @ axes)
    pull = ((1 - weights)[:, None] @ scores)[:, 0]

    # A stated sd that is too large would pass bias off as noise.
    freedom = (1 - once.sum(1) / rows.shape[1]).clamp(min=1e-3)
    observed = (weights * scores.square().sum(2)).sum(1) / once.sum(1) / freedom
    noise = torch.fmin(observed, dispersion)[:, None]

    # A far probe outweighs the other rows even at a tiny t, so the grid is geometric.
    t = torch.logspace(-8, 0, 49, dtype=weights.dtype, device=weights.device)[:, None]
    t = torch.cat([0 * t[:1], t])
    inverse = 1 / (1 - t + t * gains[:, None].clamp(min=1e-12))
    distance = (t * inverse * pull[:, None]).square().sum(2)
    covariance = (inverse * torch.lerp(twice[:, None], once[:, None], t)).sum(2)
    # Stake no more than half of what the weighted fit saves over random sampling.
    saved = (once - twice).sum(1, keepdim=True)
    at_stake = _WORST_REGRET * (covariance[:, :1] - covariance[:, -1:])
    boldness = (0.5 * saved / at_stake).clamp(0, 1)
    risk = distance + 2 * boldness * noise * covariance
    return t[risk.nan_to_num(torch.inf).argmin(1), 0]
