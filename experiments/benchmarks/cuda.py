"""The same calls on a GPU and on all the cores of the same machine's CPU."""

import argparse
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import scipy.stats
import torch
from torch import Tensor, nn

import torchal as tal
from experiments import common
from experiments.benchmarks.timing import report, timed
from experiments.paper import problems

Job = Callable[[], float]
"""Does the timed work, and returns a number by which to compare the devices' answers."""


class Case(NamedTuple):
    name: str
    prepare: Callable[[int, str], Job]
    size: int
    cpu_size: int
    """Smaller where the CPU works through equal chunks, so that its time is proportional."""


def rows(count: int, inputs: int, device: str) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, inputs, generator=generator, dtype=torch.float64).to(device)


def seeded(build: Callable[[], nn.Module], device: str) -> tal.Model:
    torch.manual_seed(0)
    return tal.Model(build().to(device), tal.Gaussian(sd=1))


def perceptron_risk(replicates: int, device: str) -> Job:
    likelihood = tal.Gaussian(sd=problems.PERCEPTRON_SD)
    model = tal.Model(tal.SigmoidPerceptron(3), likelihood, prior_sd=10)
    strategy = tal.ALA(problems.PERCEPTRON_BINS, pilot=69)
    trainer = tal.Trainer(model, strategy, problems.PERCEPTRON_POPULATION, budget=300)
    return lambda: (
        600 * tal.risk(trainer, problems.perceptron, replicates, device=device, progress=False).mean
    )


def cubic_risk(strategy: tal.Strategy, replicates: int, device: str) -> Job:
    trainer = tal.Trainer(problems.CUBIC, strategy, scipy.stats.beta(2, 3), budget=200)
    return lambda: (
        400 * tal.risk(trainer, problems.cubic, replicates, device=device, progress=False).mean
    )


def fit(count: int, device: str) -> Job:
    x, noise = rows(count, 2, device).T
    model = seeded(lambda: tal.SigmoidPerceptron(3), device)
    return lambda: tal.fit(model, x, problems.perceptron(x) + noise / 10).objective


def fisher(count: int, device: str) -> Job:
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 1)), device)
    x = rows(count, 8, device)
    return lambda: float(tal.fisher(model, x).trace())


def optimal_design(count: int, device: str) -> Job:
    model, space = seeded(lambda: nn.Linear(19, 1), device), tal.Points(rows(count, 19, device))
    return lambda: tal.optimal_design(model, space, tal.DOptimal()).value


def exact_design(count: int, device: str) -> Job:
    model, space = seeded(lambda: nn.Linear(19, 1), device), tal.Points(rows(count, 19, device))
    return lambda: tal.exact_design(model, space, tal.DOptimal(), n=40).value


CASES = (
    Case("risk: perceptron, ALA, T=300", perceptron_risk, 100_000, 2500),
    Case("risk: perceptron, ALA, T=300", perceptron_risk, 10_000, 2500),
    Case(
        "risk: cubic, ALA, T=200", partial(cubic_risk, tal.ALA(problems.UNIT_BINS)), 100_000, 10_000
    ),
    Case("risk: cubic, Auto, T=200", partial(cubic_risk, tal.Auto()), 100_000, 10_000),
    Case("fit: 9 parameters", fit, 1_000_000, 1_000_000),
    Case("fisher: 201 parameters", fisher, 1_000_000, 1_000_000),
    Case("optimal_design: 20 parameters", optimal_design, 1_000_000, 1_000_000),
    Case("exact_design: 40 runs, 20 parameters", exact_design, 10_000, 10_000),
)


@cache
def measure(prepare: Callable[[int, str], Job], size: int, device: str) -> tuple[float, float]:
    return timed(prepare(size, device))


def main(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device, and torch sees none.")
    table: list[common.Row] = []
    for name, prepare, size, cpu_size in CASES:
        measure(prepare, size // 2000 + 20, "cuda")  # loads the kernels
        gpu_seconds, gpu_answer = measure(prepare, size, "cuda")
        cpu_seconds, cpu_answer = measure(prepare, cpu_size, "cpu")
        table.append(
            {
                "case": name,
                "gpu_size": size,
                "gpu_seconds": gpu_seconds,
                "cpu_size": cpu_size,
                "cpu_seconds": cpu_seconds,
                "speedup": cpu_seconds / cpu_size / (gpu_seconds / size),
                "gpu_answer": gpu_answer,
                "cpu_answer": cpu_answer,
                "gpu": torch.cuda.get_device_name(),
                "cpu_threads": torch.get_num_threads(),
            }
        )
        print(f"{name}: {table[-1]['speedup']:.1f}x", flush=True)
    report(options.output, "cuda", table)


if __name__ == "__main__":
    main(common.parser(__doc__).parse_args())
