"""Nothing is lost to a kill, a full disk, a second command or a later version."""

import errno
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.study import bench
from tests.study.bench import contents, measured
from torchal.study import Study
from torchal.study.storage import files

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and a fork server")


@pytest.fixture(scope="module")
def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchal.study", "formulaic", "tests.study.bench"])
    return context


def exit_code(processes, job, *arguments):
    child = processes.Process(target=job, args=arguments)
    child.start()
    child.join()
    return child.exitcode


def values(study):
    return [run.value for run in study.runs]


@posix
def test_a_kill_at_any_step_of_tell_leaves_all_of_the_sheet_or_none(study, processes, tmp_path):
    results, seen = measured(study.runs), []
    for step in itertools.count():
        copy = Study(shutil.copytree(study.folder, tmp_path / f"copy{step}"))
        code = exit_code(processes, bench.die_at_step, step, copy.folder, "tell", results)
        if code == 0:
            break
        assert code == -signal.SIGKILL
        seen.append(values(copy))
        copy.tell(results)
        assert values(copy) == results["response"]
        assert set(contents(copy.folder)) == {
            "study.toml",
            "record.json",
            "round-1.csv",
            "round-1.xlsx",
        }
    assert set(map(tuple, seen)) == {(None,) * 16, tuple(results["response"])}


@posix
def test_a_kill_at_any_step_of_suggest_books_one_round_in_the_end(processes, tmp_path):
    settings = {"model": {"surface": "y ~ x"}, "settings": {"x": [0, 1, 2]}}
    for step in itertools.count():
        study = Study.create(tmp_path / f"line{step}", **settings)
        if exit_code(processes, bench.die_at_step, step, study.folder, "suggest", 4) == 0:
            break
        sheet = study.suggest(4).sheet
        assert [row["id"] for row in bench.read_csv(sheet)] == [run.id for run in study.runs]
        assert len(study.runs) == 4
    assert step >= 4  # the record and the sheet, each drafted and then moved into place


@posix
@pytest.mark.parametrize("fatal", [True, False])
def test_a_write_that_is_cut_short_leaves_the_record_whole(study, processes, fatal):
    before, results = contents(study.folder), measured(study.runs)
    code = exit_code(processes, bench.run_out_of_room, 900, fatal, study.folder, "tell", results)
    assert code == (-signal.SIGXFSZ if fatal else 3)
    drafts = [
        len(content) for name, content in contents(study.folder).items() if name not in before
    ]
    assert drafts == ([900] if fatal else [])
    assert before.items() <= contents(study.folder).items()
    study.tell(results)
    assert values(study) == results["response"]
    assert set(contents(study.folder)) == set(before)


def test_a_disk_that_is_found_full_only_when_flushed_changes_nothing(study, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(study.folder)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*record.json"):
        study.tell(measured(study.runs))
    assert contents(study.folder) == before


@posix
def test_commands_at_once_lose_nothing_and_book_nothing_twice(study, processes):
    def at_once(*commands):
        barrier = processes.Barrier(len(commands))
        children = [
            processes.Process(target=bench.call_together, args=(barrier, study.folder, *command))
            for command in commands
        ]
        for child in children:
            child.start()
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0] * len(commands)

    results = measured(study.runs)
    at_once(*(("tell", {k: v[part::4] for k, v in results.items()}) for part in range(4)))
    assert values(study) == results["response"]
    at_once(("suggest", 8), ("suggest", 8))
    assert len(study.runs) == 24


def test_a_command_gives_up_on_a_lock_that_stays_held_but_reading_goes_on(study, monkeypatch):
    monkeypatch.setattr(files, "LOCK_SECONDS", 0.05)
    with files.locked(study.folder):
        assert study.status().counts == {"pending": 16}
        with pytest.raises(ValueError, match="Another command"):
            study.tell(measured(study.runs))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\n]\n}", "", "damaged"),
        ('"pending"', '"done"', "needs a value"),
        ('-02"', '-01"', "two runs have one id"),
        ('"format": 2', '"format": 3', "format 3.*upgrade"),
    ],
)
def test_a_record_that_cannot_be_read_is_named_and_never_replaced(study, old, new, cause):
    results, path = measured(study.runs), study.folder / "record.json"
    path.write_text(path.read_text().replace(old, new))
    before = contents(study.folder)
    with pytest.raises(ValueError, match=cause):
        study.tell(results)
    assert contents(study.folder) == before


def test_the_record_is_json_with_a_line_for_each_run(study):
    study.tell(results := measured(study.runs))
    lines = (study.folder / "record.json").read_text().splitlines()
    runs = [json.loads(line.rstrip(",")) for line in lines if '"id"' in line]
    assert [run["value"] for run in runs] == results["response"]


def test_a_study_in_format_1_opens_and_goes_on(tmp_path):
    """Never regenerate this fixture: it stands for the studies that users already have."""
    study = Study(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "old"))
    status = study.status()
    assert status.counts == {"done": 21, "failed": 1, "excluded": 1, "censored": 1, "pending": 3}
    assert (status.fit.rows_used, status.fit.y[status.fit.censored < 0].tolist()) == (22, [-3.63])
    old = Study(shutil.copytree(study.folder, tmp_path / "as before"))
    text = (old.folder / "study.toml").read_text("utf-8")
    (old.folder / "study.toml").write_text(text.replace("[round]\n", "[round]\nsd = 0\n"), "utf-8")
    old.tell({"id": ["caffeine-R1-09"], "viability": [""], "status": ["excluded"]}, correct=True)
    estimates = {name: float(value) for name, value in old.fit().parameters.items()}
    by_scipy = {"E0": 101.966688, "Einf": 1.900867, "IC50": 0.3295973, "slope": 0.8957623}
    assert estimates == pytest.approx(by_scipy, rel=1e-5)
    corrected = next(run for run in study.runs if run.replaced)
    assert (corrected.replaced[0].value, corrected.value) == (1055, 105.5)

    assert study.tell(study.folder / "round-1.csv").changed == []
    kept = [run for run in study.runs if run.status != "pending"]
    pending = [run.id for run in study.runs if run.status == "pending"]
    study.tell({"id": pending, "viability": ["failed"] * len(pending)})
    assert study.suggest(8).round.number == 3
    assert all(run in study.runs for run in kept)


@posix
def test_a_kill_at_any_step_of_the_upgrade_leaves_format_1_or_all_of_format_2(processes, tmp_path):
    old = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "old")
    record = old / "record.json"
    record.write_text(record.read_text("utf-8").replace("<LOD", "<2,5"), "utf-8")
    before, formats = Study(old).runs, set()
    assert [run.limit for run in before if run.status == "censored"] == [2.5]
    results = {"id": [before[-1].id], "viability": [50]}
    for step in itertools.count():
        copy = shutil.copytree(old, tmp_path / f"copy{step}")
        code = exit_code(processes, bench.die_at_step, step, copy, "tell", results)
        assert Study(copy).runs[:-1] == before[:-1]
        assert (copy / "study.toml").read_bytes() == (old / "study.toml").read_bytes()
        formats.add((json.loads(contents(copy)["record.json"])["format"], values(Study(copy))[-1]))
        if code == 0:
            break
    assert formats == {(1, None), (2, 50)}


def test_a_lost_or_emptied_record_is_not_taken_for_a_new_study(study):
    (study.folder / "record.json").write_text("{}")
    with pytest.raises(ValueError, match="damaged"):
        study.status()
    (study.folder / "record.json").unlink()
    with pytest.raises(ValueError, match="is missing"):
        study.suggest(xlsx=True)
    for sheet in study.folder.glob("round-1.*"):
        sheet.unlink()
    assert study.runs == ()


def test_a_study_in_format_2_opens_and_goes_on(tmp_path):
    """Never regenerate this fixture: it has plates, compounds, limits and a pending round."""
    study = Study(shutil.copytree(Path(__file__).parent / "format-2", tmp_path / "old"))
    before = json.loads((study.folder / "record.json").read_text("utf-8"))
    assert [(run.well, run.limit) for run in study.runs if run.status == "censored"] == [
        ("C2", 1.25)
    ]
    assert study.fit("007").y[study.fit("007").censored < 0].tolist() == [1.25]
    # Each compound's results lie 0.1 either side of its line.
    assert float(study.fit("B").parameters["b"]) == pytest.approx(3)
    study.tell({"well": ["B2"], "y": [4.5]})
    after = json.loads((study.folder / "record.json").read_text("utf-8"))
    assert [(run.round, run.well) for run in study.runs if run.value == 4.5] == [(2, "B2")]
    assert (after["rounds"], after["runs"][:12]) == (before["rounds"], before["runs"][:12])


def test_the_rest_of_format_1_opens_and_is_saved_as_it_was(tmp_path):
    """Never regenerate this one either. It has the keys that the other lacks."""
    folder = shutil.copytree(Path(__file__).parent / "format-1-counts", tmp_path / "old")
    before = json.loads((folder / "record.json").read_text("utf-8"))
    study = Study(folder)
    assert study.status().counts == {"done": 5, "withdrawn": 1}
    # Four settings and four parameters: the intercept is the probit of 3 in 20.
    assert float(study.fit().parameters["Intercept"]) == pytest.approx(-1.0364334, abs=1e-3)
    assert len({run.settings["strain"] for run in study.suggest().runs}) == 1
    after = json.loads((folder / "record.json").read_text("utf-8"))
    assert (after["rounds"][:1], after["runs"][:6]) == (before["rounds"], before["runs"])
