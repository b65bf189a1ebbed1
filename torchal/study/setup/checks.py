"""What a model or its likelihood rules out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchal.estimation.diagnostics.convergence import overflows
from torchal.estimation.solve.plan import traits_of
from torchal.models import Binomial, Formula, Model
from torchal.models.arrays import Array, finite_rows
from torchal.models.model import BoundModel
from torchal.models.modules.curves import Curve
from torchal.study.config.schema import Recipe
from torchal.study.setup.model import responses
from torchal.study.sheets.table import Table

_MOST_LOG_RATE = 20
"""As the logarithm of a count, this is 500 million."""
_MOST_LOGIT = 10
"""As a logit, this is a chance of 99.995%."""
_LOG_TERM = re.compile(r"(^|[~=])\s*(log|ln)\s*\(|\+\s*(log|ln)\s*\([^()]*\)\s*$")
"""A logarithm that begins a formula, or is added at its end."""


def require_link_scale(model: Model, x: Tensor, is_new: bool = False) -> None:
    """Refuse a formula that is plainly a mean count or a chance. Its fit would look sound.

    One that could be a small mean count is refused only while it `is_new`, so that studies open.
    """
    traits = model.likelihood.traits(1, x.device)
    if traits.is_normal or not isinstance(model.module, Formula):
        return
    bound = BoundModel(model, x)
    if bound.is_linear:
        return
    outputs = bound.call(bound.start, x)
    # A log or a logit runs off at extreme settings. A mean and a chance keep to their ranges.
    extremes = torch.cat([outputs, *(bound.call(bound.start, k * x) for k in (1e-3, 1e3))])
    if traits.trials is None:
        has_log_term = _LOG_TERM.search(model.module.formula)
        is_huge = outputs.min() >= 0 and outputs.max() > _MOST_LOG_RATE
        if not has_log_term and (is_huge or (is_new and not (extremes < 0).any())):
            raise ValueError(
                "For poisson data a formula gives the log of the mean count, but at its guesses "
                f"this one stays above 0 and reaches {outputs.max():.3g}, as a count does. If it "
                "is the mean, put it inside log(...); if it is the log, inside log(exp(...))."
            )
        return
    top = 100 if outputs.max() > _MOST_LOGIT else 1  # it may be a percentage
    if 0 <= extremes.min() < extremes.max() <= top:
        raise ValueError(
            "For yes-or-no data a formula gives the logit of the chance, but at its guesses this "
            f"one stays between 0 and {top}, as the chance itself does. Write the logit, such as "
            '"killed ~ slope*log(dose/LD50)", or log(p/(1 - p)) with your formula for a chance p '
            "from 0 to 1; if it is the logit already, give closer guesses."
        )


def check_responses(
    model: Model,
    recipe: Recipe,
    table: Table,
    rows: Array,
    values: Array,
    trials: Sequence[int | None] | None,
) -> None:
    """Note each of the `rows` whose value the likelihood, or the formula's left side, rules out."""
    groups: dict[int | None, list[int]] = {}
    for place, count in enumerate(trials or ()):
        groups.setdefault(count, []).append(place)
    y = responses(recipe, values)
    rules = [(~y.isfinite(), f"{recipe.model.transform} has no value there")]
    rules += [] if groups else model.likelihood.violations(y)
    for count, places in groups.items():
        for broken, rule in (Binomial(count) if count else model.likelihood).violations(y[places]):
            rules.append((y.new_zeros(len(y), dtype=torch.bool), rule))
            rules[-1][0][places] = broken
    for broken, rule in rules:
        for place in broken.nonzero()[:, 0].tolist():
            problem = f"it is {values[place]:g}, but {rule}"
            table.fault(rows[place], recipe.model.response_name, problem)


def check_domain(model: Model, table: Table, rows: Array, settings: Mapping[str, Any]) -> None:
    """Note each row at which a named curve has no meaning. `settings` are the rows' columns."""
    if isinstance(curve := model.module, Curve) and curve.domain:
        name, values = next(iter(settings.items()))
        for place in np.flatnonzero(np.asarray(values) < 0):
            problem = f"it is {values[place]:g}, but this curve takes {curve.domain}"
            table.fault(rows[place], name, problem)


def check_settings(
    model: Model, x: Tensor, table: Table, rows: Array, inputs: Sequence[str]
) -> None:
    """Note each row at which the model has no value, as log(dose) has none at dose -1."""
    bound = BoundModel(model, x)
    if overflows(bound, x, bound.start[None]):  # the start is at fault, and not the rows
        return
    for place in undefined(bound, x):
        where = ", ".join(f"{n} = {v:g}" for n, v in zip(inputs, x[place].tolist(), strict=True))
        table.fault(rows[place], " or ".join(inputs), f"the model has no value at {where}")


def undefined(bound: BoundModel, x: Tensor) -> list[int]:
    """The rows of `x` at which the model has no value, at its start or close by."""
    nearby = (1.001 * bound.start).clamp(bound.lower, bound.upper)  # slope 1 would hide dose -1
    at_start, close = (finite_rows(bound.call(at, x)) for at in (bound.start, nearby))
    return (~((at_start & close) | untreated(bound, x))).nonzero()[:, 0].tolist()


def untreated(bound: BoundModel, x: Tensor) -> Tensor:
    """Which rows have no chance of a response, as dose 0 has none in slope*log(dose/LD50)."""
    if traits_of(bound).trials is None or not len(x):
        return x.new_zeros(len(x), dtype=torch.bool)
    return bound.call(bound.start, x)[:, 0] == -torch.inf
