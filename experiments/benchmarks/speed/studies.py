"""Risk studies: the two that the yardsticks know, and others that nothing was tuned to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import scipy.stats
import torch
from torch import Tensor, nn

import torchal as tal
from experiments.benchmarks.risk import perceptron_trainer
from experiments.paper import problems

UNIT = scipy.stats.uniform(0, 1)


class Study(NamedTuple):
    trainer: tal.Trainer
    truth: Callable[[Tensor], Tensor]
    replicates: int
    noise: tal.Likelihood | None = None

    def risk(self, **options: Any) -> float:
        found = tal.risk(*self[:3], noise=self.noise, progress=False, **options)
        return 2 * self.trainer.budget * float(found.losses.median())


def seeded(*layers: Callable[[], nn.Module]) -> nn.Module:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(*(layer() for layer in layers)).double()


def paper(strategy: tal.Strategy | None = None, replicates: int = 600) -> Study:
    usual = perceptron_trainer()
    trainer = tal.Trainer(usual.model, strategy or tal.Passive(), usual.population, usual.budget)
    return Study(trainer, problems.perceptron, replicates)


def curve(strategy: tal.Strategy | None = None, replicates: int = 2500) -> Study:
    start = {"low": 0.5, "high": 8.0, "mid": 4.0, "rate": 0.7}
    module = tal.Formula("y ~ low + (high - low)/(1 + exp(rate*(mid - x)))", start)
    model, doses = tal.Model(module, tal.Gaussian(sd=0.4)), scipy.stats.uniform(0, 10)
    trainer = tal.Trainer(model, strategy or tal.Passive(), doses, 48)
    return Study(trainer, lambda x: 1 + 9 * torch.sigmoid(1.2 * (x - 5)), replicates)


def typed(
    formula: str, truth: dict[str, float], likelihood: tal.Likelihood, **limits: Any
) -> Study:
    """Its search starts a third away from the truth."""
    start = tal.Formula(formula, {name: 4 * value / 3 for name, value in truth.items()})
    model = tal.Model(start, likelihood, **limits)
    trainer = tal.Trainer(model, tal.Passive(), [UNIT] * len(model.columns.names or "x"), 120)
    noise = None if likelihood.can_simulate else tal.Gaussian(0.1)
    return Study(trainer, tal.Formula(formula, truth), 1000, noise)


class TwoOutputs(nn.Module):
    """What is left of a substance, and what it has become."""

    def __init__(self, *values: float) -> None:
        super().__init__()
        self.b = nn.Parameter(torch.tensor(values, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        first, second = (-self.b[1] * x).exp(), (-self.b[2] * x).exp()
        return self.b[0] * torch.cat([first, second - first], 1)


def two_outputs() -> Study:
    model = tal.Model(TwoOutputs(1, 3, 2), tal.Gaussian([0.05, 0.1]))
    return Study(tal.Trainer(model, tal.Passive(), UNIT, 60), TwoOutputs(2, 5, 1), 1000)


def network() -> Study:
    module = seeded(lambda: nn.Linear(3, 3), nn.Tanh, lambda: nn.Linear(3, 1))
    model = tal.Model(module, tal.Gaussian(0.1), prior_sd=3)
    trainer = tal.Trainer(model, tal.Passive(), [UNIT] * 3, 200)
    return Study(trainer, lambda x: (3 * x[:, 0] * x[:, 1]).sin() + x[:, 2], 150)


HEADLINE = {"perceptron": paper, "curve": curve}

UNTUNED: dict[str, Callable[[], Study]] = {
    "perceptron, ALA": lambda: paper(tal.ALA(problems.PERCEPTRON_BINS, 69), 300),
    "curve, ALA": lambda: curve(tal.ALA(tal.Bins(0, 10, count=5), 16), 2000),
    "curve, Auto": lambda: curve(tal.Auto(), 600),
    "damped wave, unknown sd": lambda: typed(
        "a*exp(-k*x)*cos(w*x + p)", {"a": 2, "k": 1, "w": 6, "p": 0.5}, tal.Gaussian()
    ),
    "Hill curve, bounded, Student's t": lambda: typed(
        "top*x^h/(K^h + x^h)",
        {"top": 3, "h": 2, "K": 0.3},
        tal.StudentT(4, 0.1),
        bounds={"h": (0.5, 3)},
        positive=["K"],
    ),
    "Poisson, two inputs": lambda: typed(
        "log(b + v*s/(K + s + i*s))",
        {"b": 2, "v": 60, "K": 0.2},
        tal.Poisson(),
        positive=["b", "K"],
    ),
    "binomial peak": lambda: typed(
        "c + a*exp(-((x - m)/w)^2)", {"c": -2, "a": 4, "m": 0.4, "w": 0.25}, tal.Binomial(10)
    ),
    "two outputs": two_outputs,
    "3-3-1 tanh network": network,
}
