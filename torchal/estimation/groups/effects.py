"""The objective of a mixed model, with each group's random effects at their likeliest.

A group's effects touch only its own rows, so all are solved side by side and then eliminated, in
time linear in the groups. They are measured in units of their sd, which may thus be 0.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from torchal.estimation.groups.model import GroupedModel
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.noise import held
from torchal.numerics.linalg import gram_root, identity_like
from torchal.numerics.optimiser.walker import Evaluation

_MOST_STEPS = 6
_NEGLIGIBLE = 1e-4
"""In nats. A last step that promises so little is counted, and not tried."""


class Linearisation(NamedTuple):
    """B problems, each of m responses, with the noise's size divided out."""

    losses: Tensor
    """Each group's, (B, G)."""
    gradient: Tensor
    """In theta, (B, P)."""
    pulls: Tensor
    """The gradient in each group's effects, (B, G, q)."""
    fixed: Tensor
    """X, the Fisher factors of theta, (B, m, P)."""
    random: Tensor
    """Z, those of each response's own effects, (B, m, q)."""
    grams: Tensor
    """Each group's Z'Z, (B, G, q, q)."""


class Marginal:
    """A function of theta alone, for one search that begins at a `fit` and the model's effects."""

    def __init__(self, model: GroupedModel, data: Observations, fit: Estimate, sds: Tensor) -> None:
        self._model, self._sds = model, sds
        self._data, self._likelihood = held(model, fit.weighed(model, data), fit.theta)
        self._dispersion, self.prior = fit.dispersion, model.prior_precision
        self.groups = model.split(data.x[0])[1].repeat_interleave(model.output_count)
        """Each response's, (m,)."""
        self._least, self._standard = math.inf, self._in_sds(model.effects)

    def __call__(self, point: Tensor, rows: Tensor, with_root: bool) -> Evaluation:
        standard, local, step, fall = self._settled(point, self._standard)
        offsets, factors = self.eliminated(local)
        slopes = local.pulls * self._sds + standard
        value = self.penalised(point, standard * self._sds, (local.losses - fall).sum(1))
        gradient = local.gradient + self.prior * point - (slopes[..., None] * offsets).sum((1, 2))
        if value <= self._least:
            self._least, self._standard = float(value), standard + step
        root = gram_root(factors, self.prior.expand_as(point)) if with_root else None
        return Evaluation(value, gradient, root)

    @property
    def effects(self) -> Tensor:
        """(1, G, q), at the best point so far."""
        return self._standard * self._sds

    def penalised(self, theta: Tensor, effects: Tensor, loss: Tensor) -> Tensor:
        """The objective, (B,), at these `effects`, where the responses have that `loss`."""
        squares = self._in_sds(effects).square().sum((1, 2)) + vecdot(self.prior * theta, theta)
        return loss + squares / 2

    def log_volume(self, local: Linearisation) -> Tensor:
        """What Laplace's method adds to the objective, (B,), for integrating the effects out."""
        return self._precisions(local).logdet().sum(1) / 2

    def linearised(self, theta: Tensor, effects: Tensor) -> Linearisation:
        return self.weighed(*self._model.with_effects(effects).linearised(theta, self._data.x))

    def weighed(self, outputs: Tensor, by_theta: Tensor, by_effects: Tensor) -> Linearisation:
        data, likelihood, width = self._data, self._likelihood, by_theta.shape[3]
        jacobian = torch.cat([by_theta, by_effects], dim=3)
        losses = data.scaled(data.loss(likelihood, outputs)).flatten(1) / self._dispersion
        slope = data.scaled(data.slope(likelihood, outputs)) / self._dispersion
        scores = (slope[..., None] * jacobian).flatten(1, 2)
        factors = data.factors(likelihood, outputs, jacobian).flatten(1, 2)
        factors = factors * self._dispersion.rsqrt()
        fixed, random = factors[..., :width], factors[..., width:]
        gradient, pulls = scores[..., :width].sum(1), self.summed(scores[..., width:])
        grams = self.summed(random[..., None] * random[..., None, :])
        return Linearisation(self.summed(losses), gradient, pulls, fixed, random, grams)

    def eliminated(self, local: Linearisation) -> tuple[Tensor, Tensor]:
        """How far the effects give way to theta, (B, G, q, P), and the factors that are left."""
        random = local.random * self._sds
        mixed = self.summed(random[..., None] * local.fixed[..., None, :])
        offsets = self._covariances(local) @ mixed
        left = local.fixed - (random[..., None] * offsets[:, self.groups]).sum(2)
        return offsets, torch.cat([left, offsets.flatten(1, 2)], dim=1)

    def own_leverages(self, local: Linearisation) -> Tensor:
        """How far each response, (B, m), pulls its fitted value through its group's effects."""
        random, covariances = local.random * self._sds, self._covariances(local)[:, self.groups]
        return (random[..., None] * covariances * random[..., None, :]).sum((2, 3))

    def summed(self, terms: Tensor) -> Tensor:
        """Over each group's responses: (B, m, ...) to (B, G, ...)."""
        totals = terms.new_zeros(len(terms), len(self._model.labels), *terms.shape[2:])
        return totals.index_add_(1, self.groups, terms)

    def _precisions(self, local: Linearisation) -> Tensor:
        return torch.addcmul(identity_like(local.grams), local.grams, self._sds.outer(self._sds))

    def _covariances(self, local: Linearisation) -> Tensor:
        return torch.linalg.inv_ex(self._precisions(local)).inverse

    def _in_sds(self, effects: Tensor) -> Tensor:
        return (effects / self._sds).where(self._sds > 0, 0.0)

    def _settled(
        self, point: Tensor, trial: Tensor
    ) -> tuple[Tensor, Linearisation, Tensor, Tensor]:
        """The effects, by Gauss-Newton steps; and the step and the fall in value that are left."""
        best, least = trial, trial.new_full(trial.shape[:2], torch.inf)
        step, fall = torch.zeros_like(trial), torch.zeros_like(least)
        for remaining in reversed(range(_MOST_STEPS)):
            local = self.linearised(point, trial * self._sds)
            values = local.losses + trial.square().sum(2) / 2
            slopes = local.pulls * self._sds + trial
            newton = -(self._covariances(local) * slopes[:, :, None]).sum(3)
            rose, moved = ~(values <= least), (trial != best).any(2)
            fresh = ~rose & (moved | least.isinf())
            best, least = trial.where(fresh[..., None], best), values.where(fresh, least)
            step = newton.where(fresh[..., None], step.where(~rose[..., None], step / 4))
            fall = (-vecdot(newton, slopes) / 2).where(fresh, fall.where(~rose, fall / 4))
            going = fall > _NEGLIGIBLE + 1e-13 * least.abs()
            if not remaining or not (going | (rose & moved)).any():
                break
            trial = best + step.where(going[..., None] & (remaining > 1), 0.0)
        return best, local, step.where(~going[..., None], 0.0), fall.where(~going, 0.0)
