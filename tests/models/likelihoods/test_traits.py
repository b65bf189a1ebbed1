"""A user's own likelihood gets all that a built-in one does."""

import numpy as np
import pytest
import scipy
import torch
from torch import nn

import torchal as tal
from torchal.errors import ConvergenceWarning


class Wrapped(tal.Likelihood):
    """The five methods of another likelihood, and nothing else."""

    def __init__(self, inner):
        self.inner = inner

    @property
    def estimates_dispersion(self):
        return self.inner.estimates_dispersion

    def loss(self, output, y):
        return self.inner.loss(output, y)

    def information(self, output):
        return self.inner.information(output)

    def mean(self, output):
        return self.inner.mean(output)

    def sample(self, output, uniform):
        return self.inner.sample(output, uniform)

    def kl(self, output, dispersion, true_output, noise):
        return self.inner.kl(output, dispersion, true_output, noise.inner)


class Student(tal.Likelihood):
    """Student's t on 4 degrees of freedom, of unknown scale."""

    estimates_dispersion = True

    def loss(self, output, y):
        return 2.5 * ((y - output).square() / 4).log1p()

    def information(self, output):
        return torch.full_like(output, 5 / 7)

    def mean(self, output):
        return output

    def sample(self, output, uniform):
        return output + torch.from_numpy(scipy.stats.t.ppf(uniform.numpy(), 4))

    def kl(self, output, dispersion, true_output, noise):
        raise NotImplementedError


X = np.linspace(0, 1, 30)


def noisy_line(seed=0):
    y = 1 + 2 * X + np.random.default_rng(seed).normal(0, 0.1, 30)
    y[-2] += 5
    return y


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (tal.Poisson(), [0, 0, 0, 4, 5, 6]),
        (tal.Bernoulli("probit"), [0, 0, 0, 1, 0, 1]),
        (tal.Binomial(7, "cloglog"), [3, 2, 4, 7, 7, 7]),
    ],
)
def test_separation_is_found(likelihood, y):
    with pytest.warns(ConvergenceWarning, match="separation"):
        fit = tal.fit(tal.Model(tal.Polynomial(1), Wrapped(likelihood)), [0, 0, 0, 1, 1, 1], y)
    assert fit.separated
    assert not fit.converged


@pytest.mark.parametrize(
    "likelihood", [tal.Gaussian(), tal.Gaussian(0.2), tal.Poisson(), tal.Binomial(9)], ids=str
)
def test_a_wrapper_gets_the_built_in_fit_of_a_named_curve(likelihood):
    x = torch.logspace(-2, 2, 24, dtype=torch.float64).repeat(2)[:, None]
    draws = torch.from_numpy(np.random.default_rng(0).random((48, 1)))
    y = likelihood.sample(-1 + 4 * x / (2 + x), draws)
    own, built_in = (
        tal.fit(tal.Model(tal.Emax(), each), x, y) for each in (Wrapped(likelihood), likelihood)
    )
    close = torch.testing.assert_close
    close(own.starts[0], built_in.starts[0], rtol=1e-4, atol=1e-5)
    close(own.band(x, kind="observation"), built_in.band(x, kind="observation"))
    close(own.residuals, built_in.residuals, rtol=1e-5, atol=1e-6)
    assert own.lack_of_fit() == pytest.approx(built_in.lack_of_fit(), rel=1e-5)


def test_a_wrapper_takes_trials():
    data = [1.0, 2.0, 3.0, 4.0], [2, 9, 15, 19]
    own, built_in = (
        tal.fit(tal.Model(tal.Polynomial(1), each), *data, trials=[20, 22, 19, 20])
        for each in (Wrapped(tal.Binomial()), tal.Binomial())
    )
    torch.testing.assert_close(own.covariance, built_in.covariance)


@pytest.mark.parametrize("unit", [1e-6, 0.01, 1, 100])
def test_an_unknown_scale_reaches_the_loss(unit):
    y = noisy_line()

    def cost(p):  # the scale pays for two parameters, as a variance does
        return 28 * p[2] - scipy.stats.t.logpdf((y - p[0] - p[1] * X) / np.exp(p[2]), 4).sum()

    best = scipy.optimize.minimize(cost, [1, 2, -2], method="Nelder-Mead", tol=1e-10).x
    fit = tal.fit(tal.Model(tal.Polynomial(1), Student()), X, unit * y)
    assert fit.converged
    assert fit.outliers() == [28]
    np.testing.assert_allclose(fit.parameters["coefficients"] / unit, best[:2], rtol=1e-6)
    assert fit.sd / unit == pytest.approx(np.exp(best[2]), rel=1e-5)
    design = np.c_[np.ones(30), X]
    expected = np.exp(2 * best[2]) * 7 / 5 * np.linalg.inv(design.T @ design)
    np.testing.assert_allclose(fit.covariance / unit**2, expected, rtol=1e-4)
    _, _, low, high = fit.band([0.5], kind="observation")
    assert (high - low).item() / fit.sd == pytest.approx(2 * scipy.stats.t.ppf(0.975, 4), rel=0.06)


def test_each_output_can_have_its_own_scale():
    apart = type("Apart", (Student,), {"shares_dispersion": False})()
    y = np.c_[noisy_line(), 1000 * noisy_line(1)]
    both = tal.fit(tal.Model(nn.Linear(1, 2), apart), X, y)
    for output in range(2):
        alone = tal.fit(tal.Model(nn.Linear(1, 1), Student()), X, y[:, output])
        assert both.sd[output].item() == pytest.approx(alone.sd, rel=1e-5)
        torch.testing.assert_close(both.predict(X)[:, output], alone.predict(X), rtol=1e-6, atol=0)


def test_a_loss_that_refuses_the_probes_still_fits():
    class Strict(Wrapped):
        def loss(self, output, y):
            return -torch.distributions.Poisson(output.exp()).log_prob(y)

    fit = tal.fit(tal.Model(tal.Polynomial(0), Strict(tal.Poisson())), [0, 1, 2], [2, 3, 7])
    assert fit.predict([0]).exp().item() == pytest.approx(4)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
@pytest.mark.parametrize("control", [0, 1])
def test_a_wrapper_fits_an_untreated_control(link, control):
    module, binomial = tal.Formula("y ~ s*log(x/L)", {"s": 1, "L": 2}), tal.Binomial(10, link)
    built_in, own = (
        tal.fit(tal.Model(module, likelihood), [0, 1, 2, 4, 8], [control, 1, 4, 7, 9])
        for likelihood in (binomial, Wrapped(binomial))
    )
    assert own.converged
    assert ("background" in own.parameters) == bool(control)
    torch.testing.assert_close(own.parameters, built_in.parameters, rtol=1e-5, atol=0)


def test_a_wrapper_can_have_limits_and_noise_that_grows():
    class Reshapable(Wrapped):
        range = property(lambda self: self.inner.range)
        growth = property(lambda self: self.inner.growth)

        def with_growth(self, power, floor):
            return self.inner.with_growth(power, floor)

        def tail(self, *arguments):
            return self.inner.tail(*arguments)

        def to_begin_with(self):
            return self.inner.to_begin_with()

    y = (1 + 20 * X) * np.random.default_rng(0).normal(1, 0.1, 30)
    gaussian, line = (
        tal.Gaussian(power="auto", limits=(2, None)),
        tal.Formula("y ~ a + b*x", {"a": 1, "b": 1}),
    )
    built_in, own = (
        tal.fit(tal.Model(line, each), X, y) for each in (gaussian, Reshapable(gaussian))
    )
    assert own.censored.any()
    assert own.model.likelihood == built_in.model.likelihood != tal.Gaussian()


def test_a_subclass_with_another_loss_is_fitted_by_that_loss():
    class Huber(tal.Gaussian):
        def loss(self, output, y):
            return torch.nn.functional.huber_loss(output, y.expand_as(output), reduction="none")

    y = np.r_[100.0, np.zeros(19)]
    found = tal.fit(tal.Model(tal.Formula("a + 0*x", {"a": 1}), Huber(1.0)), np.arange(20.0), y)
    assert found.parameters["a"] == pytest.approx(1 / 19, rel=1e-4)  # the outlier pulls by 1
