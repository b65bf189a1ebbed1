import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

from torchal.models.population import as_population

LEVELS = np.arange(513) / 512
LISTED = scipy.stats.rv_discrete(values=(LEVELS, np.ones(513) / 513))

# Each population, its mean, its variance, and how closely the quadrature should find them.
CASES = {
    "beta": (scipy.stats.beta(2, 3), [0.4], [0.04], 1e-10),
    "normal": (scipy.stats.norm(0.2, 0.4), [0.2], [0.16], 1e-9),
    "arcsine": (scipy.stats.beta(0.5, 0.5), [0.5], [0.125], 1e-10),
    "binomial": (scipy.stats.binom(10, 0.3), [3], [2.1], 1e-10),
    "listed values": (LISTED, [0.5], [LEVELS.var()], 1e-12),
    "listed values, shifted": (LISTED(loc=1), [1.5], [LEVELS.var()], 1e-3),
    "torch": (torch.distributions.Beta(2.0, 3.0), [0.4], [0.04], 3e-3),
    "torch, two inputs": (torch.distributions.Normal(torch.ones(2), 2.0), [1, 1], [4, 4], 0.05),
    "multivariate": (scipy.stats.multivariate_normal([1, 2], [4, 1]), [1, 2], [4, 1], 0.05),
    "marginals": ([scipy.stats.uniform(), scipy.stats.expon()], [0.5, 1], [1 / 12, 1], 5e-3),
    "array": ([1, 1, 1, 5], [2], [3], 1e-14),
    "frame": (pd.DataFrame({"a": [0, 2], "b": [3, 3]}), [1, 3], [1, 0], 1e-14),
}
if hasattr(scipy.stats, "Normal"):
    CASES["random variable"] = (scipy.stats.Normal(mu=1, sigma=2), [1], [4], 1e-9)


@pytest.mark.parametrize(("source", "mean", "variance", "tolerance"), CASES.values(), ids=CASES)
def test_draws_and_quadrature_have_the_right_moments(source, mean, variance, tolerance):
    population = as_population(source)
    nodes, weights = population.quadrature(torch.device("cpu"))
    np.testing.assert_allclose(weights @ nodes, mean, rtol=tolerance)
    np.testing.assert_allclose(weights @ (nodes - weights @ nodes) ** 2, variance, rtol=tolerance)

    draws, again = (population.sample(np.random.default_rng(1), 20_000) for _ in range(2))
    assert (draws == again).all()
    np.testing.assert_allclose(draws.mean(0), mean, rtol=0.06)
    assert population.sample(np.random.default_rng(1), 1).shape == (1, len(mean))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "population is empty"),
        ([0.1, np.nan], "nan in row 1"),
        (scipy.stats.norm([0, 1]), "pass a list with one distribution for each"),
    ],
)
def test_bad_populations_are_refused(source, message):
    with pytest.raises(ValueError, match=message):
        as_population(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (scipy.stats.beta, r"pass beta\(a, b\)"),
        (torch.distributions.Normal, "pass a SciPy or torch distribution"),
        ([torch.distributions.Normal(0.0, 1.0)] * 2, "a list of SciPy ones"),
        (np.random.default_rng(0).normal, "an array of unlabelled inputs"),
    ],
)
def test_what_is_no_population_is_refused(source, message):
    with pytest.raises(TypeError, match=message):
        as_population(source)
