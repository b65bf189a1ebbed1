"""Whether a search found an optimum, told alike by every way in."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy
import torch

import torchal as tal
from torchal.errors import ConvergenceWarning, UndefinedError
from torchal.estimation.fitting import quiet_fit


def test_a_saddle_gets_one_verdict_from_fit_trainer_and_risk():
    model = tal.Model(tal.Formula("y ~ a*b*x", {"a": 0, "b": 0}), tal.Gaussian(0.1))
    x = np.linspace(0.1, 1, 10)
    trainer = tal.Trainer(model, tal.Passive(), x, budget=10, restarts=0)
    with pytest.warns(ConvergenceWarning, match="no gradient"):
        looped = trainer.run(lambda x: 2 * x).fit
    with pytest.warns(ConvergenceWarning, match="no gradient"):
        single = tal.fit(model, looped.x, looped.y, restarts=0)
    assert not looped.converged
    assert looped.message == single.message
    assert tal.risk(trainer, truth=lambda x: 2 * x, replicates=5).failures == 5


def test_a_quiet_fit_keeps_its_verdict_and_does_not_warn():
    model = tal.Model(tal.Polynomial(1), tal.Bernoulli())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert quiet_fit(model, [0, 1, 2, 3], [0, 0, 1, 1]).separated


def fit_formula(text, start, x, y, likelihood=None, **options):
    return tal.fit(
        tal.Model(tal.Formula(text, start), likelihood or tal.Gaussian()), x, y, **options
    )


def noise(count, sd, seed=0):
    return np.random.default_rng(seed).normal(0, sd, count)


WAVE, HEAT, PLACES = np.arange(0, 100, 0.5), np.linspace(1250, 1700, 10), np.linspace(480, 560, 60)
PEAK = "a*exp(-(x-m)^2/(2*s^2))"


@pytest.mark.parametrize(
    ("text", "x", "truth", "start"),
    [
        ("sin(a*x)", WAVE, {"a": 1.759}, {"a": 1.5}),
        ("c + b*cos(w*x)", WAVE, {"c": 5, "b": 2, "w": 0.9}, {"c": 1, "b": 1, "w": 0.01}),
        ("exp(-0.002*A*exp(-E/(8.314*x)))", HEAT, {"A": 9e8, "E": 1.7e5}, {"A": 1, "E": 1}),
        (PEAK, PLACES, {"a": 3, "m": 520, "s": 4}, {"a": 1, "m": 1, "s": 1}),
        (
            f"c*x + {PEAK}",
            PLACES,
            {"c": 0.1, "a": 3, "m": 520, "s": 4},
            dict.fromkeys("cams", 1),
        ),
        ("a*exp(b*x)", 20 * WAVE, {"a": 2, "b": 1e-3}, {"a": 1, "b": 1}),
        ("a*exp(-k*x)", 1e4 * (1 + WAVE), {"a": 2, "k": 1e-5}, {"a": 1, "k": 1}),
    ],
)
def test_a_start_that_leads_nowhere_is_searched_beyond(text, x, truth, start):
    y = tal.Formula(f"y ~ {text}", truth)(x).detach().numpy().ravel() + noise(len(x), 1e-3)
    fit = fit_formula(f"y ~ {text}", start, x, y)
    assert fit.converged
    assert {name: float(value) for name, value in fit.parameters.items()} == pytest.approx(
        truth, rel=0.1
    )


@pytest.mark.parametrize(
    ("text", "start", "x", "y"),
    [
        ("sin(a*x)", {"a": 1.5}, WAVE, np.sin(1.759 * WAVE)),
        ("a*exp(-k*x)", {"a": 1, "k": 1}, np.array([1e3, 2e3, 3e3]), np.array([4.0, 2.1, 0.9])),
    ],
)
def test_a_fit_that_is_left_there_blames_its_start(text, start, x, y):
    with pytest.warns(ConvergenceWarning, match="From its start, a = 1"):
        assert not fit_formula(f"y ~ {text}", start, x, y, restarts=0).converged


def test_the_loop_searches_further_too():
    model = tal.Model(tal.Formula(f"y ~ {PEAK}", {"a": 1, "m": 1, "s": 1}), tal.Gaussian(0.05))
    trainer = tal.Trainer(model, tal.Passive(), PLACES, budget=60)
    risk = tal.risk(trainer, truth=lambda x: 3 * (-((x - 520) ** 2) / 128).exp(), replicates=8)
    assert risk.failures == 0
    assert risk.mean < 0.1  # about 3 parameters over twice the 60 labels


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("text", ["c + a*x/(a^2 + 1 + x)", "c + sin(a*x)/10", "a*c + 0*x"])
def test_data_with_no_signal_are_not_slandered(text, seed):
    fit = fit_formula(f"y ~ {text}", {"c": 1, "a": 1}, WAVE[:40], 3 + noise(40, 1, seed))
    assert fit.converged


@pytest.mark.parametrize("sign", [1, -1])
def test_the_optimum_of_a_wrong_model_is_not_blamed_on_its_start(sign):
    y = 100 + sign * WAVE / 10 + noise(len(WAVE), 1)
    fit = fit_formula("y ~ exp(a)*x", {"a": 1}, WAVE, y)
    assert fit.converged
    assert float(fit.parameters["a"].exp()) == pytest.approx(WAVE @ y / (WAVE @ WAVE))


def test_a_rate_that_falls_to_its_bound_is_undetermined():
    x, y = np.arange(36.0, 78, 6), [5, 20, 55, 170, 500, 1200, 2600]
    fit = quiet_fit(tal.Model(tal.ExponentialDecay(), tal.Gaussian()), x, y)
    assert "rate" in fit.undetermined


@pytest.mark.parametrize("width", [0.01, 3, 150.625, -40])
def test_a_width_keeps_the_sign_of_its_start(width):
    x = np.arange(10.0)
    y = 4.6 * np.exp(-((x - 5) ** 2) / (2 * 2.2**2)) + noise(10, 0.02)
    fit = fit_formula(f"y ~ {PEAK}", {"a": 1, "m": 12.5, "s": width}, x, y)
    assert float(fit.parameters["s"]) == pytest.approx(np.sign(width) * 2.2, rel=0.02)


@pytest.mark.parametrize("curve", [tal.FourParameterLogistic, tal.Emax, tal.MichaelisMenten])
def test_a_dose_curve_refuses_log_doses(curve):
    with pytest.raises(UndefinedError, match=r"holds -1.*logarithms") as refusal:
        tal.fit(tal.Model(curve(), tal.Gaussian()), [2, 1, 0, -1, -2], [1, 2, 4, 7, 8])
    assert refusal.value.row == 3


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
@pytest.mark.parametrize("offset", [0, 300, 2e3, 1e5, 1e6, 1e7, 1e8, 1.7e9, -1.7e12])
def test_a_polynomial_far_from_zero_is_right_or_refused(degree, offset):
    u = np.linspace(-1, 1, 40)
    x, y = offset + 300 * (u + 1), 1 + u + u * u + noise(40, 0.1)
    design = np.vander(u, degree + 1)
    hat = design @ np.linalg.pinv(design)
    if (fit := fit_or_refusal(tal.Model(tal.Polynomial(degree), tal.Gaussian(0.1)), x, y)) is None:
        assert (abs(offset) / 300) ** degree > 1e9
        return
    band = fit.band(x)
    np.testing.assert_allclose(band.estimate, hat @ y, atol=1e-3)
    np.testing.assert_allclose(band.stderr, 0.1 * hat.diagonal() ** 0.5, rtol=1e-3)


@pytest.mark.parametrize("offset", [0, 20, 273.15, 1990, 1.7e9])
@pytest.mark.parametrize(
    "module",
    [tal.ExponentialDecay(), tal.Formula("y ~ c + a*exp(-rate*x)", {"c": 0, "a": 1, "rate": 0.1})],
)
def test_a_decay_far_from_zero_is_right_or_refused(module, offset):
    t = np.arange(31.0)
    y = 5 + 100 * np.exp(-0.15 * t) + noise(31, 1)
    right = scipy.optimize.curve_fit(
        lambda t, c, a, k: c + a * np.exp(-k * t), t, y, [5, 100, 0.1]
    )[0][2]
    if (fit := fit_or_refusal(tal.Model(module, tal.Gaussian()), t + offset, y)) is None:
        assert offset > 100
    else:
        assert float(fit.parameters["rate"]) == pytest.approx(right, rel=1e-5)


def fit_or_refusal(model, x, y):
    try:
        return tal.fit(model, x, y)
    except tal.OffsetError:
        return None


def test_a_curve_that_a_shift_would_change_is_not_told_to_shift():
    x = np.linspace(1000, 1020, 12)
    y = 5 * (x - 1000) / (2 + x - 1000) + noise(12, 0.02)
    assert not quiet_fit(tal.Model(tal.MichaelisMenten(), tal.Gaussian()), x, y).identified


def test_many_outputs_are_tested_for_lack_of_fit_in_a_few_mixtures():
    x = np.random.default_rng(0).uniform(-1, 1, 100)
    y = noise((100, 20), 1) * np.logspace(-3, 3, 20)
    model = tal.Model(torch.nn.Linear(1, 20), tal.Gaussian())
    sound = tal.fit(model, x, y).lack_of_fit()
    assert sound.freedom == 3 * 8
    assert sound.p_value > 0.01
    y[:, ::4] += 3 * x[:, None] ** 2 * np.logspace(-3, 3, 20)[::4]
    assert tal.fit(model, x, y).lack_of_fit().p_value < 1e-4


def test_indexes_that_disagree_are_not_paired_by_position():
    frame = pd.DataFrame({"x": [3.0, 1, 2, 0], "y": [6.0, 2, 4, 0]})
    with pytest.raises(ValueError, match="different pandas indexes"):
        tal.fit(tal.Model(tal.Polynomial(1), tal.Gaussian()), frame.x.sort_values(), frame.y)
