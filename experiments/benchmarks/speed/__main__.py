"""Fits in plain torch and in generated code, beside hand-written JAX and C.

`--yardsticks` names a folder with yardstick_c.py, yardstick_jax.py and yardstick_minpack.py, which
are not in the repository; JAX is optional. They get the data and starts that `tal.risk` draws.
Times are the least of a few turns, in CPU seconds on one thread, but wall-clock for two cores.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn

import torchal as tal
from experiments import common
from experiments.benchmarks.features import assays, loops
from experiments.benchmarks.speed.studies import HEADLINE, UNTUNED
from experiments.benchmarks.timing import report, use_one_thread
from torchal.estimation.observations import Observations
from torchal.estimation.solve.pipeline import estimate
from torchal.learning.simulation.oracles import make_world
from torchal.learning.simulation.risk import play
from torchal.models.model import BoundModel

Job = Callable[[], Any]

WAVES: dict[str, tuple[Callable[[Any], Any], float]] = {
    "sin 2x": (lambda x: np.sin(2 * x), 1),
    "sin 3x + x/2": (lambda x: np.sin(3 * x) + x / 2, 1),
    "a bump and a step": (lambda x: np.exp(-8 * (x + 1) ** 2) + np.tanh(5 * (x - 0.7)), 1),
    "sin 2x, inputs 30 times larger": (lambda x: np.sin(2 * x), 30),
}


def under(choice: str, job: Job) -> Any:
    with mock.patch.dict(os.environ, TORCHAL_COMPILE=choice):
        return job()


def both_ways(job: Job, choice: str = "auto") -> dict[str, Job]:
    return {"torch": partial(under, "never", job), "generated": partial(under, choice, job)}


def race(jobs: dict[str, Job], turns: int = 3, clock: Job = time.process_time) -> dict[str, Any]:
    """Each job's least seconds, and its result."""
    best: dict[str, tuple[float, Any]] = {}
    for _ in range(turns):
        for name, job in jobs.items():
            began, result = clock(), job()
            best[name] = min(clock() - began, best.get(name, (np.inf,))[0]), result
    return best


def yardsticks(options: argparse.Namespace) -> Iterator[common.Row]:
    """The fits alone. The objective is the mean of the best of four starts, less the C's."""
    for name, make in HEADLINE.items():
        trainer, truth, count, _ = make()
        setting = trainer.loop.setting
        world = make_world(setting, truth, None, None, None)
        batch = play(trainer.loop, world, options.seed, range(count))
        model, data, starts = setting.model, batch.data, setting.starts(batch)
        arrays = (part.contiguous().numpy() for part in (data.x[..., 0], data.y[..., 0], starts))
        sd = float(model.likelihood.noise_variance(data.y)) ** 0.5
        given = name, *arrays, sd, float(model.prior_precision[0])
        jobs = both_ways(partial(estimate, model, data, starts))
        jobs["C"] = partial(importlib.import_module("yardstick_c").fit, *given, isotropic=True)
        if find_spec("jax"):
            by_hand = importlib.import_module("yardstick_jax").by_hand
            jobs["JAX"] = partial(
                by_hand, *given, isotropic=True, width=8 if name == "curve" else 1
            )
        times = race(jobs, 4)
        for tool, (seconds, found) in times.items():
            values = found.objective.numpy() if hasattr(found, "objective") else found[1].min(1)
            gaps = values - times["C"][1][1].min(1)
            ratios = {f"times_{k}": seconds / times[k][0] for k in ("JAX", "C") if k in times}
            depth = {"objective": gaps.mean(), "stderr": gaps.std() / count**0.5}
            yield {"case": name, "tool": tool, "ms": 1e3 * seconds / count, **ratios, **depth}


def studies(options: argparse.Namespace) -> Iterator[common.Row]:
    """The whole of `tal.risk`, in ms a replicate, and its median loss times twice the budget."""
    for name, make in (HEADLINE | UNTUNED).items():
        study = make()
        times = race(both_ways(partial(study.risk, seed=options.seed)), 2)
        row = {f"{way}_ms": 1e3 * times[way][0] / study.replicates for way in times}
        yield {"case": name, **row, **{f"{way}_risk": times[way][1] for way in times}}


def small_calls(options: argparse.Namespace) -> Iterator[common.Row]:
    """As multiples of the peer's time. A small fit compiles only if it is told to."""
    cases = {
        "10,000 curves, with errors": (assays.many_curves, 10_000, "auto"),
        "Sequential, 200 labels": (loops.sequential, 200, "auto"),
        "ten small fits": (assays.repeated, 30, "always"),
    }
    for name, (make, size, choice) in cases.items():
        (_, ours), (peer, theirs) = make(size, np.random.default_rng(options.seed)).items()
        times = race(both_ways(ours, choice) | {peer: theirs})
        peer_seconds = times.pop(peer)[0]
        ratios = {way: seconds / peer_seconds for way, (seconds, _) in times.items()}
        yield {"case": name, "peer": peer, "peer_ms": 1e3 * peer_seconds, **ratios}


def first_call(name: str, choice: str, cache: str) -> float:
    os.environ["TORCHAL_CACHE"] = cache
    use_one_thread()
    return race({name: partial(under, choice, HEADLINE[name]().risk)}, 1)[name][0]


def first_calls(options: argparse.Namespace) -> Iterator[common.Row]:
    """Seconds for a study in a new process."""
    ways = {"torch": "never", "compiling": "auto", "from_the_cache": "auto"}
    for name, make in HEADLINE.items():
        with (
            tempfile.TemporaryDirectory() as cache,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            task = importlib.import_module(f"{__package__}.__main__").first_call
            times = {way: pool.submit(task, name, ways[way], cache).result() for way in ways}
        yield {"case": name, "replicates": make().replicates, **times}


def two_cores(options: argparse.Namespace) -> Iterator[common.Row]:
    """How many times as fast `tal.risk` is on two threads as on one."""

    def on(threads: int, job: Job) -> None:
        torch.set_num_threads(threads)
        job()
        torch.set_num_threads(1)

    for name, make in HEADLINE.items():
        study, row = make(), dict[str, Any](case=name)
        for way, scale in (("torch", 2), ("generated", 8)):
            job = both_ways(study._replace(replicates=scale * study.replicates).risk)[way]
            times = race({str(n): partial(on, n, job) for n in (1, 2)}, 2, time.perf_counter)
            row[way] = times["1"][0] / times["2"][0]
        yield row


def depth(options: argparse.Namespace, count: int = 150) -> Iterator[common.Row]:
    """The share of a 1-3-1 tanh network's default starts that end within 10% of the best."""
    torch.manual_seed(options.seed)
    modules = [nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1)) for _ in range(count)]
    vectors = [nn.utils.parameters_to_vector(module.parameters()) for module in modules]
    starts, minpack = (
        torch.stack(vectors).detach().double(),
        importlib.import_module("yardstick_minpack"),
    )
    for name, (truth, stretch) in WAVES.items():
        random = np.random.default_rng(options.seed)
        x = random.uniform(-2, 2, (1, 100))
        x, y = stretch * x, random.normal(truth(x), 0.1)
        data = Observations(*(torch.from_numpy(v)[..., None].expand(count, -1, -1) for v in (x, y)))
        model = BoundModel(tal.Model(modules[0], tal.Gaussian(0.1)), data.x[0])
        ours = estimate(model, data, starts[:, None]).objective.numpy()
        theirs = minpack.fit("tanh", x, y, starts[None].numpy(), 0.1, 0, isotropic=True)[1][0]
        deep = 1.1 * min(ours.min(), theirs.min())
        yield {"case": name, "torchal": (ours < deep).mean(), "MINPACK": (theirs < deep).mean()}


PARTS = {p.__name__: p for p in (yardsticks, studies, small_calls, first_calls, two_cores, depth)}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument(
        "--yardsticks", type=Path, help="without it, the parts that need it are left out"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    if options.yardsticks:
        sys.path.append(str(options.yardsticks))
    use_one_thread()
    for name in options.parts:
        if options.yardsticks or name not in ("yardsticks", "depth"):
            print(f"\n{PARTS[name].__doc__}", flush=True)
            report(options.output, f"speed_{name}", list(PARTS[name](options)))


if __name__ == "__main__":
    main()
