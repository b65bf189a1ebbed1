"""One model fitted to one data set."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torchal.estimation.diagnostics.convergence import overflows, require_differentiable
from torchal.estimation.fitter import Fitter, checked_fit
from torchal.estimation.observations import Observations
from torchal.estimation.result import Fit, warned
from torchal.estimation.solve.plan import DEFAULT_RESTARTS, FitPlan
from torchal.estimation.solve.refinement import refined
from torchal.estimation.solve.starts import starting_points
from torchal.models.arrays import (
    Array,
    as_columns,
    as_tensor,
    require_count,
    require_finite,
    require_same_index,
)
from torchal.models.likelihoods import Gaussian, Likelihood
from torchal.models.likelihoods.base import missing_outputs, refuse
from torchal.models.likelihoods.counts import is_fractional
from torchal.models.model import BoundModel, Model
from torchal.numerics.streams import Streams

Errors = Literal["model", "sandwich"]


def fit(
    model: Model,
    x: Array,
    y: Array,
    *,
    weights: Array | None = None,
    trials: Array | None = None,
    censored: Array | None = None,
    errors: Errors | None = None,
    restarts: int | None = None,
    seed: int = 0,
    max_iterations: int = 1000,
) -> Fit:
    """Maximise the likelihood, times the prior if the model has one.

    The search runs from the module's parameters and from `restarts` random points around them:
    by default 15 for a small fit, 3 for a larger one, and none for a linear model, a large network
    or a module that `vmap` cannot run, such as an ODE solver. With several outputs, NaN in `y`
    means missing.

    A network with too few responses for its parameters gets an ensemble, under priors whose widths
    the evidence chooses, as any model's are with `prior_sd="auto"`.

    `weights` multiply each row's log-likelihood, and `trials` are each row's binomial tries.
    Weighted fits get sandwich errors, which hold whatever the weights mean; `errors="model"`
    declares that they are inverse variances.

    `censored` is -1 where the response is only known to be below y, +1 where above, and else 0.
    """
    return warned(
        quiet_fit(
            model,
            x,
            y,
            weights=weights,
            trials=trials,
            censored=censored,
            errors=errors,
            restarts=restarts,
            seed=seed,
            max_iterations=max_iterations,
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
    errors: Errors | None = None,
    restarts: int | None = None,
    seed: int = 0,
    max_iterations: int = 1000,
) -> Fit:
    """As `fit`, without its warning, for callers that show the fit's `message` themselves."""
    if not isinstance(model, Model):
        raise TypeError(f"model is a {type(model).__name__}; pass Model(module, likelihood).")
    if errors not in (None, "model", "sandwich"):
        raise ValueError(f"errors={errors!r} is not valid; use 'model' or 'sandwich'.")
    max_iterations = require_count(max_iterations, "max_iterations")
    require_same_index({"x": x, "y": y, "weights": weights, "trials": trials, "censored": censored})
    stated = model.likelihood
    if isinstance(stated, Gaussian) and stated.limits is not None:
        model = replace(model, likelihood=replace(stated, limits=None))
    model = model.named_by(x)
    rows = model.rows(x)
    streams = Streams(require_count(seed, "seed", minimum=0), range(1), rows.device)
    bound = BoundModel(model, rows)
    shape = len(rows), bound.output_count
    if trials is None:
        data = Observations(rows[None], model.likelihood.encode(y, "y", shape, rows.device)[None])
    else:
        data = _with_trials(model.likelihood, rows, y, trials, shape)
    data = _with_censoring(_with_weights(data, weights, errors), censored, stated)

    plan = FitPlan.of(bound, data)
    restarts = None if restarts is None else require_count(restarts, "restarts", minimum=0)
    searches = plan.restarts if restarts is None else restarts
    starts = starting_points(bound, data, streams, searches, "starts", thorough=True)
    guessed = starts.shape[1] > 1 and not plan.model_starts_itself
    if (
        guessed
        and plan.affords_fisher
        and not plan.has_many_rows
        and not overflows(bound, rows, bound.start[None])
    ):
        # A lucky restart would hide the fault. Elsewhere it is found when the search fails.
        require_differentiable(bound, rows, bound.start[None])
    solver = plan.precise_solver(starts.shape[1], max_iterations)
    fitter = Fitter(bound, seed, DEFAULT_RESTARTS if restarts is None else restarts, solver)
    best = fitter(data, starts)
    return checked_fit(bound, data, best if best.ridge.any() else refined(bound, data, best))


def _with_trials(
    likelihood: Likelihood, rows: Tensor, y: Array, trials: Array, shape: tuple[int, int]
) -> Observations:
    """Each row's successes, as that many observations of the likelihood's own number of tries."""
    if (own := likelihood.traits(shape[1], rows.device).trials) is None:
        raise ValueError(
            f"trials= does not apply to {likelihood}; use Binomial(), or leave it out."
        )
    tries = as_tensor(trials, "trials", rows.device)
    if tries.shape != shape:
        tries = _per_row(tries.expand(len(rows)) if tries.ndim == 0 else tries, "trials", rows)
    require_finite(tries, "trials")
    refuse((tries < 1) | is_fractional(tries), tries, "trials", "give whole numbers, 1 or more")
    successes = likelihood.arrange(y, "y", shape, rows.device)
    require_finite(successes.masked_fill(missing_outputs(successes), 0), "y")
    impossible = (successes < 0) | (successes > tries) | is_fractional(successes)
    refuse(impossible, successes, "y", "give a whole number of successes, from 0 to its trials")
    y = (successes / tries * own)[None]
    return Observations(rows[None], y, precision=(tries / own)[None])


def _with_weights(data: Observations, weights: Array | None, errors: Errors | None) -> Observations:
    rows = data.x[0]
    if weights is None and errors != "sandwich":
        return data
    values = rows.new_ones(len(rows), 1) if weights is None else _per_row(weights, "weights", rows)
    require_finite(values, "weights")
    refuse(values < 0, values, "weights", "give weights of 0 or more")
    if not values.any():
        raise ValueError("Every weight is 0; give at least one row a weight above 0.")
    only_selects = bool(((values == 0) | (values == 1)).all())
    if errors == "model" or (errors is None and only_selects):
        return data.sharpened(values[None])
    return Observations(data.x, data.y, values.T, data.precision)


def _with_censoring(data: Observations, censored: Array | None, stated: Likelihood) -> Observations:
    """The sides that were given, and those that follow from the likelihood's limits."""
    y = data.y[0]
    has_limits = isinstance(stated, Gaussian) and stated.limits is not None
    if censored is None and not has_limits:
        return data
    sides = torch.zeros_like(y)
    if censored is not None:
        if np.asarray(censored.cpu() if isinstance(censored, Tensor) else censored).dtype == bool:
            raise ValueError(
                "censored holds True and False, which do not say on which side; give -1 where the "
                "response is below y, +1 where it is above, and 0 elsewhere."
            )
        sides = as_columns(censored, "censored", (len(y), y.shape[1]), y.device)
        remedy = "give -1 for a response below y, +1 for one above, and otherwise 0"
        refuse((sides != 0) & (sides.abs() != 1), sides, "censored", remedy)
    if isinstance(stated, Gaussian):
        low, high = stated.range
        y = y.where(sides != 0, y.clamp(low, high))
        sides = sides.where(sides != 0, (y >= high).to(y) - (y <= low).to(y))
    sides = sides.masked_fill(y.isnan(), 0)
    if not sides.any():
        return data
    data = replace(data, y=y[None], censored=sides[None])
    data.tail(stated, data.y)  # a likelihood that has none says so
    if not (data.measured & ~data.y.isnan()).any():
        raise ValueError("Every response is censored; add some that are inside the limits.")
    return data


def _per_row(values: Array, name: str, rows: Tensor) -> Tensor:
    return as_columns(values, name, (len(rows), 1), rows.device)
