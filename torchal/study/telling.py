"""What a filled-in sheet changes in the record."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from torchal.study.lab import Lab
from torchal.study.modelling import check_responses, check_settings
from torchal.study.numerals import counted, rounded_copies, spell
from torchal.study.record import Record, Result, Run, Settings, now
from torchal.study.tables import Source, Table, folded

_SETTING_DIGITS = 3
_RESPONSE_DIGITS = 6
_FAR = 9
"""A setting this many widths outside the lab's range has lost its decimal point or its unit."""


@dataclass(frozen=True)
class Told:
    """What `Study.tell` or `Study.add` recorded."""

    source: str
    changed: list[Run]
    """The runs that are new or different, as they now stand."""
    unchanged: int
    remarks: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = Counter(run.status for run in self.changed)
        parts = [f"{count} {status}" for status, count in counts.items()]
        recorded = f"recorded {', '.join(parts)}" if parts else "nothing new"
        rest = f"; {counted(self.unchanged, 'row')} blank or known" if self.unchanged else ""
        return "\n  ".join([f"{self.source}: {recorded}{rest}.", *self.remarks])


def tell(lab: Lab, record: Record, source: Source, *, correct: bool) -> Told:
    hint = " Data without ids goes in with `torchal import`."
    table = lab.layout.table(source, "id", lab.layout.response, hint=hint)
    runs = _identify(table, record)
    applied = _applied(lab, table, runs)
    results = {row: read_result(lab, table, row, applied[row], strict=True) for row in runs}
    _restore_digits(lab, table, runs, results)
    check_results(lab, table, results)

    changed, remarks = [], []
    for row, run in runs.items():
        new = results[row].model_copy(update=_kept(run, results[row]))
        if not (differences := _differences(run, new)) and new.note == run.note:
            continue
        if differences and run.status not in ("pending", "withdrawn"):
            if not correct:
                table.fault(row, None, f"{run.id}: {differences}; to change it, add --correct")
            remarks.append(f"{run.id} is corrected: {differences}.")
        elif new.settings != run.settings:
            remarks.append(f"{run.id} was planned at {describe(run.settings)}, and is recorded at "
                           f"{describe(new.settings)}.")  # fmt: skip
        changed.append(run.revised(new))
    table.raise_faults()
    if changed and (absent := [n for n in lab.inputs if any(table.is_blank(r, n) for r in runs)]):
        remarks.append(f"Where the sheet gives no {' or '.join(absent)}, the recorded one stands.")
    return Told(table.name, changed, len(table) - len(changed), remarks)


def describe(settings: Settings) -> str:
    return ", ".join(f"{name} {spell(value)}" for name, value in settings.items())


def _identify(table: Table, record: Record) -> dict[int, Run]:
    known = {folded(run.id): run for run in record.runs}
    runs: dict[int, Run] = {}
    first_rows: dict[str, int] = {}
    for row in range(len(table)):
        text = table.text(row, "id")
        if not text:
            if any(re.search(r"\d", table.text(row, name)) for name in table.columns):
                table.fault(
                    row, "id", "it is blank; an unplanned run goes in with `torchal import`"
                )
        elif (run := known.get(folded(text))) is None:
            like = f"its ids are like {record.runs[-1].id}" if known else "it has no runs yet"
            table.fault(row, "id", f"{text[:80]!r} is not a run of this study; {like}")
        elif first_rows.setdefault(run.id, row) != row:
            first = table.row_numbers[first_rows[run.id]]
            table.fault(row, "id", f"{run.id} is also in row {first}; keep one of the two")
        else:
            runs[row] = run
    return runs


def _applied(lab: Lab, table: Table, runs: Mapping[int, Run]) -> dict[int, Settings]:
    """Each row's settings: the sheet's, unless they are absent or only a rounded copy."""
    applied = {row: dict(run.settings) for row, run in runs.items()}
    for name in lab.inputs:
        shown = {
            row: lab.layout.setting(table, row, name)
            for row in runs
            if table.text(row, name) in lab.layout.labels.get(name, ())
            or not table.is_blank(row, name)
        }
        numbers = {row: value for row, value in shown.items() if isinstance(value, Decimal)}
        pairs = [(value, float(runs[row].settings[name])) for row, value in numbers.items()]
        for row, copy in zip(numbers, rounded_copies(pairs, _SETTING_DIGITS), strict=True):
            shown[row] = None if copy else shown[row]
        low, high = lab.span(name) or (0.0, 0.0)
        for row, cell in shown.items():
            if cell is None:
                continue
            applied[row][name] = value = cell if isinstance(cell, str) else float(cell)
            reach = _FAR * (high - low)
            if isinstance(value, float) and reach and not low - reach <= value <= high + reach:
                problem = f"{spell(value)} is far outside the lab's {low:g} to {high:g}"
                table.fault(row, name, f"{problem}; check its decimal mark, or widen [settings]")
    return applied


def read_result(lab: Lab, table: Table, row: int, settings: Settings, *, strict: bool) -> Result:
    status, value, reported = lab.layout.outcome(table, row, strict=strict)
    planned = lab.config.likelihood.trials
    return Result(
        settings=settings,
        status=status,
        value=None if value is None else float(value),
        trials=lab.layout.trial_count(table, row) or (None if strict else planned),
        reported=reported,
        note=table.text(row, "note"),
        source=table.name,
        told=now(),
    )


def _restore_digits(
    lab: Lab, table: Table, runs: Mapping[int, Run], results: dict[int, Result]
) -> None:
    """A response that is the recorded one, as saved again by a spreadsheet, is no conflict."""
    pairs = {
        row: (table.number(row, lab.layout.response) or Decimal(0), recorded)
        for row, run in runs.items()
        if (recorded := run.value) is not None and results[row].value is not None
    }
    copies = rounded_copies(list(pairs.values()), _RESPONSE_DIGITS)
    for row, copy in zip(pairs, copies, strict=True):
        update = {"value": runs[row].value} if copy else {}
        results[row] = results[row].model_copy(update=update)
    for row, run in runs.items():
        results[row] = results[row].model_copy(update={"trials": results[row].trials or run.trials})


def check_results(lab: Lab, table: Table, results: Mapping[int, Result]) -> None:
    values = {row: each.value or 0.0 for row, each in results.items() if each.status == "done"}
    trials = {row: results[row].trials for row in values}
    check_responses(lab.model.likelihood, table, lab.layout.response, values, trials)
    rows = [
        row
        for row, result in results.items()
        if result.status in ("done", "pending") and len(result.settings) == len(lab.inputs)
    ]
    if rows:
        x = lab.rows([results[row].settings for row in rows])
        check_settings(lab.model, x, table, rows, lab.inputs)


def _kept(run: Run, new: Result) -> dict[str, object]:
    """What the run holds that a row's blank cells leave as it is."""
    fields = [] if new.note else ["note"]
    if new.status == "pending" and run.status != "pending":
        fields += ["settings", "status", "value", "trials", "reported"]
    elif new.value is None and not new.reported and new.status in ("failed", "excluded"):
        fields += ["value", "reported"]
    return {name: getattr(run, name) for name in fields}


def _differences(old: Result, new: Result) -> str:
    aspects: dict[str, Callable[[Result], object]] = {
        "result": outcome_text,
        "setting": lambda result: describe(dict(sorted(result.settings.items()))),
        "number of trials": lambda result: result.trials,
    }
    return ", and ".join(
        f"its {name} was {read(old)}, but the sheet says {read(new)}"
        for name, read in aspects.items()
        if read(old) != read(new)
    )


def outcome_text(result: Result) -> str:
    text = result.reported or ("" if result.value is None else spell(result.value))
    if result.status == "done" or (result.status == "censored" and result.reported):
        return text
    return f"{text} ({result.status})" if text else result.status
