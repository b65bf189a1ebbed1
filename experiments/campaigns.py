"""Wells needed to know an IC50 within 1.15-fold: a study's rounds against a dilution ladder.

Both get 16 wells a round, two of them untreated, from the same 14 doses, and both stop when
`Study.status` says that the goal is met. The study is given one guess at the IC50, and no range.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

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


class Compound(NamedTuple):
    ic50: float
    slope: float
    seed: int


class Outcome(NamedTuple):
    wells: int
    covered: bool
    """Whether the last interval holds the true IC50."""
    met: bool


Assay = Callable[[np.ndarray], np.ndarray]


def ladder_round(study: tal.Study, assay: Assay) -> None:
    study.add({"dose": LADDER, "response": assay(LADDER)}, again=True)


def suggested_round(study: tal.Study, assay: Assay) -> None:
    runs = study.suggest(WELLS).runs
    doses = np.array([run.settings["dose"] for run in runs])
    study.tell({"id": [run.id for run in runs], "response": assay(doses)})


def campaign(
    compound: Compound, guess: float, one_round: Callable[[tal.Study, Assay], None]
) -> Outcome:
    noise = np.random.default_rng(compound.seed)

    def assay(doses: np.ndarray) -> np.ndarray:
        return noise.normal(100 / (1 + (doses / compound.ic50) ** compound.slope), SD)

    with tempfile.TemporaryDirectory() as folder:
        study = tal.Study.create(
            Path(folder, "assay"),
            model={"curve": "ic50"},
            parameters={"E0": 100, "Einf": 0, "IC50": guess, "slope": 1},
            settings={"dose": LADDER},
            round={"controls": [{"dose": 0, "runs": 2}]},
            goal={"aim": "IC50 within 1.15-fold"},
        )
        for _ in range(MOST_ROUNDS):
            one_round(study, assay)
            if (status := study.status()).goal_met:
                break
        interval = study.fit().intervals()["IC50"]
    covered = bool(interval.low <= compound.ic50 <= interval.high)
    return Outcome(status.counts["done"], covered, bool(status.goal_met))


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
    options = parser(__doc__, replicates=40).parse_args()
    if options.device != "cpu":
        raise SystemExit("A study runs on the CPU; leave out --device.")
    draws = np.random.default_rng(options.seed)
    rows: list[Row] = []
    own: list[Outcome] = []
    ladder: list[Outcome] = []
    for error in tqdm(GUESS_ERRORS, disable=None):
        for _ in range(options.replicates):
            ic50, slope = 0.05 * 100 ** draws.random(), draws.uniform(0.7, 1.5)
            compound = Compound(ic50, slope, int(draws.integers(2**32)))
            own.append(campaign(compound, error * ic50, suggested_round))
            ladder.append(campaign(compound, error * ic50, ladder_round))
        latest = slice(-options.replicates, None)
        rows.append(summary(f"{error:g}", own[latest], ladder[latest]))
    figure = draw(rows, own, ladder)
    rows.append(summary("all", own, ladder))
    print_table(rows)
    save(options.output, "campaigns", rows, figure)


if __name__ == "__main__":
    main()
