"""Ordinary networks under the Trainer's defaults, beside Gaussian processes and Adam.

Everything is in natural units. A ratio is the geometric mean of Auto's test error over a rival's,
paired by task and seed.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from torch import nn

import torchal as tal
from experiments import common
from experiments.networks import rivals, tasks
from experiments.networks.simulators import APPLIED, HELD_OUT, ROBOT_ARM, STANDARD, Simulator

BUDGET, NOISE = 100, 0.05
STRATEGIES = {"Auto": tal.Auto(), "SpaceFilling": tal.SpaceFilling(), "Passive": tal.Passive()}
COLOURS = {
    "Auto": common.VERMILION,
    "SpaceFilling": common.BLUE,
    "Passive": common.GREY,
    "Adam": common.ORANGE,
    "GP": common.GREEN,
    "active GP": common.PURPLE,
}
LEGENDS = {
    "Auto": "torchal",
    "SpaceFilling": "torchal's fit, evenly spread labels",
    "Passive": "torchal's fit, random labels",
    "Adam": "Adam, evenly spread labels",
    "GP": "Gaussian process, evenly spread",
}
ALL = ("Auto", "SpaceFilling", "Adam", "GP", "active GP")
FAMILIES = {"standard": STANDARD, "applied": APPLIED, "held-out": HELD_OUT}
SHAPES: dict[str, dict[str, Any]] = {
    "ReLU": {"activation": nn.ReLU},
    "SiLU": {"activation": nn.SiLU},
    "two hidden layers": {"hidden": (16, 16)},
    "30 parameters": {"hidden": (4,)},
    "1,000 parameters": {"hidden": (125,)},
    "20,000 parameters": {"hidden": (138, 138)},
}
SHAPE_TASKS = ("OTL circuit", "Friedman", "piston")


def trial(
    make_task: Callable[[int], tasks.Task],
    seed: int,
    methods: Sequence[str],
    budget: int = BUDGET,
    hidden: Sequence[int] = (32,),
    activation: type[nn.Module] = nn.Tanh,
) -> Iterator[common.Row]:
    """Each method's error and CPU time, from one initial network."""
    for method in methods:
        task, coverage = make_task(seed), np.nan
        torch.manual_seed(seed)
        sizes = task.test_x.shape[1], *hidden, task.test_y.shape[1]
        layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
        network, began = nn.Sequential(*layers[:-1]), time.process_time()
        if method in STRATEGIES:
            model = tal.Model(network, task.likelihood)
            trainer = tal.Trainer(model, STRATEGIES[method], task.population, budget)
            fit = trainer.run(task.oracle, seed).fit
            outputs: Any = fit.predict(task.test_x)
        elif method == "Adam":
            outputs = rivals.adam(task, network, budget)
        else:
            rival = rivals.gaussian_process if method == "GP" else rivals.active_gaussian_process
            outputs = rival(task, budget)
        seconds = time.process_time() - began
        if method == "Auto":
            _, _, low, high = (end.view(task.test_y.shape).numpy() for end in fit.band(task.test_x))
            coverage = float(np.mean((low <= task.test_y) & (task.test_y <= high)))
        numbers = {"error": task.error(outputs), "coverage": coverage, "seconds": seconds}
        yield {"budget": budget, "seed": seed, "method": method, **numbers}


def cases(part: str) -> Iterator[tuple[str, str, Callable[[int], Iterator[common.Row]]]]:
    """Each case's group, its task's name, and its trial as a function of the seed."""

    def of(simulator: Simulator, noise: float = NOISE, classes: int = 0) -> Any:
        return partial(tasks.simulated, simulator, noise, classes=classes)

    for name, simulator in FAMILIES.get(part, {}).items():
        yield part, name, partial(trial, of(simulator), methods=ALL)
    if part == "noise-free":
        for name in (name for name in STANDARD if name != "Branin"):  # a GP gets four digits of it
            yield part, name, partial(trial, of(STANDARD[name], 0.0), methods=ALL)
    if part == "shapes":
        run = partial(trial, methods=ALL[:3])
        for (shape, options), name in product(SHAPES.items(), SHAPE_TASKS):
            if shape != "20,000 parameters" or name == SHAPE_TASKS[0]:  # a minute a run
                yield shape, name, partial(run, of(STANDARD[name]), **options)
        yield "two outputs", "robot arm", partial(run, of(ROBOT_ARM))
        for name in SHAPE_TASKS:
            yield "three classes", name, partial(run, of(STANDARD[name], 0.3, classes=3))
    if part == "curve":
        for budget in (25, 50, 100, 200):
            run = partial(trial, of(STANDARD["piston"]), methods=list(LEGENDS), budget=budget)
            yield f"piston, {budget}", "A piston's cycle time, from 7 inputs", run
    if part == "real":
        for name, budget in product(("diamonds", "bikeshare"), (50, 100, 200)):
            task, methods = partial(tasks.recorded, name), list(STRATEGIES)
            yield f"{name}, {budget}", name, partial(trial, task, methods=methods, budget=budget)


def summary(table: pd.DataFrame) -> Iterator[common.Row]:
    for group, rows in table.groupby("group", sort=False):
        logs = np.log(rows.pivot_table("error", ["task", "seed"], "method", sort=False))
        ratios = np.exp(logs.rsub(logs.pop("Auto"), axis=0).mean())
        seconds = rows.groupby("method")["seconds"].median()
        own = {"coverage": rows["coverage"].mean(), "seconds": seconds["Auto"]}
        trainings = (
            {"Adam trainings": seconds["Auto"] / seconds["Adam"]} if "Adam" in seconds else {}
        )
        yield {"group": group, **own, **trainings, **{f"over {k}": v for k, v in ratios.items()}}


def draw_curves(table: pd.DataFrame) -> Figure:
    groups = table.assign(error=np.log(table["error"])).groupby("task")
    figure = Figure(figsize=(2.6 + 2.3 * len(groups), 2.9))
    panels = figure.subplots(1, len(groups), squeeze=False)[0]
    for axes, (name, rows) in zip(panels, groups, strict=True):
        curves = np.exp(rows.pivot_table("error", "budget", "method", sort=False))
        for method, curve in curves.items():
            width = 2.2 if method == "Auto" else 1.2
            axes.loglog(curve, "o-", color=COLOURS[method], lw=width, label=LEGENDS[method])
        axes.set(title=name, xlabel="Labels")
        axes.set_xticks(curves.index, curves.index)
        axes.xaxis.set_ticks([], minor=True)
        plain_ticks(axes.yaxis, (1, 1.5, 2, 3, 5, 7))
    panels[0].set_ylabel("Test rms error, in sds")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure


def plain_ticks(axis: Axis, multiples: Sequence[float]) -> None:
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_major_formatter("{x:g}")
    axis.set_ticks([], minor=True)


def draw(table: pd.DataFrame, part: str) -> Figure:
    if table["budget"].nunique() > 1:
        return draw_curves(table)
    errors = table.assign(error=np.log(table["error"]))
    means = errors.pivot_table(
        "error", "group" if part == "shapes" else "task", "method", sort=False
    )
    figure = Figure(figsize=(5.6, 1.3 + 0.25 * len(means)))
    axes = figure.subplots()
    for method, column in np.exp(means).items():
        own = method == "Auto"
        style = {"color": COLOURS[method], "markersize": 6 if own else 4, "zorder": 2 + own}
        axes.semilogx(column, column.index, "o" if own else "d", label=method, **style)
    axes.set(xlabel=f"Test rms error after {BUDGET} labels, in standard deviations")
    plain_ticks(axes.xaxis, (1, 2, 5))
    axes.grid(axis="y", lw=0.3)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=5, handletextpad=0, columnspacing=1)
    return figure


def main(options: argparse.Namespace) -> None:
    # Plain maximum likelihood, which the baselines give a small network, often runs off.
    warnings.simplefilter("ignore", tal.ConvergenceWarning)
    for part in options.parts:
        rows = [
            {"group": group, "task": name, **row}
            for group, name, run in cases(part)
            for seed in range(options.seed, options.seed + options.replicates)
            for row in run(seed)
        ]
        table = pd.DataFrame(rows)
        common.save(options.output, f"surrogates_{part}", rows, draw(table, part))
        common.print_table(list(summary(table)))


if __name__ == "__main__":
    parts = [*FAMILIES, "noise-free", "shapes", "real", "curve"]
    parser = common.parser(__doc__, replicates=5)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    main(parser.parse_args())
