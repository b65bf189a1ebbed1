"""Each of many data sets gets what `fit` gives it alone, however they come."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import torch
from torch import nn

import torchal as tal
from torchal.estimation.many import search

X = np.linspace(0.5, 6, 12)
DECAY = tal.Formula("y ~ a*exp(-k*t)", {"a": 5.0, "k": 0.5})
MODEL = tal.Model(DECAY, tal.Gaussian())


@pytest.fixture(autouse=True)
def pilots_early(monkeypatch):
    monkeypatch.setattr(search, "_FEW", 100)


def decays(count=4, sd=0.2):
    random = np.random.default_rng(0)
    a, k = random.uniform(4, 9, (count, 1)), random.uniform(0.2, 0.8, (count, 1))
    return random.normal(a * np.exp(-k * X), sd * random.uniform(0.5, 2, (count, 1)))


def assert_as_alone(fits, number, alone):
    def close(found, expected):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7, equal_nan=True)

    own = fits[number]
    assert (bool(fits.converged[number]), own.converged) == (alone.converged,) * 2
    assert fits.messages[number] == own.message == alone.message
    for name in alone.parameters:
        close(fits.parameters[name][number], alone.parameters[name])
        close(fits.stderr[name][number], alone.stderr[name])
    close((own.parameters, own.stderr), (alone.parameters, alone.stderr))
    assert (own.rows_used, own.freedom) == pytest.approx((alone.rows_used, alone.freedom))
    if alone.sd is not None:
        assert fits.sd[number].tolist() == pytest.approx(alone.sd, rel=1e-5)


def test_estimates_and_errors_are_scipys():
    y = decays(200)
    fits = tal.fit_many(MODEL, X, y)
    assert fits.converged.all() & fits.identified.all()
    for number in range(0, 200, 20):
        curve = scipy.optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), X, y[number], [5, 1])
        assert [p[number] for p in fits.parameters.values()] == pytest.approx(curve[0], rel=1e-4)
        assert fits.covariance[number].numpy() == pytest.approx(curve[1], rel=1e-3)
    alone = tal.fit(MODEL, X, y[-1])
    assert fits[-1].summary() == alone.summary()
    torch.testing.assert_close(fits.predict([1, 2])[-1], alone.predict([1, 2]))
    assert pd.DataFrame(fits.table())["k stderr"][199] == pytest.approx(alone.stderr["k"])
    with pytest.raises(TypeError, match="one Fit at a time"):
        fits[fits.converged]
    assert pickle.loads(pickle.dumps(fits))[3].parameters == fits[3].parameters


def layouts():
    y = decays()
    kept = [slice(None), slice(3), slice(2, 11), slice(None, None, 2)]
    xs, ys = [X[part] for part in kept], [row[part] for row, part in zip(y, kept, strict=True)]
    gaps, padded = np.full((4, 12), np.nan), np.full((2, 4, 12), np.nan)
    for number, part in enumerate(kept):
        gaps[number, part] = ys[number]
        padded[:, number, : len(xs[number])] = xs[number], ys[number]
    frames = [pd.DataFrame({"y": y, "t": x}) for x, y in zip(xs, ys, strict=True)]
    long = pd.concat(frames, keys=[*"ABCD"], names=["well"]).sort_index(level=1).reset_index()
    by_label = dict(zip("DCBA", frames[::-1], strict=True))
    given = {
        "lists": (xs, ys),
        "frames": (frames, [frame["y"] for frame in frames]),
        "dicts": (by_label, dict(zip("ABCD", ys, strict=True))),
        "gaps": (X, gaps),
        "one row of x": (X[None], gaps),
        "masked": ({"t": X}, np.ma.masked_array(y, np.isnan(gaps))),
        "a wide frame": (X, pd.DataFrame(gaps, index=[*"ABCD"])),
        "a dict of columns": (X, dict(pd.DataFrame(gaps.T, columns=[*"ABCD"]))),
        "padded": (torch.from_numpy(padded[0]), padded[1]),
        "padded, by name": ({"t": padded[0]}, padded[1].tolist()),
        "long": (long, long["y"], long["well"]),
    }
    return given, list(zip(xs, ys, strict=True))


@pytest.mark.parametrize("layout", layouts()[0])
def test_sets_of_different_lengths_in_any_layout(layout):
    given, sets = layouts()
    x, y, *by = given[layout]
    fits = tal.fit_many(MODEL, x, y, by=by[0] if by else None)
    assert fits.labels in ([0, 1, 2, 3], [*"ABCD"])
    for number, alone in enumerate(sets):
        assert_as_alone(fits, number, tal.fit(MODEL, *alone))
    assert fits[fits.labels[2]].parameters == fits[2].parameters


def test_a_label_that_is_a_number_is_never_taken_for_a_place():
    y = decays(3)
    y[2] = np.nan
    with pytest.warns(tal.ConvergenceWarning, match="converge: 7. Of the first: There are no"):
        fits = tal.fit_many(MODEL, X, dict(zip([1, 2, 7], y, strict=True)))
    assert fits.labelled(1).y.tolist() == fits[0].y.tolist() == y[0].tolist()
    assert fits.numbered(1).y.tolist() == y[1].tolist()
    assert [fit.converged for fit in fits] == [True, True, False]
    with pytest.raises(KeyError, match=r"fits.labelled\(1\) or fits.numbered\(1\)"):
        fits[1]


def test_a_censored_row_of_no_weight_is_as_if_absent():
    y, last = decays(2), np.arange(12) == 11
    given = {"weights": 1 - last, "censored": -1 * last}
    alone = tal.fit(MODEL, X[:11], y[0, :11])
    assert_as_alone(tal.fit_many(MODEL, X, y, **given), 0, alone)
    assert tal.fit(MODEL, X, y[0], **given).stderr["k"] == pytest.approx(alone.stderr["k"])


def test_rows_keep_their_numbers_around_a_missing_reading():
    y = decays(2, sd=0.02)
    y[1, 2], y[1, 7] = np.nan, 4
    fit = tal.fit_many(MODEL, X, y)[1]
    assert (fit.outliers(), fit.rows_used) == ([7], 11)
    np.testing.assert_array_equal([fit.x[:, 0], fit.y], [X, y[1]])


def options():
    random, y = np.random.default_rng(1), decays(3)
    line, counts = tal.Formula("a + b*t", {"a": 0, "b": 0}), random.integers(1, 9, (3, 12))
    two, weights = nn.Linear(1, 2), random.uniform(0.5, 2, (3, 12))
    outputs = np.stack([y, 10 * y[::-1]], 2)
    outputs[0, 3, 1] = outputs[1, 5] = np.nan
    logit = tal.Formula("b*log((t - 0.5)/m)", {"b": 1, "m": 2})
    scatter = random.normal(1, 0.1, (3, 12))
    dosed = np.tile(np.linspace(0, 9, 12).round(), (3, 1))
    dosed[1, 0] = 1
    return {
        "weights": (MODEL, y, {"weights": weights}),
        "variances": (MODEL, y, {"weights": weights, "errors": "model"}),
        "censored": (MODEL, y, {"censored": -1 * (y < 1) * np.array([[1], [0], [1]])}),
        "Student": (tal.Model(DECAY, tal.StudentT()), y, {}),
        "a power": (tal.Model(DECAY, tal.Gaussian(power="auto")), decays(3, 0) * scatter, {}),
        "a bound": (tal.Model(DECAY, tal.Gaussian(0.2), bounds={"k": (0.45, 0.55)}), y, {}),
        "Poisson": (tal.Model(line, tal.Poisson()), counts, {}),
        "trials": (tal.Model(line, tal.Binomial()), counts, {"trials": counts[::-1] + 9}),
        "controls": (tal.Model(logit, tal.Binomial(10)), dosed, {}),
        "classes": (tal.Model(two, tal.Categorical(), prior_sd=3), counts % 2, {}),
        "outputs": (tal.Model(two, tal.Gaussian()), outputs, {}),
    }


@pytest.mark.parametrize("case", options())
def test_fits_options_and_likelihoods(case):
    model, y, given = options()[case]
    fits = tal.fit_many(model, X, y, **given)
    for number, own in enumerate(y):
        read = ~np.isnan(own).reshape(12, -1).all(1)
        its = {k: v if k == "errors" else v[number] for k, v in given.items()}
        assert_as_alone(fits, number, tal.fit(model, X[read], own[read], **its))


def test_no_bad_set_spoils_another():
    y, x, weights = decays(9), np.tile(X, (9, 1)), np.ones((9, 12))
    y[1], y[2, 4], x[3, 2], x[4, 0], weights[5, 1] = np.nan, np.inf, np.nan, -1, np.inf
    y[6], y[7, 1:] = 1e300, np.nan
    model = tal.Model(tal.MichaelisMenten(), tal.Gaussian())
    y[[0, 8]] = y[[0, 8], ::-1] + 5
    with pytest.warns(tal.ConvergenceWarning, match=r"of 9 data sets did not converge: 1, 2, 3"):
        fits = tal.fit_many(model, x, y, weights=weights)
    for number in (0, 8):
        assert_as_alone(fits, number, tal.fit(model, X, y[number]))
    causes = ["no readings", "inf in row 4", "nan in row 2", "holds -1", "weights holds inf"]
    for number, cause in enumerate(causes, 1):
        assert cause in fits.messages[number]
        assert cause in " ".join(fits[number].summary().split())
        assert fits.parameters["K"][number].isnan() & fits[number].stderr["K"].isnan()
    assert fits.identified.tolist() == [True, *[False] * 7, True]
    assert [fit.converged for fit in fits] == fits.converged.tolist()
    with pytest.raises(tal.UndefinedError, match="not fitted"):
        fits[1].intervals()


def test_each_set_has_its_own_verdict():
    model = tal.Model(tal.Formula("a + b*t", {"a": 0, "b": 0}), tal.Bernoulli())
    y = np.array([X > 3, np.arange(12) % 2, np.arange(12)])
    with pytest.warns(tal.ConvergenceWarning, match="2 of 3"):
        fits = tal.fit_many(model, X, y)
    assert ["separation" in text for text in fits.messages] == [True, False, False]
    assert "holds 2 in row 2" in fits.messages[2]
    assert fits.stderr["b"][0].isinf()


def test_a_set_far_from_the_origin_is_refused_as_fit_refuses_it():
    model = tal.Model(tal.Polynomial(2), tal.Gaussian())
    with pytest.warns(tal.ConvergenceWarning, match="too far from 0"):
        fits = tal.fit_many(model, np.stack([X, X + 1.7e9]), decays(2))
    assert fits.converged.tolist() == [True, False]
    with pytest.raises(tal.OffsetError):
        tal.fit_many(model, X + 1.7e9, decays(2))


@pytest.mark.parametrize("strays", [2, 70])
def test_sets_that_one_start_misleads_still_reach_their_optimum(strays):
    random, t = np.random.default_rng(2), np.linspace(0, 10, 30)
    centres = random.uniform(4.7, 5.3, (140, 1))
    centres[-strays:] = 1.5
    means = 6 * np.exp(-(((t - centres) / 0.7) ** 2)) + np.exp(-((t - 5) ** 2))
    y = random.normal(means, 0.2)
    peak = tal.Model(
        tal.Formula("a*exp(-((t - m)/s)**2)", {"a": 5, "m": 5, "s": 1}), tal.Gaussian()
    )
    assert (tal.fit_many(peak, t, y[-2:], restarts=0).parameters["m"] > 4).any()
    fits = tal.fit_many(peak, t, y)
    assert fits.parameters["m"].numpy() == pytest.approx(centres[:, 0], abs=0.15)
    assert (fits.parameters["s"] > 0).all()
    assert len(fits[0].starts) == 1


@pytest.mark.parametrize("stray", ["a larger wave", "a small wave on a slope"])
def test_strays_are_found_though_noisier_sets_fit_worse(stray):
    random, t = np.random.default_rng(0), np.linspace(0, 10, 14)
    waves, sizes = np.sin(random.uniform(0.9, 1.1, (400, 1)) * t), random.uniform(2, 10, (400, 1))
    if stray == "a larger wave":
        waves[2:4] += 2 * np.sin(2.4 * t)
        curve, means, sd = tal.Formula("a*sin(w*t)", {"a": 3, "w": 1}), sizes * waves, 1.5
    else:
        waves[2:4] = np.sin([2.2 * t, 2.7 * t])
        curve = tal.Formula("c*t + a*sin(w*t)", {"c": 3, "a": 2, "w": 1})
        means, sd = sizes * t + waves, 0.3
    y = random.normal(means, sd * np.geomspace(0.01, 1, 400)[:, None])
    fits = tal.fit_many(tal.Model(curve, tal.Gaussian()), t, y)
    assert len(fits[4].starts) == 1
    assert (fits.parameters["w"][2:4].abs() > 2).all()


def test_twin_rates_keep_the_order_that_fit_gives_them():
    random, t = np.random.default_rng(3), np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    ka, ke = np.exp(random.normal(0, 0.7, (600, 1))), random.uniform(0.05, 0.3, (600, 1))
    y = random.normal(8 * ka * (np.exp(-ke * t) - np.exp(-ka * t)) / (ka - ke), 0.3)
    fits = tal.fit_many(tal.Model(tal.OneCompartment(dose=4), tal.Gaussian()), t, y)
    assert (fits.parameters["ka"] > 0.97 * fits.parameters["ke"]).all()


@pytest.mark.parametrize(
    ("x", "y", "given", "message"),
    [
        (X, decays()[0], {}, "For one data set, use fit"),
        (X, decays().T, {}, r"pass y\.T"),
        (X, decays().reshape(2, 2, 12), {}, r"y\.reshape\(-1, 12\)"),
        (X, [X, X[:5]], {}, r"y\[1\] has shape \(5,\), but there are 12 rows"),
        (X, decays() * np.nan, {}, "No data set has a reading"),
        (X * np.nan, decays(), {}, "x holds nan"),
        (X, decays() * np.inf, {}, "y holds inf"),
        (X, decays(), {"weights": np.ones(4)}, r"weights has shape \(4,\)"),
        (X, decays(), {"censored": decays() < 1}, "True and False"),
        (X, decays(), {"trials": 5}, "trials= does not apply|y holds"),
        (X, X, {"by": ["A", None] * 6}, "by has no label in row 1"),
    ],
)
def test_a_fault_of_the_whole_call_raises(x, y, given, message):
    with pytest.raises(ValueError, match=message):
        tal.fit_many(MODEL, x, y, **given)
