"""Approximate designs to efficiency 0.999999, beside cvxpy, and how they scale to a million points.

torchal's times are for the public call, Jacobians included. cvxpy is handed the model matrix. REX
(R's OptimalDesign) is not installed here, so its times were recorded earlier, with cvxpy's on that
machine: 2.4 s for D and 2.1 s for I.
"""

from functools import partial
from importlib import import_module

import numpy as np
import torch
from torch import Tensor, nn

import torchal as tal
from experiments.benchmarks.quadratics import Quadratic, factorial, quadratic_terms
from experiments.benchmarks.timing import in_new_process, report, timed, use_one_thread
from experiments.common import Row, parser

cvxpy = import_module("cvxpy")  # its annotations leave out its own functions

RECORDED_REX_SECONDS = {
    "21^3 grid": {"D": 0.35, "I": 0.44},
    "11^5 grid": {"D": 4.6, "I": 4.9},
    "100,000 normal rows": {"D": 14.3, "I": 17.7},
}


def normal_rows(count: int, inputs: int, seed: int) -> tuple[nn.Module, Tensor]:
    rows = np.random.default_rng(seed).standard_normal((count, inputs))
    return nn.Linear(inputs, 1, bias=False), torch.from_numpy(rows)


def design_for(module: nn.Module, x: Tensor, kind: str) -> tal.OptimalDesign:
    criterion = tal.DOptimal() if kind == "D" else tal.IOptimal()
    model = tal.Model(module, tal.Gaussian(sd=1.0))
    return tal.optimal_design(model, tal.Points(x), criterion, tolerance=1e-6)


def with_cvxpy(terms: np.ndarray, kind: str) -> float:
    """The criterion at the weights that SCS finds, with its default accuracy."""
    count, size = terms.shape
    weights = cvxpy.Variable(count, nonneg=True)
    # One column for each candidate's ff' avoids the count x count matrix of diag(weights).
    products = np.einsum("ki,kj->ijk", terms, terms).reshape(size * size, count)
    information = cvxpy.reshape(products @ weights, (size, size), order="C")
    moments = terms.T @ terms / count
    if kind == "D":
        loss = -cvxpy.log_det(information)
    else:
        loss = cvxpy.matrix_frac(np.linalg.cholesky(moments), information)
    cvxpy.Problem(cvxpy.Minimize(loss), [cvxpy.sum(weights) == 1]).solve(solver=cvxpy.SCS)
    shares = np.maximum(weights.value, 0)
    found = terms.T @ (terms * shares[:, None]) / shares.sum()
    return float(
        np.linalg.slogdet(found)[1] if kind == "D" else np.trace(np.linalg.solve(found, moments))
    )


def scaling(count: int, kind: str, seed: int) -> tuple[float, float]:
    seconds, design = timed(partial(design_for, *normal_rows(count, 20, seed), kind), repeats=2)
    return seconds, design.efficiency


def main() -> None:
    options = parser(__doc__).parse_args()
    use_one_thread()
    problems = {
        "21^3 grid": (Quadratic(3), factorial(21, 3)),
        "11^5 grid": (Quadratic(5), factorial(11, 5)),
        "100,000 normal rows": normal_rows(100_000, 30, options.seed),
    }
    rows: list[Row] = []
    for name, (module, x) in problems.items():
        for kind, rex in RECORDED_REX_SECONDS[name].items():
            job = partial(design_for, module.to(options.device), x, kind)
            seconds, design = timed(job, repeats=3 if len(x) > 10_000 else 10)
            row = {"problem": name, "criterion": kind, "seconds": seconds}
            row |= {"shortfall": 1 - design.efficiency, "value": f"{design.value:.6f}"}
            row |= {"recorded_rex_seconds": rex, "times_rex": rex / seconds}
            if len(x) < 10_000:
                peer, value = timed(
                    partial(with_cvxpy, quadratic_terms(x).numpy(), kind), repeats=2
                )
                row |= {"cvxpy_seconds": peer, "cvxpy_value": f"{value:.6f}"}
                row |= {"times_cvxpy": peer / seconds}
            rows.append(row)
    for count in (100_000, 1_000_000):
        for kind in "DI":
            (seconds, efficiency), megabytes = in_new_process(scaling, count, kind, options.seed)
            row = {"problem": f"{count:,} rows, 20 parameters", "criterion": kind}
            rows.append(
                row | {"seconds": seconds, "shortfall": 1 - efficiency, "peak_mb": megabytes}
            )
    report(options.output, "approximate_designs", rows)


if __name__ == "__main__":
    main()
