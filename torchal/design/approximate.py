"""Approximate optimal designs, which give each point a share of the runs, and scores for plans."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchal.design.continuous.cloud import MANY_FACTORS, cloud_support, has_many_factors
from torchal.design.continuous.support import free_support, is_large
from torchal.design.criteria import Criterion, DOptimal
from torchal.design.design import Design
from torchal.design.groups import Groups, group_labels
from torchal.design.problem import Cost, Problem
from torchal.design.results import ScoredDesign, in_order
from torchal.design.spaces import Bins, Grid, Region, Space
from torchal.design.subjects.problem import SubjectProblem, problem_for
from torchal.design.subjects.search import best_schedules
from torchal.design.weights.allocation import Optimum, Resources, allocate
from torchal.design.weights.thinning import thin
from torchal.models.arrays import Array, require_positive, require_same_index
from torchal.models.model import Model


class OptimalDesign(ScoredDesign):
    """What `optimal_design` returns: the support `points`, in sorted order, and their `weights`."""


def optimal_design(
    model: Model,
    space: Space,
    criterion: Criterion | None = None,
    *,
    given: Array | None = None,
    n: float | None = None,
    cost: Cost | None = None,
    budget: float | None = None,
    over: Any = None,
    tolerance: float | None = None,
) -> OptimalDesign:
    """The best points and weights for `criterion` (D by default), with a proved efficiency.

    `given` holds the inputs already measured or pending. With it, or a prior, the answer depends
    on how much comes next, so pass `n` runs, or a `budget` with each run's `cost`, or both limits.

    `over` makes the design robust. It is a dict of ranges, such as {"K": (0.1, 10)}, which are
    log-uniform if both ends have one sign; of SciPy distributions; a list of dicts of values; or a
    fit. The log of the criterion is averaged over these.

    The search stops once the efficiency is proved to be 1 - `tolerance`: by default 1e-9, or 1e-4
    for over 60 parameters in nine or more factors.
    """
    problem = Problem(model, space, criterion or DOptimal(), given=given, cost=cost, over=over)
    is_wide = has_many_factors(problem)
    if tolerance is None:
        tolerance = 1e-4 if is_wide else 1e-9
    if not 1e-12 <= require_positive(tolerance, "tolerance") < 1:
        raise ValueError(f"tolerance={tolerance!r} is not valid; use 1e-12 or more, and below 1.")
    optimum = find_optimum(problem, resources_of(problem, n, budget), tolerance)
    if not is_wide and not isinstance(problem.space, Bins):
        optimum = thin(problem, optimum, tolerance)
    support, allocation = optimum.support, optimum.allocation
    order = in_order(support.points)
    design = OptimalDesign(
        problem,
        support.take(order),
        allocation.runs[order],
        optimum,
        sensitivity=allocation.sensitivity,
        is_sized=n is not None or budget is not None,
    )
    if isinstance(problem.space, Bins):
        design.space = problem.space
    if design.efficiency < 1 - max(tolerance, 1e-3 if is_wide else 1e-4):
        warnings.warn(
            f"The design is proved to be only {design.efficiency:.4%} efficient; the model may be "
            "rough or strongly curved in its inputs, or its parameters almost redundant.",
            stacklevel=2,
        )
    return design


def score(
    model: Model,
    plan: Design | Array,
    space: Space,
    criterion: Criterion | None = None,
    *,
    given: Array | None = None,
    n: float | None = None,
    cost: Cost | None = None,
    over: Any = None,
    groups: Array | None = None,
    group_sd: float | None = None,
) -> ScoredDesign:
    """Your own plan's value, efficiency and standard errors.

    `plan` is rows, one for each run, or a `Design` that shares out `n` runs. It is compared with
    the best design on `space` of as many runs or, given `cost`, of the same total cost. A plan that
    cannot estimate the target has efficiency 0. `groups` labels each run's block, whole plot or
    subject, as in `exact_design`. The other arguments are as for `optimal_design`.
    """
    if groups is None and isinstance(plan, ScoredDesign) and plan.groups is not None:
        groups, group_sd = plan.groups, group_sd or plan.group_sd
    pose = problem_for(model, groups)
    problem = pose(model, space, criterion or DOptimal(), given=given, cost=cost, over=over)
    bound = problem.model
    design = (plan if isinstance(plan, Design) else Design(bound.rows(plan, "plan"))).bind(bound)
    if n is None:
        n = getattr(plan, "n", None) if isinstance(plan, Design) else len(design.weights)
    bound.rows(design.points[:1], "plan")
    cells = problem.cells_of(design.space)
    runs = design.weights.to(model.device) * (resources_of(problem, n, None, priced=False).n or 1)
    spent = float(runs @ cells.costs)
    resources = Resources(spent, None) if cost is None else Resources(None, spent)
    grouping = None
    if groups is not None:
        if not torch.allclose(runs, torch.ones_like(runs)):
            raise ValueError("With groups, plan must have one row for each run; leave out n.")
        require_same_index({"plan": plan, "groups": groups})
        grouping = Groups.of(problem, group_labels(groups, len(runs)), group_sd)
    elif group_sd is not None:
        raise ValueError("group_sd goes with groups; pass a label for each run.")
    optimum: Optimum | Callable[[], Optimum]
    if isinstance(problem, SubjectProblem) and grouping is not None:
        problem.candidates()
        optimum = partial(best_schedules, problem, grouping.labels)
    else:
        optimum = find_yardstick(problem, resources, 1e-9)
    scored = ScoredDesign(problem, cells, runs, optimum, is_sized=n is not None, groups=grouping)
    scored.space = design.space
    return scored


def resources_of(
    problem: Problem, n: float | None, budget: float | None, *, priced: bool = True
) -> Resources:
    if priced and (problem.cost is None) != (budget is None):
        raise ValueError(
            "cost and budget go together; pass the cost of a run and the total to spend."
        )
    if n is None and budget is None:
        if problem.fixed.numel():
            source = "given" if problem.given_count else "a prior"
            raise ValueError(
                f"With {source}, the best design depends on how many runs come next; pass n=, or "
                "cost= and budget=."
            )
        return Resources(1.0, None)
    limits = {"n": n, "budget": budget}
    return Resources(*(None if v is None else require_positive(v, k) for k, v in limits.items()))


def find_yardstick(problem: Problem, resources: Resources, tolerance: float) -> Optimum:
    """The optimum that a plan is held against. Where digits are dear, three are enough."""
    space, is_dear = problem.space, has_many_factors(problem)
    if isinstance(space, Region) and not space.is_listed:
        is_dear |= is_large(problem) or len(space.low) >= MANY_FACTORS
    return find_optimum(problem, resources, 1e-3 if is_dear else tolerance)


def find_optimum(problem: Problem, resources: Resources, tolerance: float) -> Optimum:
    space, grid = problem.space, problem.candidates()
    count = len(grid.points)
    if isinstance(space, Grid) and has_many_factors(problem):
        return cloud_support(problem, space, grid, resources, tolerance)
    if isinstance(space, Region) and not space.is_listed:
        return free_support(problem, space, grid, resources, tolerance)
    allocation = allocate(problem, grid, resources, tolerance)
    if isinstance(space, Bins):
        return Optimum(grid, grid, allocation, f"all {count:,} bins")
    (used,) = torch.where(allocation.runs > 0)
    allocation = allocation._replace(runs=allocation.runs[used])
    return Optimum(grid, grid.take(used), allocation, f"all {count:,} points")
