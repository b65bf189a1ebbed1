"""Figures 3 and 4, and their like for Beta(6, 5): the cubic's risk against the pilot's size."""

import argparse

from matplotlib.figure import Figure

import torchal as tal
from experiments import common, sweep
from experiments.paper import examples, flags
from experiments.paper.problems import D_OPTIMAL, UNIT_BINS

REPLICATES = 10_000
BUDGET = 200
PILOTS = (6, 10, 14, 20, 28, 38, 48, 64, 80, 100, 120, 135, 150, 165, 180, 190, 200)
FIGURES = {"figure3": (2, 3), "figure4": (5, 4), "figure4_interior": (6, 5)}


def draw(rows: list[common.Row], example: examples.Example) -> Figure:
    passive, d_optimal, *curve = rows
    figure = Figure(figsize=(4.8, 3.6))
    axes = figure.subplots()
    common.draw_band(axes, curve, "pilot", "risk", "stderr", marker="o", label="ALA($t$)")
    for row, label, colour in (
        (passive, "Passive", common.GREY),
        (d_optimal, "D-optimal", common.GREEN),
    ):
        ends = [{**row, "pilot": pilot} for pilot in (0, BUDGET)]
        common.draw_band(axes, ends, "pilot", "risk", "stderr", color=colour, lw=0.9, label=label)
    if example.limits:
        common.draw_limit(axes, example.limits.trace, "Limit (3.5)")
    axes.set(xlabel="Pilot size $t$", ylabel="$2T \\times$ risk", xlim=(0, BUDGET))
    axes.set_title(f"{example.title}, $T = {BUDGET}$")
    figure.legend(loc="outside lower center", ncols=4, columnspacing=1.2)
    example.caption(figure)
    return figure


def main(options: argparse.Namespace) -> None:
    options, changes = flags.completed(options, REPLICATES), flags.Changes.of(options)
    figures = {"pilot_size": None} if changes.population else FIGURES
    cases = {name: examples.cubic(changes, shape) for name, shape in figures.items()}
    strategies: list[tuple[common.Row, tal.Strategy]] = [
        ({"strategy": "passive", "pilot": ""}, tal.Passive()),
        ({"strategy": "D-optimal", "pilot": ""}, tal.Fixed(D_OPTIMAL)),
        *(({"strategy": "ALA", "pilot": pilot}, tal.ALA(UNIT_BINS, pilot)) for pilot in PILOTS),
    ]
    with sweep.sweep(options, "pilot_size") as points:
        for name, example in cases.items():
            rows: list[common.Row] = []
            for labels, strategy in strategies:
                trainer = example.trainer(strategy, BUDGET)
                labels = {"population": example.population_name, **labels}
                rows.append(points.point(labels, trainer, truth=example.truth))
            common.save(options.output, name, rows, draw(rows, example))


if __name__ == "__main__":
    main(flags.parser(__doc__, perceptron=False).parse_args())
