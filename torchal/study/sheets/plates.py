"""Plates of 8 x 12 or 16 x 24 wells: their names, and blocks of cells in their shape."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from string import ascii_uppercase
from typing import Any

from torchal.study.sheets.cells import Cell, as_cell, as_texts, is_number, rough_numbers
from torchal.study.sheets.formats import Grid
from torchal.study.sheets.text import matches

_SHAPES = {384: (16, 24), 96: (8, 12)}
_FEWEST_WELLS = 12
"""A reader may leave out the wells that it was not asked for."""


def well_names(plate: int, *, edges: bool = True, count: int | None = None) -> list[str]:
    """The wells in reading order. A `count` of them fills whole columns, from the left."""
    (height, width), rim = _SHAPES[plate], 0 if edges else 1
    places = [(row, n) for n in range(1 + rim, width + 1 - rim) for row in range(rim, height - rim)]
    return [f"{ascii_uppercase[row]}{n}" for row, n in sorted(places[:count])]


def as_well(text: str) -> str:
    """B7 for b07 or B-7."""
    return re.sub(r"^([A-P])[ :_-]?0*(?=\d)", r"\1", text.upper())


def block(plate: int, title: str, cells: Mapping[str, Cell]) -> list[list[Cell]]:
    """The rows of a block with the `title` in its corner, as `wells` reads them."""
    height, width = _SHAPES[plate]
    numbers = range(1, width + 1)
    rows: list[list[Cell]] = [[title, *map(float, numbers)]]
    return rows + [
        [letter, *(cells.get(f"{letter}{n}", "") for n in numbers)]
        for letter in ascii_uppercase[:height]
    ]


def wells(grid: Grid, names: Sequence[str], response: str) -> Grid | None:
    """A column "well", and a column for each block. None if there is no block.

    A block that is titled with one of the `names` holds that. If none is titled as the `response`,
    and one block is left over, that is the response.
    """

    def blocks_in(rows: list[list[Any]]) -> list[tuple[list[str], dict[str, Cell]]]:
        return [each for top in range(len(rows)) for each in _blocks(rows, top, grid.is_aligned)]

    if not blocks_in(grid.head):
        return None
    blocks = blocks_in(list(grid.rows()))
    titles = [
        next((text for text in labels if any(matches(name, [text]) for name in names)), "")
        for labels, _ in blocks
    ]
    if not matches(response, titles) and titles.count("") == 1:
        titles[titles.index("")] = response
    titles = [
        title or next((text for text in labels if text.strip("<>")), f"block {number}")
        for number, (title, (labels, _)) in enumerate(zip(titles, blocks, strict=True), start=1)
    ]
    places = dict.fromkeys(well for _, cells in blocks for well in cells)
    rows = [[well, *(cells.get(well, "") for _, cells in blocks)] for well in places]
    # A well with nothing in it is still a row, so that each well keeps its number.
    return grid.rearranged([["well", *titles], *rows], "well")


def _blocks(
    rows: list[list[Any]], top: int, is_aligned: bool
) -> Iterator[tuple[list[str], dict[str, Cell]]]:
    """Each block that this row numbers: its possible titles, and its cells by well."""
    header = as_texts(rows[top])
    if is_aligned and header and header[0].isdecimal():  # an empty corner leaves no trace
        header.insert(0, "")
    for left, numbers in _counts(header):
        below = [row for row in rows[top + 1 : top + 2 * _SHAPES[384][0]] if any(as_texts(row))]
        lines = list(map(as_texts, below))
        letters = _letters([line[left:][: 1 + len(numbers)] or [""] for line in lines], numbers)
        is_whole = all(len(line) > left + len(numbers) for line in lines[: len(letters)])
        is_inside = bool(letters) and header[left] == chr(ord(letters[0]) - 1)  # a row of counts
        is_large = len(letters) * len(numbers) >= _FEWEST_WELLS
        if is_large and not is_inside and (is_whole or not is_aligned):
            before = reversed(rows[max(top - 2, 0) : top])
            above = [as_texts(line[max(left - 1, 0) : left + 2]) for line in before]
            cells = {
                f"{letter}{n}": as_cell(line[place]) if place < len(line) else ""
                for letter, line in zip(letters, below, strict=False)
                for place, n in enumerate(numbers, start=left + 1)
            }
            yield [header[left], *(text for line in above for text in line)], cells


def _counts(header: list[str]) -> Iterator[tuple[int, list[int]]]:
    """Each run of consecutive column numbers, with the place before it."""
    known = range(1, _SHAPES[384][1] + 1)
    found = [(i, int(n)) for i, n in enumerate(rough_numbers(header)) if i and n and n in known]
    for offset, run in groupby(found, key=lambda each: each[0] - each[1]):
        if len(numbers := [n for _, n in run]) > 1 and numbers[-1] - numbers[0] < len(numbers):
            yield offset + numbers[0] - 1, numbers


def _letters(lines: list[list[str]], numbers: list[int]) -> str:
    """The rows' letters. A block without any has to be a whole plate."""
    names = [line[0] for line in lines]
    alphabet = ascii_uppercase[: _SHAPES[384][0]]
    if names and names[0] in list(alphabet):
        pairs = zip(names, alphabet[alphabet.index(names[0]) :], strict=False)
        return "".join(name for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    # The first row may begin with the temperature.
    bare = takewhile(lambda line: not line[0] and any(map(is_number, line)), lines[1:])
    height = 1 + len(list(bare))
    return (
        alphabet[:height] if numbers[0] == 1 and (height, len(numbers)) in _SHAPES.values() else ""
    )
