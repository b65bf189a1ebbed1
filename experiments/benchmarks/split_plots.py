"""Split-plot plans for a full quadratic on the 3^k grid, beside pyoptex with five times as long.

Every plan is scored here, with a variance ratio of 1: det(M)^(1/d) for D, where larger is better,
and tr(L M^-1) for I, where smaller is. See `exact_designs` for how to install pyoptex.
"""

import os
import sys
import time

import torch
from torch import Tensor

import torchal as tal
from experiments.benchmarks.exact_designs import PEERS, peer_plan
from experiments.benchmarks.quadratics import Quadratic, factorial, quadratic_terms
from experiments.benchmarks.timing import report, use_one_thread
from experiments.common import Row, parser

SHAPES = ((1, 2, 6, 4), (2, 2, 8, 4), (2, 3, 12, 4), (2, 4, 8, 8))
"""Shared factors, other factors, groups, and runs in each."""


def quality(plan: Tensor, size: int, kind: str) -> float:
    terms, grid = quadratic_terms(plan), quadratic_terms(factorial(3, plan.shape[1]))
    group = torch.arange(len(plan)) // size
    covariance = torch.eye(len(plan), dtype=torch.float64) + (group[:, None] == group)
    information = terms.T @ torch.linalg.solve(covariance, terms) / len(plan)
    if kind == "D":
        return float((information.logdet() / len(information)).exp())
    return float(torch.linalg.solve(information, grid.T @ grid / len(grid)).trace())


def own_plan(shape: tuple[int, ...], kind: str, seed: int) -> tuple[Tensor, float]:
    shared, others, groups, size = shape
    model = tal.Model(Quadratic(shared + others), tal.Gaussian(sd=1.0))
    space = tal.Grid({f"x{i}": [-1, 0, 1] for i in range(shared + others)})
    criterion = tal.DOptimal() if kind == "D" else tal.IOptimal()
    began = time.process_time()
    plan = tal.exact_design(
        model, space, criterion, groups=[size] * groups, shared=range(shared), seed=seed
    )
    return plan.points, time.process_time() - began


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--pyoptex", default=os.environ.get("TORCHAL_PYOPTEX_PYTHON", sys.executable)
    )
    chosen = options.parse_args()
    use_one_thread()
    rows: list[Row] = []
    for shape in SHAPES:
        for kind in "DI":
            plan, seconds = own_plan(shape, kind, chosen.seed)
            script = PEERS / "pyoptex_split_plot.py"
            theirs = peer_plan([chosen.pyoptex, script, *shape, kind, 5 * seconds, chosen.seed])
            row = {"problem": "{} + {} factors, {} groups of {}".format(*shape), "criterion": kind}
            ours, peers = (f"{quality(each, shape[3], kind):.6f}" for each in (plan, theirs))
            rows.append(row | {"seconds": seconds, "torchal": ours, "pyoptex": peers})
    report(chosen.output, "split_plots", rows)


if __name__ == "__main__":
    main()
