"""Single runs, Monte Carlo risk, and the theory, mostly for a growth curve."""

from functools import partial
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats
from torch import Tensor, nn

import torchal as tal
from experiments.benchmarks.features.feature import Feature, Jobs, Random
from experiments.benchmarks.features.fits import (
    GROWTH_START,
    first_error,
    growth,
    growth_data,
    growth_model,
)

DAYS, BINS, SD = scipy.stats.beta(2, 4, scale=30), tal.Bins(0, 30, 6), 2.0


def truth(day: Tensor) -> Tensor:
    return 62 * (-4.4 * (-0.21 * day).exp()).exp()


def by_curve_fit(day: np.ndarray, size: np.ndarray, start: Any = None) -> tuple[Any, Any]:
    start = [*GROWTH_START.values()] if start is None else start
    return scipy.optimize.curve_fit(growth, day, size, start)


def one_run(strategy: tal.Strategy, budget: int, random: Random) -> Jobs:
    def run() -> float:
        trainer = tal.Trainer(growth_model(SD), strategy, DAYS, budget)
        return first_error(trainer.run(lambda day: random.normal(truth(day), SD)).fit)

    return {"torchal": run}


def sequential(budget: int, random: Random) -> Jobs:
    """The peer refits after each label, and measures where the prediction is least sure."""
    grid = np.linspace(0, 30, 121)

    def by_hand() -> float:
        day = DAYS.rvs(6, random)
        size, estimate = random.normal(growth(day), SD), None
        while True:
            estimate, _ = by_curve_fit(day, size, estimate)
            steps = np.eye(3) * 1e-6
            nodes = np.concatenate([grid, day])
            slopes = np.stack([growth(nodes, *estimate + step) for step in steps], 1)
            slopes = (slopes - growth(nodes, *estimate)[:, None]) / 1e-6
            offered, taken = np.split(slopes, [len(grid)])
            covariance = SD**2 * np.linalg.inv(taken.T @ taken)
            if len(day) == budget:
                return covariance[0, 0] ** 0.5
            day = np.append(day, grid[(offered @ covariance * offered).sum(1).argmax()])
            size = np.append(size, random.normal(growth(day[-1]), SD))

    strategy = tal.Sequential(tal.Points(grid), tal.DOptimal())
    return one_run(strategy, budget, random) | {"a curve_fit loop": by_hand}


def risk_of(strategy: tal.Strategy, replicates: int, random: Random, **options: Any) -> Jobs:
    trainer = tal.Trainer(growth_model(SD), strategy, DAYS, 80, **options)
    return {"torchal": lambda: 160 * tal.risk(trainer, truth, replicates, progress=False).mean}


def passive_risk(replicates: int, random: Random, **options: Any) -> Jobs:
    """The peer makes one search a replicate, and torchal by default four."""
    nodes = DAYS.ppf((np.arange(400) + 0.5) / 400)

    def by_hand() -> float:
        days = DAYS.rvs((replicates, 80), random)
        sizes, expected = random.normal(growth(days), SD), growth(nodes)
        fits = (by_curve_fit(day, size)[0] for day, size in zip(days, sizes, strict=True))
        return 80 * np.mean([np.square(growth(nodes, *fit) - expected).mean() for fit in fits]) / 4

    return risk_of(tal.Passive(), replicates, random, **options) | {"a curve_fit loop": by_hand}


one_start = partial(passive_risk, restarts=0)


def logistic_risk(replicates: int, random: Random) -> Jobs:
    pool, slopes = random.standard_normal((1000, 4)), np.array([1, -0.5, 0.3, 0])
    model = tal.Model(nn.Linear(4, 1, bias=False), tal.Bernoulli())
    trainer, chances = (
        tal.Trainer(model, tal.Passive(), pool, 250),
        scipy.special.expit(pool @ slopes),
    )

    def by_torchal() -> float:
        risk = tal.risk(trainer, lambda x: x @ x.new_tensor(slopes), replicates, progress=False)
        return 500 * risk.mean

    def loss_by_statsmodels() -> float:
        from statsmodels.api import Logit

        rows = random.integers(len(pool), size=250)
        fitted = Logit(random.binomial(1, chances[rows]), pool[rows]).fit(disp=False).predict(pool)
        return scipy.special.rel_entr([chances, 1 - chances], [fitted, 1 - fitted]).sum(0).mean()

    return {
        "torchal": by_torchal,
        "a statsmodels loop": lambda: (
            500 * np.mean([loss_by_statsmodels() for _ in range(replicates)])
        ),
    }


def replayed(replicates: int, random: Random) -> Jobs:
    day = growth_data(300, random)[0].round()
    replay = tal.Replay(day, random.normal(growth(day), SD))
    trainer = tal.Trainer(growth_model(), tal.ALA(tal.Points(replay.levels)), replay.x, 80)
    job = partial(tal.risk, trainer, oracle=replay.oracle, loss=replay.loss, progress=False)
    return {"torchal": lambda: job(replicates=replicates).mean}


def conditional(replicates: int, random: Random) -> Jobs:
    trainer = tal.Trainer(growth_model(SD), tal.ALA(BINS), DAYS, 80)
    return {"torchal": lambda: 160 * tal.conditional_risk(trainer, replicates, progress=False).mean}


def asymptotics(bins: int, random: Random) -> Jobs:
    def expand() -> float:
        return 2000 * tal.Asymptotics(growth_model(SD), tal.Bins(0, 30, bins), DAYS).risk(1000, 100)

    return {"torchal": expand}


def labels(count: int, random: Random) -> Jobs:
    """The target is one that passive learning reaches with about `count` labels."""
    job = partial(tal.labels_needed, growth_model(SD), BINS, DAYS, risk=1.5 / count)
    return {"torchal": lambda: job().passive}


def pilot(budget: int, random: Random) -> Jobs:
    return {"torchal": lambda: tal.best_pilot(growth_model(SD), BINS, DAYS, budget)}


ERROR, RISK = "a standard error", "2T times the risk"
SEQUENTIAL = tal.Sequential(tal.Box(0, 30), tal.IOptimal(), batch=8)
FEATURES = [
    Feature("`Trainer.run`, `ALA2`", "labels", (40, 5000), partial(one_run, tal.ALA2(BINS)), ERROR),
    Feature("`Trainer.run`, `Auto`", "labels", (40, 5000), partial(one_run, tal.Auto()), ERROR),
    Feature("`Trainer.run`, `Sequential`", "labels", (20, 500), sequential, ERROR),
    Feature("`risk`, `Passive`", "replicates", (100, 20_000), passive_risk, RISK),
    Feature("`risk`, `Passive`, `restarts=0`", "replicates", (100, 20_000), one_start, RISK),
    Feature("`risk`, `Passive`, logistic", "replicates", (100, 10_000), logistic_risk, RISK),
    Feature("`risk`, `ALA`", "replicates", (100, 10_000), partial(risk_of, tal.ALA(BINS)), RISK),
    Feature("`risk`, `Auto`", "replicates", (100, 10_000), partial(risk_of, tal.Auto()), RISK),
    Feature(
        "`risk`, `Sequential`", "replicates", (100, 10_000), partial(risk_of, SEQUENTIAL), RISK
    ),
    Feature("`risk`, a `Replay`", "replicates", (100, 10_000), replayed, "the squared error"),
    Feature("`conditional_risk`", "replicates", (100, 10_000), conditional, RISK),
    Feature("`Asymptotics`", "bins", (6, 60), asymptotics, RISK),
    Feature("`labels_needed`", "labels", (40, 2000), labels, "passive labels"),
    Feature("`best_pilot`", "labels", (40, 2000), pilot, "the pilot"),
]
