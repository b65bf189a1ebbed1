"""Where a study stands."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torchal.estimation import Fit
from torchal.prose import counted, listed
from torchal.study.config.syntax import Aim
from torchal.study.output.fit import finite, fit_json, summary
from torchal.study.planning.belief import Outlook
from torchal.study.storage.record import MAX_RUNS, Record

_POOR_FIT = 0.01


@dataclass(frozen=True)
class Progress:
    """How well one aim's target is known."""

    aim: Aim
    estimate: float | None
    margin: float
    """Half the confidence interval's width, on the aim's scale."""

    @property
    def is_met(self) -> bool:
        return self.margin <= self.aim.margin

    def __str__(self) -> str:
        value = "" if self.estimate is None else f" = {self.estimate:.4g},"
        return f"{self.aim.target}{value} {self.aim.wording(self.margin)}"


@dataclass(frozen=True)
class Status:
    """Where a study stands. Printed, it is what `torchal status` shows."""

    name: str
    """The study's name."""
    rounds: int
    """How many rounds are booked."""
    counts: dict[str, int]
    """The number of runs that have each status."""
    fit: Fit | None
    """None until there are as many results as parameters."""
    fitted: list[str]
    """The id of each of the fit's rows."""
    aims: list[Aim]
    """What the goal asks for."""
    confidence: float
    """The level of every interval."""
    progress: list[Progress]
    """Each aim's `estimate`, `margin` and `is_met`."""
    goal_met: bool | None
    """Whether every aim is met. None if there is no goal."""
    runs_needed: float | None
    """The runs needed beyond those pending: infinite if out of reach, None if not yet known."""
    outliers: list[str]
    """The ids of possible outliers. They stay in the fit until they are excluded."""
    cautions: list[str]
    """Sentences on what could make the estimates mislead."""

    @property
    def tally(self) -> str:
        runs = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        return f"{counted(self.rounds, 'round')}; {f'runs: {runs}' if runs else 'no runs yet'}."

    @property
    def summary(self) -> str:
        return "" if self.fit is None else summary(self.fit, self.fitted, self.confidence)

    @property
    def verdict(self) -> list[str]:
        if not self.aims:
            return ["No goal is set."]
        goal = f"{'; '.join(map(str, self.aims))}, with {100 * self.confidence:g}% confidence"
        lines = [f"Goal {'met' if self.goal_met else 'not met'}: {goal}."]
        lines += [f"So far: {'; '.join(map(str, self.progress))}."] if self.progress else []
        return lines if self.goal_met else [*lines, self._remaining]

    @property
    def _remaining(self) -> str:
        if self.runs_needed is None:
            return "The number of runs that it needs is not known until the data settle the fit."
        if self.runs_needed == 0:
            return "The pending runs should be enough."
        if math.isinf(self.runs_needed):
            return f"It needs over {MAX_RUNS:,} more runs; widen the settings, or relax the goal."
        beyond = ", beyond those pending" if "pending" in self.counts else ""
        return f"It needs about {counted(int(self.runs_needed), 'more run')}{beyond}."

    def as_json(self) -> dict[str, Any]:
        """What `torchal status --json` prints."""
        progress = [
            {
                "aim": str(each.aim),
                "estimate": finite(each.estimate),
                "within": finite(each.aim.in_units(each.margin)),
                "met": each.is_met,
            }
            for each in self.progress
        ]
        return {
            "name": self.name,
            "rounds": self.rounds,
            "runs": self.counts,
            "goal_met": self.goal_met,
            "runs_needed": finite(self.runs_needed),
            "progress": progress,
            "outliers": self.outliers,
            "cautions": self.cautions,
            "fit": self.fit and fit_json(self.fit, self.confidence),
        }

    def __str__(self) -> str:
        verdict = "\n".join([*self.verdict, *self.cautions])
        return "\n\n".join(filter(None, [f"{self.name}: {self.tally}", self.summary, verdict]))


def progress_of(outlook: Outlook) -> list[Progress]:
    if outlook.fitted is None:
        return []
    goal, theta = outlook.goal, outlook.fitted
    margins = outlook.margins
    return list(map(Progress, goal.aims, goal.estimates(theta), margins))


def status_of(outlook: Outlook, record: Record) -> Status:
    goal, fit = outlook.goal, outlook.reported
    progress = progress_of(outlook) if goal.is_set else []
    is_met = outlook.estimate is not None and all(each.is_met for each in progress)
    fitted = [run.id for run in outlook.done]
    outliers = [] if fit is None else [fitted[place] for place in fit.outliers()]
    return Status(
        name=outlook.lab.config.name,
        rounds=len(record.rounds),
        counts=dict(Counter(run.status for run in record.runs)),
        fit=fit,
        fitted=fitted,
        aims=goal.aims if goal.is_set else [],
        confidence=goal.confidence,
        progress=progress,
        goal_met=is_met if goal.is_set else None,
        runs_needed=0 if is_met and goal.is_set else outlook.runs_needed(),
        outliers=outliers,
        cautions=_cautions(outlook, record),
    )


def _cautions(outlook: Outlook, record: Record) -> list[str]:
    fit, cautions = outlook.reported, []
    if outlook.excess is not None:
        cautions.append(
            f"The results scatter {outlook.excess:.3g} times as widely as the likelihood says. The "
            "errors, the goal and the forecasts allow for that."
        )
    if fit is not None and (test := fit.lack_of_fit()) and test.p_value < _POOR_FIT:
        cautions.append(
            f"The model does not follow the data (p = {test.p_value:.2g}), so its intervals may "
            "mislead; look at the report."
        )
    if censored := [run.id for run in record.having("censored")]:
        cautions.append(
            f"Beyond a limit of detection, and so left out, which can bias the fit near that "
            f"limit: {listed(censored)}."
        )
    return cautions
