"""Confidence levels."""

import math
import numbers

import scipy
from torch import Tensor


def require_level(level: object) -> float:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level={level!r} is not valid; use a share between 0 and 1, as in 0.95.")
    return float(level)


def critical_value(level: float, freedom: float) -> float:
    """How many standard errors reach either end of a two-sided interval."""
    tail = (1 - require_level(level)) / 2
    if freedom == math.inf:
        return -float(scipy.special.ndtri(tail))
    return -float(scipy.special.stdtrit(max(freedom, 0.1), tail))


def critical_values(level: float, freedom: Tensor) -> Tensor:
    """The same for each of many degrees of `freedom`."""
    tail = (1 - require_level(level)) / 2
    return -freedom.new_tensor(scipy.special.stdtrit(freedom.clamp(0.1, 1e9).cpu().numpy(), tail))
