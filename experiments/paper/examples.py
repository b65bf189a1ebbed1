"""The paper's examples under the user's settings, with the limits that hold for those settings."""

import textwrap
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.stats
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchal as tal
from experiments.paper import flags, problems

EXACT = 1e-9
"""The largest error, over the truth's own size, of a fit that counts as the truth itself."""
RESTARTS = 511
"""Local minima abound: 31 restarts miss the paper's own truth."""


@dataclass(frozen=True)
class Example:
    model: tal.Model
    truth: problems.Truth
    noise: float
    population: Any
    population_name: str
    changes: flags.Changes
    limits: tal.Asymptotics | None
    obstacle: str
    """Why the theory gives no `limits`, or else empty."""

    def trainer(
        self, strategy: tal.Strategy, budget: int, model: tal.Model | None = None
    ) -> tal.Trainer:
        is_usual = self.changes.optimiser is None
        return tal.Trainer(
            model or self.model, strategy, self.population, budget, preconditioned=is_usual
        )

    def caption(self, figure: Figure) -> None:
        """Say how the settings differ from the paper's, and why any limit is missing."""
        width = round(15 * figure.get_figwidth())
        notes = (str(self.changes), self.obstacle and f"No limit is drawn: {self.obstacle}.")
        if lines := [line for note in notes for line in textwrap.wrap(note, width)]:
            figure.suptitle("\n".join(lines), fontsize=9, parse_math=False)

    @property
    def title(self) -> str:
        share = "" if self.limits is None else f", $w^* = {self.limits.share:.3g}$"
        return self.population_name + share


def cubic(changes: flags.Changes, shape: tuple[int, int] | None) -> Example:
    """Section 4's cubic, under Beta`shape` unless `changes` names a population."""
    truth = flags.truth(changes.truth) if changes.truth else problems.cubic
    noise = changes.noise or problems.CUBIC_SD
    name = changes.population or f"Beta{shape}"
    population = flags.population(changes.population or f"beta{shape}")
    model = problems.cubic_model(sd=noise)
    x = _inputs(truth, population, 0, 1)
    limits = None
    if not _has_moment(population, 6):
        obstacle = "the population's tails make a cubic's risk infinite"
    elif not (obstacle := _misfit(_best_fit(model, truth, x), truth, x)):
        # A linear model's limits are the same at any parameters.
        limits, obstacle = _limits(model, problems.UNIT_BINS, population)
    return Example(model, truth, noise, population, name, changes, limits, obstacle)


def perceptron(changes: flags.Changes, device: str = "cpu") -> Example:
    truth = flags.truth(changes.truth) if changes.truth else problems.perceptron
    noise, hidden = changes.noise or problems.PERCEPTRON_SD, changes.hidden or problems.HIDDEN
    name = changes.population or "Beta(3, 4)"
    population = flags.population(name) if changes.population else problems.PERCEPTRON_POPULATION
    x = _inputs(truth, population, -1, 1)
    # A truth that fewer units express leaves the others' parameters undetermined.
    for needed in range(1, hidden + 1):
        if truth is problems.perceptron and needed == problems.HIDDEN:
            best = problems.true_perceptron()
        else:
            best = _best_fit(problems.perceptron_model(hidden=needed), truth, x)
        if not (obstacle := _misfit(best, truth, x)):
            break
    limits = None
    if needed < hidden:
        obstacle = f"the truth needs only {needed} of the {hidden} hidden units"
    elif not obstacle and not _misfit(_best_fit(_with_a_constant(hidden - 1), truth, x), truth, x):
        obstacle = "one hidden unit only adds a constant, so its parameters are undetermined"
    elif not obstacle:
        best.module.to(device)
        limits, obstacle = _limits(best, problems.PERCEPTRON_BINS, population)
    model = problems.perceptron_model(hidden=hidden, sd=noise)
    return Example(model, truth, noise, population, name, changes, limits, obstacle)


class _OffsetPerceptron(tal.SigmoidPerceptron):
    def __init__(self, hidden: int) -> None:
        super().__init__(hidden)
        self.offset = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.offset


def _with_a_constant(hidden: int) -> tal.Model:
    module = _OffsetPerceptron(hidden) if hidden else tal.Polynomial(degree=0)
    return tal.Model(module, tal.Gaussian(sd=problems.PERCEPTRON_SD))


def _inputs(truth: problems.Truth, population: Any, low: float, high: float) -> Tensor:
    """Where the model must match the truth: across the population, and across the bins."""

    def inputs(score: float) -> Tensor:
        quantiles = population.ppf(scipy.stats.norm.cdf(np.linspace(-score, score, 100)))
        return torch.from_numpy(np.append(quantiles, np.linspace(low, high, 103)[1:-1]))

    far = inputs(7)  # as far as the risk's quadrature goes
    if len(undefined := far[~truth(far).isfinite()]):
        raise SystemExit(
            f"The truth has no finite value at x = {undefined[0]:.4g}; give a --truth that is "
            f"finite from {low} to {high}, and across the --population."
        )
    return inputs(3)


def _has_moment(population: Any, order: int) -> bool:
    """Whether the tails' share of that moment falls as they go out."""
    tails = np.array([1e-6, 1e-12])
    near, far = (population.isf(tails) - population.ppf(tails)) * tails ** (1 / order)
    return bool(far < 0.99 * near)


def _best_fit(model: tal.Model, truth: problems.Truth, x: Tensor) -> tal.Model:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the fit is judged by its error, converged or not
        return tal.fit(model, x, truth(x), restarts=RESTARTS).model


def _misfit(best: tal.Model, truth: problems.Truth, x: Tensor) -> str:
    """Empty if `best` is the truth."""
    error = float((best.module(x).detach() - truth(x)).abs().max())
    if error <= EXACT * max(float(truth(x).abs().max()), 1):
        return ""
    return (
        f"the truth seems to be outside the model, whose best fit found is off by up to {error:.2g}"
    )


def _limits(best: tal.Model, bins: tal.Bins, population: Any) -> tuple[tal.Asymptotics | None, str]:
    limits = tal.Asymptotics(best, bins, population)
    count = sum(parameter.numel() for parameter in best.module.parameters())
    if limits.passive_trace < count:
        return None, f"the population identifies {limits.passive_trace:.0f} of {count} parameters"
    return limits, ""
