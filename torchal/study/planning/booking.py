"""A booked round, and its sheet for the bench."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchal.errors import ReadError
from torchal.files import write_whole
from torchal.prose import counted
from torchal.study.sheets.cells import Cell
from torchal.study.sheets.formats import sheet_bytes
from torchal.study.sheets.headers import Request
from torchal.study.sheets.plates import block
from torchal.study.sheets.rows import Layout
from torchal.study.sheets.table import Table
from torchal.study.sheets.text import folded
from torchal.study.storage.record import Record, Round, Run

_AWAITED = (
    "Nothing new was booked, because this round still awaits its results. "
    "To plan it afresh, add `replace=True`."
)


@dataclass(frozen=True)
class Suggestion:
    """A round that is booked, and where its sheet is."""

    round: Round
    """Its `number`, the `basis` that it was planned from and its `forecast`."""
    runs: list[Run]
    """The runs, in the order in which to make them."""
    sheet: Path
    """The file to fill in."""
    is_new: bool
    """False if the round was booked before, and still awaits its results."""
    workbook: Path | None = None
    """The default sheet again as xlsx. A CSV file suits the spreadsheets of only some languages."""
    plate_map: Path | None = None
    """The settings in the shape of the plate, if the round is one."""

    def __str__(self) -> str:
        settings = len({tuple(run.settings.values()) for run in self.runs})
        size = f"{counted(len(self.runs), 'run')} at {counted(settings, 'setting')}"
        either = f"{self.workbook} or {self.sheet.name}" if self.workbook else self.sheet
        lines = [
            f"Round {self.round.number}: {size}, planned from {self.round.basis}.",
            self.round.forecast,
            f"Fill in {either}, and pass it to `torchal tell`.",
        ]
        if self.plate_map:
            lines[-1] = (
                f"The plate map is {self.plate_map}. Pass the reader's grid to `torchal tell`, or "
                f"fill in {either}."
            )
        if not self.is_new:
            lines.insert(0, _AWAITED)
        return "\n".join(lines)


def write_sheets(
    layout: Layout, record: Record, path: Path, twin: Path | None, is_new: bool
) -> Suggestion:
    """Write whichever of the latest round's files are missing. `twin` is the sheet as xlsx."""
    entry, plate_map = record.rounds[-1], None
    runs = record.of_round(entry.number)
    if twin and os.path.lexists(twin) and not is_sheet_of(twin, runs):
        twin = None
    files = {each: sheet_rows(layout, runs) for each in (path, twin) if each}
    if entry.plate:
        files |= {map_beside(each): _map_rows(layout, runs, entry.plate) for each in files}
        plate_map = map_beside(twin or path)
    for file, rows in files.items():
        if not os.path.lexists(file):
            write_whole(file, sheet_bytes(file, rows))
    return Suggestion(entry, runs, path, is_new, twin, plate_map)


def map_beside(sheet: Path) -> Path:
    return sheet.with_stem(f"{sheet.stem}-map")


def untouched_round(record: Record) -> list[Run]:
    """The runs of the latest round, if none of them has a result."""
    runs = record.of_round(len(record.rounds)) if record.rounds else []
    return runs if all(run.status == "pending" for run in runs) else []


def sheet_rows(layout: Layout, runs: Sequence[Run], *, by_round: bool = False) -> list[list[Cell]]:
    """A header and a row for each run. Telling them back changes nothing."""
    trials = [layout.trials] if layout.trials else []
    wells = ["well"] * any(run.well for run in runs)
    places = ["round", *wells] if by_round else wells or ["order"]
    rows: list[list[Cell]] = [
        ["id", *places, *layout.inputs, *trials, layout.response, "status", "note"]
    ]
    for place, run in enumerate(runs, start=1):
        where: dict[str, Cell] = {"round": run.round, "order": place, "well": run.well}
        rows.append(
            [
                run.id,
                *(where[name] for name in places),
                *(run.settings[name] for name in layout.inputs),
                *(run.trials or "" for _ in trials),
                run.reported if run.value is None else run.value,
                "" if run.status in ("pending", "done") else run.status,
                run.note,
            ]
        )
    return rows


def _map_rows(layout: Layout, runs: Sequence[Run], plate: int) -> list[list[Cell]]:
    """A block for each setting, and an empty one into which the results can be pasted."""
    blocks = {name: {run.well: run.settings[name] for run in runs} for name in layout.inputs}
    blocks[layout.response] = {}
    return [row for title, cells in blocks.items() for row in (*block(plate, title, cells), [])]


def is_sheet_of(path: Path, runs: Sequence[Run]) -> bool:
    try:
        table = Table(path, Request(["id"]))
    except (ReadError, OSError):
        return False
    ids = {folded(run.id) for run in runs}
    return any(folded(table.text(row, "id")) in ids for row in range(len(table)))
