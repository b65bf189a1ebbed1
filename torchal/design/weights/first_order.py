"""Weights on thousands of cells that all share in the optimum, in time linear in their number.

This is L-BFGS on the weights' square roots, which need no bounds. It has no line search, since the
gradient keeps its digits in single precision, twice as fast, long after the loss has lost them.
"""

import torch
from torch import Tensor

from torchal.design.losses import MatrixCriterion, over_scenarios, squared_lengths, transform
from torchal.design.weights.problem import Frame, inverse, loss_offset
from torchal.design.weights.solver import OptimalWeights
from torchal.numerics.chunks import slices, tile_size
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram

_HISTORY = 20
_SINGLE = 1e-5
"""The finest tolerance that single precision can meet, and the rise in a loss that it can fake."""


@torch.inference_mode()
def first_order_weights(
    cells: Tensor,
    criterion: MatrixCriterion,
    *,
    fixed: Tensor,
    start: Tensor | None,
    tolerance: float,
    reference: Information,
    steps: int,
) -> OptimalWeights:
    """As `optimal_weights`, for one problem, (1, S, K, m, P), after at most so many `steps`.

    `reference`, (S, P, P), sees what the cells do. A cell that starts with no weight gets none.
    """
    reference = Information(*(field[None] for field in reference))
    target = fixed[:, :, :0] if criterion.target is None else criterion.target
    frame = Frame.of(reference, cells, fixed, target)
    weights = frame.rank.new_ones(1, cells.shape[2]) if start is None else start
    # A GPU may be set to round its single-precision products much further.
    is_single = tolerance >= _SINGLE and cells.device.type == "cpu"
    rough = Frame(*(field.float() for field in frame)) if is_single else frame
    weights = _descend(rough, criterion, (weights / weights.sum())[0].sqrt(), tolerance, steps)
    loss, lens, scores = _evaluate(frame, criterion, weights)
    efficiency = 1 / (1 + scores.max() - weights @ scores)[None]
    loss = loss + loss_offset(reference, criterion, target)
    value, lens = criterion.value(loss, frame.rank), reference.basis @ lens * scores.max().rsqrt()
    return OptimalWeights(weights[None], value, efficiency, loss.mean(1), lens)


def _descend(
    frame: Frame, criterion: MatrixCriterion, roots: Tensor, tolerance: float, steps: int
) -> Tensor:
    def at(roots: Tensor) -> tuple[float, Tensor, float]:
        """The loss, its gradient and the gap."""
        total = roots @ roots
        weights = roots.square() / total
        loss, _, scores = _evaluate(frame, criterion, weights)
        excess = scores - weights @ scores
        return float(loss.mean()), -2 * roots * excess / total, float(excess.max())

    loss, gradient, gap = at(roots)
    pairs: list[tuple[Tensor, Tensor]] = []
    length = 1.0
    for _ in range(steps):
        if gap < tolerance:
            break
        step = -length * _inverse_hessian_times(gradient, pairs)
        new_loss, new_gradient, new_gap = at(roots + step)
        if not new_loss < loss + _SINGLE:
            length /= 4
            continue
        if (curvature := step @ (new_gradient - gradient)) > 0:
            scale = curvature.rsqrt()
            pairs = [*pairs[1 - _HISTORY :], (step * scale, (new_gradient - gradient) * scale)]
        roots, loss, gradient, gap, length = roots + step, new_loss, new_gradient, new_gap, 1.0
    return roots.square() / (roots @ roots)


def _inverse_hessian_times(vector: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The two-loop recursion, for pairs with s'y = 1. With none, it is the multiplicative rule."""
    shares = []
    for step, change in reversed(pairs):
        shares.append(step @ vector)
        vector = vector.addcmul(change, shares[-1], value=-1)
    vector = vector / (pairs[-1][1].square().sum() if pairs else 4)
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        vector = vector.addcmul(step, share - change @ vector)
    return vector


def _evaluate(
    frame: Frame, criterion: MatrixCriterion, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each scenario's loss, (1, S), the lens, and the sensitivities, (K,)."""
    cells, roots = frame.cells[0], weights.sqrt().to(frame.cells.dtype)[:, None, None]
    parts = slices(len(weights), tile_size(cells.device) // cells[:, 0].numel())
    matrix = gram(frame.fixed[0])
    for part in parts:
        matrix += gram((cells[:, part] * roots[part]).flatten(1, 2))
    basis = inverse(torch.linalg.cholesky_ex(matrix, upper=True).L)[None]
    lens = basis @ frame._replace(target=frame.target @ basis).lens(criterion)
    scores = [over_scenarios(squared_lengths(transform(cells[None, :, p], lens))) for p in parts]
    return frame.loss(criterion, basis), lens, torch.cat(scores, 1)[0].to(weights.dtype)
