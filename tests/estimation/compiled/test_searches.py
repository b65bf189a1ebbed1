"""Generated code beside torch, through the one pipeline."""

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import torchal as tal
from torchal.estimation.compiled import choice, kernels, sums, walker
from torchal.estimation.observations import Observations
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.tiles import information_root
from torchal.learning.simulation.divergence import Divergence
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.lbfgs import Status
from torchal.numerics.quadrature import Quadrature

SETS = 21


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.b = nn.Parameter(torch.tensor([1.0, 0.7, 0.2], dtype=torch.float64))

    def forward(self, x):
        first = self.b[0] * (self.b[1] * x[:, 0]).sin() + self.b[2]
        return torch.stack([first, self.b[0] * (-self.b[1] * x[:, 1]).exp()], 1)


class Laplace(tal.Likelihood):
    """Smoothed, and with its slope left to autograd."""

    def __init__(self, width):
        self.width = width

    def loss(self, output, y):
        return (1 + ((output - y) / self.width) ** 2).sqrt() - 1

    def information(self, output):
        return output.new_full((), 0.7) / self.width**2

    def mean(self, output):
        return output

    def sample(self, output, uniform):
        return output + self.width * uniform.logit()

    kl = None


def curve():
    return tal.Formula("y ~ a*x^h/(1 + x^h) - c*z", {"a": 2, "h": 1.5, "c": 0.5})


def job(model, rows=45, **extra):
    generator = torch.Generator().manual_seed(0)
    x = 3 * torch.rand(SETS, rows, 2, generator=generator, dtype=torch.float64)
    x[:, 0] = 0
    bound = BoundModel(model, x[0])
    outputs = bound.outputs(bound.start.expand(SETS, -1), x)
    noise = model.likelihood if model.likelihood.can_simulate else tal.Gaussian(0.2)
    y = noise.sample(outputs, torch.rand(outputs.shape, generator=generator, dtype=torch.float64))
    starts = bound.start * torch.tensor([[0.9], [1.2], [0.7]], dtype=torch.float64)
    data = Observations(x, y, **{name: make(y) for name, make in extra.items()})
    return bound, data, starts.clamp(bound.lower, bound.upper).expand(SETS, -1, -1)


@pytest.fixture
def fitted(monkeypatch):
    """Fits under a choice, and whether generated code took any of their steps."""
    walks, walk = [], walker.CompiledWalker.walk
    monkeypatch.setattr(walker.CompiledWalker, "walk", lambda *a: walks.append(1) or walk(*a))

    def fit(choice, run, *arguments):
        monkeypatch.setenv("TORCHAL_COMPILE", choice)
        walks.clear()
        return run(*arguments), bool(walks)

    return fit


JOBS = {
    "prior": lambda: job(tal.Model(curve(), tal.Gaussian(0.2), prior_sd=2)),
    "few rows": lambda: job(tal.Model(curve(), tal.Gaussian(0.01)), rows=7),
    "weights": lambda: job(tal.Model(curve(), tal.Gaussian()), weights=lambda y: y[..., 0].abs()),
    "bounds": lambda: job(
        tal.Model(
            curve(), tal.Gaussian(0.2), bounds={"a": (None, 2), "c": (0.5, 1)}, positive=["h"]
        )
    ),
    "two outputs": lambda: job(tal.Model(Pair(), tal.Gaussian([0.1, 0.3]))),
    "counts": lambda: job(tal.Model(curve(), tal.Poisson(), prior_sd=1)),
    "successes": lambda: job(tal.Model(Pair(), tal.Bernoulli(), prior_sd=1)),
    "probit": lambda: job(tal.Model(curve(), tal.Binomial(9, "probit"))),
    "Student": lambda: job(tal.Model(curve(), tal.StudentT(4, 0.1))),
    "censored": lambda: job(
        tal.Model(curve(), tal.Gaussian(0.2)), censored=lambda y: (y > 1).double()
    ),
    "a user's likelihood": lambda: job(tal.Model(curve(), Laplace(0.1))),
}


@pytest.mark.parametrize("name", JOBS)
def test_generated_code_takes_the_steps_that_torch_takes(fitted, name):
    arguments = JOBS[name]()
    expected, was_used = fitted("never", estimate, *arguments)
    assert not was_used
    found, was_used = fitted("always", estimate, *arguments)
    assert was_used
    assert (found.status == Status.CONVERGED).all()
    torch.testing.assert_close(found.objective, expected.objective, rtol=1e-10, atol=0)
    torch.testing.assert_close(found.theta, expected.theta, rtol=1e-5, atol=1e-8)
    torch.testing.assert_close(found.dispersion, expected.dispersion)
    assert (found.iterations == expected.iterations).double().mean() > 0.9


def test_information_roots_keep_their_digits(fitted):
    model, data, starts = JOBS["weights"]()
    data.x[3] = 2 + 1e-3 * data.x[3]
    roots = [fitted(c, information_root, model, data, starts[:, 0])[0] for c in ("always", "never")]
    assert not torch.equal(*roots)
    torch.testing.assert_close(*roots, rtol=1e-9, atol=1e-13)


def test_a_nan_fails_alone_and_threads_change_no_bit(fitted, monkeypatch):
    model, data, starts = JOBS["prior"]()
    clean, _ = fitted("always", estimate, model, data, starts)
    monkeypatch.setattr(sums, "_WORK_OF_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    data.y[5, 44] = torch.nan
    spoiled, was_used = fitted("always", estimate, model, data, starts)
    others = torch.arange(SETS) != 5
    assert was_used
    assert spoiled.status[5] == Status.NOT_FINITE
    assert torch.equal(spoiled.theta[others], clean.theta[others])


def test_an_ill_conditioned_fit_keeps_its_digits(fitted):
    x = np.linspace(2000, 2020, 30)
    y = 2 + 3 * x + 0.5 * x**2
    module = tal.Formula("y ~ a + b*x + exp(c)*x^2", {"a": 1, "b": 1, "c": 0})
    fit, was_used = fitted("always", tal.fit, tal.Model(module, tal.Gaussian()), x, y)
    assert was_used
    assert [float(fit.parameters[name]) for name in "ab"] == pytest.approx([2, 3], rel=1e-4)


@pytest.mark.parametrize("place", ["its own", "its class's"])
def test_a_changed_likelihood_is_not_served_by_old_code(fitted, monkeypatch, place):
    likelihood = Laplace(0.1)
    monkeypatch.setattr(Laplace, "width", 0.1, raising=False)
    if place == "its class's":
        del likelihood.width
    model, data, starts = job(tal.Model(curve(), likelihood))
    arguments = model, data[:1], starts[:1]
    fitted("always", estimate, *arguments)
    (likelihood if place == "its own" else Laplace).width = 0.3
    (found, was_used), (expected, _) = (
        fitted(c, estimate, *arguments) for c in ("always", "never")
    )
    assert was_used
    torch.testing.assert_close(found.objective, expected.objective)


def test_torch_serves_what_is_not_printable_or_not_installed_or_wrong(fitted, monkeypatch):
    unprintable = tal.Formula("y ~ a*lgamma(x + h) - c*z", {"a": 2, "h": 1.5, "c": 0.5})
    found, was_used = fitted("always", estimate, *job(tal.Model(unprintable, tal.Gaussian(0.2))))
    assert (found.status == Status.CONVERGED).all()
    assert not was_used
    source = kernels.sums_source
    monkeypatch.setattr(kernels, "sums_source", lambda *a: source(*a).replace("fsub", "fadd"))
    assert not fitted("always", estimate, *job(tal.Model(curve(), tal.Gaussian(0.123))))[1]
    monkeypatch.setattr(choice, "_is_installed", lambda: False)
    assert not fitted("always", estimate, *JOBS["prior"]())[1]


def test_what_passes_through_numpy_is_not_taken_for_a_constant(fitted):
    first = {"censored": lambda y: (torch.arange(45) == 0)[:, None] * torch.ones_like(y)}
    model, data, _ = job(tal.Model(curve(), tal.StudentT(4, 0.1)), **first)
    data.x[:, 0] = 1
    arguments = model, data[:1], model.start[None, None]
    found, expected = (fitted(c, estimate, *arguments)[0] for c in ("always", "never"))
    torch.testing.assert_close(found.theta, expected.theta)


def test_names_do_not_reach_the_source(fitted, monkeypatch):
    sources, compiled = [], sums.compiled
    monkeypatch.setattr(sums, "compiled", lambda text: sources.append(text) or compiled(text))
    module = tal.Formula("glow ~ ret*exp(-zinc*dose) + hay*z", {"ret": 2, "zinc": 1, "hay": 0.5})
    assert fitted("always", estimate, *job(tal.Model(module, tal.Gaussian(0.2))))[1]
    assert sources
    assert not any(word in text for text in sources for word in ("glow", "zinc", "dose", "hay"))


def test_only_a_large_job_compiles_and_a_replicate_is_the_same_alone(fitted):
    model = tal.Model(curve(), tal.Gaussian(0.2))
    trainer = tal.Trainer(model, tal.Passive(), [scipy.stats.uniform(0, 3)] * 2, 100)
    few, was_used = fitted("auto", tal.risk, trainer, model.module, 10)
    assert not was_used
    many, was_used = fitted("auto", tal.risk, trainer, model.module, 2500)
    assert was_used
    torch.testing.assert_close(many.losses[:10], few.losses, rtol=1e-6, atol=0)


@pytest.mark.parametrize("likelihood", [tal.Gaussian(), tal.Poisson(), tal.StudentT(4, 0.1)])
def test_generated_code_scores_as_torch_does(fitted, likelihood):
    model, data, starts = job(tal.Model(Pair(), likelihood))
    fits, nodes, truth = (
        estimate(model, data, starts),
        data.x[0],
        model.outputs(starts[0, :1], data.x[:1]),
    )
    noise = likelihood if likelihood.can_simulate else tal.Gaussian(0.2)
    divergence = Divergence(model, Quadrature(nodes, nodes[:, 0] / 45), truth[0], noise)
    found, expected = (fitted(choice, divergence, fits)[0] for choice in ("always", "never"))
    assert not torch.equal(found, expected)
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=0)


def test_an_unknown_choice_is_refused(fitted):
    with pytest.raises(ValueError, match="TORCHAL_COMPILE='yes' is not valid"):
        fitted("yes", estimate, *JOBS["prior"]())
