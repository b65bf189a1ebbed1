"""Profile-likelihood limits."""

import math

import numpy as np
import pytest
import scipy

import torchal as tal
from torchal.estimation.fitting import quiet_fit

X = np.linspace(0, 1, 8)
NOISE = np.random.default_rng(1).normal(size=8)


def limits(interval):
    return [float(interval.low), float(interval.high)]


def test_a_weak_compound_has_rs_lopsided_interval(lab, answers):
    table, expected = lab("sim_weak_compound"), answers["profile_weak_compound"]
    fit = tal.fit(tal.Model(tal.FourParameterLogistic(), tal.Gaussian()), table.dose, table.y)
    wanted = [expected["low"], expected["high"]]
    assert limits(fit.intervals()["EC50"]) == pytest.approx(wanted, rel=1e-3)
    assert limits(fit.derive(lambda p: p["EC50"].log10())) == pytest.approx(np.log10(wanted), 1e-3)
    assert limits(fit.intervals(method="wald")["EC50"]) == pytest.approx([20.5, 67.1], abs=0.1)
    assert fit.intervals(0.99)["EC50"].high == math.inf


def test_limits_agree_with_confint(lab, answers):
    table = lab("vmkmki").dropna()
    module = tal.Formula("v ~ Vm*S/(Km*(1 + I/Ki) + S)", {"Vm": 20, "Km": 20, "Ki": 50})
    found = tal.fit(tal.Model(module, tal.Gaussian()), table, table.v).intervals()
    for row in answers["rival_models_vmkmki"]["profile_competitive"]:
        assert limits(found[row["_row"]]) == pytest.approx([row["2.5%"], row["97.5%"]], rel=2e-4)


def test_a_ratio_in_a_line_gets_fiellers_limits():
    model = tal.Model(tal.Formula("y ~ a + b*x", {"a": 0, "b": 1}), tal.Gaussian())
    fit = tal.fit(model, X, 1 + 2 * X + 0.5 * NOISE)
    theta = np.array(list(map(float, fit.parameters.values())))
    form = np.outer(theta, theta) - scipy.stats.t.ppf(0.975, 6) ** 2 * fit.covariance.numpy()
    roots = np.sort(np.roots([form[1, 1], -2 * form[0, 1], form[0, 0]]))
    assert limits(fit.derive(lambda p: p["a"] / p["b"])) == pytest.approx(roots, rel=1e-4)


def test_a_bound_ends_an_interval():
    module = tal.Formula("y ~ a*exp(-k*x)", {"a": 1, "k": 0.3})
    fit = tal.fit(
        tal.Model(module, tal.Gaussian(), bounds={"k": (0, 0.5)}), X, 1 - 0.2 * X + NOISE / 3
    )
    assert limits(fit.intervals()["k"]) == [0, 0.5]
    assert limits(fit.derive(lambda p: 1 + 2 * p["k"])) == pytest.approx([1, 2])


def test_a_curve_that_never_bends_has_only_a_lower_limit():
    x, y = X + 0.1, 3 * (X + 0.1) + 0.1 * NOISE
    fit = tal.fit(tal.Model(tal.MichaelisMenten(), tal.Gaussian()), x, y - 0.1 * x**2)
    low, high = limits(fit.intervals()["K"])
    shape = x / (low + x)
    least = np.linalg.lstsq(shape[:, None], y - 0.1 * x**2)[1][0]
    assert (least - fit.deviance) / fit.sd**2 == pytest.approx(scipy.stats.f.ppf(0.95, 1, 6), 1e-3)
    assert high == math.inf


def test_an_inactive_compound_has_no_potency():
    dose = np.repeat(np.geomspace(0.05, 50, 8), 3)
    for y in np.random.default_rng(0).normal(100, 4, (3, 24)):
        fit = quiet_fit(tal.Model(tal.FourParameterLogistic(), tal.Gaussian()), dose, y)
        assert fit.derive("EC50").high == math.inf


def test_sandwich_errors_keep_their_own_intervals():
    model = tal.Model(tal.Formula("y ~ exp(k*x)", {"k": 1}), tal.Gaussian())
    fit = tal.fit(model, X, np.exp(X) + NOISE / 3, errors="sandwich")
    assert sum(limits(fit.intervals()["k"])) == pytest.approx(2 * float(fit.parameters["k"]))
    with pytest.raises(ValueError, match="no profile likelihood"):
        fit.intervals(method="profile")


@pytest.mark.parametrize("seed", [29, 35, 65])
def test_a_faint_effect_that_is_fitted_as_a_step_need_not_be_steep(seed):
    dose = np.repeat([0, *100 / 3.0 ** np.arange(7)], 2)
    y = np.random.default_rng([1, seed]).normal(90 + 10 / (1 + dose / 10), 4)
    fit = tal.fit(tal.Model(tal.FourParameterLogistic(), tal.Gaussian()), dose, y)
    gentle = min(
        np.polyfit(1 / (1 + (dose / midpoint) ** 3), y, 1, full=True)[1][0]
        for midpoint in np.geomspace(0.1, 100, 200)
    )
    assert (gentle - fit.deviance) / fit.sd**2 < scipy.stats.f.ppf(0.95, 1, 12)
    assert fit.derive("slope").low < 3
