"""Support points that move off a region's grid, and merge where they meet."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.design.allocation import Allocation, Resources, Sensitivity, allocate
from torchal.design.climb import climb
from torchal.design.objectives import transform
from torchal.design.problem import Cells, Problem
from torchal.design.regions import Region
from torchal.design.weights import best_of_blocks

_MAX_ROUNDS = 30
_SEARCHES = 48
"""How many local searches start from the grid, besides those from the support."""


class Support(NamedTuple):
    cells: Cells
    allocation: Allocation
    """Its bound holds for the grid and for every peak found, not only for these cells."""
    searches: int


def free_support(
    problem: Problem, region: Region, grid: Cells, resources: Resources, tolerance: float
) -> Support:
    """Alternate between optimal weights and new cells at the peaks of the sensitivity function."""
    # A point that is off by e costs only e^2, so placing points takes a finer tolerance.
    fine = max(1e-3 * tolerance, 1e-12)
    cells, start, gap, stalls = grid, None, 1.0, 0
    proof: Allocation | None = None
    for _ in range(_MAX_ROUNDS):
        allocation = allocate(problem, cells, resources, max(min(1e-3 * gap, 1e-4), fine), start)
        (used,) = torch.where(allocation.runs > 0)
        scores = allocation.sensitivity(cells)
        spread = best_of_blocks(scores[None, : len(grid.points)], _SEARCHES)[0]
        origins = cells.points[torch.cat([used, spread[scores[spread] > 0.3]])]
        peaks, heights = _peaks(problem, region, origins, allocation.sensitivity)
        bound = allocation.bound - math.log(max(float(heights.max()), 1.0))
        if proof is None or bound > proof.bound:
            proof = allocation._replace(bound=bound)
        stalls = 0 if allocation.loss - proof.bound < 0.7 * gap else stalls + 1
        gap = min(gap, allocation.loss - proof.bound)
        support = cells.take(used)
        if gap < 3 * fine or stalls == (2 if gap < tolerance else 5):
            break
        new = _between(region, support.points, peaks[: len(used)], peaks[heights > 1])
        cells = cells.join(problem.cells(new))
        start = torch.cat([allocation.runs, new.new_zeros(len(new))])
    assert proof is not None
    allocation = allocation._replace(runs=allocation.runs[used])
    support, allocation = _merge(problem, region, support, allocation, resources, tolerance)
    return Support(
        support, proof._replace(runs=allocation.runs, loss=allocation.loss), len(origins)
    )


def _peaks(
    problem: Problem, region: Region, origins: Tensor, sensitivity: Sensitivity
) -> tuple[Tensor, Tensor]:
    def heights(proposals: Tensor, _: Tensor) -> Tensor:
        cells = problem.cells(proposals.flatten(0, 1), strict=False)
        return sensitivity(cells).view(proposals.shape[:2])

    return climb(heights, region, origins, 1e-14)


def _between(region: Region, support: Tensor, own_peaks: Tensor, peaks: Tensor) -> Tensor:
    """The peaks, and points on the way to them: a support point's peak overshoots its optimum."""
    shares = support.new_tensor([1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4])[:, None, None]
    moved = (own_peaks != support).any(1) & same_levels(region, support, own_peaks)
    steps = support[moved].lerp(own_peaks[moved], shares).flatten(0, 1)
    return torch.cat([peaks, steps[region.allows(steps)]]).unique(dim=0)


def same_levels(region: Region, left: Tensor, right: Tensor) -> Tensor:
    return ((left == right) | region.continuous.to(left.device)).all(-1)


def _merge(
    problem: Problem,
    region: Region,
    support: Cells,
    allocation: Allocation,
    resources: Resources,
    tolerance: float,
) -> tuple[Cells, Allocation]:
    """The fewest points that are as good, within a share of the tolerance."""
    tried = len(support.points)
    for reach in (0.1, 1e-2, 1e-3, 1e-4, 1e-6):
        _, points = merge_neighbours(problem, region, support, allocation.runs, reach)
        if len(points) in (tried, len(support.points)):
            continue
        tried, merged = len(points), problem.cells(points)
        if problem.losses(problem.information(merged.factors, merged.costs)).isinf().any():
            continue
        trial = allocate(problem, merged, resources, 1e-3 * tolerance)
        if trial.loss < allocation.loss + tolerance / 2:
            (used,) = torch.where(trial.runs > 0)
            return merged.take(used), trial._replace(runs=trial.runs[used])
    return support, allocation


def merge_neighbours(
    problem: Problem, region: Region, cells: Cells, runs: Tensor, reach: float
) -> tuple[Tensor, Tensor]:
    """Each point's group, and the groups' weighted means.

    Neighbours are points whose factors differ by less than `reach`, in proportion, from those at
    their midpoint. Distances between inputs would depend on their scale.
    """
    points = cells.points

    def signature(factors: Tensor) -> Tensor:
        return transform(factors, problem.reference.basis).transpose(0, 1).flatten(1)

    signatures = signature(cells.factors)
    limit = reach * signatures.norm(dim=1)
    distances = torch.cdist(signatures, signatures, 2, "donot_use_mm_for_euclid_dist")
    close = (distances <= limit) & same_levels(region, points[:, None], points)
    first, second = torch.where(close)
    middle = signature(problem.factors(points[first].lerp(points[second], 0.5), strict=False))
    close[first, second] = (middle - signatures[second]).norm(dim=1) <= limit[second]
    close.fill_diagonal_(True)
    # Each point joins its heaviest neighbour, and then that one's, until nothing changes.
    order = runs.argsort(descending=True, stable=True)
    leader = order[(close | close.T)[:, order].int().argmax(1)]
    for _ in range(len(points).bit_length()):
        leader = leader[leader]
    leaders, group = leader.unique(return_inverse=True)
    # Offsets from the leader keep a level, or an end of a range, exact.
    shares = torch.nn.functional.one_hot(group).T * runs
    means = points[leaders] + shares @ (points - points[leader]) / shares.sum(1, keepdim=True)
    return group, torch.where(region.allows(means)[:, None], means, points[leaders])
