"""Plates of 8 x 12 or 16 x 24 wells: their names, and blocks of cells in their shape."""

import re
from collections.abc import Iterator, Mapping, Sequence
from string import ascii_uppercase

from torchal.study.sheets.cells import Cell, as_cell, as_texts
from torchal.study.sheets.formats import Grid
from torchal.study.sheets.text import matches

_SHAPES = {384: (16, 24), 96: (8, 12)}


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
    blocks = list(_blocks(grid))
    if not blocks:
        return None
    titles = [
        next((text for text in labels if any(matches(name, [text]) for name in names)), "")
        for labels, _ in blocks
    ]
    if not matches(response, titles) and titles.count("") == 1:
        titles[titles.index("")] = response
    titles = [
        title or next(filter(None, labels), f"block {number}")
        for number, (title, (labels, _)) in enumerate(zip(titles, blocks, strict=True), start=1)
    ]
    places = dict.fromkeys(well for _, cells in blocks for well in cells)
    rows = [[well, *(cells.get(well, "") for _, cells in blocks)] for well in places]
    # A well with nothing in it is still a row, so that each well keeps its number.
    return grid.rearranged([["well", *titles], *rows], "well")


def _blocks(grid: Grid) -> Iterator[tuple[list[str], dict[str, Cell]]]:
    """Each block's possible titles, in its corner or just above it, and its cells by well."""
    head = grid.head
    for top, row in enumerate(head[:-1]):
        if len(row) < _SHAPES[96][1] or "A" not in (first := as_texts(head[top + 1][:30])):
            continue
        left = first.index("A")
        numbers = [text.lstrip("0") for text in as_texts(row)]
        numbers = ["", *numbers] if grid.is_aligned and numbers[0] == "1" else numbers
        for height, width in _SHAPES.values():
            lines = head[top + 1 : top + 1 + height]
            letters = "".join("".join(as_texts(line[left : left + 1])) for line in lines)
            is_numbered = numbers[left + 1 :][:width] == [str(n + 1) for n in range(width)]
            is_whole = not grid.is_aligned or all(len(line) > left + width for line in lines)
            if is_numbered and is_whole and letters == ascii_uppercase[:height]:
                above = [
                    t for line in reversed(head[max(top - 2, 0) : top]) for t in as_texts(line[:2])
                ]
                yield (
                    [numbers[left], *above],
                    {
                        f"{letter}{n}": as_cell(line[left + n]) if left + n < len(line) else ""
                        for letter, line in zip(letters, lines, strict=True)
                        for n in range(1, width + 1)
                    },
                )
                break
