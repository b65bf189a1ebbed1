"""How often the interval holds the truth once a study says that a goal of 1.3-fold is met.

Whole campaigns in rounds of 16, with a study's defaults, on an IC50 and on a typed formula. The
truth may shift from day to day, readings may be below a limit, and noise may grow with the signal.
"""

from typing import Any

import numpy as np
from tqdm import tqdm

from experiments.campaigns import LADDER, Bench, campaign, inhibition, suggested_round
from experiments.common import Row, parser, print_table, save

CASES: dict[str, dict[str, Any]] = {
    "clean": {},
    "days differ by 0.1": {"day_sd": 0.1},
    "days differ by 0.2": {"day_sd": 0.2},
    "censored": {"limit": 15},
    "10% noise": {"is_proportional": True},
    "all three": {"day_sd": 0.2, "limit": 15, "is_proportional": True},
}


def saturation(doses: np.ndarray, midpoint: float, slope: float) -> np.ndarray:
    return 100 * doses / (midpoint + doses)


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
    "K": (
        saturation,
        {
            "model": {"formula": "response ~ Vm*dose/(K + dose)"},
            "parameters": {"Vm": 100, "K": "0.01 to 50"},
            "settings": {"dose": LADDER[2:]},
        },
    ),
}


def measured(target: str, case: str, count: int, seed: int) -> Row:
    draws, (curve, sections) = np.random.default_rng(seed), STUDIES[target]
    sections = sections | {"goal": {"aim": f"{target} within 1.3-fold"}}
    benches = [Bench.drawn(draws, curve=curve, **CASES[case]) for _ in range(count)]
    outcomes = [campaign(bench, sections, suggested_round) for bench in benches]
    met = [each for each in outcomes if each.met]
    errors = np.array([each.error for each in met])
    return {
        "target": target,
        "case": case,
        "campaigns": count,
        "met": len(met),
        "covered": sum(each.covered for each in met),
        "bias": float(np.expm1(errors.mean())),
        "bias stderr": float(errors.std() / len(errors) ** 0.5),
        "rounds": float(np.mean([each.rounds for each in outcomes])),
        "censored": float(np.mean([each.censored / each.wells for each in outcomes])),
    }


def main() -> None:
    options = parser(__doc__, replicates=300).parse_args()
    if options.device != "cpu":
        raise SystemExit("A study runs on the CPU; leave out --device.")
    cells = [(target, case) for target in STUDIES for case in CASES]
    rows = [
        measured(target, case, options.replicates, len(cells) * options.seed + place)
        for place, (target, case) in enumerate(tqdm(cells, disable=None))
    ]
    print_table(rows)
    save(options.output, "coverage", rows)


if __name__ == "__main__":
    main()
