"""Questions to settle before any label is bought: how many, and how large a pilot.

The module's current parameters are taken as the truth.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from torchal.design.approximate import optimal_design, score
from torchal.design.criteria import COptimal
from torchal.design.design import Design
from torchal.design.spaces import Space
from torchal.estimation.solve.plan import traits_of
from torchal.learning.simulation.risk import Risk, conditional_risk, risk
from torchal.learning.strategies.ala import ALA, ALA2
from torchal.learning.strategies.baselines import Fixed, Passive
from torchal.learning.strategy import Strategy
from torchal.learning.theory.asymptotics import Asymptotics
from torchal.learning.trainer import Trainer
from torchal.models.arrays import require_count, require_positive
from torchal.models.model import Model
from torchal.models.population import Population
from torchal.models.quantities import Quantity

_LARGEST_SIMULATED = 5000
"""Past this many labels the asymptotic count is close, and simulating would be slow."""
_NEAR = 0.05
"""A risk further than this from its target is no match, however large its standard error."""


@dataclass(frozen=True)
class LabelCount:
    """The labels that reach a target, by simulation, and by the asymptotic risk (2.1) alone."""

    passive: int
    """With inputs drawn from the population."""
    active: int
    """With the strategy."""
    passive_limit: int
    """The asymptotic count for `passive`, which is too low at small budgets."""
    active_limit: int
    """The asymptotic count for the best two-stage plan."""

    @property
    def saved(self) -> int:
        """`passive` less `active`."""
        return self.passive - self.active


def labels_needed(
    model: Model,
    space: Space,
    population: Any,
    *,
    risk: float | None = None,
    rmse: float | None = None,
    stderr: float | None = None,
    of: Quantity | None = None,
    strategy: Strategy | None = None,
    replicates: int = 500,
    seed: int = 0,
) -> LabelCount:
    """How many labels passive learning and `strategy`, by default ALA, need to reach a target.

    The target is a `risk`, or for a Gaussian the `rmse` of the fitted mean over the population.
    Or it is the `stderr` `of` a parameter or a function of them, which is not simulated: the count
    is then the asymptotic one, and the active one is for the c-optimal design.
    """
    targets = sum(target is not None for target in (risk, rmse, stderr))
    if targets != 1 or (of is None) != (stderr is None):
        raise ValueError(
            f"Got risk={risk}, rmse={rmse}, stderr={stderr} and of={of!r}; give exactly one "
            "target: risk, rmse, or stderr with of."
        )
    model = model.named_by(population, space)
    population = _checked_population(model, population)
    if of is not None:
        return _for_precision(model, space, population, of, require_positive(stderr, "stderr"))
    target = (
        _risk_of_rmse(model, population, rmse) if risk is None else require_positive(risk, "risk")
    )
    theory = Asymptotics(model, space, population)

    def count(rule: Strategy, limit: int, *, attains_limit: bool) -> int:
        if attains_limit and limit > _LARGEST_SIMULATED:
            return limit

        def risk_at(budget: int) -> Risk:
            return _own_risk(Trainer(model, rule, population, budget), replicates, seed)

        fewest = rule.least_budget if isinstance(rule, ALA | ALA2) else 1
        return _least_budget(risk_at, target, limit, fewest)

    passive_limit = _whole_labels(theory.passive_trace / (2 * target))
    active_limit = _whole_labels(theory.trace / (2 * target))
    passive = count(Passive(), passive_limit, attains_limit=True)
    active = count(strategy or ALA(space), active_limit, attains_limit=strategy is None)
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
    """The one of `pilots` at which ALA's `conditional_risk` is least, on common random numbers.

    By default they are ten sizes from sqrt(T) / 2 to 0.6 T. Unlike t_op, this serves any w* and
    any budget.
    """
    model = model.named_by(population, space)
    population = _checked_population(model, population)
    if pilots is None:
        sizes = np.geomspace(require_count(budget, "budget") ** 0.5 / 2, 0.6 * budget, 10)
        pilots = np.unique(np.ceil(sizes).astype(int)).tolist()
    if len(pilots) == 0:
        raise ValueError("pilots is empty; list at least one size, or leave it out.")
    trainers = {pilot: Trainer(model, ALA(space, pilot), population, budget) for pilot in pilots}
    return min(trainers, key=lambda pilot: conditional_risk(trainers[pilot], replicates, seed).mean)


def _checked_population(model: Model, population: Any) -> Population:
    """One object for all the Trainers of a search, so that they share its quadrature."""
    population = Trainer(model, Passive(), population, budget=1).population
    if model.likelihood.estimates_dispersion:
        raise ValueError("Planning needs the size of the noise; give the likelihood its sd.")
    return population


def _whole_labels(labels: float) -> int:
    """Rounded up, but not for an error of quadrature: 300.0000001 is 300."""
    return max(1, math.ceil(round(labels, 3)))


def _for_precision(
    model: Model, space: Space, population: Population, quantity: Quantity, stderr: float
) -> LabelCount:
    model, criterion = replace(model, prior_sd=None), COptimal(quantity)
    random = Design(*population.quadrature(model.device))
    designs = score(model, random, space, criterion), optimal_design(model, space, criterion)
    if math.isinf(designs[0].value):
        raise ValueError(
            f"Draws from the population cannot estimate {quantity!r}; use optimal_design."
        )
    passive, active = (_whole_labels(design.value / stderr**2) for design in designs)
    return LabelCount(passive, active, passive, active)


def _risk_of_rmse(model: Model, population: Population, rmse: float | None) -> float:
    likelihood = model.likelihood
    bound = Trainer(model, Passive(), population, budget=1).loop.setting.model
    variances = likelihood.noise_variance(bound.start.new_ones(bound.output_count)).unique()
    if not traits_of(bound).is_quadratic or len(variances) > 1:
        raise ValueError(
            f"rmse needs a Gaussian with one constant sd, not {likelihood}; use risk=."
        )
    return require_positive(rmse, "rmse") ** 2 / float(variances) / 2


def _own_risk(trainer: Trainer, replicates: int, seed: int) -> Risk:
    """With the model as its own truth; the noise is integrated out where that is exact."""
    model = trainer.loop.setting.model
    exact = trainer.loop.setting.has_fixed_information and not model.has_prior
    if exact and isinstance(trainer.strategy, ALA | ALA2 | Fixed | Passive):
        return conditional_risk(trainer, replicates, seed)

    def truth(x: Tensor) -> Tensor:
        return model.outputs(model.start[None], x[None])[0]

    return risk(trainer, truth, replicates, seed)


def _least_budget(risk_at: Callable[[int], Risk], target: float, guess: int, fewest: int) -> int:
    """The budget at which the risk falls to `target`, to 1% or as closely as simulation can tell.

    Each step, and the extrapolation past the largest simulated budget, takes risk to fall as 1 / T.
    """
    too_few, enough = fewest - 1, None
    budget = max(fewest, min(guess, _LARGEST_SIMULATED))
    while True:
        simulated = risk_at(budget)
        excess = simulated.mean / target
        if abs(excess - 1) <= min(simulated.stderr / target, _NEAR):
            return max(fewest, math.ceil(budget * excess))
        too_few, enough = (too_few, budget) if excess <= 1 else (budget, enough)
        margin, proposal = max(1, budget // 100), round(budget * min(excess, 2))
        if enough is not None:
            if enough - too_few <= margin:
                return enough
            budget = proposal if too_few < proposal < enough else (too_few + enough) // 2
        elif budget < _LARGEST_SIMULATED:
            budget = min(max(proposal, too_few + margin), _LARGEST_SIMULATED)
        elif math.isfinite(excess):
            return math.ceil(budget * excess)
        else:
            raise ValueError(
                f"The strategy's risk is infinite even at {budget} labels; give it inputs that "
                "determine the predictions across the population."
            )
