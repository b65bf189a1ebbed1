"""Where a study stands."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchal.estimation import Fit
from torchal.prose import counted, listed
from torchal.study.config.schema import Config
from torchal.study.config.syntax import Aim
from torchal.study.output.fit import finite, fit_json, interval_texts, summary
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
    low: float
    high: float
    """The interval's limits. For predictions, they are distances from the fitted mean."""

    @property
    def cells(self) -> list[str]:
        """The target, its estimate, its interval, and how narrow that is."""
        texts = "", ""
        if self.estimate is not None:
            value, interval = interval_texts(self.estimate, self.low, self.high)
            texts = value if self.aim.is_determined(self.margin) else "", interval
        return [self.aim.target, *texts, self.aim.wording(self.margin)]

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
    compounds: dict[str, "Status"] = field(default_factory=dict)
    """In a study of several, the status of each. It is those that have a `fit` and `progress`."""
    is_retired: bool = False
    """Whether it is a compound that is no longer measured."""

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
            tally = ", ".join(f"{count} {state}" for state, count in states.items() if state)
            met = "met" if self.goal_met else "not met"
            return [
                f"Goals {met}, with {100 * self.confidence:g}% confidence: {tally}.",
                *self.needs,
            ]
        goal = f"{'; '.join(map(str, self.aims))}, with {100 * self.confidence:g}% confidence"
        lines = [f"Goal {'met' if self.goal_met else 'not met'}: {goal}."]
        lines += [f"So far: {'; '.join(map(str, self.progress))}."] if self.progress else []
        return [*lines, *self.needs]

    @property
    def needs(self) -> list[str]:
        """Sentences on what is still to be done."""
        if self.compounds:
            return [f"{name}: {x}" for name, each in self.compounds.items() for x in each.needs]
        return [self._remaining] if self.state == "not met" else []

    @property
    def state(self) -> str:
        """The verdict in a word or two."""
        if self.is_retired:
            return "retired"
        return {None: "", True: "met", False: "not met"}[self.goal_met]

    @property
    def answers(self) -> list[list[str]]:
        """A heading, and a row for each aim of each compound."""
        interval = f"{100 * self.confidence:g}% interval"
        rows = [["compound", "quantity", "estimate", interval, "known", "goal", ""]]
        for name, part in (self.compounds or {"": self}).items():
            cells = [each.cells for each in part.progress] or [
                [a.target, "", "", ""] for a in part.aims
            ]
            goals = [aim.wording(aim.margin) for aim in part.aims]
            rows += [
                [name, *each, goal, part.state] for each, goal in zip(cells, goals, strict=True)
            ]
        return [row[not self.compounds :] for row in rows] if rows[1:] else []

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
            "progress": progress,
            "outliers": self.outliers,
            "cautions": self.cautions,
            "fit": self.fit and fit_json(self.fit, self.confidence),
            "compounds": {name: each.as_json() for name, each in self.compounds.items()},
        }

    def __str__(self) -> str:
        verdict = "\n".join([*self.verdict, *self.cautions])
        table = _aligned(self.answers) if self.compounds else self.summary
        return "\n\n".join(filter(None, [f"{self.name}: {self.tally}", table, verdict]))


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def progress_of(outlook: Outlook) -> list[Progress]:
    if outlook.fitted is None:
        return []
    goal = outlook.goal
    return [
        Progress(aim, estimate, margin, *aim.limits(estimate or 0.0, margin))
        for aim, estimate, margin in zip(
            goal.aims, goal.estimates(outlook.fitted), outlook.margins, strict=True
        )
    ]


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
    goal, fit = outlook.goal, outlook.reported
    progress = progress_of(outlook) if goal.is_set else []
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
        goal_met=outlook.is_met if goal.is_set else None,
        runs_needed=0 if outlook.is_met else outlook.runs_needed(),
        outliers=outliers,
        cautions=_cautions(outlook, record),
        is_retired=is_retired,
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
