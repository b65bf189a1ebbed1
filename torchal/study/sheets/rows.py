"""Rows of a table as results: the settings applied, and what came of them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from torchal.study.sheets.formats import MAX_ROWS
from torchal.study.sheets.table import Source, Table
from torchal.study.sheets.text import folded, matches
from torchal.study.storage.record import Settings, State

_STATUSES: dict[str, State | None] = {
    **dict.fromkeys(("", "ok", "done", "pending")),
    **dict.fromkeys(("failed", "fail", "lost"), "failed"),
    **dict.fromkeys(
        ("excluded", "exclude", "omit", "omitted", "rejected", "discarded"), "excluded"
    ),
    "censored": "censored",
    **dict.fromkeys(("withdrawn", "cancelled", "canceled"), "withdrawn"),
}
_CENSORED = re.compile(
    r"[<>\N{LESS-THAN OR EQUAL TO}\N{GREATER-THAN OR EQUAL TO}]=? ?"
    r"([-+]?[\d.,].*|[a-z]*lo[dq].*|[dq]l)"
    r"|(below |above )?[blu]?lo[dq]|b(lq|ql|dl)|tntc",
    re.I,
)
_DISOWNED = re.compile(
    r"\b(fail(ed)?|excluded?|omit(ted)?|reject(ed)?|discard(ed)?|outlier|invalid|bad|contaminated"
    r"|ignored?|not used?)\b"
)
_APPLIED = ("actual {}", "{} actual", "applied {}", "{} applied")
_REPEATS = ("runs", "replicates")
_RESPONSES = "write a number, failed, excluded or <LOD, or leave it blank"


class Outcome(NamedTuple):
    status: State
    value: Decimal | None = None
    reported: str = ""


@dataclass(frozen=True)
class Layout:
    """The columns that hold a model's data."""

    inputs: Sequence[str]
    labels: Mapping[str, Sequence[str]]
    response: str
    trials: str | None = None

    def table(self, source: Source, *required: str, hint: str = "") -> Table:
        known = [*self.inputs, self.response, "id", "status", "note"]
        known += [form.format(name) for name in self.inputs for form in _APPLIED]
        known += [self.trials] if self.trials else []
        return Table(source, required, [n for n in dict.fromkeys(known) if n not in required], hint)

    def column(self, table: Table, row: int, name: str) -> str:
        """Where a row has a setting: under a heading such as "actual dose", or else its own."""
        added = (form.format(name) for form in _APPLIED)
        own = (*self.inputs, self.response)
        return next((c for c in added if c not in own and not table.is_blank(row, c)), name)

    def setting(self, table: Table, row: int, name: str) -> Decimal | str | None:
        """None once the cell's fault has been noted."""
        column = self.column(table, row, name)
        if name not in self.labels:
            return table.number(row, column, "write the setting that was applied")
        labels, text = self.labels[name], table.text(row, column)
        if len(found := matches(text, labels)) == 1:
            return labels[found[0]]
        table.fault(row, column, f"{text[:60]!r} is not one of {list(labels)[:20]}")
        return None

    def setting_column(self, table: Table, rows: Sequence[int], name: str) -> list[Any]:
        """One input in each of the `rows`: a float or a label, or None where it is at fault."""
        if name in self.labels:
            labels = set(self.labels[name])
            plain: list[Any] = [cell if cell in labels else None for cell in table.columns[name]]
        else:
            plain = table.plain_numbers(name)
        for row in table.filled_rows(*(form.format(name) for form in _APPLIED)):
            plain[row] = None
        for row in [row for row in rows if plain[row] is None]:
            found = self.setting(table, row, name)
            plain[row] = float(found) if isinstance(found, Decimal) else found
        return [plain[row] for row in rows]

    def settings(self, table: Table, rows: Sequence[int]) -> list[Settings]:
        """Every input of each of the `rows`. One that is at fault is left out."""
        columns = [self.setting_column(table, rows, name) for name in self.inputs]
        return [
            {name: cell for name, cell in zip(self.inputs, row, strict=True) if cell is not None}
            for row in zip(*columns, strict=True)
        ]

    def read_settings(self, source: Source) -> list[Settings]:
        """The rows of a plan or a population, each as often as a column of replicates says."""
        table = Table(source, self.inputs, [n for n in _REPEATS if n not in self.inputs])
        column = next((name for name in table.columns if name not in self.inputs), None)
        rows = self.settings(table, range(len(table)))
        counts = [_count(table, row, column) or 1 if column else 1 for row in range(len(table))]
        table.raise_faults()
        if sum(counts) > MAX_ROWS:
            raise ValueError(f"{table.name} asks for more runs than the limit of {MAX_ROWS:,}.")
        return [each for each, count in zip(rows, counts, strict=True) for _ in range(count)]

    def outcome(self, table: Table, row: int, *, strict: bool = True) -> Outcome:
        """A table that is not `strict` may use its status column for something else."""
        text = table.text(row, self.response)
        is_said = not table.is_blank(row, "status") and "status" not in self.inputs
        said = table.text(row, "status") if is_said else ""
        if _CENSORED.fullmatch(said):  # a number beside it is a stand-in, often 0
            return Outcome("censored", reported=said)
        if strict and folded(said) not in _STATUSES:
            table.fault(row, "status", f"{said[:60]!r} is not failed, excluded, withdrawn or blank")
        status = _STATUSES.get(folded(said))
        if table.is_blank(row, self.response):
            if strict and folded(said) in ("done", "ok"):
                table.fault(row, self.response, f"it is blank, but the status is {said!r}")
            return Outcome(status or "pending")
        if word := _STATUSES.get(folded(text)):
            return Outcome(status or word)
        if _CENSORED.fullmatch(text):
            return Outcome(status or "censored", reported=text)
        if folded(text) == "pending":
            return Outcome(status or "pending")
        if status and not any(map(str.isdigit, text)):
            return Outcome(status, reported=text)  # such as "overflow" beside "failed"
        if not (strict or status) and _DISOWNED.search(folded(said)):
            remedy = "write excluded to leave the row out, or rename the column to keep it in"
            table.fault(row, "status", f"{said[:60]!r} is unclear; {remedy}")
        value = table.number(row, self.response, _RESPONSES)
        return Outcome(status or ("pending" if value is None else "done"), value)

    def trial_count(self, table: Table, row: int, *, required: bool = False) -> int | None:
        if self.trials is None or (table.is_blank(row, self.trials) and not required):
            return None
        return _count(table, row, self.trials)


def _count(table: Table, row: int, column: str) -> int | None:
    count = table.number(row, column)
    if count is not None and not (1 <= count <= 10**9 and count == math.floor(count)):
        table.fault(row, column, f"{count} is not a whole number from 1 up")
        return None
    return None if count is None else int(count)
