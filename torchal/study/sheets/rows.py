"""Rows of a table as results: the settings applied, and what came of them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from torchal.errors import ReadError
from torchal.study.sheets.cells import TRUTHS, Limit, limit_of, rough_numbers
from torchal.study.sheets.headers import Request
from torchal.study.sheets.numerals import readings, spell
from torchal.study.sheets.table import Source, Table
from torchal.study.sheets.text import folded, matches
from torchal.study.sheets.workbooks import MAX_ROWS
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
_CENSORING_FLAGS = ("BLQ", "BQL", "BLOQ", "ALQ", "CENS", "censored")
_EXCLUDING_FLAGS = ("exclude", "excluded", "omit")
_FLAGS = ("EVID", *_CENSORING_FLAGS, "MDV", *_EXCLUDING_FLAGS)
"""Columns in which anything but 0 says that the row's number is no reading. The first one wins."""
_LIMITS = {-1: ("LLOQ", "LOQ", "LOD"), 1: ("ULOQ",)}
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
    """The words in place of a number. `limit_of` reads a censored one's limit from them again."""
    limit: Limit | None = None
    flag: str = ""
    """The column, such as MDV, which says that nothing was observed in this row."""


@dataclass(frozen=True)
class Layout:
    """The columns that hold a model's data."""

    inputs: Sequence[str]
    labels: Mapping[str, Sequence[str]]
    response: str
    trials: str | None = None

    def request(self, *required: str, **details: Any) -> Request:
        known = [*self.inputs, self.response, "id", "status", "note", *self.flags]
        known += [name for names in _LIMITS.values() for name in names if self._is_free(name)]
        known += [form.format(name) for name in self.inputs for form in _APPLIED]
        known += [self.trials] if self.trials else []
        optional = [name for name in known if name not in (*required, *details.get("some_of", ()))]
        return Request(required, optional, response=self.response, **details)

    @property
    def flags(self) -> list[str]:
        return list(filter(self._is_free, _FLAGS))

    def _is_free(self, name: str) -> bool:
        return not matches(name, [*self.inputs, self.response, self.trials or ""])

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
        if len(found := spellings(text, labels)) == 1:
            return found[0]
        table.fault(row, column, f"{text[:60]!r} is not one of {list(labels)[:20]}")
        return None

    def setting_column(self, table: Table, rows: Any, name: str) -> Any:
        """One input in each of the `rows`: a list of labels, or an array of numbers.

        A cell that is at fault is None or NaN.
        """
        import numpy as np  # `tell` does without it

        if name in self.labels:
            table.mend_labels(name, self.labels[name])
            labels, cells = set(self.labels[name]), table.columns[name]
            plain = np.array([cell if cell in labels else None for cell in cells], dtype=object)
            is_odd = ~plain.astype(bool)
        else:
            plain = table.plain_numbers(name)
            is_odd = np.isnan(plain)
        is_odd[table.filled_rows(*(form.format(name) for form in _APPLIED))] = True
        chosen = np.asarray(rows, dtype=int)
        written = set(table.columns[name]) if name in self.labels else set()
        for row in chosen[is_odd[chosen]].tolist():
            found = plain[row] = self.setting(table, row, name)
            text = table.text(row, self.column(table, row, name))
            if isinstance(found, str) and found != text and found in written:
                problem = f"{text[:60]!r} is not {found!r}, which the column also has"
                table.fault(row, name, f"{problem}; spell them alike if they are one")
        return plain[chosen].tolist() if name in self.labels else plain[chosen]

    def settings(self, table: Table, rows: Sequence[int]) -> list[Settings]:
        """Every input of each of the `rows`. One that is at fault is left out."""
        columns = [self.setting_column(table, rows, name) for name in self.inputs]
        return [
            {
                name: cell if isinstance(cell, str) else float(cell)
                for name, cell in zip(self.inputs, row, strict=True)
                if isinstance(cell, str) or not (cell is None or math.isnan(cell))
            }
            for row in zip(*columns, strict=True)
        ]

    def read_settings(self, source: Source) -> list[Settings]:
        """The rows of a plan or a population, each as often as a column of replicates says."""
        repeats = [name for name in _REPEATS if name not in self.inputs]
        request = Request(self.inputs, repeats, settings=self.inputs, texts=list(self.labels))
        table = Table(source, request)
        column = next((name for name in table.columns if name not in self.inputs), None)
        rows = self.settings(table, range(len(table)))
        counts = [_count(table, row, column) or 1 if column else 1 for row in range(len(table))]
        table.raise_faults()
        if sum(counts) > MAX_ROWS:
            raise ReadError(f"{table.name} asks for more runs than the limit of {MAX_ROWS:,}.")
        return [each for each, count in zip(rows, counts, strict=True) for _ in range(count)]

    def outcome(self, table: Table, row: int, *, strict: bool = True) -> Outcome:
        """A table that is not `strict` may use its status column for something else."""
        text = table.text(row, self.response)
        is_said = not table.is_blank(row, "status") and "status" not in self.inputs
        said = table.text(row, "status") if is_said else ""
        if limit_of(said):  # a number beside it is a stand-in, often 0
            return self._censored(table, row, said)
        if flagged := self._flagged(table, row):
            return flagged
        if strict and folded(said) not in _STATUSES:
            table.fault(row, "status", f"{said[:60]!r} is not failed, excluded, withdrawn or blank")
        status = _STATUSES.get(folded(said))
        if table.is_blank(row, self.response):
            if strict and folded(said) in ("done", "ok"):
                table.fault(row, self.response, f"it is blank, but the status is {said!r}")
            return Outcome(status or "pending")
        if word := _STATUSES.get(folded(text)):
            return Outcome(status or word)
        if limit_of(text):
            return self._censored(table, row, text)._replace(status=status or "censored")
        if folded(text) == "pending":
            return Outcome(status or "pending")
        if status and not any(map(str.isdigit, text)):
            return Outcome(status, reported=text)  # such as "overflow" beside "failed"
        if not (strict or status) and _DISOWNED.search(folded(said)):
            remedy = "write excluded to leave the row out, or rename the column to keep it in"
            table.fault(row, "status", f"{said[:60]!r} is unclear; {remedy}")
        value = table.number(row, self.response, _RESPONSES)
        usual: State = "excluded" if "*" in text else "done"  # a star is how Prism excludes one
        return Outcome(status or ("pending" if value is None else usual), value)

    def _flagged(self, table: Table, row: int) -> Outcome | None:
        for flag in _FLAGS:
            if table.is_blank(row, flag) or not self._is_free(flag):
                continue
            said, text = table.text(row, flag), table.text(row, self.response)
            (code,) = [TRUTHS[said.lower()]] if said.lower() in TRUTHS else rough_numbers([said])
            if code == 0:
                continue
            if flag in _EXCLUDING_FLAGS:
                is_plain = readings(text.strip("* "))
                return Outcome("excluded", table.number(row, self.response) if is_plain else None)
            if code not in (-1, 1) and not (flag == "EVID" and code) and not limit_of(said):
                table.fault(row, flag, f"{said[:60]!r} is unclear; write 0 or 1, or rename it")
            if flag not in _CENSORING_FLAGS:
                return Outcome("excluded", flag=flag)
            if flag == "censored" and not limit_of(text):
                remedy = f"write {self.response} as <{text} or >{text}"
                table.fault(row, flag, f"it does not say on which side; {remedy}")
            if flag == "CENS" and not limit_of(text):  # by convention, the number is the limit
                table.remark("Under CENS, 1 is read as below the row's number, and -1 as above.")
                text = ("<" if code == 1 else ">") + (text if readings(text) else "LOQ")
            word = "ALQ" if flag == "ALQ" else "BLQ"
            return self._censored(table, row, text if limit_of(text) else word)
        return None

    def _censored(self, table: Table, row: int, words: str) -> Outcome:
        """Words that name no limit take the one in a column such as LLOQ."""
        limit = limit_of(words, table.decimal_mark(self.response))
        assert limit is not None
        for name in filter(self._is_free, _LIMITS[limit.side]):
            if limit.value is None and readings(table.text(row, name)):
                value = float(table.number(row, name) or 0)
                limit = Limit(limit.side, value)
                words = f"{'<' if limit.side < 0 else '>'}{spell(value)}"
        return Outcome("censored", reported=words, limit=limit)

    def trial_count(self, table: Table, row: int, *, required: bool = False) -> int | None:
        if self.trials is None or (table.is_blank(row, self.trials) and not required):
            return None
        return _count(table, row, self.trials)


def spellings(wanted: str, texts: Collection[str]) -> list[str]:
    """`wanted` itself if it is among the `texts`, and otherwise those that could mean it."""
    return [wanted] if wanted in texts else [text for text in texts if could_mean(text, wanted)]


def could_mean(text: str, wanted: str) -> bool:
    """Whether they differ only in case, by a unit, or as a spreadsheet rewrites a number."""
    found = readings(wanted)
    return (
        bool(matches(wanted, [text])) or found.get(".", found.get(",")) in readings(text).values()
    )


def _count(table: Table, row: int, column: str) -> int | None:
    count = table.number(row, column)
    if count is not None and not (1 <= count <= 10**9 and count == math.floor(count)):
        table.fault(row, column, f"{count} is not a whole number from 1 up")
        return None
    return None if count is None else int(count)
