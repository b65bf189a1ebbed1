"""Batch selection by the determinant: the best four inputs for a quadratic."""

import argparse

import numpy as np
from matplotlib.figure import Figure

import torchal as tal
from experiments import common
from experiments.lecture import quadratic

RUNS = 4


def best_inputs(seed: int = 0, device: str = "cpu") -> np.ndarray:
    model = quadratic.model(device)
    plan = tal.exact_design(model, quadratic.INTERVAL, tal.DOptimal(), n=RUNS, seed=seed)
    return np.sort(plan.points[:, 0].cpu().numpy())


def draw(plans: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(7.2, 2.9))
    left, right = figure.subplots(1, 2)
    for (name, x), colour in zip(plans.items(), (common.BLUE, common.GREY), strict=True):
        label = f"{name}: det $X'X$ = {np.linalg.det(quadratic.gram(x)):.2f}"
        variance = quadratic.prediction_variance(x, quadratic.GRID)
        left.plot(quadratic.GRID, variance, color=colour, label=label)
        repeat = quadratic.repeats(x)
        left.plot(x, (0.05 if colour == common.GREY else 0.13) + 0.07 * repeat, "o", color=colour)
    left.set(title="(a) Four inputs", xlabel="$x$", ylabel=r"Var $\hat y(x)\,/\,\sigma^2$")
    left.set_ylim(0, 1.4)
    left.legend(loc="upper center")
    volumes = [np.linalg.det(quadratic.gram([-1, 0, 1, x])) for x in quadratic.GRID[::4]]
    right.plot(quadratic.GRID[::4], volumes)
    right.set(title="(b) After $-1$, 0 and 1", xlabel="The fourth input", ylabel="det $X'X$")
    return figure


def main(options: argparse.Namespace) -> None:
    best = best_inputs(options.seed, options.device)
    plans = {"Determinant": best, "Evenly spaced": np.linspace(-1, 1, RUNS)}
    rows = [
        {
            "plan": name,
            **{f"x{place}": value for place, value in enumerate(x.tolist(), 1)},
            "determinant": float(np.linalg.det(quadratic.gram(x))),
        }
        for name, x in plans.items()
    ]
    common.print_table(rows)
    common.save(options.output, "lecture_batch", rows, draw(plans))


if __name__ == "__main__":
    main(common.parser(__doc__).parse_args())
