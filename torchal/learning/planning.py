"""Questions to settle before any label is bought: how many, and how large a pilot.

The module's current parameters are taken as the truth.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from torchal.design.spaces import Space
from torchal.learning.ala import ALA
from torchal.learning.baselines import Passive
from torchal.learning.monte_carlo import Risk, conditional_risk, risk
from torchal.learning.strategy import Strategy
from torchal.learning.theory import Asymptotics
from torchal.learning.trainer import Trainer
from torchal.models.data import require_count, require_positive
from torchal.models.likelihoods import Gaussian
from torchal.models.model import Model

_LARGEST_SIMULATED = 5000
"""Past this many labels the asymptotic count is close, and simulating would be slow."""


@dataclass(frozen=True)
class LabelCount:
    """The labels that reach a target, by simulation, and by the asymptotic risk (2.1) alone."""

    passive: int
    active: int
    passive_limit: int
    active_limit: int

    @property
    def saved(self) -> int:
        return self.passive - self.active


def labels_needed(
    model: Model,
    space: Space,
    population: Any,
    *,
    risk: float | None = None,
    rmse: float | None = None,
    strategy: Strategy | None = None,
    replicates: int = 500,
    seed: int = 0,
) -> LabelCount:
    """How many labels passive learning and `strategy`, by default ALA, need to reach a target.

    The target is a `risk`, or for a Gaussian the `rmse` of the fitted mean over the population.
    """
    target = _target_risk(model, risk, rmse)
    theory = Asymptotics(model, space, population)

    def count(rule: Strategy, trace: float) -> tuple[int, int]:
        limit = math.ceil(trace / (2 * target))

        def risk_at(budget: int) -> float:
            trainer = Trainer(model, rule, population, budget)
            return _own_risk(trainer, replicates, seed).mean

        return _least_budget(risk_at, target, limit), limit

    passive, passive_limit = count(Passive(), theory.passive_trace)
    active, active_limit = count(strategy or ALA(space), theory.trace)
    return LabelCount(passive, active, passive_limit, active_limit)


def best_pilot(
    model: Model,
    space: Space,
    population: Any,
    budget: int,
    *,
    pilots: Sequence[int] | None = None,
    replicates: int = 1000,
    seed: int = 0,
) -> int:
    """The one of `pilots` at which ALA's simulated risk is least, on common random numbers.

    By default they are ten sizes from sqrt(T) / 2 to 0.6 T. Unlike t_op, this serves any w* and
    any budget.
    """
    if pilots is None:
        sizes = np.geomspace(require_count(budget, "budget") ** 0.5 / 2, 0.6 * budget, 10)
        pilots = np.unique(np.ceil(sizes).astype(int)).tolist()
    if len(pilots) == 0:
        raise ValueError("pilots is empty; list at least one size, or leave it out.")
    trainers = {pilot: Trainer(model, ALA(space, pilot), population, budget) for pilot in pilots}
    return min(trainers, key=lambda pilot: _own_risk(trainers[pilot], replicates, seed).mean)


def _target_risk(model: Model, risk: float | None, rmse: float | None) -> float:
    if (risk is None) == (rmse is None):
        raise ValueError(f"Got risk={risk} and rmse={rmse}; give exactly one target.")
    if risk is not None:
        return require_positive(risk, "risk")
    likelihood = model.likelihood
    if not isinstance(likelihood, Gaussian) or not isinstance(likelihood.sd, float):
        raise ValueError(f"rmse needs a Gaussian with one known sd, not {likelihood}; use risk=.")
    return (require_positive(rmse, "rmse") / likelihood.sd) ** 2 / 2


def _own_risk(trainer: Trainer, replicates: int, seed: int) -> Risk:
    """With the model as its own truth; the noise is integrated out where that is exact."""
    model = trainer.loop.setting.model
    if model.likelihood.estimates_dispersion:
        raise ValueError("Planning needs the size of the noise; give the likelihood its sd.")
    exact = model.function.is_linear and isinstance(model.likelihood, Gaussian)
    if exact and not model.has_prior and isinstance(trainer.strategy, ALA | Passive):
        return conditional_risk(trainer, replicates, seed)

    def truth(x: Tensor) -> Tensor:
        return model.function.outputs(model.start[None], x[None])[0]

    return risk(trainer, truth, replicates, seed)


def _least_budget(risk_at: Callable[[int], float], target: float, guess: int) -> int:
    """Bracket the budget whose risk is `target`, to 1%, stepping as if risk fell as 1 / T."""
    too_few, enough, budget = 0, None, guess
    while budget <= _LARGEST_SIMULATED:
        excess = risk_at(budget) / target
        too_few, enough = (too_few, budget) if excess <= 1 else (budget, enough)
        margin = max(1, budget // 100)
        if enough is not None and enough - too_few <= margin:
            return enough
        proposal = round(budget * min(excess, 2))
        if enough is None:
            budget = max(proposal, too_few + margin)
        else:
            budget = proposal if too_few < proposal < enough else (too_few + enough) // 2
    return budget
