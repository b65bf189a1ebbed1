"""`tal.fit` beside SciPy's `curve_fit` and `torch.optim.LBFGS`, on one thread.

Each time for `tal.fit` includes its checks of the module, its restarts and its standard errors.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

import torchal as tal
from experiments.benchmarks.timing import in_new_process, report, timed, use_one_thread
from experiments.common import Row, parser, reference_data
from experiments.nist import NONLINEAR, Curve, Regression, correct_digits, read_problem

Fitter = Callable[[Curve, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Takes a curve, x, (n, k), y and a start, and returns the estimates."""

MANY_ROWS = 1_000_000


def by_torchal(curve: Curve, x: np.ndarray, y: np.ndarray, start: np.ndarray) -> np.ndarray:
    fit = tal.fit(tal.Model(Regression(curve, start), tal.Gaussian()), x, y)
    assert fit.stderr["b"].isfinite().all()
    return fit.parameters["b"].numpy()


def by_curve_fit(curve: Curve, x: np.ndarray, y: np.ndarray, start: np.ndarray) -> np.ndarray:
    return scipy.optimize.curve_fit(lambda x, *b: curve(b, *x), x.T, y, start)[0]


def by_stock_lbfgs(curve: Curve, x: np.ndarray, y: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Its best settings: strong Wolfe, zero tolerances, and parameters scaled by their start."""
    inputs, target, units = torch.tensor(x).unbind(1), torch.tensor(y), torch.tensor(start)
    scaled = torch.ones_like(units, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [scaled], max_iter=500, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimiser.zero_grad()
        loss = (curve(scaled * units, *inputs) - target).square().sum()
        loss.backward()
        return loss

    with warnings.catch_warnings(action="ignore"):
        optimiser.step(closure)
    return (scaled * units).detach().numpy()


def saturation(b: Any, x: Any) -> Any:
    return b[0] * x / (b[1] + x)


def spectrum(b: Any, x: Any) -> Any:
    """Gaussian peaks on a decaying, sloping background, in NumPy or in torch."""
    exp = torch.exp if isinstance(x, Tensor) else np.exp
    peaks = (b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in range(4, len(b), 3))
    return sum(peaks, b[0] + b[1] * x + b[2] * exp(-b[3] * x))


def small_fit(seed: int) -> list[Row]:
    x = np.tile([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    y = saturation([212, 0.064], x) + np.random.default_rng(seed).normal(0, 10, len(x))
    problem = saturation, x[:, None], y, np.array([200, 0.1])
    rows: list[Row] = []
    fitters = {"tal.fit": by_torchal, "curve_fit": by_curve_fit, "stock L-BFGS": by_stock_lbfgs}
    for name, fitter in fitters.items():
        seconds, estimates = timed(partial(fitter, *problem), repeats=20)
        rss = float(np.square(saturation(estimates, x) - y).sum())
        rows.append({"task": "12 rows, 2 parameters", "by": name, "seconds": seconds, "rss": rss})
    return rows


def nist() -> list[Row]:
    problems = {name: read_problem(reference_data("nist"), name) for name in NONLINEAR}

    def digits(fitter: Fitter) -> list[float]:
        return [
            correct_digits(fitter(NONLINEAR[name], data.x, data.y, start), data.estimates)
            for name, data in problems.items()
            for start in data.starts
        ]

    rows: list[Row] = []
    for name, fitter in {"tal.fit": by_torchal, "stock L-BFGS": by_stock_lbfgs}.items():
        seconds, found = timed(partial(digits, fitter), repeats=3)
        counts = {f"right to {least} digits": sum(d >= least for d in found) for least in (4, 6)}
        rows.append({"task": "NIST, 54 fits", "by": name, "seconds": seconds, **counts})
    return rows


def large_fit(fitter: Fitter | None, peaks: int, seed: int) -> dict[str, float]:
    """With no fitter, only the data are made, to show what the process holds anyway."""
    generator = np.random.default_rng(seed)
    centres = np.linspace(0, 10, peaks + 2)[1:-1]
    truth = np.array([1, 0.2, 5, 0.8, *(v for centre in centres for v in (3, centre, 1.5 / peaks))])
    x = generator.uniform(0, 10, MANY_ROWS)
    y = spectrum(truth, x) + generator.normal(0, 0.3, MANY_ROWS)
    if fitter is None:
        return {}
    start = truth * 1.1
    start[5::3] = centres + 0.3 / peaks
    seconds, estimates = timed(partial(fitter, spectrum, x[:, None], y, start), repeats=2)
    return {"seconds": seconds, "rss": float(np.square(spectrum(estimates, x) - y).sum())}


def large_fits(seed: int) -> list[Row]:
    _, idle = in_new_process(large_fit, None, 2, seed)
    rows: list[Row] = []
    for peaks in (2, 6):
        for name, fitter in {"tal.fit": by_torchal, "curve_fit": by_curve_fit}.items():
            outcome, megabytes = in_new_process(large_fit, fitter, peaks, seed)
            task = f"{MANY_ROWS:,} rows, {4 + 3 * peaks} parameters"
            rows.append({"task": task, "by": name, **outcome, "added MB": megabytes - idle})
    return rows


def main() -> None:
    options = parser(__doc__).parse_args()
    use_one_thread()
    report(
        options.output, "fitting", [*small_fit(options.seed), *nist(), *large_fits(options.seed)]
    )


if __name__ == "__main__":
    main()
