"""The module that an ensemble hands back."""

import torch
from torch import Tensor, nn


class Average(nn.Module):
    """The mean of several modules' outputs, each with its share."""

    def __init__(self, members: list[nn.Module], shares: list[float]) -> None:
        super().__init__()
        self.members, self.shares = nn.ModuleList(members), shares

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.shares, self.members, strict=True)
        # Copies, since a forward may write to its argument.
        return torch.stack([share * member(x.clone()) for share, member in pairs]).sum(0)
