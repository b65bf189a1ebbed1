"""Whether a treatment does nothing, which its curve's own parameters cannot say."""

import torch
from torch import Tensor

from torchal.estimation.result import Fit
from torchal.estimation.solve.pipeline import estimate
from torchal.models.model import BoundModel, Model
from torchal.models.modules.formula import Formula

_NO_BETTER = 5
"""A curve of four parameters beats a flat line's AIC by this much in 1% of flat data sets."""


def is_inactive(fit: Fit, expected: Tensor | None) -> bool:
    """Whether the responses to a curve's one input stay at the untreated level.

    `expected` holds the responses without treatment and with the most, if there is a guess at them.
    """
    mean, noise, has_control = fit.y.mean(), fit.y.std(), fit.x.min() == 0
    # A flat line also suits noise that drowns the effect, and doses that all have the full one.
    if expected is None:
        is_untreated, effect = has_control, mean
    else:
        gaps = (mean - expected).abs()
        is_untreated, effect = has_control or gaps[0] < gaps[1], expected[1] - expected[0]
    # The highest dose must rule out half of that effect, or a weak compound would pass for none.
    top = fit.y[fit.x.flatten() == fit.x.max()]
    most = (top.mean() - mean).abs() + 2 * noise / len(top) ** 0.5
    if not (is_untreated and most < effect.abs() / 2):
        return False
    return not noise > 0 or _flat(fit).aic < fit.aic + _NO_BETTER


def _flat(fit: Fit) -> Fit:
    with torch.device(fit.x.device):
        level = Formula("level + 0*x", {"level": 1.0})
    model = BoundModel(Model(level, fit._model.likelihood), fit.x)
    return Fit(model, fit._data, estimate(model, fit._data, model.start[None, None]))
