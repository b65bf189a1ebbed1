"""Perfect separation: counts that a model can match only as its parameters run to infinity."""

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.plan import FitPlan
from torchal.estimation.tiles import fitted_outputs, linearised, new_roots
from torchal.models.model import BoundModel
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram_root


def separated(
    model: BoundModel, data: Observations, theta: Tensor, prior: Tensor
) -> tuple[Tensor, Tensor]:
    """The numbers of the separated fits, and for each the root of what its other responses see.

    A fit is separated if some direction moves only responses that it predicts with certainty.
    """
    certain = _certain(model, data, theta)
    (suspects,) = torch.where((certain & data.counted).any((1, 2)) & (prior == 0).any(1))
    if len(suspects) and FitPlan.of(model, data).has_many_rows:
        # A direction that a sample sees is seen. So only the certain rows need be added to it.
        rows = certain[suspects].any((0, 2))
        rows[FitPlan.of(model, data).sample_numbers()] = True
        (kept,) = torch.where(rows)
        if 2 * len(kept) < len(rows):
            suspects, _ = _among(suspects, model, data[:, kept], theta, prior, certain[:, kept])
    return _among(suspects, model, data, theta, prior, certain)


def _among(
    suspects: Tensor,
    model: BoundModel,
    data: Observations,
    theta: Tensor,
    prior: Tensor,
    certain: Tensor,
) -> tuple[Tensor, Tensor]:
    theta, certain, prior = theta[suspects], certain[suspects], prior[suspects]
    every, uncertain = new_roots(theta), new_roots(theta)
    if len(suspects) == 0:
        return suspects, uncertain
    for tile in linearised(model, data[suspects], theta):
        # Only the geometry matters, so each response counts alike, and a certain one not at all.
        dropped, counted = certain[tile.group, tile.part], tile.data.counted
        even = torch.zeros_like(tile.outputs)
        tile.absorb(every, model.likelihood.factors(even, tile.jacobian) * counted[..., None])
        factors = model.likelihood.factors(even.masked_fill(dropped, -1e4), tile.jacobian)
        tile.absorb(uncertain, factors * (counted & ~dropped)[..., None])
    every, uncertain = gram_root(every, prior), gram_root(uncertain, prior)
    lost = Information.from_root(uncertain).rank < Information.from_root(every).rank
    return suspects[lost], uncertain[lost]


def _certain(model: BoundModel, data: Observations, theta: Tensor) -> Tensor:
    """The responses, (R, n, c), whose loss and information are too small for a search to notice."""
    outputs = fitted_outputs(model, data.x, theta)
    loss = data.loss(model.likelihood, outputs)
    doubt = torch.maximum(loss, model.likelihood.information(outputs))
    total = data.scaled(loss + 1 / loss[0].numel()).sum((1, 2), keepdim=True)
    return (doubt < 1e-4) & (data.scaled(doubt) < 1e-9 * total)
