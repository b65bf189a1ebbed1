"""Workbooks as rows of values. A percentage, a struck number or a bare formula comes out as text.

Each format has the library that can tell those from plain numbers: calamine, which reads them all,
reports neither number formats nor formulas. The libraries are imported only for their own files.
"""

import io
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from torchal.errors import ReadError

MAX_UNPACKED_MEGABYTES = 256
MAX_ROWS = 2**20
MAX_CELLS = 20_000_000
TOO_LONG = f"past the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells"

Worksheets: TypeAlias = dict[str, list[list[Any]]]

_ZIP, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_LITERAL = re.compile(r'"[^"]*"|[\\_*].')
"""The parts of a number format that are printed as they are, and scale nothing."""
_ODS_PERCENTAGE = re.compile(rb'(?<=office:value-type=)"percentage"([^>]*?) office:value="[^"]*"')
_ODS_STRIKE = re.compile(rb'text-line-through-style="(?!none)')


def is_workbook(content: bytes) -> bool:
    return content.startswith((_ZIP, _XLS))


def read_worksheets(content: bytes, name: str) -> Worksheets:
    """The visible worksheets of an xlsx, xls or ods file, by title."""
    try:
        if content.startswith(_XLS):
            return _xls(content)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_MEGABYTES * 2**20:
                raise ReadError(f"it unpacks to more than the limit of {MAX_UNPACKED_MEGABYTES} MB")
            return _ods(archive) if "content.xml" in archive.namelist() else _xlsx(content, archive)
    except Exception as error:  # a damaged archive can fail anywhere in the parser
        raise ReadError(
            f"{name} cannot be read as a workbook: {error}. Save it as xlsx, with no password."
        ) from error


def _xlsx(content: bytes, archive: zipfile.ZipFile) -> Worksheets:
    import openpyxl

    def load(data_only: bool) -> Worksheets:
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only)
        visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        return {sheet.title: list(_cells(sheet)) for sheet in visible}

    index = b"".join(archive.read(n) for n in archive.namelist() if n.endswith("workbook.xml"))
    if b"purl.oclc.org/ooxml" in index:
        raise ReadError("it was saved as Strict Open XML, and not as an Excel Workbook")
    # A program that calculates nothing stores 0 for each formula, and asks Excel to do the rest.
    placeholders = (None, 0) if re.search(rb'fullCalcOnLoad="(1|true)"', index) else (None,)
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
        if (cell := results[title][i][j]).value not in placeholders or cell.data_type != "n":
            sheets[title][i][j] = cell

    def shown(cell: Any) -> Any:
        return _shown(cell.value, cell.number_format, cell.font and cell.font.strike)

    return {title: [list(map(shown, row)) for row in rows] for title, rows in sheets.items()}


def _cells(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some programs state the wrong size
    cells = 0
    for number, row in enumerate(sheet.rows):
        cells += len(row)
        _require_few(number + 1, cells)
        yield list(row)


def _xls(content: bytes) -> Worksheets:
    import xlrd

    book = xlrd.open_workbook(
        file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
    )
    readers: dict[int, Callable[[Any], Any]] = {
        xlrd.XL_CELL_DATE: lambda days: xlrd.xldate_as_datetime(days, book.datemode),
        xlrd.XL_CELL_BOOLEAN: bool,
        xlrd.XL_CELL_ERROR: xlrd.error_text_from_code.get,
    }

    def shown(cell: Any) -> Any:
        if cell.ctype in readers:
            return readers[cell.ctype](cell.value)
        style = book.xf_list[cell.xf_index]
        form, font = book.format_map.get(style.format_key), book.font_list[style.font_index]
        return _shown(cell.value, form and form.format_str, font.struck_out)

    visible = (sheet for sheet in book.sheets() if not sheet.visibility)
    return {sheet.name: [list(map(shown, row)) for row in sheet.get_rows()] for sheet in visible}


def _ods(archive: zipfile.ZipFile) -> Worksheets:
    import python_calamine as calamine

    if _ODS_STRIKE.search(archive.read("content.xml")):
        raise ReadError("it has struck-through text, which only xlsx or xls can exclude")
    # Calamine gives the text that a cell shows once the cell is marked as text.
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as marked:
        for part in archive.namelist():
            marked.writestr(part, _ODS_PERCENTAGE.sub(rb'"string"\1', archive.read(part)))
    stream.seek(0)
    book, sheets = calamine.load_workbook(stream), {}
    for each in book.sheets_metadata:
        if each.visible == calamine.SheetVisibleEnum.Visible:
            sheet = book.get_sheet_by_name(each.name, load_merged_cells=False)
            rows, columns = sheet.end or (0, 0)
            _require_few(rows, rows * columns)
            sheets[each.name] = sheet.to_python(skip_empty_area=False)
    return sheets


def _require_few(rows: int, cells: int) -> None:
    if rows > MAX_ROWS or cells > MAX_CELLS:
        raise ReadError(f"it is {TOO_LONG}")


def _shown(value: Any, form: str | None, is_struck: bool | None) -> Any:
    """A cell's value. A percentage could be meant either way, and a strike excludes like a star."""
    if type(value) not in (int, float):
        return value
    if form and "%" in form and "%" in _LITERAL.sub("", form):
        return f"{100 * value:g}%"
    return f"{value}*" if is_struck else value
