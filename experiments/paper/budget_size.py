"""Figures 5 and 6, and their like for Beta(6, 5): the cubic's risk against the budget."""

import argparse
import re

import scipy.stats
from matplotlib.figure import Figure

import torchal as tal
from experiments import common, sweep
from experiments.paper.problems import CUBIC, D_OPTIMAL, UNIT_BINS, cubic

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


def draw(rows: list[common.Row], shape: tuple[int, int]) -> Figure:
    limits = tal.Asymptotics(CUBIC, UNIT_BINS, scipy.stats.beta(*shape))
    figure = Figure(figsize=(6.2, 3.5))
    axes = figure.subplots()
    names = dict.fromkeys(row["strategy"] for row in rows)
    for name, (colour, marker) in zip(names, STYLES, strict=True):
        curve = [row for row in rows if row["strategy"] == name]
        label = re.sub(r"2T\^([\d.]+)", r"$2T^{\1}$", name)
        common.draw_band(
            axes, curve, "budget", "risk", "stderr", label=label, color=colour, marker=marker
        )
    axes.axhline(limits.passive_trace, color=common.GREY, ls=":", label="Passive limit")
    common.draw_limit(axes, limits.trace, "Active limit (3.5)")
    axes.set(xlabel="Labels $T$", ylabel="$2T \\times$ risk")
    axes.set_ylim(bottom=limits.trace - 0.1)
    axes.set_title(f"Beta{shape}, $w^* = {limits.share:.3g}$")
    figure.legend(loc="outside right center")
    return figure


def main(options: argparse.Namespace) -> None:
    with sweep.sweep(options, "budget_size") as points:
        for name, (shape, middle_power) in FIGURES.items():
            rows = [
                points.point(
                    {"population": f"Beta{shape}", "strategy": label},
                    tal.Trainer(CUBIC, strategy, scipy.stats.beta(*shape), budget),
                    truth=cubic,
                )
                for budget in BUDGETS
                for label, strategy in strategies(budget, middle_power).items()
            ]
            common.save(options.output, name, rows, draw(rows, shape))


if __name__ == "__main__":
    main(sweep.parser(__doc__, REPLICATES).parse_args())
