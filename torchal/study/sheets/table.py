"""The wanted columns of a sheet or a data frame, and every fault found in their cells."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import compress, islice
from pathlib import Path
from typing import Any, TypeAlias

from torchal.prose import counted
from torchal.study.sheets.formats import Cell, Grid, as_cell, read_grids
from torchal.study.sheets.headers import column_places, find_header, headings
from torchal.study.sheets.numerals import MARKS, Style, readings, shapes, spell, style_of
from torchal.study.sheets.text import clean, matches

MAX_FAULTS_SHOWN = 200

_MISSING = frozenset({"", "na", "n/a", "nan", "<na>", "#n/a"})
_SUMMARY = re.compile(r"(grand |sub)?(totals?|summe?|mean|average|gesamt|mittelwert):?", re.I)
_SUMMARY_ROWS = 6
_PLAIN = re.compile(r"[-+]?[01]*[.,]?[01]*([eE][-+]?[01]{1,2})?")
"""The shapes that `float` can take, once a decimal comma is a point."""


@dataclass(frozen=True)
class Sheet:
    """A CSV or xlsx file, with the answers to the questions that it may leave open."""

    path: str | os.PathLike[str]
    """The file."""
    decimal: str | None = None
    """The decimal mark, "." or ",", in numbers such as 1,234."""
    worksheet: str | None = None
    """Which sheet of a workbook to read, if several have the columns."""
    encoding: str | None = None
    """The code page, such as "cp1251", of text that is neither Unicode nor Windows-1252."""

    def __post_init__(self) -> None:
        if self.decimal not in (None, *MARKS):
            raise ValueError(f"decimal={self.decimal!r} is not valid; use '.' or ','.")
        try:
            b"1234".decode(self.encoding or "ascii", "ignore")
        except LookupError:
            raise ValueError(
                f"There is no encoding {self.encoding!r}; name one such as cp1251 or shift-jis."
            ) from None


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
        grids = _grids(source) if is_file else [_frame_grid(source)]
        grid, top = find_header(self.name, grids, required, hint)
        self._delimiter = grid.delimiter
        header = headings(grid.head[top])
        places = column_places(self.name, header, [*required, *optional], required)
        rows = list(islice(grid.rows, top + 1, None))
        columns = {name: self._column(rows, place) for name, place in places.items()}
        filled = [
            cell != "" or any(as_cell(value) != "" for value in row)
            for cell, row in zip(columns[required[0]], rows, strict=True)
        ]
        self.row_numbers = list(compress(range(top + 2, top + 2 + len(rows)), filled))
        if not self.row_numbers:
            raise ValueError(f"{self.name} has no rows below its header.")
        self.columns = {name: list(compress(cells, filled)) for name, cells in columns.items()}
        self._check_layout(len(header), list(compress(rows, filled)))

    def __len__(self) -> int:
        return len(self.row_numbers)

    def text(self, row: int, column: str) -> str:
        """Empty where the cell is blank or the column is absent."""
        return spell(self.columns[column][row]) if column in self.columns else ""

    def is_blank(self, row: int, column: str) -> bool:
        return self.text(row, column).lower() in _MISSING

    def filled_rows(self, *columns: str) -> list[int]:
        """The rows that have anything in one of these columns, which need not be there."""
        found = (self.columns.get(column, ()) for column in columns)
        return [row for cells in found for row, cell in enumerate(cells) if cell != ""]

    def number(self, row: int, column: str, remedy: str = "correct it") -> Decimal | None:
        """The cell's number, or None once its fault has been noted."""
        cell = self.columns[column][row]
        if not isinstance(cell, str):
            return Decimal(spell(cell))
        if (value := self._reading(cell, column)) is not None:
            return value
        if found := readings(cell):
            either = " or ".join(spell(float(value)) for value in sorted(found.values()))
            remedy = "name the decimal mark with --decimal . or --decimal ,"
            self.fault(row, column, f"{cell!r} could be {either}; {remedy}")
        else:
            self.fault(row, column, _not_a_number(cell, remedy, self._may_hold_units(row)))
        return None

    def plain_numbers(self, column: str) -> list[float | None]:
        """A whole column at once, with None for each cell that `number` has to look at."""
        cells = self.columns[column]
        forms = shapes(cells)
        self._styles[column] = style_of(distinct := set(forms))
        plain = {
            form
            for form in distinct
            if _PLAIN.fullmatch(form)
            and len(form) < 100
            and (value := self._reading(form, column)) is not None
            and value == Decimal(form.replace(",", "."))
        }
        values: list[Any] = cells.copy()
        for row, form in enumerate(forms):
            if form in plain:
                values[row] = float(values[row].replace(",", "."))
            elif isinstance(values[row], str):
                values[row] = None
        return values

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

    def _column(self, rows: list[list[Any]], place: int) -> list[Cell]:
        cells = [row[place] if place < len(row) else "" for row in rows]
        is_tidy = self._delimiter and " " not in (text := "".join(cells)) and clean(text) == text
        return cells if is_tidy else list(map(as_cell, cells))

    def _may_hold_units(self, row: int) -> bool:
        return row == 0 and not any(readings(self.text(0, name)) for name in self.columns)

    def _reading(self, cell: str, column: str) -> Decimal | None:
        found = readings(cell)
        if len(set(found.values())) < 2:
            return next(iter(found.values()), None)
        mark = self._decimal or self._mark_meant(cell, column)
        return found[mark] if mark else None

    def _style(self, column: str) -> Style:
        if column not in self._styles:
            self._styles[column] = style_of(set(shapes(self.columns[column])))
        return self._styles[column]

    def _mark_meant(self, cell: str, column: str) -> str | None:
        """The decimal mark of a cell such as 1,234, if the rest of the table settles it."""
        own, other = MARKS if "." in cell else MARKS[::-1]
        here = self._style(column)
        styles = [here] if here.marks else list(map(self._style, self.columns))
        marks = set[str]().union(*(style.marks for style in styles))
        if marks:
            is_grouped = marks == {other} and any(style.is_grouped for style in styles)
            return own if marks == {own} else other if is_grouped else None
        # Where commas are decimal, Excel writes semicolons or tabs, and 1.100 comes after 950.
        in_doubt = self._delimiter == ";" or (self._delimiter == "\t" and here.has_hundreds)
        return own if own == "." and not in_doubt else None

    def _check_layout(self, width: int, rows: list[list[Any]]) -> None:
        if self._delimiter and max(map(len, rows)) > width:
            usual = max(width, min(map(len, rows))) if self._delimiter == "," else math.inf
            for row, cells in enumerate(rows):
                if len(cells) > usual or any(map(clean, cells[width:])):
                    self.fault(
                        row,
                        None,
                        f"it has {len(cells)} cells under {width} headings; if its numbers have "
                        "decimal commas, save the file with semicolons or as xlsx",
                    )
        for row in range(1, len(rows))[-_SUMMARY_ROWS:]:
            cells = list(map(as_cell, rows[row]))
            place, label = next((i, cell) for i, cell in enumerate(cells) if cell != "")
            is_summary = isinstance(label, str) and _SUMMARY.fullmatch(label)
            if (
                is_summary
                and sum(each[place : place + 1] == [rows[row][place]] for each in rows) == 1
            ):
                self.fault(row, None, f"{label!r} looks like a summary, not a run; delete the row")


def _not_a_number(cell: str, remedy: str, may_be_unit: bool) -> str:
    if cell.endswith("%"):
        remedy = "write it as a plain number, without the percent format"
    elif cell.startswith("="):
        remedy = "open the file in a spreadsheet and save it, so that the formula has a value"
    elif may_be_unit and cell:
        remedy += ", or delete the row if it holds units"
    return f"{cell[:60]!r} is not a number; {remedy}" if cell else f"it is blank; {remedy}"


def _grids(sheet: Sheet) -> list[Grid]:
    grids = read_grids(Path(sheet.path), sheet.encoding)
    titles = [grid.worksheet for grid in grids if grid.worksheet]
    if sheet.worksheet is None or not titles:
        return grids
    if places := matches(sheet.worksheet, titles):
        return [grids[places[0]]]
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
    return Grid([names], iter([names, *map(list, zip(*columns, strict=True))]))
