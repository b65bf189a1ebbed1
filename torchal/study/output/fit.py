"""A fit as text, as a table and as JSON."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from torchal.estimation import Fit
from torchal.study.sheets.numerals import brief, rounded_alike

_MOST_ROWS = 100


def summary(fit: Fit, rows: Sequence[str], level: float = 0.95) -> str:
    return "\n".join([fit.summary(level, rows), *_scale(fit)])


def notes(fit: Fit, rows: Sequence[str], level: float) -> list[str]:
    """The sentences below the summary's table."""
    return [*fit.summary(rows=rows, level=level).notes, *_scale(fit)]


def _scale(fit: Fit) -> list[str]:
    """Without it, "count ~ a + b*x" would be read as the mean."""
    likelihood = fit.model.likelihood
    if (traits := likelihood.traits(1, fit.x.device)).is_normal:
        return []
    link = getattr(likelihood, "link", None)
    scale = "log of the mean count" if traits.trials is None else f"{link} of the chance"
    return [f"The model gives the {scale}."]


def interval_texts(estimate: float, low: float, high: float) -> tuple[str, str]:
    """The estimate, and its interval in words that show an open end as open."""
    value, least, most = rounded_alike(estimate, low, high)
    if math.isfinite(high):
        return value, f"{least} to {most}" if math.isfinite(low) else f"below {most}"
    return value, f"above {least}" if math.isfinite(low) and low else "not determined"


def estimate_rows(fit: Fit, level: float) -> list[list[str]]:
    """Each entry's name, estimate, interval and standard error."""
    fields = zip(*fit.intervals(level).values(), strict=True)
    columns = [torch.cat([part.flatten() for part in field]).tolist() for field in fields]
    rows = []
    for name, value, error, low, high in islice(zip(fit.names, *columns, strict=True), _MOST_ROWS):
        estimate, interval = interval_texts(value, low, high)
        if math.isfinite(low) and math.isfinite(high):
            rows.append([name, estimate, interval, brief(error, 2) if math.isfinite(error) else ""])
        else:  # the search stopped anywhere along an open interval
            rows.append([name, "", interval, ""])
    return rows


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
        "likelihood": str(fit.model.likelihood),
        "group_sd": fit.group_sd,
        "lack_of_fit_p": test and test.p_value,
        "message": fit.message,
    }
