"""Does choosing the labels help? Test error against labels, for `select` and its rivals.

Each seed fixes the test rows, the pool, the first labels and the network's initial weights for all
the methods. After each of four rounds of picks the network is trained anew. Random picks go on for
longer, to find how many labels they need to catch up.

To try your own table, whose last column is the label: --csv FILE --kind regression --batch 100.
"""

import argparse
import csv
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter
from scipy.stats import sem
from torch import Tensor
from tqdm import tqdm

import torchal as tal
from experiments import common
from experiments.pools.heads import HeadTask
from experiments.pools.pickers import PEERS, PICKERS
from experiments.pools.tasks import ERRORS, PUBLIC, Kind, Task, from_table, public

ROUNDS = 4
WHOLE_LOOP = "torchal from cover"
"""As in a Trainer, its first batch is not the random one that the other methods share."""
_POOL, _TEST = 8000, 8000
_CATCHING_UP = (7, 10, 15)
"""The further sizes, in batches, at which random picks are scored."""

Curves = dict[str, dict[int, list[float]]]
"""Method -> labels -> each seed's test error."""


def first_batch(task: Task, pool: Tensor, seed: int) -> Tensor:
    """`cover`'s places in a pool of table rows, for which the module does not matter."""
    untrained = tal.Model(torch.nn.Linear(task.x.shape[1], 2), task.likelihood)
    return tal.cover(untrained, task.x[pool], task.batch, seed=seed)


def curve(task: Task, method: str, seed: int) -> Iterator[tuple[int, float]]:
    """The number of labels and the test error, round by round."""
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(task.x)))
    test, rest = order.tensor_split([min(len(order) // 3, _TEST)])
    rest = task.thin(rest)
    if method == WHOLE_LOOP:
        first = rest[first_batch(task, rest, seed)]
        rest, method = torch.cat([first, rest[~torch.isin(rest, first)]]), "torchal"
    labelled, pool = rest[: task.batch], rest[task.batch :][:_POOL]
    batches = [*range(2, ROUNDS + 2), *(_CATCHING_UP if method == "random" else [])]
    network = task.train(labelled, seed)
    yield len(labelled), task.error(network, test)
    for size in (task.batch * count for count in batches):
        if (n := size - len(labelled)) > len(pool):
            return
        model = tal.Model(network, task.likelihood)
        picks = PICKERS[method](model, task.x[pool], task.x[labelled], n, 1000 * seed + size)
        labelled = torch.cat([labelled, pool[picks]])
        pool = torch.from_numpy(np.delete(pool.numpy(), picks.numpy()))
        network = task.train(labelled, seed)
        yield size, task.error(network, test)


def methods_for(task: Task) -> list[str]:
    if isinstance(task, HeadTask):
        lcmd = [name for name in PEERS if name.endswith("LCMD")]
        return ["random", "margin", "BADGE", "TypiClust", *lcmd, "torchal", WHOLE_LOOP]
    rivals = {"regression": PEERS, "counts": [], "classes": ["margin"]}
    return ["random", *rivals[task.kind], "torchal"]


def collect(task: Task, seeds: range, earlier: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One record for each method, seed and round. Curves among the `earlier` ones are not rerun."""
    records = [row for row in earlier if row["task"] == task.name and int(row["seed"]) in seeds]
    done = {(row["method"], int(row["seed"])) for row in records}
    runs = [(method, seed) for method in methods_for(task) for seed in seeds]
    for method, seed in tqdm([run for run in runs if run not in done], task.name, disable=None):
        records += [
            {"task": task.name, "method": method, "seed": seed, "labels": labels, "error": error}
            for labels, error in curve(task, method, seed)
        ]
    return records


def by_method(records: list[dict[str, Any]]) -> Curves:
    curves: Curves = {}
    for row in sorted(records, key=lambda row: int(row["seed"])):
        # The floor keeps the logarithm of a perfect score finite.
        error = max(float(row["error"]), 1e-4)
        curves.setdefault(row["method"], {}).setdefault(int(row["labels"]), []).append(error)
    return curves


def labels_to_match(random: dict[int, list[float]], error: float) -> float:
    """Where the random curve first falls to `error`, on log scales. Infinite if it never does."""
    labels, errors = np.log(list(random)), np.log(list(random.values())).mean(1)
    reached = np.minimum.accumulate(errors)
    return math.exp(np.interp(-math.log(error), -reached, labels, right=math.inf))


def summarise(name: str, curves: Curves) -> Iterator[common.Row]:
    """Paired log ratios of errors, averaged over the rounds of picks. Below 0 is better."""
    sizes = list(curves["torchal"])[1:]
    logs = {method: np.log([errors[size] for size in sizes]) for method, errors in curves.items()}
    for method, own in logs.items():
        final = math.exp(own[-1].mean())
        row: dict[str, Any] = {"task": name, "method": method, "labels": sizes[-1], "error": final}
        for rival in ("random", "torchal"):
            ratios = (own - logs[rival]).mean(0)
            row |= {f"log ratio to {rival}": ratios.mean(), f"stderr ({rival})": sem(ratios)}
        needed, most = labels_to_match(curves["random"], final), max(curves["random"])
        saved = f"{1 - sizes[-1] / min(needed, most):.0%}"
        if method != "random":
            row["labels saved"] = f"over {saved}" if needed > most else saved
        yield row


def draw(tasks: Sequence[Task], results: list[Curves]) -> Figure:
    columns = min(len(tasks), 3)
    rows = -(-len(tasks) // columns)
    figure = Figure(figsize=(3.4 * columns, 2.9 * rows))
    palette = (
        common.VERMILION,
        common.GREY,
        common.GREEN,
        common.BLUE,
        common.SKY,
        "#E69F00",
        "#CC79A7",
        "#7A2E00",
    )
    colours = dict(zip([*PICKERS, WHOLE_LOOP], palette, strict=True))
    for place, (task, curves) in enumerate(zip(tasks, results, strict=True), start=1):
        axes = figure.add_subplot(rows, columns, place)
        for method, errors in curves.items():
            means = np.exp(np.log(list(errors.values())).mean(1))
            points = [
                {"labels": labels, "error": mean, "stderr": mean * sem(np.log(errors[labels]))}
                for labels, mean in zip(errors, means, strict=True)
            ]
            style = {"label": method, "color": colours[method], "marker": "o"}
            common.draw_band(axes, points, "labels", "error", "stderr", **style)
        axes.set(title=task.name, xlabel="labels", ylabel=ERRORS[task.kind], xscale="log")
        axes.set_xticks([task.batch * count for count in (1, 2, 3, 5, 10, 15)])
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.xaxis.set_minor_formatter(NullFormatter())
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=2 + 2 * columns)
    return figure


def add_rerun(options: argparse.ArgumentParser) -> None:
    options.add_argument(
        "--rerun",
        nargs="*",
        choices=[*PICKERS, WHOLE_LOOP],
        help="run only these methods, and take the other curves from the last run's file",
    )


def earlier_runs(arguments: argparse.Namespace, name: str) -> list[dict[str, Any]]:
    if arguments.rerun is None:
        return []
    with (arguments.output / f"{name}_runs.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["method"] not in arguments.rerun]


def main() -> None:
    options = common.parser(__doc__, replicates=10)
    options.add_argument("--tasks", nargs="+", choices=PUBLIC, default=PUBLIC)
    options.add_argument("--csv", type=Path, help="your own table, in place of the public ones")
    options.add_argument("--kind", choices=get_args(Kind), default="regression")
    options.add_argument("--batch", type=int, default=128, help="labels a round, for --csv")
    options.add_argument("--factors", nargs="+", default=[], help="numeric columns that are labels")
    add_rerun(options)
    arguments = options.parse_args()
    if arguments.csv is None:
        name, tasks = "learning_curves", [public(name) for name in arguments.tasks]
    else:
        name = f"learning_curves_{arguments.csv.stem}"
        tasks = [from_table(arguments.csv, arguments.kind, arguments.batch, arguments.factors)]
    if arguments.replicates < 2:
        options.error("--replicates must be 2 or more, for standard errors.")
    for task in tasks:
        if not 2 <= task.batch <= (most := min(2 * len(task.x) // 3, _POOL) // (ROUNDS + 1)):
            options.error(f"--batch must be from 2 to {most} for {len(task.x)} complete rows.")

    earlier = earlier_runs(arguments, name)
    seeds = range(arguments.seed, arguments.seed + arguments.replicates)
    records = [collect(task.to(arguments.device), seeds, earlier) for task in tasks]
    common.save(arguments.output, f"{name}_runs", [row for each in records for row in each])

    results = [by_method(each) for each in records]
    table = [
        row for pair in zip(tasks, results, strict=True) for row in summarise(pair[0].name, pair[1])
    ]
    common.print_table(table)
    common.save(arguments.output, name, table, draw(tasks, results))


if __name__ == "__main__":
    main()
