"""Whether columns side by side are replicates, and not other compounds, times or units."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from string import ascii_lowercase

from torchal.study.sheets.cells import Cell, rough_numbers
from torchal.study.sheets.formats import HEADER_ROWS
from torchal.study.sheets.text import folded, without_unit

_REPLICATE = r"(?:r|y|n|rep\w*?|run|trial|well|read(?:ing)?|measurement|duplicated)"
"""The words that count replicates. "Drug 1" and "Day 1" count something else."""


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


def are_alike(first: Sequence[Cell], second: Sequence[Cell]) -> bool:
    """Whether two columns could be replicates: they differ by less than the size of either."""
    both = zip(*(rough_numbers(each[:HEADER_ROWS]) for each in (first, second)), strict=True)
    pairs = [(float(a), float(b)) for a, b in both if a is not None and b is not None]
    if not pairs:
        return False
    ones, others = zip(*pairs, strict=True)
    return math.dist(ones, others) <= min(math.hypot(*ones), math.hypot(*others))
