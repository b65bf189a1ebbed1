"""`Auto` on Sugiyama's test (JMLR 2006), the paper's perceptron, and two replays of real data."""

import argparse
import csv
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.stats
from matplotlib.figure import Figure
from torch import Tensor

import torchal as tal
from experiments import chwirut, common, sweep
from experiments.paper import problems

ALICE = {0: 2.08, 0.005: 2.10, 0.05: 4.61}
"""Sugiyama's published mean squared errors, times 1000, by the size of the departure."""
PERCEPTRON_SHARE = 10
"""Its fits are slow, so it gets one in so many of the replicates."""
STRATEGIES = {"Passive": tal.Passive(), "Auto": tal.Auto()}
COLOURS = {"Passive": common.GREY, "Auto": common.VERMILION}


def sugiyama_truth(departure: float, x: Tensor) -> Tensor:
    z = (x - 0.2) / 0.4
    return 1 - x + x**2 + departure * (z**3 - 3 * z) / 6**0.5


def sugiyama(points: sweep.Sweep) -> Iterator[common.Row]:
    """1000 times the mean squared error, which is 2 sd^2 times the KL loss."""
    model = tal.Model(tal.Polynomial(degree=2), tal.Gaussian(sd=0.3))
    for departure, published in ALICE.items():
        labels = {"trial": "Sugiyama", "setting": departure}
        for name, strategy in STRATEGIES.items():
            trainer = tal.Trainer(model, strategy, scipy.stats.norm(0.2, 0.4), budget=100)
            truth = partial(sugiyama_truth, departure)
            yield points.point({**labels, "strategy": name}, trainer, 2000 * 0.3**2, truth=truth)
        yield {**labels, "strategy": "ALICE, published", "budget": 100, "risk": published}


def perceptron(points: sweep.Sweep) -> Iterator[common.Row]:
    """2T times the risk. `Auto` is given no prior."""
    fewer = max(points.options.replicates // PERCEPTRON_SHARE, 2)
    bare, with_prior = problems.perceptron_model(), problems.perceptron_model(prior_sd=10.0)
    for budget in (100, 300):
        ala = tal.ALA(problems.PERCEPTRON_BINS, pilot=round(4 * budget**0.5))
        for name, model, strategy in (
            ("Passive, prior", with_prior, tal.Passive()),
            ("Auto", bare, tal.Auto()),
            ("ALA, prior", with_prior, ala),
        ):
            yield points.point(
                {"trial": "Perceptron", "setting": budget, "strategy": name},
                tal.Trainer(model, strategy, problems.PERCEPTRON_POPULATION, budget),
                replicates=fewer,
                truth=problems.perceptron,
            )


def replayed(
    points: sweep.Sweep, trial: str, model: tal.Model, replay: tal.Replay
) -> Iterator[common.Row]:
    """The percentage by which the mean squared error exceeds that of a fit to all the rows."""
    least = float(replay.loss(tal.fit(model, replay.x, replay.y).predict))

    def excess(predict: Any) -> Tensor:
        return replay.loss(predict) / least - 1

    for budget in (30, 200):
        for name, strategy in STRATEGIES.items():
            labels = {"trial": trial, "setting": budget, "strategy": name}
            trainer = tal.Trainer(model, strategy, replay.x, budget)
            yield points.point(labels, trainer, 100, oracle=replay.oracle, loss=excess)


def diamonds() -> tal.Replay:
    """Price by carat."""
    with common.reference_data("pools", "diamonds.csv").open(newline="") as file:
        pairs = np.array([(row["carat"], row["price"]) for row in csv.DictReader(file)], float)
    return tal.Replay(*pairs.T)


def draw(rows: list[common.Row]) -> Figure:
    figure = Figure(figsize=(7.2, 4.8))
    labels = {
        "Sugiyama": (r"Departure $\delta$", r"Mean squared error $\times$ 1000"),
        "Perceptron": ("Labels $T$", r"$2T\,\times$ risk"),
        "Diamonds": ("Labels", "Excess mean squared error, %"),
        "Chwirut1": ("Labels", "Excess mean squared error, %"),
    }
    for axes, (trial, (across, up)) in zip(figure.subplots(2, 2).flat, labels.items(), strict=True):
        own = [row for row in rows if row["trial"] == trial]
        names = list(dict.fromkeys(row["strategy"] for row in own))
        for place, name in enumerate(names):
            bars = [row for row in own if row["strategy"] == name]
            axes.bar(
                np.arange(len(bars)) + 0.25 * (place - (len(names) - 1) / 2),
                [row["risk"] for row in bars],
                width=0.23,
                yerr=[row.get("stderr", 0) for row in bars],
                color=COLOURS.get(name.split(",")[0], common.BLUE),
                label=name,
            )
        axes.set_xticks(range(len(bars)), labels=[str(row["setting"]) for row in bars])
        axes.set(title=trial, xlabel=across, ylabel=up)
        axes.margins(y=0.45)
        axes.legend(ncols=2, loc="upper left")
    return figure


def main(options: argparse.Namespace) -> None:
    quadratic = tal.Model(tal.Polynomial(degree=2), tal.Gaussian())
    decay = tal.Model(chwirut.Chwirut(), tal.Gaussian())
    with sweep.sweep(options, "auto_trials") as points:
        rows = [
            *sugiyama(points),
            *perceptron(points),
            *replayed(points, "Diamonds", quadratic, diamonds()),
            *replayed(points, "Chwirut1", decay, chwirut.load()),
        ]
        common.print_table(rows)
        common.save(options.output, "auto_trials", rows, draw(rows))


if __name__ == "__main__":
    main(sweep.parser(__doc__, replicates=10_000).parse_args())
