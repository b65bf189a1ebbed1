"""Which parameters may differ from round to round."""

from torchal.estimation.groups.rounds import MOST_VARYING, Variation
from torchal.models.quantities import entry_names
from torchal.study.config.schema import FILE
from torchal.study.planning.goal import Goal
from torchal.study.setup.lab import Lab


def variation_of(lab: Lab, goal: Goal) -> Variation:
    stated, entries = lab.config.round.sd, entry_names(lab.bound)
    sds = stated if isinstance(stated, dict) else dict.fromkeys(_usual(lab, goal, entries), stated)
    if unknown := [name for name in sds if name not in entries]:
        raise ValueError(
            f"{FILE}: [round] sd names {unknown[0]!r}, but the parameters to be estimated are "
            f"{', '.join(entries[:30])}; name some of those."
        )
    return Variation(lab.bound, sds, [name for name, is_fold in goal.uses.items() if is_fold])


def _usual(lab: Lab, goal: Goal, entries: list[str]) -> list[str]:
    """What the goal is about, and the level, against which a shared setting is tested."""
    if not (goal.is_set or lab.config.round.shared or lab.config.round.sd):
        return []
    level = ["Intercept"] * ("Intercept" in entries)
    names = list(dict.fromkeys([*(goal.uses if goal.is_set else ()), *level]))
    return names or entries * (len(entries) <= MOST_VARYING)
