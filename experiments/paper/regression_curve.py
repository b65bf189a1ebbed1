"""Figure 1: the perceptron's regression curve, and where passive and active learning look."""

import argparse

import torch
from matplotlib.figure import Figure

from experiments import common
from experiments.paper import examples, flags


def main(options: argparse.Namespace) -> None:
    options, changes = flags.completed(options), flags.Changes.of(options)
    example = examples.perceptron(changes, options.device)
    x = torch.linspace(-1, 1, 201, dtype=torch.float64)
    curve, density = example.truth(x), example.population.pdf(x.numpy())
    columns = {"x": x, "y": curve, "population_density": density}

    figure = Figure(figsize=(4.6, 4.2))
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    top.plot(x, curve, label="Regression curve" + ("" if changes.truth else " (4.2)"))
    sd = example.noise
    top.fill_between(x, curve - sd, curve + sd, alpha=0.2, lw=0, label="Noise, $\\pm 1$ sd")
    top.set(ylabel="Output $y$")
    top.legend(loc="upper left")
    bottom.plot(x, density, color=common.GREY, label="Population $q$")
    if plan := example.limits:
        mixture = plan.share * density
        if plan.weights is not None:
            histogram = (plan.weights.cpu() / 0.4)[((x + 1) / 0.4).long().clamp(max=4)].numpy()
            mixture += (1 - plan.share) * histogram
        bottom.plot(x, mixture, color=common.VERMILION, label=f"Best plan, $w^*={plan.share:.3f}$")
        columns["plan_density"] = mixture
    headroom = max(1.5, 1.35 * bottom.get_ylim()[1])  # for the legend
    bottom.set(xlabel="Input $x$", ylabel="Density", xlim=(-1, 1), ylim=(0, headroom))
    bottom.legend(loc="upper center", ncols=2, borderaxespad=0)
    example.caption(figure)
    rows = [{name: float(column[i]) for name, column in columns.items()} for i in range(len(x))]
    common.save(options.output, "figure1", rows, figure)


if __name__ == "__main__":
    main(flags.parser(__doc__, perceptron=True, simulates=False).parse_args())
