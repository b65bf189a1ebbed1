"""The default strategy: active learning that stays safe when the model is wrong.

A row's *leverage* h is how much its label moves the predictions over the population q. Drawn with
density proportional to q sqrt(h) and weighted back to q, the labels estimate the best model for q
whether or not the model is true, with variance (E sqrt h)^2 in place of random sampling's E h
(Wiens's density). `Auto` works toward that density in three stages, stratifies each so that smooth
errors of the model cancel, and spends part of the saving on *probes*: optimal points, which pay if
the model is right and expose it if it is wrong. The final fit then decides how far to trust it.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchal.design.spaces import Space, require_space
from torchal.estimation.observations import Observations
from torchal.estimation.result import Fit
from torchal.estimation.solve.pipeline import Estimate, estimate
from torchal.estimation.tiles import Tile
from torchal.learning.ridge import regularised_estimate
from torchal.learning.strategies.auto.candidates import Candidates
from torchal.learning.strategies.auto.final_fit import trust
from torchal.learning.strategies.auto.leverage import Leverage
from torchal.learning.strategies.auto.sample import Sample
from torchal.learning.strategy import Batch, Look, Plan, Setting, Stage, Strategy
from torchal.models.likelihoods.counts import Counts
from torchal.models.model import BoundModel

_PILOT_SHARE = 0.2
"""The pilot follows the population, so no weight is much above the inverse of this share."""
_PROBE_SHARE = 1 / 8
"""Of the labels that the sampling density is forecast to save."""
_TRUST_IN_ERRORS = 0.1


@dataclass(frozen=True)
class AutoStage(Stage):
    """What a look of `Auto` estimated and decided."""

    exponent: float
    """The next inputs favour leverage to this power: 0.5, unless the noise varies with it."""
    saving: float
    """The share of random sampling's risk that this is forecast to save, were the model right."""
    probes: int
    """How many of the next inputs are optimal points, not draws."""


@dataclass(frozen=True)
class _AutoLook(Look):
    fits: Estimate
    weights: Tensor
    sample: Sample
    exponent: Tensor
    saving: Tensor
    probes: Tensor

    def stage(self, model: BoundModel, data: Observations) -> AutoStage:
        fit = Fit(model, replace(data, weights=self.weights), self.fits)
        numbers = float(self.exponent), float(self.saving), int(self.probes)
        return AutoStage(self.labels, fit, *numbers)


@dataclass(frozen=True)
class Auto(Strategy):
    """Choose informative inputs without trusting the model. There is nothing to tune.

    Inputs come from the population's own support or, given a `space`, from the nearest settings in
    it. The final fit weights the labels to undo the bias of that choice, as far as the data call
    for, and has sandwich standard errors. If the data cannot identify the parameters and the model
    has no prior, the fit gets a weak one and says so.
    """

    space: Space | None = None

    def __post_init__(self) -> None:
        if self.space is not None:
            require_space(self.space)

    def prepare(self, setting: Setting) -> None:
        setting.require_dense("Auto")
        if self.space is not None:
            setting.bind(self.space)

    def footprint(self, setting: Setting) -> int:
        model, candidates = setting.model, self._candidates(setting)
        width = len(model.start) * model.output_count
        count = candidates.count_for(setting.budget)
        per_candidate = 12 + 3 * width + candidates.rows[0, 0].numel()
        return per_candidate * count + 6 * width * setting.budget

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        if batch.labels == 0:
            return Plan(self._sample(setting, batch).inputs)
        look = self._look(setting, batch)
        return Plan(look.sample.inputs, look)

    def conclude(self, setting: Setting, batch: Batch) -> tuple[Observations, Estimate]:
        model = setting.model
        weights = self._sample(setting, batch).as_told(batch.data.x).weights()
        data = replace(batch.data, weights=weights)
        fits = regularised_estimate(setting, data, setting.starts(batch))
        factors, scores = _factors_and_scores(model, data, fits)
        t = trust(factors, scores, weights, fits.prior_precision(model), fits.dispersion)
        blended = weights.lerp(torch.ones_like(weights), t[:, None])
        data = replace(data, weights=blended)
        (moved,) = torch.where(t > 0)
        if len(moved):
            start = fits.select(moved)
            refits = estimate(model, data[moved], start.theta[:, None], ridge=start.ridge)
            fits = fits.replace(moved, refits)
        # Errors at weights that were chosen for looking good would be too small.
        return replace(data, error_weights=weights.lerp(blended, _TRUST_IN_ERRORS)), fits

    def _candidates(self, setting: Setting) -> Candidates:
        space = None if self.space is None else setting.bind(self.space)
        job = setting.population, space, setting.budget, setting.model.device
        return setting.once("candidates", lambda: Candidates.of(*job))

    def _sample(self, setting: Setting, batch: Batch) -> Sample:
        """Everything asked for so far."""
        if batch.looks and isinstance(last := batch.looks[-1], _AutoLook):
            return last.sample
        candidates = self._candidates(setting).thinned(setting.budget, batch.streams)
        return Sample.pilot(candidates, batch.streams.uniform("design", _stage_end(setting, 0)))

    def _look(self, setting: Setting, batch: Batch) -> _AutoLook:
        model, budget, labels = setting.model, setting.budget, batch.labels
        sample = self._sample(setting, batch).as_told(batch.data.x)
        weights = sample.weights()
        data = replace(batch.data, weights=weights)
        starts = batch.looks[-1].theta[:, None] if batch.looks else setting.starts(batch)
        fits = regularised_estimate(setting, data, starts)

        leverage = Leverage.of(setting, sample.candidates, data, fits)
        exponent = leverage.exponent(sample, _factors_and_scores(model, data, fits)[1], weights)
        # A count's squared residual is mostly small just where it is rarely huge.
        exponent = exponent.clamp(0, 0.5 if isinstance(model.likelihood, Counts) else 0.75)
        density, saving = leverage.density(sample.candidates.mass, exponent)

        end = _stage_end(setting, labels)
        slots = end - labels
        probes = (_PROBE_SHARE * saving * budget * (end == budget)).round().clamp(0, slots // 2)
        uniform = batch.streams.uniform(f"design {labels}", slots)
        sample = sample.extended(density.mul_(budget), uniform, slots - probes)
        if probes.any():
            sample = leverage.add_probes(sample, probes)
        failed = ~fits.objective.isfinite()
        return _AutoLook(
            labels, fits.theta, failed, fits, weights, sample.shuffled(), exponent, saving, probes
        )


def _stage_end(setting: Setting, labels: int) -> int:
    """The stages end after the pilot, at half the budget if that is much later, and at the end."""
    budget, half = setting.budget, -(-setting.budget // 2)
    if labels == 0:
        return min(max(round(_PILOT_SHARE * budget), 2 * len(setting.model.start)), half)
    return half if 3 * labels <= 2 * half else budget


def _factors_and_scores(
    model: BoundModel, data: Observations, fits: Estimate
) -> tuple[Tensor, Tensor]:
    """Each row's own, (R, n, c, P) and (R, n, P), whatever its weight."""
    data = fits.weighed(model, replace(data, weights=None))
    whole = Tile(slice(None), slice(None), data, *model.jacobian(fits.theta, data.x), model)
    return whole.factors(), (whole.slope()[..., None] * whole.jacobian).sum(2)
