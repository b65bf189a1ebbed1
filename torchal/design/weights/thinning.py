"""A small support, where many designs share the optimal information."""

import torch

from torchal.design.losses import cell_products, transform
from torchal.design.problem import Problem
from torchal.design.weights.allocation import Optimum

_CROWDED = 3
"""Points for each parameter. A smaller support is kept whole, and with it any symmetry."""


def thin(problem: Problem, optimum: Optimum, tolerance: float) -> Optimum:
    """The same information, count and cost, on points whose own are linearly independent.

    The solver spreads weight over every point that some optimum uses. Carathéodory's theorem says
    that independent ones suffice, and non-negative least squares ends on such a set.
    """
    support, allocation = optimum.support, optimum.allocation
    runs, costs = allocation.runs, support.costs / support.costs.max()
    if len(runs) < _CROWDED * problem.reference.rank.max():
        return optimum
    cells = transform(support.factors, problem.information(support, runs).basis)
    gram = cell_products(cells[None], cells[None])[0]
    gram = gram / gram.max() + costs.outer(costs) + 1
    lower, failed = torch.linalg.cholesky_ex(gram)
    if not failed and lower.diagonal().min() > 1e-5:
        return optimum
    from scipy.optimize import nnls  # slow to import

    spectrum, directions = torch.linalg.eigh(gram.cpu())
    moments = (directions * spectrum.abs().sqrt()).T[spectrum > 1e-14 * spectrum[-1]]
    fewer = runs.new_tensor(nnls(moments, moments @ runs.cpu(), maxiter=100 * len(runs))[0])
    (used,) = torch.where(fewer > 1e-7 * fewer.sum())
    support, fewer = support.take(used), fewer[used]
    fewer = fewer * min(runs.sum() / fewer.sum(), runs @ costs / (fewer @ costs[used]))
    loss = problem.loss(support, fewer)
    if not loss < max(allocation.loss + tolerance / 10, allocation.bound + tolerance):
        return optimum
    return optimum._replace(support=support, allocation=allocation._replace(runs=fewer, loss=loss))
