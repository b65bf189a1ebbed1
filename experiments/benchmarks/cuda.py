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
    name: str
    prepare: Callable[[Run], Job]
    size: int
    cpu_size: int
    """Smaller where the CPU works through equal chunks, so that its time is proportional."""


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
def measure(prepare: Callable[[Run], Job], run: Run) -> tuple[float, float]:
    return timed(prepare(run))


def main(options: argparse.Namespace) -> None:
    device, seed = options.device, options.seed
    gpu = torch.cuda.get_device_name(device)
    table: list[common.Row] = []
    for name, prepare, size, cpu_size in CASES:
        measure(prepare, Run(size // 2000 + 20, device, seed))  # loads the kernels
        gpu_seconds, gpu_answer = measure(prepare, Run(size, device, seed))
        cpu_seconds, cpu_answer = measure(prepare, Run(cpu_size, "cpu", seed))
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
                "gpu": gpu,
                "cpu_threads": torch.get_num_threads(),
            }
        )
        print(f"{name}: {table[-1]['speedup']:.1f}x", flush=True)
    report(options.output, "cuda", table)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.set_defaults(device="cuda")
    main(parser.parse_args())
