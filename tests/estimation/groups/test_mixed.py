"""Parameters that vary at random between groups."""

import math
import pickle

import numpy as np
import pytest
import scipy
import torch
from torch import nn

import torchal as tal

ORAL = "conc ~ Dose*ke*ka*(exp(-ke*Time) - exp(-ka*Time))/(Cl*(ka - ke))"
SIZES = [2, 3, 5, 8, 4]
GROUPS = np.repeat(list("abcde"), SIZES)
RNG = np.random.default_rng(3)
X = RNG.uniform(0, 2, len(GROUPS))
Y = 1 + 2 * X + np.repeat(RNG.normal(0, 0.6, 5), SIZES) + RNG.normal(0, 0.3, len(X))
DESIGN, SAME = np.stack([X**0, X], 1), GROUPS[:, None] == GROUPS


def line(random, sd=None):
    return tal.Model(tal.Formula("y ~ a + b*x", {"a": 0, "b": 1}), tal.Gaussian(sd), random=random)


def dense(between, within):
    """The restricted log-likelihood, the estimates and their covariance, from the whole matrix."""
    inverse = np.linalg.inv(between**2 * SAME + within**2 * np.eye(len(X)))
    covariance = np.linalg.inv(DESIGN.T @ inverse @ DESIGN)
    beta = covariance @ DESIGN.T @ inverse @ Y
    volumes = np.linalg.slogdet(inverse)[1] + np.linalg.slogdet(covariance)[1]
    return (volumes - (Y - DESIGN @ beta) @ inverse @ (Y - DESIGN @ beta)) / 2, beta, covariance


def test_unequal_groups_agree_with_the_whole_covariance_matrix():
    sds = scipy.optimize.minimize(lambda s: -dense(*s)[0], [1, 1], method="Nelder-Mead", tol=1e-9).x
    _, beta, covariance = dense(*sds)
    fit = tal.fit(line(["a"]), X, Y, groups=GROUPS)
    assert [fit.group_sd["a"], fit.sd] == pytest.approx(abs(sds), rel=1e-3)
    assert list(map(float, fit.parameters.values())) == pytest.approx(beta, rel=1e-4)
    np.testing.assert_allclose(fit.covariance, covariance, rtol=2e-3)
    own = fit.group_parameters["c"]
    assert float(fit.predict([2.0], groups="c")) == pytest.approx(float(own["a"] + 2 * own["b"]))
    assert float(fit.predict([2.0])) == pytest.approx(beta @ [1, 2], rel=1e-4)
    assert pickle.loads(pickle.dumps(fit)).group_sd == fit.group_sd


def test_a_prior_is_integrated_out():
    grid = (np.arange(600) + 0.5) / 200
    logs, betas, covariances = map(np.array, zip(*(dense(sd, 0.3) for sd in grid), strict=True))
    weights = scipy.special.softmax(logs - (grid / 0.5) ** 2 / 2)
    fit = tal.fit(line({"a": tal.GroupSd(0.5, "prior")}, 0.3), X, Y, groups=GROUPS)
    interval = fit.intervals()["a"]
    posterior = scipy.stats.norm(betas[:, 0], covariances[:, 0, 0] ** 0.5)
    held = weights @ (posterior.cdf(float(interval.high)) - posterior.cdf(float(interval.low)))
    assert held == pytest.approx(0.95, abs=1e-3)
    assert fit.group_sd["a"] == pytest.approx((weights @ grid**2) ** 0.5, rel=0.01)


@pytest.mark.parametrize("kind", ["prior", "known"])
def test_one_group_adds_the_stated_variance(kind):
    fit = tal.fit(line({"a": tal.GroupSd(0.5, kind)}), X, Y, groups=[1] * len(X))
    pooled = tal.fit(line(()), X, Y)
    assert float(fit.stderr["a"] ** 2 - pooled.stderr["a"] ** 2) == pytest.approx(0.25, rel=0.02)
    np.testing.assert_allclose(fit.intervals()["b"], pooled.intervals()["b"], rtol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_noise_free_groups_converge(count):
    dose = np.tile([0, 0.1, 0.2, 0.4, 1.6, 100], count)
    model = tal.Model(
        tal.FourParameterLogistic(), tal.Gaussian(), random={"EC50": tal.GroupSd(0.2, "prior")}
    )
    fit = tal.fit(model, dose, 100 / (1 + dose / 0.4), groups=np.arange(count).repeat(6))
    _, _, low, high = fit.derive("EC50")
    assert 0.2 < low < 0.4 < high < 0.8
    assert fit.lack_of_fit() is None


def ladders(seed, midpoint, sd):
    """Two days' dilution series, fitted as one and as two."""
    rng, days = np.random.default_rng(seed), np.arange(2).repeat(16)
    dose = np.tile([0, 0, *100 / 2.0 ** np.arange(14)], 2)
    y = 100 / (1 + dose / (midpoint * np.exp(sd * rng.normal(size=2))[days])) + rng.normal(0, 5, 32)
    curve, random = tal.FourParameterLogistic(), {"EC50": tal.GroupSd(0.2, "prior")}
    mixed = tal.fit(tal.Model(curve, tal.Gaussian(), random=random), dose, y, groups=days)
    return tal.fit(tal.Model(curve, tal.Gaussian()), dose, y), mixed


def test_a_very_potent_compound_does_not_become_a_step_at_the_lowest_dose():
    pooled, mixed = ladders(1, 1e-3, 0.2)
    assert mixed.parameters["slope"] < 2 * pooled.parameters["slope"]
    assert mixed.derive("EC50").low < 1e-3 < mixed.derive("EC50").high


def test_a_potency_that_runs_away_has_a_lower_limit_and_no_other():
    for fit in ladders(4, 300, 0.1):
        estimate, _, low, high = fit.derive("EC50")
        assert (estimate > 1e5, high) == (True, math.inf)
        assert float(low) == pytest.approx(29, rel=0.1)  # by a grid over the slope and the EC50


def test_a_random_parameters_limits_carry_over_to_its_reciprocal():
    _, fit = ladders(0, 1, 0.2)
    own, inverse = fit.derive("EC50"), fit.derive(lambda p: 1 / p["EC50"])
    assert [float(inverse.low), float(inverse.high)] == pytest.approx(
        [1 / float(own.high), 1 / float(own.low)], rel=0.05
    )


def test_a_known_sd_of_0_is_the_pooled_fit():
    fit = tal.fit(line({"a": tal.GroupSd(0, "known")}), X, Y, groups=GROUPS)
    torch.testing.assert_close(
        fit.intervals(), tal.fit(line(()), X, Y).intervals(), rtol=1e-4, atol=0
    )


def test_a_split_plot_agrees_with_lme(lab, answers):
    table = lab("sausage")
    model = tal.Model(tal.ResponseSurface("ys ~ (A+B+C+D)**2"), tal.Gaussian(), random="Intercept")
    fit = tal.fit(model, table, table.ys, groups=10 * table.Block + table.Gbatch)
    for row in answers["split_plot_sausage"]["fixed"][1:]:
        found = fit.intervals()[row["_row"]]
        high = row["Value"] + scipy.stats.t.ppf(0.975, row["DF"]) * row["Std.Error"]
        assert float(found.stderr) == pytest.approx(row["Std.Error"], rel=1e-3)
        assert float(found.high) == pytest.approx(high, abs=1e-5)


def test_theophylline_agrees_with_nlme(lab, answers):
    table, expected = lab("Theoph"), answers["population_Theoph"]
    module = tal.Formula(ORAL, {"ke": 0.1, "ka": 1.5, "Cl": 0.04})
    model = tal.Model(module, tal.Gaussian(), positive=["ke", "ka", "Cl"], random=["ka", "Cl"])
    fit = tal.fit(model, table, table.conc, groups=table.Subject)
    for name, row in zip(fit.names, expected["fixed"], strict=True):
        value, error = float(fit.parameters[name]), float(fit.stderr[name])
        assert math.log(value) == pytest.approx(row["Value"], abs=0.02 * row["Std.Error"])
        assert error / value == pytest.approx(row["Std.Error"], rel=0.04)
    assert fit.log_likelihood == pytest.approx(expected["logLik"], abs=0.01)
    assert fit.aic == pytest.approx(12 - 2 * fit.log_likelihood)


def test_rounds_have_their_own_estimates_and_an_interval_like_t_over_them(lab, answers):
    table, expected = lab("sim_day_effect"), answers["day_effect"]
    model = tal.Model(tal.FourParameterLogistic(), tal.Gaussian(), random=["EC50"])
    fit = tal.fit(model, table.dose, table.y, groups=table["round"])
    own = [float(each["EC50"]) for each in fit.by_group().group_parameters.values()]
    assert own == pytest.approx(expected["per_round_IC50"], rel=1e-3)
    limits = list(map(float, fit.intervals()["EC50"][2:]))
    assert limits == pytest.approx(expected["t_interval_over_rounds"], rel=0.03)


def test_censoring_groups_and_growing_noise_work_together():
    rng, dose = np.random.default_rng(0), np.tile(np.geomspace(0.02, 50, 16), 40)
    groups = np.arange(40).repeat(16)
    potency = np.exp(0.25 * scipy.stats.norm.ppf((groups + 0.5) / 40))
    y = 100 / (1 + dose / potency) * rng.normal(1, 0.1, len(dose))
    noise = tal.Gaussian(power="choose", limits=(10, None))
    model = tal.Model(
        tal.FourParameterLogistic(), noise, random={"EC50": tal.GroupSd(0.2, "prior")}
    )
    fit = tal.fit(model, dose, y, groups=groups)
    assert fit.converged
    assert float(fit.parameters["EC50"]) == pytest.approx(1, abs=0.04)
    assert fit.group_sd["EC50"] == pytest.approx(0.25, abs=0.03)
    sds = fit.sd * fit.model.likelihood.noise_variance(torch.tensor([20.0, 100.0])).sqrt()
    assert sds.tolist() == pytest.approx([2, 10], rel=0.15)


def test_groups_censoring_and_profiles_stay_on_the_device(device):
    def job(place):
        module = tal.Formula("y ~ a + b*x", {"a": 0, "b": 1}).to(place)
        noise = tal.Gaussian(power="choose", limits=(2, None))
        model = tal.Model(module, noise, random={"a": tal.GroupSd(1, "prior")})
        with torch.device("meta"):
            fit = tal.fit(model, X, Y, groups=GROUPS)
            return fit.derive("b"), fit.band([1.0]), fit.group_sd, fit.outliers()

    torch.testing.assert_close(job(device), job("cpu"), rtol=1e-4, atol=0, check_device=False)


def test_a_module_that_vmap_cannot_run_fits_alike():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.ones(()))

        def forward(self, x):
            return self.a + self.b * x[:, 0] if self.b < 1e9 else x[:, 0]

    fit = tal.fit(tal.Model(Branching(), tal.Gaussian(), random=["a"]), X, Y, groups=GROUPS)
    assert fit.group_sd == pytest.approx(tal.fit(line(["a"]), X, Y, groups=GROUPS).group_sd)


@pytest.mark.parametrize(
    ("random", "options", "message"),
    [
        (["a"], {}, "go together"),
        ([], {"groups": GROUPS}, "go together"),
        (["c"], {"groups": GROUPS}, "random names 'c'"),
        (["a"], {"groups": GROUPS[1:]}, "a label for each of 22 rows"),
        (["a"], {"groups": [math.nan, *range(21)]}, "no label in row 0"),
        (["a"], {"groups": [1] * 22}, "One group cannot show"),
        (["a"], {"groups": GROUPS, "weights": X}, "errors='model'"),
    ],
)
def test_bad_groups_are_refused(random, options, message):
    with pytest.raises(ValueError, match=message):
        tal.fit(line(random), X, Y, **options)
