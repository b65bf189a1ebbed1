"""Does the loop's interval for the error cover, and is it narrower than a random test set's?

Each repeat splits Banking77's embeddings into a pool and held-out rows, and runs the whole loop
with a ridge-regression head. The truth is the final head's error on the held-out rows. The rival
is Wilson's interval from as many of those rows as the loop had test labels.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import scipy.stats
import torch
from torch import Tensor, nn

import torchal as tal
from experiments import common
from experiments.labelling.margin import margin

CLASSES, POOL, GIVEN, ROUNDS = 77, 3000, 154, 4


@dataclass(frozen=True)
class Case:
    name: str
    budget: int
    test: float = 0.2
    wrong: float = 0.0
    """The share of the labels that are random."""
    until: float | None = None


CASES = (
    Case("120 test labels", 600),
    Case("40 test labels", 200),
    Case("120 test labels, 20% wrong labels", 600, wrong=0.2),
    Case("stopped by until=0.25", 1000, until=0.25),
)


def ridge(head: nn.Linear, x: Tensor, y: Tensor) -> nn.Linear:
    targets = nn.functional.one_hot(y, CLASSES).to(x)
    head.weight.data = torch.linalg.solve(x.T @ x + 0.3 * torch.eye(x.shape[1]), x.T @ targets).T
    return head


def repeat(case: Case, x: Tensor, y: Tensor, seed: int, by_select: bool) -> list[float]:
    """The truth, then the loop's estimate and limits, then the random test set's."""
    generator = torch.Generator().manual_seed(seed)
    guesses = torch.randint(CLASSES, y.shape, generator=generator)
    y = guesses.where(torch.rand(len(y), generator=generator) < case.wrong, y)
    order = torch.randperm(len(y), generator=generator)
    pool, held = order[:POOL], order[POOL:]
    trainer = tal.Trainer(
        tal.Model(nn.Linear(x.shape[1], CLASSES, bias=False), tal.Categorical()),
        None if by_select else margin,
        tal.Pool(x[pool]),
        case.budget,
        batch=case.budget // ROUNDS,
        until=case.until,
        train=ridge,
        test=case.test,
    )
    given = torch.arange(GIVEN), y[pool[:GIVEN]]
    result = trainer.run(lambda indices: y[pool[indices]], seed, given=given, progress=False)
    assert isinstance(result, tal.PoolResult)
    assert result.test is not None
    wrong, test = (result.fit.predict(x[held]).argmax(1) != y[held]).numpy(), result.test
    sample = wrong[: len(test.indices)]
    rival = scipy.stats.binomtest(int(sample.sum()), len(sample)).proportion_ci(0.95, "wilson")
    return [wrong.mean(), test.estimate, test.low, test.high, sample.mean(), *rival]


def main(options: argparse.Namespace) -> None:
    stored = np.load(common.reference_data("pools", "banking77.npz"))
    x, y = torch.from_numpy(stored["x"]).float() / 500, torch.from_numpy(stored["y"]).long()
    seeds, table = range(options.seed, options.seed + options.replicates), []
    for case in CASES[: options.cases]:
        truth, *found = np.array([repeat(case, x, y, seed, options.select) for seed in seeds]).T
        for name, (estimate, low, high) in {"torchal": found[:3], "random": found[3:]}.items():
            table.append(
                {
                    "case": case.name,
                    "sample": name,
                    "error": truth.mean(),
                    "bias": (estimate - truth).mean(),
                    "rms miss": np.sqrt(np.mean((estimate - truth) ** 2)),
                    "coverage": ((low <= truth) & (truth <= high)).mean(),
                    "width": (high - low).mean(),
                }
            )
    common.print_table(table)
    common.save(options.output, "error_estimate" + "_select" * options.select, table)


if __name__ == "__main__":
    parser = common.parser(__doc__, replicates=200)
    parser.add_argument("--select", action="store_true", help="pick by select, not by margin")
    parser.add_argument("--cases", type=int, help="run only so many of the cases")
    main(parser.parse_args())
