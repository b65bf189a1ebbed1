"""Every strategy's excess risk as the model gets more wrong.

A cubic is fitted to the paper's cubic plus delta sin(4 pi x), under Beta(5, 4).
"""

import argparse
import dataclasses
import math
from functools import partial
from typing import Any

import scipy.stats
import torch
from matplotlib.figure import Figure
from torch import Tensor

import torchal as tal
from experiments import common, sweep
from experiments.paper import problems

BUDGETS = (200, 2000)
DEPARTURES = (0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3)
BOX = tal.Box([0.0], [1.0])
STRATEGIES = {
    "Passive": (tal.Passive(), common.GREY, "o"),
    "SpaceFilling": (tal.SpaceFilling(), common.PURPLE, "x"),
    "Fixed, D-optimal": (tal.Fixed(problems.D_OPTIMAL), common.ORANGE, "v"),
    "ALA": (tal.ALA(problems.UNIT_BINS), common.BLUE, "s"),
    "ALA2": (tal.ALA2(problems.UNIT_BINS), common.SKY, "D"),
    "Sequential, I-optimal": (tal.Sequential(BOX, tal.IOptimal()), common.GREEN, "^"),
    "Auto": (tal.Auto(BOX), common.VERMILION, "o"),
}


def truth(departure: float, x: Tensor) -> Tensor:
    return problems.cubic(x) + departure * torch.sin(4 * math.pi * x)


def excess_risk(trainer: tal.Trainer, **settings: Any) -> tal.Risk:
    """`tal.risk`, with the best loss within the model taken off every replicate's."""
    risk = tal.risk(trainer, **settings)
    return dataclasses.replace(risk, losses=risk.losses - (risk.mean - risk.excess))


def draw(rows: list[common.Row]) -> Figure:
    figure = Figure(figsize=(7.2, 3.5))
    panels = figure.subplots(1, len(BUDGETS), sharey=True)
    for axes, budget in zip(panels, BUDGETS, strict=True):
        for name, (_, colour, marker) in STRATEGIES.items():
            curve = [row for row in rows if (row["strategy"], row["budget"]) == (name, budget)]
            style = {"label": name, "color": colour, "marker": marker}
            common.draw_band(axes, curve, "delta", "risk", "stderr", **style)
        axes.set(title=f"{budget:,} labels", xlabel=r"Departure $\delta$ (noise sd 0.3)")
        axes.set(yscale="log", ylim=(1.9, 50))
        axes.set_yticks([2, 3, 5, 10, 20, 50], labels=["2", "3", "5", "10", "20", "50"])
        axes.tick_params(which="minor", labelleft=False)
    panels[0].set_ylabel(r"$2T\,\times$ excess risk")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def main(options: argparse.Namespace) -> None:
    with sweep.sweep(options, "misspecification") as points:
        rows = [
            points.point(
                {"strategy": name, "delta": departure},
                tal.Trainer(problems.CUBIC, strategy, scipy.stats.beta(5, 4), budget),
                measure=excess_risk,
                truth=partial(truth, departure),
            )
            for budget in BUDGETS
            for departure in DEPARTURES
            for name, (strategy, _, _) in STRATEGIES.items()
        ]
        common.print_table(rows)
        common.save(options.output, "misspecification", rows, draw(rows))


if __name__ == "__main__":
    main(sweep.parser(__doc__, replicates=4000).parse_args())
