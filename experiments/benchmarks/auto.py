"""What a replicate of `Auto` and of `Sequential` costs in `tal.risk`, beside one of `ALA`."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import scipy.stats

import torchal as tal
from experiments import common, departures
from experiments.benchmarks.timing import report, timed, use_one_thread
from experiments.paper import problems


def settings() -> Iterator[tuple[str, departures.Case, tal.Bins, int]]:
    """Each problem, ALA's bins for it, and how many replicates to time."""
    unit, cases = tal.Box([0.0], [1.0]), departures.cases()
    cubic = departures.Case(problems.CUBIC, scipy.stats.beta(5, 4), problems.cubic, unit)
    yield "Cubic", cubic, problems.UNIT_BINS, 5000
    yield "Cubic", cubic._replace(budget=2000), problems.UNIT_BINS, 500
    yield "Logistic", cases["Logistic; a wave"], problems.UNIT_BINS, 1000
    yield "Three inputs", cases["Three inputs; a product"], tal.Bins([0] * 3, [1] * 3, 2), 1000
    for prior_sd in (10.0, None):
        model = problems.perceptron_model(prior_sd)
        case = departures.Case(model, problems.PERCEPTRON_POPULATION, problems.perceptron)
        yield f"Perceptron, prior_sd={prior_sd}", case, problems.PERCEPTRON_BINS, 100


def main(options: argparse.Namespace) -> None:
    use_one_thread()
    rows = []
    for name, case, bins, replicates in settings():
        row: dict[str, Any] = {"problem": name, "budget": case.budget}
        strategies = {"ala": tal.ALA(bins), "auto": tal.Auto(case.space)}
        if name == "Cubic":
            strategies["sequential"] = tal.Sequential(tal.Box([0.0], [1.0]), tal.IOptimal())
        for key, strategy in strategies.items():
            trainer = tal.Trainer(case.model, strategy, case.population, case.budget)
            job = partial(tal.risk, trainer, case.truth, replicates, options.seed, progress=False)
            row[f"{key}_ms"] = 1000 * timed(partial(job, device=options.device), 2)[0] / replicates
        rows.append({**row, "auto_over_ala": row["auto_ms"] / row["ala_ms"]})
    report(options.output, "auto", rows)


if __name__ == "__main__":
    main(common.parser(__doc__).parse_args())
