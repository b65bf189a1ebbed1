"""Rows and columns that summarise the readings. Arithmetic finds them, in any language."""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import takewhile

from torchal.study.sheets.cells import Cell, Column, is_missing, is_number, rough_numbers
from torchal.study.sheets.formats import HANDMADE_ROWS, HEADER_ROWS
from torchal.study.sheets.numerals import TELLING_DIGITS, agree, decimal_places, significant_digits

Statistic = Callable[[list[float]], float]

_FOOTER_ROWS = 12
_RARE = 1e-4
_AVERAGES = (
    r"(geo(metric)? ?)?mean|average|avg|median|mittelwert|moyenne|promedio|gemiddelde|среднее"
    r"|平均[値值]?|st(an)?d(ard)?\.? ?dev(iation)?"
)
_WORDS = re.compile(rf"(grand |sub)?(totals?|sum(me|a)?|gesamt|{_AVERAGES})[.:]?", re.I)
"""These are suspect even where the arithmetic is off, as it is once a reading has been edited."""
_NO_CATEGORY = re.compile(rf"({_AVERAGES})[.:]?( \S+)?", re.I)
"""These are suspect however often they occur, unless other words make them a category."""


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
_STATISTICS: tuple[Statistic, ...] = (
    *_MOMENTS,
    statistics.median,
    min,
    max,
    len,
    lambda values: statistics.geometric_mean(values) if min(values) > 0 else math.nan,
)


def summary_rows(
    columns: Sequence[Column], response: Column, settings: Sequence[Column]
) -> set[int]:
    """The rows that summarise a block above them, or the whole table."""
    found: set[int] = set()
    for column in _texts(columns, response):
        for label in filter(_is_word, dict.fromkeys(column[:HEADER_ROWS])):
            found |= _subtotals(column, label, response, settings, found)
    found |= _footer(columns, response, settings, found)
    return found | _leaders(columns, response, settings, found)


def group_summaries(
    columns: Sequence[Column], response: Column, settings: Sequence[Column]
) -> set[int]:
    """The last few rows at each setting, if at most settings they summarise the others there.

    Replicates can be evenly spaced by chance, so a summary also has a label or digits of its own.
    """
    groups: dict[tuple[Cell, ...], list[int]] = {}
    if len(response) <= HANDMADE_ROWS:
        for row, key in enumerate(zip(*settings, strict=True)):
            groups.setdefault(key, []).extend([row] * is_number(response[row]))
    texts = _texts(columns, response)

    def summaries(depth: int, count: int) -> list[int]:
        """The row that is `depth` from each end, where `count` summaries follow the readings."""
        blocks = [(g[-depth], g[:-count]) for g in groups.values() if len(g) > count + 1]
        shown = [response[row] for row, _ in blocks]
        if len(blocks) < 2:
            return []
        readings = [each for _, block in blocks for each in block]
        is_labelled = any(_has_own_word(column, blocks, readings) for column in texts)
        if not (is_labelled or _places(shown) > _places([response[each] for each in readings])):
            return []
        varied = [(row, block) for row, block in blocks if len({response[i] for i in block}) > 1]
        for statistic in _STATISTICS if is_labelled else _MOMENTS:
            held = [each for each in varied if _holds_statistic(*each, response, (), [statistic])]
            if 3 * len(held) > 2 * len(blocks) and _is_beyond_chance(held, response):
                return [row for row, _ in blocks]
        return []

    for count in reversed(range(1, len(_MOMENTS))):
        found = list(takewhile(bool, (summaries(n, count) for n in range(count, 0, -1))))
        if len(found) == count:
            return {row for rows in found for row in rows}
    return set()


def claims(
    columns: Sequence[Column], response: Column, settings: Sequence[Column]
) -> dict[int, str]:
    """The rows that call themselves summaries, with their labels."""
    texts, end = _texts(columns, response), len(response)
    ends = {*range(min(_FOOTER_ROWS, end)), *range(max(end - _FOOTER_ROWS, 0), end)}
    found = {row: word for row in ends if (word := _claim(texts, row))}
    for column in texts if settings and end <= HANDMADE_ROWS else ():
        labels = {row: str(x) for row, x in enumerate(column) if _NO_CATEGORY.fullmatch(str(x))}
        is_category = any(column is each for each in settings) or any(
            _is_word(cell) for row, cell in enumerate(column) if row not in labels
        )
        if 2 * len(labels) <= end and not is_category:
            found |= labels
    return found


def summary_columns(columns: Sequence[Column]) -> list[int]:
    """Which of several columns side by side are, in every row, a statistic of the others."""
    rows = list(zip(*(column[:HEADER_ROWS] for column in columns), strict=True))
    for size in range(2, len(columns)):
        for first in (0, 1):  # a mean may come before its replicates
            place, stop = (0, size + 1) if first else (size, size)
            filled = [row for row in rows if is_number(row[place])]
            if _digits([row[place] for row in filled]) >= 2 * TELLING_DIGITS and any(
                all(_is_statistic(row[place], row[first:stop], each) for row in filled)
                and any(len(set(row[first:stop])) > 1 for row in filled)
                for each in _MOMENTS
            ):
                return [0] * first + list(range(stop, len(columns)))
    return []


def _texts(columns: Sequence[Column], response: Column) -> list[list[Cell]]:
    return [column for column in columns if isinstance(column, list) and column is not response]


def _has_own_word(column: Column, blocks: list[tuple[int, list[int]]], readings: list[int]) -> bool:
    """Whether each block's last row has a word that all of them have, and no reading has."""

    def words(row: int) -> set[str]:
        return set(re.findall(r"[^\W\d_]+", str(column[row])))

    return bool(
        set.intersection(*(words(row) for row, _ in blocks)).difference(*map(words, readings))
    )


def _leaders(
    columns: Sequence[Column], response: Column, settings: Sequence[Column], known: set[int]
) -> set[int]:
    """The summaries that begin the table, each with a word of its own in the first column."""
    first = columns[0]
    labels = first[:HEADER_ROWS][::-1]
    count = len(list(takewhile(lambda n: _stands_out(labels, n), reversed(range(len(labels))))))
    below = [row for row in range(count, len(response)) if row not in known] if count else []
    return {
        row
        for row in range(min(count, _FOOTER_ROWS))
        if first is not response and _digits([response[row]]) >= TELLING_DIGITS
        if _holds_statistic(row, below, response, settings, _MOMENTS)
    }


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
        is_telling = is_claimed or digits >= TELLING_DIGITS + 2 * is_category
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
    blocks = []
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
        blocks.append((row, block))
    return set(rows) if _is_beyond_chance(blocks, response) else set()


def _is_beyond_chance(blocks: list[tuple[int, list[int]]], response: Column) -> bool:
    """Whether further readings would hardly all hit their blocks' statistics to the last digit."""
    if len(blocks) < 2:
        return False
    step = 10.0 ** -_places([response[row] for row, _ in blocks])
    spreads = (_finite(rough_numbers([response[each] for each in block])) for _, block in blocks)
    return math.prod(step / max(step, max(each) - min(each)) for each in spreads) < _RARE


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
    values = _finite(others)
    if shown is None or len(values) < 2 or math.isnan(exact := statistic(values)):
        return False
    return math.isclose(shown, exact) or agree(shown, exact, decimal_places(shown))


def _finite(numbers: list[Decimal | None]) -> list[float]:
    return [float(value) for value in numbers if value is not None and abs(value) < 1e100]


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
    return len(digits) > TELLING_DIGITS and _digits([response[row]]) > max(digits) + TELLING_DIGITS


def _places(cells: Sequence[Cell]) -> int:
    return max(decimal_places(value or Decimal()) for value in rough_numbers(cells))


def _digits(cells: Sequence[Cell]) -> int:
    return sum(significant_digits(value or Decimal()) for value in rough_numbers(cells))
