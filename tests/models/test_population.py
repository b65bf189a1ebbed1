from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from scipy.special import zeta
from torch.distributions import LogNormal

import torchal as tal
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
    "multivariate": (scipy.stats.multivariate_normal([1, 2], [4, 1]), [1, 2], [4, 1], 2e-3),
    "marginals": ([scipy.stats.uniform(), scipy.stats.expon()], [0.5, 1], [1 / 12, 1], 5e-3),
    "torch, by quantiles": (LogNormal(0.0, 0.5), [np.e**0.125], [np.e**0.5 - np.e**0.25], 1e-8),
    "torch, heavy tail": (torch.distributions.Gamma(0.2, 1.0), [0.2], [0.2], 0.01),
    "zipf": (scipy.stats.zipf(7), [zeta(6) / zeta(7)], [scipy.stats.zipf(7).var()], 1e-5),
    "many whole numbers": (scipy.stats.randint(0, 10**6), [5e5], [1e12 / 12], 3e-3),
    "box": (tal.Box([0, 10], [1, 16]), [0.5, 13], [1 / 12, 3], 1e-5),
    "bins": (tal.Bins(0, 6, 2), [3], [3], 1e-10),
    "points": (tal.Points([1, 1, 1, 5]), [2], [3], 1e-14),
    "grid": (tal.Grid({"a": [1, 3], "b": tal.Continuous(0, 6)}), [2, 3], [1, 3], 1e-5),
    "simplex": (tal.Simplex(3), [1 / 3] * 3, [1 / 18] * 3, 1e-3),
    "triangle": (
        tal.Box(0, [1, 1], constraint=lambda x: x.sum(1) < 1),
        [1 / 3] * 2,
        [1 / 18] * 2,
        3e-3,
    ),
    "array": ([1, 1, 1, 5], [2], [3], 1e-14),
    "frame": (pd.DataFrame({"a": [0, 2], "b": [3, 3]}), [1, 3], [1, 0], 1e-14),
}
if hasattr(scipy.stats, "Normal"):
    CASES["random variable"] = (scipy.stats.Normal(mu=1, sigma=2), [1], [4], 1e-9)
    STANDARD, HALF = scipy.stats.Normal(), ([(2 / np.pi) ** 0.5], [1 - 2 / np.pi], 1e-6)
    CASES["truncated"] = (scipy.stats.truncate(STANDARD, lb=0), *HALF)
    CASES["folded"] = (scipy.stats.abs(STANDARD), *HALF)
    CASES["exp"] = (scipy.stats.exp(STANDARD), [np.e**0.5], [np.e**2 - np.e], 1e-6)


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


def test_a_tail_with_no_variance_is_not_searched_to_its_end():
    nodes, weights = as_population(scipy.stats.zipf(1.5)).quadrature(torch.device("cpu"))
    assert weights[nodes[:, 0] == 1].item() == pytest.approx(1 / zeta(1.5), rel=5e-3)


def test_the_quadrature_of_an_angle_is_wrapped_as_its_draws_are():
    nodes, _ = as_population(scipy.stats.vonmises(1, loc=3)).quadrature(torch.device("cpu"))
    assert nodes.abs().max() <= np.pi


def test_torch_distributions_leave_the_global_generator_alone():
    D, one, three = torch.distributions, torch.tensor(1.0), torch.ones(3)
    kinds = [D.Normal, D.Beta, D.Gamma, D.Cauchy, D.Laplace, D.Gumbel, D.Weibull, D.VonMises]
    sources = [kind(one, one) for kind in kinds] + [D.Uniform(0.0, 1.0), D.Binomial(9, one / 2)]
    sources += [kind(three / 3) for kind in (D.Dirichlet, D.Categorical, D.Bernoulli, D.Poisson)]
    sources += [D.StudentT(one), D.Geometric(one / 2), D.MultivariateNormal(three, three.diag())]
    sources.append(D.MixtureSameFamily(D.Categorical(three), D.Exponential(three)))
    before = torch.get_rng_state()
    for population in map(as_population, sources):
        first, same, other = (population.sample(np.random.default_rng(s), 50) for s in (1, 1, 2))
        assert (first == same).all()
        assert (first != other).any()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_torch_distribution_ignores_another_threads_draws():
    class Interrupted(torch.distributions.Beta):
        def sample(self, shape=()):
            with ThreadPoolExecutor(1) as thread:
                theirs.append(thread.submit(torch.rand, 1).result().item())
            return super().sample(shape)

    theirs = []
    population = as_population(Interrupted(2.0, 3.0))
    draws, again = (population.sample(np.random.default_rng(1), 5) for _ in range(2))
    assert (draws == again).all()
    assert len(set(theirs)) == len(theirs)


@pytest.mark.parametrize("case", ["beta", "binomial", "torch", "multivariate", "box", "triangle"])
def test_every_prefix_of_a_spread_sample_beats_independent_draws(case):
    source, mean, variance, _ = CASES[case]
    population, generator = as_population(source), np.random.default_rng(0)
    samples = np.stack([population.spread(generator, 100) for _ in range(20)])
    for count in (30, 64, 100):
        errors = (samples[:, :count].mean(1) - mean) ** 2 * count / variance
        assert errors.mean() < 0.4
    assert (samples[0] != samples[1]).any()


def test_recorded_rows_are_all_used_before_any_is_repeated():
    rows = np.random.default_rng(0).normal(size=(37, 3))
    chosen = as_population(rows).spread(np.random.default_rng(1), 50)
    assert len(chosen) == 50
    assert sorted(chosen[:37].tolist()) == sorted(rows.tolist())


def test_a_named_space_is_put_in_the_models_order():
    model = tal.Model(tal.ResponseSurface("b + a"), tal.Gaussian())
    space = tal.Grid({"a": tal.Continuous(0, 1), "b": tal.Continuous(10, 20)})
    assert as_population(space, model).examples[:, 0].min() >= 10


def test_a_population_outside_a_curves_domain_is_refused_before_any_label():
    model = tal.Model(tal.MichaelisMenten(Vm=1, K=1), tal.Gaussian(1.0))
    with pytest.raises(tal.UndefinedError, match=r"The population holds -.*logarithms"):
        tal.Trainer(model, tal.Passive(), scipy.stats.uniform(-9, 5), 10)
