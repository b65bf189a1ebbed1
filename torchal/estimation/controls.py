"""Untreated controls in a quantal assay, where a formula in log(dose) is minus infinity."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import traits_of
from torchal.estimation.tiles import fitted_outputs
from torchal.models.adapted import AdaptedModel
from torchal.models.likelihoods.links import LINKS, LinkName
from torchal.models.model import BoundModel, Model
from torchal.numerics.optimiser.curvature import Limits

BACKGROUND = "background"
_NEGLIGIBLE = 1e-30
_USUAL_BACKGROUND = 0.02


class WithControls(AdaptedModel):
    """Abbott's formula: the chance is c + (1 - c) p, for the base's p and a background c.

    `responded` is the share of the controls that did. With None, c is 0 and no parameter.
    """

    def __init__(self, base: BoundModel, responded: float | None) -> None:
        self.responded = responded
        self._link_name, self._width = _link_of(base), len(base.start)
        start, limits, prior = base.unflatten(base.start), base.limits, base.prior_precision
        if responded is not None:
            start[BACKGROUND] = base.start.new_tensor(min(responded or _USUAL_BACKGROUND, 0.9))
            pairs = zip(limits, (0.0, 1.0, True), strict=True)
            limits = Limits(*(torch.cat([field, field.new_tensor([end])]) for field, end in pairs))
            prior = torch.cat([prior, prior.new_zeros(1)])
        super().__init__(base, start, limits, prior)
        self.is_bounded = base.is_bounded or responded is not None
        self.is_linear = base.is_linear and responded is None

    def at(self, theta: Tensor) -> Model:
        """The base, which gives the response to the dose alone."""
        return self.base.at(theta[: self._width])

    def data_start(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> None:
        return None

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        assert self._link_name is not None
        link, has_background = LINKS[self._link_name], theta.shape[1] > self._width
        own, jacobian = self.base.jacobian(theta[:, : self._width], x)
        untreated = own == -torch.inf
        jacobian = jacobian.masked_fill(untreated[..., None], 0)
        if not has_background:
            return own.where(~untreated, link.output(own.new_tensor(_NEGLIGIBLE))), jacobian
        background, own = theta[:, -1, None, None], own.clamp(min=-1e100)
        log_q = link.logs(own)[1]
        spared = (-background).log1p() + log_q
        outputs = link.output((-spared.expm1()).clamp(_NEGLIGIBLE, 1 - 1e-15))
        # The log chance of being spared is a sum, so the hazards of the two causes add.
        hazard = link.rates(outputs)[1]
        by_own, by_background = link.rates(own)[1] / hazard, 1 / ((1 - background) * hazard)
        return outputs, torch.cat([jacobian * by_own[..., None], by_background[..., None]], dim=3)


def _link_of(model: BoundModel) -> LinkName | None:
    """The one that the likelihood's mean follows, whoever wrote it."""
    outputs = model.start.new_tensor([[-1.0], [0.5]]).expand(-1, model.output_count)
    chances = model.likelihood.mean(outputs) / (traits_of(model).trials or 1)
    return next((n for n, link in LINKS.items() if link.output(chances).allclose(outputs)), None)


def with_controls(model: BoundModel, data: Observations) -> BoundModel:
    """The model, made to take any rows at which it gives no chance at all of a response."""
    trials = traits_of(model).trials
    if trials is None or BACKGROUND in model.shapes or not _link_of(model):
        return model
    untreated = fitted_outputs(model, data.x, model.start[None]) == -torch.inf
    if untreated.any():  # an overflow is gone with smaller parameters
        untreated &= fitted_outputs(model, data.x, model.start[None] * 1e-3) == -torch.inf
    if not untreated.any() or untreated.all():
        return model
    tries = data.scaled(untreated.to(data.y))
    responded = (tries * data.y.nan_to_num(0)).sum() / (tries.sum() * trials)
    return WithControls(model, float(responded.nan_to_num(0)))


def searched_with_controls(
    model: BoundModel, data: Observations, search: Callable[[BoundModel], Estimate]
) -> tuple[BoundModel, Estimate]:
    """The best fit and its model, which is without the background if that is likeliest at 0.

    A few controls that were all spared do not settle it: the lowest doses may show one.
    """
    if isinstance(model, WithControls) and model.responded == 0:
        plain = WithControls(model.base, None)
        best = search(plain)
        means = model.likelihood.mean(best.outputs(plain, data.x)).clamp(min=_NEGLIGIBLE)
        if not data.scaled(data.y / means - 1).nansum() > 0:  # the likelihood's slope in it
            return plain, best
    return model, search(model)
