"""The peaks of a design's sensitivity function on a region."""

import math

import torch
from torch import Tensor

from torchal.design.continuous.ascent import Heights, ascend
from torchal.design.continuous.merging import distinguishable
from torchal.design.continuous.projection import inward, projected, retract
from torchal.design.problem import Cells, Problem
from torchal.design.spaces import Region
from torchal.design.weights.allocation import Allocation, Sensitivity
from torchal.design.weights.solver import best_of_blocks
from torchal.numerics.samplers import sobol

_SEARCHES, _MOST_SEARCHES = 48, 2048
_SEARCH_NUMBERS = 2**23
"""A large model gets fewer searches, to keep their factors along each input to this many."""
_REDRAWN = 0.4
_RIVAL = 0.95
"""A peak so high may pass 1 as the design changes."""


class Bounds:
    """Each round's bound on the loss. A search can miss a peak, so all are held to later ones."""

    def __init__(self) -> None:
        self._rounds: list[tuple[Allocation, float]] = []

    def add(self, allocation: Allocation, top: float = 1.0) -> None:
        self._rounds.append((allocation, max(top, 1.0)))

    def gap_after(self, peaks: Cells) -> float:
        """How far the latest round may be from the optimum, once these peaks are known."""
        if len(peaks.points):
            self._rounds = [
                (each, max(top, float(each.sensitivity(peaks).max()))) for each, top in self._rounds
            ]
        return max(self._rounds[-1][0].loss - self.best().bound, 0.0)

    def best(self) -> Allocation:
        held = (each._replace(bound=each.bound - math.log(top)) for each, top in self._rounds)
        return max(held, key=lambda each: each.bound)


def searched_from(grid: Cells) -> str:
    return (
        f"a grid of {len(grid.points):,} points, and the peaks found by local searches from it "
        "and from the support; a peak narrower than the grid could have been missed"
    )


def heights_of(problem: Problem, sensitivity: Sensitivity) -> Heights:
    def heights(proposals: Tensor, _: Tensor) -> Tensor:
        cells = problem.cells(proposals.flatten(0, 1), strict=False)
        return sensitivity(cells).view(proposals.shape[:2])

    return heights


def peaks_from(
    problem: Problem, region: Region, sensitivity: Sensitivity, origins: Tensor, tolerance: float
) -> tuple[Tensor, Cells]:
    """Where a search from each of the `origins` ends, and the different ones that are high."""
    peaks, tops = ascend(heights_of(problem, sensitivity), region, origins, tolerance, goal=1)
    is_high = tops >= tops.max().clamp(max=_RIVAL)
    high = problem.cells(peaks[is_high])
    return peaks, high.take(distinguishable(problem, region, high, tops[is_high]))


def explore(
    problem: Problem,
    region: Region,
    sensitivity: Sensitivity,
    grid: Cells,
    support: Tensor,
    seed: int,
    effort: float,
) -> Tensor:
    """Where to look for more peaks: the best of the grid or, if that is coarse, where many rough
    searches end. Peaks tend to share most inputs with others, so half start near the `support`.
    """
    scores, inputs = sensitivity(grid), len(region.axes)
    spread = best_of_blocks(scores[None], _SEARCHES)[0]
    origins = grid.points[spread[scores[spread] >= 0.3 * scores.max()]]
    if problem.model.is_looped or inputs <= (2 if region.constraint is None else 1):
        return origins
    affordable = _SEARCH_NUMBERS // (inputs * grid.factors[:, 0].numel())
    count = max(int(effort * min(_MOST_SEARCHES, 2 ** (inputs + 6), affordable)), _SEARCHES)
    parents = (support, grid.points)
    origins = torch.cat([origins, *(redrawn(region, rows, count // 2, seed) for rows in parents)])
    return peaks_from(problem, region, sensitivity, origins, 1e-4)[1].points


def redrawn(region: Region, parents: Tensor, count: int, seed: int) -> Tensor:
    """Some of the `parents` with a few inputs drawn afresh, so widely that most rows end up on the
    region's faces and edges, where most peaks lie.
    """
    width = len(region.low)
    picks, places, dice = sobol(count, 1 + 2 * width, seed).split([1, width, width], 1)
    rows = parents.cpu()[(picks[:, 0] * len(parents)).long()]
    moves = (region.low.lerp(region.high, 2 * places - 0.5) - rows) * (dice < _REDRAWN)
    inside, aims = inward(region, rows), moves @ region.ruler
    steps = projected(region, rows, inside, aims, torch.ones_like(aims), region.room(rows))
    return retract(region, inside, region.settled(rows + steps @ region.axes)).to(parents.device)
