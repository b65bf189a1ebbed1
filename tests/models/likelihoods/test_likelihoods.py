"""The contract that every likelihood keeps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import torchal as tal
from torchal.estimation.observations import Observations
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.uncertainty.covariance import covariance
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.lbfgs import Status


class Exponential(tal.Likelihood):
    """Waiting times, as a user would add them. The module returns the log of the mean."""

    def loss(self, output, y):
        ratio = y / output.exp()
        return ratio - 1 - ratio.log()

    def information(self, output):
        return torch.ones_like(output)

    def mean(self, output):
        return output.exp()

    def sample(self, output, uniform):
        return -output.exp() * (-uniform).log1p()

    def kl(self, output, dispersion, true_output, noise):
        return self.loss(output, noise.mean(true_output)).sum(-1)

    def violations(self, y):
        yield y <= 0, "waiting times are above 0"


@dataclass(frozen=True)
class Case:
    likelihood: tal.Likelihood
    reference: Callable
    """The same distribution from torch.distributions, given the module's output."""
    outputs: int = 1
    centre: float = 0.0
    impossible: float = math.inf


D = torch.distributions
SDS = torch.tensor([0.1, 2.0], dtype=torch.float64)
CASES = {
    "gaussian": Case(tal.Gaussian(0.3), lambda z: D.Normal(z, 0.3)),
    "sd for each output": Case(tal.Gaussian([0.1, 2]), lambda z: D.Normal(z, SDS), 2),
    "constant cv": Case(tal.Gaussian(0.2, power=1), lambda z: D.Normal(z, 0.2 * z), 1, 3, 0),
    "growing from a floor": Case(
        tal.Gaussian(0.4, power=0.5, floor=0.5), lambda z: D.Normal(z, 0.4 * (z**2 + 0.25) ** 0.25)
    ),
    "logit": Case(tal.Bernoulli(), lambda z: D.Bernoulli(logits=z), impossible=-1),
    "probit": Case(tal.Bernoulli("probit"), lambda z: D.Bernoulli(torch.special.ndtr(z)), 2, 0, 2),
    "cloglog": Case(
        tal.Binomial(6, "cloglog"), lambda z: D.Binomial(6, 1 - (-z.exp()).exp()), 1, -0.5, 7
    ),
    "binomial": Case(tal.Binomial(20), lambda z: D.Binomial(20, logits=z), impossible=0.5),
    "poisson": Case(tal.Poisson(), lambda z: D.Poisson(z.exp()), centre=1, impossible=-1),
    "categorical": Case(tal.Categorical(), lambda z: D.OneHotCategorical(logits=z), 3, 0, 3),
    "user's own": Case(Exponential(), lambda z: D.Exponential((-z).exp()), impossible=0),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def uniform(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).random(shape))


def some_outputs(case, count, seed=0):
    return case.centre + 2 * uniform(count, case.outputs, seed=seed) - 1


def log_density(case, output, y):
    return case.reference(output).log_prob(y).reshape(len(y), -1).sum(1)


def even_draws(case, output, count=20_000):
    """Responses at one output, from stratified uniforms, so that their averages are accurate."""
    strata = (uniform(count, case.outputs).argsort(0).double() + 0.5) / count
    return case.likelihood.sample(output.expand(count, -1), strata)


def line(case, slope=0.7):
    module = nn.Linear(1, case.outputs).double()
    with torch.no_grad():
        module.weight[:, 0] = slope * torch.tensor([1, -0.5, 0.2])[: case.outputs]
        module.bias.fill_(case.centre)
    return module


def test_keeps_the_contract(case):
    tal.check_likelihood(case.likelihood, case.reference, outputs=case.outputs, centre=case.centre)


@pytest.mark.parametrize(
    ("method", "wrong", "message"),
    [
        ("information", lambda self, z: 1.1 * torch.ones_like(z), "information must be the"),
        ("mean", lambda self, z: 1.1 * z.exp(), "mean must be the average"),
        ("slope", lambda self, z, y: y / z.exp() - 1, "slope must be the derivative"),
        ("sample", lambda self, z, u: 2 * u * z.exp(), "information must be the"),
        ("kl", lambda self, z, _, true, noise: self.loss(true, z.exp()).sum(-1), "kl must be"),
        ("loss", lambda self, z, y: y / z.exp() + z, "loss must be 0"),
        ("traits", lambda self, *_: tal.Gaussian().traits(1), "traits must be"),
    ],
)
def test_the_contract_names_a_wrong_method(method, wrong, message):
    with pytest.raises(AssertionError, match=message):
        tal.check_likelihood(type("Wrong", (Exponential,), {method: wrong})())


def test_the_contract_notices_another_density():
    with pytest.raises(AssertionError, match="reference's density"):
        tal.check_likelihood(tal.Gaussian(0.3), lambda z: D.Normal(z, 0.31))


def test_sampler_has_the_right_moments(case):
    output = some_outputs(case, 1)
    y, reference = even_draws(case, output), case.reference(output)
    torch.testing.assert_close(case.likelihood.mean(output), reference.mean)
    torch.testing.assert_close(y.mean(0), reference.mean[0], rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(y.var(0), reference.variance[0], rtol=3e-3, atol=0)
    assert case.likelihood.usable(y).all()


def test_kl_matches_torch(case):
    output, truth = some_outputs(case, 20), some_outputs(case, 20, seed=1)
    expected = D.kl_divergence(case.reference(truth), case.reference(output))
    found = case.likelihood.kl(output, torch.ones(()), truth, case.likelihood)
    torch.testing.assert_close(found, expected.reshape(20, -1).sum(1))


def test_an_impossible_response_is_refused_by_row(case):
    x = uniform(30, 1)
    y = case.likelihood.sample(some_outputs(case, 30), uniform(30, case.outputs))
    y = case.likelihood.decode(y).double()
    y[17] = case.impossible
    with pytest.raises(ValueError, match="row 17"):
        tal.fit(tal.Model(line(case), case.likelihood), x, y)
    usable = case.likelihood.usable(case.likelihood.arrange(y, "y", (30, case.outputs)))
    assert usable.tolist() == [row != 17 for row in range(30)]


def test_fit_maximises_the_density(case):
    x, truth = 2 * uniform(120, 1) - 1, line(case).requires_grad_(False)
    y = case.likelihood.sample(truth(x), uniform(120, case.outputs, seed=1))
    model = tal.Model(line(case, slope=0), case.likelihood)
    with torch.device("meta"):  # every tensor must name its device
        fit = tal.fit(model, x, case.likelihood.decode(y))
        assert "converged" in fit.summary()
        assert fit.band(x).stderr.isfinite().all()
    module = fit.model.module
    log_density(case, module(x), y).sum().backward()
    assert max(parameter.grad.abs().max() for parameter in module.parameters()) < 1e-6


def test_runs_in_trainer_and_risk(case):
    truth = line(case).requires_grad_(False)
    model = tal.Model(line(case, slope=0), case.likelihood)
    strategy = tal.ALA(tal.Bins(-1, 1, count=4), pilot=60)
    trainer = tal.Trainer(model, strategy, scipy.stats.uniform(-1, 2), budget=150)

    def oracle(x):
        return case.likelihood.decode(
            case.likelihood.sample(truth(x), uniform(len(x), case.outputs))
        )

    result = trainer.run(oracle)
    refit = tal.fit(model, result.x, result.y)
    torch.testing.assert_close(
        result.fit.band(result.x).estimate, refit.band(result.x).estimate, rtol=1e-4, atol=1e-5
    )
    # With passive sampling, 2 T KL tends to the number of identified parameters.
    risk = tal.risk(tal.Trainer(model, tal.Passive(), scipy.stats.uniform(-1, 2), 300), truth, 400)
    identified = 2 * (case.outputs - isinstance(case.likelihood, tal.Categorical))
    assert risk.failures == 0
    assert 600 * risk.mean == pytest.approx(identified, abs=600 * 3.5 * risk.stderr + 0.1)


def coverage(case, likelihood, weights=None):
    """How often 95% intervals hold the first output, against the last if only that is defined."""
    replicates, rows = 2000, 150
    x, module = (2 * uniform(1, rows, 1) - 1).expand(replicates, -1, -1), line(case)
    model = BoundModel(tal.Model(module, likelihood), x[0])
    y = case.likelihood.sample(module(x).detach(), uniform(replicates, rows, case.outputs, seed=1))
    data = Observations(x, y, None if weights is None else weights(x[..., 0]))
    fits = estimate(model, data, torch.ones_like(model.start).expand(replicates, 1, -1))
    assert (fits.status == Status.CONVERGED).all()
    gradients = torch.eye(len(model.start)).double()
    if isinstance(likelihood, tal.Categorical):
        gradients = gradients[[0, 3]] - gradients[[2, 5]]
    found = covariance(model, data, fits)
    errors = found.stderr(gradients.expand(replicates, -1, -1))
    reach = torch.from_numpy(scipy.stats.t.ppf(0.975, found.freedom))[:, None]
    return (((fits.theta - model.start) @ gradients.T).abs() < reach * errors).double().mean(0)


def test_intervals_cover(case):
    assert (coverage(case, case.likelihood) - 0.95).abs().max() < 0.02


def test_weighted_intervals_cover(case):
    assert (coverage(case, case.likelihood, lambda x: (1.5 * x).exp()) - 0.95).abs().max() < 0.02


@pytest.mark.parametrize("name", list(CASES)[:4])
def test_intervals_cover_with_an_estimated_sd(name):
    case = CASES[name]
    assert (coverage(case, replace(case.likelihood, sd=None)) - 0.95).abs().max() < 0.02


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_links_stay_finite_far_into_the_tails(link):
    likelihood = tal.Bernoulli(link)
    output = torch.tensor([-1e4, -800, -37, -5, 0, 3, 37, 800, 1e4], dtype=torch.float64)
    for y in (torch.zeros_like(output), torch.ones_like(output)):
        assert (likelihood.loss(output, y) >= 0).all()
        assert (likelihood.loss(output, y) + likelihood.slope(output, y)).isfinite().all()
    assert (likelihood.information(output) >= 0).all()
    assert likelihood.information(output)[2] > 0


def test_information_survives_where_a_probability_rounds_to_one():
    logits = torch.tensor([[40.0, 0.0]], dtype=torch.float64)
    root = tal.Categorical().factors(logits, torch.eye(2).double()[None])[0]
    for found in (tal.Bernoulli().information(logits[0, 0]), (root.T @ root)[0, 0]):
        assert found.item() == pytest.approx(math.exp(-40), rel=1e-12, abs=0)


def test_count_samplers_are_the_quantile_functions():
    draws, output = uniform(400), torch.linspace(-12, 12, 400).double()
    poisson = tal.Poisson().sample(output, draws)
    np.testing.assert_array_equal(poisson, scipy.stats.poisson.ppf(draws, output.exp()))
    binomial = tal.Binomial(5000).sample(output, draws)
    expected = scipy.stats.binom.ppf(draws.numpy(), 5000, output.sigmoid().numpy())
    np.testing.assert_array_equal(binomial, expected)


@pytest.mark.parametrize("trials", [1, 200])
def test_binomial_counts_can_be_drawn_in_single_precision(trials):
    draws, output = uniform(50).float(), torch.linspace(-3, 3, 50)
    expected = scipy.stats.binom.ppf(draws.double(), trials, output.double().sigmoid())
    counts = tal.Binomial(trials).sample(output, draws)
    torch.testing.assert_close(counts, torch.tensor(expected).float())


def test_a_nan_output_gives_an_unusable_response(case):
    output = some_outputs(case, 3)
    output[1] = torch.nan
    y = case.likelihood.sample(output, uniform(3, case.outputs))
    assert case.likelihood.usable(y).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tal.Gaussian([0, 1]), "sd=0"),
        (lambda: tal.Gaussian().kl(SDS, SDS, SDS, tal.Gaussian(0)), "pass loss="),
        (lambda: tal.Gaussian([0.1, -1]), "sd=-1"),
        (lambda: tal.Gaussian("wide"), "sd='wide'"),
        (lambda: tal.Gaussian(floor=1), "also set power"),
        (lambda: tal.Binomial(2.5), "trials=2.5"),
        (lambda: tal.Bernoulli("tobit"), "logit, probit, cloglog"),
        (lambda: tal.fisher(tal.Model(nn.Linear(1, 1), tal.Gaussian([1, 2])), [0.0]), "2 values"),
        (lambda: tal.fit(tal.Model(nn.Linear(1, 1), tal.Categorical()), [0], [0]), "Bernoulli"),
        (lambda: tal.Poisson().kl(SDS, SDS, SDS, tal.Bernoulli()), "cannot be scored"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("likelihood", "outputs", "ending", "step"),
    [
        (tal.Categorical(), 3, [nn.Softmax(1)], "softmax"),
        (tal.Bernoulli(), 1, [nn.Sigmoid(), nn.Flatten(0)], "sigmoid"),
        (tal.Binomial(5, "probit"), 1, [nn.Sigmoid()], "sigmoid"),
        (tal.Poisson(), 1, [nn.Softplus()], "softplus"),
    ],
)
def test_a_module_that_returns_the_mean_is_refused(likelihood, outputs, ending, step):
    model = tal.Model(nn.Sequential(nn.Linear(1, outputs), *ending), likelihood)
    with pytest.raises(ValueError, match=f"leave the {step} out"):
        tal.fit(model, [0.0, 1.0, 2.0, 3.0], [0, 1, 0, 1])


def test_a_log_softmax_has_the_information_of_its_logits():
    layer, x = nn.Linear(2, 3), torch.randn(20, 2)
    plain, normalised = (
        tal.fisher(tal.Model(module, tal.Categorical()), x)
        for module in (layer, nn.Sequential(layer, nn.LogSoftmax(1)))
    )
    torch.testing.assert_close(normalised, plain)


def test_a_simulator_adds_no_noise_and_its_fit_measures_the_misfit():
    exact, x = tal.Gaussian(0), np.linspace(0, 1, 9)
    assert exact.sample(SDS, uniform(2)).equal(SDS)
    assert repr(exact) == "Gaussian(sd=0)"
    squares = np.polyfit(x, x**2, 1, full=True)[1][0]
    assert tal.fit(tal.Model(tal.Polynomial(1), exact), x, x**2).sd == pytest.approx(
        (squares / 7) ** 0.5
    )
