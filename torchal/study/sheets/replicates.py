"""Whether readings are replicates, and not copies, or other compounds, times or units."""

import math
import re
import statistics
from collections.abc import Sequence
from itertools import groupby, pairwise
from string import ascii_lowercase

from torchal.study.sheets.cells import Cell, Column, rough_numbers
from torchal.study.sheets.formats import HEADER_ROWS
from torchal.study.sheets.numerals import TELLING_DIGITS, decimal_places, significant_digits
from torchal.study.sheets.text import folded, without_unit

_REPLICATE = r"(?:r|y|n|rep\w*?|run|trial|well|read(?:ing)?|measurement|duplicated)"
"""The words that count replicates. "Drug 1" and "Day 1" count something else."""
_TELLING_READINGS = 5
"""Fewer can repeat, or fall on a line, by chance."""


def numbered(name: str, headings: list[str], plain: int) -> list[int]:
    """Where the headings count a name's replicates, as y_1 and y_2 do, or y, y2 and y3."""
    stem = folded(name)
    gap = r"[ .:#(-]+" if stem[-1:].isdigit() else r"[ .:#(-]*"
    form = re.compile(rf"{re.escape(stem)}({gap}(?:{_REPLICATE}\W*)?)(\d+)\)?")
    found = {
        place: match
        for place, text in enumerate(map(folded, headings))
        if (match := form.fullmatch(text) or form.fullmatch(without_unit(text)))
    }
    counts = [int(match[2][:9]) for match in found.values()]
    if not counts or sorted(counts) != list(range(min(counts), min(counts) + len(counts))):
        return []
    # CO2 is no replicate of CO, nor OD600 of OD.
    is_lone = len(found) == 1 and not (plain and next(iter(found.values()))[1])
    return [] if is_lone or min(counts) > 1 + plain else list(found)


def differences(labels: Sequence[str]) -> list[str]:
    """The labels that tell columns apart, unless they only count them."""
    distinct = list({folded(label): label for label in labels if label}.values())
    marks = [re.sub(rf"^\W*(?:{_REPLICATE}(?![a-z])\W*)?", "", folded(x)) for x in distinct]
    numbers = [str(n) for n in range(1, len(marks) + 1)]
    # Bare letters may be compounds, and a count that starts again counts within each of several.
    is_lettered = marks == list(ascii_lowercase[: len(marks)]) and min(map(len, labels)) > 1
    is_count = (marks == numbers or is_lettered) and len(distinct) == len(labels)
    return [] if len(distinct) < 2 or is_count else distinct


def spans(labels: Sequence[str]) -> bool:
    """Whether one of the labels covers several columns before the next begins."""
    return any(a in ("", b) and b for a, b in pairwise(labels))


def are_alike(first: Column, second: Column) -> bool:
    """Whether two columns could be replicates: they differ by less than the size of either."""
    ones, others, _ = _paired(first, second)
    return bool(ones) and math.dist(ones, others) <= min(math.hypot(*ones), math.hypot(*others))


def is_derived(first: Column, second: Column) -> bool:
    """Whether the second is the first less a blank, or times a factor, to within its rounding."""
    ones, others, step = _paired(first, second)
    if len(set(ones)) < _TELLING_READINGS:
        return False
    slope, intercept = statistics.linear_regression(ones, others)
    scatter = math.dist([intercept + slope * each for each in ones], others)
    rounding = max(step * len(ones) ** 0.5, 1e-12 * math.hypot(*ones))
    return 2 * scatter < rounding < math.dist(ones, others) / 3


def pasted_rows(
    columns: Sequence[Column], responses: Sequence[Column]
) -> tuple[int, int, int] | None:
    """The first and last row of a block that repeats an earlier one, and where that one begins.

    Counts and other short numbers repeat by chance, so only longer ones are evidence.
    """
    seen: dict[tuple[Cell, ...], int] = {}
    lags = [row - seen.setdefault(key, row) for row, key in enumerate(zip(*columns, strict=True))]
    for lag, block in groupby(range(len(lags)), lags.__getitem__):
        rows = list(block)
        if not lag or len(rows) * len(responses) < _TELLING_READINGS:
            continue
        readings = rough_numbers(list({column[row] for row in rows for column in responses}))
        telling = [each for each in readings if each and significant_digits(each) >= TELLING_DIGITS]
        if len(telling) >= _TELLING_READINGS:
            return rows[0], rows[-1], rows[0] - lag
    return None


def _paired(first: Column, second: Column) -> tuple[list[float], list[float], float]:
    """The numbers of the rows that have both, and the last decimal place of the coarser column."""
    both = zip(*(rough_numbers(each[:HEADER_ROWS]) for each in (first, second)), strict=True)
    pairs = [(a, b) for a, b in both if a is not None and b is not None]
    pairs = [pair for pair in pairs if max(map(abs, pair)) < 1e100]
    places = min((max(map(decimal_places, side)) for side in zip(*pairs, strict=True)), default=0)
    return [float(a) for a, _ in pairs], [float(b) for _, b in pairs], 10.0**-places
