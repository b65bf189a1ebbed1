"""Figure 1: the perceptron's regression curve, and where passive and active learning look."""

import argparse

import torch
from matplotlib.figure import Figure

from experiments import common
from experiments.paper import problems


def main(options: argparse.Namespace) -> None:
    x = torch.linspace(-1, 1, 201, dtype=torch.float64)
    curve, density = problems.perceptron(x), problems.PERCEPTRON_POPULATION.pdf(x.numpy())
    plan = problems.perceptron_limits(options.device)
    assert plan.weights is not None
    histogram = (plan.weights.cpu() / 0.4)[((x + 1) / 0.4).long().clamp(max=4)].numpy()
    mixture = plan.share * density + (1 - plan.share) * histogram

    figure = Figure(figsize=(4.6, 4.2))
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    top.plot(x, curve, label="Regression curve (4.2)")
    sd = problems.PERCEPTRON_SD
    top.fill_between(x, curve - sd, curve + sd, alpha=0.2, lw=0, label="Noise, $\\pm 1$ sd")
    top.set(ylabel="Output $y$")
    top.legend(loc="upper left")
    bottom.plot(x, density, color=common.GREY, label="Population $q$")
    bottom.plot(x, mixture, color=common.VERMILION, label=f"Best plan, $w^*={plan.share:.3f}$")
    bottom.set(xlabel="Input $x$", ylabel="Density", xlim=(-1, 1), ylim=(0, 1.5))
    bottom.legend(loc="upper center", ncols=2, borderaxespad=0)
    columns = {"x": x, "y": curve, "population_density": density, "plan_density": mixture}
    rows = [{name: float(column[i]) for name, column in columns.items()} for i in range(len(x))]
    common.save(options.output, "figure1", rows, figure)


if __name__ == "__main__":
    main(common.parser(__doc__).parse_args())
