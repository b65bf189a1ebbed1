"""A fit's data, curve, confidence band and residuals."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from torchal.estimation import Fit

_COLOURS = ("#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_OUTLIER = "#D55E00"
_MOST_POINTS = 5000
_CURVE_POINTS = 300


class _Points(NamedTuple):
    """What is drawn. Each array is (n, c), or (n, 1) for one that the outputs share."""

    across: np.ndarray
    observed: np.ndarray
    residuals: np.ndarray
    outlying: np.ndarray
    used: np.ndarray
    sides: np.ndarray


def fit(
    result: Fit,
    axes: Sequence[Axes] | None = None,
    *,
    level: float = 0.95,
    log_x: bool | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
) -> tuple[Axes, Axes]:
    """Draw the data on the fitted mean and its band, and the residuals, on a pair of `axes`.

    A model of several inputs gets the data against the fitted mean. By default, an input that is
    spaced like a dilution series gets a log axis, on which 0 keeps a place.
    """
    if not isinstance(result, Fit):
        raise TypeError(f"result is a {type(result).__name__}; pass a Fit, such as a run's `fit`.")
    main, lower = _panels(axes)
    module, x = result.model.module, result.x.cpu()
    columns = result.model.columns
    is_curve = x[0].numel() == 1 and not columns.levels
    points = _points(result, is_curve)
    if is_curve:
        grid = set_input_scale((main, lower), x.flatten().unique().numpy(), log_x)
        _draw_curves(main, result, grid, level)
        name = str((columns.names or ["x"])[0])
    else:
        start = float(points.across.mean())
        main.axline((start, start), slope=1, color="grey", linewidth=0.8, label="perfect fit")
        name = "fitted mean"
    _draw_points(main, points, points.observed)
    _draw_points(lower, points, points.residuals)
    lower.axhline(0, color="grey", linewidth=0.8, zorder=0)
    lower.set_xlabel(xlabel or name, parse_math=False)
    lower.set_ylabel("studentised\nresidual")
    main.set_ylabel(ylabel or getattr(module, "response", None) or "y", parse_math=False)
    main.legend(frameon=False)
    return main, lower


def _panels(axes: Sequence[Axes] | None) -> tuple[Axes, Axes]:
    if axes is None:
        import matplotlib.pyplot as plt  # it picks a backend, which a caller with axes may not want

        axes = plt.subplots(2, sharex=True, height_ratios=(3, 1), layout="constrained")[1]
    if isinstance(axes, Axes) or len(axes) != 2:
        raise ValueError("axes must be a pair, for the data and the residuals, as in subplots(2).")
    return axes[0], axes[1]


def _points(result: Fit, is_curve: bool) -> _Points:
    x, likelihood = result.x, result.model.likelihood
    shown = torch.arange(len(x), device=x.device)
    outlying = torch.isin(shown, shown.new_tensor(result.outliers()))
    shown = shown[(shown % -(-len(x) // _MOST_POINTS) == 0) | outlying]
    labels = result.groups
    groups = labels and [labels[row] for row in shown.tolist()]
    means = likelihood.mean(result.predict(x[shown], groups=groups).reshape(len(shown), -1))
    observed = likelihood.arrange(result.y[shown], "y", (len(shown), means.shape[1]))
    fields = x[shown] if is_curve else means, observed, result.residuals[shown], outlying[shown]
    across, *rest = map(_columns, (*fields, result.used[shown], result.censored[shown]))
    if likelihood.traits(
        means.shape[1], x.device
    ).is_choice:  # a row shows once, in the colour of its class
        rest[0] = np.where(rest[0] > 0, rest[0], np.nan)
    return _Points(across, *rest)


def set_input_scale(panels: Sequence[Axes], inputs: np.ndarray, log_x: bool | None) -> np.ndarray:
    """Choose the axis for the sorted, distinct `inputs`, and return an even grid along it."""
    positive = inputs[inputs > 0]
    possible = inputs[0] >= 0 and len(positive) > 0
    if log_x and not possible:
        raise ValueError(
            f"log_x needs inputs of 0 or more, but one is {inputs[0]:g}; leave it out."
        )
    if log_x is None:
        log_x = possible and positive[-1] > max(20 * positive[0], 4 * np.median(positive))
    if not log_x:
        return np.linspace(inputs[0], inputs[-1], _CURVE_POINTS)
    grid = np.geomspace(positive[0], positive[-1], _CURVE_POINTS)
    linear_to = 10 ** np.floor(np.log10(positive[0]))
    span = positive[-1] / positive[0]
    labelled = "23456789" if span < 3 else "25" if span < 100 else ""
    for panel in panels:
        if inputs[0] > 0:
            panel.set_xscale("log")
        else:
            panel.set_xscale("symlog", linthresh=linear_to, linscale=0.4, subs=range(2, 10))
            panel.set_xlim(-0.2 * linear_to, 1.3 * positive[-1])
        # Plain numbers read more easily than powers of ten, and are drawn much faster.
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (f"{x:.0e}"[0] in labelled))
    return grid if inputs[0] > 0 else np.concatenate([np.linspace(0, positive[0], 60), grid])


def _draw_curves(axes: Axes, result: Fit, grid: np.ndarray, level: float) -> None:
    """One for each output, and for each group that has parameters of its own."""
    rows, curves = grid.reshape(-1, *result.x.shape[1:]), []
    for group in list(result.group_parameters) if result.model.separate else [None]:
        mean, _, low, high = map(_columns, result.band(rows, level, groups=group))
        count = mean.shape[1]
        is_choice = result.model.likelihood.traits(count, result.x.device).is_choice
        for output in range(count):
            names = [str(group)] * (group is not None)
            names += [f"{'class' if is_choice else 'output'} {output}"] * (count > 1)
            curves.append((", ".join(names), mean[:, output], low[:, output], high[:, output]))
    for (name, mean, low, high), colour in zip(curves, cycle(_COLOURS)):
        axes.plot(grid, mean, color=colour, label=name.replace("$", r"\$") or "fit")
        label = None if name else f"{100 * level:g}% confidence band"
        axes.fill_between(grid, low, high, color=colour, alpha=0.2, linewidth=0, label=label)


def _draw_points(axes: Axes, points: _Points, heights: np.ndarray) -> None:
    across, heights, outlying, observed, used = np.broadcast_arrays(
        points.across, heights, points.outlying, points.observed, points.used
    )
    if not used.all():
        axes.scatter(across[~used], heights[~used], s=18, c="grey", marker="x", label="left out")
    heights = np.where(used & ~np.isnan(observed), heights, np.nan)
    sides = np.broadcast_to(points.sides, heights.shape)
    for side, marker, label in ((-1, "v", "below its limit"), (1, "^", "above its limit")):
        if (marks := used & (sides == side)).any():
            axes.scatter(across[marks], heights[marks], s=24, c="grey", marker=marker, label=label)
    dots = np.where(sides == 0, heights, np.nan)
    size = float(np.clip(3000 / len(across), 3, 18))
    for output in range(heights.shape[1]):
        colour = _COLOURS[output % len(_COLOURS)] if heights.shape[1] > 1 else "#222222"
        axes.scatter(across[:, output], dots[:, output], s=size, c=colour, linewidths=0)
    if outlying.any():
        ring = across[outlying], heights[outlying]
        axes.scatter(*ring, s=90, facecolors="none", edgecolors=_OUTLIER, label="possible outlier")


def _columns(values: Tensor) -> np.ndarray:
    return values.reshape(len(values), -1).cpu().numpy()
