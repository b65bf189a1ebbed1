import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchdiffeq import odeint

import torchal as tal
from experiments.nist import Regression
from torchal.models.derivatives.function import ModuleFunction

X = np.linspace(0.1, 4, 40)
NOISE = np.random.default_rng(0).normal(size=40)
Y = 3 * np.exp(-1.2 * X) + 0.5 + 0.05 * NOISE

MANY_ROWS = 2**16


def decay(b, x):
    return b[0] * (-b[1] * x).exp() + b[2]


def decay_model(start=(1.0, 1.0, 1.0), likelihood=None, **options):
    return tal.Model(Regression(decay, np.array(start)), likelihood or tal.Gaussian(), **options)


def line_model(likelihood=None, **options):
    return tal.Model(tal.Polynomial(1), likelihood or tal.Gaussian(), **options)


def by_scipy(x=X, y=Y, **options):
    tight = {"method": "trf", "jac": "cs", "xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
    curve = lambda x, a, k, c: a * np.exp(-k * x) + c  # noqa: E731
    estimates, covariance = scipy.optimize.curve_fit(curve, x, y, [1, 1, 1], **tight, **options)
    return estimates, np.sqrt(np.diag(covariance))


def assert_fit(fit, estimates, errors=None, rtol=1e-6):
    assert fit.converged
    for found, expected in ((fit.parameters, estimates), (fit.stderr, errors)):
        if expected is not None:
            values = torch.cat([part.flatten() for part in found.values()])
            np.testing.assert_allclose(values, expected, rtol=rtol)


@pytest.mark.parametrize("factor", [1e-9, 1e-3, 1e9])
@pytest.mark.parametrize("what", ["x", "y", "parameter"])
def test_units_change_nothing(what, factor):
    estimates, errors = by_scipy()
    if what == "x":
        units = np.array([1, 1 / factor, 1])
        fit = tal.fit(decay_model(units), X * factor, Y)
    elif what == "y":
        units = np.array([factor, 1, factor])
        fit = tal.fit(decay_model(units), X, Y * factor)
    else:
        units = np.array([1, factor, 1])
        module = Regression(lambda b, x: decay([b[0], b[1] / factor, b[2]], x), units)
        fit = tal.fit(tal.Model(module, tal.Gaussian()), X, Y)
    assert_fit(fit, estimates * units, errors * units)


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_the_start_need_not_follow_the_units_of_y(factor):
    units = np.array([factor, 1, factor])
    assert_fit(tal.fit(decay_model(), X, Y * factor), *(part * units for part in by_scipy()))


@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize("sd", [0.0, 0.05])
def test_a_true_parameter_of_zero(start, sd):
    y = 3 * np.exp(-1.2 * X) + sd * NOISE
    y -= by_scipy(y=y)[0][2] if sd else 0  # so that the estimate is 0 too
    fit = tal.fit(decay_model([1, 1, start]), X, y)
    assert fit.converged
    assert fit.identified
    assert abs(fit.parameters["b"][2]) < 1e-8
    assert fit.outliers() == []


@pytest.mark.parametrize("model", [decay_model(), line_model(), line_model(prior_sd=1.0)])
def test_responses_that_are_all_zero(model):
    fit = tal.fit(model, X, 0 * Y)
    assert fit.converged
    assert fit.predict(X).abs().max() < 1e-12


def test_float32_gives_the_float64_fit_of_the_rounded_numbers():
    x, y, model = torch.tensor(X).float(), torch.tensor(Y).float(), decay_model()
    model.module.float()
    assert_fit(tal.fit(model, x, y), *by_scipy(x.double().numpy(), y.double().numpy()))
    assert torch.equal(model.module.b, torch.ones(3))


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0), (1e9, 0), (1, 2000)])
@pytest.mark.parametrize("likelihood", [tal.Bernoulli(), tal.Bernoulli("cloglog"), tal.Poisson()])
def test_a_start_that_predicts_with_certainty_does_not_trap_a_linear_model(
    likelihood, unit, origin
):
    module, y = tal.Formula("y ~ a + b*x", {"a": 0.3, "b": 0.8}), X + NOISE > 2
    plain, odd = (tal.fit(tal.Model(module, likelihood), x, y) for x in (X, unit * X + origin))
    np.testing.assert_allclose(np.array(odd.derive("b")) * unit, plain.derive("b"), rtol=1e-6)


def test_such_a_start_is_never_called_an_optimum():
    module = tal.Formula("y ~ b*(x - m)", {"b": 1, "m": -2000})
    with pytest.warns(tal.ConvergenceWarning, match="certainty"):
        tal.fit(tal.Model(module, tal.Bernoulli()), X, X + NOISE > 2, restarts=0)


def test_a_linear_model_takes_one_step_from_one_start():
    fit = tal.fit(tal.Model(tal.Polynomial(3), tal.Gaussian()), X, Y, restarts=5)
    assert (fit.iterations, len(fit.starts)) == (1, 1)
    assert_fit(fit, np.polyfit(X, Y, 3)[::-1])


def test_restarts_escape_a_poor_start_and_depend_only_on_the_seed():
    model = tal.Model(Regression(lambda b, x: (b[0] * x).sin(), np.array([3.0])), tal.Gaussian())
    y, state = np.sin(0.7 * X), torch.get_rng_state()
    with pytest.warns(tal.ConvergenceWarning, match="its start, b = 3"):
        alone = tal.fit(model, X, y, restarts=0)
    many = tal.fit(model, X, y, restarts=20)
    assert alone.starts.tolist() == [[3.0]]
    assert abs(alone.parameters["b"] - 0.7) > 1
    assert_fit(many, [0.7])
    assert torch.equal(many.starts, tal.fit(model, X, y, restarts=20).starts)
    assert not torch.equal(many.starts, tal.fit(model, X, y, restarts=20, seed=1).starts)
    assert torch.equal(state, torch.get_rng_state())


def test_a_prior_is_a_ridge():
    design = np.vander(X, 2, increasing=True)
    for likelihood in (tal.Gaussian(0.5), tal.Gaussian()):
        fit = tal.fit(line_model(likelihood, prior_sd=0.2), X, Y)
        variance = (fit.sd or 0.5) ** 2
        posterior = np.linalg.inv(design.T @ design / variance + np.eye(2) / 0.2**2)
        assert_fit(fit, posterior @ design.T @ Y / variance, np.sqrt(np.diag(posterior)), 1e-5)


def test_bounds_agree_with_scipy():
    low, high = [0, 0, 0.6], [np.inf, 1.25, 2]
    fit = tal.fit(decay_model(bounds={"b": (low, high)}), X, Y)
    assert_fit(fit, by_scipy(bounds=(low, high))[0])
    assert fit.at_bounds == ["b[1]", "b[2]"]
    interval = fit.intervals()["b"]
    assert (interval.high[1], interval.low[2]) == (1.25, 0.6)
    assert (interval.stderr > 0).all()
    for draws in (fit.starts, fit.sample(200)["b"]):
        assert ((draws.numpy() >= low) & (draws.numpy() <= high)).all()


def test_a_positive_parameter_that_the_data_push_below_zero():
    module = tal.Formula("y ~ a*exp(-k*x) + c", {"a": 1, "k": 1, "c": 1})
    fit = tal.fit(tal.Model(module, tal.Gaussian(), positive=["k", "c"]), X, Y - 0.6)
    expected = scipy.optimize.curve_fit(lambda x, a, k: a * np.exp(-k * x), X, Y - 0.6)[0]
    assert fit.converged
    assert fit.at_bounds == ["c"]
    assert 0 < fit.parameters["c"] < 1e-9
    np.testing.assert_allclose([fit.parameters["a"], fit.parameters["k"]], expected, rtol=1e-5)
    assert fit.derive("c").low == 0 < fit.derive("c").high < 0.1


def test_a_frozen_parameter_keeps_its_value():
    module = tal.Formula("y ~ a*x + c", {"a": 0, "c": 2})
    fit = tal.fit(tal.Model(module, tal.Gaussian(), frozen=["c"]), X, Y)
    assert_fit(fit, [X @ (Y - 2) / (X @ X)])
    assert (fit.names, fit.freedom, fit.model.module.c) == (["a"], 39, 2)


def test_inverse_variance_weights_agree_with_scipy():
    sigma = 0.5 + X
    fit = tal.fit(decay_model(), X, Y, weights=sigma**-2, errors="model")
    assert_fit(fit, *by_scipy(sigma=sigma))


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_weighted_fits_get_hc3_errors(scale):
    weights, design = np.exp(NOISE[::-1]), np.vander(X, 2, increasing=True)
    influence = np.linalg.solve(design.T * weights @ design, design.T * weights)
    left_out = (Y - design @ influence @ Y) / (1 - np.diag(design @ influence))
    fit = tal.fit(line_model(), X, Y, weights=scale * weights)
    assert_fit(fit, influence @ Y, np.linalg.norm(influence * left_out, axis=1))


def test_a_row_that_fixes_a_parameter_alone_keeps_a_sandwich_error_above_zero():
    x = np.r_[np.zeros(39), 1]
    fit = tal.fit(line_model(), x, NOISE, errors="sandwich")
    assert fit.band([1.0]).stderr.item() == pytest.approx(fit.sd)


def test_a_weight_of_zero_leaves_the_row_out():
    kept = np.arange(40) % 3 > 0
    fit = tal.fit(decay_model(), X, np.where(kept, Y, 50), weights=kept)
    assert_fit(fit, *by_scipy(X[kept], Y[kept]))
    assert (fit.rows_used, fit.outliers()) == (26, [])


def test_trials_are_repeated_bernoulli_rows():
    x, successes, trials = np.arange(4.0), np.array([0, 2, 3, 6]), np.array([3, 7, 5, 6])
    labels = np.concatenate([np.arange(n) < k for k, n in zip(successes, trials, strict=True)])
    single = tal.fit(line_model(tal.Bernoulli()), x.repeat(trials), labels)
    for likelihood in (tal.Binomial(), tal.Binomial(10)):
        grouped = tal.fit(line_model(likelihood), x, successes, trials=trials)
        assert_fit(grouped, single.parameters["coefficients"], single.stderr["coefficients"])


def two_outputs():
    y = np.column_stack([Y, 1e6 * (X + NOISE[::-1])])
    y[::3, 0], y[1::3, 1] = np.nan, np.nan
    return y


def test_outputs_with_gaps_and_their_own_units_match_separate_fits():
    y = two_outputs()
    fit = tal.fit(tal.Model(nn.Linear(1, 2), tal.Gaussian()), X, y)
    for output, known in enumerate(np.isfinite(y).T):
        estimates, covariance = np.polyfit(X[known], y[known, output], 1, cov=True)
        for found, expected in (
            (fit.parameters, estimates),
            (fit.stderr, np.diag(covariance) ** 0.5),
        ):
            np.testing.assert_allclose(
                [found["weight"][output, 0], found["bias"][output]], expected
            )
    assert torch.equal(fit.residuals.isnan(), torch.tensor(y).isnan())
    assert fit.sd.shape == (2,)


def test_a_shared_parameter_weighs_each_output_by_its_noise():
    module = Regression(lambda b, x: torch.stack([b[0] * x, b[0] * x], 1), np.ones(1))
    y = np.column_stack([2 * X + 0.01 * NOISE, 2 * X + NOISE[::-1]])
    fit = tal.fit(tal.Model(module, tal.Gaussian()), X, y)
    precision = fit.sd.numpy() ** -2
    information = X @ X * precision.sum()
    assert_fit(fit, [X @ y @ precision / information], [information**-0.5])
    np.testing.assert_allclose(fit.sd, [0.01 * NOISE.std(), NOISE.std()], rtol=0.05)
    pooled = tal.fit(tal.Model(module, tal.Gaussian(shared=True)), X, y)
    assert_fit(pooled, [X @ y.mean(1) / (X @ X)])


def test_growing_noise_of_unknown_size_is_weighted_by_its_own_fit():
    y = (3 * np.exp(-1.2 * X) + 0.5) * (1 + 0.1 * NOISE)
    fit = tal.fit(decay_model(likelihood=tal.Gaussian(power=1)), X, y)
    assert_fit(fit, *by_scipy(y=y, sigma=fit.predict(X).numpy()))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes() // 8)
        return result


def test_many_rows_never_make_a_whole_jacobian():
    x = np.linspace(0, 4, 8 * MANY_ROWS)
    y = 3 * np.exp(-1.2 * x) + 0.5 + np.random.default_rng(0).normal(size=len(x))
    with LargestTensor() as largest:
        fit = tal.fit(decay_model(), x, y)
        assert fit.identified
    assert largest.size < 3 * len(x)
    assert_fit(fit, *by_scipy(x, y))


def newton_for_classes(x, y, classes):
    """Logits against class 0, (classes - 1, inputs), and their errors."""
    weights, labels = np.zeros((classes - 1, x.shape[1])), np.eye(classes)[y][:, 1:]
    for _ in range(12):
        chances = scipy.special.softmax(np.c_[0 * y, x @ weights.T], axis=1)[:, 1:]
        blocks = [
            [x.T * (p * ((i == j) - q)) @ x for j, q in enumerate(chances.T)]
            for i, p in enumerate(chances.T)
        ]
        inverse = np.linalg.inv(np.block(blocks))
        weights += (inverse @ ((labels - chances).T @ x).ravel()).reshape(weights.shape)
    return weights, np.sqrt(inverse.diagonal()).reshape(weights.shape)


@pytest.mark.parametrize("rare", [None, "empty column", "equal columns", "separated sample"])
def test_a_wide_softmax_on_many_rows_is_exact_whatever_its_sample_misses(rare):
    random, count = np.random.default_rng(0), 17_000
    x = random.normal(size=(count, 8))
    y = (x @ random.normal(0, 0.4, (8, 3)) + random.gumbel(size=(count, 3))).argmax(1)
    if rare:
        special = np.arange(0 if rare == "separated sample" else 1, 7)  # the sample has row 0 alone
        x[:, 0], x[:, 1] = 1, rare == "equal columns"
        x[special, 1], y[special] = 2, special % 3
    fit = tal.fit(tal.Model(nn.Linear(8, 3, bias=False), tal.Categorical()), x, y)
    found = fit.derive(lambda p: p["weight"][1:] - p["weight"][0])
    weights, errors = newton_for_classes(x, y, 3)
    assert fit.converged
    np.testing.assert_allclose(
        (found.estimate.numpy() - weights.ravel()) / errors.ravel(), 0, atol=1e-4
    )
    np.testing.assert_allclose(found.stderr, errors.ravel(), rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_softmax_is_fitted_without_the_jacobian_of_all_its_rows(seed, monkeypatch):
    random, rows, jacobian = np.random.default_rng(seed), [], ModuleFunction.jacobian
    x = random.normal(size=(30_000, 6))
    y = (x @ random.normal(0, 0.6, (6, 5)) + random.gumbel(size=(len(x), 5))).argmax(1)

    def counted(self, theta, x):
        rows.append(x.shape[1])
        return jacobian(self, theta, x)

    monkeypatch.setattr(ModuleFunction, "jacobian", counted)
    module = nn.Linear(6, 5, bias=False)
    nn.init.zeros_(module.weight)
    assert tal.fit(tal.Model(module, tal.Categorical()), x, y).converged
    assert sum(rows) < len(x)


@pytest.mark.parametrize("overlaps", [False, True])
def test_separation_among_many_rows_rests_on_rows_that_a_sample_misses(overlaps):
    random, count = np.random.default_rng(0), 17_000
    x = np.c_[random.normal(size=count), np.zeros(count)]
    y = random.binomial(1, scipy.special.expit(x[:, 0]))
    x[1:4], y[1:4] = [0, 1], [1, 1, not overlaps]
    x[4], y[4] = [0, 60], 1  # predicted with certainty either way
    model = tal.Model(nn.Linear(2, 1, bias=False), tal.Bernoulli())
    with nullcontext() if overlaps else pytest.warns(tal.ConvergenceWarning, match="separation"):
        fit = tal.fit(model, x, y)
    assert fit.undetermined == ([] if overlaps else ["weight[0,1]"])
    if overlaps:
        assert fit.parameters["weight"][0, 1] == pytest.approx(np.log(2), abs=1e-4)


def test_a_small_fit_finds_a_narrow_peak_far_from_its_start():
    x = np.linspace(0, 10, 30)
    peak = tal.Formula("a*exp(-((x - m)/s)^2) + c", {"a": 1, "m": 4, "s": 1, "c": 0})
    for centre in (1.5, 7.0, 8.5):
        y = 3 * np.exp(-(((x - centre) / 0.7) ** 2)) + np.random.default_rng(0).normal(1, 0.2, 30)
        fit = tal.fit(tal.Model(peak, tal.Gaussian()), x, y)
        assert fit.parameters["m"] == pytest.approx(centre, abs=0.1)


@pytest.mark.parametrize("knee", [11, 14, 17])
def test_starts_that_agree_on_a_plateau_do_not_end_the_search(knee):
    x = np.linspace(0, 10, 800)
    y = 1 + np.maximum(x - 5, 0) + 0.1 * np.random.default_rng(0).normal(size=800)
    hinge = tal.Formula("a + b*max(x - c, 0)", {"a": 1, "b": 0.5, "c": knee})
    fit = tal.fit(tal.Model(hinge, tal.Gaussian()), x, y)
    assert fit.parameters["c"] == pytest.approx(5, abs=0.05)


def test_a_large_network_fits_like_stock_lbfgs_without_a_fisher_matrix():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(1, 70), nn.Tanh(), nn.Linear(70, 70), nn.Linear(70, 1))
    model, x = tal.Model(network.double(), tal.Gaussian(1), 1e6), torch.tensor(X)[:, None]
    y = (2 * x).sin()
    with LargestTensor() as largest, pytest.warns(tal.ConvergenceWarning):
        tal.fit(model, x, y, max_iterations=15)
    with pytest.warns(tal.ConvergenceWarning, match="still improving"):
        fit = tal.fit(model, x, y, max_iterations=300)
    assert largest.size < 20 * len(fit.names)
    assert "too many" in fit.summary()
    with pytest.raises(ValueError, match="limited to 4,000"):
        _ = fit.stderr

    def closure():
        network.zero_grad()
        loss = (network(x) - y).square().sum()
        loss.backward()
        return loss

    options = {"max_eval": 300, "history_size": 10, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS(network.parameters(), max_iter=300, **options).step(closure)
    assert fit.deviance < 2 * closure().item() < 0.05 * y.square().sum()


@pytest.mark.parametrize("restarts", [None, 1])
def test_a_differential_equation_fits_like_its_solution(restarts):
    def solved(b, time):
        def rate(_, size):
            return time * b[0] * size * (1 - size / b[1])

        ends = time.new_tensor([0, 1])
        return odeint(rate, torch.full_like(time, 0.1), ends, rtol=1e-6, atol=1e-8)[-1]

    def exact(b, time):
        return b[1] / (1 + (b[1] / 0.1 - 1) * (-b[0] * time).exp())

    y = exact([1.3, 2], torch.tensor(X)) + 0.05 * torch.tensor(NOISE)
    found, expected = (
        tal.fit(tal.Model(Regression(curve, np.ones(2)), tal.Gaussian()), X, y, restarts=restarts)
        for curve in (solved, exact)
    )
    assert_fit(found, expected.parameters["b"], expected.stderr["b"], rtol=1e-4)
    assert (found.starts > 0).all()


def test_a_fit_survives_pickling():
    fit = tal.fit(tal.Model(tal.ExponentialDecay(), tal.Gaussian()), X, Y)
    assert pickle.loads(pickle.dumps(fit)).summary() == fit.summary()


def spoiled(values, value, row=7):
    return np.where(np.arange(len(values)) == row, value, values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": spoiled(X, np.nan)}, "x holds nan in row 7"),
        ({"y": spoiled(Y, np.nan)}, "y holds nan in row 7"),
        ({"y": spoiled(Y, -np.inf)}, "y holds -inf in row 7"),
        ({"x": [], "y": []}, "empty"),
        ({"y": Y[:-1]}, r"shape \(39,\)"),
        ({"y": Y[None]}, r"shape \(1, 40\)"),
        ({"weights": spoiled(X, -1)}, "weights holds -1 in row 7"),
        ({"weights": spoiled(X, np.nan)}, "weights holds nan in row 7"),
        ({"weights": 0 * X}, "Every weight is 0"),
        ({"weights": X[1:]}, "weights has shape"),
        ({"trials": 5}, "use Binomial"),
        ({"errors": "robust"}, "errors='robust'"),
        ({"restarts": -1}, "restarts=-1"),
        ({"model": line_model(tal.Binomial()), "y": spoiled(0 * X, 6), "trials": 5}, "6 in row 7"),
        ({"model": line_model(tal.Binomial()), "trials": spoiled(X**0, 0)}, "0 in row 7"),
        (
            {"model": tal.Model(nn.Linear(1, 2), tal.Gaussian()), "y": two_outputs()[:, [0, 0]]},
            "row 0",
        ),
        ({"model": decay_model([1, -1e3, 0]), "restarts": 0}, r"its start, .*b\[1\] = -1000"),
        ({"model": decay_model([1, -3, 0], tal.Poisson()), "y": 0 * X, "restarts": 0}, "in row 21"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        tal.fit(**{"model": decay_model(), "x": X, "y": Y} | arguments)


@pytest.mark.parametrize("slope", [0.8, 2.0])
def test_a_nan_gradient_is_named_at_the_start_or_in_the_middle(slope):
    module = Regression(lambda b, x: 1 / (1 + (x / b[0]) ** b[1]), np.array([1.0, slope]))
    x = spoiled(X, 0)
    with pytest.raises(ValueError, match="gradient is NaN in row 7"):
        tal.fit(tal.Model(module, tal.Gaussian()), x, 1 / (1 + x**0.6) + 0.01 * NOISE)


@pytest.mark.parametrize(
    "curve", [lambda b, x: b[0] * (1 - (-b[1] * x).exp()), lambda b, x: b[0] + b[1] ** 2 * x]
)
def test_a_saddle_at_zero_is_not_called_an_optimum(curve):
    model = tal.Model(Regression(curve, np.zeros(2)), tal.Gaussian())
    with pytest.warns(tal.ConvergenceWarning, match="parameters of 0"):
        assert not tal.fit(model, X, 4 - Y, restarts=0).converged
    assert tal.fit(model, X, 4 - Y).identified


def test_a_true_minimum_at_zero_has_converged():
    model = tal.Model(Regression(lambda b, x: b[0] + b[1] ** 2 * x, np.zeros(2)), tal.Gaussian())
    assert tal.fit(model, X, NOISE - 0.3 * X, restarts=0).converged


@pytest.mark.parametrize("sd", [0.3, None])
def test_one_response_near_zero_does_not_capture_a_fit_with_growing_noise(sd):
    y = (2 + X) * (1 + 0.3 * NOISE)
    y[0] = -1e-3
    fit = tal.fit(line_model(tal.Gaussian(sd, power=1)), X, y)
    assert (abs(fit.parameters["coefficients"] - torch.tensor([2, 1])) < 0.6).all()


def test_a_search_does_not_wander_in_the_noise_of_an_adaptive_solver():
    def logistic(b, x):
        times, order = torch.cat([x.new_zeros(1), x]).unique(return_inverse=True)
        return odeint(lambda t, u: b[0] * u * (1 - u / b[1]), b[2], times)[order[1:]]

    def solution(x, rate, top, first):
        return top / (1 + (top / first - 1) * np.exp(-rate * x))

    x, start = np.linspace(0, 1, 20), np.array([3, 8, 0.5])
    y = solution(x, 5, 10, 1) + 0.1 * NOISE[20:]
    fit = tal.fit(tal.Model(Regression(logistic, start), tal.Gaussian()), x, y, max_iterations=30)
    assert_fit(fit, scipy.optimize.curve_fit(solution, x, y, start)[0], rtol=1e-5)
