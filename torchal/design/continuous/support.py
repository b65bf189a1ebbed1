"""Support points that move off a region's grid, to the peaks of the sensitivity function."""

from functools import partial

import torch
from torch import Tensor

from torchal.design.continuous.merging import merge_neighbours, same_levels, simplest
from torchal.design.continuous.peaks import Bounds, explore, peaks_from, redrawn, searched_from
from torchal.design.problem import Cells, Problem
from torchal.design.spaces import Region
from torchal.design.weights.allocation import Optimum, Resources, allocate

_MAX_ROUNDS, _PATIENCE = 60, 5


def is_large(problem: Problem) -> bool:
    """Whether each further digit may take thousands of support points, and minutes to solve for."""
    return problem.theta.shape[1] > 70


def free_support(
    problem: Problem, region: Region, grid: Cells, resources: Resources, tolerance: float
) -> Optimum:
    """Alternate between optimal weights and new cells at the peaks that they leave.

    Each round climbs from the support and the known peaks. More peaks are looked for while the
    design still changes much, and a last wide search must find nothing new.
    """
    # A point that is off by e costs only e^2, so placing points takes a finer tolerance.
    fine = max(tolerance / 3 if is_large(problem) else 1e-3 * tolerance, 1e-12)
    cells, known, start, gap, stalls, bounds = grid, grid.take(slice(0)), None, 1.0, 0, Bounds()
    if region.constraint is not None:  # no grid point lies on its boundary
        cells = grid.join(
            problem.cells(redrawn(region, grid.points, 4 ** min(len(region.axes), 5), 0))
        )
    for number in range(_MAX_ROUNDS):
        allocation = allocate(problem, cells, resources, max(min(1e-3 * gap, 1e-4), fine), start)
        bounds.add(allocation)
        (used,) = torch.where(allocation.runs > 0)
        support, runs = cells.take(used), allocation.runs[used]
        group, centres = merge_neighbours(problem, region, support, runs, min(10 * gap**0.5, 0.02))
        search = partial(peaks_from, problem, region, allocation.sensitivity)
        wide = partial(explore, problem, region, allocation.sensitivity, grid, centres, number)
        precision = max(allocation.loss - allocation.bound, fine) / 100
        rivals = allocation.sensitivity(known).argsort(descending=True, stable=True)
        origins = [centres, known.points[rivals[: 2 * len(centres) + 16]]]
        if gap > 1e-3 or stalls:
            origins.append(wide(effort=1 if stalls else 1 / 8))
        peaks, known = search(torch.cat(origins), precision)
        before, gap = gap, bounds.gap_after(known)
        # Where a whole surface is almost optimal, the support is huge and further digits are dear.
        is_dear = len(used) > problem.theta.shape[1] ** 2 and gap < 1e-4
        stalls = 0 if gap < (0.1 if is_dear else 0.7) * before else stalls + 1
        # Near a singular optimum, rounding ends the progress before the finer tolerance is met.
        if gap < 3 * fine or stalls >= (1 if gap < tolerance else _PATIENCE):
            distant = search(wide(effort=1), precision)[1]
            before, gap = gap, bounds.gap_after(distant)
            if gap < 2 * before + tolerance:
                break
            known, stalls = known.join(distant), 0
        new = problem.cells(torch.cat([centres, _between(region, centres, peaks)])).join(known)
        cells, start = cells.join(new), runs.new_zeros(len(cells.costs) + len(new.costs))
        start.index_add_(0, len(start) - len(new.costs) + group, runs)
    allocation = allocation._replace(runs=runs)
    support, allocation = simplest(problem, region, support, allocation, tolerance, fine)
    proof = bounds.best()._replace(runs=allocation.runs, loss=allocation.loss)
    return Optimum(grid, support, proof, searched_from(grid))


def _between(region: Region, centres: Tensor, peaks: Tensor) -> Tensor:
    """Points on the way from each of the `centres` to its peak, which overshoots its optimum."""
    shares = centres.new_tensor([1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1])[:, None, None]
    peaks = peaks[: len(centres)]
    moved = same_levels(region, centres, peaks) & (centres != peaks).any(1)
    steps = centres[moved].lerp(peaks[moved], shares).flatten(0, 1)
    return steps[region.allows(steps)]
