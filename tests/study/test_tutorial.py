"""docs/campaigns.md, with each command in a new process and a simulated bench between them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl

from tests.study.bench import read_csv, viability, write_csv
from torchal.study import Study

PAGE = Path(__file__).parents[2] / "docs" / "campaigns.md"


def commands():
    """Each command of the page, and the output that is shown below it."""
    blocks = re.findall(r"(?ms)^```console\n(.*?)^```", PAGE.read_text(encoding="utf-8"))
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


def follow(folder):
    """What each command printed, and what the page says that it prints."""
    noise = np.random.default_rng(1)
    write_csv(folder / "ladder.csv", [{"dose": x} for x in (0, 0, *100 / 2.0 ** np.arange(14))])
    for (program, *arguments), shown in commands():
        if program == "mv":
            (folder / arguments[0]).rename(folder / arguments[1])
            continue
        if arguments[0] == "tell":
            fill_in(folder / arguments[2], noise)
        command = [sys.executable, "-W", "error", "-m", program, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")
        yield done.stdout, shown


def test_the_tutorial_reaches_its_goal_in_three_rounds(tmp_path):
    def wording(output):  # the digits depend on which of several equally good plans was found
        return re.sub(r"\d[\d.]*", "0", output.splitlines()[0])

    for printed, shown in follow(tmp_path):
        assert wording(printed) == wording(shown)
    status = Study(tmp_path / "aspirin-july").status()
    assert (status.rounds, status.counts, status.goal_met) == (3, {"done": 47, "failed": 1}, True)
    assert 0.42 / 1.25 < status.progress[0].estimate < 0.42 * 1.25
    assert "pipette was set wrong" in (tmp_path / "aspirin-july" / "report.html").read_text()
