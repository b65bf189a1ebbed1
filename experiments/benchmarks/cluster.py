"""`tal.risk` on a local Dask cluster of two single-threaded workers, beside one thread.

Two plain processes show what the machine's cores allow. The three take turns, since the speed of a
shared machine drifts, and each keeps its best time.
"""

import argparse
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from distributed import Client

import torchal as tal
from experiments import common
from experiments.benchmarks.risk import perceptron_trainer
from experiments.benchmarks.timing import report, timed, use_one_thread
from experiments.paper.problems import perceptron

TURNS = 4


def main(options: argparse.Namespace) -> None:
    use_one_thread()
    study = partial(tal.risk, perceptron_trainer(), perceptron, seed=options.seed, progress=False)
    with (
        Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client,
        ProcessPoolExecutor(2, get_context("spawn"), use_one_thread) as processes,
    ):
        executors = {
            "one thread": None,
            "two Dask workers": client.get_executor(pure=False),
            "two processes": processes,
        }
        for executor in executors.values():
            study(8, executor=executor, chunk_size=1)  # the workers import torch
        seconds, losses = defaultdict(list), defaultdict(list)
        for _ in range(TURNS):
            for where, executor in executors.items():
                taken, risk = timed(partial(study, options.replicates, executor=executor))
                seconds[where].append(taken)
                losses[where].append(risk.losses)
    alone, expected = min(seconds["one thread"]), losses["one thread"][0]
    rows: list[common.Row] = [
        {
            "where": where,
            "replicates": options.replicates,
            "seconds": min(times),
            "slowest": max(times),
            "speedup": alone / min(times),
            "same_losses": all(map(expected.equal, losses[where])),
        }
        for where, times in seconds.items()
    ]
    report(options.output, "cluster", rows)


if __name__ == "__main__":
    main(common.parser(__doc__, replicates=10_000).parse_args())
