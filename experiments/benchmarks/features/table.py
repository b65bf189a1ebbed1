"""The measurements as the Markdown table of the performance page."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from experiments.common import Row

_HEADINGS = ("Feature", "Sizes", "torchal", "MB", "Beside", "Its time", "MB")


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
