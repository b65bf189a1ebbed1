"""Files and data frames as plain grids of cells, and sheets as files."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from torchal.errors import ReadError
from torchal.study.sheets.cells import Cell, as_cell
from torchal.study.sheets.numerals import spell
from torchal.study.sheets.text import clean
from torchal.study.sheets.workbooks import (
    MAX_CELLS,
    MAX_ROWS,
    TOO_LONG,
    is_workbook,
    read_worksheets,
)
from torchal.study.storage.files import as_text, read_bytes

MAX_MEGABYTES = 64
HEADER_ROWS = 200
"""How far down a header is looked for."""
HANDMADE_ROWS = 10_000
"""Nobody pastes a longer table together, or works out its groups' summaries, by hand."""

_HEAD_CHARACTERS = 2**20
_DELIMITERS = ("\t", ";", ",", "|", "  ", " ")
"""Two spaces part aligned columns whose headings have spaces of their own."""
_COMMENT = re.compile(r"^#\s+")
_FORMULA = re.compile(r"'*[-=+@\t\r]")


@dataclass(frozen=True)
class Grid:
    """One way to read a file: a worksheet, or text cut at one delimiter."""

    head: list[list[Any]]
    rows: Callable[[], Iterable[list[Any]]]
    """Every row. Only the grid that is chosen is read to its end."""
    worksheet: str = ""
    delimiter: str = ""
    text: str = ""
    unit: Literal["row", "column", "well"] = "row"
    """What a row of the grid is in the file."""

    @classmethod
    def of(cls, rows: list[list[Any]], **facts: Any) -> "Grid":
        return cls(rows[:HEADER_ROWS], lambda: rows, **facts)

    def rearranged(self, rows: list[list[Any]], unit: str) -> "Grid":
        return Grid.of(rows, worksheet=self.worksheet, delimiter=self.delimiter, unit=unit)

    @property
    def is_aligned(self) -> bool:
        return self.delimiter.startswith(" ")

    @property
    def is_long(self) -> bool:
        """Whether it is text that `parsed` is worth trying on."""
        return len(self.text) > _HEAD_CHARACTERS and self.delimiter != "  "

    def label(self, number: int) -> str:
        """What the file calls one of the grid's rows: 7, C or B12, by its `unit`."""
        if self.unit == "well":
            return str(list(self.rows())[number][0])
        return str(number) if self.unit == "row" else letters(number)

    def line(self, number: int) -> str:
        """The text of one of the first rows."""
        return next(islice(_lines(self.text[:_HEAD_CHARACTERS]), number, None), "").strip("\r\n")

    def parsed(self, skip: int, width: int, numeric: Collection[int]) -> list[Any] | None:
        """The columns of a long text at NumPy's speed, with the `numeric` ones as arrays.

        None unless each line is a row of `width` cells, with a finite number where one is due.
        """
        import numpy as np  # `tell` does without it

        kinds = [(str(place), float if place in numeric else object) for place in range(width)]
        stream = io.TextIOWrapper(io.BytesIO(self.text.encode()), "utf-8")
        delimiter = None if self.is_aligned else self.delimiter
        if self.text.count('"') % 2:  # NumPy does not notice a quotation mark left open
            return None
        try:
            table = np.loadtxt(stream, kinds, None, delimiter, None, skip, ndmin=1, quotechar='"')
        except ValueError:
            return None
        lines = self.text.count("\n", 0, len(self.text.rstrip())) + 1
        if len(table) != lines - skip or not all(np.isfinite(table[str(p)]).all() for p in numeric):
            return None
        return [table[name] if kind is float else table[name].tolist() for name, kind in kinds]

    def tidied(self, cells: Sequence[Any]) -> list[Cell]:
        """A column as numbers and tidy text."""
        if not self.delimiter:
            return list(map(as_cell, cells))
        text = "".join(cells)
        cells = list(map(_unescaped, cells)) if "'" in text else cells
        return list(cells if " " not in text and clean(text) == text else map(clean, cells))


def letters(number: int) -> str:
    """A spreadsheet's name for a column: A for 1, and AA for 27."""
    return letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number else ""


def read_grids(path: Path, encoding: str | None) -> list[Grid]:
    """The rival readings of a file."""
    content = read_bytes(path, MAX_MEGABYTES)
    if is_workbook(content):
        sheets = read_worksheets(content, path.name)
        return [Grid.of(rows, worksheet=title) for title, rows in sheets.items()]
    text = as_text(content, path.name, encoding)
    if max(text.count(end) for end in "\r\n" if end in text or end == "\n") > MAX_ROWS or (
        len(text) > MAX_CELLS and max(map(text.count, _DELIMITERS[:4])) > MAX_CELLS
    ):
        raise ReadError(f"{path.name} is {TOO_LONG}.")
    return [_delimited(text, delimiter, path.name) for delimiter in _DELIMITERS]


def frame_grid(frame: Any) -> Grid:
    if not isinstance(frame, Mapping) and not hasattr(frame, "columns"):
        raise TypeError(
            f"A {type(frame).__name__} is not a table; pass a file's path, a data frame or a dict "
            "of columns."
        )
    if hasattr(frame, "to_pydict"):  # pyarrow's `columns` are its data
        frame = frame.to_pydict()
    named = list(frame.items() if hasattr(frame, "items") else frame.to_dict().items())
    columns = [[name, *column] for name, column in named]
    if len(set(map(len, columns))) > 1:
        lengths = [len(column) - 1 for column in columns]
        raise ReadError(f"The table's columns have lengths {lengths}; use one.")
    return Grid.of(list(map(list, zip(*columns, strict=True))))


def _lines(text: str) -> Iterator[str]:
    return io.StringIO(text, newline="")


def _delimited(text: str, delimiter: str, name: str) -> Grid:
    def rows(strict: bool) -> Iterator[list[str]]:
        lines = _lines(text if strict else text[:_HEAD_CHARACTERS])
        mark = "\t" if delimiter == "  " else delimiter
        if delimiter.startswith(" "):
            gap = re.compile(rf"\s*\t\s*|\s{{{len(delimiter)},}}")
            lines = (gap.sub(mark, _COMMENT.sub("#", line.strip())) for line in lines)
        reader = csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for row in reader:
                yield row
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise ReadError(
                    f"{name}, line {line}: {error}; look there for a stray quotation mark."
                ) from error

    # The wrong delimiter breaks quoted cells, so the search for a header forgives that. The table
    # itself is read strictly, or one open quotation mark would swallow the rows below it.
    head = [list(map(_unescaped, row)) for row in islice(rows(False), HEADER_ROWS)]
    return Grid(head, lambda: rows(True), delimiter=delimiter, text=text)


def _unescaped(text: str) -> str:
    """Text without the apostrophe that `_escaped` may have put before it."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def sheet_bytes(path: Path, rows: Sequence[Sequence[Cell]]) -> bytes:
    """The content of a sheet in the format that `path` names. No text becomes a formula."""
    if path.suffix.lower() == ".xlsx":
        return _workbook(rows)
    if path.suffix.lower() != ".csv":
        raise ReadError(f"A sheet's name must end in .csv or .xlsx, and {path.name!r} does not.")
    stream = io.StringIO()
    csv.writer(stream).writerows(_escaped(row) for row in rows)
    text = stream.getvalue()
    # Excel takes a file for UTF-8 only if it begins with a byte-order mark.
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def _escaped(row: Iterable[Cell]) -> list[str]:
    return [f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else spell(c) for c in row]


def _workbook(rows: Sequence[Sequence[Cell]]) -> bytes:
    import openpyxl
    from openpyxl.styles import Font

    book = openpyxl.Workbook()
    sheet = book.worksheets[0]
    sheet.title, sheet.freeze_panes = "runs", "A2"
    for row in rows:
        sheet.append([None if cell == "" else cell for cell in row])
    for column in sheet.columns:
        column[0].font = Font(bold=True)
        width = max(len(str(cell.value or "")) for cell in column)
        sheet.column_dimensions[column[0].column_letter].width = min(max(width + 2, 11), 50)
        for cell in column:
            if isinstance(cell.value, str):
                cell.data_type, cell.quotePrefix = "s", bool(_FORMULA.match(cell.value))
    stream = io.BytesIO()
    book.save(stream)
    return stream.getvalue()
