"""What a filled-in sheet changes in the record."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import compress
from typing import TYPE_CHECKING

from torchal.prose import counted, listed
from torchal.study.config.schema import Config
from torchal.study.sheets.numerals import readings, rounded_copies, spell
from torchal.study.sheets.rows import Layout, could_mean
from torchal.study.sheets.table import Source, Table
from torchal.study.storage.identify import by_id, by_well
from torchal.study.storage.record import Record, Result, Run, Settings, describe, now
from torchal.study.storage.repeats import overlap

if TYPE_CHECKING:
    from torchal.study.setup.lab import Lab

_SETTING_DIGITS = 3
_RESPONSE_DIGITS = 6
_FAR = 9
"""A setting this many widths outside the lab's range has lost its decimal point or its unit."""


@dataclass(frozen=True)
class Told:
    """What `Study.tell` or `Study.add` recorded."""

    source: str
    """The file's name."""
    changed: list[Run]
    """The runs that are new or different, as they now stand."""
    unchanged: int
    """How many rows were blank or known."""
    remarks: list[str] = field(default_factory=list)
    """Corrections, and settings that were not the planned ones."""

    def __str__(self) -> str:
        counts = Counter(run.status for run in self.changed)
        parts = [f"{count} {status}" for status, count in counts.items()]
        recorded = f"recorded {', '.join(parts)}" if parts else "nothing new"
        rest = f"; {counted(self.unchanged, 'row')} blank or known" if self.unchanged else ""
        return "\n  ".join([f"{self.source}: {recorded}{rest}.", *self.remarks])


def tell(
    config: Config,
    record: Record,
    source: Source,
    lab: Callable[[], "Lab"],
    *,
    correct: bool,
    again: bool,
    number: int | None = None,
) -> Told:
    """The `lab` takes a second to load, so it is asked only what the plan has not settled."""
    layout = config.layout
    hint = " Use this study's own sheet; runs that it never suggested go in with `torchal import`."
    keys = ["id", "well"] if any(each.plate for each in record.rounds) else ["id"]
    table = Table(source, layout.request(layout.response, one_of=keys, hint=hint))
    if len(table.replicates) > 1:
        raise ValueError(
            f"{table.name} has {layout.response} in {listed(table.replicates)}, but a run has one "
            "result; keep one, and add the others with `torchal import`."
        )
    has_ids = "id" in table.columns
    runs = by_id(table, record) if has_ids else by_well(table, layout.response, record, number)
    if number is not None and any(run.round != number for run in runs.values()):
        raise ValueError(f"The ids of {table.name} are not all of round {number}; name no round.")
    settings, remarks = _applied(config, table, runs, has_ids)
    results = {
        row: read_result(layout, table, row, settings[row], run.trials, strict=True)
        for row, run in runs.items()
    }
    _restore_digits(layout, table, runs, results)
    takes_any_number = config.likelihood.family == "gaussian" and config.likelihood.power in (
        None,
        0,
        "auto",
    )
    takes_any_number &= not config.model.transform
    if not takes_any_number or any(settings[row] != run.settings for row, run in runs.items()):
        lab().check(table, results)

    changed = []
    arrivals: dict[int, Result] = {}
    for row, run in runs.items():
        new = results[row].model_copy(update=_kept(run, results[row]))
        if not (differences := _differences(run, new)) and new.note == run.note:
            continue
        if differences and run.status not in ("pending", "withdrawn"):
            if not correct:
                table.fault(row, None, f"{run.id}: {differences}; to change it, add `correct=True`")
            remarks.append(f"{run.id} is corrected: {differences}.")
        elif new.settings != run.settings:
            planned, applied = describe(run.settings), describe(new.settings)
            remarks.append(f"{run.id} was planned at {planned}, and is recorded at {applied}.")
        changed.append(run.revised(new))
        if run.status in ("pending", "withdrawn") and new.status == "done":
            arrivals[row] = new
    table.raise_faults()
    if not again:
        _require_not_imported(table, record, arrivals, runs)
    remarks += table.remarks if has_ids else table.account()
    return Told(
        table.name,
        changed,
        (len(table) if has_ids else len(runs)) - len(changed),
        remarks if changed else [],
    )


def _require_not_imported(
    table: Table, record: Record, arrivals: Mapping[int, Result], told: Mapping[int, Run]
) -> None:
    """Results that came in without their ids would count twice."""
    order = {run.id: place for place, run in enumerate(record.runs)}
    booked = min((order[told[row].id] for row in arrivals), default=0)
    batches: dict[int, list[Run]] = {}
    for run in record.of_round(0):
        batches.setdefault(run.batch, []).extend([run] if run.status == "done" else [])
    for runs in filter(None, batches.values()):
        found, rows = overlap(list(arrivals.values()), runs), list(arrivals)
        # What was imported before these runs were booked is theirs only if it was pasted in.
        is_pasted = found.is_beyond_chance and 2 * len(found.pairs) > min(len(runs), len(rows))
        if is_pasted or order[runs[0].id] > booked:
            for place, run in found.pairs.items():
                remedy = "write withdrawn as its status, or add `again=True` if it is a new run"
                table.fault(rows[place], None, f"this result was imported as {run.id}; {remedy}")
    table.raise_faults()


def _applied(
    config: Config, table: Table, runs: Mapping[int, Run], has_ids: bool
) -> tuple[dict[int, Settings], list[str]]:
    """Each row's settings, and remarks on any cell that was not taken at its word."""
    applied = {row: dict(run.settings) for row, run in runs.items()}
    layout, remarks = config.layout, []
    for name in layout.inputs:
        labels = layout.labels.get(name, ())  # one of them may be "NA"
        columns = {row: layout.column(table, row, name) for row in runs}
        given = [
            row
            for row, column in columns.items()
            if table.text(row, column) in labels or not table.is_blank(row, column)
        ]
        if len(given) < len(runs) and has_ids:
            remarks.append(f"Where the sheet gives no {name}, the recorded one stands.")
        if labels:  # a spreadsheet saves the label 1.10 as 1.1
            texts = {row: table.text(row, columns[row]) for row in given}
            given = [row for row in given if not _is_resaved(texts[row], str(applied[row][name]))]
        shown = {row: layout.setting(table, row, name) for row in given}
        pairs = {
            row: (cell, float(applied[row][name]))
            for row, cell in shown.items()
            if isinstance(cell, Decimal)
        }
        copies = list(compress(pairs, rounded_copies(list(pairs.values()), _SETTING_DIGITS)))
        if rough := [pairs[row] for row in copies if not math.isclose(*pairs[row], rel_tol=0.01)]:
            example = f"{rough[0][0]} for {spell(rough[0][1])}"
            remarks.append(f"The {name} column looks rounded ({example}), so the plan stands.")
        for row in shown.keys() - copies:
            if (cell := shown[row]) is not None:
                applied[row][name] = cell if isinstance(cell, str) else float(cell)
                _check_reach(config, table, row, name, applied[row][name])
    if not has_ids and 2 * sum(applied[row] != run.settings for row, run in runs.items()) > len(
        runs
    ):
        raise ValueError(
            f"Most wells of {table.name} have other settings than were planned, so it may be "
            "another plate. Name its round with `round=N`, or use the round's sheet, with its ids."
        )
    return applied, remarks


def _is_resaved(text: str, label: str) -> bool:
    return len(text) < len(label) and bool(readings(text)) and could_mean(text, label)


def _check_reach(config: Config, table: Table, row: int, name: str, value: float | str) -> None:
    low, high = config.extent(name) or (0.0, 0.0)
    reach = _FAR * (high - low)
    if isinstance(value, float) and reach and not low - reach <= value <= high + reach:
        problem = f"{spell(value)} is far outside the lab's {low:g} to {high:g}"
        table.fault(row, name, f"{problem}; check its decimal mark, or widen [settings]")


def read_result(
    layout: Layout, table: Table, row: int, settings: Settings, trials: int | None, *, strict: bool
) -> Result:
    """`trials` stands where the row gives no number of its own."""
    status, value, reported, limit, _ = layout.outcome(table, row, strict=strict)
    return Result(
        settings=settings,
        status=status,
        value=None if value is None else float(value),
        trials=layout.trial_count(table, row) or trials,
        reported=reported,
        limit=limit and limit.value,
        note=table.text(row, "note"),
        source=table.name,
        told=now(),
    )


def _restore_digits(
    layout: Layout, table: Table, runs: Mapping[int, Run], results: dict[int, Result]
) -> None:
    """A response that is the recorded one, as saved again by a spreadsheet, is no conflict."""
    pairs = {
        row: (table.number(row, layout.response) or Decimal(0), recorded)
        for row, run in runs.items()
        if (recorded := run.value) is not None and results[row].value is not None
    }
    copies = rounded_copies(list(pairs.values()), _RESPONSE_DIGITS)
    for row, copy in zip(pairs, copies, strict=True):
        update = {"value": runs[row].value} if copy else {}
        results[row] = results[row].model_copy(update=update)


def _kept(run: Run, new: Result) -> dict[str, object]:
    """What the run holds that a row's blank cells leave as it is."""
    fields = [] if new.note else ["note"]
    if new.status == "pending" and run.status != "pending":
        fields += ["status", "value", "trials", "reported", "limit"]
        fields += ["settings"] if new.settings == run.planned else []  # the sheet as it went out
    elif new.value is None and not new.reported and new.status in ("failed", "excluded"):
        fields += ["value", "reported", "limit"]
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
