"""Readings of which only a limit is known."""

import math
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from torchal.models.likelihoods.links import inverse_mills_ratio

_FAR = 30.0


class Tail(NamedTuple):
    """What a censored reading says about the output."""

    loss: Tensor
    """Minus the log of its chance."""
    slope: Tensor
    share: Tensor
    """The loss's curvature, over the information of a reading that is not censored."""


def normal_tail(gap: Tensor, rate: Tensor) -> Tail:
    """For a mean `gap` sds inside the censored range, which rises with the output at `rate`."""
    hazard = inverse_mills_ratio(gap)
    share = torch.where(gap < -1e3, 1.0, hazard * (hazard + gap))
    return Tail(-torch.special.log_ndtr(gap), -hazard * rate, share)


def student_tail(gap: Tensor, rate: Tensor, freedom: float) -> Tail:
    """As `normal_tail`. A reading far on the wrong side, like any wild one, tells nothing."""
    chance = gap.new_tensor(scipy.special.stdtr(freedom, gap.cpu().numpy()))  # torch has none
    log_chance = chance.clamp(min=1e-300).log()
    log_peak = -scipy.special.betaln(0.5, freedom / 2) - math.log(freedom) / 2
    hazard = (log_peak - (freedom + 1) / 2 * (gap.square() / freedom).log1p() - log_chance).exp()
    curvature = hazard * (hazard + (freedom + 1) * gap / (freedom + gap.square()))
    return Tail(-log_chance, -hazard * rate, curvature.clamp(min=0) * (freedom + 3) / (freedom + 1))


def poisson_tail(output: Tensor, y: Tensor, side: Tensor) -> Tail:
    """For counts strictly below or above y, whose mean has the logarithm `output`."""
    mean, edge = output.exp(), (y + (side > 0)).clamp(min=1)
    chance = torch.igamma(edge, mean).where(side > 0, torch.igammac(edge, mean))
    log_flow = edge * output - mean - edge.lgamma()
    # Where the chance underflows, its terms fall off as a geometric series.
    log_chance = chance.log().where(chance > 1e-250, log_flow - (edge - mean).abs().log())
    hazard = (log_flow - log_chance).exp()
    curvature = hazard * (hazard - side * (edge - mean))
    return Tail(-log_chance, -side * hazard, curvature.clamp(min=0) / mean.clamp(min=1e-300))


def expected_information(low: Tensor, high: Tensor, growth: Tensor | float) -> Tensor:
    """Of a mean in units of its sd, if readings below `low` or above `high` are censored.

    Both are in sds from the mean, and `growth` is the sd's derivative in it. A reading z has the
    score z + growth (z^2 - 1), and each tail has the mean of that.
    """
    # Mirror the range into the lower half, where the normal integral keeps its digits.
    low, high = low.clamp(-_FAR, _FAR), high.clamp(-_FAR, _FAR)
    inside = torch.where(low > 0, _chance(-low) - _chance(-high), _chance(high) - _chance(low))

    def edge(z: Tensor, side: int) -> Tensor:
        density = (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
        moments = z + 2 * growth * (z.square() + 1) + growth**2 * z * (z.square() + 1)
        return density * (density / _chance(-side * z) * (1 + growth * z) ** 2 - side * moments)

    return (inside * (1 + 2 * growth**2) + edge(low, -1) + edge(high, 1)).clamp(min=1e-100)


def _chance(z: Tensor) -> Tensor:
    return torch.erfc(-z / math.sqrt(2)) / 2
