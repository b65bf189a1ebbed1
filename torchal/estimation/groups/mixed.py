"""Mixed models, by Lindstrom and Bates's alternation.

Each round linearises the model once. Theta and the effects take Newton's step on a penalised
objective, the variances take a step of Fisher scoring, and the noise is measured again.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.groups.effects import Marginal
from torchal.estimation.groups.model import GroupedModel
from torchal.estimation.groups.path import Path
from torchal.estimation.groups.variances import LinearMixed, Scores, scores
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.noise import Noise, differs_by_output, noise_of
from torchal.models.group_sd import GroupSd
from torchal.models.quantities import entry_indices
from torchal.numerics.optimiser.lbfgs import Status

_MOST_ROUNDS = 100
_SETTLED = 1e-3
"""In standard errors: how little a round must move theta and the variances."""
_MOST_CONTRAST = 1e8
"""Of the variance between groups to that of a group's own estimate. More would cost every digit,
so the noise is taken to be no smaller."""


class Beliefs(NamedTuple):
    """What was stated of each of the q sds."""

    sds: Tensor
    """NaN for nothing."""
    known: Tensor
    has_prior: Tensor
    stated: Mapping[str, GroupSd | None]

    @classmethod
    def of(cls, model: GroupedModel, random: Mapping[str, GroupSd | None]) -> "Beliefs":
        stated = [sd for name, sd in random.items() for _ in entry_indices(model.base, [name], "")]
        sds = model.start.new_tensor([sd.sd if sd else torch.nan for sd in stated])
        known, has_prior = (
            sds.new_tensor([bool(sd and sd.kind == kind) for sd in stated], dtype=torch.bool)
            for kind in ("known", "prior")
        )
        return cls(sds, known, has_prior, random)

    def with_prior(self, found: Scores, variances: Tensor) -> tuple[Tensor, Tensor]:
        """The slope and the information of the posterior of the log sds, whose mode is never 0."""
        slope = (0.5 / variances - 0.5 / self.sds.square()).where(self.has_prior, 0.0)
        curvature = (0.5 / variances.square()).where(self.has_prior, found.floor)
        return found.slope + slope, found.information + curvature.diag()


class Mixed(NamedTuple):
    """One data set's fit. The `model` holds the effects."""

    model: GroupedModel
    fit: Estimate
    sds: Tensor
    is_exact: bool = False
    """Whether the residuals are next to nothing, so that the fit's dispersion is only a floor."""

    @property
    def has_freedom(self) -> bool:
        """Whether any residuals are left to measure the noise by."""
        return bool(self.fit.freedom > 1e-4)


def first_guess(
    model: GroupedModel, data: Observations, pooled: Estimate, beliefs: Beliefs
) -> Mixed:
    """Where nothing is stated, the groups differ by three of their own standard errors."""
    # A fit with no residuals still has estimates, which do not depend on the noise's size.
    size = data.y.square().mean() + 1e-100
    pooled = pooled._replace(
        dispersion=pooled.dispersion.nan_to_num(float(size)).maximum(1e-12 * size)
    )
    marginal = Marginal(model, data, pooled, torch.ones_like(beliefs.sds))
    grams = marginal.linearised(pooled.theta, model.effects).grams[0]
    sds = (3 * grams.diagonal(0, 1, 2).mean(0).rsqrt()).nan_to_num(1, 1)
    sds = sds.where(~model.base.positive[model.random], sds.clamp(max=0.5))
    sds = beliefs.sds.where(~beliefs.sds.isnan(), sds)
    dispersion = pooled.dispersion.fmax(_least_dispersion(pooled, sds, grams))
    return Mixed(model, pooled._replace(dispersion=dispersion), sds, bool(pooled.freedom <= 1e-4))


def _least_dispersion(fit: Estimate, sds: Tensor, grams: Tensor) -> Tensor:
    return fit.dispersion * (sds.square() * grams.diagonal(0, 1, 2)).max() / _MOST_CONTRAST


@torch.inference_mode()
def mixed_estimate(
    data: Observations, start: Mixed, beliefs: Beliefs, restricted: bool = True
) -> Mixed:
    """By restricted maximum likelihood, or by the plain kind."""
    if not start.has_freedom:
        return start
    model, fit, sds, is_exact = start
    least, before, pace = 1e-10 * fit.dispersion, torch.zeros_like(sds), 1.0
    path, status = Path(model, data, fit.theta), Status.OUT_OF_ITERATIONS
    for rounds in range(1, _MOST_ROUNDS + 1):  # noqa: B007
        marginal, last = Marginal(model, data, fit, sds), path.here
        local = marginal.weighed(*last.expansion)
        linear = LinearMixed(marginal, local, last.theta, last.effects)
        solution, (root, basis, _) = linear.solved(sds[None]), linear.information
        value = path.step(
            marginal, local, solution.step @ basis[0].T, solution.pulls * sds.square()
        )
        theta, effects, (outputs, *_) = path.here
        model = model.with_effects(effects)
        fit = fit._replace(theta=theta, objective=value * fit.dispersion)
        if path.has_failed:
            status = Status.STALLED
            break

        moves = (effects - last.effects).square() * linear.grams.diagonal(0, 1, 2)
        moved = (root[0] @ (theta - last.theta)[0]).norm().maximum(moves.mean().sqrt() / 3)
        step, errors = _scoring_step(scores(solution, restricted), sds.square(), beliefs)
        change = 0.0 * moved
        if model.likelihood.estimates_dispersion:
            noise = _noise(model, data, fit, outputs, linear, restricted)
            least = least.fmax(_least_dispersion(fit, sds, linear.grams))
            is_exact = not noise.dispersion > least
            noise = noise._replace(dispersion=noise.dispersion.fmax(least))
            change = (noise.variances / fit.noise.variances).log()
            fit = fit._replace(
                dispersion=noise.dispersion, spread=noise.spread, freedom=noise.freedom
            )
        if max(moved, errors.abs().max(), 10 * change.abs().max()) < _SETTLED:
            status = Status.CONVERGED
            break
        # Scoring can overshoot by turns where the groups are unlike.
        pace = pace / 2 if errors @ before < -0.5 * (before @ before) else min(1.5 * pace, 1.0)
        sds, before = (sds.square() + pace * step).sqrt(), errors
    counts = torch.full_like(fit.status, status), torch.full_like(fit.status, rounds)
    return Mixed(model, fit._replace(status=counts[0], iterations=counts[1]), sds, is_exact)


def _scoring_step(found: Scores, variances: Tensor, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
    """The change in the variances, which leaves none below 0; and that in standard errors."""
    slope, information = beliefs.with_prior(found, variances)
    free = ~beliefs.known & ((variances > 0) | (slope > 0))
    sizes = information.diag().abs().rsqrt()
    matrix = (information * sizes.outer(sizes) * free.outer(free)).fill_diagonal_(1 + 1e-6)
    step = sizes * torch.linalg.solve_ex(matrix, sizes * slope * free).result
    step = step.nan_to_num(0).maximum(-variances * torch.where(beliefs.has_prior, 0.9, 1.0))
    # The mode of a posterior only says where to integrate, and need not be exact.
    return step, step / sizes / torch.where(beliefs.has_prior, 30, 1)


def _noise(
    model: GroupedModel,
    data: Observations,
    fit: Estimate,
    outputs: Tensor,
    linear: LinearMixed,
    restricted: bool,
) -> Noise:
    spent = linear.leverages.view_as(data.y).sum(1)
    if not restricted:  # theta is not paid for, but the effects are
        spent = linear.own_leverages.view_as(data.y).sum(1)
    spent = spent if differs_by_output(model) else spent.sum(1, keepdim=True)
    return noise_of(model, data, outputs, spent, fit.noise, always_pays=True)
