"""Margin sampling, as a strategy for a Pool."""

from typing import Any

import torch
from torch import Tensor

import torchal as tal


def margin(model: tal.Model, pool: Any, n: int, *, exclude: Tensor, **_: Any) -> Tensor:
    """The rows whose two likeliest classes are nearest in probability."""
    first, second = tal.Trained(model).predict(pool).softmax(1).topk(2).values.unbind(1)
    return (first - second).index_fill(0, exclude, torch.inf).topk(n, largest=False).indices
