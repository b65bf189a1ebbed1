"""An import counts no run twice and drops no new one, or else it stops and asks."""

import numpy as np
import pandas as pd
import pytest

from tests.study.bench import measured, viability
from torchal.study import Study

DOSES = np.repeat([0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30], 3)


def plate(seed, decimals=2):
    values = np.random.default_rng(seed).normal(viability(DOSES), 3).round(decimals)
    return pd.DataFrame({"dose": DOSES, "response": values})


@pytest.fixture
def empty(tmp_path):
    return Study.create(tmp_path / "s")


@pytest.mark.parametrize(("first", "second"), [(9, 2), (2, 9), (9, 0)])
def test_the_same_table_with_other_digits_adds_nothing(empty, first, second):
    empty.add(plate(0, first))
    assert "24 rows came in before" in str(empty.add(plate(0, second)))
    assert len(empty.runs) == 24


def test_an_overlapping_export_stops_until_it_is_explained(empty):
    empty.add(plate(0))
    rolling = pd.concat([plate(0)[-10:], plate(1)[:14]])
    with pytest.raises(ValueError, match=r"repeats 10 of the 24 .* row 2, .*new_only=True"):
        empty.add(rolling)
    added = empty.add(rolling, new_only=True).changed
    assert [run.value for run in added] == plate(1)["response"][:14].tolist()


def test_a_tiny_overlap_in_coarse_readings_stops_since_chance_could_hide_it(empty):
    empty.add(plate(0, 0))
    with pytest.raises(ValueError, match=r"row 2, row 3, .*Chance would give about .*again=True"):
        empty.add(pd.concat([plate(0, 0)[-2:], plate(1, 0)[:22]]))
    assert len(empty.add(plate(1, 0), again=True).changed) == 24


def test_one_coarse_reading_that_comes_again_is_not_taken_for_the_same_run(empty):
    empty.add(plate(0, 0)[3:4])
    with pytest.raises(ValueError, match="repeats 1 of the 1 rows"):
        empty.add(plate(0, 0))


def test_a_few_runs_of_a_pending_round_among_imported_ones_are_not_told_again(study):
    results = pd.DataFrame(measured(study.runs))
    study.add(pd.concat([plate(0), results[:2].drop(columns="id")]))
    with pytest.raises(ValueError, match=r"(?s)2 problems.*was imported as"):
        study.tell(results)


def test_a_row_that_is_now_excluded_is_not_passed_over(empty):
    empty.add(plate(0))
    with pytest.raises(ValueError, match="row 2: it is excluded here, but came in before"):
        empty.add(plate(0).assign(status=["excluded"] + [""] * 23))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([[0, 1e7 + 0.12], [5, 1e7 + 0.57]], [[0, 1e7 + 0.31], [5, 1e7 + 0.44]]),
        ([[2001, 5], [2002, 5], [2003, 6]], [[1996, 5], [1997, 6], [1998, 5]]),
    ],
)
def test_runs_that_differ_only_in_late_digits_are_new(tmp_path, first, second):
    study = Study.create(tmp_path / "s", model={"surface": "y ~ x"}, settings={"x": "0 to 2025"})
    for rows in (first, second):
        study.add(pd.DataFrame(rows, columns=["x", "y"]))
    assert [[run.settings["x"], run.value] for run in study.runs] == first + second


def test_an_import_chooses_rows_and_takes_only_readings(empty):
    table = {"drug": ["A", "A", "A", "B"], "dose": [0, 1, 2, 1], "MDV": [1, 0, 0, 0]}
    table |= {"response_1": [0, 31, "OVER", 70], "response_2": [0, "33*", 20, 71]}
    told = empty.add(table, where={"drug": "A"})
    found = [(run.settings["dose"], run.status, run.value) for run in told.changed]
    assert found == [(1, "done", 31), (1, "excluded", 33), (2, "censored", None), (2, "done", 20)]
    assert "flagged by MDV" in str(told)


def test_a_study_needs_the_unit_of_a_time(empty):
    with pytest.raises(ValueError, match="unit in the heading"):
        empty.add({"dose": ["0:30:00"], "response": [50]})
    assert empty.add({"dose (h)": ["0:30:00"], "response": [50]}).changed[0].settings == {
        "dose": 0.5
    }


def test_a_label_in_another_case_is_not_merged_with_one_that_is_there(tmp_path):
    study = Study.create(tmp_path / "s", model={"surface": "y ~ g"}, settings={"g": ["Co", "Ni"]})
    with pytest.raises(ValueError, match="'CO' is not 'Co'"):
        study.add({"g": ["Co", "CO", "ni"], "y": [1, 2, 3]})


@pytest.mark.parametrize("failing", ["record.json", "study.toml"])
def test_a_study_that_could_not_be_made_can_be_made_again(tmp_path, monkeypatch, failing):
    replace = type(tmp_path).replace

    def full_disk(draft, path):
        if path.name == failing:
            raise OSError(28, "No space left on device")
        return replace(draft, path)

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "replace", full_disk)
        with pytest.raises(OSError, match="not written"):
            Study.create(tmp_path / "s", data=plate(0))
    assert len(Study.create(tmp_path / "s", data=plate(0)).runs) == 24
    (tmp_path / "s" / "study.toml").unlink()
    with pytest.raises(ValueError, match="already holds a study"):
        Study.create(tmp_path / "s", data=plate(1))


@pytest.mark.parametrize(
    ("labels", "recorded"), [(["A", "007"], ["A", "7"]), (["01", "02"], [1, 2])]
)
def test_a_record_that_holds_a_code_as_a_number_still_opens(tmp_path, labels, recorded):
    study = Study.create(tmp_path / "s", model={"surface": "y ~ g"}, settings={"g": recorded})
    study.add({"g": recorded * 2, "y": [1, 5, 2, 6]})
    path, before = study.folder / "study.toml", str(study.status())
    path.write_text(path.read_text().replace(f"g = {recorded}".replace("'", '"'), f"g = {labels}"))
    assert labels[1] in path.read_text()
    assert str(study.status()) == before
