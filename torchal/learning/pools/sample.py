"""The test sample: which rows to put in it, and what it says of a model's error.

Rows that were picked for training are no sample of the pool, and neither are those left over. So a
random reserve is set aside before any pick. Each round adds some of it to the test sample, by
priority sampling, with more of the rows that the model then doubts. Each label is weighted by its
chance of being drawn, so no round's labels are wasted when the model moves on.
"""

import math
import numbers
from dataclasses import dataclass, field, replace

import numpy as np
import scipy
from torch import Tensor

from torchal.learning.pools.state import Ledger
from torchal.numerics.streams import Streams

_TILT = 2.0
"""The most doubtful row is 1 + this times as likely to be drawn as the surest."""
_RESERVE, _RESERVE_PER_LABEL = 4096, 4
"""The reserve is the test sample's share of the pool, unless that is more than both of these."""
_DEFAULT_SHARE = 0.25
_RESAMPLES = 1000
_TAIL = 0.025
_NORMAL = 1.959964


@dataclass(frozen=True, eq=False)
class ErrorEstimate:
    """A model's error on new rows like the pool's, as the test sample measures it.

    For a classifier it is the share of wrong answers, or a row's mean share of wrong tokens or
    pixels. Otherwise it is the rms difference from the labels, with their noise.
    """

    estimate: float
    """The error."""
    low: float
    """The lower limit of its 95% interval."""
    high: float
    """The upper limit."""
    indices: Tensor = field(repr=False)
    """The rows that it rests on, none of which was trained on."""

    def __str__(self) -> str:
        limits = f"95% interval {self.low:.3g} to {self.high:.3g}"
        return f"error {self.estimate:.3g} ({limits}) from {len(self.indices)} test labels"


def share_of(test: object, is_needed: bool) -> float:
    if test is None:
        return _DEFAULT_SHARE if is_needed else 0.0
    if not isinstance(test, numbers.Real) or not 0 <= float(test) < 1:
        raise ValueError(f"test={test!r} is not valid; give a share of the labels, such as 0.2.")
    if is_needed and test == 0:
        raise ValueError("until= needs test labels to judge by; raise test, or leave it out.")
    return float(test)


def reserved(free: Tensor, share: float, budget: int, streams: Streams) -> tuple[int, ...]:
    """Random ones of the `free` rows, in random order."""
    most = max(_RESERVE, _RESERVE_PER_LABEL * share * budget)
    order = streams.uniform("reserve", len(free))[0].argsort()
    return tuple(free[order[: round(min(share * len(free), most))]].tolist())


def drawn(ledger: Ledger, count: int, doubts: np.ndarray | None) -> Ledger:
    """With `count` more test rows, given each reserved row's doubt if there is a classifier."""
    size, places = len(ledger.reserve), places_in_reserve(ledger, ledger.tested)
    appeal = np.ones(size) if doubts is None else 1 + _TILT * _ranks(doubts)
    # A row's place in the reserve is its one uniform draw, so its chance only ever grows.
    priority = np.arange(1, size + 1) / (size + 1) / appeal
    priority[places] = np.inf
    order = priority.argsort(kind="stable")
    threshold = priority[order[count]] if count < size else np.inf
    places = np.concatenate([places, order[:count]])
    chances = (threshold * appeal[places]).clip([*ledger.chances, *[0] * count], 1)
    tested = tuple(ledger.reserve[place] for place in places)
    return replace(ledger, tested=tested, chances=tuple(chances.tolist()))


def places_in_reserve(ledger: Ledger, indices: tuple[int, ...]) -> np.ndarray:
    places = {index: place for place, index in enumerate(ledger.reserve)}
    return np.array([places[index] for index in indices], dtype=int)


def error_rate(
    wrong: np.ndarray, chances: np.ndarray, places: np.ndarray, doubts: np.ndarray
) -> tuple[float, float, float]:
    """The estimate and its limits, from the losses at these `places` among the reserve's `doubts`.

    A logistic curve in the doubt's rank stands for strata: its mean over the reserve, plus the
    weighted residuals, is right whether or not the curve is. The limits are Wilson's, for a random
    sample of the same variance.
    """
    count, weights = len(wrong), 1 / chances / (1 / chances).sum()
    terms = np.stack([np.ones(len(doubts)), 2 * _ranks(doubts) - 1], 1)

    def loss(slopes: np.ndarray) -> tuple[float, np.ndarray]:
        logits, ridge = terms[places] @ slopes, np.array([0.01, 0.1]) / count * slopes
        value = weights @ (np.logaddexp(0, logits) - wrong * logits) + ridge @ slopes / 2
        return value, (weights * (scipy.special.expit(logits) - wrong)) @ terms[places] + ridge

    curve = scipy.special.expit(terms @ scipy.optimize.minimize(loss, np.zeros(2), jac=True).x)
    residuals = wrong - curve[places]
    rate = float(np.clip(curve.mean() + weights @ residuals, wrong.min(), wrong.max()))
    # Sure rows weigh much and seldom err, so their residuals alone would hide their variance.
    curve = (count * curve + 0.5) / (count + 1)
    foreseen, seen = weights**2 @ (curve * (1 - curve))[places], weights**2 @ residuals**2
    variance = max(foreseen, (foreseen + seen) / 2) * count / max(count - 2, 0.5)
    variance += curve.var() / len(curve)
    slack = _NORMAL**2 * variance / (curve.mean() * (1 - curve.mean()))
    half = math.sqrt(slack * rate * (1 - rate) + slack**2 / 4)
    low, high = ((rate + slack / 2 + side * half) / (1 + slack) for side in (-1, 1))
    return rate, max(float(low), 0.0), min(float(high), 1.0)


def rms_error(squares: np.ndarray) -> tuple[float, float, float]:
    """The estimate and its limits, from a plain random sample of squared errors.

    They are skewed, and a sample that lacks the large ones also looks precise. So the limits are
    those of a studentised bootstrap, and no closer than normal errors would make them.
    """
    count, mean = len(squares), float(squares.mean())
    low, high = mean * count / scipy.special.chdtri(count, [_TAIL, 1 - _TAIL])
    if squares.std() > 0:
        ends = _bootstrap_limits(squares)
        low, high = min(low, max(ends[0], 0)), max(high, ends[1])
    return math.sqrt(mean), math.sqrt(low), math.sqrt(high)


def mean_share(shares: np.ndarray) -> tuple[float, float, float]:
    """The estimate and its limits, from random rows' shares of wrong tokens or pixels.

    A row's positions err together, so the rows are what is resampled.
    """
    mean = float(shares.mean())
    if shares.std() == 0:  # all that is known is that other rows are rare
        others = 1 - _TAIL ** (1 / len(shares))
        return mean, mean * (1 - others), mean + (1 - mean) * others
    low, high = _bootstrap_limits(shares).clip(0, 1).tolist()
    return mean, low, high


def _bootstrap_limits(values: np.ndarray) -> np.ndarray:
    again = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values)))
    ratios = (again.mean(1) - values.mean()) / again.std(1).clip(min=1e-9 * values.std())
    return np.array(values.mean() - values.std() * np.quantile(ratios, [1 - _TAIL / 2, _TAIL / 2]))


def _ranks(values: np.ndarray) -> np.ndarray:
    """From 0 to 1. They do not depend on how well the classifier is calibrated."""
    ordered = np.sort(values)
    both = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    return both / (2 * len(values))
