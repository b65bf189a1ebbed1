"""How a feature is described, and how each tool's attempt at it is measured."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from experiments.benchmarks.timing import peak_megabytes

Random = np.random.Generator

_LAUNCHER = Path(__file__).with_name("launcher.py")
_SECONDS_OF_REPEATS = 1.5


class Run(NamedTuple):
    seconds: float
    megabytes: float
    outcome: float | None
    """A figure that shows whether the tools did equally good work."""


Job = Callable[[], float | Run | None]
"""Does the work, and returns its outcome. A job in a process of its own measures itself."""

Jobs = dict[str, Job]
"""Each tool's job, torchal's first."""


class Feature(NamedTuple):
    name: str
    unit: str
    sizes: tuple[int, int]
    jobs: Callable[[int, Random], Jobs]
    """Makes the input of one size, which is not timed."""
    outcome: str = ""


def measure(feature: Feature, tool: int, seed: int) -> tuple[str, float, list[Run], bool]:
    """This tool's name, its first call's seconds, its best at each size, and if it is the last.

    Sizes rise, so the process's peak memory after each one belongs to that size.
    """
    runs, first = [], None
    for size in feature.sizes:
        torch.manual_seed(seed)
        jobs = feature.jobs(size, np.random.default_rng([seed, size]))
        name, job = list(jobs.items())[tool]
        first = first or _once(job).seconds
        tries = [_once(job)]
        while sum(run.seconds for run in tries) < _SECONDS_OF_REPEATS and len(tries) < 20:
            tries.append(_once(job))
        runs.append(tries[0]._replace(seconds=min(run.seconds for run in tries)))
    assert first is not None
    return name, first, runs, tool == len(jobs) - 1


def launch(command: Sequence[object], folder: Path | None = None) -> tuple[Run, str]:
    """A command's time and memory from a cold start, and what it printed."""
    words = [str(word) for word in (sys.executable, _LAUNCHER, *command)]
    finished = subprocess.run(words, cwd=folder, stdout=subprocess.PIPE, check=True)
    seconds, megabytes, printed = json.loads(finished.stdout)
    return Run(seconds, megabytes, None), printed


def _once(job: Job) -> Run:
    began = time.perf_counter()
    outcome = job()
    seconds = time.perf_counter() - began
    return outcome if isinstance(outcome, Run) else Run(seconds, peak_megabytes(), outcome)
