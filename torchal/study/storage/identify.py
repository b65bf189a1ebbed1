"""Which run each row of a sheet is about: by its id, or by its well on a plate."""

import math
import re
from collections import Counter

from torchal.prose import listed
from torchal.study.sheets.cells import rough_numbers
from torchal.study.sheets.plates import as_well, well_names
from torchal.study.sheets.table import Table
from torchal.study.sheets.text import folded
from torchal.study.storage.record import Record, Run


def by_id(table: Table, record: Record) -> dict[int, Run]:
    known = {folded(run.id): run for run in record.runs}
    given = [text for row in range(len(table)) if (text := table.text(row, "id"))]
    if given and known.keys().isdisjoint(map(folded, given)):
        own = f"this study's are like {record.runs[-1].id}" if known else "this study has no runs"
        raise ValueError(
            f"{table.name} is not a sheet of this study: its ids are like {given[0][:80]!r}, and "
            f"{own}. Check the folder, or add runs that it never suggested with `torchal import`."
        )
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
            table.fault(row, "id", f"{text[:80]!r} is not a run of this study")
        elif first_rows.setdefault(run.id, row) != row:
            first = table.row_numbers[first_rows[run.id]]
            table.fault(row, "id", f"{run.id} is also in row {first}; keep one of the two")
        else:
            runs[row] = run
    return runs


def by_well(table: Table, response: str, record: Record, number: int | None) -> dict[int, Run]:
    """The runs of round `number`, or of the only round that the table can be about."""
    wells = [as_well(table.text(row, "well")) for row in range(len(table))]
    plates = {each.number: each.plate for each in record.rounds if each.plate}
    values = rough_numbers(table.columns[response])
    numbers = {w: float(v) for w, v in zip(wells, values, strict=True) if v is not None}
    known = _told_before(record, numbers)
    if known and number not in (None, known):
        raise ValueError(f"{table.name} has the results of round {known}, and not of {number}.")
    number = number or known or _awaited(table, record)
    if number not in plates:
        raise ValueError(
            f"Round {number} has no plate; the rounds with one are {listed([*plates])}."
        )
    if strays := [well for well in wells if well and well not in well_names(plates[number])]:
        raise ValueError(
            f"{table.name} has a well {strays[0][:20]!r}, and the {plates[number]}-well plate of "
            f"round {number} has none; check that it is the right file."
        )
    planned = {run.well: run for run in record.of_round(number)}
    if table.is_plate and (absent := [well for well in planned if well not in wells]):
        raise ValueError(
            f"{table.name} has no well {absent[0]}, which round {number} uses on its "
            f"{plates[number]}-well plate; check that it is the right file, and the whole grid."
        )
    runs: dict[int, Run] = {}
    for row, well in enumerate(wells):
        if well in planned and wells.index(well) < row:
            table.fault(row, "well", f"{well} is there twice; keep one of the two")
        elif well in planned:
            runs[row] = planned[well]
        elif not table.is_blank(row, response):
            table.leave_out(row, "not in the plan")
    table.remarks.append(f"Taken as the plate of round {number}.")
    return runs


def _told_before(record: Record, values: dict[str, float]) -> int | None:
    """The round whose results these mostly are. An old file must not fill a new plate."""
    for entry in record.rounds:
        runs = [run for run in record.of_round(entry.number) if run.well in values]
        pairs = [(run.value, values[run.well]) for run in runs if run.value is not None]
        same = sum(math.isclose(old, new, rel_tol=1e-3) for old, new in pairs)
        # Counts agree by chance, as often as they would with the wells in any other order.
        olds = Counter(old for old, _ in pairs)
        chance = sum(olds[new] for _, new in pairs) / max(len(pairs), 1)
        if same > max((len(pairs) + chance) / 2, chance + 2 * math.sqrt(chance), 2):
            return entry.number
    return None


def _awaited(table: Table, record: Record) -> int:
    numbers = sorted({run.round for run in record.having("pending") if run.well})
    if len(numbers) != 1:
        state = f"rounds {listed(numbers)} await results" if numbers else "no plate awaits results"
        raise ValueError(
            f"{table.name} has no ids, and {state}; say which round it is with `round=N`."
        )
    return numbers[0]
