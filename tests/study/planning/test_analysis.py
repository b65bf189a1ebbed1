"""Verdicts on real lab data: rounds that differ, limits, a wrong model and no effect."""

import json

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.stats

from tests.study.bench import measured, read_csv, viability
from torchal.study import Study

DOSES = np.array([0, 0, *100 / 2.0 ** np.arange(14)])


def level(folder, *rounds, sd=None, noise=1):
    """Rounds whose runs all measure one number."""
    study = Study.create(
        folder / "level",
        model={"formula": "y ~ a*x"},
        likelihood={"sd": noise, "sd_is_known": True},
        parameters={"a": 1},
        settings={"x": [1]},
        round={"sd": sd, "runs": 4},
        goal={"aim": "a within 0.7"},
    )
    for mean in rounds:
        study.add({"x": [1] * 4, "y": mean + np.array([-1, 0.1, -0.1, 1])}, again=True)
    return study


@pytest.mark.parametrize("sd", [0, 0.5, {"a": 2}])
def test_a_stated_sd_between_rounds_adds_to_the_error_as_the_textbook_says(tmp_path, sd):
    status, variance = (
        level(tmp_path, 10, 11, sd=sd).status(),
        np.square(sd if sd != {"a": 2} else 2),
    )
    assert status.progress[0].margin == pytest.approx(
        1.96 * (variance / 2 + 1 / 8) ** 0.5, rel=1e-3
    )
    assert status.goal_met == (sd == 0)


def test_rounds_that_agree_are_judged_by_the_prior_integrated_out(tmp_path):
    means = np.array([10, 10.2, 9.9])

    def density(sd, margin):  # a half-normal prior of one run's noise, and a flat one on the mean
        total = sd**2 + 1 / 4
        weight = np.exp(-(sd**2) / 2 - 3 * means.var() / (2 * total)) / total
        return weight * (2 * scipy.stats.norm.cdf(margin / (total / 3) ** 0.5) - 1 - 0.95)

    expected = scipy.optimize.brentq(lambda m: scipy.integrate.quad(density, 0, 9, m)[0], 0.1, 9)
    status = level(tmp_path, *means).status()
    (progress,), interval = status.progress, status.fit.intervals()["a"]
    assert progress.margin == pytest.approx(expected, rel=0.02)
    assert (progress.low, progress.high) == pytest.approx(
        (float(interval.low), float(interval.high))
    )
    assert np.ravel(list(status.by_round.values())) == pytest.approx(means)
    assert "a in import 1: 10, import 2: 10.2, import 3: 9.9." in str(status)


def test_status_says_when_more_days_and_not_more_runs_are_needed(tmp_path):
    # (1 + 1/4)/R is under (0.7/1.96)^2 from R = 9.8, and 1/R alone from R = 7.8.
    status = level(tmp_path, 10, 11, sd=1).status()
    assert status.rounds_needed == 8
    assert "more days, not more runs" in str(status)
    status = level(tmp_path / "steady", 10, sd=0.1).status()
    assert (status.rounds_needed, status.runs_needed) == (None, 5)


def test_status_says_when_larger_rounds_would_save_most_of_the_days(tmp_path):
    # (0.36 + 9/4)/R is under (0.7/1.96)^2 from R = 20.5, and 0.36/R alone from R = 2.8.
    status = level(tmp_path, 10, sd=0.6, noise=3).status()
    assert (status.rounds_needed, status.fewest_rounds) == (20, 2)
    assert "more runs, over at least 2 more rounds" in str(status)


def test_days_that_differ_widen_the_interval_to_about_nlmes(tmp_path, reference_data):
    rows = read_csv(reference_data / "lab" / "sim_day_effect.csv")
    known = json.loads((reference_data / "lab" / "references.json").read_text())["day_effect"]
    study = Study.create(tmp_path / "days", model={"response": "y"})
    for day in dict.fromkeys(row["round"] for row in rows):
        study.add(reference_data / "lab" / "sim_day_effect.csv", where={"round": day}, again=True)
    status = study.status()
    (progress,) = status.progress
    found = [progress.low, progress.estimate, progress.high]
    assert found == pytest.approx(known["nlme_ML_IC50"], rel=0.06)
    own = np.ravel(list(status.by_round.values()))
    assert own == pytest.approx(known["per_round_IC50"], rel=0.02)
    assert (status.goal_met, status.rounds_needed > 1) == (False, True)


def test_a_shared_setting_is_tested_against_its_rounds(tmp_path):
    study = Study.create(
        tmp_path / "oven",
        model={"surface": "y ~ temp + time"},
        settings={"temp": [-1, 1], "time": [-1, 1]},
        round={"shared": "temp"},
    )
    noise, time = np.random.default_rng(0), np.tile([-1, 1], 4)
    temps, shifts = np.tile([-1, 1], 4), np.array([2, -1, -2, 1, 1, 2, -1, -2])
    for temp, shift in zip(temps, shifts, strict=True):
        y = noise.normal(temp + time + shift, 0.1)
        study.add({"temp": [temp] * 8, "time": time, "y": y}, again=True)
    errors = study.fit().stderr
    assert float(errors["temp"]) == pytest.approx((20 / 6 / 8) ** 0.5, rel=0.15)
    assert float(errors["time"]) == pytest.approx(0.1 / 8, rel=0.2)


def test_a_formulas_shared_setting_is_not_blamed_for_a_rate_that_shifts_by_day(tmp_path):
    time, noise = np.array([0, 1, 2, 4, 8, 12.0]), np.random.default_rng(0)
    study = Study.create(
        tmp_path / "shelf",
        model={"formula": "y ~ A*exp(-k*time*Q^((temp - 25)/10))"},
        parameters={"A": 100, "k": 0.1, "Q": 2},
        settings={"temp": [25, 35], "time": time},
        round={"shared": "temp"},
        goal={"aim": "Q within 30%"},
    )
    for temp, rate in [(25, 0.08), (35, 0.2), (25, 0.12), (35, 0.2)]:
        y = noise.normal(100 * np.exp(-rate * time), 2)
        study.add({"temp": [temp] * 6, "time": time, "y": y}, again=True)
    status = study.status()
    assert (status.is_rejected, status.goal_met) == (False, False)
    assert status.progress[0].low < 0.2 / 0.12 < 0.2 / 0.08 < status.progress[0].high


@pytest.mark.parametrize(
    ("words", "likelihood", "limit", "said"),
    [
        ("<3", {}, 3, None),
        ("<LOD", {}, 4.1, "below 4.1, the least number reported"),
        ("BLQ", {"lower_limit": 3.5}, 3.5, "below 3.5, the stated lower limit"),
    ],
)
def test_a_reading_below_a_limit_counts_at_that_limit(tmp_path, words, likelihood, limit, said):
    x, y = np.arange(8.0), [10.2, 8.4, 7.1, 5.2, 4.1]

    def loss(theta):
        means, sd = theta[0] + theta[1] * x, np.exp(theta[2])
        known = scipy.stats.norm.logpdf(y, means[:5], sd).sum()
        return -known - scipy.stats.norm.logcdf(limit, means[5:], sd).sum()

    expected = scipy.optimize.minimize(loss, [10, -1, -1], method="Nelder-Mead", tol=1e-9).x[:2]
    status = Study.create(
        tmp_path / "line",
        model={"surface": "y ~ x"},
        likelihood=likelihood | {"power": 0},
        settings={"x": "0 to 7"},
        data={"x": x, "y": [*y, *[words] * 3]},
    ).status()
    assert list(map(float, status.fit.parameters.values())) == pytest.approx(expected, rel=1e-4)
    assert [said in line for line in status.cautions] == [True] * bool(said)


def test_a_limit_changes_sides_with_a_reciprocal(tmp_path):
    data = {"x": [1, 2, 3, 4], "y": [1, 0.52, 0.33, "<0.3"]}
    model, settings = {"surface": "1/y ~ x"}, {"x": "1 to 4"}
    fit = Study.create(tmp_path / "inverse", model=model, settings=settings, data=data).fit()
    assert (fit.censored.tolist(), float(fit.y[3])) == ([0, 0, 0, 1], pytest.approx(1 / 0.3))


def test_plans_keep_away_from_times_that_will_be_censored(tmp_path):
    study = Study.create(
        tmp_path / "decay",
        model={"formula": "y ~ A*exp(-k*time)"},
        likelihood={"power": 1},
        parameters={"A": 10, "k": "0.05 to 1"},
        settings={"time": "0.25 to 48"},
        goal={"aim": "k within 30%"},
    )
    noise = np.random.default_rng(0)
    for _ in range(2):
        runs = study.suggest(12).runs
        times = np.array([run.settings["time"] for run in runs])
        y = [v if v > 0.1 else "<0.1" for v in 10 * np.exp(-0.3 * times) * noise.normal(1, 0.1, 12)]
        study.tell({"id": [run.id for run in runs], "y": y})
    assert y.count("<0.1") <= 2
    assert 12 < np.sort(times)[-3] < 16  # the mean reaches the limit at 15.4


def test_the_data_choose_noise_that_grows_unless_the_power_is_stated(tmp_path):
    x = np.tile(np.geomspace(1, 100, 10), 6)
    data = {"x": x, "y": 2 * x * np.random.default_rng(0).normal(1, 0.1, 60)}
    sections = {"model": {"surface": "y ~ x"}, "settings": {"x": "1 to 100"}, "data": data}
    chosen = Study.create(tmp_path / "free", **sections)
    assert chosen.fit().model.likelihood.power == pytest.approx(1, abs=0.2)
    assert "chose noise that grows" in " ".join(str(chosen.status()).split())
    stated = Study.create(tmp_path / "even", likelihood={"power": 0}, **sections).fit()
    assert float(stated.parameters["x"]) == pytest.approx(np.polyfit(x, data["y"], 1)[0])


def test_a_model_that_the_data_reject_does_not_meet_its_goal(tmp_path):
    x = np.repeat(np.arange(5.0), 3)
    status = Study.create(
        tmp_path / "bent",
        model={"surface": "y ~ x"},
        settings={"x": "0 to 4"},
        round={"sd": 0},
        goal={"aim": "x within 5"},
        data={"x": x, "y": x**2 + np.sin(range(15)) / 10},
    ).status()
    assert (status.progress[0].is_met, status.is_rejected, status.goal_met) == (True, True, False)
    assert "needs a model that follows the data" in str(status)


@pytest.mark.parametrize(
    ("doses", "ic50", "sd", "is_inactive"),
    [
        (DOSES, 1e6, 5, True),
        (DOSES, np.inf, 0, True),
        (DOSES, 100, 5, False),
        (DOSES, 100, 15, False),
        (DOSES[DOSES < 50], 1e6, 5, False),
        (DOSES[2:], 1e-7, 5, False),
        (DOSES, 1e6, 60, False),
    ],
    ids=["flat", "constant", "weak", "noisy", "top untried", "every dose kills", "drowned"],
)
def test_only_a_compound_that_shows_no_effect_is_called_inactive(
    tmp_path, doses, ic50, sd, is_inactive
):
    y = np.random.default_rng(0).normal(viability(doses, ic50), sd)
    status = Study.create(tmp_path / "drug", data={"dose": doses, "response": y}).status()
    assert (status.is_inactive, "inactive" in str(status)) == (is_inactive, is_inactive)
    assert status.goal_met is False


def test_an_inactive_compound_may_have_readings_off_the_scale(tmp_path):
    y = [v if v < 105 else ">105" for v in np.random.default_rng(0).normal(100, 5, 16)]
    assert Study.create(tmp_path / "drug", data={"dose": DOSES, "response": y}).status().is_inactive


def test_plates_that_differ_in_gain_do_not_reject_the_model(tmp_path):
    study, noise = Study.create(tmp_path / "drug"), np.random.default_rng(0)
    for gain in (0.85, 1, 1.15):
        y = gain * viability(np.repeat(DOSES, 2), 0.5) + noise.normal(0, 2, 32)
        study.add({"dose": np.repeat(DOSES, 2), "response": y}, again=True)
    status = study.status()
    assert status.goal_met
    assert status.fit.group_sd["E0"] == pytest.approx(15, rel=0.35)


def test_a_formulas_scale_shifts_by_factors(tmp_path):
    x = np.geomspace(0.1, 10, 8)
    status = Study.create(
        tmp_path / "enzyme",
        model={"formula": "y ~ Vm*x/(K + x)"},
        likelihood={"sd": 0.01, "sd_is_known": True},
        parameters={"Vm": 100, "K": 1},
        settings={"x": x},
        round={"sd": 0.3},
        goal={"aim": "K within 1.3-fold"},
        data={"x": x, "y": 100 * x / (2 + x)},
    ).status()
    limits = status.progress[0].low, status.progress[0].high
    assert limits == pytest.approx(2 * np.exp([-1.96 * 0.3, 1.96 * 0.3]), rel=1e-3)


def test_counts_that_were_too_many_are_fitted(tmp_path):
    status = Study.create(
        tmp_path / "plates",
        model={"surface": "y ~ x"},
        likelihood={"family": "poisson"},
        settings={"x": "0 to 4"},
        data={"x": range(6), "y": [">300", 200, 20, 2, "<0.5", "<0"]},
    ).status()
    assert status.fit.censored.tolist() == [1, 0, 0, 0, -1]
    assert float(status.fit.parameters["x"]) == pytest.approx(-np.log(10), rel=0.03)
    assert "Left out" in status.cautions[0]


def test_an_ld50_study_takes_untreated_controls_of_which_some_die(tmp_path):
    study = Study.create(
        tmp_path / "beetles",
        model={"formula": "killed ~ slope*log(dose/LD50)"},
        likelihood={"family": "binomial", "trials": 200},
        parameters={"slope": 2, "LD50": "1 to 10"},
        settings={"dose": [0, "32 to 0.5 in 2-fold steps"]},
        round={"controls": {"dose": 0, "runs": 2}},
        goal={"aim": "LD50 within 20%"},
    )
    for _ in range(2):
        runs = study.suggest(8).runs
        doses = np.array([run.settings["dose"] for run in runs])
        assert (doses == 0).sum() == 2
        killed = np.round(200 * (0.1 + 0.9 * doses**2 / (16 + doses**2)))
        study.tell({"id": [run.id for run in runs], "killed": killed})
    estimates = {name: float(value) for name, value in study.status().fit.parameters.items()}
    assert estimates == pytest.approx({"slope": 2, "LD50": 4, "background": 0.1}, rel=0.02)
    assert "background" in study.report().read_text(encoding="utf-8")


def test_a_change_to_the_files_reaches_a_study_that_is_already_open(study):
    study.tell(measured(study.runs))
    before, path = study.status().progress[0].margin, study.folder / "study.toml"
    path.write_text(path.read_text().replace("# sd = 0.1", "sd = 0"))
    steady = study.status().progress[0].margin
    Study(study.folder).tell({"id": [study.runs[0].id], "response": ["failed"]}, correct=True)
    assert steady < before
    assert study.fit().rows_used == 15
