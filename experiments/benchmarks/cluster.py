"""`tal.risk` on a local Dask cluster of two single-threaded workers, beside one thread."""

import argparse
from functools import partial

import torch
from distributed import Client

import torchal as tal
from experiments import common
from experiments.benchmarks.risk import perceptron_trainer
from experiments.benchmarks.timing import report, timed, use_one_thread
from experiments.paper.problems import perceptron

REPEATS = 3


def main(options: argparse.Namespace) -> None:
    use_one_thread()
    study = partial(tal.risk, perceptron_trainer(), perceptron, seed=options.seed, progress=False)
    alone, expected = timed(lambda: study(options.replicates), REPEATS)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        executor = client.get_executor(pure=False)
        study(8, executor=executor, chunk_size=1)  # the workers import torch
        spread, risk = timed(lambda: study(options.replicates, executor=executor), REPEATS)
    rows: list[common.Row] = [
        {"where": "one thread", "replicates": options.replicates, "seconds": alone},
        {
            "where": "two Dask workers",
            "replicates": options.replicates,
            "seconds": spread,
            "speedup": alone / spread,
            "same_losses": torch.equal(risk.losses, expected.losses),
        },
    ]
    report(options.output, "cluster", rows)


if __name__ == "__main__":
    main(common.parser(__doc__, replicates=10_000).parse_args())
