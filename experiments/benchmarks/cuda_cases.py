"""One call on a GPU and on all the cores of its machine's CPU. `cuda` runs this for each case."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import scipy.stats
import torch
from torch import Tensor, nn

import torchal as tal
from experiments.paper import problems
from experiments.pools.networks import perceptron

Job = Callable[[], float]
"""Does the timed work, and returns a number by which to compare the devices' answers."""


class Run(NamedTuple):
    size: int
    device: str
    seed: int

    def rows(self, inputs: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        rows = torch.randn(self.size, inputs, generator=generator, dtype=torch.float64)
        return rows.to(self.device)

    def model(self, build: Callable[[], nn.Module]) -> tal.Model:
        torch.manual_seed(self.seed)
        return tal.Model(build().to(self.device), tal.Gaussian(sd=1))

    def scaled_risk(self, trainer: tal.Trainer, truth: Callable[[Tensor], Tensor]) -> float:
        risk = tal.risk(trainer, truth, self.size, self.seed, device=self.device, progress=False)
        return 2 * trainer.budget * risk.mean


class Case(NamedTuple):
    prepare: Callable[[Run], Job]
    unit: str
    least: int
    """The size at which the devices' answers are compared."""
    most: int


def perceptron_risk(run: Run) -> Job:
    model, strategy = problems.perceptron_model(10), tal.ALA(problems.PERCEPTRON_BINS, pilot=69)
    trainer = tal.Trainer(model, strategy, problems.PERCEPTRON_POPULATION, budget=300)
    return lambda: run.scaled_risk(trainer, problems.perceptron)


def cubic_risk(strategy: tal.Strategy, run: Run) -> Job:
    trainer = tal.Trainer(problems.CUBIC, strategy, scipy.stats.beta(2, 3), budget=200)
    return lambda: run.scaled_risk(trainer, problems.cubic)


def fit(run: Run) -> Job:
    model, (x, noise) = run.model(lambda: tal.SigmoidPerceptron(3)), run.rows(2).T
    return lambda: tal.fit(model, x, problems.perceptron(x) + noise / 10).objective


def fisher(run: Run) -> Job:
    model = run.model(lambda: nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 1)))
    x = run.rows(8)
    return lambda: float(tal.fisher(model, x).trace())


def optimal_design(run: Run) -> Job:
    model, space = run.model(lambda: nn.Linear(19, 1)), tal.Points(run.rows(19))
    return lambda: tal.optimal_design(model, space, tal.DOptimal()).value


def exact_design(run: Run) -> Job:
    model, space = run.model(lambda: nn.Linear(19, 1)), tal.Points(run.rows(19))
    return lambda: tal.exact_design(model, space, tal.DOptimal(), n=40).value


def fit_many(run: Run) -> Job:
    curve = tal.Formula("low + (high - low)/(1 + exp(rate*(mid - x)))", _SIGMOID)
    model, x = tal.Model(curve.to(run.device), tal.Gaussian()), torch.linspace(0, 10, 48)
    y = 1 + 9 * torch.sigmoid(1.2 * (x - 5)).to(run.device) + 0.4 * run.rows(48)
    return lambda: float(tal.fit_many(model, x, y).stderr["mid"].mean())


def select(run: Run) -> Job:
    """256 picks. Rounding may change which, so the answer is their mean distance from 0."""
    model, pool = run.model(lambda: perceptron(10, 512, 1)), run.rows(10).float()
    return lambda: float(pool[tal.select(model, pool, 256).indices].norm(dim=1).mean())


_SIGMOID = {"low": 0.5, "high": 8.0, "mid": 4.0, "rate": 0.7}
_REPLICATES = "replicates", 100, 100_000
CASES = {
    "risk-perceptron": Case(perceptron_risk, *_REPLICATES),
    "select-million": Case(select, "rows", 1000, 1_000_000),
    "fit-many": Case(fit_many, "curves", 1000, 1_000_000),
    "risk-cubic-ala": Case(partial(cubic_risk, tal.ALA(problems.UNIT_BINS)), *_REPLICATES),
    "risk-cubic-auto": Case(partial(cubic_risk, tal.Auto()), *_REPLICATES),
    "fit": Case(fit, "rows", 1000, 1_000_000),
    "fisher": Case(fisher, "rows", 1000, 1_000_000),
    "optimal-design": Case(optimal_design, "candidates", 1000, 1_000_000),
    "exact-design": Case(exact_design, "candidates", 100, 10_000),
}


def timed(case: Case, run: Run) -> tuple[float, float]:
    """The seconds and the answer. Reading the answer waits for the device."""
    job, began = case.prepare(run), time.perf_counter()
    answer = job()
    return time.perf_counter() - began, answer


def ladder(case: Case, run: Run, end: float) -> dict[int, float]:
    """The seconds at sizes in steps of ten, while the next is likely to finish before the `end`."""
    times = {run.size: timed(case, run)[0]}
    seconds, growth = times[run.size], 3.0
    while run.size < case.most and time.monotonic() + growth * seconds < end:
        run = run._replace(size=10 * run.size)
        times[run.size] = timed(case, run)[0]
        seconds, growth = times[run.size], min(3 * times[run.size] / seconds, 10)
    print(f"Seconds on {run.device}, by {case.unit}: {times}")
    return times


def main(name: str, device: str, seed: str, seconds: str, output: str) -> None:
    case, began = CASES[name], time.monotonic()
    label = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    row: dict[str, Any] = {"case": name, "unit": case.unit, "gpu": label}
    row |= {"torch": torch.__version__, "cpu threads": torch.get_num_threads()}
    ladders = []
    for side, place, share in ("gpu", device, 0.5), ("cpu", "cpu", 0.8):
        run = Run(case.least, place, int(seed))
        row[f"{side} first call"], row[f"{side} answer"] = timed(case, run)
        ladders.append(times := ladder(case, run, began + share * float(seconds)))
        row |= {f"{side} size": max(times), f"{side} seconds": times[max(times)]}
        Path(output).write_text(json.dumps(row))  # kept, should the other side run out of time
    (gpu, cpu), shared = ladders, min(map(max, ladders))
    row["speedup at the smaller size"] = speedup = cpu[shared] / gpu[shared]
    row["ratio of rates"] = max(gpu) / gpu[max(gpu)] / (max(cpu) / cpu[max(cpu)])
    Path(output).write_text(json.dumps(row))
    print(
        f"{max(gpu):,} {case.unit} in {gpu[max(gpu)]:.3g} s; {speedup:.3g} times as fast as the "
        f"CPU at {shared:,}; answers {row['gpu answer']:.6g} and {row['cpu answer']:.6g}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
