"""The two tutorials, with a simulated bench between their commands."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from tests.study.bench import read_csv, viability, write_csv, write_grid
from torchal.study import Study

DOCS = Path(__file__).parents[2] / "docs"
PANEL = {"A": 0.05, "B": 0.4, "C": 3.0, "D": 20.0, "control": 1.0}


def commands(page):
    """Each command of the page, and the output that is shown below it."""
    text = (DOCS / page).read_text(encoding="utf-8")
    blocks = re.findall(r"(?ms)^```console\n(.*?)^```", text)
    for step in re.split(r"(?m)^\$ ", "".join(blocks).replace("\\\n", ""))[1:]:
        command, _, shown = step.partition("\n")
        yield shlex.split(command), shown


def fill_in(sheet, noise):
    if sheet.suffix == ".xlsx":
        book = openpyxl.load_workbook(sheet)
        for _, _, dose, result, *_ in book.active.iter_rows(min_row=2):
            result.value = round(noise.normal(viability(dose.value, slope=1), 4), 1)
        book.save(sheet)
        return
    rows = read_csv(sheet)
    if is_first := sheet.stem == "round-1":
        rows[1] |= {"dose": 7.5, "note": "pipette was set wrong"}
    for row in rows:
        row["viability"] = round(noise.normal(viability(row["dose"], slope=1), 4), 1)
    if is_first:
        rows[2]["viability"] = "failed"
    write_csv(sheet, rows)


def read_plate(path, noise):
    """Dispense by the map alone, on a day when every compound is a little more or less potent."""
    text = (
        path.parent / "panel" / path.name.replace("reader", "round").replace(".", "-map.")
    ).read_text()
    compounds, doses, _ = (
        {f"{row[0]}{n}": cell for row in rows for n, cell in enumerate(row[1:], start=1)}
        for block in text.strip().split("\n\n")
        for rows in [[line.split(",") for line in block.splitlines()[1:]]]
    )
    day = np.exp(noise.normal(0, 0.05))
    means = {w: viability(doses[w], day * PANEL[name], slope=1) for w, name in compounds.items()}
    write_grid(path, {well: round(noise.normal(mean, 4), 1) for well, mean in means.items()})


def follow(page, folder, measure):
    """What each command printed, in a new process, and what the page says that it prints."""
    noise = np.random.default_rng(1)
    write_csv(folder / "ladder.csv", [{"dose": x} for x in (0, 0, *100 / 2.0 ** np.arange(14))])
    for (program, *arguments), shown in commands(page):
        if program == "mv":
            (folder / arguments[0]).rename(folder / arguments[1])
            continue
        if arguments[0] == "tell":
            measure(folder / arguments[2], noise)
        command = [sys.executable, "-W", "error", "-m", program, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")
        yield done.stdout, shown


def wording(output):
    """The digits depend on which of several equally good plans was found."""
    return re.sub(r"\d[\d.]*", "0", output.splitlines()[0])


def test_the_tutorial_reaches_its_goal_in_three_rounds(tmp_path):
    for printed, shown in follow("campaigns.md", tmp_path, fill_in):
        assert wording(printed) == wording(shown)
    status = Study(tmp_path / "aspirin-july").status()
    assert (status.rounds, status.counts, status.goal_met) == (3, {"done": 47, "failed": 1}, True)
    assert 0.42 / 1.25 < status.progress[0].estimate < 0.42 * 1.25
    assert "pipette was set wrong" in (tmp_path / "aspirin-july" / "report.html").read_text()


def test_four_compounds_reach_their_goals_through_maps_and_grids(tmp_path):
    outputs = list(follow("plates.md", tmp_path, read_plate))
    assert [wording(printed) for printed, _ in outputs] == [wording(shown) for _, shown in outputs]
    printed, shown = (
        {
            name: list(map(float, x))
            for name, *x in re.findall(r"(\w) +IC50 +(\S+) +(\S+) to (\S+)", text)
        }
        for text in outputs[-2]
    )
    assert list(printed) == list("ABCD")
    for name, (estimate, low, high) in printed.items():
        assert low < PANEL[name] < high
        assert max(high / estimate, estimate / low) < (1.51 if name == "C" else 1.31)
        assert printed[name] == pytest.approx(shown[name], rel=0.2)
    assert "Every goal is met" in outputs[-2][0]
