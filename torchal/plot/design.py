"""A design on its sensitivity function, and the variance of the predictions that it would give."""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from torch import Tensor

from torchal.design import layouts
from torchal.design.results import ScoredDesign
from torchal.design.spaces import Bins, Points, Region, Simplex
from torchal.numerics.matching import nearest_rows
from torchal.numerics.quadrature import product

_CURVE, _RUNS = "#0072B2", "#D55E00"
_TRIANGLE = np.array([[0.0, 0.0], [1.0, 0.0], [0.5, 0.75**0.5]])


def sensitivity(
    design: ScoredDesign, axes: Axes | None = None, *, along: str | None = None
) -> Axes:
    """The design's points, sized by weight, on its sensitivity function.

    The design is optimal exactly when the function nowhere exceeds 1. One input gives a curve, and
    two, or a mixture of three, a map. Otherwise, or given `along`, the plot shows one input and
    the largest value that the others allow.
    """

    def by_bin(rows: Tensor) -> Tensor:
        nodes, weights = design.region.cells("cpu")
        means = design.sensitivity(nodes.flatten(0, 1)).cpu().view(len(nodes), -1) @ weights
        return means[nearest_rows(rows, weights @ nodes)]

    function = by_bin if isinstance(design.region, Bins) else design.sensitivity
    axes = _draw(design, function, "sensitivity", axes, along)
    if axes.get_ylabel().endswith("sensitivity"):
        axes.axhline(1, color="grey", linestyle="--", linewidth=0.8, zorder=0)
    return axes


def prediction_variance(
    design: ScoredDesign, axes: Axes | None = None, *, along: str | None = None
) -> Axes:
    """The variance of the fitted output, summed over outputs, laid out as `sensitivity` is."""

    def variance(rows: Tensor) -> Tensor:
        return design.prediction_variance(rows).reshape(len(rows), -1).sum(1)

    label = "prediction variance" if design.n is not None else "n x prediction variance"
    label += " / noise variance" if design.stderr is None else ""
    return _draw(design, variance, label, axes, along)


def _draw(
    design: ScoredDesign,
    function: Callable[[Tensor], Tensor],
    label: str,
    axes: Axes | None,
    along: str | None,
) -> Axes:
    names = list(design.columns)
    if not names or along not in (None, *names):
        raise ValueError(
            f"Cannot plot along {along!r}: the design's inputs are {names or 'not columns'}; "
            "name one of them, or evaluate design.sensitivity(x) on rows of your own."
        )
    axes = axes or plt.subplots(layout="constrained")[1]
    support, run = design.points.cpu().unique(dim=0, return_inverse=True)
    weights = run.bincount(design.weights.cpu())
    rows = torch.cat([support, _canvas(design)])
    values = function(rows).cpu().numpy()
    marks: dict[str, Any] = {
        "s": 110 * (weights / weights.max()).numpy(),
        "c": _RUNS,
        "clip_on": False,
        "zorder": 3,
    }
    is_triangle = isinstance(design.region, Simplex) and len(names) == 3
    place = rows.numpy() @ _TRIANGLE if is_triangle else rows.numpy()
    is_map = place.shape[1] == 2 and np.linalg.matrix_rank(place - place[0]) == 2
    if along is None and is_map:
        shown = np.isfinite(values)
        x, y = place[shown].T
        dots = axes.scatter(x, y, c=values[shown], s=_dot_size(len(rows)), marker="s", lw=0)
        axes.figure.colorbar(dots, ax=axes, label=label)
        axes.scatter(*place[: len(support)].T, edgecolors="white", **marks)
        _label_map(axes, names, rows.numpy() if is_triangle else None)
        _name_levels(axes.xaxis, design, 0)
        _name_levels(axes.yaxis, design, 1)
        return axes
    column = 0 if along is None else names.index(along)
    across, tops = _profile(rows[:, column].numpy(), values)
    # In a pool, rows that are neighbours in one input are unrelated, so no line joins them.
    is_pool = isinstance(design.region, Points) and len(names) > 1 and 2 * len(across) > len(rows)
    marker = "." if is_pool or len(across) < 40 else None
    axes.plot(across, tops, color=_CURVE, marker=marker, linestyle="" if is_pool else "-")
    axes.update_datalim([(across[0], 0), (across[-1], 0)])  # infinite values are not drawn
    axes.scatter(support[:, column], values[: len(support)], **marks)
    axes.set_xlabel(names[column], parse_math=False)
    axes.set_ylabel(label if len(names) == 1 else f"largest {label}")
    axes.set_ylim(0, 1.08 * tops[np.isfinite(tops)].max(initial=0) or 1)
    _name_levels(axes.xaxis, design, column)
    positive = support[support[:, column] > 0, column]
    if across[0] >= 0 and len(positive) and positive.min() < across[-1] / 50:
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(float(positive.min()))))
        axes.set_xlim(left=across[0])
    return axes


def _canvas(design: ScoredDesign) -> Tensor:
    """Rows of the space, finer than its grid where that can be afforded."""
    space = design.region
    rows = space.cells("cpu")[0].flatten(0, 1)
    if isinstance(space, Simplex) and len(space.low) <= 3:
        fine = layouts.lattice(len(space.low), 150)
        fine = fine[((fine >= space.low) & (fine <= space.high)).all(1)]
    elif isinstance(space, Region | Bins) and len(space.low) <= 2:
        unit = [layouts.graded(501, 30)] if len(space.low) == 1 else [layouts.evenly(0, 1, 120)] * 2
        fine = space.low.lerp(space.high, product(unit))
        fine = space.snap(fine).unique(dim=0) if isinstance(space, Region) else fine
    else:
        return rows
    fine = fine[space.allows(fine)] if isinstance(space, Region) else fine
    return fine if len(fine) >= min(len(rows), 100) else rows


def _profile(inputs: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest value at each setting of one input."""
    across, group, counts = np.unique(inputs, return_inverse=True, return_counts=True)
    tops = np.full(len(across), -np.inf)
    np.maximum.at(tops, group, values)
    # A setting that few rows share has not seen the other inputs at their worst.
    full = counts >= counts.max() / 20
    return across[full], tops[full]


def _name_levels(axis: Axis, design: ScoredDesign, column: int) -> None:
    labels = list(design.columns.values())[column]
    if isinstance(labels[0], str):
        ticks = dict(zip(design.points[:, column].tolist(), labels, strict=True))
        axis.set_ticks(list(ticks), list(ticks.values()), parse_math=False)


def _dot_size(count: int) -> float:
    return float(np.clip(200_000 / count, 6, 120))


def _label_map(axes: Axes, names: list[str], mixtures: np.ndarray | None) -> None:
    """Name two axes, or the corners of the smallest triangle that holds the `mixtures`."""
    if mixtures is None:
        axes.set_xlabel(names[0], parse_math=False)
        axes.set_ylabel(names[1], parse_math=False)
        return
    low = mixtures.min(0)
    tips = low + (1 - low.sum()) * np.eye(3)
    corners = tips @ _TRIANGLE
    axes.fill(*corners.T, fill=False, edgecolor="grey", linewidth=0.8, zorder=0)
    axes.set_aspect("equal")
    axes.set_axis_off()
    for name, share, corner, lift in zip(names, tips.max(1), corners, (-18, -18, 10), strict=True):
        text = f"{name} = {share:.3g}" if low.any() else name
        axes.annotate(
            text, corner, (0, lift), textcoords="offset points", ha="center", parse_math=False
        )
