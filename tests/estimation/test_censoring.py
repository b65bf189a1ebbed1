"""Readings of which only a limit is known."""

import numpy as np
import pytest
import scipy
import torch

import torchal as tal

X = np.repeat([0.25, 0.5, 1, 2, 4, 6, 8, 12], 4)


def split(column):
    text = column.astype(str)
    return text.str.lstrip("<").astype(float), -text.str.startswith("<").astype(int)


def decay(likelihood):
    return tal.Model(tal.Formula("y ~ a*exp(-k*x)", {"a": 8, "k": 0.2}), likelihood)


def readings(power=0, sd=0.5):
    mean = 10 * np.exp(-0.3 * X)
    raw = mean + sd * mean**power * np.random.default_rng(0).normal(size=len(X))
    return raw.clip(1, 9), (raw > 9).astype(int) - (raw < 1)


def log_likelihood(y, sides, mean, sd):
    tails = scipy.stats.norm.logcdf(sides * (mean - y) / sd)
    return np.where(sides == 0, scipy.stats.norm.logpdf(y, mean, sd), tails).sum()


def test_a_line_agrees_with_survreg(lab, answers):
    table, expected = lab("Indometh_terminal_LOQ0.1"), answers["censored_Indometh"]
    y, sides = split(table.logconc)
    fit = tal.fit(tal.Model(tal.Polynomial(1), tal.Gaussian()), table.time, y, censored=sides)
    for found, key in ((fit.parameters, "Value"), (fit.stderr, "Std. Error")):
        wanted = [row[key] for row in expected["tobit"][:2]]
        assert found["coefficients"].tolist() == pytest.approx(wanted, rel=1e-5)
    assert (fit.sd, fit.log_likelihood) == pytest.approx((expected["scale"], expected["logLik"]))
    assert fit.converged
    assert "11 censored" in fit.summary()
    assert fit.censored.tolist() == sides.tolist()


def test_a_curve_agrees_with_r(lab, answers):
    table, expected = lab("sim_ic50_LOQ10"), answers["censored_ic50"]
    y, sides = split(table.y)
    model = tal.Model(tal.FourParameterLogistic(), tal.Gaussian())
    fit = tal.fit(model, table.dose, y, censored=sides)
    assert float(fit.parameters["EC50"]) == pytest.approx(expected["IC50"], rel=1e-4)
    assert fit.log_likelihood == pytest.approx(expected["logLik"], abs=1e-5)
    assert float(fit.stderr["E0"]) == pytest.approx(expected["se"][0], rel=0.02)
    assert fit.outliers() == []
    assert fit.lack_of_fit().p_value > 0.05


@pytest.mark.parametrize(("sd", "power"), [(None, 0), (0.5, 0), (0.2, 1)])
def test_both_sides_and_weights_agree_with_scipy(sd, power):
    y, sides = readings(power, sd or 0.5)
    weights = np.ones(len(X)) if power else np.tile([1.0, 2, 0.5, 4], 8)

    def loss(p):
        mean = p[0] * np.exp(-p[1] * X)
        return -log_likelihood(y, sides, mean, (sd or p[2]) * mean**power / weights**0.5)

    best = scipy.optimize.minimize(loss, [10, 0.3, 0.5], method="Nelder-Mead", tol=1e-10)
    model = decay(tal.Gaussian(sd, power=power))
    fit = tal.fit(model, X, y, censored=sides, weights=weights, errors="model")
    assert list(map(float, fit.parameters.values())) == pytest.approx(best.x[:2], rel=1e-6)
    assert fit.log_likelihood == pytest.approx(-best.fun)


@pytest.mark.parametrize("scale", [None, 0.5])
def test_students_t_agrees_with_scipy(scale):
    y, sides = readings()
    y[13], y[16], sides[16] = 2, 1, -1

    def loss(p):
        noise = scipy.stats.t(4, p[0] * np.exp(-p[1] * X), scale or p[2])
        return -np.choose(sides + 1, [noise.logcdf(y), noise.logpdf(y), noise.logsf(y)]).sum()

    best = scipy.optimize.minimize(loss, [10, 0.3, 0.5], method="Nelder-Mead", tol=1e-7)
    fit = tal.fit(decay(tal.StudentT(scale=scale)), X, y, censored=sides)
    assert list(map(float, fit.parameters.values())) == pytest.approx(best.x[:2], rel=1e-5)
    assert fit.log_likelihood == pytest.approx(-best.fun)


@pytest.mark.parametrize("likelihood", [tal.Gaussian(2), tal.StudentT(3, 2), tal.Poisson()])
def test_a_tails_share_is_its_curvature(likelihood):
    y, sides = torch.tensor([[5.0, 3.0], [-1, 1]], dtype=torch.float64)
    output = likelihood.rough_output(y + sides / 2)
    low, tail, high = (likelihood.tail(output + step, y, sides, 1.0) for step in (-1e-4, 0, 1e-4))
    curvature = tail.share * likelihood.information(output)
    torch.testing.assert_close(curvature, (high.slope - low.slope) / 2e-4)


def test_counts_too_many_and_too_few_agree_with_scipy():
    raw = np.random.default_rng(0).poisson(600 * np.exp(-0.5 * X))
    y, sides = raw.clip(5, 300), (raw > 300).astype(int) - (raw < 5)

    def loss(p):
        law = scipy.stats.poisson(np.exp(p[0] + p[1] * X))
        return -np.choose(sides + 1, [law.logcdf(y - 1), law.logpmf(y), law.logsf(y)]).sum()

    best = scipy.optimize.minimize(loss, [6, -0.5], method="Nelder-Mead", tol=1e-7)
    fit = tal.fit(tal.Model(tal.Polynomial(1), tal.Poisson()), X, y, censored=sides)
    assert fit.parameters["coefficients"].tolist() == pytest.approx(best.x, rel=1e-5)
    assert fit.log_likelihood == pytest.approx(-best.fun)
    assert fit.outliers() == []
    assert not fit.overdispersed


def test_growing_noise_of_unknown_size_is_fitted_at_its_own_weights():
    y, sides = readings(1, 0.2)
    fit = tal.fit(decay(tal.Gaussian(power=1)), X, y, censored=sides)
    weights = fit.predict(X) ** -2
    held = tal.fit(decay(tal.Gaussian()), X, y, censored=sides, weights=weights, errors="model")
    assert fit.converged
    torch.testing.assert_close(fit.parameters, held.parameters, rtol=1e-6, atol=0)
    torch.testing.assert_close(fit.stderr, held.stderr, rtol=1e-6, atol=0)


def test_a_censored_reading_that_the_fit_contradicts_is_an_outlier():
    y, sides = readings()
    y[20], sides[20] = 9, 1
    assert tal.fit(decay(tal.Gaussian()), X, y, censored=sides).outliers() == [20]


def test_limits_mark_the_readings_at_them():
    y, sides = readings()
    fit = tal.fit(decay(tal.Gaussian(limits=(1, 9))), X, y)
    assert fit.censored.tolist() == sides.tolist()
    assert fit.parameters == tal.fit(decay(tal.Gaussian()), X, y, censored=sides).parameters


@pytest.mark.parametrize("power", [0, 1])
def test_limits_leave_the_variance_of_the_score(power):
    likelihood = tal.Gaussian(0.3, power=power, limits=(0.9, 1.4))
    mean = torch.ones(100_000, 1, dtype=torch.float64)
    raw = likelihood.sample(mean, (mean.cumsum(0) - 0.5) / len(mean))
    y, sides = raw.clamp(0.9, 1.4), (raw > 1.4).double() - (raw < 0.9).double()
    scores = likelihood.slope(mean, y).where(sides == 0, likelihood.tail(mean, y, sides, 1.0).slope)
    factor = likelihood.factors(mean[:1], mean[:1, None])
    assert float(factor**2) == pytest.approx(float(scores.square().mean()), rel=1e-3)


def test_a_design_keeps_away_from_what_would_be_censored():
    def latest(**limits):
        model = decay(tal.Gaussian(0.1, power=1, **limits))
        return float(tal.optimal_design(model, tal.Box(0.25, 48)).points.max())

    assert latest() == pytest.approx(48)
    assert 18 < latest(limits=(0.1, None)) < 22.5  # the mean crosses the limit at 21.9


@pytest.mark.parametrize(
    ("likelihood", "sides", "message"),
    [
        (tal.Gaussian(), X > 6, "on which side"),
        (tal.Gaussian(), X, "censored holds 0.25 in row 0"),
        (tal.Gaussian(), -np.ones(32), "Every response is censored"),
        (tal.Binomial(3), -1 * (X > 6), "takes no censored readings"),
    ],
)
def test_bad_sides_are_refused(likelihood, sides, message):
    with pytest.raises(ValueError, match=message):
        tal.fit(decay(likelihood), X, np.ones(32), censored=sides)
