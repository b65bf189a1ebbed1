"""Starting points that take the data or the bounds into account."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchal.estimation.compiled.choice import walkers
from torchal.estimation.observations import Observations
from torchal.estimation.solve.objective import Objective
from torchal.estimation.solve.plan import FitPlan, sample_rows, traits_of
from torchal.estimation.tiles import fitted_outputs
from torchal.models.likelihoods import Gaussian
from torchal.models.model import BoundModel
from torchal.numerics.chunks import halving_tiles
from torchal.numerics.optimiser.curvature import Curvature
from torchal.numerics.streams import Streams

_PROBE_ROWS = 8
_RUN = 8
_FAR = 10
"""Outputs this many times larger or smaller than y are in other units."""


def starting_points(
    model: BoundModel,
    data: Observations,
    streams: Streams,
    restarts: int,
    purpose: str,
    warm: Tensor | None = None,
    *,
    thorough: bool = False,
) -> Tensor:
    """(R, S, P): an earlier estimate, if any, the module's own start, and `restarts` random ones.

    A linear model has one optimum, and gets one start. All starts but the first have their
    amplitudes and baselines solved where the module's are far from suiting y. A `thorough` search
    solves them anyway, and pays for one start more: the first, solved too.
    """
    own = model.start.expand(len(streams.replicates), 1, -1)
    if model.is_linear:
        return own
    scattered = random_starts(model, streams.normal(purpose, restarts, len(model.start)))
    starts = torch.cat([own, scattered] if warm is None else [warm[:, None], own, scattered], dim=1)
    if not thorough:
        return _on_the_datas_scale(model, data, starts)
    solved = amplitudes_solved(model, data, starts) if starts.shape[1] > 1 else None
    return starts if solved is None else torch.cat([starts[:, :1], solved], dim=1)


def random_starts(model: BoundModel, normal: Tensor) -> Tensor:
    """Starts around the module's own and inside its bounds, from N(0, 1) draws, (R, S, P).

    They are scattered as widely as each tensor is large, which can change signs. Every other run
    of eight rescales each entry instead, which suits a vector whose entries have different units.
    """
    theta = model.scatter(normal)
    if FitPlan(model).has_inner_solver:
        # A rate of the wrong sign can keep an adaptive solver busy for hours.
        theta = model.start * (normal / 2).exp()
    elif (count := normal.shape[1]) > _RUN:
        rescales = torch.arange(count, device=normal.device)[:, None] % (2 * _RUN) >= _RUN
        theta = torch.where(rescales & (model.start != 0), model.start * normal.exp(), theta)
    if not model.is_bounded:
        return theta
    lower, upper = model.lower, model.upper
    theta = torch.where(model.positive, model.start * normal.exp(), theta)
    mirrored = 2 * theta.clamp(lower, upper) - theta
    uniform = lower + (upper - lower) * torch.special.ndtr(normal)
    return torch.where((mirrored >= lower) & (mirrored <= upper), mirrored, uniform)


def with_data_start(model: BoundModel, data: Observations, starts: Tensor) -> Tensor:
    """Put first the start that the module finds for itself, if it finds one."""
    if not FitPlan(model).model_starts_itself:
        return starts
    data = sample_rows(model, data)
    outputs = model.likelihood.rough_output(data.y).masked_fill(~data.counted, torch.nan)
    found = model.data_start(data.x, outputs, None if data.scale is None else data.scale.amax(2))
    return starts if found is None else torch.cat([found[:, None], starts], dim=1)


def unsaturated(model: BoundModel, data: Observations, starts: Tensor) -> Tensor:
    """A linear model's start, or 0 if that fits better.

    Default weights on inputs such as years predict every count with certainty, which leaves no
    information to steer by. The optimum is the same from anywhere.
    """
    zero = torch.zeros_like(model.start).clamp(model.lower, model.upper)
    zero = torch.where(model.positive, model.start, zero).expand_as(starts[:, 0])
    data = sample_rows(model, data)

    def loss(theta: Tensor) -> Tensor:
        return data.total_loss(model.likelihood, fitted_outputs(model, data.x, theta))

    stays = loss(starts[:, 0]) <= loss(zero).nan_to_num(torch.inf)
    return torch.where(stays[:, None, None], starts, zero[:, None])


def _on_the_datas_scale(model: BoundModel, data: Observations, starts: Tensor) -> Tensor:
    """`starts`, (R, S, P), with amplitudes solved where the module's are far from suiting y.

    Each data set keeps its first start, and gets no more starts than it had.
    """
    traits = traits_of(model)
    if starts.shape[1] == 1 or not (traits.is_normal or traits.is_additive):
        return starts
    outputs = fitted_outputs(model, data.x, model.start.expand(len(starts), -1))
    ratio = data.y.square().nanmean((1, 2)) / outputs.square().mean((1, 2))
    (far,) = torch.where(ratio.log().abs() > 2 * math.log(_FAR))
    if len(far) and (solved := amplitudes_solved(model, data[far], starts[far, 1:])) is not None:
        return starts.index_copy(0, far, torch.cat([starts[far, :1], solved], dim=1))
    return starts


@halving_tiles
def amplitudes_solved(
    model: BoundModel, data: Observations, starts: Tensor, probe: Tensor | None = None
) -> Tensor | None:
    """Each start with its linear parameters at their best; None if it has none that are cheap.

    Which are linear is found at `probe`, (P,), or else at one of the starts.
    """
    if not FitPlan(model).affords_probes:
        return None
    data = sample_rows(model, data).filled()
    linear = linear_parameters(model, data.x[:1], starts[0, -1] if probe is None else probe)
    if not linear.any():
        return None
    points = starts.flatten(0, 1)
    rows = torch.arange(len(points), device=starts.device)
    sets = rows[: len(starts)]
    objective = Objective(model, as_least_squares(model, data), sets, None, Gaussian(1.0))
    walker = walkers(objective, starts)(rows // starts.shape[1])
    _, gradient, fisher = walker.evaluate(points.T, rows, True)
    assert fisher is not None
    curvature = Curvature(fisher, fisher.diagonal(), 1e-10 * fisher.diagonal())
    solved = points - curvature.descent(gradient, linear[:, None]).drop.T
    usable = solved.isfinite() & model.limits.contain(solved)
    return torch.where(usable, solved, points).view(starts.shape)


def as_least_squares(model: BoundModel, data: Observations) -> Observations:
    """The data on the scale of the module's output."""
    return replace(data, y=model.likelihood.rough_output(data.y), censored=None)


def linear_parameters(model: BoundModel, x: Tensor, theta: Tensor) -> Tensor:
    """A set of parameters, (P,), in which the output is jointly linear near `theta`."""
    nudged = torch.cat([theta[None], theta + (0.01 * theta).diag()])
    _, jacobians = model.jacobian(nudged, x[:, :: -(-x.shape[1] // _PROBE_ROWS)])
    sizes = jacobians[0].abs().amax((0, 1))
    apart = ((jacobians[1:] - jacobians[0]).abs().amax((1, 2)) <= 1e-10 * sizes) & (sizes > 0)
    chosen: list[int] = []
    for index, row in enumerate(apart.tolist()):
        if all(row[other] for other in (index, *chosen)):
            chosen.append(index)
    return torch.tensor([index in chosen for index in range(len(theta))], device=theta.device)
