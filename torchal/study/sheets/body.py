"""The cells below a header, cut into columns."""

from itertools import islice

from torchal.errors import ReadError
from torchal.study.sheets.cells import Column, as_texts, is_number
from torchal.study.sheets.headers import Header, Request, column_places
from torchal.study.sheets.numerals import are_codes, style_of
from torchal.study.sheets.replicates import are_alike
from torchal.study.sheets.workbooks import MAX_CELLS, TOO_LONG


class Body:
    """Every row, whether or not it is a reading."""

    def __init__(self, file: str, header: Header, request: Request, decimal: str | None) -> None:
        self._file, self._request, self._decimal = file, request, decimal
        self._grid, self._top, self.headings = header
        self.faults: list[tuple[int, str]] = []
        """Each with the number of its row."""
        self.remarks: list[str] = []
        self.places = column_places(file, self.headings, request)
        self.settings = [n for n in (*request.settings, *request.some_of) if n in self.places]
        self.cells = self._read()

    def _read(self) -> list[Column]:
        grid, width = self._grid, len(self.headings)
        if grid.delimiter == "," and self.headings[-1].endswith(";"):
            raise ReadError(
                f"{self._file} was saved by a spreadsheet that had each whole row in one cell; "
                "put the results in the xlsx sheet, or split the rows with Text to Columns."
            )
        for numeric in (self._numeric(), ()) if grid.is_long and self.settings else ():
            if columns := grid.parsed(self._top + 1, width, numeric):
                return [grid.tidied(each) if isinstance(each, list) else each for each in columns]
        rows = list(islice(grid.rows(), self._top + 1, None))
        if len(rows) * max(map(len, rows), default=0) > MAX_CELLS:
            raise ReadError(f"{self._file} is {TOO_LONG}.")
        if grid.delimiter and set(map(len, rows)) - {0, width}:
            if self._has_row_names(rows):
                rows = [row[1:] for row in rows]
                self.remarks.append("The first cell of each row is taken as its name.")
            self._check_lengths(rows)
        self.headings += [""] * (max(map(len, rows), default=0) - width)
        return [
            grid.tidied([row[place] if place < len(row) else "" for row in rows])
            for place in range(len(self.headings))
        ]

    def _numeric(self) -> list[int]:
        """The columns that begin with numbers in which a point can only be decimal."""
        request, rows = self._request, self._grid.head[self._top + 1 :]
        texts = {p for n in (*request.texts, *request.optional) for p in self.places.get(n, ())}
        is_plain = self._decimal or self._grid.delimiter in (",", " ")
        return [
            place
            for place, cells in enumerate(islice(zip(*rows, strict=False), len(self.headings)))
            if place not in texts and all(map(is_number, cells)) and self._decimal != ","
            if not are_codes(cells)
            if is_plain or style_of(cells).marks == {"."}
        ]

    def _has_row_names(self, rows: list[list[str]]) -> bool:
        """R writes a name before each row, and no heading over the names."""
        grid, width = self._grid, len(self.headings)
        rows = list(filter(None, rows))
        names = [row[0] for row in rows]
        if set(map(len, rows)) != {width + 1} or len(set(names)) < len(names):
            return False
        line = grid.line(self._top + 1)
        ends_bare = not grid.is_aligned and not any(row[-1] for row in rows)
        is_counted = names in ([str(n + start) for n in range(len(rows))] for start in (0, 1))
        if line.startswith('"') and not line.endswith(grid.delimiter):
            return True
        if ends_bare and any(width - 1 in self.places[name] for name in self._request.required):
            return False
        if not (is_counted or (not ends_bare and not any(map(is_number, names)))):
            return False
        last_two = [[row[place] for row in rows] for place in (-2, -1)]
        if ends_bare or grid.delimiter == "," or (is_counted and are_alike(*last_two)):
            raise ReadError(
                f"{self._file}: each row has {width + 1} cells under {width} headings. If the "
                "first holds row names, give it a heading; if not, give the last one a heading, "
                "or save numbers that have decimal commas with semicolons between them."
            )
        return True

    def _check_lengths(self, rows: list[list[str]]) -> None:
        grid, width = self._grid, len(self.headings)
        usual = max(width, min(len(row) for row in rows if row))
        for number, row in enumerate(rows, start=self._top + 2):
            if grid.is_aligned and len(row) != width and any(map(is_number, row[:1] + row[-1:])):
                remedy = "write NA in an empty cell, and no space within a cell"
            elif grid.delimiter == "," and (len(row) > usual or any(as_texts(row[width:]))):
                remedy = "if its numbers have decimal commas, save it with semicolons or as xlsx"
            else:
                continue
            self.faults.append(
                (number, f"it has {len(row)} cells under {width} headings; {remedy}")
            )
