"""`tal.risk` on a local Dask cluster of two single-threaded workers, beside one thread.

Two plain processes show what the machine's cores allow. The three take turns, since the speed of a
shared machine drifts, and each keeps its best time.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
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
        jobs = [partial(study, options.replicates, executor=each) for each in executors.values()]
        turns = [[timed(job) for job in jobs] for _ in range(TURNS)]
    alone, expected = min(turn[0][0] for turn in turns), turns[0][0][1].losses
    rows: list[common.Row] = []
    for where, runs in zip(executors, zip(*turns, strict=True), strict=True):
        seconds, risks = zip(*runs, strict=True)
        rows.append(
            {
                "where": where,
                "replicates": options.replicates,
                "seconds": min(seconds),
                "slowest": max(seconds),
                "speedup": alone / min(seconds),
                "same_losses": all(torch.equal(risk.losses, expected) for risk in risks),
            }
        )
    report(options.output, "cluster", rows)


if __name__ == "__main__":
    main(common.parser(__doc__, replicates=10_000).parse_args())
