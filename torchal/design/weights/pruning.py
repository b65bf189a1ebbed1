"""The last of an interior-point solution's weight, taken off the cells that do not need it."""

import torch
from torch import Tensor

from torchal.design.losses import MatrixCriterion, over_scenarios
from torchal.design.weights.interior_point import interior_point
from torchal.design.weights.problem import Frame, inverse


def prune(
    frame: Frame,
    criterion: MatrixCriterion,
    limit: Tensor,
    tolerance: float,
    weights: Tensor,
    loss: Tensor,
    fading: Tensor,
    idle: Tensor,
) -> tuple[Tensor, Tensor]:
    """Set fading weights to exactly 0, wherever the loss stays within its `limit` without them."""
    rows = torch.arange(len(weights), device=weights.device)
    for dropped in (fading, idle):
        trial = weights[rows] * ~dropped[rows]
        trial = trial / trial.sum(-1, keepdim=True)
        # The loss hardly notices such a change, but the sensitivities do: settle them again.
        (unsettled,) = torch.where((weights[rows] * dropped[rows]).sum(-1) > 30 * tolerance)
        if len(unsettled):
            precision = trial.new_full(unsettled.shape, tolerance)
            state = frame.take(unsettled), criterion, trial[unsettled], precision
            trial[unsettled] = interior_point(*state, steps=4)[0]
        trial_loss = frame.loss(criterion, inverse(frame.root(trial)))
        good = (over_scenarios(trial_loss) <= limit[rows])[:, None]
        weights[rows] = torch.where(good, trial, weights[rows])
        loss[rows] = torch.where(good, trial_loss, loss[rows])
        (failed,) = torch.where(~good[:, 0])
        if len(failed) == 0:
            break
        rows, frame = rows[failed], frame.take(failed)
    return weights, loss


def unite_twins(
    frame: Frame,
    criterion: MatrixCriterion,
    limit: Tensor,
    weights: Tensor,
    loss: Tensor,
    whitened: Tensor,
    sensitivity: Tensor,
) -> tuple[Tensor, Tensor]:
    """Give the best of cells that hardly differ, such as doses 0 and 1e-8, all their weight."""
    flat = whitened.transpose(1, 2).flatten(2)
    is_twin = torch.cdist(flat, flat) <= 1e-3 * flat.norm(dim=-1, keepdim=True)
    merit = sensitivity.masked_fill(weights == 0, -1)[:, None].where(is_twin, -2)
    trial = torch.zeros_like(weights).scatter_add_(1, merit.argmax(-1), weights)
    trial_loss = frame.loss(criterion, inverse(frame.root(trial)))
    good = (over_scenarios(trial_loss) <= limit)[:, None]
    return trial.where(good, weights), trial_loss.where(good, loss)
