"""A fit as text, as JSON and as a picture."""

import io
import math
from collections.abc import Sequence
from typing import Any

from torchal.estimation import Fit
from torchal.models.derivatives.torch_compat import quietly
from torchal.study.sheets.rows import Layout


def summary(fit: Fit, rows: Sequence[str], level: float = 0.95) -> str:
    """The fit's own, and its scale: "count ~ a + b*x" alone would be read as the mean."""
    likelihood, text = fit.model.likelihood, str(fit.summary(level, rows))
    if (traits := likelihood.traits(1, fit.x.device)).is_normal:
        return text
    link = getattr(likelihood, "link", None)
    scale = "log of the mean count" if traits.trials is None else f"{link} of the chance"
    return f"{text}\nThe model gives the {scale}."


def finite(value: Any) -> Any:
    """JSON has no infinity, so what the data do not determine is null."""
    if isinstance(value, list):
        return list(map(finite, value))
    return value if value is not None and math.isfinite(value) else None


def fit_json(fit: Fit, level: float = 0.95) -> dict[str, Any]:
    intervals = fit.intervals(level).items()
    test = fit.lack_of_fit()
    return {
        "parameters": {name: finite(each.estimate.tolist()) for name, each in intervals},
        "stderr": {name: finite(each.stderr.tolist()) for name, each in intervals},
        "converged": fit.converged,
        "rows_used": fit.rows_used,
        "identified": fit.identified,
        "confidence": level,
        "intervals": {n: finite([each.low.tolist(), each.high.tolist()]) for n, each in intervals},
        "sd": finite(fit.sd),
        "lack_of_fit_p": test and test.p_value,
        "message": fit.message,
    }


def picture(fit: Fit, layout: Layout, ylabel: str | None, kind: str, level: float = 0.95) -> bytes:
    """The fit above its residuals, as the content of a PNG, SVG or PDF file."""
    import matplotlib  # slow to import, and most commands draw nothing
    from matplotlib.figure import Figure

    from torchal import plot

    figure, stream = Figure(figsize=(7.5, 5), layout="constrained"), io.BytesIO()
    axes = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    is_curve = len(layout.inputs) == 1 and not layout.labels
    xlabel = layout.inputs[0] if is_curve else None
    # An SVG's text is left to the viewer, whose fonts have the letters that matplotlib's lack.
    with matplotlib.rc_context({"svg.fonttype": "none"}), quietly("Glyph "):
        plot.fit(fit, list(axes), level=level, xlabel=xlabel, ylabel=ylabel or layout.response)
        figure.savefig(stream, format=kind, dpi=150)
    return stream.getvalue()
