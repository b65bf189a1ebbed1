"""The prior precision that a selection starts from."""

import torch
from torch import Tensor

from torchal.models.model import Model
from torchal.numerics.linalg import join_roots
from torchal.pool.factors import Factors

_CURVE_RIDGE, _WHOLE_RIDGE, _SKETCH_RIDGE = 1e-3, 1e-4, 1e-2
"""Default prior precisions, relative to the trace of one row's information. With less, a sketch
would take the gradient that it has folded onto its few columns for something that it had learnt."""


def prior_root(model: Model, factors: Factors, stored: Tensor, target: Tensor | None) -> Tensor:
    """The root, (m, width), of the model's own prior, or of a weak one on the pool's scale.

    `stored` holds the pool's factors. `target` is the root, (1, width, width), of the mean
    information of any other rows that matter.
    """
    if (sd := model.stated_prior_sd) is not None:
        return stored.new_full((factors.width,), 1 / sd, dtype=torch.float64).diag()
    if not factors.is_curve:
        ridge = _even(factors, stored) if factors.is_sketched else _in_own_units(factors, stored)
        return ridge.sqrt().diag()
    # A share of the mean row's information, which no change of parameters can alter, and so no
    # offset or unit of the inputs. It would make a network's many faint directions look as
    # uncertain as its strong ones.
    mean = factors.root(factors.tiles(stored)) / len(stored) ** 0.5
    return (mean if target is None else join_roots(mean, target))[0] * _CURVE_RIDGE**0.5


def _even(factors: Factors, stored: Tensor) -> Tensor:
    total = stored.new_zeros((), dtype=torch.float64)
    for tile in factors.tiles(stored):
        total += torch.linalg.vector_norm(tile, dim=2).double().square().sum()
    return (_SKETCH_RIDGE * total / len(stored)).expand(factors.width)


def _in_own_units(factors: Factors, stored: Tensor) -> Tensor:
    """Each parameter's scale is taken from the rows where it matters.

    Otherwise a unit that seldom fires would look far more uncertain than the rest.
    """
    second, fourth = stored.new_zeros(2, factors.width, dtype=torch.float64)
    for tile in factors.tiles(stored):
        squares = tile.double().square().sum(1)
        second += squares.sum(0)
        fourth += squares.square_().sum(0)
    scales = fourth / second
    # A gradient that is 0 but for rounding, as of attention's key bias, has no unit of its own.
    scales = scales.maximum(scales.nanmedian() * min(10 * factors.rounding, 0.03) ** 2)
    return _WHOLE_RIDGE * factors.width * torch.where(scales > 0, scales, scales.nanmean())
