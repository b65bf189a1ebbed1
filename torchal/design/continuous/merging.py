"""Turning a cloud of support points into the few that it stands for."""

import math

import torch
from torch import Tensor

from torchal.design.losses import transform
from torchal.design.problem import Cells, Problem
from torchal.design.spaces import Region
from torchal.design.weights.allocation import Allocation, allocate
from torchal.numerics.matching import distances, first_rows, nearest_rows


def same_levels(region: Region, left: Tensor, right: Tensor) -> Tensor:
    return ((left == right) | region.continuous.to(left.device)).all(-1)


def merge_neighbours(
    problem: Problem, region: Region, cells: Cells, runs: Tensor, reach: float
) -> tuple[Tensor, Tensor]:
    """Each point's group, and the groups' weighted means.

    Neighbours are points whose factors differ by less than `reach`, in proportion, from each other
    and from those at their midpoint. Distances between inputs would depend on their scale.
    """
    points, signatures = cells.points, _signatures(problem, cells.factors)
    limit = reach * signatures.norm(dim=1)
    close = distances(signatures, signatures) <= limit
    close &= same_levels(region, points[:, None], points)
    first, second = torch.where(close)
    middle = problem.factors(points[first].lerp(points[second], 0.5), strict=False)
    apart = (_signatures(problem, middle) - signatures[second]).norm(dim=1)
    close[first, second] = (apart <= limit[second]) | (first == second)
    # Each point joins its heaviest neighbour, and then that one's, until nothing changes.
    order = runs.argsort(descending=True, stable=True)
    leader = order[(close | close.T)[:, order].int().argmax(1)]
    for _ in range(len(points).bit_length()):
        leader = leader[leader]
    leaders, group = leader.unique(return_inverse=True)
    # Offsets from the leader keep a level, or an end of a range, exact.
    shares = torch.nn.functional.one_hot(group).T * runs
    means = points[leaders] + shares @ (points - points[leader]) / shares.sum(1, keepdim=True)
    return group, region.or_else(means, points[leaders])


def simplest(
    problem: Problem,
    region: Region,
    support: Cells,
    allocation: Allocation,
    tolerance: float,
    fine: float,
) -> tuple[Cells, Allocation]:
    """The fewest and neatest points that are as good, within half the `tolerance`."""
    # Badly scaled inputs, such as a cubic in calendar years, leave rounding noise in every loss.
    reference = problem.reference
    condition = torch.linalg.matrix_norm(reference.root.abs() @ reference.basis.abs()).max()
    limit = allocation.loss + max(tolerance / 2, min(1e-15 * float(condition), 1e-4))
    for reach in (0.1, 1e-2, 1e-3, 1e-4, 1e-6):
        (heavy,) = torch.where(allocation.runs > 1e-4 * reach * allocation.runs.sum())
        runs = allocation.runs[heavy]
        group, means = merge_neighbours(problem, region, support.take(heavy), runs, reach)
        merged = problem.cells(tidy(problem, region, problem.cells(means)))
        runs = runs.new_zeros(len(means)).index_add_(0, group, runs)
        is_singular = (problem.information(merged, runs).rank < reference.rank).any()
        if is_singular and problem.matrix.target is not None:
            merged = problem.cells(_aligned(problem, region, merged.points), strict=False)
        if problem.loss(merged, runs) < math.inf:
            trial = allocate(problem, merged, allocation.sensitivity.resources, fine, runs)
            if trial.loss < limit:
                (used,) = torch.where(trial.runs > 0)
                return merged.take(used), trial._replace(runs=trial.runs[used])
    return support, allocation


def tidy(problem: Problem, region: Region, cells: Cells) -> Tensor:
    """The points, with a grid point in place of each that cannot be told from one."""
    grid = region.cells(cells.points.device)[0][:, 0]
    near = grid[nearest_rows(cells.points, grid)]
    own, other = (_signatures(problem, each) for each in (cells.factors, problem.factors(near)))
    alike = (own - other).norm(dim=1) < 2e-6 * own.norm(dim=1)
    points = torch.where(alike[:, None], near, cells.points)
    symmetric = (region.low < 0) & (region.high > 0) & region.continuous
    noise = (1e-14 * (region.high - region.low) * symmetric).to(points.device)
    zeroed = points.masked_fill(points.abs() <= noise, 0.0)
    return region.or_else(zeroed, points)


def distinguishable(problem: Problem, region: Region, cells: Cells, merit: Tensor) -> Tensor:
    """The indices of the best of each set of cells that hardly differ in inputs or in factors.

    A grid crowds toward its ends, where 0 and 1e-8 are two settings only if the model says so.
    """
    low, high = region.low.to(merit.device), region.high.to(merit.device)
    steps = ((cells.points - low) / ((high - low) * region.spacing)).round()
    places = steps.where(region.continuous.to(merit.device), cells.points)
    keys = torch.cat([places, (50 * _signatures(problem, cells.factors)).round()], 1)
    order = merit.argsort(descending=True, stable=True)
    return order[first_rows(keys[order])].sort().values


def _aligned(problem: Problem, region: Region, points: Tensor) -> Tensor:
    """Nudge a singular design's points until their factors span the target, by Gauss-Newton.

    Such a design estimates the target only if its points are exactly right.
    """
    low, high = region.low.to(points.device), region.high.to(points.device)
    room = torch.minimum(points - low, high - points) * region.continuous.to(points.device)
    (free,) = torch.where(room.flatten() > 0)
    nudges = (1e-7 * room.flatten()).diag()[free].view(len(free), *points.shape)
    target = problem.target @ problem.reference.basis

    def residual(points: Tensor) -> Tensor:
        factors = problem.factors(region.project(points), strict=False).flatten(1, 2)
        rows = torch.cat([factors, problem.fixed], 1).nan_to_num(0.0) @ problem.reference.basis
        return (target - target @ torch.linalg.pinv(rows, rtol=1e-10) @ rows).flatten()

    moved = points
    for _ in range(3 if 0 < len(free) <= 100 else 0):
        here = residual(moved)
        if here.norm() < 1e-13 * target.norm():
            break
        slopes = torch.stack([residual(moved + nudge) - here for nudge in nudges], 1)
        step = torch.linalg.pinv(slopes, rtol=1e-6) @ here
        moved = region.project(moved - torch.tensordot(step, nudges, 1))
    return moved if region.allows(moved).all() else points


def _signatures(problem: Problem, factors: Tensor) -> Tensor:
    return transform(factors, problem.reference.basis).transpose(0, 1).flatten(1)
