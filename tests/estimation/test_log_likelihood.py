"""Log-likelihoods with their constants, and fits under heavy tails."""

import numpy as np
import pytest
import scipy

import torchal as tal

X = np.linspace(0, 1, 12)
COUNTS = np.array([1, 0, 2, 2, 1, 4, 3, 5, 4, 7, 6, 7])


@pytest.mark.parametrize(
    ("name", "denominator"),
    [
        ("competitive", "Km*(1 + I/Ki) + S"),
        ("noncompetitive", "(Km + S)*(1 + I/Ki)"),
        ("uncompetitive", "Km + S*(1 + I/Ki)"),
    ],
)
def test_rival_models_have_rs_aic(lab, answers, name, denominator):
    table = lab("vmkmki").dropna()
    module = tal.Formula(f"v ~ Vm*S/({denominator})", {"Vm": 20, "Km": 20, "Ki": 50})
    fit = tal.fit(tal.Model(module, tal.Gaussian()), table, table.v)
    assert fit.aic == pytest.approx(answers["rival_models_vmkmki"]["AIC"][name])


@pytest.mark.parametrize(
    ("likelihood", "options", "density"),
    [
        (tal.Gaussian(0.7), {}, lambda z: scipy.stats.norm(z, 0.7).logpdf),
        (tal.StudentT(3, 0.7), {}, lambda z: scipy.stats.t(3, z, 0.7).logpdf),
        (tal.Poisson(), {}, lambda z: scipy.stats.poisson(np.exp(z)).logpmf),
        (
            tal.Binomial(),
            {"trials": 7 + np.arange(12)},
            lambda z: scipy.stats.binom(7 + np.arange(12), scipy.special.expit(z)).logpmf,
        ),
    ],
)
def test_the_log_likelihood_is_scipys(likelihood, options, density):
    fit = tal.fit(tal.Model(tal.Polynomial(1), likelihood), X, COUNTS, **options)
    expected = density(fit.predict(X).numpy())(COUNTS).sum()
    assert (fit.log_likelihood, fit.aic) == pytest.approx((expected, 4 - 2 * expected))


def test_students_t_is_one_distribution():
    tal.check_likelihood(tal.StudentT(5, 0.5))


def test_students_t_shrugs_off_a_dead_well(lab, answers):
    table, expected = lab("ryegrass_one_dead_well"), answers["robust_ryegrass"]
    plain, robust = (
        tal.fit(tal.Model(tal.FourParameterLogistic(), noise), table.conc, table.rootl)
        for noise in (tal.Gaussian(), tal.StudentT())
    )
    assert float(plain.parameters["EC50"]) == pytest.approx(expected["least_squares"], rel=1e-3)
    assert float(robust.parameters["EC50"]) == pytest.approx(expected["clean"], rel=0.05)
    assert robust.aic < plain.aic
