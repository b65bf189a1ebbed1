"""The full quadratic model that the design benchmarks share."""

import math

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


def kiefer_efficiency(points: Tensor, weights: Tensor) -> float:
    """D-efficiency on the cube, against Kiefer's (1961) moments u = E x^2 and v = E x^2 y^2."""
    k, terms = points.shape[1], quadratic_terms(points.cpu())
    root = (4 * k * k + 12 * k + 17) ** 0.5
    u = (k + 3) * (2 * k * k + 3 * k + 7 + (k - 1) * root) / (4 * (k + 1) * (k + 2) ** 2)
    v = (k + 3) * (4 * k**3 + 8 * k * k + 11 * k - 5 + (2 * k * k + k + 3) * root)
    v /= 8 * (k + 1) * (k + 2) ** 3
    best = k * math.log(u) + math.comb(k, 2) * math.log(v) + (k - 1) * math.log(u - v)
    best += math.log(u + (k - 1) * v - k * u * u)
    return math.exp((float((terms.T * weights.cpu() @ terms).logdet()) - best) / terms.shape[1])
