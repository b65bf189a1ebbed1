"""Rounds as entries in the record, and as sheets for the bench."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from torchal.study.lab import Lab
from torchal.study.outlook import Outlook
from torchal.study.planning import forecast, plan
from torchal.study.record import Record, Round, Run, now
from torchal.study.sheets import Cell
from torchal.study.tables import Table
from torchal.study.text import counted, folded

_AWAITED = (
    "Nothing new was booked, because this round still awaits its results. "
    "To plan it afresh, add --replace."
)


@dataclass(frozen=True)
class Suggestion:
    """A round that is booked, and where its sheet is."""

    round: Round
    runs: list[Run]
    """In the order in which to make them."""
    sheet: Path
    is_new: bool

    def __str__(self) -> str:
        settings = len({tuple(run.settings.values()) for run in self.runs})
        size = f"{counted(len(self.runs), 'run')} at {counted(settings, 'setting')}"
        lines = [
            f"Round {self.round.number}: {size}, planned from {self.round.basis}.",
            self.round.forecast,
            f"Fill in {self.sheet}, and pass it to `torchal tell`.",
        ]
        if not self.is_new:
            lines.insert(0, _AWAITED)
        return "\n".join(lines)


def untouched_round(record: Record) -> list[Run]:
    """The runs of the latest round, if none of them has a result."""
    runs = record.of_round(len(record.rounds)) if record.rounds else []
    return runs if all(run.status == "pending" for run in runs) else []


def book(outlook: Outlook, record: Record, n: int) -> Record:
    config, number = outlook.lab.config, len(record.rounds) + 1
    planned, stance = plan(outlook, record, n)
    runs = [
        Run(
            id=f"{config.name}-R{number}-{place:0{max(len(str(n)), 2)}}",
            round=number,
            settings=settings,
            trials=config.likelihood.trials,
        )
        for place, settings in enumerate(planned, start=1)
    ]
    entry = Round(
        number=number,
        booked=now(),
        seed=config.seed,
        version=versions(),
        basis=stance.basis,
        forecast=forecast(outlook, planned),
    )
    return record.updated(runs, entry)


def sheet_rows(lab: Lab, runs: Sequence[Run], *, by_round: bool = False) -> list[list[Cell]]:
    """A header and a row for each run. Telling them back changes nothing."""
    trials = [lab.layout.trials] if lab.layout.trials else []
    second = "round" if by_round else "order"
    rows: list[list[Cell]] = [
        ["id", second, *lab.inputs, *trials, lab.layout.response, "status", "note"]
    ]
    for place, run in enumerate(runs, start=1):
        rows.append(
            [
                run.id,
                run.round if by_round else place,
                *(run.settings[name] for name in lab.inputs),
                *(run.trials or "" for _ in trials),
                run.reported if run.value is None else run.value,
                "" if run.status in ("pending", "done") else run.status,
                run.note,
            ]
        )
    return rows


def is_sheet_of(path: Path, runs: Sequence[Run]) -> bool:
    try:
        table = Table(path, ["id"])
    except (ValueError, OSError):
        return False
    ids = {folded(run.id) for run in runs}
    return any(folded(table.text(row, "id")) in ids for row in range(len(table)))


def versions() -> str:
    try:
        own = version("torchal")
    except PackageNotFoundError:
        own = "(not installed)"
    return f"torchal {own}, torch {torch.__version__}"
