"""Make a classifier's picks independent of how sure it is, and of how rare a class is."""

import math

import scipy.optimize
from torch import Tensor

_DOUBT = (0.15, 0.3)
"""The range for the mean probability that lies outside the top class. With more, information grows
with confidence, so the picks would be rows that are already known. With less, a few rows would hold
all of it, and the contrasts between most pairs of classes would have none."""
_DOUBT_FOR_EACH_RIVAL = (0.015, 0.15)
"""With few classes the range is lower: their few boundaries are best learnt from close by."""
_RARE = (0.1, 0.75)
"""A class counts for more as its rows fall through this range, as shares of the mean class's.
Below it they may be strays. Above it, a class that is predicted often is also often wrong."""


def sharpness(logits: Tensor) -> float:
    """The factor on these logits, (n, c), nearest to 1 at which the classifier is fairly sure."""
    logits = logits[logits.isfinite().all(1)].double().cpu()
    gaps = logits - logits.amax(1, keepdim=True)
    if not (spread := -float(gaps.mean())) > 0:
        return 1.0

    def sureness(power: float) -> float:
        return float((gaps * math.exp(power)).exp().sum(1).reciprocal().mean())

    rivals = logits.shape[1] - 1
    least, most = map(min, _DOUBT, (rivals * doubt for doubt in _DOUBT_FOR_EACH_RIVAL))
    wanted = min(max(sureness(0), 1 - most), 1 - least)
    low, high = (power - math.log(spread) for power in (-10, 10))
    if wanted == sureness(0) or not sureness(low) < wanted < sureness(high):  # ties never part
        return 1.0
    return math.exp(scipy.optimize.brentq(lambda t: sureness(t) - wanted, low, high, xtol=1e-6))


def class_weights(classes: Tensor) -> Tensor:
    """Weights, with a mean of 1, that give rarely predicted classes their share of the rows."""
    _, members, counts = classes.unique(return_inverse=True, return_counts=True)
    weights = 1 / (counts / counts.double().mean()).clamp(*_RARE)
    return weights[members] / weights[members].mean()
