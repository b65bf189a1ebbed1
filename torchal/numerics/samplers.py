"""Points and indices that are spread more evenly than independent draws."""

import math

import torch
from torch import Tensor

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def sobol(count: int, inputs: int, seed: int = 0) -> Tensor:
    """Scrambled Sobol points inside the unit cube, (count, inputs), on the CPU."""
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(inputs, scramble=True, seed=seed)
        # A quantile can be infinite on a face.
        return engine.draw(count, dtype=torch.float64).clamp_(2**-31, 1 - 2**-31)


def golden(count: int, device: torch.device, first: int = 0) -> Tensor:
    """Numbers in [0, 1) of which every stretch is evenly spread, and which no period matches."""
    turns = torch.arange(first, first + count, dtype=torch.float64, device=device)
    return (_GOLDEN_RATIO * turns).frac()


def choose(weights: Tensor, uniform: Tensor) -> Tensor:
    """Indices, shaped as `uniform`, by the inverse distribution function of `weights`.

    `weights` are (K,), (1, K), or (R, K) for draws of shape (R, m).
    """
    cumulative = torch.atleast_2d(weights).cumsum(-1)
    cumulative = (cumulative / cumulative[:, -1:]).squeeze(0)
    chosen = torch.searchsorted(cumulative, uniform.contiguous(), right=True)
    return chosen.clamp_(max=weights.shape[-1] - 1)  # NaN weights sort past the end
