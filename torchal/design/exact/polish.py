"""Moving the settings of an exact plan off the grid."""

import math

import torch
from torch import Tensor

from torchal.design.climb import climb
from torchal.design.exact.exchange import COST_ROUNDING, Rules, Terms, log_volume
from torchal.design.merging import merge_neighbours, same_levels, tidy
from torchal.design.objectives import transform
from torchal.design.problem import Cells, Problem
from torchal.design.regions import Region

_MAX_ROUNDS = 25


def polish(
    problem: Problem, region: Region, terms: Terms, rules: Rules, cells: Cells, counts: Tensor
) -> tuple[Cells, Tensor]:
    """Move each setting, with all its repeats, toward where it alone would do best."""
    # The rules forgive a rounding error in the cost; moving settings must not spend that.
    spent = float(counts @ cells.costs)
    budget = (
        math.inf if rules.budget is None else max(rules.budget * (1 - 2 * COST_ROUNDING), spent)
    )
    floor = rules.least_volume

    def loss_of(plan: tuple[Cells, Tensor]) -> float:
        cells, counts = plan
        if counts @ cells.costs > budget:
            return math.inf
        if floor is not None:
            volume = log_volume(terms.inverse_root(terms.lift(cells.factors), counts[None]))
            if (volume[: len(floor)] < floor).any():
                return math.inf
        return problem.loss(cells, counts)

    loss, previous = loss_of((cells, counts)), cells.points
    continuous = region.continuous.to(counts.device)
    for _ in range(_MAX_ROUNDS):
        points = cells.points
        peaks, heights = _best_moves(problem, region, terms, budget, cells, counts)
        alone = points.index_copy(0, heights.argmax()[None], peaks[heights.argmax()][None])
        trials = [peaks, alone]
        # Settings pull on each other, so shorter moves, and momentum along a valley, may do better.
        drift = points - previous if len(previous) == len(points) else 0 * points
        for share, momentum in ((0.7, 0), (0.5, 0), (0.25, 0), (1, 0.7), (0.7, 1), (0.7, 3)):
            steps = region.project(points.lerp(peaks, share) + momentum * drift * continuous)
            valid = region.allows(steps) & same_levels(region, points, peaks)
            trials.append(torch.where(valid[:, None], steps, points))
        previous = points
        plans = [(problem.cells(trial, strict=False), counts) for trial in trials]
        losses = [loss_of(plan) for plan in plans]
        gain = loss - min(losses)
        if gain > 1e-13:
            (cells, counts), loss = plans[losses.index(min(losses))], min(losses)
        for reach in (0.1, 0.01):
            group, means = merge_neighbours(problem, region, cells, counts, reach)
            if len(means) < len(counts):
                merged = problem.cells(means, strict=False), group.bincount(counts)
                if (merged_loss := loss_of(merged)) < loss + 1e-12:
                    (cells, counts), loss, gain = merged, merged_loss, math.inf
        if not gain > 1e-11:
            break
    neat = problem.cells(tidy(problem, region, cells)), counts
    return neat if loss_of(neat) < loss + 1e-10 else (cells, counts)


def _best_moves(
    problem: Problem, region: Region, terms: Terms, budget: float, cells: Cells, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Where each setting would go if the others stayed, and minus the loss then."""
    factors = terms.lift(cells.factors)
    basis = terms.inverse_root(factors, counts[None])
    sizes, basis = terms.sizes(basis)[..., None], basis[:, 0]
    leaving = transform(factors, basis)
    rank = factors.shape[2]
    signs = counts.new_tensor([1] * rank + [-1] * rank)
    spare = budget - counts @ cells.costs

    def heights(proposals: Tensor, moving: Tensor) -> Tensor:
        new = problem.cells(proposals.flatten(0, 1), strict=False)
        entering = transform(terms.lift(new.factors), basis).unflatten(1, proposals.shape[:2])
        rows = torch.cat([entering, leaving[:, moving, None].expand_as(entering)], -2)
        rows = rows * counts[moving, None, None, None].sqrt()
        # Woodbury's identity for M + F'F - G'G, where M is the identity.
        core = rows @ rows.mT + signs.diag()
        sign, change = torch.linalg.slogdet(core)
        if terms.target is not None:
            seen = transform(rows.flatten(1, 2), (terms.target @ basis).mT).view(
                *core.shape[:-1], -1
            )
            reach = torch.linalg.solve_ex(core, seen @ seen.mT).result
            moved = sizes - reach.diagonal(dim1=-2, dim2=-1).sum(-1)
        else:
            moved = sizes + change
        extra = counts[moving, None] * (new.costs.view(len(moving), -1) - cells.costs[moving, None])
        barred = ((sign != signs.prod()) | (change < -2)).any(0) | (extra > spare)
        return -terms.loss(moved).masked_fill(barred, math.inf)

    return climb(heights, region, cells.points, 1e-13)
