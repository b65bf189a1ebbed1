"""A fit in words and one table, for a terminal or a notebook."""

import html
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from torchal.estimation.controls import BACKGROUND
from torchal.estimation.solve.plan import FitPlan
from torchal.prose import counted, listed

if TYPE_CHECKING:
    from torchal.estimation.result import Fit

_MOST_ROWS = 40


class Summary(str):
    """Plain text, which a notebook shows as a table."""

    html: str
    notes: list[str]
    """Its sentences, unwrapped."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def summarise(fit: "Fit", level: float, row_names: Sequence[object] | None) -> Summary:
    model = fit._model
    name = getattr(model.module, "formula", type(model.module).__name__)
    title = f"{name}, {model.likelihood}, {counted(fit.rows_used, 'row')}"
    if censored := int((fit._data.counted & ~fit._data.measured).sum()):
        title += f", {censored:,} censored"
    table: list[list[str]] = []
    if fit._best.ensemble is not None and not fit._model.is_linear:  # its weights mean nothing
        notes = [fit.message, *_noise(fit), *_checks(fit, row_names)]
    elif not FitPlan(model).affords_covariance:
        notes = [fit.message, f"Its {len(fit.names):,} parameters are too many for errors."]
    else:
        table, notes = _table(fit, level), [*_verdicts(fit), *_noise(fit), *fit._remarks()]
        notes += _checks(fit, row_names)
    return laid_out(title, table, notes)


def laid_out(title: str, table: list[list[str]], notes: list[str]) -> Summary:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    ]
    wrapped = [textwrap.fill(note, 88, subsequent_indent="  ") for note in notes]
    summary = Summary("\n\n".join("\n".join(part) for part in ([title], lines, wrapped) if part))
    summary.notes = notes
    rows = ["".join(_tag("td" if i else "th", cell) for cell in row) for i, row in enumerate(table)]
    summary.html = (
        f"<table>{_tag('caption', title)}{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        f"<ul>{''.join(_tag('li', note) for note in notes)}</ul>"
    )
    return summary


def _table(fit: "Fit", level: float) -> list[list[str]]:
    fields = zip(*fit.intervals(level).values(), strict=True)
    columns = [torch.cat([part.flatten() for part in field]).tolist() for field in fields]
    percent = f"{100 * level:g}%"
    table = [["", "estimate", "std. error", f"{percent} low", f"{percent} high"]]
    for name, value, error, low, high in list(zip(fit.names, *columns, strict=True))[:_MOST_ROWS]:
        shown = [f"{number:.{_digits(value, error)}g}" for number in (value, low, high)]
        table.append([name, shown[0], f"{error:.4g}", *shown[1:]])
    if len(fit.names) > _MOST_ROWS:
        table.append([f"({len(fit.names) - _MOST_ROWS} more)", "", "", "", ""])
    return table


def _digits(value: float, error: float) -> int:
    """Six, or as many as tell the limits from the estimate, unless the error is only rounding."""
    ratio = abs(value) / error if error else 0
    return math.ceil(math.log10(ratio)) + 2 if 1e4 < ratio < 1e13 else 6


def _verdicts(fit: "Fit") -> Iterator[str]:
    yield fit.message
    if fit.identified:
        yield "Every parameter is identified."
    else:
        yield f"Not identified: the data do not determine {listed(fit.undetermined)}."
        if fit._traits.is_choice and not fit.separated:
            yield "No data can fix a shift of all the logits; derive differences between classes."
    if fit.at_bounds:
        yield f"On a bound: {listed(fit.at_bounds)}. The errors take no account of that."
    if BACKGROUND in fit.parameters and BACKGROUND not in dict(
        fit._model.module.named_parameters()
    ):
        yield f"Some respond without treatment; {BACKGROUND} is that chance (Abbott's formula)."
    if fit.sandwich:
        yield "The errors are sandwich estimates (HC3)."


def _noise(fit: "Fit") -> Iterator[str]:
    if fit.sd is None:
        yield f"Deviance {fit.deviance:.6g}."
        if fit._scatters_too_much:
            remedy = "" if fit.sandwich else ", so these errors are too small; use sandwich errors"
            yield (
                f"The residuals vary {fit.overdispersion:.3g} times as much as "
                f"{fit.model.likelihood} allows{remedy}."
            )
        return
    sds = [fit.sd] if isinstance(fit.sd, float) else fit.sd.tolist()
    if all(map(math.isnan, sds)):
        yield "No residuals are left to estimate the noise from; add rows, or give the sd."
    else:
        shown = listed([f"{sd:.4g}" for sd in sds])
        yield f"Estimated sd {shown}, on {round(fit.freedom, 1):.10g} degrees of freedom."


def _checks(fit: "Fit", row_names: Sequence[object] | None) -> Iterator[str]:
    if (test := fit.lack_of_fit()) is not None:
        statistic = f"F({test.freedom}, {test.residual_freedom:.0f})"
        if test.residual_freedom == math.inf:
            statistic = f"chi-squared({test.freedom})"
        rival = "a free mean for each input" if test.pure_error else "smooth departures"
        verdict = " The data contradict the model." if test.p_value < 0.01 else ""
        yield (
            f"Lack of fit, against {rival}: {statistic} = {test.statistic:.3g}, "
            f"p = {test.p_value:.2g}.{verdict}"
        )
    if (outliers := fit.outliers()) and row_names is not None:
        yield f"Possible outliers: {listed([row_names[row] for row in outliers])}."
    elif outliers:
        yield f"Possible outliers, counting rows from 0: {listed(outliers)}."


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(text)}</{name}>"
