"""Searches that ended where the gradient vanishes, but at no optimum worth the name."""

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.objective import Objective
from torchal.models.model import BoundModel
from torchal.numerics.streams import Streams

_NUDGES = 8


def on_saddle(model: BoundModel, data: Observations, theta: Tensor, prior: Tensor) -> Tensor:
    """The numbers of the fits that stand still only because parameters at 0 have no gradient."""
    (suspects,) = torch.where((theta == 0).any(1))
    if len(suspects) == 0:
        return suspects
    objective, theta = (
        Objective(model, data, torch.arange(len(theta)).to(suspects), prior),
        theta[suspects],
    )
    value, gradient, _ = objective(theta, suspects, False)
    stuck = (theta == 0) & (gradient == 0)
    if not stuck.any():
        return suspects[:0]
    nudges = Streams(0, range(1), model.device).normal("saddle", _NUDGES, len(model.start))
    nearby = (theta[:, None] + 1e-2 * nudges * stuck[:, None]).clamp(model.lower, model.upper)
    values = objective(nearby.flatten(0, 1), suspects.repeat_interleave(_NUDGES), False).value
    return suspects[
        values.view(-1, _NUDGES).nan_to_num(torch.inf).amin(1) < value - 1e-10 * value.abs()
    ]
