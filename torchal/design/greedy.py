"""Greedy picks for the trace and determinant criteria, on Fisher factors.

A pick changes the covariance A = M^-1, and so every candidate's moments, by low-rank terms. It
costs one thin product with the candidates, which are never rewritten.

Reading a long list once per pick would be bound by memory. So several picks are *drafted* on a
shortlist, one wide product serves them all, and they are kept for as long as each is the best of
the whole list. The picks are exactly those of plain greedy.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchal.design.moments import pick_gains, squares, subtract_outer, subtract_symmetric
from torchal.design.objectives import MatrixCriterion, TraceCriterion
from torchal.numerics.chunks import slices, tile_size
from torchal.numerics.linalg import gram_root, whiten

_RIDGE = 1e-12
"""The share of the mean candidate's information that a singular start is lent."""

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
        state = _State.start(
            _take(factors, group),
            _take(fixed, group).expand(group.stop - group.start, -1, -1),
            None if criterion.target is None else _take(criterion.target, group),
            None if available is None else _take(available, group),
            trace=isinstance(criterion, TraceCriterion),
            repeats=repeats,
        )
        picks = []
        for pick in _verified_picks(state, n):
            picks.append(pick)
            progress()
        results.append([torch.cat(each, -1) for each in zip(*picks, strict=True)])
    return Picks(*map(torch.cat, zip(*results, strict=True)))


def _product_dtype(factors: Tensor) -> torch.dtype:
    """The type to multiply in: float32 only where it cannot turn into TF32 or bfloat16."""
    honest = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return factors.dtype if factors.device.type == "cpu" and honest else torch.float64


class _Step(NamedTuple):
    pick: Tensor
    """(R, 1)"""
    directions: Tensor
    """(S, R, c or 2c, P): rows u, with A falling by each uu', then as many rows d for the trace."""
    shrinks: list[Tensor]
    """For each u, the row w, (S, R, 1, P), with W falling by uw'."""


@dataclass
class _State:
    """R problems part of the way through.

    The leading axis S has length 1, or 2 for a subset of the parameters, whose log determinant is
    that of all of them less that of the rest. Candidates lie along the last axis.
    """

    factors: Tensor
    basis: Tensor
    """W, (S, R, P, P), with A = W W'."""
    target: Tensor | None
    """C, with L = C'C, for the trace alone."""
    blind_above: Tensor | None
    """(R,): a larger trace means that only the ridge sees the target."""
    closed: Tensor | None
    repeats: bool
    moments: list[Tensor] = field(default_factory=list)
    """V and, for the trace, N, each (S, R, c, c, K)."""
    floors: list[Tensor] = field(default_factory=list)
    """One for each moment's diagonal, set when it was last computed afresh."""

    @classmethod
    def start(
        cls,
        factors: Tensor,
        fixed: Tensor,
        target: Tensor | None,
        available: Tensor | None,
        *,
        trace: bool,
        repeats: bool,
    ) -> Self:
        basis, null = whiten(gram_root(fixed))
        singular = null.flatten(1).any(-1)
        blind_above = None
        if target is not None and target.shape[1] > target.shape[2]:
            target = gram_root(target)
        if singular.any():
            mean = gram_root(factors.flatten(1, 2).double()) / factors.shape[1] ** 0.5
            mean = mean * singular[:, None, None]
            joined = (torch.cat([fixed, mean * share**0.5], 1) for share in (_RIDGE, 1))
            basis, reference = (whiten(gram_root(rows)).basis for rows in joined)
            if target is not None and trace:
                blind_above = _trace(target, reference) * 1e-4 / _RIDGE
        bases = [basis]
        if target is not None and not trace:
            subset = (target @ basis).mT
            for _ in range(2):  # The second pass restores what rounding took from the first.
                subset = subset @ whiten(gram_root(subset)).basis
            bases.append(basis - basis @ subset @ subset.mT)
        closed = None if available is None else ~available.expand(len(fixed), -1)
        target = target if trace else None
        return cls(factors, torch.stack(bases), target, blind_above, closed, repeats)

    def project(self, rows: Tensor, finish: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """`finish` of the candidates' products, (S, R, m, c, K), with `rows`, (S, R, m, P)."""
        _, count, rank, size = self.factors.shape
        rows = rows.to(_product_dtype(self.factors))
        for part in slices(count, tile_size(rows.device) // (rank * size)):
            tile = self.factors[:, part].flatten(1, 2).to(rows.dtype).squeeze(0)
            result = finish((rows @ tile.mT).unflatten(-1, (-1, rank)).mT.contiguous())
            if result.shape[-1] == count:
                return result
            if part.start == 0:
                # Small results kept among the large tiles would fragment the heap by gigabytes.
                results = result.new_empty(*result.shape[:-1], count)
            results[..., part] = result
        return results

    def fresh_moments(self) -> list[Tensor]:
        maps = [self.basis.mT]
        if self.target is not None:
            maps.append(self.target @ self.basis @ self.basis.mT)
        return [self.project(rows, squares) for rows in maps]

    def refresh(self) -> None:
        self.moments = self.fresh_moments()
        self.floors = self.floors_of(self.moments)

    def floors_of(self, moments: list[Tensor]) -> list[Tensor]:
        """(S, R, c, K): a moment that has shrunk to its floor has lost half its digits."""
        share = torch.finfo(self.factors.dtype).eps ** 0.5
        return [share * _diagonal(moment) for moment in moments]

    def repair(self, gain: Tensor) -> bool:
        """Recompute any moments whose errors could matter beside the best `gain`, (R, 1)."""
        floor = self.floors[0]
        if self.target is not None:
            floor = torch.maximum(floor, self.floors[1] / gain.abs()[:, None])
        variance = _diagonal(self.moments[0])
        if not ((floor - variance).amax((0, 2, 3)) > 1).any():
            return False
        # Those that are nearly as worn go too, or they would trickle in a few at every pick.
        (worn,) = torch.where((10 * floor - variance > 1).flatten(0, 2).any(0))
        if 4 * len(worn) > self.factors.shape[1]:
            self.refresh()
        else:
            moments = replace(self, factors=self.factors[:, worn]).fresh_moments()
            fresh = moments + self.floors_of(moments)
            for old, new in zip(self.moments + self.floors, fresh, strict=True):
                old[..., worn] = new
        return True

    def best(self) -> tuple[Tensor, Tensor, Tensor]:
        """What to maximise, (R, K), and the candidate that does so and its gain, (R, 1)."""
        gains = pick_gains(*self.moments)
        scores = gains = gains[0] if len(gains) == 1 else gains[0] - gains[1]
        if self.blind_above is not None and self.target is not None:
            blind = _trace(self.target, self.basis[0]) > self.blind_above
            if blind.any():
                scores = torch.where(blind[:, None], pick_gains(self.moments[0])[0], gains)
            else:
                self.blind_above = None
        if self.closed is not None:
            scores = scores.masked_fill(self.closed, -math.inf)
        best = scores.max(-1, keepdim=True).indices
        return scores, best, gains.gather(1, best)

    def step(self, index: Tensor) -> _Step:
        """Potter's square-root update, one row of the pick at a time: A stays positive."""
        basis = self.basis
        falls: list[Tensor] = []
        partners: list[Tensor] = []
        shrinks: list[Tensor] = []
        for row in _gather(self.factors, index)[:, 0].double().split(1, 1):
            if falls:
                basis = basis.addcmul(falls[-1].mT, shrinks[-1], value=-1)
            whitened = row @ basis
            length = (whitened.square().sum(-1, keepdim=True) + 1).sqrt()
            fall = whitened @ basis.mT / length
            falls.append(fall)
            shrinks.append(whitened / (1 + length))
            if self.target is not None:
                seen = fall @ self.target.mT
                half = 0.5 * seen.square().sum(-1, keepdim=True)
                partners.append(seen @ self.target @ basis @ basis.mT - half * fall)
        return _Step(index, torch.cat(falls + partners, -2), shrinks)

    def apply(self, step: _Step, products: Tensor) -> None:
        """Make the pick, given its directions' products with the candidates."""
        rank = self.factors.shape[2]
        for row, shrink in enumerate(step.shrinks):
            self.basis.addcmul_(step.directions[:, :, row, :, None], shrink, value=-1)
            fall = products[:, :, row]
            subtract_outer(self.moments[0], fall, fall)
            if self.target is not None:
                subtract_symmetric(self.moments[1], fall, products[:, :, rank + row])
        if self.closed is not None and not self.repeats:
            self.closed.scatter_(1, step.pick, True)
            for floor in self.floors:
                floor.scatter_(-1, step.pick[:, None].expand(*floor.shape[:-1], 1), -math.inf)

    def draft(self, scores: Tensor, best: Tensor, length: int) -> Iterator[tuple[_Step, Tensor]]:
        """Likely next steps, from `best` on, and their products with all the candidates."""
        steps = self.rehearse(scores, best, length)
        products = self.project(torch.cat([step.directions for step in steps], -2))
        return zip(steps, products.chunk(length, 2), strict=True)

    def rehearse(self, scores: Tensor, best: Tensor, length: int) -> list[_Step]:
        """The step for `best`, and those that would follow if only the leaders could be picked."""
        steps = [self.step(best)]
        if length == 1:
            return steps
        kept = scores.topk(_SHORTLIST, sorted=False).indices.sort().values
        along = kept[None, :, None, None]
        short = replace(
            self,
            factors=_gather(self.factors, kept),
            basis=self.basis.clone(),
            closed=None if self.closed is None else self.closed.gather(1, kept),
            moments=[moment.take_along_dim(along, -1) for moment in self.moments],
            floors=[],
        )
        step = steps[0]._replace(pick=(kept - best).abs().argmin(-1, keepdim=True))
        while len(steps) < length:
            short.apply(step, short.project(step.directions))
            step = short.step(short.best()[1])
            steps.append(step._replace(pick=kept.gather(1, step.pick)))
        return steps


def _verified_picks(state: _State, n: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each pick's index and gain, (R, 1)."""
    _, count, rank, size = state.factors.shape
    # A draft's products take at most a quarter of the memory that the candidates do.
    longest = min(_MAX_DRAFT, size // (8 * rank)) if count > 2 * _SHORTLIST else 1
    drafted: list[tuple[_Step, Tensor]] = []
    streak = 2
    state.refresh()
    for left in range(n, 0, -1):
        scores, best, gain = state.best()
        if left < n and state.repair(gain):
            scores, best, gain = state.best()
        yield best, gain.double()
        if left == 1:
            return
        if not drafted or not drafted[0][0].pick.equal(best):
            drafted.clear()  # before the next draft takes as much memory again
            drafted += state.draft(scores, best, min(max(longest, 1), 2 * streak, left - 1))
            streak = 0
        state.apply(*drafted.pop(0))
        streak += 1


def _diagonal(moments: Tensor) -> Tensor:
    return moments.diagonal(dim1=2, dim2=3).mT


def _trace(target: Tensor, basis: Tensor) -> Tensor:
    return (target @ basis).square().sum((-2, -1))


def _take(batch: Tensor, group: slice) -> Tensor:
    return batch if len(batch) == 1 else batch[group]


def _gather(factors: Tensor, index: Tensor) -> Tensor:
    """Each replicate's own candidates, (R, m, c, P), for `index`, (R, m)."""
    return factors[torch.arange(len(factors), device=index.device)[:, None], index]
