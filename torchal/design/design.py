"""A design: inputs, and the share of the runs that each one gets."""

import torch

from torchal.models.data import Array, as_rows, as_tensor, require_finite


class Design:
    """`points` as rows, with `weights` in proportion to their runs (equal if omitted)."""

    def __init__(self, points: Array, weights: Array | None = None) -> None:
        self.points = as_rows(points, "points")
        count, device = len(self.points), self.points.device
        if weights is None:
            weights = torch.ones(count, dtype=torch.float64, device=device)
        shares = as_tensor(weights, "weights", device)
        if shares.shape != (count,):
            raise ValueError(
                f"weights has shape {tuple(shares.shape)}, but there are {count} points; "
                "give one weight for each point."
            )
        require_finite(shares, "weights")
        if shares.min() < 0 or shares.max() == 0:
            raise ValueError(
                f"weights run from {shares.min().item():g} to {shares.max().item():g}; "
                "make them 0 or more, and at least one of them above 0."
            )
        self.weights = shares / shares.sum()

    def __repr__(self) -> str:
        return f"Design(points={self.points.tolist()}, weights={self.weights.tolist()})"
