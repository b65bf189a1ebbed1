"""The peaks of a design's sensitivity function on a region."""

import numpy as np
import torch
from torch import Tensor

from torchal.design.continuous.boundary import follow_ridges
from torchal.design.continuous.climb import Heights, climb
from torchal.design.problem import Problem
from torchal.design.spaces import Region
from torchal.design.weights.allocation import Sensitivity
from torchal.design.weights.solver import best_of_blocks

_ROUGH_SEARCHES, _EXACT_SEARCHES = 2048, 48
_ROUGH_NUMBERS = 2**23
"""A large model gets fewer rough searches, to keep their factors along each input to this many."""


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


def _heights(problem: Problem, sensitivity: Sensitivity) -> Heights:
    def heights(proposals: Tensor, _: Tensor) -> Tensor:
        cells = problem.cells(proposals.flatten(0, 1), strict=False)
        return sensitivity(cells).view(proposals.shape[:2])

    return heights
