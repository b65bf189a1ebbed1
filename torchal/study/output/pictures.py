"""Fitted curves with their results, and the residuals, as panels of one picture."""

import io
import math
from collections.abc import Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from torchal.models.derivatives.torch_compat import quietly
from torchal.plot.fit import set_input_scale
from torchal.study.output.slices import Floats, Points, Slice, Subject, slices_of

Part = Literal["curves", "residuals"]

_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#555555")
_SHAPES = "osDPX*h"
"""One for each round, so that a print in grey tells them apart. Triangles are for limits."""
_INK, _OUTLIER = "#222222", "#D55E00"
_STYLE: Any = {
    "svg.fonttype": "none",  # the viewer's fonts have the letters that matplotlib's lack
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Picture:
    """A panel for each subject or, for a lone subject of many inputs, for each input."""

    def __init__(self, subjects: Sequence[Subject], response: str, level: float = 0.95) -> None:
        alone = len(subjects) == 1
        self._slices = [each for subject in subjects for each in slices_of(subject, alone=alone)]
        self._points = [each.points() for each in self._slices]
        self._response, self._level = response, level
        rounds = dict.fromkeys(name for subject in subjects for name in subject.rounds)
        self._rounds = sorted(rounds, key=lambda name: (name[:1], len(name), name)) or [""]

    @property
    def caption(self) -> str:
        text = f"The fitted mean, with its {100 * self._level:g}% confidence band."
        if any(each.subject.spans for each in self._slices):
            text += " The bar on the axis is the estimate's interval."
        if any(each.moves_points for each in self._slices):
            text += (
                " Settings that are not shown are held at their middles or first labels, and each"
                " result is drawn at its own distance from the fit."
            )
        return text

    def content(self, parts: Sequence[Part], kind: str) -> bytes:
        """As a PNG, SVG or PDF file."""
        count, stream = len(self._slices), io.BytesIO()
        columns = count if count <= 3 else 2 if count == 4 else 3 if count in (5, 6, 9) else 4
        rows = math.ceil(count / columns)
        tall = 3.9 if count == 1 else 3.0 if rows == 1 else 1.85
        heights = [tall if part == "curves" else min(tall, 1.5) for part in parts] * rows
        with matplotlib.rc_context(_STYLE), quietly("Glyph "):
            figure = Figure(figsize=(9, sum(heights) + 0.4), layout="constrained")
            grid = figure.subplots(len(heights), columns, height_ratios=heights, squeeze=False)
            stacks = grid.reshape(rows, len(parts), columns).swapaxes(1, 2).reshape(-1, len(parts))
            for place, stack in enumerate(stacks):
                if place < count:
                    self._draw(dict(zip(parts, stack, strict=True)), place, place % columns == 0)
                else:
                    for axes in stack:
                        axes.remove()
            if keys := self._keys("curves" in parts):
                figure.legend(handles=keys, loc="outside lower center", ncols=min(len(keys), 7))
            figure.savefig(stream, format=kind, dpi=150)
        return stream.getvalue()

    def _draw(self, panels: dict[Part, Axes], place: int, is_first: bool) -> None:
        piece, points, stack = self._slices[place], self._points[place], list(panels.values())
        grid = piece.values if piece.labels else self._scaled(stack, piece.name)
        for part, axes in panels.items():
            if piece.labels:
                axes.set_xticks(grid, [piece.labels[code] for code in grid.tolist()])
                axes.margins(x=0.2)
            if part == "curves":
                self._scatter(axes, piece, points, points.observed)
                self._curves(axes, piece, grid)
            else:
                self._scatter(
                    axes, piece, points, np.where(points.censored, np.nan, points.residuals)
                )
                axes.axhline(0, color="grey", linewidth=0.8, zorder=0)
            if is_first:
                axes.set_ylabel(self._response if part == "curves" else "residual")
        stack[0].set_title(piece.subject.title, loc="left", fontweight="bold", fontsize=10)
        stack[-1].set_xlabel(piece.name)

    def _scaled(self, stack: list[Axes], name: str) -> Floats:
        """Give an input the same axis in every panel, and return a grid along it."""
        values = np.concatenate([each.values for each in self._slices if each.name == name])
        grid = set_input_scale(stack, np.unique(values), None)
        for axes in stack if len(self._slices) > 2 else ():
            axes.tick_params(axis="x", which="minor", labelbottom=False)
            if axes.get_xscale() == "symlog":  # the lowest power of ten would run into the 0
                powers = [tick for tick in axes.get_xticks() if 0 < tick <= values.max()]
                axes.set_xticks([0, *powers[1 if len(powers) > 2 else 0 :: 1 + len(powers) // 6]])
        return grid

    def _curves(self, axes: Axes, piece: Slice, grid: Floats) -> None:
        bands = [piece.band(grid, curve, self._level) for curve in range(len(piece.curves))]
        colours = _COLOURS if piece.legend else [_INK]
        lines = [
            axes.plot(grid, mean, color=colour, linewidth=1.3)[0]
            for (mean, _, _), colour in zip(bands, colours, strict=False)
        ]
        # Panels of one study share their heights, and a wide band must not flatten the results.
        heights = np.concatenate(
            [*(each.observed for each in self._points), *(b[0] for b in bands)]
        )
        low, high = (pick(heights[np.isfinite(heights)]) for pick in (np.min, np.max))
        room = 0.08 * ((high - low) or abs(high) or 1)
        axes.set_ylim(low - room, high + room)
        axes.set_xlim(axes.get_xlim())
        for (_, *limits), colour in zip(bands * piece.subject.has_band, colours, strict=False):
            below, above = np.clip(limits, low - room, high + room)
            axes.fill_between(grid, below, above, color=colour, alpha=0.13, linewidth=0)
        for left, estimate, right in np.clip(piece.subject.spans, *axes.get_xlim()).tolist():
            on_axis = axes.get_xaxis_transform()
            axes.plot([left, right], [0.015] * 2, color=_INK, linewidth=4, transform=on_axis)
            axes.axvline(estimate, color="grey", linewidth=0.7, linestyle=":")
        if piece.legend:
            axes.legend(lines, piece.curves, title=piece.legend, fontsize=8, labelspacing=0.2)

    def _scatter(self, axes: Axes, piece: Slice, points: Points, heights: Floats) -> None:
        size = float(np.clip(3000 / len(heights), 3, 20 if len(self._slices) < 4 else 12))
        for turn, name in enumerate(self._rounds):
            colour, shape = self._style(turn)
            for side, marker in ((0, shape), (-1, "v"), (1, "^")):
                chosen = (points.rounds == name) & (points.censored == side)
                colours: Any = np.take(_COLOURS, points.curve[chosen]) if piece.legend else colour
                if chosen.any():
                    axes.scatter(
                        points.across[chosen],
                        heights[chosen],
                        s=size * (2 if side else 1),
                        marker=marker,
                        facecolors="none" if side else colours,
                        edgecolors=colours,
                        linewidths=0.9 if side else 0,
                        alpha=0.85,
                    )
        ring = points.across[points.outlying], heights[points.outlying]
        axes.scatter(*ring, s=90, facecolors="none", edgecolors=_OUTLIER)

    def _style(self, turn: int) -> tuple[str, str]:
        return _COLOURS[turn % len(_COLOURS)], _SHAPES[turn % len(_SHAPES)]

    def _keys(self, with_limits: bool) -> list[Line2D]:
        def key(label: str, colour: str, marker: str, **style: Any) -> Line2D:
            return Line2D([], [], label=label, color=colour, marker=marker, linestyle="", **style)

        is_coloured = not any(each.legend for each in self._slices)
        styles = map(self._style, range(len(self._rounds)))
        keys = [
            key(name, colour if is_coloured else _INK, shape, markersize=5)
            for name, (colour, shape) in zip(self._rounds, styles, strict=True)
            if name and len(self._rounds) <= 3 * len(_SHAPES)
        ]
        for side, label, marker in ((-1, "below a limit", "v"), (1, "above a limit", "^")):
            if with_limits and any((each.censored == side).any() for each in self._points):
                keys.append(key(label, _INK, marker, fillstyle="none"))
        if any(each.outlying.any() for each in self._points):
            keys.append(key("possible outlier", _OUTLIER, "o", fillstyle="none", markersize=9))
        return keys
