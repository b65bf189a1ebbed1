"""Figure 2: the perceptron's risk against the budget, with and without a prior."""

import argparse
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import torchal as tal
from experiments import common, sweep
from experiments.paper import examples, flags, problems

REPLICATES = 1000
BUDGETS = (100, 150, 200, 250, 300)
PRIORS = {"plain": None, "prior sd 10": 10.0}
LEGEND = {
    "passive": ("Passive", common.GREY, "o"),
    "ALA r=0.5": ("ALA($4T^{0.5}$)", common.BLUE, "s"),
    "ALA r=0.6": ("ALA($4T^{0.6}$)", common.VERMILION, "^"),
}


def measure(points: sweep.Sweep, example: examples.Example) -> Iterator[common.Row]:
    for fit, prior_sd in PRIORS.items():
        model = tal.Model(example.model.module, example.model.likelihood, prior_sd)
        for budget in BUDGETS:
            strategies: dict[str, tal.Strategy] = {"passive": tal.Passive()}
            for power in (0.5, 0.6):
                pilot = round(4 * budget**power)
                strategies[f"ALA r={power}"] = tal.ALA(problems.PERCEPTRON_BINS, pilot)
            for name, strategy in strategies.items():
                trainer = example.trainer(strategy, budget, model)
                yield points.point({"fit": fit, "strategy": name}, trainer, truth=example.truth)


def draw_panel(
    axes: Axes, rows: list[common.Row], median: bool, limits: tal.Asymptotics | None
) -> None:
    for strategy, (label, colour, marker) in LEGEND.items():
        curve = [row for row in rows if row["strategy"] == strategy]
        style: dict[str, Any] = {"label": label, "color": colour, "marker": marker}
        if median:
            axes.plot(BUDGETS, [row["median"] for row in curve], **style)
        else:
            common.draw_band(axes, curve, "budget", "risk", "stderr", **style)
    if limits:
        axes.axhline(limits.passive_trace, color=common.GREY, ls=":", label="Passive limit")
        common.draw_limit(axes, limits.trace, "Active limit")
    axes.set(xlabel="Labels $T$", xticks=BUDGETS)


def draw(rows: list[common.Row], example: examples.Example) -> Figure:
    limits = example.limits
    plain, with_prior = ([row for row in rows if row["fit"] == fit] for fit in PRIORS)
    figure = Figure(figsize=(8, 3.2))
    left, middle, right = figure.subplots(1, 3)
    draw_panel(left, plain, False, limits)
    left.set(title="(a) Plain fit: mean", ylabel="$2T \\times$ risk", yscale="log")
    lowest = min(row["risk"] for row in plain)
    left.set_ylim(bottom=0.77 * min(lowest, limits.trace if limits else lowest))
    draw_panel(middle, plain, True, limits)
    middle.set(title="(b) Plain fit: median")
    draw_panel(right, with_prior, False, limits)
    right.set(title="(c) Prior sd 10: mean")
    figure.legend(*right.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    example.caption(figure)
    return figure


def main(options: argparse.Namespace) -> None:
    options = flags.completed(options, REPLICATES)
    example = examples.perceptron(flags.Changes.of(options), options.device)
    with sweep.sweep(options, "figure2") as points:
        rows = list(measure(points, example))
        common.save(options.output, "figure2", rows, draw(rows, example))


if __name__ == "__main__":
    main(flags.parser(__doc__, perceptron=True).parse_args())
