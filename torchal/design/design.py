"""A design: inputs, and the share of the runs that each one gets."""

import torch
from torch import Tensor

from torchal.design.spaces import Bins, Centres, Points, Space
from torchal.models.arrays import Array, as_tensor, require_finite, require_same_index
from torchal.models.columns import Named
from torchal.models.model import BoundModel, Model


class Design(Named):
    """A design written by hand: `points` as rows, with `weights` in proportion to their runs.

    The weights are equal if omitted. Pass it to `score`, or to the `Fixed` strategy.
    """

    def __init__(self, points: Array, weights: Array | None = None) -> None:
        self._rows = Points(points, name="points")
        self.names = self._rows.names
        require_same_index({"points": points, "weights": weights})
        # What the weights are on: the points themselves, or the bins of which they are centres.
        self.space: Space = self._rows
        count = len(self._rows)
        device = points.device if isinstance(points, Tensor) else "cpu"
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
        """(n,): each point's share of the runs. They sum to 1."""

    @property
    def points(self) -> Tensor:
        """(n, ...): the inputs, one row each, in float64."""
        return self._rows.x

    def bind(self, model: Model | BoundModel) -> "Design":
        # Named columns and labels are arranged as the module takes them.
        rows = self._rows.bind(model)
        if rows is not self._rows:
            return Design(rows.x, self.weights)
        # A design found for another model may hold the same inputs in another order.
        ours, theirs = self.names or (), model.columns.names or ()
        if ours == theirs or set(ours) != set(theirs):
            return self
        order = model.columns.order(ours)
        design = Design(self.points[:, order], self.weights)
        if isinstance(self.space, Bins):
            design.space, design.weights = self.space.permuted(order, self.weights)
            design._rows = Centres(design.space)
        return design

    def __repr__(self) -> str:
        return f"Design({len(self.weights):,} points)"
