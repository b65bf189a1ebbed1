"""Designs for many factors, whose optimum is spread over thousands of points.

A cloud of points is weighted by a first-order method. It grows by points that take each factor
from one of two others, so no grid has to hold them.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchal.design.continuous.ascent import Heights, ascend
from torchal.design.continuous.peaks import Bounds, heights_of, searched_from
from torchal.design.continuous.projection import retract
from torchal.design.losses import TraceCriterion, squared_lengths, transform
from torchal.design.problem import Cells, Problem
from torchal.design.spaces import Grid
from torchal.design.weights.allocation import Allocation, Optimum, Resources, allocate
from torchal.design.weights.first_order import first_order_weights
from torchal.design.weights.solver import best_of_blocks
from torchal.numerics.matching import first_rows
from torchal.numerics.samplers import choose, golden

MANY_FACTORS, _PARAMETERS = 9, 60
_MOST_NUMBERS = 2**25
"""In a cloud's Fisher factors."""
_GROWING_ROUNDS, _MAX_ROUNDS, _PATIENCE = 6, 60, 6
_SHORT_LIST = 8192
_GROWING_STEPS, _SETTLING_STEPS = 6, 120
_SEARCHES, _SWEEPS = 192, 2


def has_many_factors(problem: Problem) -> bool:
    """A criterion for part of the parameters is left out, since its optimum has few points."""
    space, size = problem.space, problem.theta.shape[1]
    if not isinstance(space, Grid) or size <= _PARAMETERS or space.flat is not None:
        return False
    is_trace = isinstance(problem.matrix, TraceCriterion)
    is_whole = problem.matrix.target is None or (is_trace and problem.target.shape[1] >= size)
    is_short = space.is_listed and len(space.cells()[0]) <= _SHORT_LIST
    return is_whole and len(space.low) >= MANY_FACTORS and not is_short


def cloud_support(
    problem: Problem, region: Grid, grid: Cells, resources: Resources, tolerance: float
) -> Optimum:
    generator = np.random.default_rng(0)
    size = problem.theta.shape[1]
    # A full quadratic has up to P^2 / 5 moments to match, and positive weights need room.
    most = max(min(3 * size**2 // 4, _MOST_NUMBERS // grid.factors[:, 0].numel()), 4 * size)
    cloud, start = _first_cloud(problem, grid), None
    bounds, gaps = Bounds(), [tolerance]
    for number in range(_MAX_ROUNDS):
        is_grown = len(cloud.points) > 0.7 * most or number >= _GROWING_ROUNDS
        steps = _SETTLING_STEPS if is_grown else _GROWING_STEPS
        solve = partial(first_order_weights, reference=problem.reference, steps=steps)
        precision = max(tolerance / 4, gaps[-1] / 8)
        allocation = allocate(problem, cloud, resources, precision, start, solve)
        runs, sensitivity = allocation.runs, allocation.sensitivity
        (kept,) = torch.where((runs > 0.05 * runs.mean()) | (sensitivity(cloud) > 1 - precision))
        room = max(min(2 * len(cloud.points), most) - len(kept), _SEARCHES)
        new = _offspring(problem, region, cloud, allocation, room, generator)
        if is_grown or allocation.loss - allocation.bound < tolerance:
            parents = cloud.points[choose(runs, golden(_SEARCHES, runs.device, number))]
            origins = torch.cat([new.points[:_SEARCHES], parents])
            peaks = problem.cells(
                _peaks(heights_of(problem, sensitivity), region, origins, precision)
            )
            new = peaks.join(new)
            bounds.add(allocation, max(float(sensitivity(each).max()) for each in (new, grid)))
            gaps.append(bounds.gap_after(peaks))
            has_stalled = len(gaps) > _PATIENCE + 1 and gaps[-1] > 0.7 * gaps[-1 - _PATIENCE]
            if gaps[-1] < tolerance or has_stalled or number == _MAX_ROUNDS - 1:
                break
        start = torch.cat([runs[kept], (runs[kept].mean() / 2).expand(len(new.points))])
        cloud = cloud.take(kept).join(new)
        distinct = first_rows(cloud.points)
        cloud, start = cloud.take(distinct), start[distinct]
    proof = bounds.best()._replace(runs=runs, loss=allocation.loss)
    return Optimum(grid, cloud, proof, searched_from(grid))


def _first_cloud(problem: Problem, grid: Cells) -> Cells:
    """The grid's most telling points, and enough others to see every parameter."""
    size = problem.theta.shape[1]
    merit = squared_lengths(transform(grid.factors, problem.reference.basis)).mean(0) / grid.costs
    scattered = (golden(2 * size, merit.device) * len(merit)).long()
    return grid.take(torch.cat([best_of_blocks(merit[None], 8 * size)[0], scattered]).unique())


def _offspring(
    problem: Problem,
    region: Grid,
    cloud: Cells,
    allocation: Allocation,
    count: int,
    generator: np.random.Generator,
) -> Cells:
    """The better half of twice `count` mixtures of two points, the best first."""
    device, inputs = cloud.points.device, cloud.points.shape[1]
    draws = torch.from_numpy(generator.random((2 * count, 2 + inputs))).to(device)
    first, second = cloud.points[choose(allocation.runs, draws[:, :2])].unbind(1)
    cells = problem.cells(region.or_else(first.where(draws[:, 2:] < 0.5, second), first))
    return cells.take(allocation.sensitivity(cells).topk(count).indices)


def _peaks(heights: Heights, region: Grid, origins: Tensor, precision: float) -> Tensor:
    """Where searches end that set one factor at a time to its best landmark, and then climb."""
    points, each = origins, torch.arange(len(origins), device=origins.device)
    tops = heights(points[:, None], each)[:, 0]
    for column, values in _SWEEPS * list(enumerate(region.landmarks())):
        proposals = points[:, None].repeat(1, len(values), 1)
        proposals[..., column] = values.to(points.device)
        proposals = retract(region, points[:, None], proposals)
        found, best = heights(proposals, each).nan_to_num(0.0).max(1)
        points = proposals[each, best].where((found > tops)[:, None], points)
        tops = found.maximum(tops)
    return points if region.is_listed else ascend(heights, region, points, precision / 10)[0]
