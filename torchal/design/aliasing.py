"""How far a plan confuses a factor's effect with another's, or with an interaction."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAX_COLUMNS = 256


class Aliasing(NamedTuple):
    """The largest absolute `correlation` of a main `effect` with an `other` or an interaction."""

    correlation: float
    effect: str | None = None
    other: str | None = None


def worst_aliasing(table: Mapping[str, Sequence[Any]], weights: Tensor) -> Aliasing | None:
    """None unless two factors vary. A text factor has a column for each label but its first."""
    names: list[str] = []
    owners: list[int] = []
    columns: list[Sequence[Any]] = []
    for owner, (name, values) in enumerate(table.items()):
        labels = list(dict.fromkeys(values))
        parts = {str(name): values} if len(labels) > 1 else {}
        if any(isinstance(label, str) for label in labels):
            parts = {f"{name}[{each}]": [value == each for value in values] for each in labels[1:]}
        names, owners = [*names, *parts], owners + [owner] * len(parts)
        columns += parts.values()
    if len(set(owners)) < 2 or len(columns) > _MAX_COLUMNS:
        return None
    rows = torch.tensor(columns, dtype=torch.float64, device="cpu").T
    correlation, effect, other = worst_correlation(rows, weights.cpu(), owners)
    if correlation == 0:
        return Aliasing(0.0)
    return Aliasing(correlation, names[effect], ":".join(names[each] for each in other))


def worst_correlation(
    rows: Tensor, weights: Tensor | None = None, owners: list[int] | None = None
) -> tuple[float, int, tuple[int, ...]]:
    """Its size, the column, and the column or pair. Columns of one owner are not compared."""
    shares = rows.new_full((len(rows),), 1 / len(rows)) if weights is None else weights
    owner = torch.tensor(owners or range(rows.shape[1]), device=rows.device)
    is_apart = owner[:, None] != owner

    def standardised(columns: Tensor, least: float) -> Tensor:
        centred = columns - shares @ columns
        spread = (shares @ centred.square()).sqrt()
        return (centred / spread).where(spread > least, 0.0)

    main = standardised(rows, 0.0)
    weighted = main.T * shares
    found = []
    for first in (None, *range(rows.shape[1])):
        others = main if first is None else standardised(main[:, first, None] * main, 1e-9)
        sizes = (weighted @ others).abs() * (is_apart if first is None else is_apart[first])
        effect, second = divmod(int(sizes.argmax()), len(sizes))
        pair = (second,) if first is None else tuple(sorted((first, second)))
        found.append((min(round(float(sizes.max()), 12), 1.0), effect, pair))
    return max(found, key=lambda each: each[0])
