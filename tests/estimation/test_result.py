import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from torch import nn

import torchal as tal

X = np.linspace(0.1, 4, 30)
NOISE = np.random.default_rng(1).normal(size=30)
Y = 1 + 2 * X + 0.3 * NOISE.clip(-2, 2)
DESIGN = np.vander(X, 2, increasing=True)


def fit_formula(formula, start, x=X, y=Y, likelihood=None, **options):
    model = tal.Model(tal.Formula(formula, start), likelihood or tal.Gaussian(), **options)
    return tal.fit(model, x, y)


def fit_line(x=X, y=Y, likelihood=None, **options):
    return fit_formula("y ~ a + b*x", {"a": 1, "b": 1}, x, y, likelihood, **options)


def test_intervals_and_bands_are_the_textbook_ones():
    fit, line, reach = fit_line(), scipy.stats.linregress(X, Y), scipy.stats.t.ppf(0.95, 28)
    slope = fit.intervals(0.9)["b"]
    expected = line.slope + np.array([-reach, reach]) * line.stderr
    np.testing.assert_allclose([slope.low, slope.high], expected)
    np.testing.assert_allclose(fit.covariance, fit.sd**2 * np.linalg.inv(DESIGN.T @ DESIGN))
    new = np.array([0.0, 9.0])
    leverage = 1 / 30 + (new - X.mean()) ** 2 / (30 * X.var())
    for kind, share in (("mean", leverage), ("output", leverage), ("observation", 1 + leverage)):
        band = fit.band(new, 0.9, kind=kind)
        np.testing.assert_allclose(band.high - fit.predict(new), reach * fit.sd * share**0.5)


def test_known_noise_gets_normal_intervals():
    slope = fit_line(likelihood=tal.Gaussian(0.3)).derive("b")
    assert (slope.high - slope.estimate) / slope.stderr == pytest.approx(1.959964)


def test_a_derived_quantity_matches_the_fit_that_has_it_as_a_parameter():
    direct = fit_formula("y ~ b*(x + r)", {"b": 1, "r": 1}, positive=["r"]).derive("r")
    derived = fit_line().derive(lambda p: p["a"] / p["b"], log=True)
    np.testing.assert_allclose(derived, direct, rtol=1e-7)
    wald = fit_line().derive(lambda p: p["a"] / p["b"], log=True, method="wald")
    assert wald.low * wald.high == pytest.approx(wald.estimate**2)
    assert fit_line().derive(lambda p: [p["a"], p["a"] + p["b"]]).low.shape == (2,)


def test_samples_have_the_covariance():
    fit = fit_line()
    draws = torch.stack(list(fit.sample(20_000).values()))
    torch.testing.assert_close(draws.cov(), fit.covariance, rtol=0.04, atol=0)


def test_a_count_band_is_the_link_of_the_output_band():
    counts = np.random.default_rng(0).poisson(np.exp(1 + 0.5 * X))
    fit = fit_line(np.tile(X, 100), np.tile(counts, 100), tal.Poisson())
    mean, output, new = (fit.band(X, kind=kind) for kind in ("mean", "output", "observation"))
    torch.testing.assert_close(mean.low, output.low.exp())
    torch.testing.assert_close(mean.stderr, mean.estimate * output.stderr)
    np.testing.assert_allclose(new.high, scipy.stats.poisson.ppf(0.975, mean.estimate), atol=1)


def test_redundant_parameters_are_named_and_their_product_is_not():
    fit, plain = fit_formula("y ~ a + b*c*x", {"a": 1, "b": 1, "c": 2}), fit_line()
    assert fit.converged
    assert (fit.identified, fit.undetermined) == (False, ["b", "c"])
    assert fit.derive("b")[1:] == (torch.inf, -torch.inf, torch.inf)
    assert fit.covariance.diag().isinf().tolist() == [False, True, True]
    np.testing.assert_allclose(fit.derive("a"), plain.derive("a"))
    np.testing.assert_allclose(fit.derive(lambda p: p["b"] * p["c"]), plain.derive("b"))
    np.testing.assert_allclose(fit.band(X).high, plain.band(X).high)
    assert "do not determine b, c" in fit.summary()


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_an_input_that_never_varied_spoils_only_predictions_that_vary_it(unit):
    x = np.column_stack([X, 0 * X])
    fit = fit_formula("y ~ a + b*x + c*z", {"a": 0, "b": 0, "c": 0}, x)
    assert fit.undetermined == ["c"]
    assert fit.band([[1, 0], [1, unit]]).stderr.isinf().tolist() == [False, True]


def test_a_parameter_on_a_plateau_is_undetermined():
    y = np.where(X > 0.1, 5 + 0.1 * NOISE, 6)
    fit = fit_formula("y ~ a*(1 - exp(-k*x))", {"a": 4, "k": 10}, y=y)
    assert fit.undetermined == ["k"]
    assert fit.derive(lambda p: 1 / p["k"]).stderr == torch.inf
    assert fit.stderr["a"] < 0.1


def test_as_many_parameters_as_rows_leave_the_noise_unknown():
    fit = fit_line(X[:2], Y[:2])
    assert fit.converged
    assert (fit.undetermined, fit.lack_of_fit(), fit.outliers()) == (["a", "b"], None, [])
    assert fit.band(X, kind="observation").high.isinf().all()
    assert "No residuals are left" in fit.summary()
    assert fit_line(X[:2], Y[:2], tal.Gaussian(1.0)).identified


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_perfect_separation_is_named(link):
    with pytest.warns(tal.ConvergenceWarning, match="separation, so a, b can grow"):
        fit = fit_line(y=X > 2, likelihood=tal.Bernoulli(link))
    assert (fit.separated, fit.converged, fit.stderr["b"]) == (True, False, torch.inf)
    tamed = fit_line(y=X > 2, likelihood=tal.Bernoulli(link), prior_sd=10.0)
    assert tamed.converged
    assert tamed.identified


@pytest.mark.parametrize("likelihood", [tal.Bernoulli(), tal.Poisson()])
def test_one_group_with_no_events_spoils_only_its_own_parameter(likelihood):
    group = X > 3
    y = (NOISE > 0) & ~group
    with pytest.warns(tal.ConvergenceWarning, match="so b can grow"):
        fit = fit_line(group, y, likelihood)
    rest = fit_formula("y ~ a + 0*x", {"a": 0}, X[~group], y[~group], likelihood)
    np.testing.assert_allclose(fit.derive("a"), rest.derive("a"), atol=1e-7)


def test_far_points_that_agree_are_not_separation():
    fit = fit_line(np.r_[X, -500, 500], np.r_[X + NOISE > 2, 0, 1], tal.Bernoulli())
    assert fit.converged
    assert fit.identified


def test_a_softmax_has_the_bands_of_the_equivalent_logit():
    labels = X + NOISE > 2
    softmax = tal.fit(tal.Model(nn.Linear(1, 2), tal.Categorical()), X, labels)
    assert softmax.converged
    assert not softmax.identified
    logit = fit_line(y=labels, likelihood=tal.Bernoulli())
    for found, expected in zip(softmax.band(X), logit.band(X), strict=True):
        torch.testing.assert_close(found[:, 1], expected)
    np.testing.assert_allclose(softmax.lack_of_fit(), logit.lack_of_fit(), rtol=0.5)


def test_one_separated_class_is_found():
    labels = np.where(X > 3, 2, NOISE > 0)
    with pytest.warns(tal.ConvergenceWarning, match="separation"):
        fit = tal.fit(tal.Model(nn.Linear(1, 3), tal.Categorical()), X, labels)
    assert fit.derive(lambda p: p["weight"][1] - p["weight"][0]).stderr.isfinite()
    assert fit.derive(lambda p: p["weight"][2] - p["weight"][0]).stderr.isinf()


def test_residuals_are_studentised_and_flag_an_outlier():
    y = Y + 3 * (np.arange(30) == 11)
    fit, hat = fit_line(y=y), DESIGN @ np.linalg.pinv(DESIGN)
    np.testing.assert_allclose(fit.residuals, (y - hat @ y) / fit.sd / (1 - np.diag(hat)) ** 0.5)
    assert (fit.outliers(), fit_line().outliers()) == ([11], [])
    assert "counting rows from 0: 11." in fit.summary()
    assert "Possible outliers: well 12." in fit.summary(rows=[f"well {i + 1}" for i in range(30)])


def test_the_outlier_test_is_bonferronis_on_the_deleted_residual():
    y = Y + 1.2 * (np.arange(30) == 11)
    shift = fit_formula(
        "y ~ a + b*x + c*z", dict.fromkeys("abc", 0), np.column_stack([X, np.arange(30) == 11]), y
    ).derive("c")
    p_value = 30 * 2 * scipy.stats.t.sf(abs(shift.estimate / shift.stderr), 27)
    fit = fit_line(y=y)
    assert (fit.outliers(1.01 * p_value), fit.outliers(0.99 * p_value)) == ([11], [])


def test_the_summary_reads_in_a_terminal_and_keeps_names_as_text():
    fit = fit_formula("y ~ a + b*`<i>`", {"a": 1, "b": 1})
    lines = fit.summary().splitlines()
    assert lines[4].split()[:2] == ["b", f"{fit.parameters['b']:.6g}"]
    assert max(map(len, lines)) <= 88
    assert "&lt;i&gt;" in fit._repr_html_()
    assert "<i>" not in fit._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.intervals(95), "level=95"),
        (lambda fit: fit.band(X, kind="future"), "kind='future'"),
        (lambda fit: fit.derive("slope"), "'slope'"),
        (lambda fit: fit.derive(lambda p: -p["a"], log=True), "positive"),
        (lambda fit: fit.predict(DESIGN), "input"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(fit_line())


@pytest.mark.parametrize(
    "hide", [math.exp, np.exp, torch.Tensor.item, lambda a: torch.tensor([a, 1.0]).sum()]
)
def test_a_quantity_that_hides_a_parameter_from_autograd_is_refused(hide):
    with pytest.raises(ValueError, match="hides its uncertainty"):
        fit_line().derive(lambda p: p["b"] * hide(p["a"]))


def test_a_quantity_may_branch_and_make_constants():
    fit = fit_line()
    doubled = fit.derive(lambda p: max(p["a"], p["b"]) * torch.tensor([2.0]))
    assert doubled.stderr == pytest.approx(2 * fit.stderr["b"])


def test_a_quantity_that_asks_for_a_frozen_parameter_is_told_the_trainable_ones():
    with pytest.raises(ValueError, match=r"asks for 'a', but the trainable parameters are \['b'\]"):
        fit_line(frozen=["a"]).derive(lambda p: p["a"] / p["b"])


def test_new_tables_are_matched_by_name_to_the_fitted_one():
    frame = pd.DataFrame({"time": X, "heat": X**2})
    fit = tal.fit(tal.Model(nn.Linear(2, 1), tal.Gaussian()), frame, Y)
    expected = fit.predict(frame.to_numpy())
    torch.testing.assert_close(fit.predict(frame.assign(y=Y)[["y", "heat", "time"]]), expected)
    with pytest.raises(ValueError, match="no column named 'heat'"):
        fit.band({"time": X, "cold": X})


@pytest.mark.parametrize("errors", ["model", "sandwich"])
def test_a_perfect_fit_is_not_sure_of_what_it_cannot_see(errors):
    model = tal.Model(tal.ExponentialDecay(), tal.Gaussian())
    fit = tal.fit(model, np.linspace(0, 1, 20), np.full(20, 7.3), errors=errors)
    assert "rate" in fit.undetermined


def test_a_parameter_in_a_cusp_does_not_get_a_tiny_error():
    fit = fit_formula("y ~ a + sqrt(b)*x", {"a": 1, "b": 1}, y=-Y, bounds={"b": (0, None)})
    assert fit.undetermined == ["b"]


def test_the_summary_shows_as_many_digits_as_the_error_needs():
    fit = fit_line(y=1e9 + Y)
    row = next(line for line in fit.summary().splitlines() if line.startswith("a "))
    np.testing.assert_allclose(list(map(float, row.split()[1:])), fit.derive("a"), 0, 0.01)


def test_equal_counts_do_not_get_a_sandwich_error_of_zero():
    model, weights = tal.Model(tal.Polynomial(1), tal.Poisson()), [1, 2, 1, 1, 2, 1]
    fit = tal.fit(model, [0, 0, 0, 1, 1, 1], [2, 2, 2, 3, 5, 4], weights=weights)
    # The log of a weighted mean of Poisson(2) counts has the variance sum(w^2) / (2 sum(w)^2).
    assert fit.stderr["coefficients"][0] == pytest.approx((6 / 32) ** 0.5)


@pytest.mark.parametrize("errors", ["model", "sandwich"])
def test_overdispersed_counts_are_not_all_outliers(errors):
    random, x = np.random.default_rng(0), np.linspace(0, 1, 30)
    model = tal.Model(tal.Polynomial(1), tal.Poisson())
    counts = random.poisson(np.exp(5 + x) * random.gamma(25, 1 / 25, 30))
    fit = tal.fit(model, x, counts, errors=errors)
    assert (fit.residuals.abs() > 4).sum() > 2
    assert fit.outliers() == []
    counts[11] *= 4
    assert tal.fit(model, x, counts, errors=errors).outliers() == [11]


def test_a_fit_says_how_its_derivatives_came():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 if self.weight.item() > -100 else 2)

    assert fit_formula("y ~ a + b*x", {"a": 1, "b": 1}).derivatives.way == "unrolled"
    looped = tal.fit(tal.Model(Branching(1, 1), tal.Gaussian()), X, Y).derivatives
    assert looped.way == "loop"
    assert "vmap" in looped.reason
