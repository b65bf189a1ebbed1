"""Where a grid's header is, and which of its columns each name means."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from torchal.errors import ReadError
from torchal.study.sheets.cells import as_texts, is_number
from torchal.study.sheets.formats import Grid
from torchal.study.sheets.plates import wells
from torchal.study.sheets.replicates import numbered
from torchal.study.sheets.text import clean, folded, matches

_UNNAMED = re.compile(r"Unnamed: \d+|\.\.\.\d+|_duplicated_\d+")
"""What pandas, readr and polars call a column that has no heading."""


@dataclass(frozen=True)
class Request:
    """The columns that a command looks for."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    some_of: Sequence[str] = ()
    """Names of which the table has at least one. Those that it has are settings."""
    one_of: Sequence[str] = ()
    """The columns that can say which run a row is. The table has at least one."""
    response: str | None = None
    """The column whose replicates may lie side by side."""
    settings: Sequence[str] = ()
    """The columns that say what a reading is. A sheet with ids needs none."""
    texts: Sequence[str] = ()
    """The columns whose digits are labels."""
    hint: str = ""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.one_of, *self.required, *self.some_of, *self.optional]))

    def missing_from(self, headings: list[str]) -> list[str]:
        missing = [name for name in self.required if not self.places(name, headings)]
        if not any(self.places(name, headings) for name in self.one_of):
            missing = [*self.one_of, *missing]
        has_one = not self.some_of or any(matches(name, headings) for name in self.some_of)
        return missing if has_one else [*missing, *self.some_of]

    def places(self, name: str, headings: list[str]) -> list[int]:
        found = matches(name, headings)
        if name in self.some_of and len(name) == 1 and set(self.some_of) & set(headings):
            found = [i for i in found if headings[i] == name]  # a parameter a is not a column A
        if name == self.response:
            found = sorted({*found, *numbered(name, headings, len(found))})
        # A column spelt exactly as another name, as T is beside t, belongs to that name.
        return [i for i in found if headings[i] == name or headings[i] not in self.names]


class Header(NamedTuple):
    grid: Grid
    row: int
    headings: list[str]


def find_header(file: str, grids: list[Grid], request: Request) -> Header:
    """The first row that names every required column, in the reading that suits it best."""
    for rivals in _readings(grids, request):
        complete = (
            next((h for h in _headers(grid, request) if not request.missing_from(h.headings)), None)
            for grid in rivals
        )
        found = list(filter(None, complete))
        if len(titles := [each.grid.worksheet for each in found if each.grid.worksheet]) > 1:
            raise ReadError(
                f"{file} has these columns on several worksheets, {titles}; "
                "choose one with `worksheet=NAME`."
            )
        if found:
            return max(found, key=lambda header: len(header.headings))
    raise ReadError(f"{file} {_lack(grids, request)}")


def column_places(file: str, headings: list[str], request: Request) -> dict[str, list[int]]:
    """Only the response may have several."""
    places: dict[str, list[int]] = {}
    for name in request.names:
        found = request.places(name, headings)
        taken = {place for each in places.values() for place in each}
        if (len(found) > 1 and name != request.response) or taken.intersection(found):
            raise ReadError(
                f"{file}: it is unclear which column is {name!r}; give each column a "
                "heading of its own, spelt exactly."
            )
        places |= {name: found} if found else {}
    return places


def _lack(grids: list[Grid], request: Request) -> str:
    """Why there is no header, judged by the row that comes nearest to being one."""

    def nearness(row: list[str]) -> tuple[int, int]:
        known = sum(
            bool(request.places(name, row)) for name in (*request.one_of, *request.required)
        )
        return known, sum(not is_number(text) for text in row)

    plates = list(filter(None, (wells(g, request.names, request.response or "") for g in grids)))
    rows = [grid.head[0] for grid in plates]
    rows = rows or [row for grid in grids if not grid.is_aligned for row in grid.head]
    rows += [h.headings for grid in grids if grid.is_aligned for h in _headers(grid, request)]
    named = max((list(filter(None, as_texts(row))) for row in rows), key=nearness, default=[])
    missing, hint = request.missing_from(named), request.hint
    if not named:
        return "is empty."
    if plates:
        hint = " Each of those is a block of the plate's shape, with that name in its corner."
    elif grids[0].delimiter and not ("".join(missing).isascii() or "".join(named).isascii()):
        hint = " If their letters look wrong, save it as UTF-8, or add `encoding=NAME`."
    return (
        f"has no column named {' or '.join(map(repr, missing or request.required))}; its columns "
        f"seem to be {[text[:40] for text in named[:30]]}.{hint}"
    )


def _readings(grids: list[Grid], request: Request) -> Iterator[list[Grid]]:
    """Rival readings, the usual ones first."""
    yield [grid for grid in grids if not grid.is_aligned]
    if request.response:
        yield list(filter(None, (wells(grid, request.names, request.response) for grid in grids)))
    yield from ([grid] for grid in grids if grid.is_aligned)
    yield [
        grid.rearranged(list(map(list, zip_longest(*grid.head, fillvalue=""))), "column")
        for grid in grids
        if _has_series_in_rows(grid, request)
    ]


def _has_series_in_rows(grid: Grid, request: Request) -> bool:
    """Whether the names run down one of the first columns of a grid that its head holds whole."""
    stems = [folded(name) for name in (*request.required, *request.some_of)]
    starts = zip_longest(*(as_texts(row[:3]) for row in grid.head), fillvalue="")
    if all(request.missing_from(list(column)) for column in starts):
        return False
    named = [row for row in map(as_texts, grid.head) if row and folded(row[0]) in stems]
    if len(named) > 1 and all(map(_counts_columns, named)):  # the tops of damaged plates
        return False
    rows = list(grid.rows())
    return max(map(len, rows)) > 1 and list(map(len, rows)) == list(map(len, grid.head))


def _counts_columns(row: list[str]) -> bool:
    return 2 * sum(text == str(place) for place, text in enumerate(row)) > len(row) > 6


def _headers(grid: Grid, request: Request) -> Iterator[Header]:
    """Each row, and then each row beneath headings that span its columns."""
    names = [*request.one_of, *request.required, *request.some_of]
    stems = [folded(name) for name in names]
    lines = (folded(clean(" ".join(map(str, row)))) for row in grid.head)
    tops = [top for top, line in enumerate(lines) if any(stem in line for stem in stems)]
    for top in tops:
        row, below = headings_of(grid.head[top]), next(filter(any, grid.head[top + 1 :]), [])
        if grid.is_aligned and _are_cut_alike(row, below):
            yield Header(grid, top, [row[0].removeprefix("#"), *row[1:]])
        elif not grid.is_aligned and not _begin_series(row, names):
            yield Header(grid, top, row)
    for top in filter(None, tops if request.response and not grid.is_aligned else ()):
        upper, row = map(headings_of, grid.head[top - 1 : top + 1])
        own = {place for name in names for place in matches(name, row)}
        if own and not any(text for place, text in enumerate(upper) if place in own):
            pairs = enumerate(zip_longest(upper, row, fillvalue=""))
            yield Header(grid, top, [low if i in own else high for i, (high, low) in pairs])


def _begin_series(row: list[str], names: list[str]) -> bool:
    """Whether a number follows each name, as it does along a series or the top of a plate."""
    after = [row[place + 1 : place + 2] for name in names for place in matches(name, row)]
    return bool(after) and all(is_number("".join(each)) for each in after)


def _are_cut_alike(row: list[str], below: list[str]) -> bool:
    """A sentence that happens to name the columns is not followed by a row of its length."""
    is_joined = any(not is_number(c) and all(map(is_number, c.split() or [""])) for c in below)
    return len(below) - len(row) in (0, 1) and not is_joined


def headings_of(row: list[Any]) -> list[str]:
    return ["" if _UNNAMED.fullmatch(text) else text.removeprefix("# ") for text in as_texts(row)]
