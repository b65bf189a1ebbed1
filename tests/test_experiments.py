import csv

import pytest

import torchal as tal
from experiments import chwirut, theory
from experiments.paper import budget_size, perceptron_risk, pilot_size, regression_curve
from experiments.sweep import parser
from torchal.demo import demo


def options(folder):
    return parser("", replicates=4).parse_args(["--output", str(folder)])


def numbers(folder, name):
    assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    with (folder / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("script", "smaller", "name", "count"),
    [
        (regression_curve, {}, "figure1", 201),
        (perceptron_risk, {"BUDGETS": (100,), "PRIORS": {"a": 1.0, "b": 2.0}}, "figure2", 6),
        (pilot_size, {"PILOTS": (10, 200)}, "figure4_interior", 4),
        (budget_size, {"BUDGETS": (100,)}, "figure6", 6),
        (theory, {"LARGE_PILOTS": (100, 200), "SMALL_PILOTS": (10, 20)}, "theory", 8),
    ],
)
def test_a_script_writes_its_figure_and_numbers(
    script, smaller, name, count, tmp_path, monkeypatch
):
    for setting, value in smaller.items():
        monkeypatch.setattr(script, setting, value)
    script.main(options(tmp_path))
    assert len(numbers(tmp_path, name)) == count


def test_the_chwirut_replay_never_beats_nists_certified_fit(reference_data, tmp_path, monkeypatch):
    monkeypatch.setattr(chwirut, "BUDGETS", (200,))
    assert (len(chwirut.load().x), len(chwirut.load().levels)) == (214, 22)
    chwirut.main(options(tmp_path))
    certified = 2.3844771393e03 / 214
    assert all(
        certified < float(row["risk"]) < 1.3 * certified for row in numbers(tmp_path, "chwirut")
    )


def test_an_interrupted_figure_resumes_from_its_finished_points(tmp_path, monkeypatch):
    monkeypatch.setattr(pilot_size, "FIGURES", {"figure3": (2, 3)})
    monkeypatch.setattr(pilot_size, "PILOTS", (10, 20))
    measured, risk = [], tal.risk

    def interrupted_once(trainer, **settings):
        measured.append(trainer.strategy)
        if len(measured) == 3:
            raise KeyboardInterrupt
        return risk(trainer, **settings)

    monkeypatch.setattr(tal, "risk", interrupted_once, raising=False)
    with pytest.raises(KeyboardInterrupt):
        pilot_size.main(options(tmp_path))
    pilot_size.main(options(tmp_path))
    assert [strategy.pilot for strategy in measured[2:]] == [10, 10, 20]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["figure3.csv", "figure3.png"]
    assert len(numbers(tmp_path, "figure3")) == 4


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "hpu"])
def test_an_absent_device_is_refused_before_any_work(name, capsys):
    with pytest.raises(SystemExit):
        parser("", replicates=4).parse_args(["--device", name])
    assert f"{name!r} is not available here; use cpu" in capsys.readouterr().err


def test_the_demo_shows_active_learning_ahead(tmp_path):
    lines = [line.split() for line in demo(tmp_path / "demo.png").splitlines() if "+-" in line]
    assert len(lines) == 4
    assert all(float(line[4]) < 0.75 * float(line[1]) for line in lines)
    assert (tmp_path / "demo.png").stat().st_size > 10_000
