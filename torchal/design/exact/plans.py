"""The call that makes an exact plan, and what it returns."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchal.design.approximate import find_yardstick, resources_of
from torchal.design.criteria import Criterion, DOptimal
from torchal.design.exact.search import Search
from torchal.design.problem import Cost, Problem
from torchal.design.results import ScoredDesign, in_order
from torchal.design.spaces import Bins, Box, Centres, Points, Space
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
    plan = ExactDesign(problem, cells.take(runs), torch.ones_like(cells.costs[runs]), optimum)
    plan.n = len(runs)
    if isinstance(problem.space, Points):
        plan.indices = search.origins[runs]
    return plan
