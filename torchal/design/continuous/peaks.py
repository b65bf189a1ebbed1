"""The peaks of a design's sensitivity function on a region."""

import math

import numpy as np
import torch
from torch import Tensor

from torchal.design.continuous.boundary import follow_ridges
from torchal.design.continuous.climb import Heights, climb
from torchal.design.problem import Problem
from torchal.design.spaces import Grid, Region
from torchal.design.weights.allocation import Allocation, Sensitivity
from torchal.design.weights.solver import best_of_blocks

_ROUGH_SEARCHES, _EXACT_SEARCHES = 2048, 48
_SWEEPS = 2
_ROUGH_NUMBERS = 2**23
"""A large model gets fewer rough searches, to keep their factors along each input to this many."""


class Bounds:
    """Each round's bound on the loss. A search can miss a peak, so all are held to later ones."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._rounds: list[tuple[Allocation, float]] = []

    def add(self, allocation: Allocation, top: float = 1.0) -> None:
        self._rounds.append((allocation, max(top, 1.0)))

    def gap_after(self, peaks: Tensor) -> float:
        """How far the latest round may be from the optimum, once these peaks are known."""
        if len(peaks):
            found = self._problem.cells(peaks, strict=False)
            self._rounds = [
                (each, max(top, float(each.sensitivity(found).max()))) for each, top in self._rounds
            ]
        return max(self._rounds[-1][0].loss - self.best().bound, 0.0)

    def best(self) -> Allocation:
        held = (each._replace(bound=each.bound - math.log(top)) for each, top in self._rounds)
        return max(held, key=lambda each: each.bound)


def peaks_from(
    problem: Problem, region: Region, origins: Tensor, sensitivity: Sensitivity
) -> tuple[Tensor, Tensor]:
    """Where a search from each of the `origins` ends, and its height."""
    heights = _heights(problem, sensitivity)
    peaks, tops = climb(heights, region, origins, 1e-14)
    (high,) = torch.where(tops > 0.9)
    if region.constraint is not None and len(region.directions()) > 1 and len(high):
        peaks[high], tops[high] = follow_ridges(heights, region, peaks[high], 1e-13)
    return peaks, tops


def peaks_anywhere(problem: Problem, region: Region, sensitivity: Sensitivity, seed: int) -> Tensor:
    """The peaks near 1 or above that many rough searches find. The highest are made exact.

    With several inputs, most peaks lie on the region's edges, which a grid hardly covers. Rows that
    are pushed out from the centre land there.
    """
    inputs = int(region.continuous.sum())
    size = inputs * problem.theta.numel() * problem.model.output_count
    searches = max(min(_ROUGH_SEARCHES, 2 ** (inputs + 5), _ROUGH_NUMBERS // size), _EXACT_SEARCHES)
    rows = region.sample(8 * searches)
    draws = torch.from_numpy(np.random.default_rng(seed).random((len(rows), 1)))
    push = draws * inputs * region.continuous
    pushed = region.project(rows + push * (rows - rows.mean(0)))
    rows = pushed.where(region.allows(pushed)[:, None], rows).to(problem.model.device)
    if len(rows) == 0:
        return rows
    scores = sensitivity(problem.cells(rows, strict=False)).nan_to_num(0.0)
    origins = rows[best_of_blocks(scores[None], searches)[0]]
    peaks, tops = climb(_heights(problem, sensitivity), region, origins, 1e-4)
    highest = tops.topk(min(_EXACT_SEARCHES, len(tops))).indices
    peaks[highest], tops[highest] = peaks_from(problem, region, peaks[highest], sensitivity)
    return peaks[tops > 0.9]


def peaks_by_factor(
    problem: Problem, region: Grid, origins: Tensor, sensitivity: Sensitivity, tolerance: float
) -> Tensor:
    """Where searches end that set one factor at a time to its best landmark, and then climb."""
    heights, points = _heights(problem, sensitivity), origins.clone()
    each = torch.arange(len(points), device=points.device)
    tops = heights(points[:, None], each)[:, 0]
    for column, values in _SWEEPS * list(enumerate(region.landmarks())):
        proposals = points[:, None].repeat(1, len(values), 1)
        proposals[..., column] = values.to(points.device)
        found, best = heights(proposals, each).nan_to_num(0.0).max(1)
        points = proposals[each, best].where((found > tops)[:, None], points)
        tops = found.maximum(tops)
    return points if region.is_listed else climb(heights, region, points, tolerance)[0]


def _heights(problem: Problem, sensitivity: Sensitivity) -> Heights:
    def heights(proposals: Tensor, _: Tensor) -> Tensor:
        cells = problem.cells(proposals.flatten(0, 1), strict=False)
        return sensitivity(cells).view(proposals.shape[:2])

    return heights
