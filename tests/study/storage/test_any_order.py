"""Whatever the order of commands, a study agrees with a plain ledger of what it accepted."""

import shutil

import numpy as np
import pytest

from tests.study.bench import contents, read_csv
from torchal.study import Study

STATUSES = {"": "pending", "failed": "failed", "<LOD": "censored"}


class Campaign:
    """Each command checks its own effect. `ledger` maps a run's id to its cell, as last told."""

    def __init__(self, folder, seed):
        self.random = np.random.default_rng(seed)
        self.study = Study.create(
            folder / "line",
            model={"surface": "y ~ x"},
            settings={"x": "0 to 9 in steps of 1"},
            goal={"aim": "x within 0.2"},
        )
        self.ledger, self.accepted, self.latest, self.withdrawn = {}, set(), [], set()

    def suggest(self):
        how = self.random.choice(["", "more", "replace"])
        waiting = self.latest and all(self.ledger[id] == "" for id in self.latest)
        if how == "replace" and not waiting:
            return self.refused(lambda: self.study.suggest(3, replace=True))
        booked = self.study.suggest(3, more=how == "more", replace=how == "replace")
        ids = [row["id"] for row in read_csv(booked.sheet)]
        assert (ids == self.latest) == bool(waiting and not how)
        self.withdrawn |= set(self.latest if how == "replace" else ())
        self.ledger, self.latest = dict.fromkeys(ids, "") | self.ledger, ids
        return None

    def tell(self):
        ids = [id for id in self.ledger if self.random.random() < 0.4] or ["line-R99-01"]
        choices = [*STATUSES, *self.random.normal(size=4).round(3).tolist()]
        cells = {id: choices[self.random.integers(len(choices))] for id in ids}
        sheet, correct = {"id": ids, "y": list(cells.values())}, self.random.random() < 0.5
        told = {id: cell for id, cell in cells.items() if cell != ""}
        conflict = any(self.ledger.get(id) not in ("", cell) for id, cell in told.items())
        if ids[0] not in self.ledger or (conflict and not correct):
            return self.refused(lambda: self.study.tell(sheet, correct=correct))
        self.study.tell(sheet, correct=correct)
        assert self.study.tell(sheet).changed == []
        self.ledger |= told
        self.accepted |= {(id, cell) for id, cell in told.items() if cell not in STATUSES}
        return None

    def add(self):
        data = {"x": [0, 9], "y": self.random.normal(size=2).tolist()}
        ids = [run.id for run in self.study.add(data).changed]
        assert self.study.add(data).changed == []
        self.ledger |= dict(zip(ids, data["y"], strict=True))

    def look(self):
        before = contents(self.study.folder)
        assert sum(self.study.status().counts.values()) == len(self.ledger)
        assert contents(self.study.folder) == before

    def move(self):
        target = self.study.folder.with_name(f"moved {self.random.integers(10**9)}")
        self.study = Study(shutil.move(self.study.folder, target))

    def lose_sheets(self):
        for sheet in self.study.folder.glob("round-*"):
            sheet.unlink()

    def refused(self, command):
        before = contents(self.study.folder)
        with pytest.raises(
            ValueError, match=r"nothing was changed|not a sheet|replace=True` needs"
        ):
            command()
        assert contents(self.study.folder) == before

    def check(self):
        runs = self.study.runs
        expected = {id: STATUSES.get(cell, "done") for id, cell in self.ledger.items()}
        expected |= {id: "withdrawn" for id in self.withdrawn if self.ledger[id] == ""}
        assert {run.id: run.status for run in runs} == expected
        assert all(run.value == self.ledger[run.id] for run in runs if run.status == "done")
        assert self.accepted <= {(r.id, each.value) for r in runs for each in (r, *r.replaced)}


@pytest.mark.parametrize("seed", range(8))
def test_a_study_survives_any_order_of_commands(tmp_path, seed):
    campaign = Campaign(tmp_path, seed)
    commands = ["suggest", "suggest", "tell", "tell", "tell", "add", "look", "move", "lose_sheets"]
    for command in campaign.random.choice(commands, 30):
        getattr(campaign, command)()
        campaign.check()
