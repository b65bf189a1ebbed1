"""Wells needed to know an IC50 within 1.15-fold: a study's rounds against a dilution ladder.

Both get 16 wells a round, two of them untreated, from the same 14 doses, and both stop when
`Study.status` says that the goal is met. The study is given one guess at the IC50, and no range.
"""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import sem
from tqdm import tqdm

import torchal as tal
from experiments.common import BLUE, GREY, Row, parser, print_table, save

WELLS = 16
MOST_ROUNDS = 40
SD = 5.0
LADDER = np.array([0.0, 0.0, *(100 / 2.0 ** np.arange(14))])
GUESS_ERRORS = (0.01, 0.1, 1.0, 10.0, 100.0)

Assay = Callable[[np.ndarray], list[float | str]]


def inhibition(doses: np.ndarray, midpoint: float, slope: float) -> np.ndarray:
    return 100 / (1 + (doses / midpoint) ** slope)


class Bench(NamedTuple):
    """A compound, and what its assay is like."""

    midpoint: float
    slope: float
    seed: int
    curve: Callable[[np.ndarray, float, float], np.ndarray] = inhibition
    day_sd: float = 0.0
    """Of the midpoint's logarithm, between rounds."""
    limit: float = -math.inf
    is_proportional: bool = False

    @classmethod
    def drawn(cls, draws: np.random.Generator, **assay: Any) -> "Bench":
        midpoint, slope = 0.05 * 100 ** draws.random(), draws.uniform(0.7, 1.5)
        return cls(midpoint, slope, int(draws.integers(2**32)), **assay)

    def assay(self) -> Assay:
        noise = np.random.default_rng(self.seed)

        def one_day(doses: np.ndarray) -> list[float | str]:
            means = self.curve(doses, self.midpoint * noise.lognormal(0, self.day_sd), self.slope)
            readings = noise.normal(means, 0.1 * means if self.is_proportional else SD)
            return [y if y >= self.limit else f"<{self.limit}" for y in readings.tolist()]

        return one_day


class Outcome(NamedTuple):
    wells: int
    rounds: int
    censored: int
    covered: bool
    """Whether the last interval holds the true midpoint."""
    error: float
    """Of the last estimate's logarithm."""
    met: bool


def ladder_round(study: tal.Study, assay: Assay) -> None:
    study.add({"dose": LADDER, "response": assay(LADDER)}, again=True)


def suggested_round(study: tal.Study, assay: Assay) -> None:
    runs = study.suggest(WELLS, sheet=study.folder / f"{len(study.runs)}.csv").runs
    doses = np.array([run.settings["dose"] for run in runs])
    study.tell({"id": [run.id for run in runs], "response": assay(doses)})


def campaign(
    bench: Bench, sections: dict[str, Any], one_round: Callable[[tal.Study, Assay], None]
) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        study, assay = tal.Study.create(Path(folder, "assay"), **sections), bench.assay()
        for _ in range(MOST_ROUNDS):
            one_round(study, assay)
            if (status := study.status()).goal_met:
                break
    (last,), wells = status.progress, sum(status.counts.values())
    return Outcome(
        wells,
        wells // WELLS,
        status.counts.get("censored", 0),
        last.low <= bench.midpoint <= last.high,
        math.log(abs(last.estimate or math.nan) / bench.midpoint),
        bool(status.goal_met),
    )


def guessing(ic50: float, round_sd: float | None) -> dict[str, Any]:
    return {
        "model": {"curve": "ic50"},
        "parameters": {"E0": 100, "Einf": 0, "IC50": ic50, "slope": 1},
        "settings": {"dose": LADDER},
        "round": {"controls": [{"dose": 0, "runs": 2}], "sd": round_sd},
        "goal": {"aim": "IC50 within 1.15-fold"},
    }


def summary(label: str, own: list[Outcome], ladder: list[Outcome]) -> Row:
    wells, rival = (np.array([each.wells for each in arm]) for arm in (own, ladder))
    ratio = wells.mean() / rival.mean()
    return {
        "guess over truth": label,
        "campaigns": len(own),
        "study wells": wells.mean(),
        "study stderr": sem(wells),
        "ladder wells": rival.mean(),
        "ladder stderr": sem(rival),
        "saving": 1 - ratio,
        "saving stderr": sem(wells - ratio * rival) / rival.mean(),
        "study coverage": float(np.mean([each.covered for each in own])),
        "ladder coverage": float(np.mean([each.covered for each in ladder])),
        "unfinished": sum(not each.met for each in (*own, *ladder)),
    }


def draw(rows: list[Row], own: list[Outcome], ladder: list[Outcome]) -> Figure:
    figure = Figure(figsize=(8, 3))
    left, right = figure.subplots(1, 2)
    for name, outcomes, colour in (("ladder", ladder, GREY), ("study", own, BLUE)):
        means, errors = ([row[f"{name} {key}"] for row in rows] for key in ("wells", "stderr"))
        left.errorbar(GUESS_ERRORS, means, errors, color=colour, marker="o", label=name)
        right.ecdf([each.wells for each in outcomes], color=colour, label=name)
    left.set(xscale="log", xlabel="guessed IC50 over true IC50", ylabel="mean wells")
    left.set(title="Wells to reach 1.15-fold, with standard errors", ylim=(0, None))
    right.set(title=f"All {len(own)} compounds", xlabel="wells", ylabel="share finished")
    right.set_xlim(left=0)
    right.legend(loc="lower right")
    return figure


def main() -> None:
    arguments = parser(__doc__, replicates=40)
    arguments.add_argument("--round-sd", type=float, help="the sd between rounds, if it is stated")
    options = arguments.parse_args()
    if options.device != "cpu":
        raise SystemExit("A study runs on the CPU; leave out --device.")
    draws = np.random.default_rng(options.seed)
    rows: list[Row] = []
    own: list[Outcome] = []
    ladder: list[Outcome] = []
    for error in tqdm(GUESS_ERRORS, disable=None):
        for _ in range(options.replicates):
            bench = Bench.drawn(draws)
            sections = guessing(error * bench.midpoint, options.round_sd)
            own.append(campaign(bench, sections, suggested_round))
            ladder.append(campaign(bench, sections, ladder_round))
        latest = slice(-options.replicates, None)
        rows.append(summary(f"{error:g}", own[latest], ladder[latest]))
    figure = draw(rows, own, ladder)
    rows.append(summary("all", own, ladder))
    print_table(rows)
    save(options.output, "campaigns", rows, figure)


if __name__ == "__main__":
    main()
