"""A table's shape: which cells are readings, and which settings each was made at.

Whatever is not a reading is set aside with its reason, and whatever is inferred is remarked on.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torchal.errors import ReadError
from torchal.prose import listed
from torchal.study.sheets.body import Body
from torchal.study.sheets.cells import (
    TRUTHS,
    Cell,
    Column,
    as_texts,
    is_missing,
    is_number,
    limit_of,
    other_than_numbers,
    past_midnight,
)
from torchal.study.sheets.formats import HANDMADE_ROWS, letters
from torchal.study.sheets.headers import Header, Request, headings_of
from torchal.study.sheets.numerals import spell
from torchal.study.sheets.replicates import (
    are_alike,
    differences,
    is_derived,
    numbered,
    pasted_rows,
    spans,
)
from torchal.study.sheets.summaries import claims, group_summaries, summary_columns, summary_rows
from torchal.study.sheets.text import without_unit

_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]$)")
"""A spreadsheet's error values begin as comments do."""
_SIGNS = frozenset(["", "=", "<", ">", "<=", ">="])


class Shape:
    """The cells below a header, as a row for each reading."""

    def __init__(self, file: str, header: Header, request: Request, decimal: str | None) -> None:
        self._file, self._request, self._grid, self._top = file, request, header.grid, header.row
        body = Body(file, header, request, decimal)
        self._headings, self._cells = body.headings, body.cells
        self._places, self._settings = body.places, body.settings
        self.faults, self.remarks = body.faults, body.remarks
        self.left_out: dict[str, list[int]] = {}
        self._gaps: set[int] = set()
        """The numbers of the empty rows."""
        first = self._top + (1 if self._grid.unit == "well" else 2)
        self.numbers: Sequence[int] = range(first, first + len(self._cells[0]))
        """Each reading's row, as a spreadsheet counts."""
        self._responses = self._response_places()
        self._set_aside_other_rows()
        if not self.numbers:
            raise ReadError(f"{file} has no rows below its header.")
        if self._responses and self._grid.unit != "well":
            self._set_aside_summaries()
        self._check_replicates()
        self._check_copies()
        self._check_clocks()
        self._join_signs()
        self.headings = {name: self._headings[each[0]] for name, each in self._places.items()}
        self.replicates = [self._title(place) for place in self._responses]
        """The response's columns. Readings take them in turn."""
        self.unused = self._unused()
        self.columns = self._stacked()

    def _response_places(self) -> list[int]:
        """With the columns of numbers that follow under no heading, as under a merged one."""
        places = list(self._places.get(self._request.response or "", ()))
        for place, heading in enumerate(self._headings):
            if place - 1 in places and not heading and not self.faults:
                places += [place] if any(map(is_number, self._cells[place])) else []
        return sorted(places)

    def _set_aside_other_rows(self) -> None:
        places = self._responses or self._places[self._request.required[0]]
        wordy = set.intersection(*(set(other_than_numbers(self._cells[p])) for p in places))
        blank = {row for row in wordy if all(column[row] == "" for column in self._cells)}
        reasons = dict.fromkeys(blank, "")
        self._gaps = {self.numbers[row] for row in blank}
        if self._settings and self._responses and self._grid.unit != "well":
            comments = self._comments()
            reasons |= dict.fromkeys(comments, "a comment")
            reasons |= self._headings_and_notes(sorted(wordy - blank - comments), blank | comments)
        self._drop(reasons)

    def _comments(self) -> set[int]:
        """The rows that begin with #, unless that is how samples or labels are written."""
        if any(self._places.get(name) == [0] for name in self._request.texts):
            return set()
        first = self._cells[0]
        marked = {
            row
            for row in other_than_numbers(first)
            if _COMMENT.match(str(first[row])) and not limit_of(str(first[row]))
        }
        return marked if 2 * len(marked) < len(first) else set()

    def _set_aside_summaries(self) -> None:
        def columns() -> tuple[list[Column], Column, list[Column]]:
            settings = [self._cells[self._places[name][0]] for name in self._settings]
            return self._cells, self._cells[self._responses[0]], settings

        if self._settings:
            self._drop(dict.fromkeys(summary_rows(*columns()), "a summary"))
            for name in self._settings:
                self._fill_down(name)
            self._drop(dict.fromkeys(group_summaries(*columns()), "a summary"))
        for row, label in claims(*columns()).items():
            problem = f"{label[:60]!r} looks like a summary, not a run; delete the row"
            self.faults.append((self.numbers[row], f"{problem}, or reword it if it is one"))

    def _headings_and_notes(self, wordy: list[int], blank: set[int]) -> dict[int, str]:
        """Among the rows with no number for a response, those that are no part of the data."""
        end, skipped = len(self.numbers), {*wordy, *blank}
        first = next((row for row in range(end) if row not in skipped), None)
        if first is None:
            return {}
        settings = [self._cells[self._places[name][0]] for name in self._settings]
        responses = [self._cells[place] for place in self._responses]
        counting = [str(n + 1) for n in range(len(responses))]
        found = {}
        if counting[1:] and as_texts([each[first] for each in responses]) == counting:
            found = {first: "a heading"} if all(each[first] == "" for each in settings) else {}
        start = first + len(found)
        numeric = [each for each in settings if any(map(is_number, each[start : start + 1]))]
        last = next(row for row in reversed(range(end)) if row not in skipped)
        is_titled = first - 1 in wordy and self._is_title(first - 1)
        for row in wordy:
            cells = [str(each[row]) for each in responses]
            if is_titled and first < row < last and self._is_title(row):
                raise self._another_table(row)
            if [spell(each[row]) for each in self._cells] == self._headings:
                above = next((r for r in reversed(range(row)) if r not in blank), row)
                if above in skipped and not any(is_number(each[above]) for each in numeric):
                    raise self._another_table(row)
                found[row] = "a heading"
            elif (
                not numeric or any(is_number(c[row]) for c in numeric) or any(map(limit_of, cells))
            ):
                continue
            elif row < first and not cells[0][:1].isdigit():
                found[row] = "a heading"
            elif row - 1 in blank and all(not is_missing(c[row]) for c in (*numeric, responses[0])):
                return found | {r: "another table" for r in range(row, end) if r not in blank}
            elif row > last and (not any(cells) or any(c[row] != "" for c in numeric)):
                found[row] = "a note"
        return found

    def _is_title(self, row: int) -> bool:
        cells = [column[row] for column in self._cells if column[row] != ""]
        is_alone = len(cells) == 1 and self._cells[self._responses[0]][row] == ""
        return is_alone and not is_number(cells[0]) and not is_missing(cells[0])

    def _another_table(self, row: int) -> ReadError:
        return ReadError(
            f"{self._file}, row {self.numbers[row]}: another table begins here. Keep one, or join "
            "them, with a column that says which is which."
        )

    def _drop(self, reasons: dict[int, str]) -> None:
        if not reasons:
            return
        for row, reason in sorted(reasons.items()):
            if reason:
                self.left_out.setdefault(reason, []).append(self.numbers[row])
        kept = [row for row in range(len(self.numbers)) if row not in reasons]
        self.numbers = [self.numbers[row] for row in kept]
        self._cells = [[column[row] for row in kept] for column in self._cells]
        gone = {number for numbers in self.left_out.values() for number in numbers}
        self.faults = [(number, problem) for number, problem in self.faults if number not in gone]

    def _check_replicates(self) -> None:
        summaries = summary_columns([self._cells[place] for place in self._responses])
        self._responses = [p for i, p in enumerate(self._responses) if i not in summaries]
        for place in self._responses[1:]:
            first, other = self._cells[self._responses[0]], self._cells[place]
            if not self._headings[place] and (
                not are_alike(first, other) or is_derived(first, other)
            ):
                raise ReadError(
                    f"{self._file}: {self._title(place)} has no heading, and its numbers do not "
                    f"look like replicates of {self._request.response!r} beside it. Give it that "
                    "heading if they are, and another if they are not."
                )
        if len(self._responses) < 2:
            return
        titles = listed([self._title(place) for place in self._responses])
        if labels := self._differences():
            raise ReadError(
                f"{self._file}: {titles} would be replicates of {self._request.response!r}, but "
                f"{listed([repr(label[:40]) for label in labels])} set them apart. If they are "
                "replicates, delete those labels. If not, put them one below another, with a "
                "column that says which is which, or give each a heading of its own."
            )
        self.remarks.append(f"Read as replicates of {self._request.response}: {titles}.")

    def _check_copies(self) -> None:
        responses = [self._cells[place] for place in self._responses]
        if len(self.numbers) <= HANDMADE_ROWS and (rows := pasted_rows(self._cells, responses)):
            _, last, original = (self._grid.label(self.numbers[row]) for row in rows)
            problem = (
                f"up to {self._grid.unit} {last}, it repeats the readings that begin at "
                f"{original}; delete the copy, or number the runs if each was measured"
            )
            self.faults.append((self.numbers[rows[0]], problem))

    def _check_clocks(self) -> None:
        for name in self._settings:
            column = self._cells[self._places[name][0]]
            if (row := past_midnight(column)) is not None:
                problem = f"{column[row]!r} looks like a time of day after midnight"
                remedy = f"write {name} as a number: the time elapsed since the start"
                self.faults.append((self.numbers[row], f"{problem}; {remedy}"))

    def _differences(self) -> list[str]:
        """What says that the response's columns differ: units, labels, or settings of their own."""
        top, headings = self._top, self._headings
        for name in self._settings:
            if own := set(numbered(name, headings, 1)).difference(*self._places.values()):
                return [headings[place] for place in (*self._places[name], *sorted(own))]
        below = [n - 1 for n in self.left_out.get("a heading", ()) if n < self.numbers[0]]
        for number in range(max(top - 1, 0), len(self._grid.head)):
            row = headings_of(self._grid.head[number]) + [""] * len(headings)
            labels = [row[place] for place in self._responses]
            if number == top and labels == [headings[place] for place in self._responses]:
                labels = [x.removeprefix(without_unit(x)).strip(" ([])") for x in labels]
                labels = labels if all(labels) else [x for x in labels if not x.isdecimal()]
            elif number < top and row[0] and not spans(labels):
                continue  # a line of other facts, such as the date and the operator
            elif number > top and number not in below:
                continue
            if found := differences(labels):
                return found
        return []

    def _join_signs(self) -> None:
        """A column of nothing but < and >, beside the response, belongs to its numbers."""
        for place in self._responses[:1]:
            for signs in self._cells[max(place - 1, 0) : place + 2]:
                if all(sign in _SIGNS for sign in signs) and any(signs):
                    pairs = zip(signs, self._cells[place], strict=True)
                    self._cells[place] = [
                        y if sign in ("", "=") or y == "" else f"{sign}{spell(y)}"
                        for sign, y in pairs
                    ]

    def _fill_down(self, name: str) -> None:
        """Blanks repeat the cell above in a column that says each value once, over its block."""
        place = self._places[name][0]
        column = self._cells[place]
        if not isinstance(column, list) or "" not in column:
            return
        pairs = list(pairwise(column))
        blocks = sum(above != "" and cell == "" for above, cell in pairs)
        written = [cell for cell in column if cell != ""]
        repeats = any(above == cell for above, cell in pairwise(written))
        if column[0] != "" and not repeats and 2 * blocks >= len(written) + (blocks == 1):
            for row in range(1, len(column)):
                if column[row] == "" and self.numbers[row] - 1 not in self._gaps:
                    column[row] = column[row - 1]
            self.remarks.append(f"Where {name} is blank, the one before it is taken.")

    def _unused(self) -> list[str]:
        used = {p[0] for name, p in self._places.items() if name != self._request.response}
        return [
            self._title(place)
            for place, column in enumerate(self._cells)
            if place not in used.union(self._responses)
            if not isinstance(column, list) or any(map(_is_amount, set(column)))
        ]

    def _stacked(self) -> dict[str, Column]:
        columns = {name: self._cells[places[0]] for name, places in self._places.items()}
        if self._responses:
            columns[str(self._request.response)] = self._cells[self._responses[0]]
        if (count := len(self._responses)) > 1:
            self.numbers = _in_turn([self.numbers] * count)
            columns = {name: _in_turn([cells] * count) for name, cells in columns.items()}
            columns[str(self._request.response)] = _in_turn(
                [self._cells[p] for p in self._responses]
            )
        return columns

    def _title(self, place: int) -> str:
        """A column's heading if that is its own, and otherwise where it is."""
        heading = self._headings[place]
        if heading and self._headings.count(heading) == 1:
            return heading[:40]
        return f"row {place + 1}" if self._grid.unit == "column" else f"column {letters(place + 1)}"


def _is_amount(cell: Cell) -> bool:
    return is_number(cell) or (len(str(cell)) > 1 and str(cell).lower() in TRUTHS)


def _in_turn(columns: Sequence[Sequence[Any]]) -> list[Any]:
    return [cell for row in zip(*columns, strict=True) for cell in row]
