"""Searches of one problem from several starts, of which only the best minimum matters."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchal.numerics.optimiser.step import Status

_AGREEMENT = 1e-4
"""Values that differ by less than this share are taken for one minimum."""


class Field(NamedTuple):
    """Where the S rivals of each of R problems stand. Each is (R, S)."""

    value: Tensor
    status: Tensor

    def leads(self) -> Tensor:
        """The least value at which any rival has converged, (R, 1)."""
        return self.value.where(self.status == Status.CONVERGED, torch.inf).amin(1, keepdim=True)

    def outrun(self, hope: Tensor) -> Tensor:
        """Those that stay behind even if they fall by `hope`. The first never counts."""
        # Plateaus that are nearly as low as the lead often end in something lower.
        leads = self.leads()
        behind = self.value - hope > leads.add(leads.abs(), alpha=0.05)
        behind[:, 0] = False
        return behind

    def winners(self, noise: Tensor, tolerance: float) -> Tensor:
        """The number of each problem's best, (R,), among all R S searches."""
        values = self.value.masked_fill(self.status == Status.NOT_FINITE, torch.inf)
        least, leader = values.min(1, keepdim=True)
        # Mirror images of one optimum differ by no more than this: take the first that converged.
        margin = max(1e-9, 4 * tolerance) * least.abs() + 4 * noise.gather(1, leader)
        tied = values <= least + margin
        places = (tied.int() + (tied & (self.status == Status.CONVERGED))).argmax(1)
        return torch.arange(0, values.numel(), values.shape[1], device=places.device) + places


class Quorum(NamedTuple):
    """Once `votes` rivals have found the best minimum so far, those above it are dropped.

    A plateau, where some parameter has no effect, gets no votes: far starts all reach it at once.
    The first `favourites` rivals run on until one of them is among the voters.
    """

    votes: int
    favourites: int = 1

    def outvoted(self, field: Field, flat: Tensor) -> Tensor:
        """Which to drop. `flat` marks the rivals whose Fisher matrix was last singular."""
        leads = field._replace(status=field.status.masked_fill(flat, Status.STALLED)).leads()
        gaps = (field.value - leads) / leads.abs()
        voters = (gaps.abs() < _AGREEMENT) > flat
        dropped = (gaps > -1e-12) & (voters.sum(1, keepdim=True) >= self.votes)
        # A favourite that has come this close ends by itself, and keeps its claim in a tie.
        arrived = voters[:, : self.favourites]
        dropped[:, : self.favourites] &= arrived.any(1, keepdim=True) > arrived
        return dropped
