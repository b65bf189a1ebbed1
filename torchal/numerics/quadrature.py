"""Rules for averages. They are made on the CPU."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Quadrature(NamedTuple):
    """A mean over a population is the sum over `nodes`, (m, ...), with `weights`, (m,)."""

    nodes: Tensor
    weights: Tensor


def equally_weighted(nodes: Tensor) -> Quadrature:
    return Quadrature(nodes, nodes.new_full((len(nodes),), 1 / len(nodes)))


def gauss(count: int, power: int = 0) -> Quadrature:
    """Gauss's rule on [0, 1], for a density in proportion to (1 - u)^power."""
    if power:
        from scipy.special import roots_jacobi  # slow to import

    rule = roots_jacobi(count, power, 0) if power else np.polynomial.legendre.leggauss(count)
    roots, weights = map(torch.from_numpy, rule)
    return Quadrature((roots + 1) / 2, weights / weights.sum())


def product(axes: list[Tensor]) -> Tensor:
    """Every combination of one value from each axis, (n, axes), the last varying fastest."""
    return torch.cartesian_prod(*axes).reshape(-1, len(axes))


def product_rule(rules: list[Quadrature]) -> Quadrature:
    nodes, weights = zip(*rules, strict=True)
    return Quadrature(product(list(nodes)), product(list(weights)).prod(-1))
