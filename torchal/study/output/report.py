"""The study as one HTML page that loads nothing and runs nothing."""

import base64
import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torchal.study.config.template import render
from torchal.study.output.fit import picture
from torchal.study.output.status import Progress, progress_of, status_of
from torchal.study.planning.belief import Outlook
from torchal.study.planning.next_round import versions
from torchal.study.sheets.numerals import spell
from torchal.study.storage.record import FORMAT, Record, Round, Run, describe, now
from torchal.study.storage.tell import outcome_text

_MARK = b'<meta name="generator" content="torchal">'


class Step(NamedTuple):
    """A round, or the imported data, and what was known once its results were added."""

    round: Round | None
    counts: Counter[str]
    progress: list[Progress]


class Line(NamedTuple):
    id: str
    cells: list[str]
    remarks: list[str]
    is_outlier: bool


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(1000)


def page(outlook: Outlook, record: Record, config_text: str) -> str:
    lab, fit = outlook.lab, outlook.reported
    status, section = status_of(outlook, record), lab.config.model
    formula = getattr(lab.model.module, "formula", section.module)
    residuals = [] if fit is None else fit.residuals.flatten().tolist()
    by_id = dict(zip(status.fitted, residuals, strict=False))
    drawn = fit and picture(fit, lab.layout, section.transform, "svg", status.confidence)
    values = {
        "status": status,
        "model": f"{formula}, {lab.model.likelihood}",
        "picture": drawn and base64.b64encode(drawn).decode(),
        "history": list(_history(outlook, record)),
        "layout": lab.layout,
        "lines": [
            _line(run, lab.layout.inputs, by_id.get(run.id), run.id in status.outliers)
            for run in record.runs
        ],
        "written": now(),
        "versions": versions(),
        "python": platform.python_version(),
        "seed": lab.config.seed,
        "format": FORMAT,
        "config": config_text,
    }
    return render("report.html", values)


def _history(outlook: Outlook, record: Record) -> Iterator[Step]:
    for number, entry in enumerate((None, *record.rounds)):
        if counts := Counter[str](run.status for run in record.of_round(number)):
            then = Outlook(outlook.lab, outlook.goal, [r for r in record.runs if r.round <= number])
            then = outlook if len(then.done) == len(outlook.done) else then
            yield Step(entry, counts, progress_of(then) if counts["done"] else [])


def _line(run: Run, inputs: Sequence[str], residual: float | None, is_outlier: bool) -> Line:
    result = outcome_text(run) + (
        f" of {run.trials}" if run.trials and run.status == "done" else ""
    )
    remarks = [
        "possible outlier" if is_outlier else "",
        f"planned at {describe(run.planned)}" if run.planned else "",
        *(
            f"{old.source} had {outcome_text(old)} at {describe(old.settings)}"
            for old in run.replaced
            if old.status != "pending"
        ),
        run.note,
    ]
    settings = [spell(run.settings[name]) for name in inputs]
    cells = [*settings, result, "" if residual is None else f"{residual:.2f}"]
    return Line(run.id, cells, [remark for remark in remarks if remark], is_outlier)
