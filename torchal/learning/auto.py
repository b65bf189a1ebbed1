"""The default strategy: active learning that stays safe when the model is wrong.

A row's *leverage* h is how much its label moves the predictions over the population q. Drawn with
density proportional to q sqrt(h) and weighted back to q, the labels estimate the best model for q
whether or not the model is true, with variance (E sqrt h)^2 in place of random sampling's E h
(Wiens's density). `Auto` works toward that density in three stages, stratifies each so that smooth
errors of the model cancel, and spends part of the saving on *probes*: optimal points, which pay if
the model is right and expose it if it is wrong. `blend.py` then decides how far to trust it.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from torchal.design.greedy import greedy
from torchal.design.objectives import TraceCriterion, squared_lengths, transform
from torchal.design.spaces import Space, require_space
from torchal.estimation.estimate import Estimate, estimate
from torchal.estimation.objective import Observations
from torchal.estimation.result import Fit
from torchal.estimation.tiles import Tile
from torchal.learning.blend import trust
from torchal.learning.candidates import Candidates
from torchal.learning.ridge import regularised_estimate
from torchal.learning.sample import Sample
from torchal.learning.strategy import Batch, Look, Plan, Setting, Stage, Strategy
from torchal.models.likelihoods import Gaussian
from torchal.models.model import BoundModel
from torchal.numerics.linalg import gram_root, whiten

_PILOT_SHARE = 0.2
"""It also bounds the weights: no input is drawn at less than this share of its natural rate."""
_PROBE_SHARE = 1 / 8
"""Of the labels that the sampling density is forecast to save."""
_DISTINCT_PROBES = 8
_PROBE_SHORTLIST = 128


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
        if self.space is not None:
            setting.bind(self.space)

    def footprint(self, setting: Setting) -> int:
        model, candidates = setting.model, self._candidates(setting)
        width = len(model.start) * model.function.output_count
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
        data = replace(data, weights=weights.lerp(torch.ones_like(weights), t[:, None]))
        (moved,) = torch.where(t > 0)
        if len(moved):
            start = fits.select(moved)
            refits = estimate(model, data[moved], start.theta[:, None], ridge=start.ridge)
            fits = fits.replace(moved, refits)
        return data, fits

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
        view = _View.of(setting, sample.candidates, fits)

        scores = _factors_and_scores(model, data, fits)[1]
        exponent = _exponent(
            (scores @ view.lens).square().sum(2),
            sample.at_chosen(view.leverage),
            weights,
            # A count's squared residual is usually small where it is rarely huge.
            highest=0.75 if isinstance(model.likelihood, Gaussian) else 0.5,
        )
        mass = sample.candidates.mass
        tilt = (exponent * view.leverage.log()).exp_()
        density = mass * tilt
        total = density.sum(1, keepdim=True)
        variance = total * (mass * view.leverage / tilt).sum(1, keepdim=True)
        saving = (1 - variance / (mass * view.leverage).sum(1, keepdim=True)).nan_to_num(0)

        end = _stage_end(setting, labels)
        slots = end - labels
        probes = (_PROBE_SHARE * saving * budget * (end == budget)).round().clamp(0, slots // 2)
        uniform = batch.streams.uniform(f"design {labels}", slots)
        sample = sample.extended(density.mul_(budget / total), uniform, slots - probes)
        if probes.any():
            sample = view.add_probes(sample, probes)
        failed = ~fits.objective.isfinite()
        return _AutoLook(
            labels, fits.theta, failed, fits, weights, sample.shuffled(), exponent, saving, probes
        )


@dataclass(frozen=True)
class _View:
    """The candidates as the latest fits see them. The leading axis is R, or 1."""

    factors: Tensor
    """(R, K, c, P)."""
    prior: Tensor
    """(R, P)."""
    target: Tensor
    """A root of the population's information, (R, P, P)."""
    lens: Tensor
    """Turns a row's score into its effect on the predictions, (R, P, P)."""
    leverage: Tensor
    """(R, K)."""

    @staticmethod
    def of(setting: Setting, candidates: Candidates, fits: Estimate) -> "_View":
        model = setting.model
        if setting.has_fixed_information:
            factors = model.factors(model.start.expand(len(candidates.rows), -1), candidates.rows)
            prior = model.prior_precision.expand(len(factors), -1)
        else:
            factors, prior = fits.factors(model, candidates.rows), fits.prior_precision(model)
        factors = factors.nan_to_num_(0, 0, 0)

        def root(weights: Tensor) -> Tensor:
            return gram_root((factors * weights.sqrt()[..., None, None]).flatten(1, 2))

        target = root(candidates.population)
        same = torch.equal(candidates.population, candidates.mass)
        sampled = gram_root(target if same else root(candidates.mass), prior / setting.budget)
        basis = whiten(sampled).basis
        lens = basis @ (target @ basis).mT
        leverage = squared_lengths(transform(factors, lens)).nan_to_num_(0, 0).add_(1e-12)
        return _View(factors, prior, target, lens, leverage)

    def add_probes(self, sample: Sample, count: Tensor) -> Sample:
        """Fill the last `count` slots, (R, 1), with the points that a right model would choose."""
        replicates, slots = sample.chosen.shape
        rank = torch.arange(slots, device=count.device) - (slots - count)
        width = -(-self.leverage.shape[1] // _PROBE_SHORTLIST)
        eligible = (self.leverage * sample.candidates.probes)[:, None]
        best, shortlist = (
            part[:, 0] for part in max_pool1d(eligible, width, ceil_mode=True, return_indices=True)
        )
        owners = torch.arange(len(self.factors), device=count.device)[:, None]
        drawn = self.factors[owners, sample.chosen] * (rank < 0)[..., None, None]
        copies = (count / _DISTINCT_PROBES).clamp(min=1)
        picks = greedy(
            self.factors[owners, shortlist] * copies.sqrt()[..., None, None],
            TraceCriterion(self.target),
            min(int(count.max()), _DISTINCT_PROBES),
            fixed=gram_root(drawn.flatten(1, 2), self.prior.expand(replicates, -1)),
            available=best > 0,
        )
        rank = rank[:, sample.first :]
        order = picks.indices.gather(1, (rank.clamp(min=0) / copies).long())
        return sample.with_probes(shortlist.expand(replicates, -1).gather(1, order), rank >= 0)


def _stage_end(setting: Setting, labels: int) -> int:
    budget = setting.budget
    pilot = max(round(_PILOT_SHARE * budget), 2 * len(setting.model.start))
    return min(
        end for end in (pilot, budget // 2, budget) if end >= min(pilot, budget) and end > labels
    )


def _exponent(influence: Tensor, leverage: Tensor, weights: Tensor, highest: float) -> Tensor:
    """The best power of leverage to sample by, (R, 1), from the labelled rows, (R, n).

    If the noise's variance goes as leverage^b, Neyman's allocation is leverage^((1 + b) / 2). The
    slope b comes from one scoring step of a gamma regression, shrunk to 0 unless it is clear.
    """
    # A fit leans toward its high-leverage rows, which hides part of their noise.
    variance = influence * (1 / leverage + weights / weights.shape[1])
    excess = variance / variance.mean(1, keepdim=True) - 1
    level = leverage.log() - leverage.log().mean(1, keepdim=True)
    spread = level.square().sum(1, keepdim=True)
    slope = (excess * level).sum(1, keepdim=True) / spread
    uncertainty = excess.square().mean(1, keepdim=True) / spread
    slope = slope * (1 - uncertainty / slope.square()).clamp(min=0)
    return ((1 + slope.nan_to_num(0)) / 2).clamp(0, highest)


def _factors_and_scores(
    model: BoundModel, data: Observations, fits: Estimate
) -> tuple[Tensor, Tensor]:
    """Each row's own, (R, n, c, P) and (R, n, P), whatever its weight."""
    data = fits.weighed(model, replace(data, weights=None))
    whole = Tile(
        slice(None), slice(None), data, *model.function.jacobian(fits.theta, data.x), model
    )
    return whole.factors(), (whole.slope()[..., None] * whole.jacobian).sum(2)
