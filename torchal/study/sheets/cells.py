"""What one cell can say: a number, nothing, a time, a truth, or that a limit was passed."""

import datetime
import numbers
import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any, Literal, NamedTuple, TypeAlias

from torchal.study.sheets.numerals import readings, shapes, spell
from torchal.study.sheets.text import clean, folded

Cell: TypeAlias = str | float
Column: TypeAlias = Sequence[Cell]
"""A list, or an array if a long file has nothing but numbers there."""

MISSING = frozenset({"", ".", "na", "n/a", "nan", "<na>", "#n/a", "null"})
TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "waar"), 1),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"), 0),
}
SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}

_CLOCK = re.compile(r"(?:(\d{1,4})\.)?(\d{1,5}):([0-5]\d):([0-5]\d(?:[.,]\d{1,9})?)")
_TIME_UNIT = re.compile(
    r"(?<![\w:])(?:(?P<seconds>s|sec(?:ond)?s?)|(?P<minutes>min(?:ute)?s?)"
    r"|(?P<hours>h|h(?:ou)?rs?)|(?P<days>d|days?))[)\]]?$"
)
_BOUND = re.compile(
    r"([<>\N{LESS-THAN OR EQUAL TO}\N{GREATER-THAN OR EQUAL TO}])=? ?"
    r"(?:([-+]?[\d.,].*)|[a-z]*lo[dq].*|[dq]l|min|max)",
    re.I,
)
_ABOVE = re.compile(
    r"above [blu]?lo[dq]|ulo[dq]|a(lq|ql|loq)|tntc|#?(over(flow| ?range)?|ovr?fl?w?|sat(urated)?)",
    re.I,
)
_BELOW = re.compile(
    r"(below )?[bl]?lo[dq]|below ulo[dq]|b(lq|ql|dl)|under(flow| ?range)?|#low|not detected", re.I
)
_DAY_ZERO = datetime.datetime(1899, 12, 31)
"""A spreadsheet keeps a time of over 24 hours as a date just after this one."""


class Limit(NamedTuple):
    """What is known of a censored reading."""

    side: Literal[-1, 1]
    """-1 if the reading is below the limit, and 1 if it is above."""
    value: float | None
    """None for a word such as <LOD, or a number that either decimal mark could claim."""


def as_cell(value: Any) -> Cell:
    """A number or tidy text, from whatever a worksheet or a data frame holds."""
    if isinstance(value, str):
        return clean(value)
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, numbers.Real) and abs(value) < 1e308:  # type: ignore[operator]
        return float(value)
    if value is None or str(value) in ("nan", "<NA>", "NaT"):
        return ""
    if isinstance(value, datetime.datetime) and value.year <= 1900 and not value.tzinfo:
        value -= _DAY_ZERO
    if isinstance(value, datetime.timedelta) and value.days >= 0:
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return clean(str(value))


def as_texts(row: Sequence[Any]) -> list[str]:
    return [spell(as_cell(value)) for value in row]


def is_missing(cell: Cell) -> bool:
    return isinstance(cell, str) and cell.lower() in MISSING


def is_number(cell: Cell) -> bool:
    """Whether it is a number or a time, with or without a star."""
    return not isinstance(cell, str) or bool(readings(cell.strip("* ")) or _CLOCK.fullmatch(cell))


def other_than_numbers(column: Column) -> list[int]:
    """The rows that hold words, or nothing."""
    if not isinstance(column, list):
        return []
    forms = shapes(column)
    words = {form for form in set(forms) if not is_number(form)}
    return [row for row, form in enumerate(forms) if form in words and isinstance(column[row], str)]


def rough_numbers(cells: Sequence[Cell]) -> list[Decimal | None]:
    """Numbers by which to judge a table's shape. Nothing is fitted to them."""
    found = [readings(spell(cell).strip("* ")) for cell in cells]
    mark = "," if any(list(each) == [","] for each in found) else "."
    return [each.get(mark) for each in found]


def elapsed_seconds(text: str) -> Decimal | None:
    """From h:mm:ss or d.hh:mm:ss."""
    if not (match := _CLOCK.fullmatch(text)):
        return None
    days, hours, minutes, seconds = (Decimal(part.replace(",", ".")) for part in match.groups("0"))
    return ((24 * days + hours) * 60 + minutes) * 60 + seconds


def past_midnight(column: Column) -> int | None:
    """The row at which times start again from 0, as a clock's do and elapsed times do not."""
    if not (isinstance(column, list) and column and _CLOCK.fullmatch(str(column[0]))):
        return None
    times = {x: t for x in dict.fromkeys(column) if (t := elapsed_seconds(str(x))) is not None}
    falls = [(a, b) for a, b in pairwise(times) if times[b] < times[a]]
    if len(falls) != 1 or max(times.values()) >= SECONDS["days"]:
        return None
    late, early = falls[0]
    # A time that a later series adds falls back too, but by less, or not to before the first.
    is_wrapped = 2 * (times[late] - times[early]) > SECONDS["days"]
    return column.index(early) if is_wrapped and times[early] < times[column[0]] else None


def time_unit(heading: str) -> str | None:
    """The unit that ends a heading such as "Time (h)" or "time_min"."""
    match = _TIME_UNIT.search(folded(heading))
    return match and match.lastgroup


def limit_of(text: str, mark: str | None = None) -> Limit | None:
    """What words such as <0.5, BLQ or OVER say, given any known decimal `mark`."""
    if match := _BOUND.fullmatch(text):
        # A unit may follow the number.
        found = readings(re.sub(r" ?(?![eE][-+\d])[^-+\d.,' ].*", "", match[2] or ""))
        values = {found[mark]} if mark in found else set(found.values())
        value = float(values.pop()) if len(values) == 1 else None
        return Limit(-1 if match[1] in "<\N{LESS-THAN OR EQUAL TO}" else 1, value)
    if _ABOVE.fullmatch(text):
        return Limit(1, None)
    return Limit(-1, None) if _BELOW.fullmatch(text) else None
