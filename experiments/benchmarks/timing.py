"""What every benchmark shares: one thread, a clock, a memory gauge and a table."""

import resource
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch
from threadpoolctl import threadpool_limits

from experiments.common import Row, print_table, save

Outcome = TypeVar("Outcome")


def use_one_thread() -> None:
    """Call this after importing the peers, so that their thread pools are loaded."""
    torch.set_num_threads(1)
    threadpool_limits(1)


def timed(job: Callable[[], Outcome], repeats: int = 1) -> tuple[float, Outcome]:
    """The least wall-clock seconds that `job` took, and what it last returned."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        outcome = job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return min(seconds), outcome


def in_new_process(job: Callable[..., Outcome], *arguments: Any) -> tuple[Outcome, float]:
    """What `job` returns on one thread of a fresh process, and that process's peak megabytes."""
    # A spawned child would inherit this process's peak; a fork server's child does not.
    with ProcessPoolExecutor(1, mp_context=get_context("forkserver")) as pool:
        return pool.submit(_measure, job, *arguments).result()


def _measure(job: Callable[..., Outcome], *arguments: Any) -> tuple[Outcome, float]:
    use_one_thread()
    return job(*arguments), peak_megabytes()


def peak_megabytes() -> float:
    """The benchmarks that read this need Linux or macOS, which counts bytes and not kilobytes."""
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def report(folder: Path, name: str, rows: Sequence[Row]) -> None:
    print_table(rows)
    save(folder / "benchmarks", name, rows)
