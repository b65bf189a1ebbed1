"""A dose of 0 in a formula that takes its logarithm."""

import numpy as np
import pytest
import scipy
import torch

import torchal as tal

DOSE, DEAD = np.array([0.0, 1, 2, 4, 8]), np.array([0, 2, 7, 13, 19])


def quantal(link="logit", **options):
    module = tal.Formula("dead ~ slope*log(dose/LD50)", {"slope": 2, "LD50": 30})
    return tal.Model(module, tal.Binomial(link=link), **options)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_a_control_with_no_deaths_changes_nothing(link):
    fit, without = (tal.fit(quantal(link), DOSE[i:], DEAD[i:], trials=20) for i in (0, 1))
    torch.testing.assert_close(fit.intervals(), without.intervals(), rtol=1e-4, atol=0)
    assert fit.converged
    assert fit.outliers() == []


@pytest.mark.parametrize(
    ("link", "chance", "dead"),
    [
        ("logit", scipy.special.expit, [2, 4, 7, 13, 19]),
        ("probit", scipy.special.ndtr, [2, 4, 7, 13, 19]),
        ("logit", scipy.special.expit, [0, 3, 3, 13, 20]),  # only the lowest dose shows it
    ],
)
def test_deaths_without_treatment_give_abbotts_formula(link, chance, dead):
    def loss(p):
        treated = np.append(0, chance(p[0] * np.log(DOSE[1:] / p[1])))
        return -scipy.stats.binom.logpmf(dead, 20, p[2] + (1 - p[2]) * treated).sum()

    best = scipy.optimize.minimize(loss, [2, 3, 0.1], method="Nelder-Mead", tol=1e-10)
    fit = tal.fit(quantal(link), DOSE, dead, trials=20)
    assert list(map(float, fit.parameters.values())) == pytest.approx(best.x, rel=1e-5)
    assert fit.log_likelihood == pytest.approx(-best.fun)


def test_selenium_agrees_with_drc(lab):
    table = lab("selenium").query("type == 1")
    fit = tal.fit(quantal(), table.conc.to_numpy(), table.dead, trials=table.total)
    assert float(fit.parameters["LD50"]) == pytest.approx(262.84, abs=0.05)
    assert "Abbott" in fit.summary()


def test_a_formula_that_is_linear_in_its_parameters_takes_controls_too():
    module, dead = tal.Formula("dead ~ a + b*log(dose)", {"a": 0, "b": 1}), [2, 4, 7, 13, 19]
    line = tal.fit(tal.Model(module, tal.Binomial()), DOSE, dead, trials=20)
    curve = tal.fit(quantal(), DOSE, dead, trials=20)
    assert line.aic == pytest.approx(curve.aic)
    torch.testing.assert_close(line.intervals()["b"], curve.intervals()["slope"], rtol=1e-3, atol=0)
