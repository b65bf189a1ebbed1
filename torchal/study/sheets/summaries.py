"""Rows and columns that summarise the readings. Arithmetic finds them, in any language."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from decimal import Decimal

from torchal.study.sheets.cells import Cell, Column, is_missing, is_number, rough_numbers
from torchal.study.sheets.formats import HEADER_ROWS
from torchal.study.sheets.numerals import agree, decimal_places

Statistic = Callable[[list[float]], float]

_FOOTER_ROWS = 12
_TELLING_DIGITS = 3
"""A shorter number equals a statistic by chance too often."""
_WORDS = re.compile(
    r"(grand |sub)?(totals?|sum(me|a)?|mean|average|avg|median|gesamt|mittelwert|moyenne|promedio"
    r"|st(an)?d(ard)?\.? ?dev(iation)?)[.:]?",
    re.I,
)
"""These are suspect even where the arithmetic is off, as it is once a reading has been edited."""


def _sd(values: list[float], lost: int = 1) -> float:
    return math.dist(values, [statistics.fmean(values)] * len(values)) / (len(values) - lost) ** 0.5


_MOMENTS: tuple[Statistic, ...] = (
    statistics.fmean,
    math.fsum,
    _sd,
    lambda values: _sd(values, 0),
    lambda values: _sd(values) ** 2,
    lambda values: _sd(values) / len(values) ** 0.5,
    lambda values: 100 * _sd(values) / (statistics.fmean(values) or math.nan),
)
_STATISTICS: tuple[Statistic, ...] = (*_MOMENTS, statistics.median, min, max)


def summary_rows(
    columns: Sequence[Column], response: Column, settings: Sequence[Column]
) -> tuple[set[int], dict[int, str]]:
    """The rows that summarise those above, and the labels of others that only claim to."""
    texts = [column for column in columns if isinstance(column, list) and column is not response]
    found: set[int] = set()
    for column in texts:
        for label in filter(_is_word, dict.fromkeys(column[:HEADER_ROWS])):
            found |= _subtotals(column, label, response, settings, found)
    claims: dict[int, str] = {}
    end = len(response)
    for row in range(max(end - _FOOTER_ROWS, 1), end):
        labels = [
            (str(column[row]), column)
            for column in texts
            if _is_word(column[row]) and column[-HEADER_ROWS:].count(column[row]) == 1
        ]
        is_claimed = [label for label, _ in labels if _WORDS.fullmatch(label)]
        stands_out = bool(is_claimed) or any(_has_few_names(column, row) for _, column in labels)
        if stands_out and row - 1 in found and _is_footer(row - 1, found):
            found.add(row)
        elif stands_out or _looks_computed(row, found, response, settings):
            above = [each for each in range(row) if each not in found and each not in claims]
            tried = _STATISTICS if stands_out else _MOMENTS
            is_telling = bool(is_claimed) or _digits([response[row]]) >= _TELLING_DIGITS
            if is_telling and _statistics_at(row, above, response, settings, tried):
                found.add(row)
            elif is_claimed and row not in found:
                claims[row] = is_claimed[0]
    return found, claims


def summary_columns(columns: Sequence[Column]) -> list[int]:
    """Which of several columns side by side are, in every row, a statistic of the others."""
    rows = list(zip(*(column[:HEADER_ROWS] for column in columns), strict=True))
    for size in range(2, len(columns)):
        for first in (0, 1):  # a mean may come before its replicates
            place, stop = (0, size + 1) if first else (size, size)
            filled = [row for row in rows if is_number(row[place])]
            if _digits([row[place] for row in filled]) >= 2 * _TELLING_DIGITS and any(
                all(_is_statistic(row[place], row[first:stop], each) for row in filled)
                and any(len(set(row[first:stop])) > 1 for row in filled)
                for each in _MOMENTS
            ):
                return [0] * first + list(range(stop, len(columns)))
    return []


def _subtotals(
    column: list[Cell], label: Cell, response: Column, settings: Sequence[Column], known: set[int]
) -> set[int]:
    """The rows with this label, if there are several and each sums up the block above it."""
    rows: list[int] = []
    possible: Sequence[Statistic] = _MOMENTS
    for row in (row for row, cell in enumerate(column) if cell == label):
        block = [each for each in range(rows[-1] + 1 if rows else 0, row) if each not in known]
        if len({response[each] for each in block}) < 2:
            return set()
        # The block may begin with the other summaries of the one before.
        possible = [
            statistic
            for statistic in possible
            if any(
                _statistics_at(row, block[skipped:], response, settings, [statistic])
                for skipped in range(len(_MOMENTS) if rows else 1)
            )
        ]
        if not possible:
            return set()
        rows.append(row)
    is_telling = len(rows) > 1 and _digits([response[row] for row in rows]) >= 2 * _TELLING_DIGITS
    return set(rows) if is_telling else set()


def _statistics_at(
    row: int,
    above: list[int],
    response: Column,
    settings: Sequence[Column],
    tried: Sequence[Statistic],
) -> bool:
    """Whether the row's response, and any setting that varies, is one statistic of those above."""
    columns = [response]
    columns += [c for c in settings if is_number(c[row]) and {c[i] for i in above} - {c[row], ""}]
    cells = [(column[row], [column[each] for each in above]) for column in columns]
    return any(all(_is_statistic(*pair, statistic) for pair in cells) for statistic in tried)


def _is_statistic(cell: Cell, cells: Sequence[Cell], statistic: Statistic) -> bool:
    shown, *others = rough_numbers([cell, *cells])
    values = [float(value) for value in others if value is not None and abs(value) < 1e100]
    if shown is None or len(values) < 2 or math.isnan(exact := statistic(values)):
        return False
    return math.isclose(shown, exact) or agree(shown, exact, decimal_places(shown))


def _is_word(cell: Cell) -> bool:
    return isinstance(cell, str) and not is_missing(cell) and not any(map(str.isdigit, cell))


def _has_few_names(column: list[Cell], row: int) -> bool:
    """Whether a word of its own is unusual in this column, as it is not in one of names."""
    above = column[max(row - HEADER_ROWS, 0) : row]
    return 2 * sum(map(_is_word, set(above))) < len(above)


def _is_footer(row: int, found: set[int]) -> bool:
    """Whether no summary comes between the readings."""
    return found == set(range(row + 1 - len(found), row + 1))


def _looks_computed(
    row: int, found: set[int], response: Column, settings: Sequence[Column]
) -> bool:
    """Whether a row lacks a setting that the readings all have, or has many more digits."""
    above = [each for each in range(max(row - HEADER_ROWS, 0), row) if each not in found]
    if any(not is_number(c[row]) and all(is_number(c[i]) for i in above) for c in settings):
        return True
    digits = [_digits([response[each]]) for each in above]
    return (
        len(digits) > _TELLING_DIGITS and _digits([response[row]]) > max(digits) + _TELLING_DIGITS
    )


def _digits(cells: Sequence[Cell]) -> int:
    return sum(len((value or Decimal()).as_tuple().digits) for value in rough_numbers(cells))
