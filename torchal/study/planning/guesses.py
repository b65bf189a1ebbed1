"""The parameter values that a round is planned for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchal.design.scenarios import scenarios
from torchal.models import Model
from torchal.prose import counted
from torchal.study.planning.belief import Outlook
from torchal.study.sheets.numerals import brief

_MANY_CANDIDATES = 1000
_FEW_SCENARIOS = 16
_DRAWS = 64


@dataclass(frozen=True)
class Stance:
    model: Model
    over: list[dict[str, Tensor]]
    basis: str
    is_blind: bool
    """Whether it rests on a single value, which may be far off."""


def stances(outlook: Outlook) -> Iterator[Stance]:
    """The best first. A young fit may allow curves that no run could tell apart."""
    bound, ranges, estimate = outlook.lab.bound, outlook.ranges, outlook.estimate
    fitted = f"the fit to {counted(len(outlook.done), 'result')}"
    if not outlook.needs_guesses and not (outlook.limits and estimate is not None):
        theta = bound.start if estimate is None else estimate
        plain = _stance(outlook, theta, theta[None], "the form of the model")
        yield replace(plain, model=outlook.model_at(theta, limited=False))
        return
    shapes = set(bound.shapes)
    # A named curve's heights and slope hardly move its best doses.
    if heights := getattr(outlook.lab.model.module, "linear_parameters", ()):
        shapes -= {*heights, "slope"}
    is_blind = outlook.needs_guesses and not shapes <= set(ranges)
    if estimate is not None:
        yield _stance(outlook, estimate, _plausible(outlook, estimate), fitted)
        if is_blind:
            yield _stance(outlook, estimate, estimate[None], fitted, is_blind=True)
    theta = scenarios(bound, ranges)
    if outlook.fit is not None and outlook.fit.separated:
        theta = _likeliest(outlook, theta)
    spans = ", ".join(f"{n} {brief(low)} to {brief(high)}" for n, (low, high) in ranges.items())
    basis = f"the ranges {spans}" if ranges else "the guesses"
    last = _stance(outlook, bound.start, theta, basis, is_blind=is_blind)
    if outlook.limits and not outlook.unguessed:
        yield last
    yield replace(last, model=outlook.model_at(bound.start, limited=False))


def _stance(
    outlook: Outlook, centre: Tensor, theta: Tensor, basis: str, *, is_blind: bool = False
) -> Stance:
    # Time goes as candidates times scenarios. A long list is in no order, so its head will do.
    if len(outlook.lab.candidates) > _MANY_CANDIDATES and len(theta) > 2 * _FEW_SCENARIOS:
        theta = theta[:_FEW_SCENARIOS]
    over = list(map(outlook.lab.bound.unflatten, theta))
    return Stance(outlook.model_at(centre), over, basis, is_blind)


def _plausible(outlook: Outlook, estimate: Tensor) -> Tensor:
    """Draws from the fit that keep each sign on which the guess and the estimate agree.

    A formula does not say that its K is positive, and a negative one would put a pole in the range.
    """
    bound = outlook.lab.bound
    assert outlook.fit is not None
    draws = torch.vmap(outlook.lab.flat)(outlook.fit.sample(_DRAWS))
    flipped = (draws * estimate < 0) & (bound.start * estimate > 0)
    kept = draws[~flipped.any(1)]
    return kept if len(kept) >= _FEW_SCENARIOS else draws


def _likeliest(outlook: Outlook, theta: Tensor) -> Tensor:
    """The quarter that suits the results best. Separated data have no fit, yet place the step."""
    assert outlook.fit is not None
    bound, fit = outlook.lab.bound, outlook.fit
    kept = outlook.lab.is_treated(fit.x)
    outputs = bound.outputs(theta, fit.x[None, kept])
    losses = bound.likelihood.loss(outputs, fit.y[None, kept, None]).sum((1, 2))
    return theta[losses.nan_to_num(torch.inf).argsort()[: max(len(theta) // 4, 1)]]
