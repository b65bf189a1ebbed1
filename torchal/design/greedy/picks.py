"""Greedy picks for the trace and determinant criteria, on Fisher factors.

Reading a long list once per pick would be bound by memory. So several picks are *drafted* on a
shortlist, one wide product serves them all, and they are kept for as long as each is the best of
the whole list. The picks are exactly those of plain greedy.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.design.greedy.updates import Selector, Step
from torchal.design.losses import MatrixCriterion, TraceCriterion
from torchal.numerics.chunks import slices, tile_size

_SHORTLIST = 1024
_MAX_DRAFT = 32


class Picks(NamedTuple):
    indices: Tensor
    """(R, n): candidates, in the order picked."""
    gains: Tensor
    """(R, n): each pick's fall in the trace or rise in the log determinant. It is huge while the
    information is singular."""


def greedy(
    factors: Tensor,
    criterion: MatrixCriterion,
    n: int,
    *,
    fixed: Tensor | None = None,
    repeats: bool = True,
    available: Tensor | None = None,
    progress: Callable[[], object] = lambda: None,
) -> Picks:
    """Add n candidates F_k, one at a time, each the best for M = fixed'fixed + sum of F_k'F_k.

    `factors` is (R, K, c, P), and may be float32. `fixed` and the criterion's target are
    (R, rows, P), and `available` is a mask, (R, K). Any R may be 1. Each pick calls `progress`.

    Until M can estimate the target, picks go by the determinant, which gets there soonest.
    Directions that nothing sees are projected out. A replicate with NaN in it gets valid indices
    and NaN gains, and does not affect the others.
    """
    _, count, rank, size = factors.shape
    if fixed is None:
        fixed = factors.new_zeros(1, 0, size, dtype=torch.float64)
    if available is None and not repeats:
        available = factors.new_ones(1, count, dtype=torch.bool)
    parts = factors, fixed, criterion.target, available
    replicates = max(len(part) for part in parts if part is not None)
    results = []
    for group in slices(replicates, tile_size(factors.device) // (4 * rank**2 * count + size**2)):
        state = Selector.start(
            _take(factors, group),
            _take(fixed, group).expand(group.stop - group.start, -1, -1),
            None if criterion.target is None else _take(criterion.target, group),
            None if available is None else _take(available, group),
            trace=isinstance(criterion, TraceCriterion),
            repeats=repeats,
        )
        results.append(_verified_picks(state, n, progress))
    return Picks(*map(torch.cat, zip(*results, strict=True)))


@torch.inference_mode()  # a pick is many small operations, and this cuts the cost of each
def _verified_picks(state: Selector, n: int, progress: Callable[[], object]) -> Picks:
    _, count, rank, size = state.factors.shape
    # A draft's products take at most a quarter of the memory that the candidates do.
    longest = min(_MAX_DRAFT, size // (8 * rank)) if count > 2 * _SHORTLIST else 1
    drafted: list[tuple[Step, Tensor]] = []
    # A small tensor kept from each pick would split the heap between the long rows of scores.
    gains = state.basis.new_empty(state.basis.shape[1], n)
    indices, streak = torch.empty_like(gains, dtype=torch.long), 2
    state.refresh()
    for made in range(n):
        scores, best, gain = state.best()
        if made and state.repair(gain):
            scores, best, gain = state.best()
        indices[:, made, None], gains[:, made, None] = best, gain
        progress()
        if (left := n - made - 1) == 0:
            break
        if not drafted or not drafted[0][0].pick.equal(best):
            drafted.clear()  # before the next draft takes as much memory again
            drafted += _draft(state, scores, best, min(max(longest, 1), 2 * streak, left))
            streak = 0
        state.apply(*drafted.pop(0))
        streak += 1
    return Picks(indices, gains)


def _draft(state: Selector, scores: Tensor, best: Tensor, length: int) -> list[tuple[Step, Tensor]]:
    """The step for `best`, and those that would follow if only the leaders could be picked.

    Each comes with its directions' products with all the candidates.
    """
    steps = [state.step(best)]
    if length > 1:
        kept = scores.topk(_SHORTLIST, sorted=False).indices.sort().values
        short = state.among(kept)
        step = steps[0]._replace(pick=(kept - best).abs().argmin(-1, keepdim=True))
        while len(steps) < length:
            short.apply(step, short.project(step.directions))
            step = short.step(short.best()[1])
            steps.append(step._replace(pick=kept.gather(1, step.pick)))
    products = state.project(torch.cat([step.directions for step in steps], -2))
    return list(zip(steps, products.chunk(length, 2), strict=True))


def _take(batch: Tensor, group: slice) -> Tensor:
    return batch if len(batch) == 1 else batch[group]
