"""Where a grid's header is, and which of its columns each name means."""

from collections.abc import Sequence
from typing import Any

from torchal.study.sheets.formats import Grid, as_cell
from torchal.study.sheets.numerals import spell
from torchal.study.sheets.text import matches


def headings(row: list[Any]) -> list[str]:
    return [spell(as_cell(value)) for value in row]


def find_header(
    file: str, grids: list[Grid], required: Sequence[str], hint: str
) -> tuple[Grid, int]:
    """The first row that names every required column, in the reading that suits it best."""
    nearest: tuple[int, list[str], list[str]] = (0, list(required), [])
    found = []
    for grid in grids:
        for top, row in enumerate(grid.head):
            header = headings(row)
            missing = [name for name in required if not matches(name, header)]
            if not missing:
                found.append((grid, top))
                break
            named = [text for text in header if text]
            closeness = 1000 * (len(required) - len(missing)) + len(named)
            if closeness > nearest[0]:
                nearest = (closeness, missing, named)
    if len(titles := [grid.worksheet for grid, _ in found if grid.worksheet]) > 1:
        raise ValueError(
            f"{file} has these columns on several worksheets, {titles}; "
            "choose one with --worksheet."
        )
    if found:
        return max(found, key=lambda pair: len(pair[0].head[pair[1]]))
    _, missing, named = nearest
    if not named:
        raise ValueError(f"{file} is empty.")
    if grids[0].delimiter and not ("".join(missing).isascii() or "".join(named).isascii()):
        hint = " If their letters look wrong, save it as UTF-8, or add --encoding CODE-PAGE."
    raise ValueError(
        f"{file} has no column named {' or '.join(map(repr, missing))}; its columns seem "
        f"to be {[text[:40] for text in named[:30]]}.{hint}"
    )


def column_places(
    file: str, header: list[str], names: Sequence[str], required: Sequence[str]
) -> dict[str, int]:
    places: dict[str, int] = {}
    for name in names:
        # A column spelt exactly as another name, as T is beside t, belongs to that name.
        found = [i for i in matches(name, header) if header[i] == name or header[i] not in names]
        if len(found) > 1 or set(found) & set(places.values()):
            raise ValueError(
                f"{file}: it is unclear which column is {name!r}; give each column a "
                "heading of its own, spelt exactly."
            )
        places |= dict.fromkeys([name], found[0]) if found else {}
    if lacking := [name for name in required if name not in places]:
        raise ValueError(f"{file} has no column named {lacking[0]!r}.")
    return places
