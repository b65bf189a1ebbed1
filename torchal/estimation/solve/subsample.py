"""A few thousand rows that stand in for very many, wherever a rough answer will do."""

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.models.model import BoundModel

_ROWS = 2**13


def sample_size(model: BoundModel) -> int:
    """A linear model needs fewer rows: it has one optimum, so a poor sample only costs steps."""
    return max(_ROWS // 4, 16 * len(model.start)) if model.is_linear else _ROWS


def has_many_rows(model: BoundModel, data: Observations) -> bool:
    """Whether work on a sample first is worth its while."""
    return data.y.shape[1] >= 8 * sample_size(model)


def sample_numbers(model: BoundModel, count: int) -> Tensor:
    """Rows out of `count`, at even steps with an irrational jitter that no period can match."""
    size = sample_size(model)
    steps = torch.arange(size, dtype=torch.float64, device=model.device)
    return ((steps + (steps * 5**0.5).frac()) * (count / size)).long()


def sample_rows(model: BoundModel, data: Observations) -> Observations:
    count = data.y.shape[1]
    return data if count <= sample_size(model) else data[:, sample_numbers(model, count)]
