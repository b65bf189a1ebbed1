"""Searches whose noise and prior widths follow the evidence as they go, by MacKay's updates.

A few steps of the optimiser alternate with one update. Beginning with much noise and lowering it by
degrees, a search learns the coarse shape first, and stops where finer detail would be noise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.evidence.posterior import Posterior, normaliser, under_noise
from torchal.estimation.evidence.priors import Search
from torchal.estimation.evidence.units import Units, size_of, typical_responses
from torchal.estimation.observations import Observations
from torchal.estimation.solve.noise import Noise, differs_by_output, known_noise, noise_of
from torchal.estimation.solve.plan import traits_of
from torchal.models.derivatives.backends import transposed_product
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.chunks import slices, tile_size
from torchal.numerics.optimiser.fisher import Root
from torchal.numerics.optimiser.step import Rules, State, Trial, begun, learned, proposed
from torchal.numerics.optimiser.walker import Evaluation

_Linear = tuple[Tensor, Tensor]
"""The outputs, and their Jacobian in standard coordinates."""

_STEPS = 4
"""Of the optimiser, between updates."""
_FIRST_DAMPING = 10.0
_WIDENING, _QUIETING = 2.0, 2.5
"""The most that one update changes a width, and lowers the noise's variance."""
_MOST_WIDENING = 30.0
"""In all. A search that has taken noise for signal would run off, and never come back."""
_INERTIA = 0.5
"""So many parameters' worth of weight keeps a family's width as it is, and a group's in step with
its family's. That decides the widths that the data hardly see, such as a rare category's."""
_FLATTERY = 1.5
"""The nats by which a width that is fitted to a single weight overstates the evidence."""
_CREDULITY = 0.1
"""Classes and counts have no noise to lower, so their loss is at first weighted by this over the
search's first share of noise. Else every member shrinks to the same too simple fit, sure of it."""
_LEAST_NOISE = 1e-10
"""As a share of y's variance. Below it, the posterior's variances lose their digits."""


class Tuned(NamedTuple):
    """Where B searches ended."""

    point: Tensor
    widths: Tensor
    evidence: Tensor
    """Its logarithm, up to a constant of the data set; -inf for a search that was not finite."""
    objective: Tensor
    """The loss and the prior's penalty, in nats."""
    dispersion: Tensor
    """As in `Noise`, and as the search last assumed it."""
    spread: Tensor
    measured: Tensor
    """The dispersion that the residuals show."""
    freedom: Tensor
    iterations: Tensor


@dataclass(frozen=True)
class Tuner:
    """The settings of such searches."""

    rounds: int
    caution: float = 1.0
    """Multiplies the noise's variance."""
    tames: bool = False
    """Whether to hold back parameters that would swamp y, or that it cannot hold."""

    def tune(self, model: BoundModel, data: Observations, units: Units, searches: Search) -> Tuned:
        """Run an equal number of the `searches` on each data set."""
        data, count = data.filled(), len(searches.point)
        owners = torch.arange(count, device=model.device) // (count // len(data.y))
        entries = data.y[0].numel() * len(model.start)
        parts = [
            self._tune(model, data[owners[part]], units.select(owners[part]), searches.select(part))
            for part in slices(count, 4 * tile_size(model.device) // entries)
        ]
        return Tuned(*map(torch.cat, zip(*parts, strict=True)))

    @torch.no_grad()
    def _tune(self, model: BoundModel, data: Observations, units: Units, search: Search) -> Tuned:
        noise, least = first_noise(model, data, search.first_noise)
        most = noise.dispersion if has_noise(model) else least
        damping = torch.full_like(least, 0 if model.is_linear else _FIRST_DAMPING)

        def linearise(point: Tensor) -> _Linear:
            outputs, jacobian = model.jacobian(units.theta(point), data.x)
            return outputs, units.chain(jacobian)

        linear = linearise(search.point)
        if self.tames:
            search = _levelled(model, data, search, noise, linear)
        widest = (_MOST_WIDENING * search.widths).where(search.drawn & self.tames, torch.inf)
        for round_ in range(self.rounds):
            assumed = noise
            if self.tames and not has_noise(model):
                left = (1 - round_ / (self.rounds * search.patience)).clamp(min=0)
                weight = (_CREDULITY / search.first_noise).clamp(min=1) ** left
                assumed = noise._replace(dispersion=noise.dispersion / weight)
            held = under_noise(model, data, assumed, linear[0])
            rows, linear = _descend(model, *held, search, damping, linear, linearise)
            assert isinstance(rows.fisher, Root)
            search, damping = search._replace(point=rows.point.T), rows.damping
            factors = rows.fisher.factors * search.widths[:, None]
            posterior = Posterior.of(factors)
            determined = posterior.determined
            spent = determined.sum(1, keepdim=True)
            if differs_by_output(model):
                spent = posterior.variances(factors).view_as(data.y).sum(1)
            measured = noise_of(model, data, linear[0], spent, noise, always_pays=True)
            if round_ + 1 < self.rounds:
                search = self._rescaled(search, determined, widest)
                is_patient = (round_ < self.rounds * search.patience) | (not has_noise(model))
                most = most.where(is_patient, _WIDENING * noise.dispersion)
                noise = self._toward(noise, measured, least, most)

        evidence = -rows.value - posterior.log_volume / 2 - normaliser(data, noise)
        is_single = _pooled(torch.ones_like(determined), search.groups) == 1
        evidence -= _FLATTERY * (determined * is_single).sum(1)
        return Tuned(
            search.point,
            search.widths,
            evidence.nan_to_num(-torch.inf, -torch.inf, -torch.inf),
            rows.value,
            noise.dispersion,
            noise.spread,
            measured.dispersion.where(measured.dispersion.isfinite(), noise.dispersion),
            measured.freedom,
            torch.full_like(damping, self.rounds * _STEPS, dtype=torch.long),
        )

    def _rescaled(self, search: Search, determined: Tensor, widest: Tensor) -> Search:
        """Each group's width moves toward the scatter of the parameters that the data determine."""
        scatter = ((search.point - search.mean) / search.widths).square()
        change = torch.ones_like(scatter)
        for groups in (search.families, search.groups):
            pooled, count = _pooled(scatter, groups), _pooled(determined, groups)
            change = (pooled + _INERTIA * change) / (count + _INERTIA)
        factors = change.sqrt().nan_to_num(1.0).clamp(1 / _WIDENING, _WIDENING)
        return search._replace(widths=(search.widths * factors).minimum(widest))

    def _toward(self, noise: Noise, measured: Noise, least: Tensor, most: Tensor) -> Noise:
        wanted = (self.caution * measured.dispersion).fmax(noise.dispersion / _QUIETING)
        spread = measured.spread.clamp(noise.spread / _QUIETING, noise.spread * _QUIETING)
        return noise._replace(dispersion=wanted.minimum(most).maximum(least), spread=spread)


def _pooled(terms: Tensor, groups: Tensor) -> Tensor:
    """For each entry, the sum over its group."""
    return torch.zeros_like(terms).scatter_add_(1, groups, terms).gather(1, groups)


def _levelled(
    model: BoundModel, data: Observations, search: Search, noise: Noise, linear: _Linear
) -> Search:
    """What comes before the first layer, such as a norm's shift, may be in any units. And a random
    weight that no row feels, such as an unseen category's, would only spoil later predictions."""
    data, likelihood = under_noise(model, data, noise, linear[0])
    effects = data.factors(likelihood, *linear).square().mean((1, 2))
    widest = (search.first_noise[:, None] * effects).rsqrt()
    is_unfelt = search.drawn & (widest > search.widths / _LEAST_NOISE)
    return search._replace(
        point=search.point.masked_fill(is_unfelt, 0),
        widths=search.widths.where(search.drawn, search.widths.fmin(widest)),
        anchor=search.anchor.masked_fill(is_unfelt, 0),
    )


def has_noise(model: BoundModel) -> bool:
    """Whether a dispersion is tuned. Above a stated sd, it is what the model cannot follow."""
    return model.likelihood.estimates_dispersion or traits_of(model).is_normal


def first_noise(model: BoundModel, data: Observations, share: Tensor) -> tuple[Noise, Tensor]:
    """That `share` of y's variance as noise, and the least dispersion to go down to."""
    noise = known_noise(data.y)
    variances = noise.spread
    if has_noise(model):
        y = typical_responses(model, data)
        mean = y.nanmean(1, keepdim=True).nan_to_num(0)
        size = size_of(mean, (y - mean).square().nanmean(1, keepdim=True))
        variances = (size.square() / model.likelihood.noise_variance(y)).nanmean(1).nan_to_num(1)
        if not differs_by_output(model):
            variances = variances.mean(1, keepdim=True).expand_as(variances)
    variance = variances.mean(1)
    noise = noise._replace(spread=variances / variance[:, None])
    unknown = model.likelihood.estimates_dispersion
    least = _LEAST_NOISE * variance if unknown else (_LEAST_NOISE * variance).clamp(min=1)
    return noise._replace(dispersion=(share * variance).maximum(least)), least


def _descend(
    model: BoundModel,
    data: Observations,
    likelihood: Likelihood,
    search: Search,
    damping: Tensor,
    linear: _Linear,
    linearise: Callable[[Tensor], _Linear],
) -> tuple[State, _Linear]:
    """A few steps from the search's point, at which the module is `linear`."""
    precision, mean = search.widths**-2, search.mean

    def evaluate(point: Tensor, outputs: Tensor, jacobian: Tensor) -> Trial:
        pull = precision * (point - mean)
        loss = data.total_loss(likelihood, outputs)
        slope = transposed_product(jacobian, data.scaled(data.slope(likelihood, outputs)))
        factors = data.factors(likelihood, outputs, jacobian).flatten(1, 2)
        return Evaluation(loss + (pull * (point - mean)).sum(1) / 2, slope + pull, factors).trial()

    # Bounded parameters belong to no layer, so their units are unchanged.
    box, zeros = model.limits.columns() if model.is_bounded else None, torch.zeros_like(damping)
    rules = Rules(zeros + 1e-12, zeros, zeros, zeros, box)
    rows = begun(search.point.T, evaluate(search.point, *linear), damping, zeros)
    rows = rows._replace(prior=precision.T, scale=precision.T)
    for _ in range(_STEPS):
        rows = proposed(rows, rules)
        trial = linearise(rows.target.T)
        rows = learned(rows, evaluate(rows.target.T, *trial), rules)
        (stayed,) = torch.where((rows.point != rows.target).any(0))
        for new, old in zip(trial, linear, strict=True):
            new[stayed] = old[stayed]
        linear = trial
    return rows, linear
