"""Many plans at once, each improved by taking one run out and choosing what to put in its place."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchal.design.exact.spacing import crowded
from torchal.design.greedy.moments import pick_gains, squares, subtract_outer, subtract_symmetric
from torchal.design.losses import TraceCriterion, transform
from torchal.design.problem import Problem
from torchal.design.weights.problem import Frame, inverse
from torchal.models.arrays import Device
from torchal.numerics.information import compress, root_of
from torchal.numerics.linalg import identity_like

COST_ROUNDING = 1e-12
"""The share by which a plan may pass its budget, so that 0.3 buys three runs at 0.1."""

RIDGE = 1e-7
"""What a singular plan is lent during the search, in runs spread over the whole space."""

_LEAST_PIVOT = 1e-8
"""What is left of a run that a plan cannot do without, so that the rest can still be inverted."""


class Terms(NamedTuple):
    """A loss as a weighted sum of S terms, each -log det M or log tr(C M^-1 C'), whitened."""

    basis: Tensor
    """(S, P, P)"""
    fixed: Tensor
    """(S, P, P)"""
    target: Tensor | None
    """(S, rows, P), for traces."""
    weights: Tensor
    """(S,)"""

    @classmethod
    def of(cls, problem: Problem, ridge: float = 0.0, *, determinant: bool = False) -> "Terms":
        """The problem's criterion, or else the determinant, with `ridge` runs spread evenly."""
        reference, identity = problem.reference, identity_like(problem.fixed)
        basis = reference.basis
        frame = Frame.of(reference, basis[:, None, :0], problem.fixed, compress(problem.target))
        fixed = root_of(torch.cat([frame.fixed, ridge**0.5 * identity.expand_as(basis)], 1))
        share = torch.full_like(frame.rank, 1 / len(basis))
        if determinant or problem.matrix.target is None:
            return cls(basis, fixed, None, share / frame.rank)
        if isinstance(problem.matrix, TraceCriterion):
            return cls(basis, fixed, frame.target, share)
        # A subset's log determinant is that of all the parameters, less that of the others.
        count = frame.target.shape[1]
        subset = frame.lens(problem.matrix) * count**0.5
        others = identity - subset @ subset.mT
        fixed = torch.cat([fixed, root_of(torch.cat([fixed @ others, subset.mT], 1))])
        return cls(
            torch.cat([basis, basis @ others]), fixed, None, torch.cat([share, -share]) / count
        )

    def to(self, device: Device) -> "Terms":
        return self._replace(**_moved(self._asdict(), device))

    def lift(self, factors: Tensor) -> Tensor:
        """A problem's factors, (scenarios, K, c, P), as each term sees them."""
        copies = len(self.basis) // len(factors)
        return transform(factors if copies == 1 else torch.cat([factors] * copies), self.basis)

    def inverse_root(self, factors: Tensor, counts: Tensor) -> Tensor:
        """W, (S, B, P, P), with W W' = M^-1 for plans with these `counts`, (B, K), of runs."""
        counts, used = counts.topk(int(counts.count_nonzero(1).max()), sorted=False)
        rows = (factors[:, used] * counts.sqrt()[..., None, None]).flatten(2, 3)
        fixed = self.fixed[:, None].expand(-1, len(counts), -1, -1)
        return inverse(root_of(torch.cat([rows, fixed], 2)))

    def sizes(self, inverse_root: Tensor) -> Tensor:
        """Each term's log determinant or trace, (S, B)."""
        if self.target is None:
            return log_volume(inverse_root)
        return (self.target[:, None] @ inverse_root).square().sum((-2, -1))

    def loss(self, sizes: Tensor) -> Tensor:
        """The weighted sum over the first axis."""
        if self.target is None:
            weights, terms = -self.weights, sizes
        else:
            weights, terms = self.weights, sizes.clamp(min=1e-300).log()
        return terms[0] * weights if len(terms) == 1 else torch.tensordot(weights, terms, 1)


def _moved(fields: dict[str, Any], device: Device) -> dict[str, Any]:
    return {name: each.to(device) for name, each in fields.items() if isinstance(each, Tensor)}


def log_volume(inverse_root: Tensor) -> Tensor:
    return -2 * inverse_root.diagonal(dim1=-2, dim2=-1).log().sum(-1)


@dataclass(frozen=True)
class Rules:
    """What a plan on K candidates must respect."""

    repeats: bool
    taken: Tensor
    """(K,): 1 for each candidate that a given run has used."""
    missing: int
    """How many different candidates, none of them taken, the plan must use."""
    costs: Tensor
    budget: float | None
    has_blank: bool
    """Whether the last candidate stands for no run at all, so that the number of runs can vary."""
    least_volume: Tensor | None = None
    """(scenarios, 1): a floor under log det M, for a criterion that would gladly let it fall."""
    places: Tensor | None = None
    """(K,): where each candidate lies on a line, along which runs must be 1 or more apart."""

    def to(self, device: Device) -> "Rules":
        return replace(self, **_moved(vars(self), device))

    def among(self, chosen: Tensor) -> "Rules":
        places = None if self.places is None else self.places[chosen]
        return replace(self, taken=self.taken[chosen], costs=self.costs[chosen], places=places)

    def closed(self, counts: Tensor) -> Tensor | None:
        """The candidates, (B, K), that may not join plans with these counts."""
        closed = None
        if not self.repeats or self.missing > 0:
            closed = counts + self.taken > 0
            if self.has_blank:
                closed[:, -1] = True
            settings = closed.sum(1, keepdim=True) - int(self.has_blank)
            short = settings < self.missing + self.taken.sum()
            if self.repeats:
                closed &= short
            elif self.has_blank:
                closed[:, -1:] = short
        if self.budget is not None:
            dear = self.costs > (self.budget - counts @ self.costs)[:, None]
            closed = dear if closed is None else closed | dear
        if self.places is not None:
            near = crowded(self.places, self.places[counts.topk(int(counts[0].sum())).indices])
            closed = near if closed is None else closed | near
        return closed


class _Change(NamedTuple):
    covariance: Tensor
    sizes: Tensor
    directions: Tensor
    """(S, B, c or 2c, P): rows whose products with the candidates update their moments."""
    pivot: Tensor
    """(S, B): the factor by which the determinant changes."""
    sign: int


class Chains:
    """B plans, as `runs`, (B, n), that index the candidates' `factors`, (S, K, c, P).

    Every candidate's moments are kept up to date by low-rank changes; see `moments`.
    """

    def __init__(self, terms: Terms, factors: Tensor, rules: Rules, runs: Tensor) -> None:
        self.terms, self.factors, self.rules, self.runs = terms, factors, rules, runs.clone()
        self._columns = factors.permute(0, 3, 2, 1).flatten(2).contiguous()
        self._metric = None if terms.target is None else terms.target.mT @ terms.target
        ones = torch.ones_like(runs, dtype=factors.dtype)
        self.counts = factors.new_zeros(len(runs), factors.shape[1]).scatter_add_(1, runs, ones)
        self._one = ones[:, :1]
        self.refresh()

    @property
    def loss(self) -> Tensor:
        return self.terms.loss(self._sizes)

    def refresh(self) -> None:
        """Compute everything afresh, before rounding errors add up."""
        basis = self.terms.inverse_root(self.factors, self.counts)
        self._covariance, self._sizes = basis @ basis.mT, self.terms.sizes(basis)
        self._volume = log_volume(basis)
        maps = [basis.mT]
        if self.terms.target is not None:
            maps.append(self.terms.target[:, None] @ self._covariance)
        self._moments = [squares(self._project(rows)) for rows in maps]

    def leverage(self) -> float:
        """How many parameters' worth of the information an average run holds."""
        traces = self._moments[0][0].diagonal(dim1=1, dim2=2).sum(-1)
        runs = self.counts[:, :-1] if self.rules.has_blank else self.counts
        return float((traces * self.counts).sum() / runs.sum().clamp(min=1))

    def exchange(self, slots: Tensor, handicap: Tensor | None = None) -> None:
        """Refill each plan's slot, (B, 1), with the candidate of least loss plus `handicap`."""
        leaving = self.runs.gather(1, slots)
        self.counts.scatter_add_(1, leaving, -self._one)
        removal = self._change(leaving, -1)
        # Removing a run that a plan relies on blows the moments up, and costs their precision.
        is_fragile = bool(removal.pivot.amin() < 1e-2)
        before = self._covariance, self._sizes, self._volume, self._moments
        self._moments = (
            [moment.clone() for moment in self._moments] if is_fragile else self._moments
        )
        self._apply(removal)
        gains = pick_gains(*self._moments)
        sizes = self._sizes[..., None]
        scores = self.terms.loss(sizes + gains if self._metric is None else sizes - gains)
        if (floor := self.rules.least_volume) is not None:
            growth = pick_gains(self._moments[0])
            collapsing = (self._volume[..., None] + growth)[: len(floor)] < floor[..., None]
            if is_fragile:  # what would be left of the direction may be only the least pivot
                kept = growth - pick_gains(before[-1][0]) + removal.pivot.log()[..., None]
                collapsing |= kept[: len(floor)] < math.log(100 * _LEAST_PIVOT)
            scores.masked_fill_(collapsing.any(0), math.inf)
        # The run that left may always come back, and does unless another is clearly better.
        staying = scores.gather(1, leaving) - (1e-7 if is_fragile else 1e-12)
        if (closed := self.rules.closed(self.counts)) is not None:
            scores.masked_fill_(closed, math.inf)
        scores.scatter_(1, leaving, staying)
        entering = (scores if handicap is None else scores.add_(handicap)).min(1, True).indices
        self.counts.scatter_add_(1, entering, self._one)
        self.runs.scatter_(1, slots, entering)
        if not is_fragile:
            self._apply(self._change(entering, 1))
            return
        self._covariance, self._sizes, self._volume, self._moments = before
        self._apply(addition := self._change(entering, 1))
        self._apply(removal := self._change(leaving, -1))
        if not (addition.pivot / removal.pivot).amax() < 1e4:
            self.refresh()

    def _change(self, candidates: Tensor, sign: int) -> _Change:
        """The effect of adding (sign 1) or removing (sign -1) one candidate in each plan."""
        covariance, sizes, pivots = self._covariance, self._sizes, []
        falls, partners = [], []
        for row in self.factors[:, candidates[:, 0]].split(1, 2):
            image = row @ covariance
            pivot = (1 + sign * (image * row).sum(-1, keepdim=True)).clamp(min=_LEAST_PIVOT)
            fall = image * pivot.rsqrt()
            if self._metric is None:
                sizes = sizes + pivot.log()[..., 0, 0]
            else:
                pulled = (fall[:, :, 0] @ self._metric)[:, :, None]
                drop = sign * (pulled * fall).sum(-1, keepdim=True)
                partners.append(sign * (pulled @ covariance).addcmul_(drop, fall, value=-0.5))
                sizes = sizes - drop[..., 0, 0]
            covariance = covariance.addcmul(fall.mT, fall, value=-sign)
            falls.append(fall)
            pivots.append(pivot[..., 0, 0])
        directions = torch.cat(falls + partners, 2)
        return _Change(covariance, sizes, directions, math.prod(pivots[1:], start=pivots[0]), sign)

    def _apply(self, change: _Change) -> None:
        products = self._project(change.directions).unbind(2)
        rank = self.factors.shape[2]
        for row, fall in enumerate(products[:rank]):
            subtract_outer(self._moments[0], fall, fall, change.sign)
            if self._metric is not None:
                subtract_symmetric(self._moments[1], fall, products[rank + row])
        self._covariance, self._sizes = change.covariance, change.sizes
        if self.rules.least_volume is not None:
            self._volume = self._volume + change.pivot.log()

    def _project(self, rows: Tensor) -> Tensor:
        """The products of `rows`, (S, B, m, P), with the candidates: (S, B, m, c, K)."""
        products = torch.bmm(rows.flatten(1, 2), self._columns)
        return products.view(*rows.shape[:3], -1, self.factors.shape[1])
