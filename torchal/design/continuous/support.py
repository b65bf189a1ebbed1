"""Support points that move off a region's grid, to the peaks of the sensitivity function."""

import torch
from torch import Tensor

from torchal.design.continuous.boundary import rim
from torchal.design.continuous.merging import align, merge_neighbours, same_levels, tidy
from torchal.design.continuous.peaks import Bounds, peaks_anywhere, peaks_from
from torchal.design.problem import Cells, Problem
from torchal.design.spaces import Region
from torchal.design.weights.allocation import Allocation, Optimum, Resources, allocate
from torchal.design.weights.solver import best_of_blocks
from torchal.numerics.information import Information

_MAX_ROUNDS = 60
_CLOUD = 100
"""A larger support starts the next round merged, or its near copies would keep multiplying."""
_SEARCHES, _MOST_SEARCHES = 48, 1024
"""How many local searches may start from the grid, at first and after rounds that stall."""


def is_large(problem: Problem) -> bool:
    """Whether each further digit may take thousands of support points, and minutes to solve for."""
    return problem.theta.shape[1] > 70


def free_support(
    problem: Problem, region: Region, grid: Cells, resources: Resources, tolerance: float
) -> Optimum:
    """Alternate between optimal weights and new cells at the peaks that they leave."""
    # A point that is off by e costs only e^2, so placing points takes a finer tolerance.
    fine = max(tolerance / 3 if is_large(problem) else 1e-3 * tolerance, 1e-12)
    edge = rim(region, grid.points)
    seeds = grid.join(problem.cells(edge)) if len(edge) else grid
    cells, start, gap, stalls, searches = seeds, None, 1.0, 0, _SEARCHES
    bounds = Bounds(problem)
    searched = torch.zeros_like(seeds.costs, dtype=torch.bool)
    searches_widely = bool(region.continuous.sum() > 2) and not problem.model.is_looped
    is_unexplored = True
    for number in range(_MAX_ROUNDS):
        allocation = allocate(problem, cells, resources, max(min(1e-3 * gap, 1e-4), fine), start)
        (used,) = torch.where(allocation.runs > 0)
        support, runs = cells.take(used), allocation.runs[used]
        group, centres = merge_neighbours(problem, region, support, runs, min(10 * gap**0.5, 0.02))
        scores = allocation.sensitivity(seeds).masked_fill(searched, 0)
        spread = best_of_blocks(scores[None], searches)[0]
        origins = torch.cat([centres, seeds.points[spread[scores[spread] > 0.3]]])
        peaks, heights = peaks_from(problem, region, origins, allocation.sensitivity)
        bounds.add(allocation)
        before, gap = gap, bounds.gap_after(peaks)
        stalls = 0 if gap < 0.7 * before else stalls + 1
        # Near a singular optimum, rounding ends the progress before the finer tolerance is met.
        patience = 1 if gap < tolerance else 5
        is_last = gap < 3 * fine or stalls >= patience or number == _MAX_ROUNDS - 1
        distant = peaks[:0]
        if searches_widely and (is_last or (is_unexplored and gap < 1e-3)):
            distant = peaks_anywhere(problem, region, allocation.sensitivity, number)
            before, gap = gap, bounds.gap_after(distant)
            if is_unexplored := gap > 2 * before + tolerance:
                is_last, stalls = False, 0
        if is_last:
            break
        # A constraint makes many peaks, so its last rounds each start from other seeds, and keep
        # the peaks that may yet pass 1.
        is_roving = region.constraint is not None and gap < 1e-4
        kept = torch.cat([peaks[heights > (0.98 if is_roving else 1)], distant])
        new = _between(region, centres, peaks[: len(centres)], kept)
        start = allocation.runs
        if len(used) > _CLOUD:
            cells = problem.cells(centres).join(seeds)
            start = torch.zeros_like(cells.costs).index_add_(0, group, runs)
        cells, start = cells.join(problem.cells(new)), torch.cat([start, new.new_zeros(len(new))])
        if stalls and gap > 1e-6:  # with many inputs, each round finds only some of the peaks
            searches = min(4 * searches, _MOST_SEARCHES)
        elif is_roving:
            searches, searched[spread] = max(searches, 4 * _SEARCHES), True
    allocation = allocation._replace(runs=runs)
    support, allocation = _simplify(
        problem, region, support, allocation, resources, tolerance, fine
    )
    checked_on = (
        f"a grid of {len(grid.points):,} points, and the peaks found by local searches from it "
        "and from the support; a peak narrower than the grid could have been missed"
    )
    proof = bounds.best()._replace(runs=allocation.runs, loss=allocation.loss)
    return Optimum(grid, support, proof, checked_on)


def _between(region: Region, centres: Tensor, own_peaks: Tensor, peaks: Tensor) -> Tensor:
    """The peaks, and points on the way to them: a support point's peak overshoots its optimum."""
    shares = centres.new_tensor([0, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4])[:, None, None]
    level = same_levels(region, centres, own_peaks)
    steps = centres[level].lerp(own_peaks[level], shares).flatten(0, 1)
    return torch.cat([centres, peaks, steps[region.allows(steps)]]).unique(dim=0)


def _simplify(
    problem: Problem,
    region: Region,
    support: Cells,
    allocation: Allocation,
    resources: Resources,
    tolerance: float,
    fine: float,
) -> tuple[Cells, Allocation]:
    """The fewest and neatest points that are as good, within half the tolerance."""

    def information(cells: Cells) -> Information:
        return problem.information(cells, torch.ones_like(cells.costs))

    # Badly scaled inputs, such as a cubic in calendar years, leave rounding noise in every loss.
    reference = problem.reference
    condition = torch.linalg.matrix_norm(reference.root.abs() @ reference.basis.abs()).max()
    limit = allocation.loss + max(tolerance / 2, min(1e-15 * float(condition), 1e-4))
    tried = set()
    for least in (1e-5, 0.0):
        (heavy,) = torch.where(allocation.runs > least * allocation.runs.sum())
        cloud, runs = support.take(heavy), allocation.runs[heavy]
        for reach in (0.1, 1e-2, 1e-3, 1e-4, 1e-6):
            points = merge_neighbours(problem, region, cloud, runs, reach)[1]
            if (len(heavy), len(points)) in tried:
                continue
            tried.add((len(heavy), len(points)))
            merged = problem.cells(tidy(problem, region, problem.cells(points)))
            is_singular = (information(merged).rank < problem.reference.rank).any()
            if is_singular and problem.matrix.target is not None:
                merged = problem.cells(align(problem, region, merged.points), strict=False)
            if not problem.losses(information(merged)).isfinite().all():
                continue
            trial = allocate(problem, merged, resources, fine)
            if trial.loss < limit:
                (used,) = torch.where(trial.runs > 0)
                return merged.take(used), trial._replace(runs=trial.runs[used])
    return support, allocation
