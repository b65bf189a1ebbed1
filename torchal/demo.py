"""Active against passive learning on Kanamori's cubic: `python -m torchal.demo`."""

from pathlib import Path

import scipy.stats
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from torchal.design import Bins
from torchal.learning import ALA, Passive, Strategy, Trainer, risk, simulate
from torchal.models import Gaussian, Model, Polynomial

_SD = 0.3
_BUDGETS = (50, 100, 200, 400)
_REPLICATES = 2000
_POPULATION = scipy.stats.beta(5, 4)
_STRATEGIES: dict[str, tuple[Strategy, str]] = {
    "passive": (Passive(), "#555555"),
    "active (ALA)": (ALA(Bins(0, 1, count=5)), "#0072B2"),
}


def demo(picture: Path = Path("demo.png")) -> str:
    """Draw the comparison in `picture`, and return it as a table."""
    risks = {
        name: [risk(_trainer(strategy, budget), _truth, _REPLICATES) for budget in _BUDGETS]
        for name, (strategy, _) in _STRATEGIES.items()
    }
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    _draw_one_run(left, middle)
    for name, (_, colour) in _STRATEGIES.items():
        means, errors = zip(*((each.mean, each.stderr) for each in risks[name]), strict=True)
        right.errorbar(_BUDGETS, means, errors, color=colour, marker="o", ms=4, label=name)
    right.set(title=f"Risk over {_REPLICATES:,} runs", xlabel="labels", ylabel="mean KL divergence")
    right.set_ylim(bottom=0)
    right.legend(frameon=False)
    figure.savefig(picture, dpi=150)

    lines = [
        f"A cubic with noise sd {_SD} and inputs from Beta(5, 4). Risk is the mean KL divergence",
        f"from the truth over {_REPLICATES:,} runs, with its standard error; lower is better.\n",
        f"{'labels':>6}" + "".join(f"{name:>21}" for name in risks) + f"{'reduction':>12}",
    ]
    for budget, passive, active in zip(_BUDGETS, *risks.values(), strict=True):
        cells = "".join(f"{each.mean:11.5f} +- {each.stderr:.4f}" for each in (passive, active))
        lines.append(f"{budget:6}{cells}{1 - active.mean / passive.mean:12.0%}")
    return "\n".join([*lines, f"\nThe picture is in {picture}."])


def _truth(x: Tensor) -> Tensor:
    return 3 * x * (2 * x - 1) * (5 * x - 4)


def _trainer(strategy: Strategy, budget: int) -> Trainer:
    return Trainer(Model(Polynomial(degree=3), Gaussian(sd=_SD)), strategy, _POPULATION, budget)


def _draw_one_run(inputs: Axes, errors: Axes) -> None:
    budget, grid = _BUDGETS[-1], torch.linspace(0, 1, 200, dtype=torch.float64)
    for name, (strategy, colour) in _STRATEGIES.items():
        result = simulate(_trainer(strategy, budget), _truth)
        inputs.hist(result.x[:, 0].numpy(), 10, range=(0, 1), color=colour, alpha=0.5, label=name)
        errors.plot(grid, result.fit.predict(grid) - _truth(grid), color=colour)
    inputs.set(title=f"Where one run's {budget} labels go", xlabel="input", ylabel="labels")
    inputs.legend(frameon=False)
    errors.axhline(0, color="black", lw=0.7)
    errors.set(title="That run's error", xlabel="input", ylabel="fit minus truth")


if __name__ == "__main__":
    print(demo())
