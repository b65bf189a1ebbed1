"""Readings beyond a limit of detection, as the numbers and sides that a fit takes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchal.models.arrays import Array
from torchal.study.config.schema import Recipe
from torchal.study.setup.model import responses
from torchal.study.sheets.cells import Limit
from torchal.study.sheets.numerals import brief

_NAMES = {-1: ("below", "lower", "least"), 1: ("above", "upper", "greatest")}


class Censored(NamedTuple):
    y: Tensor
    """On the scale of the model's response."""
    sides: Tensor


class Detection:
    """An assay's limits: those that were stated, or else those that its readings show."""

    def __init__(self, recipe: Recipe, numbers: Array, readings: Iterable[Limit | None]) -> None:
        self._recipe, section = recipe, recipe.likelihood
        self._stated = {-1: section.lower_limit, 1: section.upper_limit}
        self._counts = section.family == "poisson"
        is_taken = self._counts or section.family == "gaussian"
        self._seen = list(filter(None, readings)) if is_taken else []
        self._usual = {side: x for side, x in self._stated.items() if x is not None}
        for side in {each.side for each in self._seen} - set(self._usual):
            own = [each.value for each in self._seen if each.side == side]
            reported = np.append(numbers, [x for x in own if x is not None])
            if len(reported):
                self._usual[side] = side * float((side * reported).max())

    def placed(self, reading: Limit | None) -> Limit | None:
        """With a number for its limit; None if the fit cannot take it."""
        if reading is None or not self._seen:
            return None
        value = self._usual.get(reading.side) if reading.value is None else reading.value
        if value is None or not responses(self._recipe, [value]).isfinite().all():
            return None
        if self._counts:  # under 0.5 is under 1, and nothing is under 0
            value = reading.side * math.floor(reading.side * value)
            return Limit(reading.side, value) if value >= (reading.side < 0) else None
        return Limit(reading.side, value)

    def censored(self, values: Array, sides: Sequence[int] | Array) -> Censored:
        """A number at or beyond a stated limit is censored there too."""
        numbers, marks = np.array(values, dtype=float), np.array(sides, dtype=float)
        for side, limit in self._stated.items():
            if limit is not None:
                beyond = (marks == 0) & (side * numbers >= side * limit)
                numbers[beyond], marks[beyond] = limit, side
        y = responses(self._recipe, numbers)
        if self._recipe.model.transform:  # below a limit is above its reciprocal
            nudged = responses(self._recipe, numbers + 1e-6 * np.abs(numbers).clip(1e-100))
            marks = np.where((nudged < y).numpy(), -marks, marks)
        return Censored(y, torch.as_tensor(marks, device="cpu"))

    @property
    def expected(self) -> tuple[float | None, float | None] | None:
        """The limits that later readings will have, on the model's scale: the latest ones."""
        if self._counts:  # plans do not know what a count loses to a limit
            return None
        latest = [Limit(-1, None), Limit(1, None), *self._seen]
        ends = {each.side: self._usual.get(each.side, each.value) for each in latest}
        ends |= {each.side: each.value for each in self._seen if each.value is not None}
        known = {side: end for side, end in ends.items() if end is not None}
        y, sides = self.censored(list(known.values()), list(known))
        found = {
            s: end for s, end in zip(sides.tolist(), y.tolist(), strict=True) if math.isfinite(end)
        }
        if not found or found.get(-1, -math.inf) >= found.get(1, math.inf):
            return None
        return found.get(-1), found.get(1)

    @property
    def remarks(self) -> list[str]:
        """Which limit the readings that name none were given."""
        lines = []
        for side in sorted(
            {each.side for each in self._seen if each.value is None} & {*self._usual}
        ):
            where, which, extreme = _NAMES[side]
            basis = f"the stated {which} limit"
            if self._stated[side] is None:
                basis = f"the {extreme} number reported; if you know the {which} limit, state it"
            lines.append(
                f"Readings {where} an unnamed limit count as {where} "
                f"{brief(self._usual[side], 6)}, {basis}."
            )
        return lines
