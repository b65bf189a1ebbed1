"""Several compounds in one study, and their wells."""

from collections import Counter

import numpy as np
import pytest
import scipy.optimize

from tests.study.bench import contents, read_csv
from torchal.study import Study


def lines(folder, compounds, **sections):
    usual = {
        "model": {"formula": "y ~ a + b*x"},
        "parameters": {"a": 1, "b": 1},
        "likelihood": {"sd": 1, "sd_is_known": True},
        "settings": {"x": [0, 1, 2]},
        "goal": {"aim": "b within 0.1"},
    }
    return Study.create(folder / "lines", compounds=compounds, **usual | sections)


def compounds_of(runs):
    return Counter(run.settings["compound"] for run in runs)


def test_a_tighter_goal_gets_more_of_the_plate(tmp_path):
    # The sum of 1/(n limit^2) is least where n goes as 1/limit.
    study = lines(tmp_path, {"007": {}, "7": {"aim": "b within 0.3"}}, round={"plate": 96})
    counts = compounds_of(study.suggest().runs)
    assert counts["007"] == pytest.approx(72, abs=2)
    assert counts["007"] + counts["7"] == 96


def test_a_compound_that_is_done_or_retired_gets_no_runs(tmp_path):
    x = [0, 2] * 4
    data = {"compound": ["done"] * 8, "x": x, "y": np.add(x, np.sin(range(8)))}
    compounds = {"done": {"aim": "b within 3"}, "new": {}, "dropped": {"retired": True}}
    study = lines(tmp_path, compounds, data=data)
    assert compounds_of(study.suggest(12).runs) == {"new": 12}
    states = {name: each.state for name, each in study.status().compounds.items()}
    assert states == {"done": "met", "new": "not met", "dropped": "retired"}
    assert study.status().as_json()["goal_met"] is False


def test_compounds_that_do_not_fit_in_one_round_come_first_in_the_next(tmp_path):
    study = lines(tmp_path, list("ABCD"))
    first, second = (compounds_of(study.suggest(9, more=True).runs) for _ in range(2))
    assert (set(first), set(second)) == ({"A", "B"}, {"C", "D"})


def test_each_compound_is_fitted_to_its_own_runs_and_the_controls(tmp_path):
    study = lines(tmp_path, ["A", "B"], round={"controls": {"x": 0, "runs": 3}})
    runs = study.suggest(15).runs
    names, x = (np.array([run.settings[key] for run in runs]) for key in ("compound", "x"))
    assert ((names == "control") == (x == 0)).all()
    y = 1 + x * np.where(names == "A", 2, -1) + np.sin(range(15)) / 10
    study.tell({"id": [run.id for run in runs], "y": y})
    for name in "AB":
        own = np.isin(names, [name, "control"])
        expected, _ = scipy.optimize.curve_fit(lambda x, a, b: a + b * x, x[own], y[own])
        assert list(map(float, study.fit(name).parameters.values())) == pytest.approx(expected)
    with pytest.raises(ValueError, match="name one of A, B"):
        study.fit()
    assert study.score({"x": [0, 2] * 4}, "A").efficiency > 0.8


def test_all_compounds_share_the_setting_that_a_round_must_share(tmp_path):
    study = Study.create(
        tmp_path / "oven",
        model={"surface": "y ~ x + temp"},
        settings={"x": [0, 1], "temp": [20, 30, 40]},
        round={"shared": "temp"},
        compounds=list("ABC"),
    )
    assert len({run.settings["temp"] for run in study.suggest(18).runs}) == 1


@pytest.mark.parametrize(
    ("plate", "rows", "columns"), [(96, "BCDEFG", 11), (384, "BCDEFGHIJKLMNO", 23)]
)
def test_a_plate_without_edges_fills_its_inner_wells_and_no_more(tmp_path, plate, rows, columns):
    study = lines(tmp_path, {}, round={"plate": plate, "edges": False})
    inner = [f"{row}{n}" for row in rows for n in range(2, columns + 1)]
    before = contents(study.folder)
    with pytest.raises(ValueError, match=f"room for {len(inner)} runs"):
        study.suggest(len(inner) + 1)
    assert contents(study.folder) == before
    assert [row["well"] for row in read_csv(study.suggest().sheet)] == inner


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"compounds": ["A", "Control"]}, "run without one"),
        ({"compounds": {"A": {"aim": "K within 2"}}}, "the goal is about 'K'"),
        ({"compounds": ["A"], "round": {"controls": {"x": 2, "runs": 2}}}, "may hold a compound"),
        ({"compounds": ["A"], "round": {"controls": {"x": 2, "compound": "B"}}}, "not a possible"),
    ],
)
def test_compounds_that_are_described_wrongly_are_refused(tmp_path, sections, cause):
    with pytest.raises(ValueError, match=cause):
        lines(tmp_path, **sections)
