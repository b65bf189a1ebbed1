"""Blocks of 8 x 12 or 16 x 24 cells, as a plate reader writes them, as a row for each well."""

from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from torchal.study.sheets.cells import Cell, as_cell, as_texts
from torchal.study.sheets.formats import Grid
from torchal.study.sheets.text import matches

_SIZES = ((16, 24), (8, 12))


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
        if len(row) < _SIZES[-1][1] or "A" not in (first := as_texts(head[top + 1][:30])):
            continue
        left = first.index("A")
        numbers = [text.lstrip("0") for text in as_texts(row)]
        numbers = ["", *numbers] if grid.is_aligned and numbers[0] == "1" else numbers
        for height, width in _SIZES:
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
