import csv

import pytest
import scipy.stats

import torchal as tal
from experiments import chwirut, theory
from experiments.paper import (
    budget_size,
    examples,
    flags,
    perceptron_risk,
    pilot_size,
    problems,
    regression_curve,
)
from experiments.sweep import parser, sweep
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
        if settings["replicates"] > 1:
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


def test_a_kept_point_is_not_used_for_a_truth_changed_in_code(tmp_path):
    trainer = tal.Trainer(problems.CUBIC, tal.Passive(), scipy.stats.beta(2, 3), 20)

    def interrupted():
        with sweep(options(tmp_path), "trial") as points:
            points.point({}, trainer, truth=problems.cubic)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    with sweep(options(tmp_path), "trial") as points:
        row = points.point({}, trainer, truth=lambda x: x**9)
    assert row["risk"] == pytest.approx(40 * tal.risk(trainer, lambda x: x**9, 4).mean)


def test_points_outlive_a_failure_to_draw_and_a_run_with_other_flags(tmp_path, monkeypatch):
    def run(*typed):
        typed = ["--output", str(tmp_path), "--replicates", "2", *typed]
        perceptron_risk.main(flags.parser("", perceptron=True).parse_args(typed))

    monkeypatch.setattr(perceptron_risk, "BUDGETS", (50,))
    monkeypatch.setattr(perceptron_risk, "PRIORS", {"a": 1.0, "b": 2.0})
    with monkeypatch.context() as broken:
        broken.setattr(perceptron_risk, "draw", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("--hidden", "1")
    run("--hidden", "4")
    assert len(numbers(tmp_path, "figure2")) == 6
    assert len(list(tmp_path.glob(".*.unfinished/*.json"))) == 6


@pytest.mark.parametrize("typed", [["--noise", "1"], ["--seed", "1"], ["--replicates", "2"]])
def test_only_the_published_settings_write_to_the_published_figures(typed):
    parse = flags.parser("", perceptron=False).parse_args
    assert flags.completed(parse([])).output == flags.PUBLISHED
    assert flags.completed(parse(typed)).output.parent == flags.PUBLISHED / "variants"


def test_the_papers_truth_has_the_same_limit_when_it_is_typed():
    typed = "2/(1 + exp(-5*x)) + 5/(1 + exp(x + 2)) - 1.5/(1 + exp(1 - 3*x))"
    limits = examples.perceptron(flags.Changes(truth=typed)).limits
    assert limits.trace == pytest.approx(problems.perceptron_limits().trace)


def test_the_limits_are_those_of_the_typed_truth_and_population():
    changes = flags.Changes(1, "2 / (1 + exp(1 - 4*x))", 0.5, "norm(0, scale=0.5)")
    model = problems.perceptron_model(hidden=1)
    for name, value in {"amplitude": 2, "weight": 4, "bias": -1}.items():
        getattr(model.module, name).data.fill_(value)
    expected = tal.Asymptotics(model, problems.PERCEPTRON_BINS, scipy.stats.norm(0, 0.5))
    assert examples.perceptron(changes).limits.trace == pytest.approx(expected.trace)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"truth": "sin(6*x)"}, "outside the model"),
        ({"population": "t(5)"}, "tails"),
        ({"hidden": 2}, "outside the model"),
        ({"hidden": 4}, "only 3 of the 4"),
        ({"hidden": 2, "truth": "1 / (1 + exp(-x))"}, "only 1 of the 2"),
        ({"hidden": 2, "truth": "tanh(2*x)"}, "adds a constant"),
    ],
)
def test_no_limit_is_claimed_where_the_theory_gives_none(changes, reason):
    changes = flags.Changes(**changes)
    example = examples.perceptron(changes) if changes.hidden else examples.cubic(changes, (2, 3))
    assert example.limits is None
    assert reason in example.obstacle


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("--truth", "a*x", "no value for ['a']"),
        ("--population", "beta(2, -3)", "does not allow"),
        ("--population", "describe(1)", "no continuous distribution"),
        ("--population", "norm(abs(1))", "is not valid"),
        ("--noise", "nan", "above 0"),
        ("--hidden", "0", "above 0"),
    ],
)
def test_a_bad_setting_is_refused_before_any_work(flag, text, message, capsys):
    with pytest.raises(SystemExit):
        flags.parser("", perceptron=True).parse_args([flag, text])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "hpu"])
def test_an_absent_device_is_refused_before_any_work(name, capsys):
    with pytest.raises(SystemExit):
        parser("", replicates=4).parse_args(["--device", name])
    assert f"{name!r} is not available here; use cpu" in capsys.readouterr().err


def test_the_demo_shows_active_learning_ahead(tmp_path):
    lines = [line.split() for line in demo(tmp_path / "demo.png").splitlines() if "+-" in line]
    assert len(lines) == 7
    assert all(float(line[4]) < 0.75 * float(line[1]) for line in lines)
    assert (tmp_path / "demo.png").stat().st_size > 10_000
