"""A user's responses, with their trials, weights and limits, as one data set."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.models.arrays import Array, as_columns, as_tensor, require_finite
from torchal.models.likelihoods import Likelihood
from torchal.models.likelihoods.base import missing_outputs, refuse
from torchal.models.likelihoods.counts import is_fractional

Errors = Literal["model", "sandwich"]


def observed(
    stated: Likelihood,
    rows: Tensor,
    outputs: int,
    y: Array,
    *,
    weights: Array | None = None,
    trials: Array | None = None,
    censored: Array | None = None,
    errors: Errors | None = None,
) -> Observations:
    """`fit`'s arguments, checked, for a module with so many `outputs`."""
    likelihood, shape = stated.to_begin_with(), (len(rows), outputs)
    if errors not in (None, "model", "sandwich"):
        raise ValueError(f"errors={errors!r} is not valid; use 'model' or 'sandwich'.")
    if trials is None:
        data = Observations(rows[None], likelihood.encode(y, "y", shape, rows.device)[None])
    else:
        data = with_trials(likelihood, rows, y, trials, shape)
    return with_censoring(with_weights(data, weights, errors), censored, stated)


def with_trials(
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


def with_weights(data: Observations, weights: Array | None, errors: Errors | None) -> Observations:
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
    return replace(data, weights=values.T)


def with_censoring(data: Observations, censored: Array | None, stated: Likelihood) -> Observations:
    """The sides that were given, and those that follow from the likelihood's limits."""
    y, (low, high) = data.y[0], stated.range
    if censored is None and (low, high) == (-torch.inf, torch.inf):
        return data
    sides = torch.zeros_like(y)
    if censored is not None:
        require_sides(censored)
        sides = as_columns(censored, "censored", (len(y), y.shape[1]), y.device)
        remedy = "give -1 for a response below y, +1 for one above, and otherwise 0"
        refuse((sides != 0) & (sides.abs() != 1), sides, "censored", remedy)
    y = y.where(sides != 0, y.clamp(low, high))
    sides = sides.where(sides != 0, (y >= high).to(y) - (y <= low).to(y))
    sides = sides.masked_fill(y.isnan(), 0)
    if not sides[data.counted[0]].any():  # a row of weight 0 must not change the kind of fit
        return data
    data = replace(data, y=y[None], censored=sides[None])
    data.tail(stated, data.y)  # a likelihood that has none says so
    if not (data.measured & ~data.y.isnan()).any():
        raise ValueError("Every response is censored; add some that are inside the limits.")
    return data


def require_sides(censored: Array) -> None:
    if np.asarray(censored.cpu() if isinstance(censored, Tensor) else censored).dtype == bool:
        raise ValueError(
            "censored holds True and False, which do not say on which side; give -1 where the "
            "response is below y, +1 where it is above, and 0 elsewhere."
        )


def _per_row(values: Array, name: str, rows: Tensor) -> Tensor:
    return as_columns(values, name, (len(rows), 1), rows.device)
