"""Does `select` survive a badly calibrated head, and does `cover` beat a random first batch?

The task is Banking77's 77 classes, from sentence embeddings. The curves are made as in
`learning_curves`, beside margin sampling, BADGE, TypiClust and bmdal_reg's LCMD.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.stats import sem
from sklearn.cluster import KMeans

from experiments import common
from experiments.learning_curves import (
    add_rerun,
    by_method,
    collect,
    draw,
    earlier_runs,
    first_batch,
    summarise,
)
from experiments.pools.heads import BATCH, HeadTask, banking


def first_batches(task: HeadTask, seeds: range) -> Iterator[common.Row]:
    """The test error after one batch that was chosen with no labels."""
    errors: dict[str, list[float]] = {}
    for seed in seeds:
        order = torch.from_numpy(np.random.default_rng(seed).permutation(len(task.x)))
        test, pool = order.tensor_split([len(order) // 3])
        distances = KMeans(BATCH, n_init=1, random_state=seed).fit_transform(task.x[pool])
        batches = {
            "random": torch.arange(BATCH),
            "k-means": torch.from_numpy(distances.argmin(0)),
            "torchal": first_batch(task, pool, seed),
        }
        for method, picks in batches.items():
            errors.setdefault(method, []).append(task.error(task.train(pool[picks], seed), test))
    for method, each in errors.items():
        yield {"task": task.name, "method": method, "error": np.mean(each), "stderr": sem(each)}


def main() -> None:
    add_rerun(options := common.parser(__doc__, replicates=8))
    arguments = options.parse_args()
    seeds, tasks = range(arguments.seed, arguments.seed + arguments.replicates), banking()
    starts = [row for task in tasks[:2] for row in first_batches(task, seeds)]
    common.print_table(starts)
    common.save(arguments.output, "banking_first_batch", starts)

    earlier = earlier_runs(arguments, "banking")
    records = [collect(task, seeds, earlier) for task in tasks]
    common.save(arguments.output, "banking_runs", [row for each in records for row in each])
    results = [by_method(each) for each in records]
    table = [r for task, c in zip(tasks, results, strict=True) for r in summarise(task.name, c)]
    common.print_table(table)
    common.save(arguments.output, "banking", table, draw(tasks, results))


if __name__ == "__main__":
    main()
