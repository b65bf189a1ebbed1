"""Rounds, forecasts and verdicts, against algebra that is written out here."""

import math
from collections import Counter

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch

from tests.study.bench import contents, measured, read_csv, viability, write_csv
from torchal.study import Study


def logistic(dose, top, bottom, log_ic50, slope):
    return bottom + (top - bottom) * viability(dose, math.exp(log_ic50), slope) / 100


def ic50_fold(doses, ic50, slope=0.85, sd=5.0, top=100.0, bottom=0.0):
    """The 95% interval's factor, from finite differences and an inverse."""
    theta = np.array([top, bottom, math.log(ic50), slope])
    steps = 1e-6 * np.eye(4)
    jacobian = np.array([logistic(doses, *theta + h) - logistic(doses, *theta - h) for h in steps])
    variance = np.linalg.inv(jacobian @ jacobian.T / 4e-12)[2, 2]
    return math.exp(scipy.stats.t(len(doses) - 4).ppf(0.975) * sd * variance**0.5)


def column(runs, name="dose"):
    return [run.settings[name] for run in runs]


def line(folder, **sections):
    usual = {"model": {"surface": "y ~ x"}, "settings": {"x": "-1 to 1 in steps of 0.5"}}
    return Study.create(folder / "line", round={"sd": 0}, **usual | sections)


def test_the_first_sheet_has_ids_controls_a_random_order_and_only_possible_doses(study):
    rows = read_csv(study.folder / "round-1.csv")
    doses = [float(row["dose"]) for row in rows]
    assert list(rows[0]) == ["id", "order", "dose", "response", "status", "note"]
    assert len({row["id"] for row in rows}) == 16
    assert {row["response"] for row in rows} == {""}
    assert doses.count(0) >= 2
    assert set(doses) <= {0, *(100 / 2**k for k in range(14))}
    assert doses not in (sorted(doses), sorted(doses)[::-1])


@pytest.mark.parametrize("ic50", [0.05, 0.42, 5])
def test_the_first_round_serves_any_ic50_in_the_range(study, ic50):
    assert ic50_fold(column(study.runs), ic50) < 1.9


@pytest.mark.parametrize("guess", [0.004, 42, None])
def test_a_bare_guess_that_is_100_fold_off_or_none_still_gives_a_useful_round(tmp_path, guess):
    study = Study.create(
        tmp_path / "blind",
        model={"curve": "ic50"},
        parameters={"IC50": guess},
        settings={"dose": [0, "100 to 0.01 in 2-fold steps"]},
        goal={"aim": "IC50 within 1.15-fold"},
    )
    booked = study.suggest(16)
    assert ic50_fold(column(booked.runs), 0.42) < 1.9
    assert booked.round.forecast.startswith("No forecast")


def test_a_typed_formula_recovers_from_a_bad_guess_on_a_continuous_range(tmp_path):
    study, noise = (
        Study.create(
            tmp_path / "enzyme",
            model={"formula": "y ~ Vm*x/(K + x)"},
            parameters={"Vm": 100, "K": 6},
            settings={"x": "0 to 10"},
            round={"sd": 0},
            goal={"aim": "K within 15%"},
        ),
        np.random.default_rng(0),
    )
    for _ in range(2):
        runs = study.suggest(12).runs
        x = np.array(column(runs, "x"))
        study.tell({"id": [run.id for run in runs], "y": noise.normal(212 * x / (0.06 + x), 10)})
    assert 0.02 < np.median(x) < 0.2
    assert study.status().goal_met


def upper_limit(dispersion, rise):
    """Where the scaled deviance of 12 counts with a mean of 100 has risen so far."""
    return scipy.optimize.brentq(
        lambda rate: 24 * (rate - 100 - 100 * math.log(rate / 100)) / dispersion - rise, 100, 200
    )


@pytest.mark.parametrize("counts", [[60, 140, 75, 125] * 3, [90, 110, 95, 105] * 3])
def test_counts_that_scatter_too_much_do_not_meet_the_goal_early(tmp_path, counts):
    study = Study.create(
        tmp_path / "colonies",
        model={"formula": "y ~ log(rate*x)"},
        likelihood={"family": "poisson"},
        parameters={"rate": 50},
        settings={"x": [0.5, 1]},
        round={"sd": 0},
        goal={"aim": "rate within 10"},
        data={"x": [1] * 12, "y": counts},
    )
    status, variance = study.status(), np.var(counts, ddof=1)
    if variance < 100:
        assert status.progress[0].margin == pytest.approx(upper_limit(1, 1.96**2) - 100, rel=1e-3)
        assert status.goal_met
        return
    runs = np.arange(12, 200)
    reaches = scipy.stats.t.ppf(0.975, runs - 1)
    high = upper_limit(variance / 100, reaches[0] ** 2)
    assert float(study.fit().intervals()["rate"].high) == pytest.approx(high, rel=1e-3)
    assert (status.goal_met, status.progress[0].high) == (False, pytest.approx(high, rel=1e-3))
    assert 1 <= status.runs_needed / (reaches * np.sqrt(variance / runs) > 10).sum() < 1.25


def test_separated_outcomes_draw_the_next_round_to_their_step(tmp_path):
    x = [1, 2, 2.5, 3, 3.5, 4, 6, 8] * 2
    study = Study.create(
        tmp_path / "threshold",
        model={"formula": "y ~ b*(x - m)"},
        likelihood={"family": "bernoulli"},
        parameters={"b": "0.5 to 5", "m": "1 to 9"},
        settings={"x": "0 to 10 in steps of 0.5"},
        goal={"aim": "m within 0.5"},
        data={"x": x, "y": [int(each > 3.3) for each in x]},
    )
    assert study.status().goal_met is False
    assert all(1.5 <= each <= 5 for each in column(study.suggest(6).runs, "x"))


def test_a_round_too_small_for_the_model_says_how_large_it_must_be(tmp_path):
    study = Study.create(tmp_path / "drug")
    with pytest.raises(ValueError, match="ask for 5 or more"):
        study.suggest(4)
    assert len(study.suggest(5).runs) == 5


def test_the_same_seed_gives_the_same_round(study, tmp_path):
    twin, other = (Study.create(tmp_path / f"s{seed}", seed=seed) for seed in (0, 1))
    assert column(twin.suggest(16).runs) == column(study.runs) != column(other.suggest(16).runs)


def test_suggesting_again_books_nothing_and_leaves_a_half_filled_sheet_alone(study):
    sheet = study.folder / "round-1.csv"
    write_csv(sheet, [row | {"response": 1} for row in read_csv(sheet)[:3]])
    before = contents(study.folder)
    assert not study.suggest(16).is_new
    with pytest.raises(ValueError, match=r"more=True.*replace=True"):
        study.suggest(8)
    assert contents(study.folder) == before


@pytest.mark.parametrize("name", ["study.toml", "round-1.csv", "plan.txt", "nowhere/plan.csv"])
def test_a_sheet_that_cannot_be_written_books_nothing(study, name):
    before = contents(study.folder)
    with pytest.raises(ValueError, match=r"never overwritten|must end in|no folder"):
        study.suggest(8, more=True, sheet=study.folder / name)
    assert contents(study.folder) == before


def test_finished_and_pending_runs_count_but_failed_ones_do_not(tmp_path):
    study = line(tmp_path, data={"x": [-1] * 6 + [-0.5, 0, 0.5], "y": range(9)})
    first = study.suggest(6).runs
    assert column(first, "x") == [1] * 6
    assert Counter(column(study.suggest(4, more=True).runs, "x")) == {-1: 2, 1: 2}
    study.tell({"id": [run.id for run in first], "y": ["failed"] * 6})
    assert column(study.suggest(4, more=True).runs, "x") == [1] * 4


@pytest.mark.parametrize("x", ["-1 to 1", "-1 to 1 in steps of 0.5"])
def test_a_round_has_settings_far_enough_apart_to_test_the_shape(tmp_path, x):
    counts = Counter(column(line(tmp_path, settings={"x": x}).suggest(12).runs, "x"))
    assert len(counts) == 4
    assert np.diff(sorted(counts)).min() > 0.2
    assert counts[-1] == counts[1] == 5


def test_spare_settings_take_nothing_from_a_narrow_step(tmp_path):
    study = line(
        tmp_path,
        model={"formula": "y ~ low + rise/(1 + exp((middle - x)/width))"},
        parameters={"low": 0.1, "rise": 1, "middle": "49.99 to 50.01", "width": "0.29 to 0.31"},
        settings={"x": "20 to 80"},
    )
    x = np.array(column(study.suggest(8).runs, "x"))
    np.testing.assert_allclose(np.unique(x[abs(x - 50) < 1]), [49.7, 50.3], atol=0.11)
    assert np.diff(np.sort(x)).max() < 16


def test_a_later_round_has_more_settings_than_parameters_too(study):
    study.tell(measured(study.runs))
    assert len(set(column(study.suggest(16).runs))) >= 5


def test_a_setting_that_gave_only_censored_results_is_not_suggested_again(tmp_path):
    study = line(tmp_path, data={"x": [-1, 0, 1], "y": ["<LOD", 1, 2]})
    assert min(column(study.suggest(6).runs, "x")) == -0.5


def test_a_study_goes_on_though_every_setting_was_censored(tmp_path):
    study = line(tmp_path, data={"x": [-1, -0.5, 0, 0.5, 1], "y": ["<2"] * 5})
    assert {-1, 1} <= set(column(study.suggest(6).runs, "x"))


def test_a_forecast_for_many_factors_leaves_none_out(tmp_path):
    names = [f"x{n}" for n in range(12)]
    model, settings = {"surface": f"y ~ {' + '.join(names)}"}, {name: [-1, 1] for name in names}
    study = line(tmp_path, model=model, settings=settings, likelihood={"sd": 1})
    assert "x11 within" in study.suggest(16).round.forecast


def test_rounds_share_what_they_must_and_together_cover_it(tmp_path):
    study = Study.create(
        tmp_path / "oven",
        model={"surface": "y ~ time + temp + catalyst"},
        settings={"time": "0 to 10", "temp": "20 to 40 in steps of 10", "catalyst": ["A", "B"]},
        round={"shared": "temp", "controls": {"time": 0, "catalyst": "A"}},
    )
    rounds = [study.suggest(6, more=True).runs for _ in range(2)]
    assert sorted(tuple(set(column(runs, "temp"))) for runs in rounds) == [(20,), (40,)]
    for runs in rounds:
        assert (0, "A") in zip(column(runs, "time"), column(runs, "catalyst"), strict=True)
    study.tell({"id": [run.id for run in study.runs], "y": np.sin(range(12))})
    assert study.fit().identified


def test_small_rounds_count_on_later_ones_with_the_same_shared_setting(tmp_path):
    study = Study.create(
        tmp_path / "small",
        model={"surface": "y ~ (a + b + c + d)**2"},
        settings={name: [0, 1] for name in "abcd"},
        round={"shared": "a"},
    )
    runs = [run for _ in range(3) for run in study.suggest(4, more=True).runs]
    x = np.array([[1, *run.settings.values()] for run in runs])
    assert np.linalg.matrix_rank((x[:, None] * x[..., None]).reshape(12, -1)) == 11


def test_continuous_settings_are_short_numbers_that_obey_the_rule(tmp_path):
    study = Study.create(
        tmp_path / "ruled",
        model={"surface": "y ~ a + b + a:b"},
        settings={"a": "0 to 1", "b": "0 to 1"},
        round={"allowed": "3*a + 7*b <= 6.1"},
    )
    for run in study.suggest(6).runs:
        a, b = run.settings.values()
        assert 3 * a + 7 * b <= 6.1
        assert (float(f"{a:.4g}"), float(f"{b:.4g}")) == (a, b)


def test_status_and_the_next_forecast_agree_with_scipy(study):
    path = study.folder / "study.toml"
    path.write_text(path.read_text().replace("# sd = 0.1", "sd = 0"))
    study.tell(results := measured(study.runs))
    doses, y = np.array(results["dose"]), np.array(results["response"])
    theta, _ = scipy.optimize.curve_fit(logistic, doses, y, [100, 0, -1, 1], ftol=1e-14)
    sd = np.linalg.norm(y - logistic(doses, *theta)) / 12**0.5

    def rise(log_ic50):
        others = scipy.optimize.least_squares(
            lambda rest: (logistic(doses, *rest[:2], log_ic50, rest[2]) - y) / sd, [100, 0, 1]
        )
        return 2 * others.cost - 12 - scipy.stats.t(12).ppf(0.975) ** 2

    ends = np.array([scipy.optimize.brentq(rise, theta[2], theta[2] + step) for step in (-1, 1)])
    (progress,) = study.status().as_json()["progress"]
    assert progress["estimate"] == pytest.approx(math.exp(theta[2]), rel=1e-5)
    assert progress["interval"] == pytest.approx(np.exp(ends), rel=1e-3)
    assert progress["within"] == pytest.approx(np.exp(abs(ends - theta[2]).max()), rel=1e-3)
    assert not progress["met"]

    forecast = study.suggest(8).round.forecast
    expected = ic50_fold(column(study.runs), math.exp(theta[2]), theta[3], sd, *theta[:2])
    assert float(forecast.split("within ")[1].split("-")[0]) == pytest.approx(expected, abs=0.006)


def test_the_runs_needed_are_those_of_the_textbook_formula(tmp_path):
    # With half the runs at each end, the slope's error is sd / sqrt(n): 1.96 / 0.3 squared is 42.7.
    study = line(
        tmp_path,
        likelihood={"sd": 1, "sd_is_known": True},
        goal={"aim": "x within 0.3"},
        data={"x": [-1, 1, -1, 1], "y": [0, 1, 2, 3]},
    )
    assert (study.status().goal_met, study.status().runs_needed) == (False, 39)
    runs = study.suggest(42).runs
    assert (study.status().goal_met, study.status().runs_needed) == (False, 0)
    study.tell({"id": [run.id for run in runs], "y": column(runs, "x")})
    assert study.status().goal_met


def test_a_goal_of_prediction_is_about_the_population_in_the_file(tmp_path):
    goal = {"aim": "prediction within 0.1", "population": "people.csv", "confidence": 0.9}
    x = np.array([-1, -0.5, 0, 0.5, 1])
    study = line(
        tmp_path, likelihood={"sd": 2, "sd_is_known": True}, goal=goal, data={"x": x, "y": x**2}
    )
    write_csv(study.folder / "people.csv", [{"x": 0.8}, {"x": 1.0}])
    variance = 4 * (1 / 5 + (0.8**2 + 1) / 2 / 2.5)
    (progress,) = study.status().progress
    assert progress.margin == pytest.approx(scipy.stats.norm.ppf(0.95) * variance**0.5)
    assert column(study.suggest(10).runs, "x").count(1) >= 8


def test_a_goal_may_be_a_formula_in_the_parameters(tmp_path):
    study = line(
        tmp_path,
        model={"formula": "y ~ a + b*x"},
        parameters={"a": 1, "b": 1},
        likelihood={"sd": 1, "sd_is_known": True},
        goal={"aim": ["a + b within 50%", "a within 1"]},
        data={"x": [-1, 1, -1, 1], "y": [0, 2, 0, 2]},
    )
    total, first = study.status().as_json()["progress"]
    assert (total["estimate"], total["within"]) == pytest.approx((2, 98 * 0.5**0.5), rel=1e-3)
    assert (total["met"], first["met"], study.status().goal_met) == (False, True, False)


@pytest.mark.parametrize("ic50", [1e5, 1e-7])
def test_a_flat_response_never_meets_the_goal_and_the_study_goes_on(study, ic50):
    study.tell(measured(study.runs, ic50=ic50))
    assert (study.status().goal_met, study.status().runs_needed) == (False, None)
    assert len(set(column(study.suggest(16).runs))) > 2


def test_a_round_leaves_the_default_device_and_the_global_generator_alone(study):
    state = torch.get_rng_state()
    with torch.device("meta"):
        study.tell(measured(study.runs))
        assert study.status().runs_needed > 0
        assert len(study.suggest(8).runs) == 8
    assert torch.equal(state, torch.get_rng_state())


def test_a_plan_is_scored_in_place_of_a_round_that_has_not_begun(tmp_path):
    study = line(tmp_path, likelihood={"sd": 1, "sd_is_known": True}, goal={"aim": "x within 0.1"})
    study.suggest(8)
    score = study.score({"x": [-0.5, 0.5] * 8})
    assert score.efficiency == pytest.approx(0.25)
    assert "x within 0.98." in score.forecast
    assert score.suggested.efficiency > 0.85
    assert study.score({"x": [-0.5, 0.5], "Replicates": [8, 8]}).forecast == score.forecast
    useless = study.score({"x": [1]})
    assert (useless.efficiency, useless.suggested) == (0, None)
    assert "not determined" in useless.forecast
