"""Many data sets at once: each as if alone, and tests of fit that hold their level."""

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import torchal as tal
from experiments.nist import Regression
from torchal.estimation.diagnostics.lack_of_fit import lack_of_fit
from torchal.estimation.observations import Observations
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.solve.starts import starting_points
from torchal.estimation.uncertainty.covariance import covariance
from torchal.learning.simulation.divergence import Divergence
from torchal.models.model import BoundModel
from torchal.models.population import as_population
from torchal.numerics.optimiser.lbfgs import Status
from torchal.numerics.streams import Streams


def uniform(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).random(shape))


def fit_all(model, data, ridge=None):
    bound = BoundModel(model, data.x[0])
    starts = starting_points(bound, data, Streams(0, range(len(data.y)), bound.device), 0, "starts")
    return bound, data, estimate(bound, data, starts, ridge)


def rise_and_fall(b, x):
    return torch.stack([b[0] * (-b[1] * x).exp(), b[2] + b[1] * x], 1)


@pytest.mark.parametrize("prior_sd", [None, 2.0])
@pytest.mark.parametrize(
    "likelihood",
    [tal.Gaussian([0.1, 0.3]), tal.Gaussian(), tal.Gaussian(power=1), tal.Poisson()],
    ids=str,
)
def test_each_replicate_is_fitted_as_if_alone(likelihood, prior_sd):
    module = Regression(rise_and_fall, np.array([2.0, 1.0, 1.0]))
    model = tal.Model(module, likelihood, prior_sd, bounds={"b": (0, [9, 1, 9])})
    x, weights = uniform(5, 30, 1), 0.5 + uniform(5, 30, seed=1)
    noise = tal.Gaussian([0.1, 0.3]) if likelihood.estimates_dispersion else likelihood
    y = noise.sample(torch.vmap(module)(x).detach(), uniform(5, 30, 2, seed=2))
    y[..., 0].masked_fill_(uniform(5, 30, seed=3) < 0.3, torch.nan)
    y[3, 4] = torch.nan
    bound, data, fits = fit_all(model, Observations(x, y, weights))
    errors = covariance(bound, data, fits).stderr(torch.eye(3).double().expand(5, 3, 3))
    p_values = lack_of_fit(bound, data, fits).p_value
    assert fits.status.tolist() == [1, 1, 1, Status.NOT_FINITE, 1]
    for row in (0, 1, 4):
        alone = tal.fit(model, x[row], y[row], weights=weights[row], restarts=0)
        torch.testing.assert_close(fits.theta[row], alone.parameters["b"], rtol=1e-5, atol=0)
        torch.testing.assert_close(errors[row], alone.stderr["b"], rtol=1e-4, atol=0)
        assert p_values[row].item() == pytest.approx(alone.lack_of_fit().p_value, rel=1e-3)


def test_each_replicate_has_its_own_ridge():
    data = Observations(uniform(3, 20, 1), uniform(3, 20, 1, seed=1))
    ridge = torch.tensor([[0.0], [4.0], [100.0]]).double().expand(3, 3)
    bound, _, fits = fit_all(tal.Model(tal.Polynomial(2), tal.Gaussian()), data, ridge)
    for row, prior_sd in enumerate([None, 0.5, 0.1]):
        model = tal.Model(tal.Polynomial(2), tal.Gaussian(), prior_sd)
        alone = tal.fit(model, data.x[row], data.y[row])
        ridged = tal.Fit(bound, data[row : row + 1], fits.select(slice(row, row + 1)))
        assert ridged.regularised == (prior_sd is not None)
        torch.testing.assert_close(ridged.covariance, alone.covariance, rtol=1e-4, atol=0)
        torch.testing.assert_close(ridged.parameters, alone.parameters, rtol=1e-4, atol=0)


def test_errors_can_be_taken_at_other_weights():
    x, y, weights = uniform(2, 20, 1), uniform(2, 20, 1, seed=1), uniform(2, 20, seed=2)
    data = Observations(x, y, weights, error_weights=weights.square())
    model, _, fits = fit_all(tal.Model(tal.Polynomial(1), tal.Gaussian(1.0)), data)
    other = Observations(x, y, weights.square())
    plain = covariance(model, other, fits).root
    step = fit_all(tal.Model(tal.Polynomial(1), tal.Gaussian(1.0)), other)[2].theta - fits.theta
    root = covariance(model, data, fits).root
    torch.testing.assert_close(root @ root.mT, plain @ plain.mT + step[..., None] * step[:, None])


def test_only_the_separated_replicate_is_marked():
    x = torch.linspace(-1, 1, 20).double().expand(3, 20)[..., None]
    y = (uniform(3, 20, 1) < 0.5).double()
    y[1] = x[1] > 0
    _, _, fits = fit_all(tal.Model(nn.Linear(1, 1), tal.Bernoulli()), Observations(x, y))
    assert fits.status.tolist() == [Status.CONVERGED, Status.UNBOUNDED, Status.CONVERGED]


def test_repeated_inputs_get_the_pure_error_f_test():
    x = np.tile([0.5, 1, 2, 4, 8, 16], 3)
    y = 10 * x / (2 + x) + np.random.default_rng(0).normal(size=18)
    fit = tal.fit(tal.Model(tal.MichaelisMenten(), tal.Gaussian()), x, y)
    pure = 3 * y.reshape(3, 6).var(0).sum()
    statistic = (fit.deviance - pure) / 4 / (pure / 12)
    expected = statistic, 4, 12, scipy.stats.f.sf(statistic, 4, 12), True
    assert fit.lack_of_fit() == pytest.approx(expected)


def test_inputs_a_hair_apart_are_no_third_level():
    x = np.repeat([0, 1e-8, 1], [10, 2, 10])
    assert (
        tal.fit(tal.Model(tal.Polynomial(1), tal.Gaussian()), x, uniform(22)).lack_of_fit() is None
    )


def test_grouped_counts_get_pearsons_test():
    x, y = np.arange(6.0), np.array([5, 9, 20, 22, 39, 41])
    fit = tal.fit(tal.Model(tal.Polynomial(1), tal.Binomial(50)), x, y)
    mean = fit.band(x).estimate.numpy()
    statistic = ((y - mean) ** 2 / (mean * (1 - mean / 50))).sum()
    expected = statistic, 4, np.inf, scipy.stats.chi2.sf(statistic, 4), True
    assert fit.lack_of_fit() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("likelihood", "inputs", "weighted", "bump"),
    [
        (tal.Gaussian(), 1, False, 1.0),
        (tal.Gaussian(1.0), 3, False, 1.2),
        (tal.Gaussian(), 1, True, 1.2),
        (tal.Bernoulli(), 1, False, 2.5),
        (tal.Poisson(), 2, False, 1.0),
    ],
)
def test_without_repeats_the_test_holds_its_level_and_has_power(likelihood, inputs, weighted, bump):
    x = 2 * uniform(1200, 150, inputs) - 1
    wrong = torch.arange(1200) >= 1000
    outputs = 0.5 * x[..., :1] + bump * wrong[:, None, None] * (3 * x[..., :1]).cos()
    y = likelihood.sample(outputs, uniform(1200, 150, 1, seed=1))
    if weighted:  # and with noise that the likelihood does not describe
        y = outputs + (y - outputs) * (0.7 * x).exp()
    data = Observations(x, y, x[..., 0].exp() if weighted else None)
    tests = lack_of_fit(*fit_all(tal.Model(nn.Linear(inputs, 1), likelihood), data))
    assert not tests.pure_error.any()
    rejected = (tests.p_value < 0.05).double()
    assert 0.025 < rejected[~wrong].mean() < 0.075
    assert rejected[wrong].mean() > 0.9


@pytest.mark.parametrize(
    ("likelihood", "least"),
    [(tal.Gaussian(0.1), 1 / 180 / 0.02), (tal.Gaussian(), np.log1p(1 / 180 / 0.01) / 2)],
)
def test_least_divergence_of_a_line_from_a_parabola(likelihood, least):
    population = as_population(scipy.stats.uniform()).quadrature(torch.device("cpu"))
    model = BoundModel(tal.Model(tal.Polynomial(1), likelihood), population.nodes)
    divergence = Divergence(model, population, population.nodes**2, tal.Gaussian(0.1))
    assert divergence.least() == pytest.approx(least, rel=1e-6)
