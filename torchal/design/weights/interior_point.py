"""Optimal weights on a short list of cells, by a primal-dual interior-point method.

At the optimum every cell's sensitivity plus its slack equals one common level, and a cell has
either no weight or no slack. Newton's method follows weight * slack = barrier down to zero
(Mehrotra, 1992).
"""

import torch
from torch import Tensor

from torchal.design.losses import MatrixCriterion
from torchal.design.weights.problem import Frame, inverse


def interior_point(
    frame: Frame, criterion: MatrixCriterion, weights: Tensor, tolerance: Tensor, steps: int = 80
) -> tuple[Tensor, Tensor]:
    """Improve `weights`, (R, K), until no sensitivity is `tolerance`, (R,), above their mean.

    Cells that start with no weight are padding, and get none. Returns the weights and the slacks.
    """
    final_weights, final_slack = torch.empty_like(weights), torch.empty_like(weights)
    rows = torch.arange(len(weights), device=weights.device)
    present = (weights > 0).to(weights.dtype)
    root = frame.root(weights)
    for step in range(steps + 1):
        # Each step whitens what the last one left, so no factorisation is ever ill conditioned.
        frame = frame.times(inverse(root))
        sensitivity, curvature = frame.derivatives(criterion)
        excess = (sensitivity - _dot(weights, sensitivity)) * present
        gap = excess.amax(-1, keepdim=True)
        if step == 0:
            slack = (1.5 * gap - excess) * present
        (unfinished,) = torch.where((gap[:, 0] > tolerance) & (step < steps))
        if len(unfinished) < len(rows):
            final_weights[rows], final_slack[rows] = weights, slack
            if len(unfinished) == 0:
                break
            frame = frame.take(unfinished)
            state = rows, present, tolerance, weights, slack, excess, curvature
            rows, present, tolerance, weights, slack, excess, curvature = (
                each[unfinished] for each in state
            )
        weights, slack = _newton_step(weights, slack, excess, curvature, present)
        factors = frame.factors(weights)
        root = torch.linalg.cholesky_ex(factors.mT @ factors, upper=True).L
    return final_weights, final_slack


def _newton_step(
    weights: Tensor, slack: Tensor, excess: Tensor, curvature: Tensor, present: Tensor
) -> tuple[Tensor, Tensor]:
    absent = 1 - present
    divisor = weights + absent
    stiffness = slack / divisor
    # Cells that duplicate each other leave the Hessian singular but for rounding.
    curvature.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-12).add_(stiffness + 1e100 * absent)
    lower = torch.linalg.cholesky_ex(curvature).L

    def solve(*columns: Tensor) -> tuple[Tensor, ...]:
        half = torch.linalg.solve_triangular(lower, torch.stack(columns, -2).mT, upper=False)
        return torch.linalg.solve_triangular(lower.mT, half, upper=True).unbind(-1)

    def direction(free: Tensor, pull: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        """Changes that keep the weights' sum, and the reciprocal of the longest step allowed."""
        change = (free - free.sum(-1, keepdim=True) * balance) * present
        slack_change = pull - slack - stiffness * change
        shrinkage = torch.minimum(change / divisor, slack_change / (slack + absent))
        return change, slack_change, -shrinkage.amin(-1, keepdim=True)

    free, balance = solve(excess, present)
    balance = balance / balance.sum(-1, keepdim=True)
    change, slack_change, reach = direction(free, 0.0)
    length = 1 / reach.clamp(min=1)
    duality = _dot(weights, slack)
    predicted = _dot(weights + length * change, slack + length * slack_change)
    gap = excess.amax(-1, keepdim=True)
    # The loss is not quadratic, so the barrier waits for the true gap. If it ran ahead, cells that
    # are needed would be stranded at 0; if it rose again, the iteration could cycle.
    patience = 0.03 * gap * gap.clamp(max=1) ** 0.3
    centring = torch.maximum((predicted / duality) ** 3, patience / duality).clamp(max=1)
    barrier = centring * duality / present.sum(-1, keepdim=True)
    second_order = (1 - centring).square() * length * change * slack_change
    pull = (barrier - second_order) / divisor * present
    change, slack_change, reach = direction(solve(excess + pull)[0], pull)
    length = 1 / (reach / (1 - gap.clamp(1e-3, 0.1))).clamp(min=1)
    return weights + length * change, slack + length * slack_change


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)
