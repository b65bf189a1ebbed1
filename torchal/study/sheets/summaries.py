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
    found |= _footer(columns, response, settings, found)
    end = len(response)
    ends = {*range(min(_FOOTER_ROWS, end)), *range(max(end - _FOOTER_ROWS, 0), end)} - found
    return found, {row: word for row in ends if (word := _claim(texts, row))}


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


def _footer(
    columns: Sequence[Column], response: Column, settings: Sequence[Column], subtotals: set[int]
) -> set[int]:
    """The summaries that end the table. Once one is sure, a label is enough for the next."""
    found: set[int] = set()
    unsure: set[int] = set()
    start = max(len(response) - _FOOTER_ROWS, 1)
    for row in sorted(set(range(start, len(response))) - subtotals):
        first = next(column for column in columns if column[row] != "")
        is_claimed = _claim(columns, row) is not None
        is_labelled = is_claimed or (first is not response and _stands_out(first, row))
        # A category that has one reading can equal a statistic by chance.
        is_category = any(first is each and not is_number(each[0]) for each in settings)
        digits = _digits(
            [column[row] for column in (response, *settings) if is_number(column[row])]
        )
        is_telling = is_claimed or digits >= _TELLING_DIGITS + 2 * is_category
        others = found | unsure | subtotals
        if (is_labelled and row - 1 in found) or (
            is_telling
            and (is_labelled or _looks_computed(row, others, response, settings))
            and _holds_statistic(
                row,
                [each for each in range(row) if each not in others],
                response,
                settings,
                _STATISTICS if is_labelled else _MOMENTS,
            )
        ):
            found, unsure = found | unsure | {row}, set()
        elif is_labelled:
            unsure.add(row)
        else:  # a reading, so nothing above it is part of the footer unless it says so
            found, unsure = {each for each in found if _claim(columns, each)}, set()
    return found


def _claim(columns: Sequence[Column], row: int) -> str | None:
    """The word by which a row calls itself a summary, unless the rows near it have it too."""
    near = slice(max(row - HEADER_ROWS, 0), row + HEADER_ROWS)
    words = ((c, c[row]) for c in columns if isinstance(c[row], str))
    return next(
        (str(w) for c, w in words if _WORDS.fullmatch(str(w)) and c[near].count(w) == 1), None
    )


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
                _holds_statistic(row, block[skipped:], response, settings, [statistic])
                for skipped in range(len(_MOMENTS) if rows else 1)
            )
        ]
        if not possible:
            return set()
        rows.append(row)
    is_telling = len(rows) > 1 and _digits([response[row] for row in rows]) >= 2 * _TELLING_DIGITS
    return set(rows) if is_telling else set()


def _holds_statistic(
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


def _stands_out(column: Column, row: int) -> bool:
    """Whether the row has a word of its own, in a column that is not one of names."""
    above = column[max(row - HEADER_ROWS, 0) : row]
    is_own = _is_word(column[row]) and column[row] not in above
    return is_own and 2 * sum(map(_is_word, set(above))) < len(above)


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
