"""The wanted columns of a sheet or a data frame, and every fault found in their cells."""

import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TypeAlias

from torchal.study.numerals import MARKS, Style, readings, spell, style_of
from torchal.study.sheets import Cell, Grid, read_grids
from torchal.study.text import clean, counted, matches

MAX_FAULTS_SHOWN = 200

_MISSING = frozenset({"", "na", "n/a", "nan", "<na>", "#n/a"})
_SUMMARY = re.compile(r"(grand |sub)?(totals?|summe?|mean|average|gesamt|mittelwert):?", re.I)
_SUMMARY_ROWS = 6


@dataclass(frozen=True)
class Sheet:
    """A file, with the answers to the two questions that it may leave open."""

    path: str | os.PathLike[str]
    decimal: str | None = None
    """"." or ",": the decimal mark in numbers such as 1,234."""
    worksheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, *MARKS):
            raise ValueError(f"decimal={self.decimal!r} is not valid; use '.' or ','.")


Source: TypeAlias = Any
"""A CSV or xlsx file's path, a `Sheet`, a data frame or a dict of columns."""


class Table:
    """Rows are counted from 0 here. Messages give the numbers that a spreadsheet shows."""

    def __init__(
        self, source: Source, required: Sequence[str], optional: Sequence[str] = (), hint: str = ""
    ) -> None:
        source = Sheet(source) if isinstance(source, str | os.PathLike) else source
        is_file = isinstance(source, Sheet)
        self.name = clean(Path(source.path).name) if is_file else "the table"
        self._decimal = source.decimal if is_file else None
        self._faults: list[tuple[int, str]] = []
        self._styles: dict[str, Style] = {}
        groups = _grids(source) if is_file else [[_frame_grid(source)]]
        grid, top = self._find_header(groups, required, hint)
        self._delimiter = grid.delimiter
        header = [spell(_cell(value)) for value in grid.head[top]]
        places = self._places(header, [*required, *optional], required)
        body = [
            (number, cells)
            for number, row in enumerate(islice(grid.rows, top + 1, None), start=top + 2)
            if (cells := [_cell(value) for value in row]).count("") < len(cells)
        ]
        if not body:
            raise ValueError(f"{self.name} has no rows below its header.")
        self.row_numbers = [number for number, _ in body]
        self.columns = {
            name: [cells[place] if place < len(cells) else "" for _, cells in body]
            for name, place in places.items()
        }
        self._check_layout(len(header), [cells for _, cells in body])

    def __len__(self) -> int:
        return len(self.row_numbers)

    def text(self, row: int, column: str) -> str:
        """Empty where the cell is blank or the column is absent."""
        return spell(self.columns[column][row]) if column in self.columns else ""

    def is_blank(self, row: int, column: str) -> bool:
        return self.text(row, column).lower() in _MISSING

    def number(self, row: int, column: str, remedy: str = "correct it") -> Decimal | None:
        """The cell's number, or None once its fault has been noted."""
        cell = self.columns[column][row]
        if not isinstance(cell, str):
            return Decimal(spell(cell))
        found = readings(cell)
        if len(set(found.values())) == 1:
            return found.popitem()[1]
        if not found:
            self.fault(row, column, _not_a_number(cell, row, remedy))
            return None
        if mark := self._decimal or self._mark_meant(cell, column):
            return found[mark]
        either = " or ".join(spell(float(value)) for value in sorted(found.values()))
        remedy = "name the decimal mark with --decimal . or --decimal ,"
        self.fault(row, column, f"{cell!r} could be {either}; {remedy}")
        return None

    def fault(self, row: int, column: str | None, problem: str) -> None:
        where = f"{self.name}, row {self.row_numbers[row]}"
        where += "" if column is None else f", column {column}"
        self._faults.append((row, f"{where}: {problem}."))

    @property
    def faulty_rows(self) -> set[int]:
        return {row for row, _ in self._faults}

    def raise_faults(self) -> None:
        if self._faults:
            lines = [line for _, line in sorted(self._faults, key=lambda fault: fault[0])]
            if len(lines) > MAX_FAULTS_SHOWN:
                lines[MAX_FAULTS_SHOWN:] = [f"and {len(lines) - MAX_FAULTS_SHOWN:,} more."]
            first = f"{counted(len(self._faults), 'problem')} in {self.name}; nothing was changed."
            raise ValueError("\n  ".join([first, *lines]))

    def _mark_meant(self, cell: str, column: str) -> str | None:
        """The decimal mark of a cell such as 1,234, if the rest of the table settles it."""
        own, other = MARKS if "." in cell else MARKS[::-1]
        if not self._styles:
            self._styles = {name: style_of(cells) for name, cells in self.columns.items()}
        here = self._styles[column]
        styles = [here] if here.marks else list(self._styles.values())
        marks = set[str]().union(*(style.marks for style in styles))
        if marks:
            is_grouped = marks == {other} and any(style.is_grouped for style in styles)
            return own if marks == {own} else other if is_grouped else None
        # Where commas are decimal, Excel writes semicolons or tabs, and 1.100 comes after 950.
        in_doubt = self._delimiter == ";" or (self._delimiter == "\t" and here.has_hundreds)
        return own if own == "." and not in_doubt else None

    def _find_header(
        self, groups: Iterable[list[Grid]], required: Sequence[str], hint: str
    ) -> tuple[Grid, int]:
        """The first row that names every required column, in the reading that suits it best."""
        nearest: tuple[int, list[str], list[str]] = (0, list(required), [])
        for grids in groups:
            found = []
            for grid in grids:
                for top, row in enumerate(grid.head):
                    header = [spell(_cell(value)) for value in row]
                    missing = [name for name in required if not matches(name, header)]
                    if not missing:
                        found.append((grid, top))
                        break
                    named = [text for text in header if text]
                    closeness = 1000 * (len(required) - len(missing)) + len(named)
                    if closeness > nearest[0]:
                        nearest = (closeness, missing, named)
            if len(found) > 1 and (titles := [g.worksheet for g, _ in found if g.worksheet]):
                raise ValueError(
                    f"{self.name} has these columns on several worksheets, {titles}; "
                    "choose one with --worksheet."
                )
            if found:
                return max(found, key=lambda pair: len(pair[0].head[pair[1]]))
        _, missing, named = nearest
        if not named:
            raise ValueError(f"{self.name} is empty.")
        raise ValueError(
            f"{self.name} has no column named {' or '.join(map(repr, missing))}; its columns seem "
            f"to be {[text[:40] for text in named[:30]]}.{hint}"
        )

    def _places(
        self, header: list[str], names: Sequence[str], required: Sequence[str]
    ) -> dict[str, int]:
        places: dict[str, int] = {}
        for name in names:
            # A column spelt exactly as another name, as T is beside t, belongs to that name.
            found = [
                i for i in matches(name, header) if header[i] == name or header[i] not in names
            ]
            if len(found) > 1 or set(found) & set(places.values()):
                raise ValueError(
                    f"{self.name}: it is unclear which column is {name!r}; give each column a "
                    "heading of its own, spelt exactly."
                )
            places |= dict.fromkeys([name], found[0]) if found else {}
        if lacking := [name for name in required if name not in places]:
            raise ValueError(f"{self.name} has no column named {lacking[0]!r}.")
        return places

    def _check_layout(self, width: int, rows: list[list[Cell]]) -> None:
        if self._delimiter:
            usual = max(width, min(map(len, rows))) if self._delimiter == "," else math.inf
            for row, cells in enumerate(rows):
                if len(cells) > usual or any(cell != "" for cell in cells[width:]):
                    self.fault(
                        row,
                        None,
                        f"it has {len(cells)} cells under {width} headings; if its numbers have "
                        "decimal commas, save the file with semicolons or as xlsx",
                    )
        for row in range(1, len(rows))[-_SUMMARY_ROWS:]:
            place, label = next((i, cell) for i, cell in enumerate(rows[row]) if cell != "")
            is_summary = isinstance(label, str) and _SUMMARY.fullmatch(label)
            if is_summary and sum(cells[place : place + 1] == [label] for cells in rows) == 1:
                self.fault(row, None, f"{label!r} looks like a summary, not a run; delete the row")


def _cell(value: Any) -> Cell:
    if isinstance(value, str):
        return clean(value)
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, numbers.Real) and abs(value) < 1e308:  # type: ignore[operator]
        return float(value)
    return "" if value is None or str(value) in ("nan", "<NA>") else clean(str(value))


def _not_a_number(cell: str, row: int, remedy: str) -> str:
    if cell.endswith("%"):
        remedy = "write it as a plain number, without the percent format"
    elif cell.startswith("="):
        remedy = "open the file in a spreadsheet and save it, so that the formula has a value"
    elif row == 0 and cell and not re.search(r"\d", cell):
        remedy += ", or delete the row if it holds units"
    return f"{cell[:60]!r} is not a number; {remedy}" if cell else f"it is blank; {remedy}"


def _grids(sheet: Sheet) -> Iterable[list[Grid]]:
    for grids in read_grids(Path(sheet.path)):
        titles = [grid.worksheet for grid in grids if grid.worksheet]
        if sheet.worksheet is None or not titles:
            yield grids
        elif places := matches(sheet.worksheet, titles):
            yield [grids[places[0]]]
        else:
            raise ValueError(f"There is no worksheet {sheet.worksheet!r}; choose one of {titles}.")


def _frame_grid(frame: Any) -> Grid:
    if not isinstance(frame, Mapping) and not hasattr(frame, "columns"):
        raise TypeError(
            f"A {type(frame).__name__} is not a table; pass a file's path, a data frame or a dict "
            "of columns."
        )
    names = list(frame if isinstance(frame, Mapping) else frame.columns)
    columns = [list(frame[name]) for name in names]
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"The table's columns have lengths {list(map(len, columns))}; use one.")
    return Grid([names], iter([names, *map(list, zip_longest(*columns))]))
