"""Theorem 3.1 against simulation, on the cubic: the risk expansions, alpha and beta, and ALA2."""

import argparse
from collections.abc import Iterator
from itertools import product

import numpy as np
import scipy.stats
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import torchal as tal
from experiments import common, sweep
from experiments.paper.problems import CUBIC, UNIT_BINS, cubic, cubic_model

LARGE = 20_000
LARGE_PILOTS = (100, 200, 400, 747, 1500, 3000, 6000)
SMALL_PILOTS = (10, 14, 20, 28, 48, 75, 100, 125, 150)
# Beta(6, 5) leaves its middle bin empty by a slim margin, which smaller pilots sometimes cross.
COVARIANCE_PILOT = 100_000

# The narrow bins lie where the population is already dense, so they cannot help.
REGIMES = {
    "w*=0": ((2, 3), UNIT_BINS),
    "0<w*<1": ((6, 5), UNIT_BINS),
    "w*=1": ((2, 3), tal.Bins(0.3, 0.5, count=2)),
}
PANELS = (
    ("w*=0", LARGE, "(a) $w^* = 0$, eq. 3.6"),
    ("0<w*<1", LARGE, "(b) $w^* = 0.52$, eq. 3.7"),
    ("w*=1", LARGE, "(c) $w^* = 1$, eq. 3.8"),
    ("w*=0", 200, "(d) $w^* = 0$, eq. 3.6"),
)


def theory_of(regime: str) -> tal.Asymptotics:
    shape, space = REGIMES[regime]
    return tal.Asymptotics(CUBIC, space, scipy.stats.beta(*shape))


def trainer_of(
    regime: str, strategy: tal.Strategy, budget: int, device: str = "cpu"
) -> tal.Trainer:
    return tal.Trainer(cubic_model(device), strategy, scipy.stats.beta(*REGIMES[regime][0]), budget)


def expansions(points: sweep.Sweep) -> Iterator[common.Row]:
    for regime, budget, _ in PANELS:
        theory, space = theory_of(regime), REGIMES[regime][1]
        for pilot in LARGE_PILOTS if budget == LARGE else SMALL_PILOTS:
            trainer = trainer_of(regime, tal.ALA(space, pilot), budget)
            row = points.point(
                {"regime": regime, "pilot": pilot}, trainer, measure=tal.conditional_risk
            )
            yield {**row, "predicted": 2 * budget * theory.risk(budget, pilot)}


def adaptivity(points: sweep.Sweep) -> Iterator[common.Row]:
    """With the paper's constant of 2, and with 5, which is about sqrt(A / B) for Beta(2, 3)."""
    for constant, (regime, (_, space)) in product((2, 5), REGIMES.items()):
        t1, t2 = round(constant * LARGE**0.5), round(constant * LARGE**0.6)
        strategies = {
            f"ALA({t1})": tal.ALA(space, t1),
            f"ALA({t2})": tal.ALA(space, t2),
            f"ALA2({t1}, {t2})": tal.ALA2(space, t1, t2),
        }
        for name, strategy in strategies.items():
            labels = {"regime": regime, "strategy": name}
            trainer = trainer_of(regime, strategy, LARGE)
            yield points.point(labels, trainer, measure=tal.conditional_risk)


def covariances(options: argparse.Namespace) -> Iterator[common.Row]:
    """Entry 0 is w, and entries 1 to 5 are xi."""
    for regime, name in (("w*=0", "alpha"), ("0<w*<1", "beta")):
        strategy = tal.ALA(UNIT_BINS, COVARIANCE_PILOT)
        trainer = trainer_of(regime, strategy, COVARIANCE_PILOT + 1, options.device)
        plans = []
        for replicate in range(options.replicates):
            (stage,) = tal.simulate(trainer, cubic, options.seed, replicate=replicate).stages
            assert isinstance(stage, tal.PilotStage)
            assert stage.weights is not None
            plans.append([stage.share, *stage.weights.tolist()])
        simulated = COVARIANCE_PILOT * torch.tensor(plans, dtype=torch.float64).T.cov()
        predicted = getattr(theory_of(regime), name)
        first = len(simulated) - len(predicted)
        for i, j in torch.triu_indices(*predicted.shape).T.tolist():
            yield {
                "matrix": name,
                "row": first + i,
                "column": first + j,
                "predicted": float(predicted[i, j]),
                "simulated": float(simulated[first + i, first + j]),
            }


def draw_expansion(axes: Axes, rows: list[common.Row], regime: str, budget: int) -> None:
    theory = theory_of(regime)
    curve = [row for row in rows if (row["regime"], row["budget"]) == (regime, budget)]
    common.draw_band(axes, curve, "pilot", "risk", "stderr", marker="o", label="Simulated")
    pilots = np.geomspace(curve[0]["pilot"], curve[-1]["pilot"]).round().astype(int).tolist()
    predicted = [2 * budget * theory.risk(budget, pilot) for pilot in pilots]
    axes.plot(pilots, predicted, color=common.VERMILION, label="Theorem 3.1")
    common.draw_limit(axes, theory.trace, "Limit")
    if theory.share == 0:
        axes.axvline(
            theory.optimal_pilot(budget), color=common.GREY, ls=":", label="$t_{op}$ (3.9)"
        )
    if theory.share == 1:  # on the scale of the other panels, since nothing varies here
        axes.set_ylim(theory.trace - 0.03, theory.trace + 0.03)
    axes.set(xscale="log", xlabel="Pilot size $t$", ylabel="$2T \\times$ risk")


def draw(rows: list[common.Row]) -> Figure:
    figure = Figure(figsize=(7, 5.4))
    for axes, (regime, budget, title) in zip(figure.subplots(2, 2).flat, PANELS, strict=True):
        draw_expansion(axes, rows, regime, budget)
        axes.set_title(f"{title}, $T$ = {budget:,}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def main(options: argparse.Namespace) -> None:
    with sweep.sweep(options, "theory") as points:
        rows = list(expansions(points))
        common.save(options.output, "theory", rows, draw(rows))
        common.save(options.output, "theory_ala2", list(adaptivity(points)))
        common.save(options.output, "theory_covariance", list(covariances(options)))


if __name__ == "__main__":
    main(sweep.parser(__doc__, replicates=1000).parse_args())
