"""Inputs so far from 0, such as years or Unix times, that a fit cannot be computed on them."""

from collections.abc import Iterator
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
from torchal.numerics.linalg import svd
from torchal.numerics.optimiser.lbfgs import Status
from torchal.numerics.streams import SharedStreams, Streams

_FAINT = 1e-11
"""A direction that the data see more faintly costs the predictions most of their digits."""


def require_near_origin(model: BoundModel, data: Observations, fit: Estimate) -> None:
    for _, error in offset_faults(model, data, fit):
        raise error


def offset_faults(
    model: BoundModel, data: Observations, fits: Estimate
) -> Iterator[tuple[int, OffsetError]]:
    """The fits that failed, or lost a direction to rounding, only because of an offset.

    The proof is a sound fit to shifted inputs, of a model for which a shift changes only the
    parameters.
    """
    plan = FitPlan.of(model, data)
    if data.x.ndim != 3 or model.has_prior or not plan.affords_second_fit:
        return
    data = sample_rows(model, data).filled()
    low, high = data.x.amin(1), data.x.amax(1)
    nearest = low.clamp(min=0) + high.clamp(max=0)
    offsets = nearest.where((nearest.abs() > high - low) & (high > low), 0.0)
    if not offsets.any():
        return
    failed = (fits.status != Status.CONVERGED) & (fits.status != Status.UNBOUNDED)
    before = _strengths(model, data, fits.theta)
    (sets,) = torch.where(offsets.any(1) & (failed | (before[:, -1] <= _FAINT)))
    if len(sets) == 0:
        return

    moved, before = replace(data[sets], x=data.x[sets] - offsets[sets, None]), before[sets]
    streams = SharedStreams(0, range(len(sets)), model.device)
    starts = starting_points(model, moved, streams, plan.restarts, "starts", thorough=True)
    refits = estimate(model, moved, starts)
    after = _strengths(model, moved, refits.theta)
    gained = (after > _FAINT) & (after > 30 * before) & (failed[sets, None] | (before <= _FAINT))
    sound = refits.status == Status.CONVERGED
    sound |= (refits.status == fits.status[sets]) & model.is_linear
    for place in (sound & gained.any(1)).nonzero()[:, 0].tolist():
        number, x, theta = int(sets[place]), moved.x[place, None], refits.theta[place, None]
        far = offsets[number].abs() / (high - low)[number]
        shifted = offsets[number].nonzero()[:, 0].tolist()
        if columns := [j for j in shifted if _absorbs_shifts(model, x, theta, j)]:
            column = max(columns, key=far.tolist().__getitem__)
            span = (float(each[number, column]) for each in (low, high, offsets))
            yield number, _too_far(model, column, *span)


def _too_far(model: BoundModel, column: int, low: float, high: float, offset: float) -> OffsetError:
    unnamed = "x" if model.row_shape == (1,) else f"Column {column} of x"
    name = model.columns.names[column] if model.columns.names else unnamed
    return OffsetError(
        f"{name} runs from {low:.12g} to {high:.12g}, too far from 0 for this model to be "
        f"computed; subtract a constant from it, such as {offset:.12g}, which changes the "
        "parameters but not the curve."
    )


def _strengths(model: BoundModel, data: Observations, theta: Tensor) -> Tensor:
    """The singular values, (R, P), of the information's root, whatever the parameters' units."""
    root = information_root(model, data, theta)
    return svd((root / root.norm(dim=1, keepdim=True)).nan_to_num(0, 0, 0))[1]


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
