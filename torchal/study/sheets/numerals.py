"""Numbers as people and spreadsheets write them. A Decimal remembers the digits that were shown."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

MARKS = (".", ",")
TELLING_DIGITS = 3
"""A shorter number equals another, or a statistic, by chance too often."""

_SIGNS = str.maketrans(
    "\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH FULL STOP}"
    "\N{RIGHT SINGLE QUOTATION MARK}",
    "---.'",
)
_FORMS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)"
        rf"(?:\d*|[1-9]\d{{0,2}}(?P<group>[{other} '])\d{{3}}(?:(?P=group)\d{{3}})*)"
        rf"(?:[{mark}]\d*)?(?:[eE][-+]?\d{{1,3}})?"
    )
    for mark, other in (MARKS, MARKS[::-1])
}
_SHAPE = str.maketrans("23456789", "11111111")


def readings(text: str) -> dict[str, Decimal]:
    """The value of `text` under each decimal mark that makes it a finite number."""
    text = text if text.isascii() else text.translate(_SIGNS)
    found = {}
    for mark, form in _FORMS.items():
        if match := form.fullmatch(text):
            value = Decimal(text.replace(match["group"] or " ", "").replace(",", "."))
            if math.isfinite(value):
                found[mark] = value
    return found


def shapes(cells: Iterable[object]) -> list[str]:
    """Each text with 1 for every digit but 0. It reads as the text does, and a column has few."""
    texts = [cell if isinstance(cell, str) else "" for cell in cells]
    return "\n".join(texts).translate(_SHAPE).split("\n") if texts else []


class Style(NamedTuple):
    """What a column's text gives away about how its numbers are written."""

    marks: set[str]
    """The decimal marks that some cell leaves in no doubt, as 0,5 does and 1,500 does not."""
    is_grouped: bool
    """Whether a cell has both marks, as 1,500.5 has."""
    has_hundreds: bool


def style_of(texts: Iterable[str]) -> Style:
    found = {text: readings(text) for text in texts}
    return Style(
        {mark for marks in found.values() if len(marks) == 1 for mark in marks},
        any(marks and "." in text and "," in text for text, marks in found.items()),
        any(len(text) == 3 and text.isdecimal() for text in found),
    )


def are_codes(texts: Iterable[str]) -> bool:
    """Whether digits are labels. Nobody writes an amount as 007, or both as 1.1 and as 1.10."""
    texts = set(texts)
    if any(re.fullmatch(r"0\d+", text) for text in texts):
        return True
    return any(
        re.fullmatch(r"\d+\.\d*[1-9]0+", text) and text.rstrip("0") in texts for text in texts
    )


def rounded_copies(pairs: Sequence[tuple[Decimal, float]], digits: int) -> list[bool]:
    """For each (shown, known) of one column, whether a spreadsheet could be showing `known`.

    One cell is so only if it keeps `digits` digits. Fewer will do where a number format has cut
    several values at the same decimal place and no cell of the column goes further.
    """
    last = max((decimal_places(shown) for shown, _ in pairs), default=0)
    cut = {k: shown for shown, k in pairs if float(shown) != k and agree(shown, k, last)}
    # People round to whole numbers too, but nobody pipettes a column's small values as 0.
    is_formatted = len(cut) > 1 and (last > 0 or (any(cut.values()) and not all(cut.values())))

    def is_copy(shown: Decimal, known: float) -> bool:
        places = decimal_places(shown)
        # A whole number is more often typed than rounded, so it needs one digit more.
        is_long = significant_digits(shown) >= digits + (places == 0)
        return (
            math.isclose(shown, known, rel_tol=1e-12)
            or (is_long and agree(shown, known, places))
            or (is_formatted and agree(shown, known, last))
        )

    return [is_copy(*pair) for pair in pairs]


def significant_digits(number: Decimal) -> int:
    return len(number.as_tuple().digits)


def decimal_places(number: Decimal) -> int:
    return -int(number.as_tuple().exponent)


def agree(shown: Decimal, known: float, places: int) -> bool:
    return abs(shown - Decimal(known)) <= Decimal("0.5000001").scaleb(-places)


def brief(value: float, digits: int = 3) -> str:
    """A number rounded for a message: 6240, where the g format gives 6.24e+03."""
    return f"{float(f'{value:.{digits}g}'):g}"


def rounded_alike(estimate: float, low: float, high: float) -> list[str]:
    """An estimate and its limits, to the second digit of the distance to the nearer limit."""
    values = estimate, low, high
    gaps = [gap for gap in (estimate - low, high - estimate) if 0 < gap < math.inf]
    scale = min(gaps, default=abs(estimate) / 10) or 1.0

    def shown(value: float) -> str:
        if not (value and math.isfinite(value) and math.isfinite(scale)):
            return f"{value:g}"
        size = math.floor(math.log10(abs(value)))
        places = 1 - math.floor(math.log10(max(scale, abs(value - estimate) / 10)))
        # A positive limit far below its estimate keeps digits of its own.
        digits = min(max(size + 1 + places, 2 if low > 0 else 0), 10)
        if not -5 < size < 7 and digits > 0:
            return f"{value:.{digits - 1}e}"
        places = digits - 1 - size if digits > 0 else places
        return f"{round(value, places) + 0.0:.{max(places, 0)}f}"

    return list(map(shown, values))


def spell(value: float | str) -> str:
    """A setting or a result in full, without a needless .0."""
    return value if isinstance(value, str) else repr(float(value) + 0.0).removesuffix(".0")
