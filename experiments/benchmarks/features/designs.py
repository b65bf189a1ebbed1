"""Approximate, robust and exact designs, scores and plots."""

import io
import os
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import torchal as tal
from experiments.benchmarks.features.feature import Feature, Jobs, Random, Run, launch
from experiments.benchmarks.features.fits import growth_model
from experiments.benchmarks.quadratics import Quadratic, factorial, quality


def quadratic(factors: int) -> tal.Model:
    return tal.Model(Quadratic(factors), tal.Gaussian(sd=1.0))


def listed(candidates: int, random: Random) -> Jobs:
    x = random.laplace(size=(candidates, 8))
    model = tal.Model(nn.Linear(8, 1, bias=False), tal.Gaussian(sd=1.0))

    def by_cvxpy() -> float:
        from experiments.benchmarks.approximate_designs import with_cvxpy

        return with_cvxpy(x, "D")

    return {"torchal": lambda: tal.optimal_design(model, tal.Points(x)).value, "cvxpy": by_cvxpy}


def continuous(factors: int, random: Random) -> Jobs:
    model, box = quadratic(factors), tal.Box([-1] * factors, [1] * factors)
    return {"torchal": lambda: tal.optimal_design(model, box, tal.IOptimal()).efficiency}


def robust(candidates: int, random: Random) -> Jobs:
    model, days = growth_model(2.0), tal.Points(np.linspace(0, 30, candidates))
    over = {"rate": (0.05, 1), "lag": (2, 8)}
    return {"torchal": lambda: tal.optimal_design(model, days, over=over).efficiency}


def exact(runs: int, random: Random) -> Jobs:
    """The peer makes one short search, and times itself."""
    factors = 3 if runs < 50 else 7
    model, grid = quadratic(factors), factorial(3, factors)

    def by_torchal() -> float:
        return quality(tal.exact_design(model, tal.Points(grid), n=runs).points, grid, "D")

    def by_algdesign() -> Run:
        script = Path(__file__).parents[1] / "peers" / "algdesign_plan.R"
        rscript = os.environ.get("TORCHAL_RSCRIPT", "Rscript")
        run, printed = launch([rscript, script, factors, runs, "D", 0, 0])
        clock, *plan = printed.splitlines()
        found = quality(torch.from_numpy(np.loadtxt(plan)), grid, "D")
        return Run(float(clock.removeprefix("#")), run.megabytes, found)

    return {"torchal": by_torchal, "AlgDesign": by_algdesign}


def mixture(components: int, random: Random) -> Jobs:
    names = [f"x{i}" for i in range(components)]
    blend = tal.ResponseSurface(f"y ~ 0 + ({' + '.join(names)})**2")
    model, runs = tal.Model(blend, tal.Gaussian()), components * (components + 1)
    region = tal.Simplex(names, high=0.7, constraint=lambda x: x[:, 0] + x[:, 1] <= 0.8)
    return {"torchal": lambda: tal.exact_design(model, region, tal.IOptimal(), runs).efficiency}


def many_factors(factors: int, random: Random) -> Jobs:
    model, box = quadratic(factors), tal.Box([-1] * factors, [1] * factors)
    return {"torchal": lambda: tal.optimal_design(model, box).value}


def screen(factors: int, random: Random) -> Jobs:
    model, box = tal.Model(nn.Linear(factors, 1), tal.Gaussian()), tal.Box([-1] * factors, 1)
    return {"torchal": lambda: tal.exact_design(model, box, n=factors + 1).efficiency}


def split_plot(plots: int, random: Random) -> Jobs:
    """Four runs to a plot, and one factor that is hard to change."""
    names = [f"x{i}" for i in range(3 if plots < 10 else 5)]
    model = tal.Model(tal.ResponseSurface(names, degree=2), tal.Gaussian())
    box = tal.Box([-1] * len(names), 1)
    job = partial(tal.exact_design, model, box, n=4 * plots, groups=plots, shared=names[:1])
    return {"torchal": lambda: job().value}


def scored(runs: int, random: Random) -> Jobs:
    model, plan = growth_model(2.0), random.uniform(0, 30, runs)
    return {"torchal": lambda: tal.score(model, plan, tal.Box(0, 30)).efficiency}


def picture(factors: int, random: Random) -> Jobs:
    design = tal.optimal_design(quadratic(factors), tal.Box([-1] * factors, [1] * factors))

    def draw() -> None:
        figure = Figure()
        tal.plot.sensitivity(design, axes=figure.subplots())
        figure.savefig(io.BytesIO())

    return {"torchal": draw}


FEATURES = [
    Feature("`optimal_design` on `Points`", "candidates", (60, 50_000), listed, "log det"),
    Feature("`optimal_design` on a `Box`", "factors", (1, 6), continuous, "efficiency"),
    Feature("`optimal_design` with `over=`", "candidates", (16, 3000), robust, "efficiency"),
    Feature("`exact_design` on `Points`", "runs", (14, 200), exact, "det^(1/d)"),
    Feature("`exact_design`, a constrained mixture", "components", (3, 8), mixture, "efficiency"),
    Feature("`optimal_design`, many factors", "factors", (8, 16), many_factors, "log det"),
    Feature("`exact_design`, a screen", "factors", (7, 47), screen, "efficiency"),
    Feature("`exact_design`, a split plot", "plots", (6, 24), split_plot, "log det"),
    Feature("`score`", "runs", (12, 10_000), scored, "efficiency"),
    Feature("`plot.sensitivity`", "factors", (1, 2), picture),
]
