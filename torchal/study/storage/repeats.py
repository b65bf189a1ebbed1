"""Which results are already in the record, judged by their content alone.

A table comes back with fewer digits, in another order, or among new rows. And new readings equal
old ones by chance, more often the coarser they are.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

from torchal.study.sheets.numerals import decimal_places, significant_digits
from torchal.study.storage.record import Result, Run

Key: TypeAlias = tuple[Any, ...]
"""A result's settings in the order of their names, and then its value."""

_SETTING_DIGITS, _RESPONSE_DIGITS = 3, 6
"""A number with so many digits may be a rounded copy, whatever the rest of its column shows."""
_NEAR = 5
"""Readings within this many steps of each other show how often two are equal by chance."""


class Overlap(NamedTuple):
    pairs: dict[int, Run]
    """The place of each offered result that equals a run, with that run."""
    chance: float
    """How many such pairs new readings would be expected to give."""

    @property
    def is_beyond_chance(self) -> bool:
        return len(self.pairs) > self.chance + 2 * math.sqrt(self.chance)


def versions(run: Run) -> list[Result]:
    return [run, *(old for old in run.replaced if old.status != "pending")]


def overlap(offered: Sequence[Result], runs: Sequence[Run]) -> Overlap:
    """Each run is paired at most once, as it stands or as it was before a correction."""
    known = [(run, each) for run in runs for each in versions(run)]
    if not offered or not known:
        return Overlap({}, 0.0)
    new, old, step = _keys(offered, [each for _, each in known])
    waiting = defaultdict(list)
    for place in reversed(range(len(new))):
        waiting[new[place]].append(place)
    pairs: dict[int, Run] = {}
    paired: set[str] = set()
    for key, (run, each) in zip(old, known, strict=True):
        if run.id not in paired and (places := waiting[key]):
            # Of equal rows, one may be excluded and the others not.
            alike = (
                i for i in reversed(range(len(places))) if offered[places[i]].status == each.status
            )
            pairs[places.pop(next(alike, -1))] = run
            paired.add(run.id)
    return Overlap(pairs, _chance(Counter(new), Counter(old), step))


def same_settings(offered: Sequence[Result], runs: Sequence[Run]) -> int:
    """How many of the `offered` have the settings of a run of their own."""
    if not offered or not runs:
        return 0
    new, old, _ = _keys(offered, runs)
    return (Counter(key[:-1] for key in new) & Counter(key[:-1] for key in old)).total()


def _keys(new: Sequence[Result], old: Sequence[Result]) -> tuple[list[Key], list[Key], float]:
    """Both sides at the precision of the coarser, and the step between its readings."""
    news, olds = [], []
    for name in (*sorted(new[0].settings), None):
        ours, theirs = (
            [each.value if name is None else each.settings.get(name) for each in side]
            for side in (new, old)
        )
        digits = _RESPONSE_DIGITS if name is None else _SETTING_DIGITS
        our_slack, their_slack = _slack(ours, digits), _slack(theirs, digits)
        theirs = _snapped(theirs, our_slack)
        news.append(_snapped(ours, {v: their_slack[v] for v in their_slack.keys() & set(theirs)}))
        olds.append(theirs)
    step = 2 * max(min(side.values(), default=0.0) for side in (our_slack, their_slack))
    return list(zip(*news, strict=True)), list(zip(*olds, strict=True)), step


def _slack(column: Iterable[Any], enough: int) -> dict[float, float]:
    """How far from each of a column's numbers the one that it was rounded from could be."""
    shown = {v: Decimal(repr(v)).normalize() for v in set(column) if isinstance(v, float)}
    digits = {value: significant_digits(number) for value, number in shown.items()}
    places = max([0, *map(decimal_places, shown.values())])
    most = max(digits.values(), default=0)

    def last_place(value: float) -> int:
        is_long = digits[value] >= enough and not value.is_integer()
        own = decimal_places(shown[value])
        by_digits = own + most - digits[value] if value and most >= _SETTING_DIGITS else places
        return own if is_long else min(places, by_digits)

    return {value: 0.5000001 * 10.0 ** -last_place(value) for value in shown}


def _snapped(column: list[Any], slack: dict[float, float]) -> list[Any]:
    """Each number as the one in `slack` that could be its rounded copy, if there is one."""
    targets, moved = sorted(slack), {}
    for value in (v for v in set(column) if isinstance(v, float)):
        place = bisect_left(targets, value)
        near = [t for t in targets[max(place - 1, 0) : place + 1] if abs(t - value) <= slack[t]]
        moved[value] = min(near, key=lambda target: abs(target - value), default=value)
    return [moved.get(cell, cell) for cell in column]


def _chance(new: Counter[Key], old: Counter[Key], step: float) -> float:
    values: defaultdict[Key, list[float]] = defaultdict(list)
    for *settings, value in old.elements():
        values[tuple(settings)] += [] if value is None else [value]
    for each in values.values():
        each.sort()
    expected = 0.0
    for key, count in new.items():
        if key[-1] is None or min(count, old[key]) > 1:  # such as <LOD, or no survivors
            expected += min(count, old[key])
        else:
            there, reach = values[key[:-1]], (_NEAR + 0.5) * step
            near = bisect_left(there, key[-1] + reach) - bisect_left(there, key[-1] - reach)
            expected += count * min((near - old[key]) / (2 * _NEAR), 1)
    return max(expected, 0.0)
