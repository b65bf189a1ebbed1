"""Figures 5 and 6, and their like for Beta(6, 5): the cubic's risk against the budget."""

import argparse
import re

from matplotlib.figure import Figure

import torchal as tal
from experiments import common, sweep
from experiments.paper import examples, flags
from experiments.paper.problems import D_OPTIMAL, UNIT_BINS

REPLICATES = 10_000
BUDGETS = (100, 150, 200, 300, 400, 600)
FIGURES = {"figure5": ((2, 3), 0.5), "figure6": ((5, 4), 0.6), "figure6_interior": ((6, 5), 0.6)}
STYLES = (
    (common.GREY, "o"),
    (common.GREEN, "D"),
    (common.ORANGE, "v"),
    (common.BLUE, "s"),
    (common.PURPLE, "^"),
    (common.VERMILION, "x"),
)


def strategies(budget: int, middle_power: float) -> dict[str, tal.Strategy]:
    def pilot(power: float) -> int:
        return round(2 * budget**power)

    return {
        "Passive": tal.Passive(),
        "D-optimal": tal.Fixed(D_OPTIMAL),
        **{f"ALA(2T^{r})": tal.ALA(UNIT_BINS, pilot(r)) for r in (0.3, middle_power, 0.8)},
        "ALA2(2T^0.5, 2T^0.6)": tal.ALA2(UNIT_BINS, pilot(0.5), pilot(0.6)),
    }


def draw(rows: list[common.Row], example: examples.Example) -> Figure:
    figure = Figure(figsize=(6.2, 3.5))
    axes = figure.subplots()
    names = dict.fromkeys(row["strategy"] for row in rows)
    for name, (colour, marker) in zip(names, STYLES, strict=True):
        curve = [row for row in rows if row["strategy"] == name]
        label = re.sub(r"2T\^([\d.]+)", r"$2T^{\1}$", name)
        common.draw_band(
            axes, curve, "budget", "risk", "stderr", label=label, color=colour, marker=marker
        )
    if limits := example.limits:
        axes.axhline(limits.passive_trace, color=common.GREY, ls=":", label="Passive limit")
        common.draw_limit(axes, limits.trace, "Active limit (3.5)")
        axes.set_ylim(bottom=min(limits.trace, *(row["risk"] for row in rows)) - 0.1)
    axes.set(xlabel="Labels $T$", ylabel="$2T \\times$ risk")
    axes.set_title(example.title)
    figure.legend(loc="outside right center")
    example.caption(figure)
    return figure


def main(options: argparse.Namespace) -> None:
    options, changes = flags.completed(options, REPLICATES), flags.Changes.of(options)
    figures = {"budget_size": (None, 0.5)} if changes.population else FIGURES
    cases = {name: examples.cubic(changes, shape) for name, (shape, _) in figures.items()}
    with sweep.sweep(options, "budget_size") as points:
        for name, (_, middle_power) in figures.items():
            example = cases[name]
            rows = [
                points.point(
                    {"population": example.population_name, "strategy": label},
                    example.trainer(strategy, budget),
                    truth=example.truth,
                )
                for budget in BUDGETS
                for label, strategy in strategies(budget, middle_power).items()
            ]
            common.save(options.output, name, rows, draw(rows, example))


if __name__ == "__main__":
    main(flags.parser(__doc__, perceptron=False).parse_args())
