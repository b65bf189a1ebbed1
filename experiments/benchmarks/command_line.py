"""How long each command takes from a cold start, beside Python importing torch and nothing else."""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import torchal as tal
from experiments.benchmarks.timing import report, timed
from experiments.common import Row, parser

_SURFACE: dict[str, Any] = {
    "model": {"surface": "y ~ (time + temp + catalyst)**2 + I(time**2) + I(temp**2)"},
    "settings": {"time": "0 to 10", "temp": "20 to 80 in steps of 5", "catalyst": ["A", "B"]},
}


def fill_in(sheet: Path, noise: np.random.Generator) -> Path:
    with sheet.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row["response"] = f"{noise.normal(100 / (1 + float(row['dose']) / 0.42), 5):.1f}"
    with sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return sheet


def prepare(folder: Path, seed: int) -> None:
    """An IC50 study at three moments of its life, a surface study, and a long table."""
    noise = np.random.default_rng(seed)
    study = tal.Study.create(folder / "told")
    shutil.copytree(study.folder, folder / "new")
    for _ in range(2):
        study.tell(fill_in(study.suggest(16).sheet, noise))
    shutil.copytree(study.folder, folder / "booked")
    fill_in(tal.Study(folder / "booked").suggest(96).sheet, noise)
    tal.Study.create(folder / "surface", **_SURFACE)
    doses = 10 ** noise.uniform(-2, 2, 100_000)
    table = np.stack([doses, noise.normal(100 / (1 + doses / 0.42), 5)], 1)
    np.savetxt(folder / "long.csv", table, "%.6g", ",", header="dose,response", comments="")


def seconds(folder: Path, arguments: list[str], repeats: int) -> float:
    """The least time of several runs, each on a fresh copy of the files."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

    def run() -> None:
        command = [sys.executable, *arguments]
        subprocess.run(command, cwd=copy, env=environment, capture_output=True, check=True)

    times = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(folder, copy, dirs_exist_ok=True)
            times.append(timed(run)[0])
    return min(times)


def main() -> None:
    options = parser(__doc__, replicates=3).parse_args()
    cases = {
        "first round, IC50": "suggest new -n 16",
        "third round, IC50": "suggest told -n 16",
        "third round, IC50, 96 wells as xlsx": "suggest told -n 96 --xlsx",
        "first round, surface of three factors": "suggest surface -n 16",
        "96 results": "tell booked booked/round-3.csv",
        "32 results": "status told",
        "32 results, drawn": "report told",
        "100,000 rows": "fit long.csv --curve ic50 --input dose",
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder, options.seed)
        bare = seconds(folder, ["-c", "import torch"], options.replicates)
        helped = seconds(folder, ["-m", "torchal", "--help"], options.replicates)
        rows: list[Row] = [
            {"command": "import torch", "case": "", "seconds": bare},
            {"command": "--help", "case": "", "seconds": helped},
        ]
        for case, line in cases.items():
            took = seconds(folder, ["-m", "torchal", *line.split()], options.replicates)
            command = line.split()[0]
            rows.append(
                {"command": command, "case": case, "seconds": took, "beyond torch": took - bare}
            )
    report(options.output, "command_line", rows)


if __name__ == "__main__":
    main()
