"""Inputs so far from 0, such as years or Unix times, that a fit cannot be computed on them."""

from dataclasses import replace

import torch
from torch import Tensor

from torchal.errors import OffsetError
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.solve.plan import FitPlan, sample_rows
from torchal.estimation.solve.starts import starting_points
from torchal.estimation.tiles import information_root
from torchal.models.model import BoundModel
from torchal.numerics.information import Information
from torchal.numerics.optimiser.lbfgs import Status
from torchal.numerics.streams import Streams

_FAINT = 1e-11
"""A direction that the data see more faintly costs the predictions most of their digits."""


def require_near_origin(model: BoundModel, data: Observations, fit: Estimate) -> None:
    """Refuse a fit that failed, or lost a direction to rounding, only because of an offset.

    The proof is a sound fit to shifted inputs, of a model for which a shift changes only the
    parameters.
    """
    plan = FitPlan.of(model, data)
    if data.x.ndim != 3 or model.has_prior or not plan.affords_second_fit:
        return
    data = sample_rows(model, data).filled()
    low, high = data.x[0].aminmax(dim=0)
    nearest = low.clamp(min=0) + high.clamp(max=0)
    offsets = nearest.where((nearest.abs() > high - low) & (high > low), 0.0)
    if not offsets.any():
        return
    failed = int(fit.status) not in (Status.CONVERGED, Status.UNBOUNDED)
    before = _strengths(model, data, fit.theta)
    if not failed and before[-1] > _FAINT:
        return

    moved = replace(data, x=data.x - offsets)
    streams = Streams(0, range(1), model.device)
    starts = starting_points(model, moved, streams, plan.restarts, "starts", thorough=True)
    refit = estimate(model, moved, starts)
    after = _strengths(model, moved, refit.theta)
    gained = (after > _FAINT) & (after > 30 * before) & (failed | (before <= _FAINT))
    sound = int(refit.status) in (Status.CONVERGED, int(fit.status) if model.is_linear else None)
    if not (sound and gained.any()):
        return
    columns = [
        j
        for j in offsets.nonzero()[:, 0].tolist()
        if _absorbs_shifts(model, moved.x, refit.theta, j)
    ]
    if columns:
        column = max(columns, key=lambda j: float(offsets[j].abs() / (high - low)[j]))
        name = (
            model.columns.names[column]
            if model.columns.names
            else "x"
            if len(low) == 1
            else f"Column {column} of x"
        )
        raise OffsetError(
            f"{name} runs from {low[column]:.12g} to {high[column]:.12g}, too far from 0 for this "
            f"model to be computed; subtract a constant from it, such as {offsets[column]:.12g}, "
            "which changes the parameters but not the curve."
        )


def _strengths(model: BoundModel, data: Observations, theta: Tensor) -> Tensor:
    """The singular values, (P,), of the information's root, whatever the parameters' units."""
    root = information_root(model, data, theta)[0]
    return torch.linalg.svdvals((root / root.norm(dim=0)).nan_to_num(0, 0, 0))


def _absorbs_shifts(model: BoundModel, x: Tensor, theta: Tensor, column: int) -> bool:
    """Whether some change of the parameters does what a small shift of one input does."""
    # Points between the rows keep a model that passes through them all from seeming to.
    shares = Streams(0, range(1), x.device).uniform("between", x.shape[1])
    between, step = x.clone(), torch.zeros_like(x[0, 0])
    between[..., column] *= shares
    x = torch.cat([x, between], dim=1)
    step[column] = 1e-6 * x[..., column].abs().max()
    change = (model.outputs(theta, x + step) - model.outputs(theta, x - step)).flatten()
    jacobian = model.jacobian(theta, x)[1].flatten(1, 2)
    span = (jacobian @ Information.of(jacobian).basis)[0]
    return bool((change - span @ (change @ span)).norm() < 1e-4 * change.norm())
