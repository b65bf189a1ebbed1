"""The wanted columns of a sheet or a data frame, and every fault found in their cells."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from torchal.errors import ReadError
from torchal.prose import counted, listed
from torchal.study.sheets.cells import (
    SECONDS,
    TRUTHS,
    elapsed_seconds,
    is_missing,
    rough_numbers,
    time_unit,
)
from torchal.study.sheets.formats import Grid, frame_grid, read_grids
from torchal.study.sheets.headers import Request, find_header
from torchal.study.sheets.numerals import MARKS, Style, readings, shapes, spell, style_of
from torchal.study.sheets.shape import Shape
from torchal.study.sheets.text import clean, matches, slips

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_FAULTS_SHOWN = 200

_PLAIN = re.compile(r"[-+]?[01]*[.,]?[01]*([eE][-+]?[01]{1,2})?")
"""The shapes that `float` can take, once a decimal comma is a point."""


@dataclass(frozen=True)
class Sheet:
    """A text file or a workbook, with the answers to the questions that it may leave open."""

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
            raise ReadError(f"decimal={self.decimal!r} is not valid; use '.' or ','.")
        try:
            b"1234".decode(self.encoding or "ascii", "ignore")
        except LookupError:
            raise ReadError(
                f"There is no encoding {self.encoding!r}; name one such as cp1251 or shift-jis."
            ) from None


Source: TypeAlias = Any
"""A file's path, a `Sheet`, a data frame or a dict of columns."""


class Table:
    """A row for each reading, counted from 0. Messages say where a spreadsheet shows it.

    `time_unit` is that of times written as h:mm:ss, where their heading states none.
    """

    def __init__(self, source: Source, request: Request, time_unit: str | None = None) -> None:
        source = Sheet(source) if isinstance(source, str | os.PathLike) else source
        is_file = isinstance(source, Sheet)
        self.name = clean(Path(source.path).name) if is_file else "the table"
        self._decimal = source.decimal if is_file else None
        self._response, self._time_unit = request.response, time_unit
        header = find_header(
            self.name, _grids(source) if is_file else [frame_grid(source)], request
        )
        self._grid = header.grid
        self.is_plate = header.grid.unit == "well"
        self._shape = shape = Shape(self.name, header, request, self._decimal)
        self.columns, self.row_numbers, self.replicates = (
            shape.columns,
            shape.numbers,
            shape.replicates,
        )
        self.unused = shape.unused
        """The other columns that hold numbers."""
        self.left_out = shape.left_out
        """The numbers of the rows that are not used, by their reason."""
        self.remarks = shape.remarks
        """What was inferred in reading it."""
        self._faults = [(n, f"{self._named(n)}: {problem}") for n, problem in shape.faults]
        self.faulty_rows: set[int] = set()
        self._styles: dict[str, Style] = {}
        self._values: dict[str, set[Decimal]] = {}

    def __len__(self) -> int:
        return len(self.row_numbers)

    def text(self, row: int, column: str) -> str:
        """Empty where the cell is blank or the column is absent."""
        return spell(self.columns[column][row]) if column in self.columns else ""

    def is_blank(self, row: int, column: str) -> bool:
        return column not in self.columns or is_missing(self.columns[column][row])

    def filled_rows(self, *columns: str) -> list[int]:
        """The rows that have anything in one of these columns, which need not be there."""
        found = (self.columns.get(column, ()) for column in columns)
        return [row for cells in found for row, cell in enumerate(cells) if cell != ""]

    def place(self, row: int) -> str:
        """Such as "row 7", or "row 7, column C" among replicates."""
        named, count = self._named(self.row_numbers[row]), len(self.replicates)
        return f"{named}, {self.replicates[row % count]}" if count > 1 else named

    def mend_labels(self, column: str, known: Collection[str] = ()) -> None:
        """Spell each mistyped label as the one that was meant. No `known` one is mistyped."""
        cells = self.columns[column]
        found = slips(Counter(cell for cell in cells if isinstance(cell, str)))
        if meant := {text: label for text, label in found.items() if text not in known}:
            self.columns[column] = [meant.get(spell(cell), cell) for cell in cells]
            taken = listed([f"{text!r} for {label!r}" for text, label in meant.items()])
            self.remarks.append(f"Under {column}, taken as mistyped: {taken}.")

    def remark(self, sentence: str) -> None:
        if sentence not in self.remarks:
            self.remarks.append(sentence)

    def leave_out(self, row: int, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(self.row_numbers[row])

    def account(self) -> list[str]:
        """Sentences on what was inferred, and on each number that is not used."""
        lines = list(self.remarks)
        for reason, numbers in self.left_out.items():
            names = [self._grid.label(number) for number in dict.fromkeys(numbers)]
            where = f"{self._grid.unit}{'s' * (len(names) > 1)} {listed(names)}"
            if len(self.replicates) > 1 and not reason.startswith(("a ", "another")):
                where = f"{counted(len(numbers), 'cell')} in {where}"
            lines.append(f"Left out as {reason}: {where}.")
        return lines + [f"Not in the model: {listed(self.unused)}."] * bool(self.unused)

    def number(self, row: int, column: str, remedy: str = "correct it") -> Decimal | None:
        """The cell's number, or None once its fault has been noted."""
        cell = self.columns[column][row]
        if not isinstance(cell, str):
            return Decimal(spell(cell))
        cell = cell.strip("* ") or cell if column == self._response else cell
        if (value := self._reading(cell, column)) is not None:
            return value
        if cell.lower() in TRUTHS and self._numbers_in(column) <= {0, 1}:
            return Decimal(TRUTHS[cell.lower()])
        if (seconds := elapsed_seconds(cell)) is not None and self._numbers_in(column) <= {0}:
            return self._elapsed(seconds, row, column)
        if found := readings(cell):
            either = " or ".join(spell(float(value)) for value in sorted(found.values()))
            remedy = "name the decimal mark with `decimal='.'` or `decimal=','`"
            self.fault(row, column, f"{cell!r} could be {either}; {remedy}")
        else:
            self.fault(row, column, _not_a_number(cell, remedy))
        return None

    def plain_numbers(self, column: str) -> "NDArray[Any]":
        """A whole column at once, with NaN for each cell that `number` has to look at."""
        import numpy as np  # `tell` does without it

        cells = self.columns[column]
        if not isinstance(cells, list):
            return np.array(cells)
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
        return np.array(
            [
                (float(cell.replace(",", ".")) if form in plain else np.nan)
                if isinstance(cell, str)
                else cell
                for cell, form in zip(cells, forms, strict=True)
            ]
        )

    def decimal_mark(self, column: str) -> str | None:
        """The one that was named, or that the column's numbers show."""
        marks = self._style(column).marks
        return self._decimal or (min(marks) if len(marks) == 1 else None)

    def fault(self, row: int, column: str | None, problem: str) -> None:
        number = self.row_numbers[row]
        where = self._named(number)
        if column == self._response and len(self.replicates) > 1:
            where = self.place(row)
        elif column is not None:
            where += f", column {column}" if self._grid.unit == "row" else f", {column}"
        self._faults.append((number, f"{where}: {problem}"))
        self.faulty_rows.add(row)

    def raise_faults(self) -> None:
        if faults := sorted(dict.fromkeys(self._faults), key=lambda fault: fault[0]):
            lines = [f"{self.name}, {line}." for _, line in faults[:MAX_FAULTS_SHOWN]]
            if len(faults) > MAX_FAULTS_SHOWN:
                lines.append(f"and {len(faults) - MAX_FAULTS_SHOWN:,} more.")
            first = f"{counted(len(faults), 'problem')} in {self.name}; nothing was changed."
            raise ReadError("\n  ".join([first, *lines]))

    def _named(self, number: int) -> str:
        return f"{self._grid.unit} {self._grid.label(number)}"

    def _numbers_in(self, column: str) -> set[Decimal]:
        if column not in self._values:
            found = rough_numbers(list(set(self.columns[column])))
            self._values[column] = {value for value in found if value is not None}
        return self._values[column]

    def _elapsed(self, seconds: Decimal, row: int, column: str) -> Decimal | None:
        unit = time_unit(self._shape.headings[column]) or time_unit(column) or self._time_unit
        if unit is None:
            remedy = f'put the study\'s unit in the heading, as in "{column} (min)"'
            self.fault(row, column, f"{self.text(row, column)!r} is a time; {remedy}")
            return None
        self.remark(f"{column} is written as h:mm:ss, and is read in {unit} since 0:00:00.")
        return seconds / SECONDS[unit]

    def _reading(self, cell: str, column: str) -> Decimal | None:
        found = readings(cell)
        if len(set(found.values())) < 2:
            return next(iter(found.values()), None)
        mark = self._decimal or self._mark_meant(cell, column)
        return found[mark] if mark else None

    def _style(self, column: str) -> Style:
        if column not in self._styles:
            cells = self.columns[column]
            self._styles[column] = style_of(set(shapes(cells)) if isinstance(cells, list) else ())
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
        in_doubt = self._grid.delimiter == ";" or (
            self._grid.delimiter == "\t" and here.has_hundreds
        )
        return own if own == "." and not in_doubt else None


def _not_a_number(cell: str, remedy: str) -> str:
    if cell.endswith("%"):
        remedy = "write it as a plain number, without the percent format"
    elif cell.endswith("*"):
        remedy = "to exclude a run, star or strike through only its result"
    elif cell.startswith("="):
        remedy = "open the file in a spreadsheet and save it, so that the formula has a value"
    elif re.fullmatch(r"[\d:]+:\d\d", cell):
        remedy = "write every time in the column as h:mm:ss, or as a number"
    return f"{cell[:60]!r} is not a number; {remedy}" if cell else f"it is blank; {remedy}"


def _grids(sheet: Sheet) -> list[Grid]:
    grids = read_grids(Path(sheet.path), sheet.encoding)
    titles = [grid.worksheet for grid in grids if grid.worksheet]
    if sheet.worksheet is None or not titles:
        return grids
    if places := matches(sheet.worksheet, titles):
        return [grids[places[0]]]
    raise ReadError(f"There is no worksheet {sheet.worksheet!r}; choose one of {titles}.")
