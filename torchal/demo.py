"""Active against passive learning, for Kanamori's cubic and a network: `python -m torchal.demo`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import scipy.stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from torchal.design import Bins, Box
from torchal.learning import ALA, Auto, Passive, Risk, Strategy, Trainer, risk, simulate
from torchal.models import Gaussian, Model, Polynomial

_COLOURS = ("#555555", "#0072B2")


class _Problem(NamedTuple):
    title: str
    model: Model
    truth: Callable[[Tensor], Tensor]
    population: Any
    axis: str
    """The name of the first input."""
    active: Strategy
    budgets: tuple[int, ...]
    runs: int

    def trainers(self, budget: int) -> list[Trainer]:
        return [Trainer(self.model, s, self.population, budget) for s in (Passive(), self.active)]


def demo(picture: Path = Path("demo.png")) -> str:
    """Draw the comparisons in `picture`, and return them as tables."""
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    lines = ["Risk is the mean KL divergence from the truth, with its standard error. Low is good."]
    for problem, (left, right) in zip(_problems(), figure.subplots(2, 2), strict=True):
        risks = [
            [risk(trainer, problem.truth, problem.runs) for trainer in problem.trainers(budget)]
            for budget in problem.budgets
        ]
        _draw(problem, risks, left, right)
        lines += _table(problem, risks)
    figure.savefig(picture, dpi=150)
    return "\n".join([*lines, f"\nThe picture is in {picture}."])


def _problems() -> list[_Problem]:
    network = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
    return [
        _Problem(
            "Kanamori's cubic, on Beta(5, 4)",
            Model(Polynomial(degree=3), Gaussian(sd=0.3)),
            lambda x: 3 * x * (2 * x - 1) * (5 * x - 4),
            scipy.stats.beta(5, 4),
            "input",
            ALA(Bins(0, 1, count=5)),
            budgets=(50, 100, 200, 400),
            runs=2000,
        ),
        _Problem(
            "A network on the gas law, in SI units",
            Model(network, Gaussian(sd=0.05)),
            lambda x: x[:, 1] * x[:, 2] / (8.314 * x[:, 0]),
            Box([250, 5e4, 0.002], [600, 5e5, 0.05]),
            "kelvins",
            Auto(),
            budgets=(20, 40, 80),
            runs=6,
        ),
    ]


def _table(problem: _Problem, risks: list[list[Risk]]) -> Iterator[str]:
    yield f"\n{problem.title}, over {problem.runs:,} runs"
    yield f"{'labels':>6}{'passive':>21}{type(problem.active).__name__:>21}{'reduction':>12}"
    for budget, (passive, active) in zip(problem.budgets, risks, strict=True):
        cells = "".join(
            f"{each.mean:.3g} +- {each.stderr:.2g}".rjust(21) for each in (passive, active)
        )
        yield f"{budget:6}{cells}{1 - active.mean / passive.mean:12.0%}"


def _draw(problem: _Problem, risks: list[list[Risk]], inputs: Axes, curves: Axes) -> None:
    budget = problem.budgets[-1]
    trainers = problem.trainers(budget)
    inputs.hist([simulate(t, problem.truth).x[:, 0].numpy() for t in trainers], color=_COLOURS)
    for trainer, colour, *own in zip(trainers, _COLOURS, *risks, strict=True):
        name = type(trainer.strategy).__name__
        means, errors = [each.mean for each in own], [each.stderr for each in own]
        curves.errorbar(problem.budgets, means, errors, color=colour, marker="o", ms=4, label=name)
    inputs.set(title=f"Where one run's {budget} labels go", xlabel=problem.axis, ylabel="labels")
    curves.set(title=problem.title, xlabel="labels", ylabel="risk", yscale="log")
    curves.legend(frameon=False)


if __name__ == "__main__":
    print(demo())
