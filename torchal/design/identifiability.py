"""Whether directions that a space leaves undetermined are harmless, and which parameters move."""

import torch
from torch import Tensor

from torchal.errors import OffsetError
from torchal.models.model import BoundModel
from torchal.models.quantities import entry_names
from torchal.numerics.information import Information, compress
from torchal.numerics.linalg import identity_like

_NUDGE = 1e-6
"""Enough to leave a degenerate guess, and too little to carry a ReLU's kink across a row."""
_STOPS = 8
"""At how many places to look on the way from one row to another."""
_FAR = 2
"""An input whose middle is so many ranges from 0 has an offset."""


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


def require_centred(model: BoundModel, theta: Tensor, rows: Tensor, rank: Tensor) -> None:
    """Refuse inputs that show only `rank` directions, but would show more if they were nearer 0.

    What is lost was lost to rounding or underflow, from the target too, so no criterion is safe.
    """
    low, high = rows.flatten(1).aminmax(dim=0)
    distance = ((low + high).abs() / 2 / (high - low)).where(high > low, 0.0)
    distance[model.columns.categorical] = 0
    if not (is_far := distance > _FAR).any():
        return
    # The shifted inputs start at 0, since many curves are not defined below it.
    shifted = rows - (low * is_far).view(rows.shape[1:])
    parts = [theta.new_zeros(len(theta), 1, theta.shape[1])]
    for part in model.tiles(len(theta), len(rows))[1]:
        if (factors := _made_up_factors(model, theta, shifted[part])) is None:
            break
        parts.append(compress(factors))
    if (Information.of(*parts).rank > rank).any():
        column = int(distance.argmax())
        name = list(model.columns.table(low[None]))[column]
        raise OffsetError(
            f"The input {name!r} runs from {low[column]:.15g} to {high[column]:.15g}, so far from "
            f"0 that only {int(rank.min())} combination(s) of the {theta.shape[1]} parameters can "
            f"be told apart. Subtract a constant such as {low[column]:.15g} from it, in the "
            "inputs or inside the model."
        )


def require_centred_if_linear(model: BoundModel, rows: Tensor) -> None:
    """The same at the module's start. A nonlinear model may lose a direction to that start."""
    if model.is_linear:
        theta = model.start[None]
        rank = Information.from_root(model.information_root(theta, rows[None])).rank
        if rank < len(model.start):
            require_centred(model, theta, rows, rank)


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
    if (factors := _made_up_factors(model, theta, between.view(-1, *rows.shape[1:]))) is not None:
        # What a smooth model hides shows all the way between two rows; a kink's, only beside it.
        is_new = nearby.variances(factors).isinf().view(len(theta), count, _STOPS, -1).any(-1)
        is_local = is_new.any(-1) & ~is_new.all(-1)
        kept = factors.unflatten(1, (count, -1)).masked_fill(is_local[..., None, None], 0)
        nearby = Information.of(nearby.root, kept.flatten(1, 2))
    return bool((nearby.rank <= rank).all())


def _made_up_factors(model: BoundModel, theta: Tensor, rows: Tensor) -> Tensor | None:
    """None if the user's module refuses these rows: codes have nothing between them."""
    try:
        factors = model.factors(theta, rows[None])
    except (ValueError, IndexError, RuntimeError):
        return None
    return factors.nan_to_num(0.0, 0.0, 0.0).flatten(1, 2)
