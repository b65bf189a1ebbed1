"""A user's rules on rows, called and checked."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchal.models.arrays import Array

Constraint: TypeAlias = Callable[[Tensor], Array]
"""Maps rows, (n, inputs), to (n,) or (n, m): True, or a value of 0 or less, where allowed."""


def excess(constraint: Constraint, rows: Tensor) -> Tensor:
    """Each row's largest value. True counts as 0, and False as infinity."""
    answer = evaluate(constraint, rows, "constraint")
    values = _as_values(answer).to(rows.dtype)
    return values.nan_to_num(math.inf, math.inf).amax(1).view(rows.shape[:-1])


def _as_values(answer: Tensor) -> Tensor:
    return -answer.double().log() if answer.dtype == torch.bool else answer


def require_no_indicator(constraint: Constraint, rows: Tensor) -> None:
    """As a value, 1 forbids a row, which is the opposite of what it means as a truth."""
    answer = evaluate(constraint, rows, "constraint")
    is_binary = ((answer == 0) | (answer == 1)).all(0) & (answer == 1).any(0)
    if answer.is_floating_point() and is_binary.any():
        raise ValueError(
            "The constraint returns only 0 and 1 in a column, which could be truths or values; "
            "return booleans, as with > 0 or <= 0. To mix the two, return a list of columns."
        )


def evaluate(function: Constraint, rows: Tensor, name: str) -> Tensor:
    """A user's booleans or values, (n, m), for rows, (..., inputs), which it sees on the CPU."""
    flat = rows.flatten(0, -2).to("cpu", copy=True)
    try:
        answer = function(flat)
        if isinstance(answer, tuple | list) and len(answer) and np.ndim(answer[0]):
            parts = [torch.as_tensor(each) for each in answer]
            is_mixed = any(each.dtype != torch.bool for each in parts)
            answer = torch.column_stack(list(map(_as_values, parts)) if is_mixed else parts)
        answer = torch.as_tensor(answer, device=rows.device)
    except (IndexError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"The {name} failed on a tensor of shape {tuple(flat.shape)}: {error}. It gets many "
            "rows at once, so write it with columns such as x[:, 0], joined by & and |."
        ) from error
    is_counted = answer.dtype != torch.bool and not answer.is_floating_point()
    if is_counted or answer.ndim > 2 or answer.shape[:1] != flat.shape[:1]:
        raise ValueError(
            f"The {name} returned {answer.dtype} of shape {tuple(answer.shape)} for {len(flat)} "
            "rows; it must return one boolean a row, as x[:, 0] <= x[:, 1] does, or real values."
        )
    return answer.reshape(len(flat), -1)
