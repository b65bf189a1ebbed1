"""The measurements, as a file that is renewed by parts and as a Markdown table."""

import csv
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from experiments.common import Row

_HEADINGS = ("Feature", "Sizes", "torchal", "MB", "Beside", "Its time", "MB")


def read(file: Path) -> list[Row]:
    rows = csv.DictReader(file.read_text().splitlines()) if file.exists() else ()
    kinds = {"size": int, "seconds": float, "peak_mb": int}
    return [row | {key: kind(row[key]) for key, kind in kinds.items()} for row in rows]


def merged(old: Sequence[Row], new: Sequence[Row], names: Sequence[str]) -> list[Row]:
    """The rows of the features with these `names`, in that order. New ones replace old ones."""
    kept = set(names) - {row["feature"] for row in new}
    rows = [*(row for row in old if row["feature"] in kept), *new]
    return sorted(rows, key=lambda row: names.index(row["feature"]))


def markdown(rows: Sequence[Row]) -> str:
    features = groupby(rows, itemgetter("feature"))
    lines = [_HEADINGS, ["---"] * len(_HEADINGS), *(_cells(*group) for _, group in features)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(small: Row, large: Row, *peer: Row) -> Iterator[str]:
    yield small["feature"]
    yield f"{small['size']:,} / {large['size']:,} {small['unit']}"
    yield from _cost(small, large)
    yield from (peer[0]["tool"], *_cost(*peer)) if peer else ("", "", "")


def _cost(small: Row, large: Row) -> tuple[str, str]:
    return f"{_time(small['seconds'])} / {_time(large['seconds'])}", f"{large['peak_mb']:,}"


def _time(seconds: float) -> str:
    """To two digits, which is all that repeats."""
    rounded = float(f"{seconds:.2g}")
    return f"{1000 * rounded:g} ms" if rounded < 0.1 else f"{rounded:g} s"
