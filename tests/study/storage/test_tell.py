"""Results go into the record once, as they were measured, or not at all."""

import shutil

import openpyxl
import pandas as pd
import pytest

from tests.study.bench import contents, measured, read_csv, write_csv
from torchal.study import Study


def filled(study):
    rows = read_csv(study.folder / "round-1.csv")
    values = measured(study.runs)["response"]
    return [row | {"response": value} for row, value in zip(rows, values, strict=True)]


def one(run, **cells):
    return {"id": [run.id]} | {name: [cell] for name, cell in cells.items()}


def test_a_partial_resorted_sheet_with_extra_columns_is_matched_by_id(study, tmp_path):
    rows = filled(study)
    part = [{"operator": "x", **row, "id": row["id"].upper()} for row in rows[:3:-1]]
    told = study.tell(write_csv(tmp_path / "part.csv", part))
    assert len(told.changed) == 12
    assert [run.value for run in study.runs] == [None] * 4 + [row["response"] for row in rows[4:]]


def test_telling_twice_and_telling_the_blank_sheet_change_nothing(study, tmp_path):
    rows = filled(study)
    rows[0] |= {"dose": 7, "note": "pipette slipped"}
    rows[1] |= {"response": "<LOD"}
    rows[2] |= {"status": "Excluded"}
    rows[3] |= {"response": "", "status": "failed"}
    rows[4] |= {"response": "", "dose": 9}
    study.tell(sheet := write_csv(tmp_path / "filled.csv", rows))
    before = contents(study.folder)
    for again in (sheet, study.export(tmp_path / "all.csv"), study.export(tmp_path / "all.xlsx")):
        assert study.tell(again).changed == []
    blank = read_csv(study.folder / "round-1.csv")[:4]
    assert study.tell(write_csv(tmp_path / "blank.csv", blank)).changed == []
    assert contents(study.folder) == before


def test_the_setting_that_was_applied_is_fitted_and_the_plan_is_kept(study, tmp_path):
    rows, planned = filled(study), study.runs[0].settings
    rows[0]["dose"] = 7.5
    told = study.tell(write_csv(tmp_path / "filled.csv", rows))
    assert "recorded at dose 7.5" in str(told)
    assert (study.runs[0].settings, study.runs[0].planned) == ({"dose": 7.5}, planned)
    assert study.fit().x[0, 0] == 7.5


@pytest.mark.parametrize("form", ["{:.6g}", "{:.2E}", "{:.2f}", "{:.0f}"])
def test_settings_that_excel_rounded_are_the_planned_ones(study, tmp_path, form):
    planned = [run.settings for run in study.runs]
    rows = [row | {"dose": form.format(float(row["dose"]))} for row in filled(study)]
    told = study.tell(write_csv(tmp_path / "filled.csv", rows))
    assert [run.settings for run in study.runs] == planned
    assert ("looks rounded" in str(told)) == form.endswith("f}")


def test_a_result_that_excel_saved_with_fewer_digits_is_no_conflict(study):
    study.tell(one(study.runs[0], response=12.3456789012345))
    assert study.tell(one(study.runs[0], response="12.34567890")).changed == []
    with pytest.raises(ValueError, match="correct=True"):
        study.tell(one(study.runs[0], response="12.3"))


def test_a_workbook_makes_the_round_trip(study):
    path = study.suggest(xlsx=True).sheet
    book, values = openpyxl.load_workbook(path), measured(study.runs)["response"]
    for cell, value in zip(book.active["D"][1:], values, strict=True):
        cell.value = value
    book.save(path)
    study.tell(path)
    assert [(run.value, run.planned) for run in study.runs] == [(value, None) for value in values]


def test_only_numbers_and_limits_are_fitted_and_the_rest_are_recorded_as_what_they_are(study):
    results = measured(study.runs) | {"status": ["", "", "", "", "", "excluded", *[""] * 10]}
    results["response"][:5] = ["", "FAILED", "<LOD", "< 0,5", "BLQ"]
    study.tell(results)
    assert [(run.status, run.value, run.reported) for run in study.runs[:6]] == [
        ("pending", None, ""),
        ("failed", None, ""),
        ("censored", None, "<LOD"),
        ("censored", None, "< 0,5"),
        ("censored", None, "BLQ"),
        ("excluded", results["response"][5], ""),
    ]
    least = min(results["response"][6:])
    assert study.fit().y.tolist() == [least, 0.5, least, *results["response"][6:]]
    assert study.fit().censored.tolist() == [-1] * 3 + [0] * 10
    assert f"below {least}, the least number reported" in str(study.status())


@pytest.mark.parametrize(
    "change",
    [{"response": 51}, {"dose": 3, "response": ""}, {"response": "<LOD"}, {"status": "excluded"}],
)
def test_a_conflict_needs_a_correction_which_keeps_the_old_result(study, change):
    run = study.runs[0]
    study.tell(one(run, response=50))
    before, sheet = contents(study.folder), one(run, **{"response": 50} | change)
    with pytest.raises(ValueError, match=f"row 2: {run.id}: its .* was .*correct=True"):
        study.tell(sheet)
    assert contents(study.folder) == before
    study.tell(sheet, correct=True)
    (old,) = study.runs[0].replaced
    assert (old.status, old.value, old.settings) == ("done", 50, run.settings)
    assert study.tell(sheet).changed == []


def test_excluding_a_run_by_its_id_alone_keeps_its_value(study):
    study.tell(one(study.runs[0], response=50))
    study.tell(one(study.runs[0], response="", status="excluded"), correct=True)
    assert (study.runs[0].status, study.runs[0].value) == ("excluded", 50)


def test_every_bad_cell_is_reported_and_the_good_rows_are_not_recorded(study, tmp_path):
    rows, before = filled(study), contents(study.folder)
    edits = [
        ("response", "12..5", "not a number"),
        ("response", "#DIV/0!", "not a number"),
        ("dose", "ten", "not a number"),
        ("dose", "-1", "it is -1, but this curve takes doses"),
        ("dose", "390625", "far outside"),
        ("id", "other-R1-06", "not a run of this study"),
        ("id", rows[0]["id"], "also in row 2"),
        ("id", "", "torchal import"),
        ("status", "faild", "not failed"),
    ]
    for row, (column, cell, _) in zip(rows, edits, strict=False):
        row[column] = cell
    with pytest.raises(ValueError, match="9 problems") as caught:
        study.tell(write_csv(tmp_path / "bad.csv", rows))
    lines = str(caught.value).splitlines()[1:]
    for number, (line, (column, _, cause)) in enumerate(zip(lines, edits, strict=True), start=2):
        assert f"bad.csv, row {number}, column {column}:" in line
        assert cause in line
    assert contents(study.folder) == before


def test_neither_a_namesake_nor_a_copy_takes_a_studys_sheet(study, tmp_path):
    namesake = Study.create(tmp_path / "elsewhere" / "drug")
    copy = Study(shutil.copytree(study.folder, tmp_path / "copy"))
    namesake.suggest(16)
    copy.suggest(8, more=True)
    sheets = [study.runs, study.suggest(8, more=True).runs]
    for other, runs in zip((namesake, copy), sheets, strict=True):
        before = contents(other.folder)
        with pytest.raises(ValueError, match="not a sheet of this study"):
            other.tell(measured(runs))
        assert contents(other.folder) == before


def test_counts_are_checked_against_the_trials_that_were_really_made(tmp_path):
    study = Study.create(
        tmp_path / "beetles",
        model={"formula": "killed ~ a + b*dose"},
        likelihood={"family": "binomial", "trials": 20},
        parameters={"a": -3, "b": 1},
        settings={"dose": "0 to 6 in steps of 1"},
    )
    rows = read_csv(study.suggest(4).sheet)
    assert {row["trials"] for row in rows} == {"20"}
    for row, trials, killed in zip(rows, [18, 20, 25, 20], [19, 2.5, 22, 3], strict=True):
        row |= {"trials": trials, "killed": killed}
    with pytest.raises(ValueError, match=r"(?s)2 problems.*row 2.*0 to 18.*row 3.*whole counts"):
        study.tell(write_csv(tmp_path / "counts.csv", rows))
    study.tell(write_csv(tmp_path / "counts.csv", rows[2:]))
    assert [(run.value, run.trials) for run in study.runs[2:]] == [(22, 25), (3, 20)]


EARLIER = pd.DataFrame({"Dose": [0, 0, 1, 1, 10], "Response": [99.5, 99.5, 31, "<LOD", 6.25]})


def test_an_import_keeps_true_replicates_but_takes_no_table_twice(study, tmp_path):
    EARLIER.to_csv(tmp_path / "old.csv")
    assert len(study.add(tmp_path / "old.csv").changed) == 5
    assert study.add(EARLIER[::-1]).changed == []
    grown = pd.concat([EARLIER, pd.DataFrame({"Dose": [0], "Response": [99.5]})])
    assert [(run.batch, run.value) for run in study.add(grown).changed] == [(2, 99.5)]
    assert study.add(grown).changed == []
    assert len(study.add(EARLIER, again=True).changed) == 5


def test_an_edited_copy_of_an_import_is_not_counted_a_second_time(study):
    runs = study.add(EARLIER).changed
    with pytest.raises(ValueError, match="repeats 4 of the 5 rows"):
        study.add(EARLIER.replace(31, 13))
    study.tell({"id": [runs[2].id], "response": [13]}, correct=True)
    assert study.add(EARLIER).changed == study.add(EARLIER.replace(31, 13)).changed == []


def test_a_rounds_sheet_cannot_be_imported_beside_its_own_runs(study):
    with pytest.raises(ValueError, match="torchal tell"):
        study.add(measured(study.runs))


def test_results_that_were_told_are_not_imported_again_from_a_master_table(study):
    study.tell(results := measured(study.runs))
    master = pd.DataFrame(results).drop(columns="id")
    assert study.add(master).changed == []
    master["dose"] = [float(f"{dose:.3g}") for dose in master["dose"]]
    master.loc[16] = [3, 11.5]
    assert [run.value for run in study.add(master).changed] == [11.5]


def test_a_round_without_its_ids_is_not_imported_beside_its_pending_runs(study):
    results = pd.DataFrame(measured(study.runs)).drop(columns="id")
    with pytest.raises(ValueError, match=r"settings of round 1.*torchal tell"):
        study.add(results[2:])
    assert len(study.add(results, again=True).changed) == 16


def test_a_zero_beside_a_status_of_below_the_limit_is_no_zero(study):
    study.tell(sheet := one(study.runs[0], response=0, status="<LOD"))
    assert study.tell(one(study.runs[1], response="TNTC")).changed[0].status == "censored"
    study.add({"dose": [70], "response": [0], "status": ["BLQ"]})
    found = [(run.status, run.value, run.reported) for run in (study.runs[0], study.runs[-1])]
    assert found == [("censored", None, "<LOD"), ("censored", None, "BLQ")]
    assert study.tell(sheet).changed == []


def test_a_column_of_actual_settings_overrules_the_plan(study):
    first, second = (run.settings for run in study.runs[:2])
    sheet = measured(study.runs[:2]) | {"Actual_dose": [7.5, ""]}
    study.tell(sheet)
    found = [(run.settings, run.planned) for run in study.runs[:2]]
    assert found == [({"dose": 7.5}, first), (second, None)]
    assert study.tell(sheet).changed == []


@pytest.mark.parametrize("status", ["Failed QC", "outlier", "excluded: bubble", "do not use"])
def test_an_import_does_not_fit_a_number_that_its_status_disowns(study, status):
    table = {"dose": [1, 2], "response": [30, 99], "status": ["heart failure", status]}
    with pytest.raises(ValueError, match=r"(?s)1 problem.*row 3, column status.*write excluded"):
        study.add(table)


def test_an_import_keeps_a_censored_run_that_has_no_number(study):
    table = {"dose": [1, 50, 100], "response": [30, "", ""], "status": ["", "", "BLQ"]}
    found = [(run.status, run.reported) for run in study.add(table).changed]
    assert found == [("done", ""), ("censored", "BLQ")]
    assert study.add(table).changed == []


def test_results_that_were_imported_are_not_told_as_well(study):
    results = pd.DataFrame(measured(study.runs))
    study.add(results.drop(columns="id")[:5])
    with pytest.raises(ValueError, match=r"(?s)5 problems.*row 2: .* imported as drug-D1"):
        study.tell(results)
    study.tell(results.assign(status=["withdrawn"] * 5 + [""] * 11))
    assert sum(run.status == "done" for run in study.runs) == 16


def test_the_default_round_also_comes_as_a_workbook(study):
    suggestion = study.suggest()
    book = openpyxl.load_workbook(suggestion.workbook)
    assert [cell.value for cell in book.active["C"][1:]] == [r.settings["dose"] for r in study.runs]
    assert "round-1.xlsx or round-1.csv" in str(suggestion)


def test_a_label_that_a_spreadsheet_saved_as_a_number_is_the_planned_one(tmp_path):
    lots = ["1.1", "1.10", "007"]
    study = Study.create(tmp_path / "s", model={"surface": "y ~ lot"}, settings={"lot": lots})
    planned = [run.settings["lot"] for run in study.suggest(6).runs]
    ids = [run.id for run in study.runs]
    study.tell({"id": ids, "lot": list(map(float, planned)), "y": range(6)})
    assert [run.settings["lot"] for run in study.runs] == planned
    assert set(planned) == set(lots)
