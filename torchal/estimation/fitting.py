"""One model fitted to one data set."""

from dataclasses import replace

from torchal.estimation.controls import searched_with_controls, with_controls
from torchal.estimation.diagnostics.convergence import overflows, require_differentiable
from torchal.estimation.diagnostics.verdict import require_begun
from torchal.estimation.fitter import Fitter, checked_fit, makes_ensemble
from torchal.estimation.groups.fitting import grouped_fit, in_groups
from torchal.estimation.growth import with_growth
from torchal.estimation.observations import Observations
from torchal.estimation.responses import Errors, observed
from torchal.estimation.result import Fit, warned
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import DEFAULT_RESTARTS, FitPlan
from torchal.estimation.solve.refinement import refined
from torchal.estimation.solve.starts import starting_points
from torchal.models.arrays import (
    Array,
    require_count,
    require_flag,
    require_same_index,
)
from torchal.models.group_sd import read_random
from torchal.models.model import BoundModel, Model, require_model
from torchal.numerics.chunks import halving_tiles
from torchal.numerics.streams import Streams


def fit(
    model: Model,
    x: Array,
    y: Array,
    *,
    weights: Array | None = None,
    trials: Array | None = None,
    censored: Array | None = None,
    groups: object = None,
    errors: Errors | None = None,
    restarts: int | None = None,
    seed: int = 0,
    max_iterations: int = 1000,
    preconditioned: bool = True,
) -> Fit:
    """Maximise the likelihood, times the prior if the model has one.

    The search runs from the module's parameters and from `restarts` random points around them:
    by default 15 for a small fit, 3 for a larger one, and none for a linear model, a large network
    or a module that `vmap` cannot run, such as an ODE solver. With several outputs, NaN in `y`
    means missing. `preconditioned=False` searches by textbook L-BFGS, without Fisher matrices.

    A network with too few responses for its parameters gets an ensemble, under priors whose widths
    the evidence chooses, as any model's are with `prior_sd="auto"`. For a very large one, held-out
    rows choose. Those searches keep their own schedule, whatever `max_iterations` is.

    `weights` multiply each row's log-likelihood, and `trials` are each row's binomial tries.
    Weighted fits get sandwich errors, which hold whatever the weights mean; `errors="model"`
    declares that they are inverse variances.

    `censored` is -1 where the response is only known to be below y, +1 where above, and else 0.
    `groups` labels each row, for a model with `separate` or `random` parameters.
    """
    return warned(
        quiet_fit(
            model,
            x,
            y,
            weights=weights,
            trials=trials,
            censored=censored,
            groups=groups,
            errors=errors,
            restarts=restarts,
            seed=seed,
            max_iterations=max_iterations,
            preconditioned=preconditioned,
        )
    )


def quiet_fit(
    model: Model,
    x: Array,
    y: Array,
    *,
    weights: Array | None = None,
    trials: Array | None = None,
    censored: Array | None = None,
    groups: object = None,
    errors: Errors | None = None,
    restarts: int | None = None,
    seed: int = 0,
    max_iterations: int = 1000,
    preconditioned: bool = True,
) -> Fit:
    """As `fit`, without its warning, for callers that show the fit's `message` themselves."""
    require_model(model)
    max_iterations = require_count(max_iterations, "max_iterations")
    columns = {"weights": weights, "trials": trials, "censored": censored}
    require_same_index({"x": x, "y": y, **columns, "groups": groups})
    stated = model.likelihood
    model = replace(model, likelihood=stated.to_begin_with()).named_by(x)
    rows = model.rows(x)
    seed = require_count(seed, "seed", minimum=0)
    restarts = None if restarts is None else require_count(restarts, "restarts", minimum=0)
    bound = BoundModel(model, rows)
    data = observed(stated, rows, bound.output_count, y, errors=errors, **columns)
    bound = with_controls(bound, data)
    _require_groups(model, bound, data, groups)

    bound, best = searched_with_controls(
        bound,
        data,
        lambda own: _searched(own, data, restarts, seed, max_iterations, preconditioned),
    )
    if groups is None:
        result = checked_fit(bound, data, best if best.ridge.any() else refined(bound, data, best))
    else:
        grouped = in_groups(bound, data, groups, model.separate, model.random)
        require_begun(bound, data, best)
        result = grouped_fit(*grouped, best, read_random(model.random))
    return with_growth(result, stated)


@halving_tiles
def _searched(
    model: BoundModel,
    data: Observations,
    restarts: int | None,
    seed: int,
    max_iterations: int,
    preconditioned: bool,
) -> Estimate:
    """The best fit to all the rows as one group."""
    plan, rows = FitPlan.of(model, data), data.x[0]
    searches = plan.restarts if restarts is None else restarts
    streams = Streams(seed, range(1), rows.device)
    starts = starting_points(model, data, streams, searches, "starts", thorough=True)
    guessed = starts.shape[1] > 1 and not plan.model_starts_itself
    if (
        guessed
        and plan.affords_fisher
        and not plan.has_many_rows
        and not overflows(model, rows, model.start[None])
    ):
        # A lucky restart would hide the fault. Elsewhere it is found when the search fails.
        require_differentiable(model, rows, model.start[None])
    solver = plan.precise_solver(starts.shape[1], max_iterations)
    solver = replace(solver, preconditioned=require_flag(preconditioned, "preconditioned"))
    members = DEFAULT_RESTARTS if restarts is None else restarts
    return Fitter(model, seed, members, solver)(data, starts)


def _require_groups(model: Model, bound: BoundModel, data: Observations, groups: object) -> None:
    if (groups is None) == bool(model.separate or model.random):
        raise ValueError(
            "groups= and a Model with separate= or random= go together: give each row's label, "
            "and name the parameters that differ between the groups."
        )
    if groups is not None and (
        bound.learns_prior or makes_ensemble(FitPlan.of(bound, data), data.x)
    ):
        raise ValueError(
            "This model needs a prior, and with groups= the evidence cannot choose one; give "
            "prior_sd a number, or give the module each row's group as an input."
        )
    if model.random and data.weights is not None:
        raise ValueError(
            "Sandwich errors cannot serve random=; if the weights are inverse variances, pass "
            "errors='model', and otherwise leave them out."
        )
