"""The call that makes an exact plan, and what it returns."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchal.design.approximate import find_yardstick, resources_of
from torchal.design.continuous.cloud import has_many_factors
from torchal.design.criteria import Criterion, DOptimal
from torchal.design.exact.coordinates import coordinate_exchange, exchanges_coordinates
from torchal.design.exact.search import Search
from torchal.design.problem import Cells, Cost, Problem
from torchal.design.results import ScoredDesign, in_order
from torchal.design.spaces import Bins, Box, Centres, Grid, Points, Space
from torchal.design.weights.allocation import Optimum
from torchal.errors import InestimableError
from torchal.models.arrays import Array, require_count, require_positive
from torchal.models.model import Model


class ExactDesign(ScoredDesign):
    """What `exact_design` returns: one row of `points` for each run, in sorted order."""

    indices: Tensor | None = None
    """Each run's row in the space, if that is `Points`."""


def exact_design(
    model: Model,
    space: Space,
    criterion: Criterion | None = None,
    n: int | None = None,
    *,
    given: Array | None = None,
    repeats: bool = True,
    distinct: int | None = None,
    cost: Cost | None = None,
    budget: float | None = None,
    over: Any = None,
    seed: int = 0,
    effort: float = 1.0,
) -> ExactDesign:
    """A plan of `n` runs, or of as many as a `budget` best buys, or of `n` within a budget.

    With `repeats=False` no candidate is used twice, and `distinct=k` keeps at least k different
    settings; both count the `given` runs, and both hold a continuous space to its grid. `effort`
    multiplies the length of the search. The other arguments are as for `optimal_design`.

    The plan estimates every parameter if any plan can. Its `efficiency` is against the
    approximate optimum.
    """
    if n is None and budget is None:
        raise ValueError("The plan has no size; pass n= runs, or cost= and budget=.")
    n = None if n is None else require_count(n, "n")
    distinct = 0 if distinct is None else require_count(distinct, "distinct")
    generator = np.random.default_rng(require_count(seed, "seed", minimum=0))
    effort = require_positive(effort, "effort")
    pose = partial(Problem, model, criterion=criterion or DOptimal(), given=given, over=over)
    problem = pose(Centres(space) if isinstance(space, Bins) else space, cost=cost)
    resources = resources_of(problem, n, budget)
    is_free = repeats and not distinct and exchanges_coordinates(problem)
    if n and is_free and isinstance(problem.space, Grid) and has_many_factors(problem):
        problem.candidates()
        rows = coordinate_exchange(problem, problem.space, n, generator, effort)
        cells = problem.cells(rows[in_order(rows)])
        if problem.loss(cells, torch.ones_like(cells.costs)) < math.inf:
            return _plan(problem, cells, partial(find_yardstick, problem, resources, 1e-7))
    try:
        optimum = find_yardstick(problem, resources, 1e-7)
    except InestimableError:
        if not isinstance(space, Bins):
            raise
        # Too few centres for the model, but the bins hold other inputs too.
        problem = pose(Box(space.low, space.high), cost=None if cost is None else problem.costs)
        optimum = find_yardstick(problem, resources, 1e-7)
    search = Search(problem, optimum, resources, repeats, distinct, generator, effort)
    cells, runs = search.best_plan()
    runs = runs[in_order(cells.points[runs])]
    plan = _plan(problem, cells.take(runs), optimum)
    if isinstance(problem.space, Points):
        plan.indices = search.origins[runs]
    return plan


def _plan(problem: Problem, cells: Cells, optimum: Optimum | Callable[[], Optimum]) -> ExactDesign:
    plan = ExactDesign(problem, cells, torch.ones_like(cells.costs), optimum)
    plan.n = len(cells.points)
    return plan
