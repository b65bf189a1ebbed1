"""The call that makes an exact plan, and what it returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchal.design.approximate import find_yardstick, resources_of
from torchal.design.criteria import Criterion, DOptimal
from torchal.design.exact.coordinates import coordinate_exchange, exchanges_coordinates
from torchal.design.exact.grouped import grouped_plan
from torchal.design.exact.orthogonal import proof_for, screen
from torchal.design.exact.search import Search
from torchal.design.exact.spacing import Spacing, spread
from torchal.design.groups import Groups, group_sizes
from torchal.design.identifiability import undetermined
from torchal.design.problem import Cells, Cost, Problem
from torchal.design.results import ScoredDesign, in_order
from torchal.design.spaces import Bins, Box, Centres, Grid, Points, Space
from torchal.design.subjects.problem import SubjectProblem, Subjects, problem_for
from torchal.design.subjects.search import ScheduleSearch, best_schedules
from torchal.design.weights.allocation import Optimum, Resources
from torchal.errors import DesignError, InestimableError, TooFewRunsError
from torchal.models.arrays import Array, require_count, require_positive
from torchal.models.model import Model
from torchal.numerics.information import Information
from torchal.numerics.matching import nearest_rows
from torchal.prose import listed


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
    spacing: float | Mapping[str | int, float] | None = None,
    cost: Cost | None = None,
    budget: float | None = None,
    over: Any = None,
    groups: int | Sequence[int] | None = None,
    shared: Sequence[str | int] | str = (),
    group_sd: float | None = None,
    seed: int = 0,
    effort: float = 1.0,
) -> ExactDesign:
    """A plan of `n` runs, or of as many as a `budget` best buys, or of `n` within a budget.

    With `repeats=False` no candidate is used twice, and `distinct=k` keeps at least k different
    settings; both count the `given` runs, and both hold a continuous space to its grid. `effort`
    multiplies the length of the search. The other arguments are as for `optimal_design`.

    `spacing` is the least distance between any two runs, given ones too, along the only input, or
    along one that it names, as in {"time": 0.5}. With `distinct=k` only k settings keep it,
    for which repeats of the best plan move into the widest gaps.

    `groups` is a number of blocks or whole plots, or their sizes. Each shifts its runs' outputs at
    random, with sd `group_sd`: by default, that of one run's noise. The `shared` factors, by name
    or place, keep one setting within a group. If the model has `random` parameters, the groups are
    subjects, who differ by those alone, and `spacing` holds within each.

    The plan estimates every parameter if any plan can. Its `efficiency` is against the
    approximate optimum.
    """
    sizes = None if groups is None else group_sizes(groups, n)
    if sizes is None and (len(shared) or group_sd is not None):
        raise ValueError("shared and group_sd go with groups; pass the number of groups.")
    if spacing is not None and (budget is not None or (distinct and not repeats)):
        raise ValueError(
            "spacing goes with n, and not with a budget, nor with both distinct and repeats=False; "
            "leave one out."
        )
    kind = problem_for(model, groups)
    if sizes is not None and (distinct or not repeats or (spacing and kind is Problem)):
        raise ValueError(
            "groups do not go with distinct or repeats=False, nor with spacing unless they are "
            "subjects, as with random=; leave those out."
        )
    n = n if sizes is None else sum(sizes)
    if n is None and budget is None:
        raise ValueError("The plan has no size; name n= for its runs, or cost= and budget=.")
    n = None if n is None else require_count(n, "n")
    distinct = 0 if distinct is None else require_count(distinct, "distinct")
    generator = np.random.default_rng(require_count(seed, "seed", minimum=0))
    effort = require_positive(effort, "effort")
    pose = partial(kind, model, criterion=criterion or DOptimal(), given=given, over=over)
    problem = pose(Centres(space) if isinstance(space, Bins) else space, cost=cost)
    resources = resources_of(problem, n, budget)
    apart = None if spacing is None else _spacing(problem, spacing)
    if sizes is not None:
        return _in_groups(problem, sizes, group_sd, shared, apart, generator, effort)
    if apart is not None and distinct:
        free = exact_design(
            model, space, criterion, n, given=given, over=over, seed=seed, effort=effort
        )
        return _spread_out(free, apart, distinct)
    repeats, array = repeats and apart is None, None
    if n and repeats and not distinct and cost is None:
        with suppress(InestimableError):  # the general search has a remedy, or says so again
            array = screen(problem, n, generator)
            if array is not None and (proof := proof_for(problem, array)):
                return _plan(problem, problem.cells(array[in_order(array)]), proof)
        if isinstance(problem.space, Grid) and exchanges_coordinates(problem):
            rows = coordinate_exchange(problem, problem.space, n, generator, effort)
            cells = problem.cells(rows[in_order(rows)])
            plan = _plan(problem, cells, partial(find_yardstick, problem, resources, 1e-7))
            if math.isfinite(plan.value):
                return plan
    try:
        optimum = find_yardstick(problem, resources, 1e-7)
    except InestimableError:
        if not isinstance(space, Bins):
            raise
        # Too few centres for the model, but the bins hold other inputs too.
        problem = pose(Box(space.low, space.high), cost=None if cost is None else problem.costs)
        optimum = find_yardstick(problem, resources, 1e-7)
    search = Search(problem, optimum, resources, repeats, distinct, generator, effort, apart, array)
    cells, runs = search.best_plan()
    runs = runs[in_order(cells.points[runs])]
    indices = search.origins[runs] if isinstance(problem.space, Points) else None
    return _plan(problem, cells.take(runs), optimum, indices=indices)


def _spread_out(plan: ExactDesign, spacing: Spacing, distinct: int) -> ExactDesign:
    problem, rows = plan._problem, plan.points
    known = rows[:0] if problem.given is None else problem.given
    grid = problem.candidates().points
    rows, lacking = spread(spacing.values, grid, rows, known, distinct, len(rows))
    if lacking:
        raise DesignError(
            f"Beside the best settings, only {distinct - lacking} in all are spacing="
            f"{spacing.least:g} apart, not distinct={distinct}; lower either, or add runs."
        )
    optimum = partial(find_yardstick, problem, Resources(len(rows), None), 1e-7)
    return _plan(problem, problem.cells(rows[in_order(rows)]), optimum)


def _in_groups(
    problem: Problem,
    sizes: list[int],
    group_sd: float | None,
    shared: Sequence[str | int] | str,
    spacing: Spacing | None,
    generator: np.random.Generator,
    effort: float,
) -> ExactDesign:
    groups = Groups.of(
        problem, torch.repeat_interleave(torch.tensor(sizes, device="cpu")), group_sd
    )
    is_shared = problem.theta.new_zeros(math.prod(problem.model.row_shape), dtype=torch.bool)
    for factor in [shared] if isinstance(shared, str) else shared:
        is_shared[_column(problem, factor, "shared")] = True
    optimum: Optimum | Callable[[], Optimum]
    if isinstance(groups, Groups):
        optimum = find_yardstick(problem, Resources(sum(sizes), None), 1e-7)
        rows = grouped_plan(problem, optimum, groups, is_shared, generator, effort)
    else:
        assert isinstance(problem, SubjectProblem)
        optimum = partial(best_schedules, problem, groups.labels)
        rows = ScheduleSearch(problem, generator, effort, is_shared, spacing).plan(sizes)
    keys = rows.flatten(1) if spacing is None else spacing.values(rows)
    rows = rows[in_order(torch.column_stack([groups.labels, keys]))]
    factors = groups.decorrelated(problem, rows).flatten(1, 2)
    if problem.losses(information := Information.of(factors, problem.fixed)).isinf().any():
        raise TooFewRunsError(
            f"Too few runs or groups for {problem.criterion!r}: the best plan leaves "
            f"{listed(undetermined(problem.model, information, problem.reference))} undetermined. "
            "Add runs, or groups if those belong to shared factors.",
            max(int((problem.reference.rank - information.rank).max()), 1),
        )
    return _plan(problem, problem.cells(rows), optimum, groups)


def _spacing(problem: Problem, spacing: float | Mapping[str | int, float]) -> Spacing:
    if not isinstance(spacing, Mapping) and problem.model.row_shape == (1,):
        spacing = {0: spacing}
    if not isinstance(spacing, Mapping) or len(spacing) != 1:
        raise ValueError(
            f"spacing={spacing!r} is not valid; name one input, as in {{'time': 0.5}}."
        )
    ((factor, least),) = spacing.items()
    return Spacing(_column(problem, factor, "spacing"), require_positive(least, "spacing"))


def _column(problem: Problem, factor: str | int, name: str) -> int:
    """The place in a row of a factor that is given by its name or its place."""
    names: list[Any] = list(problem.model.columns.table(problem.space.cells()[0][:1, 0].flatten(1)))
    if factor not in names and factor not in range(len(names)):
        raise ValueError(f"{name} holds {factor!r}, but the factors are {listed(names)}.")
    return names.index(factor) if factor in names else int(factor)


def _plan(
    problem: Problem,
    cells: Cells,
    optimum: Optimum | Callable[[], Optimum],
    groups: Groups | Subjects | None = None,
    indices: Tensor | None = None,
) -> ExactDesign:
    plan = ExactDesign(problem, cells, torch.ones_like(cells.costs), optimum, groups=groups)
    plan.n, plan.indices = len(cells.points), indices
    if indices is None and isinstance(problem.space, Points):
        plan.indices = nearest_rows(cells.points, problem.space.x.to(cells.points.device))
    return plan
