"""`Auto` against passive learning on wrong models of many kinds, in scaled excess risk."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor

import torchal as tal
from experiments import common, sweep
from experiments.misspecification import excess_risk
from torchal.estimation.uncertainty.covariance import covariance
from torchal.learning.simulation.oracles import KnownTruth
from torchal.learning.simulation.risk import play

NOISE = tal.Gaussian(sd=0.3)
NORMAL, UNIFORM = stats.norm(), stats.uniform()


class Case(NamedTuple):
    model: tal.Model
    population: Any
    truth: Callable[[Tensor], Tensor]
    space: tal.Box | None = None
    budget: int = 200


def polynomial(degree: int, likelihood: Any = NOISE) -> tal.Model:
    return tal.Model(tal.Polynomial(degree), likelihood)


def plane(inputs: int, likelihood: Any = NOISE, outputs: int = 1) -> tal.Model:
    module = torch.nn.Linear(inputs, outputs)
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)
    return tal.Model(module, likelihood)


def cases() -> dict[str, Case]:
    generator = np.random.default_rng(0)
    two_humps = generator.normal(generator.choice([-1.0, 1.5], 3000), 0.4)
    correlated = stats.multivariate_normal(cov=0.5 + 0.5 * np.eye(3))
    unit, cube = tal.Box([0.0], [1.0]), tal.Box([0.0] * 3, [1.0] * 3)
    cubic, logistic = polynomial(3), polynomial(1, tal.Bernoulli())
    saturation = tal.Model(tal.MichaelisMenten(), tal.Gaussian(sd=0.05))
    return {
        "Cubic; a kink": Case(cubic, stats.beta(2, 3), lambda x: (x - 0.3).abs(), unit),
        "Cubic; a step": Case(cubic, stats.beta(2, 5), lambda x: 0.3 * (x > 0.25), unit),
        "Cubic; a spike, uniform": Case(
            cubic, UNIFORM, lambda x: torch.exp(-2000 * (x - 0.4) ** 2), unit
        ),
        "Cubic; a root, U-shaped": Case(cubic, stats.beta(0.7, 0.7), torch.sqrt, unit),
        "Cubic; 30 labels": Case(cubic, stats.beta(2, 2), lambda x: torch.sin(7 * x), unit, 30),
        "Quadratic; a wave, gamma": Case(polynomial(2), stats.gamma(3), lambda x: 0.1 * x.sin()),
        "Quadratic; samples, two humps": Case(polynomial(2), two_humps, torch.tanh),
        "Line; a far wider box": Case(
            polynomial(1), UNIFORM, lambda x: 0.05 * x**2, tal.Box([-5.0], [5.0])
        ),
        "Michaelis-Menten; a Hill curve": Case(
            saturation, stats.lognorm(1), lambda x: x**1.5 / (1 + x**1.5), budget=60
        ),
        "Three inputs; a product": Case(
            plane(3), [stats.beta(2, 3)] * 3, lambda x: 3 * x.prod(1), cube
        ),
        "Three inputs; correlated": Case(plane(3), correlated, lambda x: x.tanh().sum(1)),
        "Eight inputs; a ridge": Case(plane(8), [NORMAL] * 8, lambda x: 0.3 * x[:, 0].abs()),
        "Logistic; right": Case(logistic, NORMAL, lambda x: 3 * x - 2),
        "Logistic; a wave": Case(
            logistic, stats.beta(5, 4), lambda x: 6 * x - 3 + torch.sin(12 * x), unit
        ),
        "Logistic; 2% wrong labels": Case(
            logistic, NORMAL, lambda x: torch.logit(0.02 + 0.96 * torch.sigmoid(5 * x))
        ),
        "Logistic; three inputs": Case(
            plane(3, tal.Bernoulli()), [NORMAL] * 3, lambda x: x.sum(1) - 0.4 * x[:, 0] ** 2
        ),
        "Poisson; a linear rate": Case(
            polynomial(1, tal.Poisson()), stats.gamma(2), lambda x: torch.log(0.5 + x)
        ),
        "Three classes; curved": Case(
            plane(1, tal.Categorical(), 3), NORMAL, lambda x: torch.cat([x, 1 - x**2, -x], 1)
        ),
    }


def coverage(case: Case, replicates: int, seed: int) -> common.Row:
    """How often Auto's 95% intervals hold the population's best parameters, for the worst of them.

    A softmax's own weights are undetermined, so each class's are taken less the first class's.
    """
    loop = tal.Trainer(case.model, tal.Auto(case.space), case.population, case.budget).loop
    model, world = loop.setting.model, KnownTruth(loop.setting, case.truth, None, None)
    data, fits = loop.strategy.conclude(loop.setting, play(loop, world, seed, range(replicates)))
    contrasts = torch.eye(len(model.start), dtype=torch.float64)
    if case.model.likelihood == tal.Categorical():
        by_class = contrasts.unflatten(0, (-1, model.output_count))
        contrasts = (by_class[:, 1:] - by_class[:, :1]).flatten(0, 1)
    known = covariance(model, data, fits)
    stderr = known.stderr(contrasts.expand(replicates, -1, -1))
    reach = torch.tensor(stats.t.ppf(0.975, known.freedom))[:, None] * stderr
    errors = (fits.theta - world.divergence.best().theta) @ contrasts.T
    # What an interval of the right width would be, had the errors' size been known.
    ideal = errors.abs().quantile(0.95, dim=0)
    return {
        "coverage": float((errors.abs() <= reach).double().mean(0).min()),
        "width": float((reach.median(0).values / ideal).mean()),
    }


def draw(rows: Sequence[common.Row]) -> Figure:
    figure = Figure(figsize=(5.6, 4.4))
    axes = figure.subplots()
    passive, auto = (np.array([(r["risk"], r["stderr"]) for r in rows[i::2]]).T for i in (0, 1))
    ratio = auto[0] / passive[0]
    error = ratio * np.hypot(auto[1] / auto[0], passive[1] / passive[0])
    names = [row["case"] for row in rows[::2]]
    axes.errorbar(ratio, names, xerr=2 * error, fmt="o", color=common.VERMILION, lw=1)
    axes.axvline(1, color=common.GREY, lw=0.9)
    axes.set(xlim=(0, None), xlabel="Auto's excess risk over passive's, ± 2 standard errors")
    axes.invert_yaxis()
    return figure


def main(options: argparse.Namespace) -> None:
    with sweep.sweep(options, "departures") as points:
        rows = [
            dict(
                points.point(
                    {"case": name, "strategy": type(strategy).__name__},
                    tal.Trainer(case.model, strategy, case.population, case.budget),
                    measure=excess_risk,
                    truth=case.truth,
                )
            )
            for name, case in cases().items()
            for strategy in (tal.Passive(), tal.Auto(case.space))
        ]
        for row, case in zip(rows[1::2], cases().values(), strict=True):
            row |= coverage(case, options.replicates, options.seed)
        common.print_table(rows)
        common.save(options.output, "departures", rows, draw(rows))


if __name__ == "__main__":
    main(sweep.parser(__doc__, replicates=2000).parse_args())
