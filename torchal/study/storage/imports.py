"""Runs that were never suggested. They have no ids, so repeats are told by their content."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from torchal.prose import counted
from torchal.study.sheets.table import Source
from torchal.study.sheets.text import folded
from torchal.study.storage.record import Record, Result, Run, new_ids
from torchal.study.storage.tell import Told, read_result

if TYPE_CHECKING:
    from torchal.study.setup.lab import Lab

Rows: TypeAlias = Counter[tuple[str, ...]]

_MOSTLY = 0.9
_BEYOND_CHANCE = 4
"""Fewer rows than this often have a pending round's settings by accident."""


def add(lab: "Lab", record: Record, source: Source, *, again: bool) -> Told:
    """A table that holds all the rows of an earlier import or round adds only its other rows."""
    table = lab.layout.table(source, *lab.inputs, lab.layout.response)
    known = {folded(run.id) for run in record.runs}
    if any(folded(table.text(row, "id")) in known for row in range(len(table))):
        raise ValueError(f"{table.name} holds this study's ids; record it with `torchal tell`.")
    trials = lab.config.likelihood.trials
    rows = [
        row
        for row in range(len(table))
        if not table.is_blank(row, lab.layout.response)
        or lab.layout.outcome(table, row, strict=False).status == "censored"
    ]
    results = {
        row: read_result(lab.layout, table, row, settings, trials, strict=False)
        for row, settings in zip(rows, lab.layout.settings(table, rows), strict=True)
    }
    lab.check(table, results)
    table.raise_faults()

    are_counts = lab.config.likelihood.family != "gaussian"
    seen = Rows() if again else _seen(record, table.name, list(results.values()), are_counts)
    batch = 1 + max((run.batch for run in record.runs), default=0)
    fresh = []
    for result in results.values():
        key = _key(result)
        seen[key] -= 1
        if seen[key] < 0:
            fresh.append(result)
    changed = [
        Run(**dict(result), id=id, round=0, batch=batch)
        for id, result in zip(new_ids(lab.config.name, f"D{batch}", len(fresh)), fresh, strict=True)
    ]
    if not again:
        _require_unplanned(record, table.name, changed)
    remarks = []
    if repeats := len(results) - len(changed):
        remarks = [f"{counted(repeats, 'row')} came in before; if those are new runs, add --again."]
    return Told(table.name, changed, len(table) - len(changed), remarks)


def _seen(record: Record, name: str, results: Sequence[Result], are_counts: bool) -> Rows:
    """The rows of `results` that earlier imports or rounds brought. In doubt, it raises."""
    batches: dict[tuple[int, int], tuple[str, Rows, Rows]] = {}
    for run in record.runs:
        if run.round and run.value is None and not run.reported:
            continue
        first = next((old for old in run.replaced if old.status != "pending"), run)
        fresh = first.source, Rows(), Rows()
        _, original, corrected = batches.setdefault((run.round, run.batch), fresh)
        original[_key(first)] += 1
        corrected[_key(run)] += 1
    offered = Rows(map(_key, results))
    if any(offered in versions for _, *versions in batches.values()):
        return offered
    seen = Rows()
    for source, *versions in batches.values():
        rest, size = offered - seen, versions[0].total()
        shared = max((rest & rows for rows in versions), key=Counter.total)
        # Counts agree by chance so often that they prove nothing.
        if shared.total() == size and not are_counts:
            seen += shared
        elif 2 * shared.total() > min(size, offered.total()):
            raise ValueError(
                f"{name} repeats {shared.total()} of the {size} rows that came from {source}. "
                "Import a table of the new rows alone, or add --again if all of these are new "
                "runs. To change earlier ones, edit the sheet from `torchal export`, and use "
                "`torchal tell --correct`."
            )
    return seen


def _require_unplanned(record: Record, name: str, runs: Sequence[Run]) -> None:
    """A round that came in without its ids would stay pending, and could be told as well."""
    offered = Rows(map(_settings_key, runs))
    for number in range(1, len(record.rounds) + 1):
        pending = Rows(_settings_key(r) for r in record.of_round(number) if r.status == "pending")
        shared = (offered & pending).total()
        if shared >= max(_MOSTLY * len(runs), _BEYOND_CHANCE) and 2 * shared > pending.total():
            raise ValueError(
                f"{name} has the settings of round {number}, which awaits its results. Put them "
                "in that round's sheet, and use `torchal tell`. If these are other runs, add "
                "--again."
            )


def _key(result: Result) -> tuple[str, ...]:
    """Short enough that a table is recognised after a spreadsheet has saved it again."""
    return *_settings_key(result), "" if result.value is None else f"{result.value:.6g}"


def _settings_key(result: Result) -> tuple[str, ...]:
    cells = (value for _, value in sorted(result.settings.items()))
    return tuple(cell if isinstance(cell, str) else f"{cell:.3g}" for cell in cells)
