"""Whether directions that a space leaves undetermined are harmless, and which parameters move."""

from contextlib import suppress

import torch
from torch import Tensor

from torchal.design.whitening import Information
from torchal.models.model import BoundModel
from torchal.models.quantities import entry_names
from torchal.numerics.linalg import identity_like

_NUDGE = 1e-6
"""Enough to leave a degenerate guess, and too little to carry a ReLU's kink across a row."""
_STOPS = 8
"""At how many places to look on the way from one row to another."""


def undetermined(
    model: BoundModel, information: Information, reference: Information | None = None
) -> list[str]:
    """The parameters that `information` leaves open: if any, just those that `reference` fixes."""
    identity = identity_like(information.root)
    lost = information.variances(identity).isinf()
    if reference is not None:
        avoidable = lost & reference.variances(identity).isfinite()
        lost = avoidable if avoidable.any() else lost
    flags = lost.any(0).tolist()
    return [name for name, flag in zip(entry_names(model), flags, strict=True) if flag]


def is_redundant(
    model: BoundModel, theta: Tensor, rows: Tensor, given: Tensor | None, rank: Tensor
) -> bool:
    """Whether nearby parameters, and inputs between the `rows`, would show no more than `rank`.

    That spares a softmax's shift, a pixel that is always 0, or two kinks between the same rows, but
    not a cubic on three points, nor the rate of a decay whose amplitude was left at 0.
    """
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        draws = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        return draws.to(model.device)

    count = theta.shape[1] + 64
    drawn = rows[(uniform(5, count, 1) * len(rows)).long()].flatten(3)
    farthest = (drawn - drawn[0]).norm(dim=-1, keepdim=True).argmax(0, keepdim=True)
    first, second = drawn[0], drawn.take_along_dim(farthest, 0)[0]
    stops = torch.arange(_STOPS, device=rows.device)[:, None]
    between = first.lerp(second, (stops + uniform(count, _STOPS, 1)) / _STOPS)
    settings = len(rows[:10_000].unique(dim=0)) + (0 if given is None else len(given))
    if rank.max() >= settings * max(model.output_count - 1, 1):
        # Every row adds a direction, so more rows might too: look outside their span as well.
        between = between + 0.1 * (between.abs() + 1) * uniform(*between.shape)
    for column in model.columns.categorical:
        between[..., column] = first[..., column]
    theta = theta + _NUDGE * torch.where(theta == 0, 1.0, theta) * uniform(*theta.shape)
    parts = [model.information_root(theta, x[None]) for x in (rows, given) if x is not None]
    nearby = Information.of(*(part.nan_to_num(0.0, 0.0, 0.0) for part in parts))
    with suppress(ValueError, IndexError, RuntimeError):  # codes have nothing between them
        factors = model.factors(theta, between.view(1, -1, *rows.shape[1:]))
        factors = factors.nan_to_num(0.0, 0.0, 0.0).flatten(1, 2)
        # What a smooth model hides shows all the way between two rows; a kink's, only beside it.
        is_new = nearby.variances(factors).isinf().view(len(theta), count, _STOPS, -1).any(-1)
        is_local = is_new.any(-1) & ~is_new.all(-1)
        kept = factors.unflatten(1, (count, -1)).masked_fill(is_local[..., None, None], 0)
        nearby = Information.of(nearby.root, kept.flatten(1, 2))
    return bool((nearby.rank <= rank).all())
