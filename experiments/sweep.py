"""Long runs of `tal.risk`, on this machine or a Dask cluster, that resume if interrupted."""

import argparse
import json
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torchal as tal
from experiments import common


def parser(description: str | None, replicates: int | None) -> argparse.ArgumentParser:
    options = common.parser(description, replicates)
    options.add_argument("--scheduler", help="the address of a Dask scheduler")
    options.add_argument("--chunk-size", type=int, help="replicates in one task")
    return options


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
        name = "_".join(map(str, [*labels.values(), trainer.budget, replicates, seed]))
        file = self.finished / f"{name}.json"
        if not file.exists():
            where = {
                "device": self.options.device,
                "executor": self.executor,
                "chunk_size": self.options.chunk_size,
            }
            risk = (measure or tal.risk)(
                trainer, replicates=replicates, seed=seed, **where, **world
            )
            scale = 2 * trainer.budget if scale is None else scale
            summary = {
                "risk": scale * risk.mean,
                "stderr": scale * risk.stderr,
                "median": scale * float(risk.losses.nanmedian()),
                "replicates": replicates,
                "failures": risk.failures,
            }
            # Renaming is atomic, so an interruption leaves no half-written point.
            draft = file.with_suffix(".draft")
            draft.write_text(json.dumps(summary))
            draft.replace(file)
        return {**labels, "budget": trainer.budget, **json.loads(file.read_text())}


@contextmanager
def sweep(options: argparse.Namespace, name: str) -> Iterator[Sweep]:
    """Points are kept until the block ends normally, so a rerun skips those that finished."""
    finished = options.output / f".{name}.unfinished"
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
