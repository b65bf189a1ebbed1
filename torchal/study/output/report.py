"""The study as one HTML page that loads nothing and runs nothing."""

import base64
import math
import platform
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from torchal.study.config.schema import Config
from torchal.study.config.template import render
from torchal.study.output.fit import estimate_rows, notes
from torchal.study.output.pictures import Picture
from torchal.study.output.slices import Subject
from torchal.study.output.status import Status, status_of
from torchal.study.planning.analysis import Analysis
from torchal.study.planning.belief import Outlook
from torchal.study.planning.sharing import versions
from torchal.study.sheets.numerals import brief, spell
from torchal.study.storage.record import FORMAT, Record, Round, Run, Settings, describe, now
from torchal.study.storage.tell import outcome_text

_MARK = b'<meta name="generator" content="torchal">'
_MIDPOINT = re.compile(r"[EIL][CD]50", re.I)
_ORAL_DOSE = "dose*ka*(exp(-ke*{0}) - exp(-ka*{0}))/(V*(ka - ke))"
"""The one-compartment curve as books write it. The fit's own form allows ka to equal ke."""


class Step(NamedTuple):
    """A round, or the imported data, and what was known once its results were added."""

    round: Round | None
    counts: Counter[str]
    progress: list[str]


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


def page(config: Config, outlooks: Mapping[str, Outlook], record: Record, config_text: str) -> str:
    status = status_of(config, outlooks, record)
    parts = status.compounds or {"": status}
    fits = {name: part.fit for name, part in parts.items() if part.fit is not None}
    subjects = [_subject(name, outlooks[name], parts[name]) for name in fits]
    response = config.model.transform or config.layout.response
    picture = Picture(subjects, response, status.confidence) if subjects else None
    residuals = {
        id: residual
        for name, fit in fits.items()
        for id, residual in zip(parts[name].fitted, fit.residuals.tolist(), strict=True)
    }
    has_wells = any(run.well for run in record.runs)
    values = {
        "status": status,
        "parts": parts,
        "model": _model(config, next(iter(outlooks.values()))),
        "caption": picture and picture.caption,
        "pictures": {
            part: base64.b64encode(picture.content([part], "svg")).decode()
            for part in ("curves", "residuals")
            if picture
        },
        "estimates": {name: estimate_rows(fit, status.confidence) for name, fit in fits.items()},
        "notes": {
            name: notes(fit, parts[name].fitted, status.confidence) + parts[name].agreement
            for name, fit in fits.items()
        },
        "history": list(_history(outlooks, record)),
        "columns": [*["well"] * has_wells, *config.layout.inputs, config.layout.response],
        "lines": [
            _line(run, config, has_wells, residuals.get(run.id), run.id in status.outliers)
            for run in record.runs
        ],
        "written": now(),
        "versions": versions(),
        "python": platform.python_version(),
        "seed": config.seed,
        "format": FORMAT,
        "config": config_text,
    }
    return render("report.html", values)


def _subject(name: str, outlook: Outlook, status: Status) -> Subject:
    assert status.fit is not None
    lab, mixture = outlook.lab, outlook.lab.config.round.mixture
    spans = [
        (each.low, each.estimate, each.high)
        for each in status.progress
        if each.estimate is not None and each.is_determined and not status.is_inactive
        if len(lab.inputs) == 1 and _MIDPOINT.fullmatch(each.aim.target)
    ]
    rounds = [run.occasion for run in outlook.done]
    blend, has_band = mixture.components if mixture else (), not status.is_inactive
    return Subject(name, status.fit, lab.inputs, rounds, blend, spans=spans, has_band=has_band)


def _model(config: Config, outlook: Outlook) -> str:
    section, lab = config.model, outlook.lab
    if section.curve == "one-compartment":
        return f"{section.response_name} ~ {_ORAL_DOSE.format(lab.inputs[0])}"
    if section.curve:
        return f"{section.response_name} ~ {getattr(lab.model.module, 'formula', '')}"
    return section.formula or section.surface or str(section.module)


def _history(outlooks: Mapping[str, Outlook], record: Record) -> Iterator[Step]:
    for number, entry in enumerate((None, *record.rounds)):
        if not (counts := Counter[str](run.status for run in record.of_round(number))):
            continue
        progress = []
        for name, outlook in outlooks.items():
            if any(run.round == number for run in outlook.done):
                runs = [run for run in outlook.done if run.round <= number]
                is_all = len(runs) == len(outlook.done)
                then = (
                    outlook
                    if is_all
                    else Analysis(outlook.lab, outlook.goal, runs, outlook.detection)
                )
                progress += [f"{name}: {each}".removeprefix(": ") for each in then.progress]
        yield Step(entry, counts, progress)


def _short(settings: Settings) -> Settings:
    """Four digits, but no fewer decimals than two: 0.01221, and yet 1234.5."""
    return {
        name: x if isinstance(x, str) else round(x, 2) if abs(x) > 100 else float(brief(x, 4))
        for name, x in settings.items()
    }


def _line(
    run: Run, config: Config, has_wells: bool, residual: float | None, is_outlier: bool
) -> Line:
    shown = run.model_copy(update={"value": run.value and float(brief(run.value, 6))})
    trials = f" of {run.trials}" if run.trials and run.status == "done" else ""
    remarks = [
        "possible outlier" if is_outlier else "",
        f"planned at {describe(_short(run.planned))}" if run.planned else "",
        *(
            f"{old.source} had {outcome_text(old)} at {describe(_short(old.settings))}"
            for old in run.replaced
            if old.status != "pending"
        ),
        run.note,
    ]
    settings = _short(run.settings)
    cells = [
        *[run.well] * has_wells,
        *(spell(settings[name]) for name in config.layout.inputs),
        outcome_text(shown) + trials,
        "" if residual is None or math.isnan(residual) else f"{residual:.2f}",
    ]
    return Line(run.id, cells, [remark for remark in remarks if remark], is_outlier)
