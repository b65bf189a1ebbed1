"""Replay NIST's Chwirut1 ultrasonic calibration (214 real measurements): ALA against passive."""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchal as tal
from experiments import common, sweep

BUDGETS = (30, 50, 75, 100, 150, 200)


class Chwirut(nn.Module):
    """NIST's model, from the first of its two starts."""

    def __init__(self) -> None:
        super().__init__()
        self.b1, self.b2, self.b3 = (nn.Parameter(torch.tensor(b)) for b in (0.1, 0.01, 0.02))

    def forward(self, x: Tensor) -> Tensor:
        return torch.exp(-self.b1 * x) / (self.b2 + self.b3 * x)


def load() -> tal.Replay:
    y, x = np.loadtxt(common.reference_data("nist", "nonlinear", "Chwirut1.dat"), skiprows=60).T
    return tal.Replay(x, y)


def draw(rows: list[common.Row], replay: tal.Replay, fit: tal.Fit) -> Figure:
    figure = Figure(figsize=(7.2, 3.1))
    left, right = figure.subplots(1, 2)
    grid = np.linspace(0.5, 6, 200)
    left.plot(replay.x, replay.y, "o", color=common.GREY, alpha=0.4, mew=0, label="Measurements")
    left.plot(grid, fit.predict(grid), label="Fit to all 214")
    left.set(title="(a) NIST's Chwirut1", xlabel="Metal distance", ylabel="Ultrasonic response")
    left.legend()
    least = float(replay.loss(fit.predict))
    for name, colour, marker in (("Passive", common.GREY, "o"), ("ALA", common.BLUE, "s")):
        curve = [{**row, "risk": row["risk"] - least} for row in rows if row["strategy"] == name]
        common.draw_band(
            right, curve, "budget", "risk", "stderr", label=name, color=colour, marker=marker
        )
    right.set(title="(b) Replayed", xlabel="Labels $T$", yscale="log")
    right.set_yticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
    right.minorticks_off()
    right.set_ylabel(f"Mean squared error above {least:.2f}")
    right.legend()
    return figure


def main(options: argparse.Namespace) -> None:
    replay, model = load(), tal.Model(Chwirut(), tal.Gaussian(), positive=["b2", "b3"])
    strategies = {"Passive": tal.Passive(), "ALA": tal.ALA(tal.Points(replay.levels))}
    with sweep.sweep(options, "chwirut") as points:
        rows = [
            points.point(
                {"strategy": name},
                tal.Trainer(model, strategy, replay.x, budget),
                scale=1,
                oracle=replay.oracle,
                loss=replay.loss,
            )
            for budget in BUDGETS
            for name, strategy in strategies.items()
        ]
        common.print_table(rows)
        common.save(
            options.output, "chwirut", rows, draw(rows, replay, tal.fit(model, replay.x, replay.y))
        )


if __name__ == "__main__":
    main(sweep.parser(__doc__, replicates=2000).parse_args())
