"""Where a study stands."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from torchal.estimation import Fit
from torchal.estimation.uncertainty.forecast import Need
from torchal.prose import counted, listed
from torchal.study.config.schema import Config
from torchal.study.config.syntax import Aim
from torchal.study.output.fit import finite, fit_json, interval_texts, summary
from torchal.study.planning.belief import Outlook
from torchal.study.planning.goal import Progress
from torchal.study.sheets.numerals import brief
from torchal.study.storage.record import MAX_RUNS, Record

_STATES = ("met", "not met", "inactive", "retired")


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
    rounds_needed: int | None = None
    """How many more rounds it needs, if no number of runs in one more round would do."""
    by_round: dict[str, list[float | None]] = field(default_factory=dict)
    """Each round's own estimate of each aim's target, once there are two rounds."""
    is_rejected: bool = False
    """Whether the data clearly reject the model, which then meets no goal."""
    is_inactive: bool = False
    """Whether the response stays at its untreated level up to the highest setting."""
    compounds: dict[str, "Status"] = field(default_factory=dict)
    """In a study of several, the status of each. It is those that have a `fit` and `progress`."""
    is_retired: bool = False
    """Whether it is a compound that is no longer measured."""
    fewest_rounds: int | None = None
    """How far larger rounds could bring `rounds_needed` down."""

    @property
    def tally(self) -> str:
        runs = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        return f"{counted(self.rounds, 'round')}; {f'runs: {runs}' if runs else 'no runs yet'}."

    @property
    def summary(self) -> str:
        return "" if self.fit is None else summary(self.fit, self.fitted, self.confidence)

    @property
    def verdict(self) -> list[str]:
        if self.goal_met is None:
            return ["No goal is set."]
        if self.compounds:
            states = Counter(each.state for each in self.compounds.values())
            tally = ", ".join(f"{states[state]} {state}" for state in _STATES if states[state])
            verdict = "Every goal is met" if self.goal_met else "Not every goal is met"
            first = f"{verdict}, with {100 * self.confidence:g}% confidence: {tally}."
            return [first, *self.agreement, *self.needs]
        goal = f"{'; '.join(map(str, self.aims))}, with {100 * self.confidence:g}% confidence"
        lines = [f"Goal {'met' if self.goal_met else 'not met'}: {goal}."]
        if self.progress and not self.is_inactive:
            lines.append(f"So far: {'; '.join(map(str, self.progress))}.")
        return [*lines, *self.agreement, *self.needs]

    @property
    def needs(self) -> list[str]:
        """Sentences on what is still to be done."""
        if self.compounds:
            return [f"{name}: {x}" for name, each in self.compounds.items() for x in each.needs]
        if self.state == "inactive":
            return ["It is inactive: no setting, up to the highest, has a clear effect."]
        return [self._remaining] if self.state == "not met" else []

    @property
    def agreement(self) -> list[str]:
        """A sentence for each aim, with each round's own estimate."""
        if self.compounds:
            return [f"{name}: {x}" for name, each in self.compounds.items() for x in each.agreement]
        return [
            f"{aim.target} in "
            + listed(
                [f"{name}: {brief(own[place] or 0.0)}" for name, own in self.by_round.items()], 30
            )
            + "."
            for place, aim in enumerate(self.aims if self.by_round else ())
        ]

    @property
    def state(self) -> str:
        """The verdict in a word or two."""
        if self.is_retired:
            return "retired"
        if self.is_inactive:
            return "inactive"
        return {None: "", True: "met", False: "not met"}[self.goal_met]

    @property
    def answers(self) -> list[list[str]]:
        """A heading, and a row for each aim of each compound."""
        interval = f"{100 * self.confidence:g}% interval"
        rows = [["compound", "quantity", "estimate", interval, "known", "goal", ""]]
        for name, part in (self.compounds or {"": self}).items():
            known = [] if part.is_inactive else list(map(_cells, part.progress))
            cells = known or [[aim.target, "", "", ""] for aim in part.aims]
            goals = [aim.wording(aim.margin) for aim in part.aims]
            rows += [
                [name, *each, goal, part.state] for each, goal in zip(cells, goals, strict=True)
            ]
        # A lone study has no compound, and a prediction no estimate.
        filled = [any(column[1:]) for column in zip(*rows, strict=True)]
        return [list(compress(row, filled)) for row in rows] if rows[1:] else []

    @property
    def _remaining(self) -> str:
        if self.is_rejected:
            return "It needs a model that follows the data, or the faulty results excluded."
        if self.runs_needed is None:
            return "The number of runs that it needs is not known until the data settle the fit."
        if self.runs_needed == 0:
            return "The pending runs should be enough."
        if math.isinf(self.runs_needed):
            return f"It needs over {MAX_RUNS:,} more runs; widen the settings, or relax the goal."
        beyond = ", beyond those pending" if "pending" in self.counts else ""
        runs = counted(int(self.runs_needed), "more run")
        if (
            self.rounds_needed
            and self.fewest_rounds
            and self.rounds_needed > 2 * self.fewest_rounds
        ):
            return f"It needs about {runs}, over at least {self.fewest_rounds} more rounds{beyond}."
        if self.rounds_needed:
            return (
                f"It needs more days, not more runs in a day: about "
                f"{counted(self.rounds_needed, 'more round')}{beyond}, or fewer if they agree."
            )
        return f"It needs about {runs}{beyond}."

    def as_json(self) -> dict[str, Any]:
        """What `torchal status --json` prints."""
        progress = [
            {
                "aim": str(each.aim),
                "estimate": finite(each.estimate),
                "within": finite(each.aim.in_units(each.margin)),
                "met": each.is_met,
                "interval": finite([each.low, each.high]),
            }
            for each in self.progress
        ]
        return {
            "name": self.name,
            "rounds": self.rounds,
            "runs": self.counts,
            "goal_met": self.goal_met,
            "runs_needed": finite(self.runs_needed),
            "rounds_needed": self.rounds_needed,
            "fewest_rounds": self.fewest_rounds,
            "inactive": self.is_inactive,
            "rejected": self.is_rejected,
            "progress": progress,
            "by_round": {name: finite(each) for name, each in self.by_round.items()},
            "outliers": self.outliers,
            "cautions": self.cautions,
            "fit": self.fit and fit_json(self.fit, self.confidence),
            "compounds": {name: each.as_json() for name, each in self.compounds.items()},
        }

    def __str__(self) -> str:
        verdict = "\n".join([*self.verdict, *self.cautions])
        table = _aligned(self.answers) if self.compounds else self.summary
        return "\n\n".join(filter(None, [f"{self.name}: {self.tally}", table, verdict]))


def _cells(progress: Progress) -> list[str]:
    """The target, its estimate, its interval, and how narrow that is."""
    aim, value, interval = progress.aim, "", ""
    if progress.estimate is not None:
        value, interval = interval_texts(progress.estimate, progress.low, progress.high)
    return [aim.target, value * progress.is_determined, interval, aim.wording(progress.margin)]


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def status_of(config: Config, outlooks: Mapping[str, Outlook], record: Record) -> Status:
    if not config.compounds:
        return _alone(outlooks[""], record, is_retired=False)
    parts = {
        name: _alone(outlook, record.of_compound(name), config.compounds[name].retired)
        for name, outlook in outlooks.items()
    }
    judged = [each for each in parts.values() if each.aims and not each.is_retired]
    needs = [each.runs_needed for each in judged if each.runs_needed is not None]
    return Status(
        name=config.name,
        rounds=len(record.rounds),
        counts=dict(Counter(run.status for run in record.runs)),
        fit=None,
        fitted=[],
        aims=[],
        confidence=config.goal.confidence,
        progress=[],
        goal_met=all(each.goal_met for each in judged) if judged else None,
        runs_needed=sum(needs) if judged and len(needs) == len(judged) else None,
        outliers=list(dict.fromkeys(id for each in parts.values() for id in each.outliers)),
        cautions=[
            f"{name}: {line}"
            for name, each in parts.items()
            for line in (
                *each.cautions,
                *[f"Possible outliers: {listed(each.outliers)}."] * bool(each.outliers),
            )
        ],
        compounds=parts,
    )


def _alone(outlook: Outlook, record: Record, is_retired: bool) -> Status:
    goal, fit = outlook.goal, outlook.fit
    fitted = [run.id for run in outlook.done]
    need = Need(0) if outlook.is_met else None if outlook.rejection is not None else outlook.need()
    return Status(
        name=outlook.lab.config.name,
        rounds=len(record.rounds),
        counts=dict(Counter(run.status for run in record.runs)),
        fit=fit,
        fitted=fitted,
        aims=goal.aims if goal.is_set else [],
        confidence=goal.confidence,
        progress=outlook.progress if goal.is_set else [],
        goal_met=outlook.is_met if goal.is_set else None,
        runs_needed=need and need.runs,
        outliers=[] if fit is None else [fitted[place] for place in fit.outliers()],
        cautions=_cautions(outlook, record),
        rounds_needed=need and need.rounds,
        fewest_rounds=need and need.fewest,
        by_round=outlook.by_round() if goal.is_set else {},
        is_rejected=outlook.rejection is not None,
        is_inactive=outlook.is_inactive,
        is_retired=is_retired,
    )


def _cautions(outlook: Outlook, record: Record) -> list[str]:
    cautions = []
    if outlook.excess is not None:
        cautions.append(
            f"The results scatter {outlook.excess:.3g} times as widely as the likelihood says. The "
            "errors, the goal and the forecasts allow for that."
        )
    if outlook.rejection is not None:
        cautions.append(
            f"The model does not follow the data (p = {outlook.rejection:.2g}), so its intervals "
            "may mislead; look at the report's residuals."
        )
    fitted = {run.id for run in outlook.done}
    if unused := [run.id for run in record.having("censored") if run.id not in fitted]:
        cautions.append(
            "Left out, which can bias the fit, since only a measurement on a known side of a known "
            f"limit can count as censored: {listed(unused)}."
        )
    is_unnamed = any(run.status == "censored" and run.limit is None for run in outlook.done)
    return cautions + outlook.detection.remarks * is_unnamed
