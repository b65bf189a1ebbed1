"""`tal.risk` beside loops over torch's L-BFGS and SciPy, on one thread.

The modules are defined here, so nothing in the library can know them. Each peer is handed, free of
charge, the data and the starts that `tal.risk` draws for the same replicate.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats
import torch
from torch import Tensor, nn

import torchal as tal
from experiments import common
from experiments.benchmarks.timing import in_new_process, report, timed, use_one_thread
from experiments.paper import problems

SD, PRIOR_SD = problems.PERCEPTRON_SD, 10.0
CUBIC_POPULATION, CUBIC_PILOT, CUBIC_BUDGET = scipy.stats.beta(2, 3), 28, 200


def perceptron() -> nn.Module:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(1, 3), nn.Sigmoid(), nn.Linear(3, 1, bias=False)).double()


class Cubic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(torch.cat([x, x**2, x**3], dim=1))


def by_levenberg_marquardt(x: Tensor, y: Tensor, start: Tensor) -> float:
    inputs, targets, prior = x.numpy(), y.numpy(), np.eye(9) / PRIOR_SD

    def residuals(theta: np.ndarray) -> np.ndarray:
        outputs = scipy.special.expit(inputs * theta[:3] + theta[3:6]) @ theta[6:]
        return np.concatenate([(outputs - targets) / SD, theta / PRIOR_SD])

    def jacobian(theta: np.ndarray) -> np.ndarray:
        hidden = scipy.special.expit(inputs * theta[:3] + theta[3:6])
        slope = hidden * (1 - hidden) * theta[6:]
        return np.vstack([np.hstack([slope * inputs, slope, hidden]) / SD, prior])

    return scipy.optimize.least_squares(residuals, start.numpy(), jacobian, method="lm").cost


def by_torch_lbfgs(x: Tensor, y: Tensor, start: Tensor) -> float:
    module = perceptron()
    nn.utils.vector_to_parameters(start.clone(), module.parameters())
    optimiser = torch.optim.LBFGS(module.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        penalty = sum(parameter.square().sum() for parameter in module.parameters()) / PRIOR_SD**2
        value = (((module(x)[:, 0] - y) / SD).square().sum() + penalty) / 2
        value.backward()
        return value

    optimiser.step(objective)
    return objective().item()


def perceptron_trainer(restarts: int = 3) -> tal.Trainer:
    model = tal.Model(perceptron(), tal.Gaussian(sd=SD), prior_sd=PRIOR_SD)
    return tal.Trainer(model, tal.Passive(), problems.PERCEPTRON_POPULATION, 300, restarts=restarts)


def cubic_trainer() -> tal.Trainer:
    strategy = tal.ALA(problems.UNIT_BINS, CUBIC_PILOT)
    return tal.Trainer(
        tal.Model(Cubic(), tal.Gaussian(sd=0.3)), strategy, CUBIC_POPULATION, CUBIC_BUDGET
    )


def compare(
    case: str, tool: str, seconds: float, replicates: int, ours: float = 0
) -> dict[str, Any]:
    each = 1e3 * seconds / replicates
    row = {"case": case, "tool": tool, "replicates": replicates, "ms_per_replicate": each}
    return row | {"times_slower": each / ours} if ours else row


def perceptron_rows(options: argparse.Namespace) -> Iterator[common.Row]:
    """Searches from the same starts end in different local optima, so their depth is compared."""
    case, seed, count = "perceptron, T=300", options.seed, options.replicates

    def by_torchal(restarts: int) -> tuple[float, list[tal.Result]]:
        trainer, truth = perceptron_trainer(restarts), problems.perceptron
        seconds, _ = timed(lambda: tal.risk(trainer, truth, count, seed, device=options.device))
        return seconds, [tal.simulate(trainer, truth, seed, replicate=r) for r in range(300)]

    seconds, runs = by_torchal(3)
    ours = compare(case, "tal.risk", seconds, count) | {"starts": 4}
    yield ours

    def row(tool: str, starts: int, seconds: float, count: int, optima: list[float]) -> common.Row:
        above = np.array(optima) - [run.fit.objective for run in runs[: len(optima)]]
        return compare(case, tool, seconds, count, ours["ms_per_replicate"]) | {
            "starts": starts,
            "objective_above_ours": float(above.mean()),
            "its_stderr": float(scipy.stats.sem(above)),
        }

    def loop(fit: Callable[[Tensor, Tensor, Tensor], float], count: int) -> list[float]:
        return [min(fit(run.x, run.y, start) for start in run.fit.starts) for run in runs[:count]]

    seconds, deeper = by_torchal(6)
    yield row("tal.risk", 7, seconds, count, [run.fit.objective for run in deeper])
    for tool, fit, shared in (
        ("scipy least_squares(lm)", by_levenberg_marquardt, 300),
        ("torch.optim.LBFGS", by_torch_lbfgs, 30),
    ):
        seconds, optima = timed(partial(loop, fit, shared))
        yield row(tool, 4, seconds, shared, optima)


def cubic_by_scipy(replicates: int, seed: int) -> float:
    """The mean loss of ALA as a NumPy user would write it, with exact bin moments and gradients."""
    generator, powers = np.random.default_rng(seed), np.add.outer(np.arange(4), np.arange(4)) + 1
    bins = 5 * np.diff(np.linspace(0, 1, 6)[:, None, None] ** powers, axis=0) / powers
    population = np.array([CUBIC_POPULATION.moment(k) for k in range(7)])[powers - 1]
    simplex = {"type": "eq", "fun": lambda masses: masses.sum() - 1, "jac": np.ones_like}

    def trace(masses: np.ndarray, cells: np.ndarray) -> tuple[float, np.ndarray]:
        inverse = np.linalg.inv((masses @ cells).reshape(4, 4))
        product = inverse @ cells[-1].reshape(4, 4)
        return product.trace(), -cells @ (product @ inverse).ravel()

    def measure(x: np.ndarray) -> np.ndarray:
        return 3 * x * (2 * x - 1) * (5 * x - 4) + generator.normal(0, 0.3, len(x))

    losses = []
    for _ in range(replicates):
        x = generator.beta(2, 3, CUBIC_BUDGET)
        pilot, pilot_y = np.vander(x[:CUBIC_PILOT], 4, increasing=True), measure(x[:CUBIC_PILOT])
        np.linalg.lstsq(pilot, pilot_y, rcond=None)
        cells = np.concatenate([bins, [pilot.T @ pilot / CUBIC_PILOT]]).reshape(6, 16)
        masses = scipy.optimize.minimize(
            trace,
            np.full(6, 1 / 6),
            (cells,),
            "SLSQP",
            jac=True,
            bounds=[(1e-9, 1)] * 6,
            constraints=simplex,
            tol=1e-9,
        ).x
        switch = max(CUBIC_PILOT, round(masses[-1] * CUBIC_BUDGET))
        chosen = generator.choice(5, CUBIC_BUDGET - switch, p=masses[:-1] / masses[:-1].sum())
        x[switch:] = (chosen + generator.random(len(chosen))) / 5
        y = np.concatenate([pilot_y, measure(x[CUBIC_PILOT:])])
        error = np.linalg.lstsq(np.vander(x, 4, increasing=True), y, rcond=None)[0] - [
            0,
            12,
            -39,
            30,
        ]
        losses.append(error @ population @ error / (2 * 0.3**2))
    return float(np.mean(losses))


def cubic_by_torchal(replicates: int, seed: int, device: str) -> tuple[float, float]:
    def job() -> float:
        return tal.risk(cubic_trainer(), problems.cubic, replicates, seed, device=device).mean

    return timed(job, repeats=2)


def cubic_rows(options: argparse.Namespace) -> Iterator[common.Row]:
    case, rows = "cubic ALA, T=200", []
    for replicates in (10_000, 100_000):
        (seconds, mean), peak = in_new_process(
            cubic_by_torchal, replicates, options.seed, options.device
        )
        rows.append(compare(case, "tal.risk", seconds, replicates))
        yield rows[-1] | {"scaled_risk": 2 * CUBIC_BUDGET * mean, "peak_mb": peak}
    seconds, mean = timed(lambda: cubic_by_scipy(2000, options.seed), repeats=2)
    row = compare(case, "numpy lstsq + scipy SLSQP", seconds, 2000, rows[0]["ms_per_replicate"])
    yield row | {"scaled_risk": 2 * CUBIC_BUDGET * mean}


def main(options: argparse.Namespace) -> None:
    use_one_thread()
    report(options.output, "risk", [*perceptron_rows(options), *cubic_rows(options)])


if __name__ == "__main__":
    main(common.parser(__doc__, replicates=2000).parse_args())
