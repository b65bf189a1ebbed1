"""The best fractional numbers of runs on given cells, within a count and a budget."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.design.losses import (
    DeterminantCriterion,
    TraceCriterion,
    squared_lengths,
    transform,
)
from torchal.design.problem import Cells, Problem
from torchal.design.weights.solver import OptimalWeights, optimal_weights


class Resources(NamedTuple):
    """At most `n` runs, costing at most `budget`. At least one of the two is set."""

    n: float | None
    budget: float | None

    def prices(self, costs: Tensor, blend: float) -> Tensor:
        """The share of the resources that a run takes: of `n` at blend 0, of `budget` at 1."""
        return (1 - blend) / (self.n or 1) + blend * costs / (self.budget or 1)


class Sensitivity(NamedTuple):
    """What a run would add for its price, as a share of what the design's own runs add."""

    lens: Tensor
    """(S, P, rows): see `OptimalWeights`."""
    resources: Resources
    blend: float

    def __call__(self, cells: Cells) -> Tensor:
        gains = squared_lengths(transform(cells.factors, self.lens)).mean(0)
        return gains / self.resources.prices(cells.costs, self.blend)


class Allocation(NamedTuple):
    runs: Tensor
    """(K,)"""
    loss: float
    bound: float
    """No allocation on these cells has a lower loss."""
    sensitivity: Sensitivity


class Optimum(NamedTuple):
    """The best allocation on a whole space."""

    grid: Cells
    support: Cells
    allocation: Allocation
    """Its runs are those of the support."""
    checked_on: str


def allocate(
    problem: Problem,
    cells: Cells,
    resources: Resources,
    tolerance: float,
    start: Tensor | None = None,
    solve: Callable[..., OptimalWeights] = optimal_weights,
) -> Allocation:
    """`start` holds the runs of a similar allocation."""
    kind = TraceCriterion if isinstance(problem.matrix, TraceCriterion) else DeterminantCriterion
    matrix = problem.matrix if problem.matrix.target is None else kind(problem.target[None])

    def at(blend: float, start: Tensor | None) -> Allocation:
        # With each cell's information per price, the weights are shares of the resources. The
        # first price is taken out of the fixed part instead, to spare a copy when all are equal.
        prices = resources.prices(cells.costs, blend)
        factors = (
            cells.factors * (prices[0] / prices).sqrt()[:, None, None] if blend else cells.factors
        )
        solution = solve(
            factors[None],
            matrix,
            fixed=problem.fixed[None] * prices[0].sqrt(),
            start=None if start is None else (start * prices)[None],
            tolerance=tolerance,
        )
        loss = solution.loss + prices[0].log()
        bound = loss + solution.efficiency.log()
        sensitivity = Sensitivity(solution.lens[0] * prices[0].sqrt(), resources, blend)
        return Allocation(solution.weights[0] / prices, float(loss), float(bound), sensitivity)

    if resources.n is None or resources.budget is None:
        return at(float(resources.n is None), start)

    def overspend(allocation: Allocation) -> float:
        """By how much more the budget is used than the count."""
        by_cost, by_count = (resources.prices(cells.costs, blend) for blend in (1, 0))
        return float(allocation.runs @ (by_cost - by_count))

    # Any blend of the two limits is implied by them, so it gives a bound; the best meets both.
    dear = at(0.0, start)
    if overspend(dear) <= 0:
        return dear
    cheap = at(1.0, dear.runs)
    while overspend(cheap) < 0:
        share = overspend(dear) / (overspend(dear) - overspend(cheap))
        runs = dear.runs.lerp(cheap.runs, share)
        runs = runs / (runs @ resources.prices(cells.costs, 0.0))
        (used,) = torch.where(runs > 0)
        loss = problem.loss(cells.take(used), runs[used])
        tighter = max(dear, cheap, key=lambda allocation: allocation.bound)
        low, high = dear.sensitivity.blend, cheap.sensitivity.blend
        if loss - tighter.bound < 2 * tolerance or high - low < 1e-9:
            return tighter._replace(runs=runs, loss=loss)
        middle = at((low + high) / 2, runs)
        dear, cheap = (middle, cheap) if overspend(middle) > 0 else (dear, middle)
    return cheap
