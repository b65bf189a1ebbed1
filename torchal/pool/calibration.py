"""Make a classifier's picks independent of how sure it is, and of how rare a class is."""

import math
from typing import NamedTuple

import scipy.optimize
from torch import Tensor

_DOUBT = (0.15, 0.3)
"""The range for the mean probability that lies outside the top class. With more, information grows
with confidence, so the picks would be rows that are already known. With less, a few rows would hold
all of it, and the contrasts between most pairs of classes would have none."""
_DOUBT_FOR_EACH_RIVAL = (0.015, 0.15)
"""With few classes the range is lower: their few boundaries are best learnt from close by."""
_FEW_LABELS = 5
"""With more for each class, a classifier earns trust in proportion."""
_RARE = (0.1, 0.75)
"""A class counts for more as its rows fall through this range, as shares of the mean class's.
Below it they may be strays. Above it, a class that is predicted often is also often wrong."""
_SURE = 0.05
"""Rows with less than this share of the mean row's information all count alike."""


class Calibration(NamedTuple):
    """Logits z are taken as `centre + sharpness * (z - centre)`."""

    sharpness: float = 1.0
    centre: Tensor | float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        if self.sharpness == 1:
            return logits
        return self.centre + self.sharpness * (logits - self.centre)


def calibration(logits: Tensor, labels: int) -> Calibration:
    """The least change to these logits, (n, c), that leaves the classifier fairly sure.

    It has been trained on so many `labels`.
    """
    device, logits = logits.device, logits[logits.isfinite().all(1)].double().cpu()
    classes = logits.shape[1]
    if not (spread := float((logits.amax(1, keepdim=True) - logits).mean())) > 0:
        return Calibration()
    scarcity = min(_FEW_LABELS * classes / max(labels, 1), 1)
    least, most = map(min, _DOUBT, ((classes - 1) * doubt for doubt in _DOUBT_FOR_EACH_RIVAL))
    least = max(min(least, scarcity * _DOUBT[0]), _DOUBT_FOR_EACH_RIVAL[0])
    if least <= (found := _doubt(logits)) <= most:
        return Calibration()
    # Among many classes, an unsure head favours those that happened to get more of its few labels.
    # Sharpening that as well would leave the others no rows.
    centre = logits.mean(0) * scarcity * (1 - 2 / classes) * (found > most)

    def excess(power: float) -> float:
        return _doubt(Calibration(math.exp(power), centre)(logits)) - min(max(found, least), most)

    ends = sorted([0, (10 if found > most else -10) - math.log(spread)])
    if not excess(ends[0]) > 0 > excess(ends[1]):  # ties never part
        return Calibration()
    sharpness = math.exp(scipy.optimize.brentq(excess, *ends, xtol=1e-6))
    return Calibration(sharpness, centre.to(device) if centre.any() else 0.0)


def _doubt(logits: Tensor) -> float:
    return 1 - float((logits - logits.amax(1, keepdim=True)).exp().sum(1).reciprocal().mean())


def target_weights(classes: Tensor, information: Tensor) -> Tensor:
    """How much each row's prediction matters, given its class and the trace of its information.

    Rarely predicted classes get their share. An error in a logit flips an answer by its size, and
    not by its square, so the most doubtful rows count for less than their information says.
    """
    _, members, counts = classes.unique(return_inverse=True, return_counts=True)
    shares = (counts / counts.double().mean()).clamp(*_RARE)[members]
    relative = information / information.mean().clamp(min=1e-300)
    weights = 1 / shares / (relative + _SURE).sqrt()
    return weights / weights.mean()
