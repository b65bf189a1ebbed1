"""Moving the settings of an exact plan off the grid."""

import math

import torch
from torch import Tensor

from torchal.design.continuous.ascent import ascend
from torchal.design.continuous.merging import merge_neighbours, same_levels, tidy
from torchal.design.continuous.projection import inward, retract
from torchal.design.exact.exchange import COST_ROUNDING, Rules, Terms, log_volume
from torchal.design.losses import transform
from torchal.design.problem import Cells, Problem
from torchal.design.spaces import Region

_MAX_ROUNDS = 25
_MEMORY = 5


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

    def best_of(trials: Tensor, counts: Tensor) -> tuple[Cells, float]:
        """The best of some placings, (T, K, inputs), of the settings, and its loss."""
        flat = problem.cells(trials.flatten(0, 1), strict=False)
        factors = flat.factors.unflatten(1, trials.shape[:2]).transpose(0, 1)
        stack = Cells(trials, factors, flat.costs.view(trials.shape[:2]))
        losses = problem.losses(problem.information(stack, counts)).mean(1)
        barred = (stack.costs @ counts > budget) | losses.isnan()
        if floor is not None:
            each = torch.block_diag(*counts.expand(len(trials), -1))
            volume = log_volume(terms.inverse_root(terms.lift(flat.factors), each))
            barred |= (volume[: len(floor)] < floor).any(0)
        loss, best = losses.masked_fill(barred, math.inf).min(0)
        return Cells(*(field[best] for field in stack)), float(loss)

    loss, gain = best_of(cells.points[None], counts)[1], 1e-3
    history: list[Tensor] = []
    for _ in range(_MAX_ROUNDS):
        # The settings' peaks move as the others do, so they are found only as well as that merits.
        tolerance = max(1e-13, 1e-2 * min(gain, 1e-3) / len(counts))
        peaks, heights = _best_moves(problem, region, terms, budget, cells, counts, tolerance)
        history = [*history[-_MEMORY:], torch.stack([cells.points, peaks])]
        moved, moved_loss = best_of(_trials(region, history, heights), counts)
        if (gain := loss - moved_loss) > 1e-13:
            cells, loss = moved, moved_loss
        for reach in (0.1, 0.01):
            group, means = merge_neighbours(problem, region, cells, counts, reach)
            if len(means) == len(counts):
                break
            merged, merged_loss = best_of(means[None], group.bincount(counts))
            if merged_loss < loss + 1e-12:
                cells, counts, loss = merged, group.bincount(counts), merged_loss
                gain, history = math.inf, []
        if not gain > 1e-11 and tolerance < 1e-11:
            break
    neat, neat_loss = best_of(tidy(problem, region, cells)[None], counts)
    return (neat if neat_loss < loss + 1e-10 else cells), counts


def _trials(region: Region, history: list[Tensor], heights: Tensor) -> Tensor:
    """Placings, (T, K, inputs), to try, given the recent settings, each with its peaks."""
    points, peaks = history[-1]
    alone = points.index_copy(0, heights.argmax()[None], peaks[heights.argmax()][None])
    # Settings pull on each other, so shorter moves, and momentum along a valley, may do better.
    pull, drift = peaks - points, points - history[-2:][0][0]
    shares = ((0.7, 0), (0.5, 0), (0.25, 0), (1, 0.7), (0.7, 1), (0.7, 3))
    moves = [share * pull + momentum * drift for share, momentum in shares]
    if len(history) > 1:
        # Anderson's extrapolation: the blend of the recent settings whose pulls nearly cancel.
        before, after = torch.stack(history).diff(dim=0).unbind(1)
        ranges = (region.high - region.low).clamp(min=1e-300).to(pull.device)
        changes = ((after - before) / ranges).flatten(1)
        blend = (pull / ranges).flatten() @ torch.linalg.pinv(changes, rtol=1e-6)
        leap = 0.7 * pull - torch.tensordot(blend, before.lerp(after, 0.7), 1)
        moves += [leap, leap / 2, -leap]
    offsets = torch.stack(moves, 1) * region.continuous.to(pull.device)
    steps = retract(region, inward(region, points)[:, None], region.move(points[:, None], offsets))
    steps = steps.where(same_levels(region, points, peaks)[:, None, None], points[:, None])
    return torch.cat([torch.stack([peaks, alone]), steps.transpose(0, 1)])


def _best_moves(
    problem: Problem,
    region: Region,
    terms: Terms,
    budget: float,
    cells: Cells,
    counts: Tensor,
    tolerance: float,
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

    return ascend(heights, region, cells.points, tolerance)
