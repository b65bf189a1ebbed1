"""Which parameters may differ from round to round, and by how much."""

import math

import torch
from torch import Tensor

from torchal.models import GroupSd
from torchal.models.quantities import entry_names
from torchal.study.config.schema import FILE
from torchal.study.planning.goal import Goal
from torchal.study.setup.lab import Lab

_LOG_SD = 0.2
"""The scale of the prior on a relative sd. Potencies often shift by 10% to 30% between days."""
_MOST_VARYING = 6


class Variation:
    """Two or three rounds that agree cannot show that rounds do not differ, so there is a prior."""

    def __init__(self, lab: Lab, goal: Goal) -> None:
        self._lab, self._stated, entries = lab, lab.config.round.sd, entry_names(lab.bound)
        names = list(self._stated) if isinstance(self._stated, dict) else self._usual(goal, entries)
        if unknown := [name for name in names if name not in entries]:
            raise ValueError(
                f"{FILE}: [round] sd names {unknown[0]!r}, but the parameters to be estimated are "
                f"{', '.join(entries[:30])}; name some of those."
            )
        self.places = {name: entries.index(name) for name in names if self._sd_of(name) != 0}
        self._positive = lab.bound.positive.tolist()
        self._relative = {
            name
            for name, place in self.places.items()
            if self._positive[place] or goal.uses.get(name)
        }

    def beliefs(self, theta: Tensor, rows: Tensor, noise: float) -> dict[str, GroupSd]:
        """For a fit near `theta`, (P,). `noise` is one run's, as a multiple of the model's."""
        bound, found = self._lab.bound, {}
        sensitivity = bound.information_root(theta[None], rows[None])[0].norm(dim=0)
        for name, place in self.places.items():
            stated = self._sd_of(name)
            if name in self._relative:
                sd = (stated or _LOG_SD) * (
                    1 if self._positive[place] else abs(float(theta[place]))
                )
            else:  # with no scale of its own, it moves the results about as much as the noise does
                sd = stated or float(noise * len(rows) ** 0.5 / sensitivity[place])
            if 0 < sd < math.inf:
                found[name] = GroupSd(sd, "prior" if stated is None else "known")
        return found

    def spread(self, theta: Tensor, sds: dict[str, float]) -> Tensor:
        """Those sds in the parameters' own units, (S, P)."""
        spread = torch.zeros_like(theta)
        for name, sd in sds.items():
            place = self.places[name]
            spread[:, place] = sd * theta[:, place] if self._positive[place] else sd
        return spread

    def _sd_of(self, name: str) -> float | None:
        return self._stated[name] if isinstance(self._stated, dict) else self._stated

    def _usual(self, goal: Goal, entries: list[str]) -> list[str]:
        """What the goal is about, and the level, against which a shared setting is tested."""
        config = self._lab.config
        if not (goal.is_set or config.round.shared or self._stated):
            return []
        level = ["Intercept"] * ("Intercept" in entries)
        names = list(dict.fromkeys([*(goal.uses if goal.is_set else ()), *level]))
        return names or entries * (len(entries) <= _MOST_VARYING)
