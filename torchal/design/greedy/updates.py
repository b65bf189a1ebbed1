"""The covariance A = M^-1 and every candidate's moments, kept up to date as picks are made.

A pick changes them by low-rank terms. It costs one thin product with the candidates, which are
never rewritten.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchal.design.greedy.moments import pick_gains, squares, subtract_outer, subtract_symmetric
from torchal.numerics.chunks import slices, tile_size
from torchal.numerics.information import Information
from torchal.numerics.linalg import eigh, gram_root

_RIDGE = 1e-12
"""The share of the mean candidate's information that a singular start is lent."""


class Step(NamedTuple):
    pick: Tensor
    """(R, 1)"""
    directions: Tensor
    """(S, R, c or 2c, P): rows u, with A falling by each uu', then as many rows d for the trace."""
    shrinks: list[Tensor]
    """For each u, the row w, (S, R, 1, P), with W falling by uw'."""


@dataclass
class Selector:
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
    tile: int
    """How many candidates to multiply at a time."""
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
        is_root = fixed.shape[1] == fixed.shape[2] and not fixed.tril(-1).any()
        _, basis, null = Information.from_root(fixed if is_root else gram_root(fixed))
        singular = null.flatten(1).any(-1)
        blind_above = None
        if target is not None and target.shape[1] > target.shape[2]:
            target = gram_root(target)
        if singular.any():
            mean = gram_root(factors.flatten(1, 2).double()) / factors.shape[1] ** 0.5
            mean = mean * singular[:, None, None]
            joined = (torch.cat([fixed, mean * share**0.5], 1) for share in (_RIDGE, 1))
            basis, reference = (Information.of(rows).basis for rows in joined)
            if target is not None and trace:
                blind_above = _trace(target, reference) * 1e-4 / _RIDGE
        bases = [basis]
        if target is not None and not trace:
            subset = (target @ basis).mT
            for _ in range(2):  # The second pass restores what rounding took from the first.
                subset = subset @ Information.of(subset).basis
            bases.append(basis - basis @ subset @ subset.mT)
        closed = None if available is None else ~available.expand(len(fixed), -1)
        target = target if trace else None
        tile = tile_size(factors.device) // factors.shape[2:].numel()
        return cls(factors, torch.stack(bases), target, blind_above, closed, repeats, tile)

    def project(self, rows: Tensor, finish: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """`finish` of the candidates' products, (S, R, m, c, K), with `rows`, (S, R, m, P)."""
        _, count, rank, _ = self.factors.shape
        rows = rows.to(product_dtype(self.factors))
        for part in slices(count, self.tile):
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
        _, count, rank, size = self.factors.shape
        if self.target is None:
            return [self.project(self.basis.mT, squares)]
        seen = self.target @ self.basis
        if self.factors.dtype == torch.float64 or count * rank < 16 * size:
            return [self.project(rows, squares) for rows in (self.basis.mT, seen @ self.basis.mT)]
        # Where L is diagonal as well, one product gives both moments. Finding such axes squares
        # the condition number, in float64, which costs less than the factors' own rounding.
        spectrum, axes = eigh(seen.mT @ seen)
        weights = torch.cat([torch.ones_like(spectrum), spectrum.clamp(min=0)]).movedim(0, 1)

        def both(products: Tensor) -> Tensor:
            pairs = products[0, :, :, :, None] * products[0, :, :, None]
            return (weights.to(pairs.dtype) @ pairs.flatten(2)).unflatten(2, pairs.shape[2:])

        return [*self.project((self.basis @ axes).mT, both).movedim(1, 0).split(1)]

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

    def step(self, index: Tensor) -> Step:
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
        return Step(index, torch.cat(falls + partners, -2), shrinks)

    def apply(self, step: Step, products: Tensor) -> None:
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

    def among(self, kept: Tensor) -> Self:
        """An independent copy that sees only the candidates `kept`, (R, m), and never repairs."""
        along = kept[None, :, None, None]
        return replace(
            self,
            factors=_gather(self.factors, kept).to(product_dtype(self.factors)),
            basis=self.basis.clone(),
            closed=None if self.closed is None else self.closed.gather(1, kept),
            moments=[moment.take_along_dim(along, -1) for moment in self.moments],
            floors=[],
        )


def product_dtype(factors: Tensor) -> torch.dtype:
    """The type to multiply in: float32 only where it cannot turn into TF32 or bfloat16."""
    honest = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return factors.dtype if factors.device.type == "cpu" and honest else torch.float64


def _diagonal(moments: Tensor) -> Tensor:
    return moments.diagonal(dim1=2, dim2=3).mT


def _trace(target: Tensor, basis: Tensor) -> Tensor:
    return (target @ basis).square().sum((-2, -1))


def _gather(factors: Tensor, index: Tensor) -> Tensor:
    """Each replicate's own candidates, (R, m, c, P), for `index`, (R, m)."""
    if len(factors) == 1:
        return factors[0].index_select(0, index.flatten()).unflatten(0, index.shape)
    return factors[torch.arange(len(factors), device=index.device)[:, None], index]
