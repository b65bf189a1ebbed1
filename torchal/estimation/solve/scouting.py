"""Starts from far and wide, for fits that the usual ones led nowhere."""

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.objective import Objective
from torchal.estimation.solve.plan import FitPlan, sample_rows
from torchal.estimation.solve.starts import amplitudes_solved, as_least_squares
from torchal.models.likelihoods import Gaussian
from torchal.models.model import BoundModel
from torchal.numerics.chunks import slices
from torchal.numerics.streams import Streams

_KEPT = 16


def scouted_starts(model: BoundModel, data: Observations, theta: Tensor, lost: Tensor) -> Tensor:
    """The most promising of many starts, (R, S, P). Half keep the `theta` that is not `lost`."""
    data = sample_rows(model, data)
    count, best = FitPlan.of(model, data).scouts, []
    for part in slices(len(theta), 64):
        own = data[part]
        points = _candidates(model, own.x.flatten(2), count)
        points[:, ::2] = points[:, ::2].where(lost[part, None], theta[part, None])
        solved = amplitudes_solved(model, own, points, _liveliest(model, own.x[:1], points[0]))
        points = points if solved is None else solved
        rows = torch.arange(len(points) * count, device=theta.device)
        rough = Objective(model, as_least_squares(model, own), rows // count, None, Gaussian(1.0))
        values, gradients, _ = rough(points.flatten(0, 1), rows, False)
        values = (values + 0 * gradients.square().sum(1)).nan_to_num(torch.inf).view(-1, count)
        best.append(points.take_along_dim(values.argsort(dim=1, stable=True)[:, :_KEPT, None], 1))
    return torch.cat(best)


def _candidates(model: BoundModel, x: Tensor, count: int) -> Tensor:
    """(R, count, P). An entry is its start in other units, or a place, width or rate in `x`."""
    shape, streams = (count, len(model.start)), Streams(0, range(1), x.device)
    kind, row, column, fineness, turn = streams.uniform("scouts", 5, *shape)[0]
    reach = torch.logspace(-1, 1.2, count, dtype=x.dtype, device=x.device)[:, None]
    rescaled = (reach * streams.normal("scales", *shape)[0]).exp()
    rescaled = rescaled * model.start.where(model.start != 0, 1.0)

    column = (column * x.shape[2]).long()
    place = x[:, (row * x.shape[1]).long(), column]
    width = (x.amax(1) - x.amin(1))[:, column] * (3.0 * x.shape[1]) ** -fineness
    points = torch.where(kind < 0.55, rescaled, torch.where(kind < 0.7, place, width))
    points = points.where(kind < 0.85, 1 / width)
    points = points.where((turn < 0.8) | model.positive, -points)
    return points.where(points.isfinite() & model.limits.contain(points), model.start)


def _liveliest(model: BoundModel, x: Tensor, points: Tensor) -> Tensor:
    """One of the `points` at which the outputs are neither flat nor spiked, if any is."""
    outputs = model.outputs(points, x[:, :: -(-x.shape[1] // 8)]).flatten(1)
    variation = (outputs.amax(1) - outputs.amin(1)) / outputs.abs().amax(1)
    return points[(variation - 0.5).abs().nan_to_num(1).argmin()]
