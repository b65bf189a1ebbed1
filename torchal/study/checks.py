"""Rows of a table that a model or its likelihood rules out."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchal.models import Binomial, Likelihood, Model
from torchal.models.data import finite_rows
from torchal.models.model import BoundModel
from torchal.study.tables import Table


def check_responses(
    likelihood: Likelihood,
    table: Table,
    column: str,
    values: Mapping[int, float],
    trials: Mapping[int, int | None],
) -> None:
    """Note each row of `table` whose value the likelihood rules out."""
    groups: dict[int | None, list[int]] = {}
    for row in values:
        groups.setdefault(trials[row], []).append(row)
    for count, rows in groups.items():
        y = torch.tensor([values[row] for row in rows], dtype=torch.float64, device="cpu")
        for broken, remedy in (Binomial(count) if count else likelihood).violations(y):
            for place in broken.nonzero()[:, 0].tolist():
                rule = remedy.partition(", so")[0]  # the rest speaks of Python's arguments
                table.fault(rows[place], column, f"it is {y[place]:g}, but {rule}")


def check_settings(
    model: Model, x: Tensor, table: Table, rows: Sequence[int], inputs: Sequence[str]
) -> None:
    """Note each row at which the model has no value, as a Hill curve has none at dose -1."""
    for place in undefined(BoundModel(model, x), x):
        where = ", ".join(f"{n} = {v:g}" for n, v in zip(inputs, x[place].tolist(), strict=True))
        table.fault(rows[place], " or ".join(inputs), f"the model has no value at {where}")


def undefined(bound: BoundModel, x: Tensor) -> list[int]:
    """The rows of `x` at which the model has no value, at its start or close by."""
    nearby = (1.001 * bound.start).clamp(bound.lower, bound.upper)  # slope 1 would hide dose -1
    at_start, close = (finite_rows(bound.function.call(at, x)) for at in (bound.start, nearby))
    return (~(at_start & close)).nonzero()[:, 0].tolist()
