"""Probabilities from a module's output, kept accurate far into both tails."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

LinkName = Literal["logit", "probit", "cloglog"]

_LARGEST_EXPONENT = 300.0


class Link(NamedTuple):
    """Functions of the output z, for a probability p and q = 1 - p."""

    logs: Callable[[Tensor], tuple[Tensor, Tensor]]
    """log p and log q."""
    rates: Callable[[Tensor], tuple[Tensor, Tensor]]
    """p' / p and p' / q. Their product is the information of one trial."""
    output: Callable[[Tensor], Tensor]
    """The inverse: z from p."""


def inverse_mills_ratio(z: Tensor) -> Tensor:
    return math.sqrt(2 / math.pi) / torch.special.erfcx(-z / math.sqrt(2))


def _cloglog_hazard(z: Tensor) -> Tensor:
    return z.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp()


def _cloglog_logs(z: Tensor) -> tuple[Tensor, Tensor]:
    hazard = _cloglog_hazard(z)
    large = hazard.clamp(min=1)  # or autograd would find a NaN in the branch not taken
    log_p = torch.where(z > 0, (-(-large).exp()).log1p(), (-(-hazard).expm1()).log())
    return torch.where(z < -_LARGEST_EXPONENT, z, log_p), -hazard


def _cloglog_rates(z: Tensor) -> tuple[Tensor, Tensor]:
    hazard = _cloglog_hazard(z)
    return hazard / hazard.expm1(), hazard


LINKS: dict[LinkName, Link] = {
    "logit": Link(
        lambda z: (logsigmoid(z), logsigmoid(-z)),
        lambda z: (torch.sigmoid(-z), torch.sigmoid(z)),
        torch.logit,
    ),
    "probit": Link(
        lambda z: (torch.special.log_ndtr(z), torch.special.log_ndtr(-z)),
        lambda z: (inverse_mills_ratio(z), inverse_mills_ratio(-z)),
        torch.special.ndtri,
    ),
    "cloglog": Link(_cloglog_logs, _cloglog_rates, lambda p: (-(-p).log1p()).log()),
}
