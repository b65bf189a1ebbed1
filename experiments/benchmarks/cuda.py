"""Run the CUDA tests, and time the same calls on the GPU and on this machine's CPU.

It needs torch, NumPy, SciPy, psutil and tqdm, and pytest for the tests. Each step has a process of
its own, so one that fails or hangs costs only its share of the time. Logs and tables are written
as they come, and only into the output folder.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
CASES = (
    *("risk-perceptron", "select-million", "fit-many", "risk-cubic-ala", "risk-cubic-auto"),
    *("fit", "fisher", "optimal-design", "exact-design"),
)
"""Those with a target come first. `cuda_cases` defines them."""

_TAKES_A_DEVICE = re.compile(r"def (?:test_\w+|agree)\([^)]*\bdevice\b[^)]*\):")
_CASES_MODULE = "experiments.benchmarks.cuda_cases"
_NO_TESTS = 5


class Session:
    def __init__(self, folder: Path, device: str, seconds: float) -> None:
        self.folder, self.device, self._end = folder.resolve(), device, time.monotonic() + seconds
        self.steps: list[dict[str, Any]] = []
        self.folder.mkdir(parents=True, exist_ok=True)

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def test(self, files: Sequence[Path], seconds: float) -> None:
        """A file to a process, since a failed kernel breaks every later call in its own."""
        end, workers = time.monotonic() + seconds, min(max((os.cpu_count() or 1) // 2, 1), 8)
        kind = "standin" if self.device == "cpu" else "cuda"

        def run(file: Path) -> dict[str, Any]:
            name = "-".join(file.relative_to(ROOT).with_suffix("").parts)
            options = "-q", "-rfEs", "-k", kind, "-p", "no:cacheprovider"
            return self._run(name, ["pytest", *options, file], end - time.monotonic(), threads=2)

        with ThreadPoolExecutor(workers) as pool:
            for step in pool.map(run, files):
                self._record(step)

    def benchmark(self, cases: Sequence[str], seed: int) -> None:
        table = []
        for place, case in enumerate(cases):
            share = self.seconds_left / (len(cases) - place)
            result = self.folder / f"{case}.json"
            result.unlink(missing_ok=True)
            job = _CASES_MODULE, case, self.device, seed, share, result
            self._record(self._run(case, job, min(2 * share, self.seconds_left)))
            if result.exists():
                table.append(json.loads(result.read_text()))
                _write(self.folder / "benchmarks.csv", table)

    def _run(
        self, name: str, module: Sequence[object], seconds: float, threads: int | None = None
    ) -> dict[str, Any]:
        began, log = time.monotonic(), self.folder / f"{name}.log"
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": paths, "TORCHAL_COMPILE": "never"}  # the yardstick is plain torch
        settings |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        with log.open("w") as file:
            try:
                code = subprocess.call(
                    [sys.executable, "-B", "-u", "-m", *map(str, module)],
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    cwd=self.folder,
                    env=os.environ | settings,
                    timeout=max(seconds, 0),
                )
                outcome = "passed" if code in (0, _NO_TESTS) else "failed"
            except subprocess.TimeoutExpired:
                outcome = "out of time"
        last = ["", *log.read_text(errors="replace").strip().splitlines()][-1]
        seconds = round(time.monotonic() - began, 1)
        return {"step": name, "outcome": outcome, "seconds": seconds, "last line": last}

    def _record(self, step: dict[str, Any]) -> None:
        self.steps.append(step)
        _write(self.folder / "steps.csv", self.steps)
        print(f"{step['step']}: {step['outcome']}. {step['last line'][:200]}", flush=True)


def device_tests() -> list[Path]:
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [file for file in files if _TAKES_A_DEVICE.search(file.read_text(encoding="utf-8"))]


def _write(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--device", default="cuda", help="cuda:N, or cpu to rehearse without one")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for everything")
    parser.add_argument("--only", default="", help="just the steps whose names match this pattern")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    session = Session(options.output, options.device, options.seconds)
    probe = "import sys, torch; torch.ones(1, device=sys.argv[1]).item()"
    tried = subprocess.run([sys.executable, "-c", probe, options.device], capture_output=True)
    if tried.returncode:
        reason = tried.stderr.decode(errors="replace").strip().splitlines()[-1]
        parser.error(f"{options.device!r} is not available here; use --device cpu. ({reason})")
    wanted = re.compile(options.only).search
    files = [file for file in device_tests() if wanted(file.relative_to(ROOT).as_posix())]
    cases = list(filter(wanted, CASES))
    session.test(files, session.seconds_left * (0.4 if cases else 1))
    session.benchmark(cases, options.seed)
    print(f"The logs and tables are in {session.folder}.")
    if failed := [step["step"] for step in session.steps if step["outcome"] != "passed"]:
        sys.exit(f"These steps did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    main()
