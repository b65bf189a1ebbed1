"""`Auto` for a model that may have the wrong shape.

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

from torchal.design.identifiability import require_centred_if_linear
from torchal.design.spaces import Space
from torchal.estimation.fitter import as_fit
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.solve.plan import FitPlan, traits_of
from torchal.estimation.tiles import Tile
from torchal.learning.strategies.auto.candidates import Candidates
from torchal.learning.strategies.auto.final_fit import trust
from torchal.learning.strategies.auto.leverage import Leverage
from torchal.learning.strategies.auto.sample import Sample
from torchal.learning.strategies.auto.stage import AutoStage
from torchal.learning.strategy import Batch, Look, Plan, Setting, Strategy
from torchal.models.model import BoundModel

_PILOT_SHARE = 0.2
"""The pilot follows the population, so no weight is much above the inverse of this share."""
_PROBE_SHARE = 1 / 8
"""Of the labels that the sampling density is forecast to save."""


@dataclass(frozen=True)
class _WeightedLook(Look):
    weights: Tensor
    sample: Sample
    exponent: Tensor
    saving: Tensor
    probes: Tensor

    def stage(self, model: BoundModel, data: Observations) -> AutoStage:
        fit = as_fit(model, replace(data, weights=self.weights), self.fits)
        numbers = float(self.exponent), float(self.saving), int(self.probes)
        return AutoStage(self.labels, fit, *numbers)


@dataclass(frozen=True)
class WeightedAuto(Strategy):
    space: Space | None
    """Bound to the model."""

    def prepare(self, setting: Setting) -> None:
        plan = FitPlan(setting.model, setting.budget)
        if not plan.affords_covariance and plan.has_layers:  # an ensemble would have served
            plan.require_posterior()
        setting.require_dense("Auto")
        require_centred_if_linear(setting.model, self._candidates(setting).rows[0])

    def footprint(self, setting: Setting) -> int:
        model, candidates = setting.model, self._candidates(setting)
        width = len(model.start) * model.output_count
        count = candidates.count_for(setting.budget)
        per_candidate = 12 + 3 * width + candidates.rows[0, 0].numel()
        return per_candidate * count + 6 * width * setting.budget

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        if batch.labels == batch.given < _stage_end(setting, 0):
            return Plan(self._first_stage(setting, batch).inputs)
        look = self._look(setting, batch)
        return Plan(look.sample.inputs, look)

    def conclude(self, setting: Setting, batch: Batch) -> tuple[Observations, Estimate]:
        model = setting.model
        weights = self._sample(setting, batch).weights()
        data = replace(batch.data, weights=weights)
        fits = setting.fitter(batch, wary=True)(data, setting.starts(batch))
        if fits.ensemble is not None:
            return data, fits
        factors, scores = _factors_and_scores(model, data, fits)
        t = trust(factors, scores, weights, fits.prior_precision(model), fits.dispersion)
        blended = weights.lerp(torch.ones_like(weights), t[:, None])
        data = replace(data, weights=blended)
        (moved,) = torch.where(t > 0)
        if len(moved):
            start = fits.select(moved)
            refits = estimate(
                model, data[moved], start.theta[:, None], start.ridge, solver=setting.solver
            )
            fits = fits.replace(moved, refits)
        # Errors at weights that were chosen for looking good would be too small.
        return replace(data, error_weights=weights), fits

    def _candidates(self, setting: Setting) -> Candidates:
        job = setting.population, self.space, setting.budget, setting.model.device
        return setting.once(("candidates", self.space), lambda: Candidates.of(*job))

    def _given(self, setting: Setting, batch: Batch, count: int) -> Sample:
        candidates = self._candidates(setting).thinned(setting.budget, batch.streams)
        return Sample.given(candidates, batch.data.x[:, :count])

    def _first_stage(self, setting: Setting, batch: Batch) -> Sample:
        """The pilot, which follows the population as far as the given rows do not."""
        given, end = self._given(setting, batch, batch.given), _stage_end(setting, 0)
        uniform = batch.streams.uniform("design", end - batch.given)
        return given.extended(end * given.candidates.mass, uniform, end - batch.given).shuffled()

    def _sample(self, setting: Setting, batch: Batch) -> Sample:
        """The labelled rows. If any were planned by another strategy, all count as given."""
        sample = None
        if batch.looks and isinstance(last := batch.looks[-1], _WeightedLook):
            sample = last.sample
        elif batch.given < min(batch.labels, _stage_end(setting, 0)):
            sample = self._first_stage(setting, batch)
        if sample is not None and sample.inputs.equal(batch.asked[:, sample.first :]):
            return sample.answered(batch.ids)
        return self._given(setting, batch, batch.labels)

    def _look(self, setting: Setting, batch: Batch) -> _WeightedLook:
        model, budget, labels = setting.model, setting.budget, batch.labels
        sample = self._sample(setting, batch)
        weights = sample.weights()
        data = replace(batch.data, weights=weights)
        starts = batch.looks[-1].theta[:, None] if batch.looks else setting.starts(batch)
        fits = setting.fitter(batch, wary=True, brief=True)(data, starts)

        leverage = Leverage.of(setting, sample.candidates, data, fits)
        exponent = leverage.exponent(sample, _factors_and_scores(model, data, fits)[1], weights)
        # A count's squared residual is mostly small just where it is rarely huge.
        exponent = exponent.clamp(0, 0.5 if traits_of(model).saturates else 0.75)
        density, saving = leverage.density(sample.candidates.mass, exponent)

        end = _stage_end(setting, labels)
        slots = end - labels
        probes = (_PROBE_SHARE * saving * budget * (end == budget)).round().clamp(0, slots // 2)
        uniform = batch.streams.uniform(f"design {labels}", slots)
        sample = sample.extended(density.mul_(budget), uniform, slots - probes)
        if probes.any():
            sample = leverage.add_probes(sample, probes)
        return _WeightedLook(labels, fits, weights, sample.shuffled(), exponent, saving, probes)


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
    scores = (whole.slope()[..., None] * whole.jacobian).sum(2)
    return fits.in_coordinates(whole.factors()), fits.in_coordinates(scores)
