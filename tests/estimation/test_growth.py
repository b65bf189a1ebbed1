"""Noise whose growth with the mean comes from the data."""

import numpy as np
import pytest
import scipy

import torchal as tal

X = np.repeat(np.geomspace(0.02, 5, 10), 6)
MEAN, NOISE = 100 * X / (1 + X), np.random.default_rng(0).normal(size=60)


def fit_rates(y, **noise):
    return tal.fit(tal.Model(tal.MichaelisMenten(), tal.Gaussian(**noise)), X, y)


def test_the_power_agrees_with_gnls(lab, answers):
    table, expected = lab("Indometh"), answers["variance_model_Indometh"]
    module = tal.Formula("A*exp(-a*time) + B*exp(-b*time)", {"A": 2, "a": 2, "B": 0.5, "b": 0.2})
    fit = tal.fit(tal.Model(module, tal.Gaussian(power="auto")), table, table.conc)
    assert fit.model.likelihood.power == pytest.approx(expected["power"], abs=1e-3)
    assert fit.aic == pytest.approx(12 - 2 * expected["logLik"], abs=0.01)
    for row in expected["coef"]:
        found = list(map(float, fit.intervals()[row["_row"]][:2]))
        assert found == pytest.approx([row["Value"], row["Std.Error"]], rel=1e-3)


def test_the_data_choose_growth_only_where_they_show_it():
    even = fit_rates(MEAN + 2 * NOISE, power="choose")
    assert even.parameters == fit_rates(MEAN + 2 * NOISE).parameters
    assert "taken as constant" in even.summary()
    growing = fit_rates(MEAN * (1 + NOISE / 10), power="choose")
    assert growing.model.likelihood.power == pytest.approx(1, abs=0.15)
    assert "The data chose noise that grows" in growing.summary()


@pytest.mark.parametrize("power", ["auto", "choose"])
def test_a_blank_gets_a_floor(power):
    x, mean = np.append(X[6:], [0] * 6), np.append(MEAN[6:], [0] * 6)
    model = tal.Model(tal.MichaelisMenten(), tal.Gaussian(power=power))
    fit = tal.fit(model, x, mean + np.hypot(mean / 10, 0.5) * NOISE)
    assert fit.converged
    assert 1 < fit.model.likelihood.floor < 20  # it is 5


def test_least_squares_names_uneven_noise_and_not_its_tails():
    y = MEAN * (1 + NOISE / 10)
    y[-1] = 1.3 * MEAN[-1]
    fit = fit_rates(y)
    assert fit.residuals[-1] > 4
    assert fit.outliers() == []
    assert "clearly grows" in fit.summary()


def test_one_wild_reading_is_still_an_outlier():
    y = MEAN + 2 * NOISE
    y[-1] = 0
    assert fit_rates(y).outliers() == [59]
    assert "clearly grows" not in fit_rates(y).summary()


def decay(seed, power):
    time = np.repeat([0.5, 1, 2, 4, 6, 8, 12, 24], 2)
    y = 10 * np.exp(-0.3 * time) * np.random.default_rng([0, seed]).lognormal(0, 0.15, 16)
    module = tal.Formula("y ~ a*exp(-k*time)", {"a": 10, "k": 0.3})
    return tal.fit(tal.Model(module, tal.Gaussian(power=power)), time, y)


def test_two_faint_readings_that_agree_by_chance_do_not_take_over():
    _, _, low, high = decay(7, "choose").derive("k")
    assert low < 0.3 < high


def test_an_estimated_power_costs_satterthwaites_freedom():
    fit = decay(0, "auto")
    time, mean = fit.x[:, 0].numpy(), fit.predict(fit.x).numpy()
    power = fit.model.likelihood.power

    def factors(power):
        return np.stack([mean, -time * mean], 1) / mean[:, None] ** power

    def log_variance(power):
        return np.log(np.linalg.inv(factors(power).T @ factors(power))[1, 1])

    slopes = np.array([1, (log_variance(power + 1e-5) - log_variance(power)) / 1e-5])
    spare = 1 - np.diag(factors(power) @ np.linalg.pinv(factors(power)))
    terms = np.stack([mean**0, 2 * np.log(mean)])
    freedom = 2 / (slopes @ np.linalg.solve(terms * spare @ terms.T / 2, slopes))
    estimate, error, _, high = map(float, fit.derive("k", method="wald"))
    assert freedom < fit.freedom / 2
    assert (high - estimate) / error == pytest.approx(scipy.stats.t.ppf(0.975, freedom), rel=1e-3)


def test_a_few_rows_choose_no_noise():
    x = 2.0 ** np.arange(6)
    model = tal.Model(tal.Formula("y ~ a*x^b", {"a": 1, "b": 1}), tal.Gaussian(power="choose"))
    assert tal.fit(model, x, x**3 * (1 + NOISE[:6] / 10)).model.likelihood == tal.Gaussian()
