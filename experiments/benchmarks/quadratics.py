"""The full quadratic model that the design benchmarks share."""

import torch
from torch import Tensor, nn


class Quadratic(nn.Module):
    """A full quadratic, written as a user might."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear((inputs + 1) * (inputs + 2) // 2, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(quadratic_terms(x))


def quadratic_terms(x: Tensor) -> Tensor:
    padded = torch.cat([torch.ones_like(x[:, :1]), x], dim=1)
    return torch.cat([padded[:, i, None] * padded[:, i:] for i in range(padded.shape[1])], dim=1)


def factorial(levels: int, inputs: int) -> Tensor:
    return torch.cartesian_prod(*[torch.linspace(-1, 1, levels, dtype=torch.float64)] * inputs)


def quality(plan: Tensor, grid: Tensor, kind: str) -> float:
    information, moments = (f.T @ f / len(f) for f in map(quadratic_terms, (plan.cpu(), grid)))
    if kind == "D":
        return float((information.logdet() / len(information)).exp())
    return float(torch.linalg.solve(information, moments).trace())
