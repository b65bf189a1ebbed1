"""Runs that were never suggested. They have no ids, so repeats are told by their content."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torchal.prose import counted, listed
from torchal.study.sheets.table import Source, Table
from torchal.study.sheets.text import folded
from torchal.study.storage.record import Record, Result, Run, new_ids
from torchal.study.storage.repeats import Overlap, overlap, same_settings, versions
from torchal.study.storage.tell import Told, read_result

if TYPE_CHECKING:
    from torchal.study.setup.lab import Lab

_MOSTLY = 0.9
_BEYOND_CHANCE = 4
"""Fewer rows than this often agree by accident."""


def add(
    lab: "Lab",
    record: Record,
    source: Source,
    where: Mapping[str, str] | None = None,
    *,
    again: bool = False,
    new_only: bool = False,
) -> Told:
    """A table that holds all the rows of an earlier import or round adds only its other rows."""
    if again and new_only:
        raise ValueError("`again=True` and `new_only=True` contradict each other; use one.")
    table, results = _read(lab, record, source, where or {})
    are_counts = lab.config.likelihood.family != "gaussian"
    fresh = results if again else _unseen(record, table, results, are_counts, new_only)
    batch = 1 + max((run.batch for run in record.runs), default=0)
    ids = new_ids(lab.config.name, f"D{batch}", len(fresh))
    changed = [
        Run(**dict(result), id=id, round=0, batch=batch)
        for id, result in zip(ids, fresh.values(), strict=True)
    ]
    if not again:
        _require_unplanned(record, table.name, changed)
    remarks = table.account()
    if repeats := len(results) - len(changed):
        again_if = "if those are new runs, add `again=True`"
        remarks.append(f"{counted(repeats, 'row')} came in before; {again_if}.")
    return Told(table.name, changed, repeats + len(table.left_out.get("blank", ())), remarks)


def _read(
    lab: "Lab", record: Record, source: Source, where: Mapping[str, str]
) -> tuple[Table, dict[int, Result]]:
    from torchal.study.sheets.readings import chosen_rows, read_responses  # needs NumPy

    layout, settings = lab.layout, [*lab.layout.inputs, *where]
    request = layout.request(
        *settings, layout.response, settings=settings, texts=[*layout.labels, *where]
    )
    table = Table(source, request)
    known = {folded(run.id) for run in record.runs}
    if any(folded(table.text(row, "id")) in known for row in range(len(table))):
        raise ValueError(f"{table.name} holds this study's ids; record it with `torchal tell`.")
    measured, _, others = read_responses(layout, table, chosen_rows(table, where))
    rows = measured.tolist()
    for row, outcome in others.items():
        if outcome.status == "censored" or not table.is_blank(row, layout.response):
            rows.append(row)
        else:
            table.leave_out(row, "blank")
    rows = sorted({*rows, *table.faulty_rows})
    results = {
        row: read_result(layout, table, row, each, lab.config.likelihood.trials, strict=False)
        for row, each in zip(rows, layout.settings(table, rows), strict=True)
    }
    lab.check(table, results)
    table.raise_faults()
    return table, results


def _unseen(
    record: Record, table: Table, results: dict[int, Result], are_counts: bool, new_only: bool
) -> dict[int, Result]:
    """The results that no earlier import or round brought. In doubt, it raises."""
    batches: dict[tuple[int, int], list[Run]] = {}
    for run in record.runs:
        if not run.round or run.value is not None or run.reported:
            batches.setdefault((run.round, run.batch), []).append(run)
    rest, partial = dict(results), []
    for runs in sorted(batches.values(), key=len, reverse=True):
        rows, found = list(rest), overlap(list(rest.values()), runs)
        # Counts agree by chance so often that only the very same table proves anything.
        has_grown = len(rest) < len(results) or _is_telling(found)
        is_proof = len(runs) == len(results) or (has_grown and not are_counts)
        if new_only or (len(found.pairs) == len(runs) and is_proof):
            for place, run in found.pairs.items():
                _check_status(table, rows[place], rest.pop(rows[place]), run)
        elif found.pairs:
            partial.append(runs)
    table.raise_faults()
    for runs in partial:
        rows, found = list(rest), overlap(list(rest.values()), runs)
        if found.pairs:
            shared = listed([table.place(rows[place]) for place in sorted(found.pairs)])
            chance = f"about {found.chance:.0f}" if found.chance >= 0.5 else "none"
            raise ValueError(
                f"{table.name} repeats {len(found.pairs)} of the {len(runs)} rows that came from "
                f"{versions(runs[0])[-1].source}: {shared}. Chance would give {chance}. Add "
                "`again=True` if all are new runs, or `new_only=True` if those are the same runs; "
                "if only some are, delete them and add `again=True`. To change earlier ones, edit "
                "the sheet from `torchal export`, and tell it with `correct=True`."
            )
    return rest


def _is_telling(found: Overlap) -> bool:
    """A few coarse readings can turn up among new ones by chance, but hardly in a row."""
    places = list(found.pairs)
    is_in_a_row = len(places) > 1 and places == list(range(places[0], places[-1] + 1))
    return is_in_a_row or (found.is_beyond_chance and len(places) >= _BEYOND_CHANCE)


def _check_status(table: Table, row: int, result: Result, run: Run) -> None:
    if result.status not in {each.status for each in versions(run)}:
        table.fault(
            row,
            None,
            f"it is {result.status} here, but came in before as {run.id}, which is {run.status}; "
            "change that run in the sheet from `torchal export`, and tell it with `correct=True`",
        )


def _require_unplanned(record: Record, name: str, runs: Sequence[Run]) -> None:
    """A round that came in without its ids would stay pending, and could be told as well."""
    for number in range(1, len(record.rounds) + 1):
        pending = [run for run in record.of_round(number) if run.status == "pending"]
        shared = same_settings(runs, pending)
        if shared >= max(_MOSTLY * len(runs), _BEYOND_CHANCE) and 2 * shared > len(pending):
            raise ValueError(
                f"{name} has the settings of round {number}, which awaits its results. Put them "
                "in that round's sheet, and use `torchal tell`. If these are other runs, add "
                "`again=True`."
            )
