"""The user's own plan beside the one that the study would suggest."""

from dataclasses import dataclass

from torchal.design import score
from torchal.errors import DesignError
from torchal.prose import counted
from torchal.study.planning.belief import Outlook
from torchal.study.planning.goal import in_plain_words
from torchal.study.planning.guesses import stances
from torchal.study.planning.next_round import forecast, plan
from torchal.study.storage.record import Record, Settings


@dataclass(frozen=True)
class Score:
    """How good a plan is. Printed, it is what `torchal score` shows."""

    runs: int
    """How many runs it has."""
    efficiency: float
    """The information for the goal, earlier runs included, over the most that is possible."""
    forecast: str
    """The precision to expect once its results are in, as a sentence."""
    suggested: "Score | None" = None
    """The score of the round that `suggest` would make. None if no round is so small."""

    def __str__(self) -> str:
        plans = {f"Your plan of {counted(self.runs, 'run')}": self}
        if self.suggested is not None:
            plans["The round that `torchal suggest` would make"] = self.suggested
        return "\n".join(
            f"{name}: efficiency {each.efficiency:.0%}.\n  {each.forecast}"
            for name, each in plans.items()
        )


@in_plain_words()
def score_plan(outlook: Outlook, record: Record, own: list[Settings]) -> Score:
    lab = outlook.lab
    lab.require_defined(lab.rows(own), "leave that out of the plan")
    try:
        best, stance = plan(outlook, record, len(own))
    except DesignError:  # too few runs; any other cause is raised again by `score`
        best, stance = [], next(stances(outlook))

    def judged(runs: list[Settings], suggested: Score | None = None) -> Score:
        rows, criterion = lab.informative(runs), outlook.goal.criterion
        design = score(
            stance.model, rows, lab.space, criterion, given=outlook.counted, over=stance.over
        )
        return Score(len(runs), design.efficiency, forecast(outlook, runs), suggested)

    return judged(own, judged(best) if best else None)
