"""A growth study's whole life, through `Study` and through the command."""

import csv
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np

import torchal as tal
from experiments.benchmarks.features.assays import DOSES, plate
from experiments.benchmarks.features.feature import Feature, Jobs, Random, Run, launch
from experiments.benchmarks.features.fits import GROWTH, GROWTH_START, growth, growth_data

GUESSES = {"top": "30 to 100", "lag": "2 to 8", "rate": "0.05 to 1"}
DAYS, GOAL = "0 to 30 in steps of 0.5", "rate within 1%"
MODEL = ["--formula", GROWTH, *(f"--start={name}={value}" for name, value in GROWTH_START.items())]
SCRIPT = Path(__file__).parents[1] / "peers" / "pandas_fit.py"


def create(folder: str | Path) -> tal.Study:
    return tal.Study.create(
        folder,
        model={"formula": GROWTH},
        parameters=GUESSES,
        settings={"day": DAYS},
        goal={"aim": GOAL},
    )


def write_table(path: Path, rows: int, random: Random) -> None:
    table = np.stack(growth_data(rows, random), 1)
    np.savetxt(path, table, "%.5g", ",", header="day,size", comments="")


def filled_in(sheet: Path, random: Random) -> Path:
    with sheet.open(newline="") as file:
        rows = list(csv.DictReader(file))
    with sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow(row | {"size": f"{random.normal(growth(float(row['day'])), 2):.1f}"})
    return sheet


class Bench:
    """A folder with a study at three moments of its life, a table of results and a plan."""

    def __init__(self, runs: int, random: Random) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = folder = Path(self._scratch.name)
        study = create(folder / "told")
        shutil.copytree(study.folder, folder / "new")
        for _ in range(2):
            study.tell(filled_in(study.suggest(runs).sheet, random))
        shutil.copytree(study.folder, folder / "booked")
        filled_in(tal.Study(folder / "booked").suggest(runs).sheet, random)
        write_table(folder / "table.csv", runs, random)
        np.savetxt(
            folder / "plan.csv", random.integers(31, size=runs), "%d", header="day", comments=""
        )

    def on_a_copy(self, action: Callable[[], object]) -> Run | None:
        with tempfile.TemporaryDirectory() as copy, chdir(copy):
            shutil.copytree(self.folder, copy, dirs_exist_ok=True)
            outcome = action()
        return outcome if isinstance(outcome, Run) else None


def python(*arguments: object) -> Run:
    return launch([sys.executable, *arguments])[0]


_INIT = [f"--formula={GROWTH}", f"--setting=day={DAYS}", f"--goal={GOAL}"]
_INIT += [f"--guess={name}={guess}" for name, guess in GUESSES.items()]

STEPS: dict[str, tuple[Callable[[int], object], str]] = {
    "`init`": (lambda runs: create("fresh"), f"init fresh {shlex.join(_INIT)}"),
    "`import`": (lambda runs: tal.Study("new").add("table.csv"), "import new table.csv"),
    "`suggest`, round 1": (lambda runs: tal.Study("new").suggest(runs), "suggest new -n {runs}"),
    "`suggest`, round 3, xlsx": (
        lambda runs: tal.Study("told").suggest(runs, xlsx=True),
        "suggest told -n {runs} --xlsx",
    ),
    "`tell`": (
        lambda runs: tal.Study("booked").tell("booked/round-3.csv"),
        "tell booked booked/round-3.csv",
    ),
    "`status`": (lambda runs: str(tal.Study("told").status()), "status told"),
    "`score` a plan": (lambda runs: tal.Study("told").score("plan.csv"), "score told plan.csv"),
    "`report`": (lambda runs: tal.Study("told").report(), "report told"),
    "`export`": (lambda runs: tal.Study("told").export("all.csv"), "export told all.csv"),
}


def step(name: str, runs: int, random: Random) -> Jobs:
    bench, (method, line) = Bench(runs, random), STEPS[name]
    command = partial(python, "-m", "torchal", *shlex.split(line.format(runs=runs)))
    return {
        "torchal": partial(bench.on_a_copy, partial(method, runs)),
        "the command": partial(bench.on_a_copy, command),
    }


def fit_a_file(rows: int, random: Random) -> Jobs:
    scratch = tempfile.TemporaryDirectory()
    write_table(Path(scratch.name, "table.csv"), rows, random)
    return {
        "torchal": lambda: python("-m", "torchal", "fit", f"{scratch.name}/table.csv", *MODEL),
        "a pandas and curve_fit script": lambda: python(SCRIPT, f"{scratch.name}/table.csv"),
    }


def fit_a_plate(compounds: int, random: Random) -> Jobs:
    scratch = tempfile.TemporaryDirectory()
    names, doses = np.repeat(np.arange(compounds), len(DOSES)), np.tile(DOSES, compounds)
    table = np.stack([names, doses, plate(compounds, random).flatten()], 1)
    file, header = "plate.csv", "compound,dose,y"
    np.savetxt(Path(scratch.name, file), table, "C%d,%.5g,%.5g", header=header, comments="")
    options = shlex.split("--curve ic50 --input dose --response y --by compound")
    return {"torchal": lambda: python("-m", "torchal", "fit", Path(scratch.name, file), *options)}


FEATURES = [
    *(Feature(f"Study: {name}", "runs a round", (12, 960), partial(step, name)) for name in STEPS),
    Feature("`torchal fit`", "rows", (30, 1_000_000), fit_a_file),
    Feature("`torchal fit --by`", "compounds", (4, 200), fit_a_plate),
]
