"""CSV and xlsx files as plain grids of cells, in both directions."""

import csv
import io
import numbers
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from torchal.study.sheets.numerals import spell
from torchal.study.sheets.text import clean
from torchal.study.storage.files import as_text, read_bytes

MAX_MEGABYTES = 64
MAX_UNPACKED_MEGABYTES = 256
MAX_ROWS = 2**20
MAX_CELLS = 20_000_000
HEADER_ROWS = 200
"""How far down a header is looked for."""

Cell: TypeAlias = str | float

_TOO_LONG = f"past the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells"
_DELIMITERS = "\t;,|"
_FORMULA = re.compile(r"'*[-=+@\t\r]")


class Grid(NamedTuple):
    """One way to read a file: a worksheet, or text cut at one delimiter."""

    head: list[list[Any]]
    rows: Iterator[list[Any]]
    """Every row. Only the grid that is chosen is read to its end."""
    worksheet: str = ""
    delimiter: str = ""


def as_cell(value: Any) -> Cell:
    """A number or tidy text, from whatever a worksheet or a data frame holds."""
    if isinstance(value, str):
        return clean(value)
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, numbers.Real) and abs(value) < 1e308:  # type: ignore[operator]
        return float(value)
    return "" if value is None or str(value) in ("nan", "<NA>") else clean(str(value))


def read_grids(path: Path, encoding: str | None) -> list[Grid]:
    """The rival readings of a file."""
    content = read_bytes(path, MAX_MEGABYTES)
    if content.startswith(b"PK\x03\x04"):
        return _worksheets(content, path.name)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{path.name} is an old or password-protected workbook; save it as xlsx.")
    text = as_text(content, path.name, encoding)
    rows, cells = (max(map(text.count, marks)) for marks in ("\r\n", _DELIMITERS))
    if rows > MAX_ROWS or cells > MAX_CELLS:
        raise ValueError(f"{path.name} is {_TOO_LONG}.")
    return [_delimited(text, delimiter, path.name) for delimiter in _DELIMITERS]


def _delimited(text: str, delimiter: str, name: str) -> Grid:
    has_apostrophes = "'" in text

    def rows(strict: bool) -> Iterator[list[str]]:
        stream = io.StringIO(text if strict else text[: 2**20], newline="")
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for row in reader:
                yield list(map(_unescaped, row)) if has_apostrophes else row
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise ValueError(
                    f"{name}, line {line}: {error}; look there for a stray quotation mark."
                ) from error

    # The wrong delimiter breaks quoted cells, so the search for a header forgives that. The table
    # itself is read strictly, or one open quotation mark would swallow the rows below it.
    return Grid(list(islice(rows(False), HEADER_ROWS)), rows(True), delimiter=delimiter)


def _worksheets(content: bytes, name: str) -> list[Grid]:
    import openpyxl  # slow to import, and CSV files do without it

    def load(data_only: bool) -> dict[str, list[list[Any]]]:
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only)
        visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        return {sheet.title: list(_cells(sheet)) for sheet in visible}

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions that it skips
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_MEGABYTES * 2**20:
                raise ValueError(
                    f"it unpacks to more than the limit of {MAX_UNPACKED_MEGABYTES} MB"
                )
            sheets = load(data_only=False)
            formulas = [
                (title, i, j)
                for title, rows in sheets.items()
                for i, row in enumerate(rows)
                for j, cell in enumerate(row)
                if cell.data_type == "f"
            ]
            results = load(data_only=True) if formulas else {}
            for title, i, j in formulas:
                # One that was never calculated keeps its text, and so is not taken for a blank.
                if (cell := results[title][i][j]).value is not None or cell.data_type != "n":
                    sheets[title][i][j] = cell
            shown = {
                title: [list(map(_shown, row)) for row in rows] for title, rows in sheets.items()
            }
    except Exception as error:  # a damaged archive can fail anywhere in the parser
        raise ValueError(
            f"{name} cannot be read as an xlsx workbook: {error}. Save it as xlsx or CSV."
        ) from error
    return [Grid(rows[:HEADER_ROWS], iter(rows), title) for title, rows in shown.items()]


def _cells(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some programs state the wrong size
    cells = 0
    for number, row in enumerate(sheet.rows):
        cells += len(row)
        if number >= MAX_ROWS or cells > MAX_CELLS:
            raise ValueError(f"it is {_TOO_LONG}")
        yield list(row)


def _shown(cell: Any) -> Any:
    """A cell's value, unless it shows as a percentage, which could be meant either way."""
    if cell.data_type == "n" and cell.value is not None and cell.number_format.endswith("0%"):
        return f"{100 * cell.value:g}%"
    return cell.value


def _unescaped(text: str) -> str:
    """Text without the apostrophe that `_escaped` may have put before it."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def sheet_bytes(path: Path, rows: Sequence[Sequence[Cell]]) -> bytes:
    """The content of a sheet in the format that `path` names. No text becomes a formula."""
    if path.suffix.lower() == ".xlsx":
        return _workbook(rows)
    if path.suffix.lower() != ".csv":
        raise ValueError(f"A sheet's name must end in .csv or .xlsx, and {path.name!r} does not.")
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
