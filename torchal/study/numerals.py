"""Numbers as people and spreadsheets write them. A Decimal remembers the digits that were shown."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

MARKS = (".", ",")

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
_USUAL = re.compile(r"-?[0-9]{1,20}\.(?:[0-9]{1,2}|[0-9]{4,})")
"""The commonest form that has one reading. Trying it first makes long files a third faster."""


def readings(text: str) -> dict[str, Decimal]:
    """The value of `text` under each decimal mark that makes it a finite number."""
    if _USUAL.fullmatch(text):
        return {".": Decimal(text)}
    text = text if text.isascii() else text.translate(_SIGNS)
    found = {}
    for mark, form in _FORMS.items():
        if match := form.fullmatch(text):
            value = Decimal(text.replace(match["group"] or " ", "").replace(",", "."))
            if math.isfinite(value):
                found[mark] = value
    return found


def marks_shown(texts: Iterable[str]) -> set[str]:
    """The decimal marks that some text leaves in no doubt, as 0,5 does and 1,500 does not."""
    return {mark for found in map(readings, set(texts)) if len(found) == 1 for mark in found}


def rounded_copies(pairs: Sequence[tuple[Decimal, float]], digits: int) -> list[bool]:
    """For each (shown, known) of one column, whether a spreadsheet could be showing `known`.

    One cell is so only if it keeps `digits` digits. Fewer will do where a number format has cut
    several values at the same decimal place and no cell of the column goes further.
    """
    places = [-int(shown.as_tuple().exponent) for shown, _ in pairs]
    equal = [math.isclose(shown, known, rel_tol=1e-12) for shown, known in pairs]
    near = [
        place > 0 and abs(float(shown) - known) <= 0.5000001 * 10.0**-place
        for (shown, known), place in zip(pairs, places, strict=True)
    ]
    last = max(places, default=0)
    cut = {
        known
        for (_, known), place, same, close in zip(pairs, places, equal, near, strict=True)
        if place == last and close and not same
    }
    return [
        same
        or (close and len(shown.as_tuple().digits) >= digits)
        or (len(cut) > 1 and abs(float(shown) - known) <= 0.5000001 * 10.0**-last)
        for (shown, known), same, close in zip(pairs, equal, near, strict=True)
    ]


def spell(value: float | str) -> str:
    """A setting or a result in full, without a needless .0."""
    return value if isinstance(value, str) else repr(float(value) + 0.0).removesuffix(".0")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
