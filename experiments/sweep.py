"""Long runs of `tal.risk`, on this machine or a Dask cluster, that resume if interrupted."""

import argparse
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torchal as tal
from experiments import common


def parser(description: str | None, replicates: int | None) -> argparse.ArgumentParser:
    options = common.parser(description, replicates)
    options.add_argument("--scheduler", help="the address of a Dask scheduler")
    options.add_argument("--chunk-size", type=int, help="replicates in one task")
    return options


def digest(settings: object) -> str:
    """A short name for plain values, the same in every process."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[
        :10
    ]


@dataclass(frozen=True)
class Sweep:
    options: argparse.Namespace
    executor: Executor | None
    finished: Path
    """A folder with one file for each point that is done."""

    def point(
        self,
        labels: common.Row,
        trainer: tal.Trainer,
        scale: float | None = None,
        measure: Callable[..., tal.Risk] | None = None,
        replicates: int | None = None,
        **world: Any,
    ) -> common.Row:
        """One row of a figure's numbers. `scale` multiplies the risk, and is 2T by default."""
        replicates, seed = replicates or self.options.replicates, self.options.seed
        file = self.finished / f"{digest([labels, trainer.budget, replicates])}.json"
        scale = 2 * trainer.budget if scale is None else scale
        run = partial(measure or tal.risk, trainer, seed=seed, device=self.options.device, **world)
        summary = json.loads(file.read_text()) if file.exists() else {"first": math.nan}
        # Settings also live in code and data, so a kept point must repeat its first replicate.
        if math.isnan(summary["first"]) or not math.isclose(
            summary["first"], scale * float(run(replicates=1).losses[0]), rel_tol=1e-6
        ):
            risk = run(
                replicates=replicates, executor=self.executor, chunk_size=self.options.chunk_size
            )
            summary = {
                "risk": scale * risk.mean,
                "stderr": scale * risk.stderr,
                "median": scale * float(risk.losses.nanmedian()),
                "replicates": replicates,
                "failures": risk.failures,
                "first": scale * float(risk.losses[0]),
            }
            # Renaming is atomic, so an interruption leaves no half-written point.
            draft = file.with_suffix(".draft")
            draft.write_text(json.dumps(summary))
            draft.replace(file)
        del summary["first"]
        return {**labels, "budget": trainer.budget, **summary}


@contextmanager
def sweep(options: argparse.Namespace, name: str) -> Iterator[Sweep]:
    """Points are kept until the block ends normally, so save the results inside it.

    A rerun with the same options, on any workers, skips the points that finished.
    """
    settings = {
        option: value
        for option, value in vars(options).items()
        if value is not None and option not in ("output", "scheduler", "chunk_size")
    }
    finished = options.output / f".{name}.{digest(settings)}.unfinished"
    finished.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        executor = None
        if options.scheduler:
            from distributed import Client  # the optional `cluster` extra

            executor = stack.enter_context(Client(options.scheduler)).get_executor(pure=False)
        yield Sweep(options, executor, finished)
    for file in finished.iterdir():
        file.unlink()
    finished.rmdir()
