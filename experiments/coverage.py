"""How often the interval holds the truth once a study says that a goal of 1.3-fold is met.

Whole campaigns in rounds of 16, with a study's defaults, on an IC50 and on a typed formula. The
truth may shift from day to day, readings may be below a limit, and noise may grow with the signal.
The cases take turns, and the table is saved after every tenth turn, so the run can be cut short.
"""

from itertools import product
from typing import Any

import numpy as np
from scipy.stats import sem
from tqdm import trange

from experiments.campaigns import LADDER, Bench, Outcome, campaign, inhibition, suggested_round
from experiments.common import Row, parser, print_table, save

CASES: dict[str, dict[str, Any]] = {
    "clean": {},
    "days differ by 0.1": {"day_sd": 0.1},
    "days differ by 0.2": {"day_sd": 0.2},
    "censored": {"limit": 15},
    "10% noise": {"is_proportional": True},
    "all three": {"day_sd": 0.2, "limit": 15, "is_proportional": True},
}


def uptake(doses: np.ndarray, midpoint: float, slope: float) -> np.ndarray:
    return -100 * np.expm1(-doses / midpoint)


STUDIES = {
    "IC50": (
        inhibition,
        {
            "model": {"curve": "ic50"},
            "parameters": {"E0": 100, "Einf": 0, "IC50": "0.01 to 50"},
            "settings": {"dose": LADDER},
            "round": {"controls": [{"dose": 0, "runs": 2}]},
        },
    ),
    "tau": (
        uptake,
        {
            "model": {"formula": "response ~ top*(1 - exp(-dose/tau))"},
            "parameters": {"top": 100, "tau": "0.01 to 50"},
            "settings": {"dose": LADDER[2:]},
        },
    ),
}


def outcome(target: str, case: str, seed: list[int]) -> Outcome:
    curve, sections = STUDIES[target]
    bench = Bench.drawn(np.random.default_rng(seed), curve=curve, **CASES[case])
    goal = {"goal": {"aim": f"{target} within 1.3-fold"}}
    return campaign(bench, sections | goal, suggested_round)


def summary(target: str, case: str, outcomes: list[Outcome]) -> Row:
    met = [each for each in outcomes if each.met]
    errors = np.array([each.error for each in met])
    return {
        "target": target,
        "case": case,
        "campaigns": len(outcomes),
        "met": len(met),
        "covered": sum(each.covered for each in met),
        "bias": float(np.expm1(errors.mean())),
        "bias stderr": float(sem(errors)),
        "rounds": float(np.mean([each.rounds for each in outcomes])),
        "censored": float(np.mean([each.censored / each.wells for each in outcomes])),
    }


def main() -> None:
    options = parser(__doc__, replicates=300).parse_args()
    if options.device != "cpu":
        raise SystemExit("A study runs on the CPU; leave out --device.")
    cells: dict[tuple[str, str], list[Outcome]] = {cell: [] for cell in product(STUDIES, CASES)}
    for turn in trange(1, options.replicates + 1, disable=None):
        for place, (cell, outcomes) in enumerate(cells.items()):
            outcomes.append(outcome(*cell, [options.seed, place, turn]))
        if turn % 10 == 0 or turn == options.replicates:
            rows = [summary(*cell, outcomes) for cell, outcomes in cells.items()]
            save(options.output, "coverage", rows)
    print_table(rows)


if __name__ == "__main__":
    main()
