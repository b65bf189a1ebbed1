"""Certified optimal weights over cells, for a batch of problems.

Long lists of cells are handled by column generation: solve on a short working set, scan every cell
for the equivalence theorem's bound, and let the worst violators in.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchal.design.losses import MatrixCriterion, over_scenarios, squared_lengths, transform
from torchal.design.weights.interior_point import interior_point
from torchal.design.weights.problem import Frame, inverse, loss_offset
from torchal.design.weights.pruning import prune, unite_twins
from torchal.numerics.chunks import tile_size
from torchal.numerics.information import Information, compress
from torchal.numerics.samplers import golden

_MAX_ROUNDS = 100
_SHORT_LIST = 40


class OptimalWeights(NamedTuple):
    weights: Tensor
    """(R, K), or (R, K + 1) with the extra cell last. Cells the optimum omits get exactly 0."""
    value: Tensor
    """(R,): tr(L M^-1) or log det M, averaged over scenarios (geometrically for the trace).
    It is infinitely bad if no weights can estimate the target."""
    efficiency: Tensor
    """(R,): a proved lower bound on the efficiency of these weights."""
    loss: Tensor
    """(R,): the value as a loss; see `losses`."""
    lens: Tensor
    """(R, S, P, rows). The mean over scenarios of |F lens|^2 is a cell's sensitivity, scaled so
    that the largest here is 1. If other cells reach s > 1, efficiency / s holds for them too."""


def optimal_weights(
    cells: Tensor,
    criterion: MatrixCriterion,
    *,
    fixed: Tensor | None = None,
    extra: Tensor | None = None,
    start: Tensor | None = None,
    tolerance: float = 1e-9,
) -> OptimalWeights:
    """Weights w on the simplex that are best for M = fixed'fixed + sum_k w_k F_k'F_k.

    `cells` holds the factors F_k, (R, K, m, P). `extra`, (R, rows, P), is one more cell, of any
    rank. `fixed` is (R, rows, P). Any R may be 1. With cells of shape (R, S, K, m, P), and the
    same second axis on the rest, the log of the criterion is averaged over S scenarios. `start`
    holds the answer to a similar problem, which saves time on a long list.

    Directions that nothing sees are projected out. A problem with NaN in it gets equal weights and
    a NaN value, and does not affect the others.
    """
    parts = [cells, extra, fixed, criterion.target]
    if cells.ndim == 4:
        parts = [None if part is None else part[:, None] for part in parts]
    batch = [max(part.shape[axis] for part in parts if part is not None) for axis in (0, 1)]
    nothing = cells.new_zeros(1, 1, 0, cells.shape[-1])
    filled = [nothing if part is None else part for part in parts]
    # Chunks that stay in a processor's cache run faster, and bound the memory.
    size = max(1, tile_size(cells.device) // (batch[1] * math.prod(cells.shape[-3:])))
    chunks = [part.expand(*batch, *part.shape[2:]).split(size) for part in filled]
    starts = [None] * len(chunks[0]) if start is None else start.split(size)
    results = [_solve(criterion, tolerance, *chunk) for chunk in zip(*chunks, starts, strict=True)]
    return OptimalWeights(*map(torch.cat, zip(*results, strict=True)))


class _Candidates(NamedTuple):
    """Whitened problems. The extra cell is kept apart, so that only working sets are padded."""

    frame: Frame
    extra: Tensor

    def take(self, rows: Tensor) -> "_Candidates":
        return _Candidates(self.frame.take(rows), self.extra[rows])

    def working_set(self, chosen: Tensor) -> Frame:
        cells = self.frame.cells
        count, rank = cells.shape[2:4]
        rows = torch.arange(len(chosen), device=chosen.device)[:, None]
        picked = cells[rows, :, chosen.clamp(max=count - 1)].transpose(1, 2)
        if height := self.extra.shape[-2]:
            picked = torch.where(
                (chosen == count)[:, None, :, None, None],
                pad(self.extra, (0, 0, 0, max(rank - height, 0)))[:, :, None],
                pad(picked, (0, 0, 0, max(height - rank, 0))),
            )
        return self.frame._replace(cells=picked)

    def sensitivities(self, lens: Tensor) -> Tensor:
        cells = self.frame.cells
        size = max(1, tile_size(cells.device) // 4 // cells[0, :, 0].numel())
        groups = [*cells.split(size, 2), *([self.extra[:, :, None]] if self.extra.numel() else [])]
        return torch.cat([over_scenarios(squared_lengths(transform(g, lens))) for g in groups], -1)


@torch.inference_mode()  # small problems spend their time in dispatch, and this cuts it
def _solve(
    criterion: MatrixCriterion,
    tolerance: float,
    cells: Tensor,
    extra: Tensor,
    fixed: Tensor,
    target: Tensor,
    start: Tensor | None,
) -> OptimalWeights:
    cells, extra, fixed, target = map(compress, (cells, extra, fixed, target))
    share = (cells.shape[2] + bool(extra.numel())) ** -0.5
    equal = Information.of(compress(cells.flatten(2, 3)) * share, extra * share, fixed)
    candidates = _Candidates(Frame.of(equal, cells, fixed, target), extra @ equal.basis)
    weights, loss, bound, lens = _generate_columns(candidates, criterion, tolerance, start)
    efficiency = (bound - over_scenarios(loss)).exp().clamp(max=1).nan_to_num(0.0)
    loss = loss + loss_offset(equal, criterion, target)
    value = criterion.value(loss, equal.rank)
    usable = weights.sum(-1, keepdim=True).isfinite() & ~value.isnan()[:, None]
    weights = torch.where(usable, weights, 1 / weights.shape[-1])
    return OptimalWeights(weights, value, efficiency, loss.mean(1), equal.basis @ lens)


def _generate_columns(
    candidates: _Candidates, criterion: MatrixCriterion, tolerance: float, start: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Weights on all cells, each scenario's loss, a lower bound on their best mean, and a lens."""
    replicates, _, count, _, size = candidates.frame.cells.shape
    count += bool(candidates.extra.numel())
    rank = candidates.frame.rank
    rows = torch.arange(replicates, device=rank.device)
    all_weights, all_loss = rank.new_zeros(replicates, count), torch.empty_like(rank)
    all_bound = rank.new_full((replicates,), -math.inf)
    all_lens = candidates.frame.lens(criterion).clone()
    entering = max(8, 3 * size)
    short = count <= max(_SHORT_LIST, 2 * entering)
    if short:
        chosen = torch.arange(count, device=rank.device).expand(replicates, -1)
        weights = rank.new_full(chosen.shape, 1 / count)
    elif start is None:
        # On a grid, the blocks' best cells can all lie on one face, so scattered ones join them.
        scattered = (golden(entering, rank.device) * count).long().expand(replicates, -1)
        best = best_of_blocks(candidates.sensitivities(all_lens), entering)
        chosen = torch.cat([best, scattered], 1)
        weights = rank.new_full(chosen.shape, 1 / chosen.shape[1])
    else:
        weights, chosen = _largest(start)
    gap = rank.new_full((replicates,), 0.0 if short else 1.0)
    precision = torch.full_like(gap, 0.05)
    for round_ in range(_MAX_ROUNDS):
        frame = candidates.working_set(chosen)
        # Loose solves may drop a cell that is needed, so each round is tighter than the last.
        precision = torch.minimum(0.03 * gap, 0.7 * precision).clamp(min=0.25 * tolerance)
        weights, slack = interior_point(frame, criterion, weights, precision)
        basis = inverse(frame.root(weights))
        loss, whitened = frame.loss(criterion, basis), frame.times(basis)
        lens = basis @ whitened.lens(criterion)
        scores = candidates.sensitivities(lens)
        own = scores.gather(1, chosen)
        level = (weights * own).sum(-1)
        gap = scores.amax(-1) - level
        bound = over_scenarios(loss) - gap.log1p()
        # Dropping a cell raises its sensitivity by about twice its leverage, in proportion. It is
        # idle if that would not bring it straight back. At a singular optimum, cells can fade to 0
        # with their leverage intact: the bound needs those.
        leverage = weights * squared_lengths(whitened.cells).amax(1)
        fading = weights < slack
        negligible = (10 * precision[:, None]).clamp(1e-3, 0.1)  # a loose solve leaves more behind
        idle = fading & (leverage < negligible) & (2 * leverage * own < slack)
        inner_gap = (own * (weights > 0)).amax(-1) - level
        stalled = (inner_gap >= gap) & (precision < tolerance) | (round_ == _MAX_ROUNDS - 1)
        finished = ~(gap > 0.5 * tolerance) | stalled | short
        (done,), (unfinished,) = torch.where(finished), torch.where(~finished)
        if len(done):
            limit = torch.maximum(bound + tolerance, over_scenarios(loss) + 0.5 * tolerance)[done]
            ending = frame.take(done), criterion, limit
            state = prune(*ending, tolerance, weights[done], loss[done], fading[done], idle[done])
            if not short:
                state = unite_twins(*ending, *state, whitened.cells[done], own[done])
            pruned, all_loss[rows[done]] = state
            all_weights.index_put_((rows[done, None], chosen[done]), pruned, accumulate=True)
            all_bound[rows[done]] = bound[done]
            all_lens[rows[done]] = lens[done] * (level + gap)[done, None, None, None].rsqrt()
        if len(unfinished) == 0:
            break
        weights = weights * ~idle
        if len(done):
            candidates = candidates.take(unfinished)
            kept = rows, chosen, weights, scores, level, gap, precision
            rows, chosen, weights, scores, level, gap, precision = (x[unfinished] for x in kept)
        chosen, weights = _admit(chosen, weights, scores - level[:, None], gap, entering)
    return all_weights, all_loss, all_bound, all_lens


def best_of_blocks(scores: Tensor, blocks: int) -> Tensor:
    """The best cell of each block. On a fine grid the best overall would all be neighbours."""
    width = -(-scores.shape[-1] // blocks)
    return torch.nn.functional.max_pool1d(
        scores[:, None], width, ceil_mode=True, return_indices=True
    )[1][:, 0]


def _admit(
    chosen: Tensor, weights: Tensor, excess: Tensor, gap: Tensor, entering: int
) -> tuple[Tensor, Tensor]:
    """The next working set, and a start on it. Rows with fewer cells are padded with weight 0."""
    excess = excess.scatter_add(1, chosen, torch.where(weights > 0, -math.inf, 0 * weights))
    spread = best_of_blocks(excess, entering)
    spread_excess = excess.gather(1, spread)
    worst_excess, worst = excess.scatter_(1, spread, -math.inf).topk(entering)
    new = (torch.cat([spread_excess, worst_excess], -1) > 0).to(weights.dtype)
    share = (0.3 * gap[:, None]).clamp(max=0.3) / new.sum(-1, keepdim=True).clamp(min=1)
    weights, order = _largest(torch.cat([weights, share * new], -1))
    return torch.cat([chosen, spread, worst], -1).gather(1, order), weights


def _largest(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's positive weights, scaled to sum to 1 and padded with zeros, and their places."""
    weights, places = weights.topk(int((weights > 0).sum(-1).max().clamp(min=1)))
    return weights / weights.sum(-1, keepdim=True), places
