"""The blends that a lab can make: short numbers that add up exactly to their total."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import product

from torchal.study.config.syntax import Factor, Mixture, Span
from torchal.study.storage.record import Settings

MAX_BLENDS = 200_000

_ENOUGH = 20_000
_PARTS = (100, 50, 20, 10, 5, 4, 2, 1)
"""A range goes in steps of the total over one of these: the finest that gives few enough blends."""
_OTHER_LEVELS = 5


def blends(mixture: Mixture, factors: Mapping[str, Factor]) -> list[Settings]:
    """Each blend at each level of the settings that are not part of it."""
    others: dict[str, Sequence[float | str]] = {
        name: _across(factor) if isinstance(factor, Span) else factor
        for name, factor in factors.items()
        if name not in mixture.components
    }
    copies = math.prod(map(len, others.values()))
    components, total = [factors[name] for name in mixture.components], _exact(mixture.total)
    for parts in _PARTS:
        most = (MAX_BLENDS if parts <= _PARTS[-4] else _ENOUGH) // copies
        if (found := _adding_up(components, total, total / parts, most)) is not None:
            break
    else:
        raise ValueError(f"The mixture has over {MAX_BLENDS:,} settings; give it fewer levels.")
    if not found:
        raise ValueError(f"No values of the settings make {mixture}; widen them.")
    names = [*mixture.components, *others]
    return [
        dict(zip(names, [*map(float, blend), *rest], strict=True))
        for blend in sorted(found)
        for rest in product(*others.values())
    ]


def _adding_up(
    factors: list[Factor], total: Decimal, step: Decimal, most: int
) -> set[tuple[Decimal, ...]] | None:
    """None if there are over `most`. Each range in turn makes up the rest, to reach the corners."""
    levels = [_levels(factor, step) for factor in factors]
    ranges = [place for place, factor in enumerate(factors) if isinstance(factor, Span)]
    found: set[tuple[Decimal, ...]] = set()
    for last in ranges or [0]:
        order = [*levels[:last], *levels[last + 1 :], levels[last]]
        partial: list[tuple[tuple[Decimal, ...], Decimal]] = [((), total)]
        for done, choices in enumerate(order[:-1], start=1):
            low, high = (sum(each[end] for each in order[done:]) for end in (0, -1))
            grown = []
            for blend, left in partial:
                grown += [((*blend, x), left - x) for x in choices if low <= left - x <= high]
                if len(grown) > most:
                    return None
            partial = grown
        found |= {(*b[:last], x, *b[last:]) for b, x in partial if ranges or x in levels[last]}
    return found if len(found) <= most else None


def _levels(factor: Factor, step: Decimal) -> list[Decimal]:
    if not isinstance(factor, Span):
        return sorted(_exact(float(level)) for level in factor)
    low, high = _exact(factor.low), _exact(factor.high)
    steps = range(int(low / step) + 1, min(int(high / step), _PARTS[0]) + 1)
    return sorted({low, high, *(k * step for k in steps)})


def _across(span: Span) -> list[float]:
    low, high = _exact(span.low), _exact(span.high)
    return [float(low + (high - low) * k / (_OTHER_LEVELS - 1)) for k in range(_OTHER_LEVELS)]


def _exact(value: float) -> Decimal:
    return Decimal(repr(value))
