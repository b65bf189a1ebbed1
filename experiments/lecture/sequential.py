"""Sequential selection by the largest prediction variance, drawn pick by pick."""

import argparse

import numpy as np
import scipy.stats
from matplotlib.figure import Figure

import torchal as tal
from experiments import common
from experiments.lecture import quadratic

FIRST = (-1.0, 0.0, 1.0)
PICKS = 6


def inputs(seed: int = 0, device: str = "cpu") -> np.ndarray:
    """The lecture's three first inputs, then the picks. No label affects them."""
    strategy = tal.Sequential(quadratic.INTERVAL, tal.DOptimal())
    population, budget = scipy.stats.uniform(-1, 2), len(FIRST) + PICKS
    trainer = tal.Trainer(quadratic.model(device), strategy, population, budget)
    state = trainer.start(seed)
    for x in FIRST:
        state = trainer.tell(state, [x], [0.0])
    while not state.done:
        state = trainer.tell(state, trainer.ask(state), [0.0])
    return state.x[:, 0].cpu().numpy()


def draw(x: np.ndarray) -> Figure:
    figure = Figure(figsize=(7.2, 3.9))
    panels = figure.subplots(2, PICKS // 2, sharex=True, sharey=True)
    for count, axes in enumerate(panels.flat, len(FIRST)):
        known, pick = x[:count], x[count : count + 1]
        axes.plot(quadratic.GRID, quadratic.prediction_variance(known, quadratic.GRID))
        repeat = quadratic.repeats(known)
        axes.plot(known, 0.04 + 0.06 * repeat, "o", color=common.GREY, label="Measured")
        peak = quadratic.prediction_variance(known, pick)
        axes.plot(pick, peak, "*", color=common.VERMILION, ms=10, label="Next pick")
        axes.set(title=f"After {count} inputs", ylim=(0, 1.1))
    figure.supxlabel("$x$", fontsize=10)
    figure.supylabel(r"Var $\hat y(x)\,/\,\sigma^2$", fontsize=10)
    axes.legend(loc="upper center")
    return figure


def main(options: argparse.Namespace) -> None:
    x = inputs(options.seed, options.device)
    rows = [
        {
            "pick": count + 1,
            "x": float(x[count]),
            "variance": quadratic.prediction_variance(x[:count], x[count : count + 1]).item(),
        }
        for count in range(len(FIRST), len(x))
    ]
    common.print_table(rows)
    common.save(options.output, "lecture_sequential", rows, draw(x))


if __name__ == "__main__":
    main(common.parser(__doc__).parse_args())
