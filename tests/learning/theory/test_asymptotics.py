import math

import numpy as np
import pytest
import scipy.stats
import torch

import torchal as tal
from experiments.paper import problems
from experiments.paper.problems import CUBIC, D_OPTIMAL, UNIT_BINS
from tests import reference
from torchal.learning.loop import recorded


def cubic_theory(a, b, space=UNIT_BINS):
    return tal.Asymptotics(CUBIC, space, scipy.stats.beta(a, b))


@pytest.mark.parametrize(
    ("shape", "share", "weights", "trace", "d_optimal"),
    [
        ((2, 3), 0, [0.23236, 0.31615, 0.13878, 0.22762, 0.08508], 2.814876, 3.542857),
        ((5, 4), 0, [0.06147, 0.23965, 0.23333, 0.35020, 0.11535], 2.410287, 3.589744),
        ((6, 5), 0.522, [0.11383, 0.35308, 0, 0.35164, 0.18145], 2.301023, 3.580420),
    ],
)
def test_the_cubics_population_optima(shape, share, weights, trace, d_optimal):
    theory = cubic_theory(*shape)
    assert theory.share == pytest.approx(share, abs=1e-3 if share else 0)
    np.testing.assert_allclose(theory.weights, weights, atol=2e-5)
    assert theory.trace == pytest.approx(trace, abs=1e-6)
    assert theory.passive_trace == 4
    on_points = cubic_theory(*shape, tal.Points(D_OPTIMAL.points))
    assert on_points.trace_at(0, [1, 1, 1, 1]) == pytest.approx(d_optimal, abs=1e-6)
    assert on_points.trace_at(0, [1, 1, 1, 0]) == math.inf


def test_the_perceptrons_optimum_despite_a_condition_number_of_6e9():
    theory = tal.Asymptotics(
        problems.true_perceptron(), problems.PERCEPTRON_BINS, problems.PERCEPTRON_POPULATION
    )
    assert theory.trace == pytest.approx(6.495339, abs=1e-5)
    assert theory.share == pytest.approx(0.682, abs=1e-3)
    np.testing.assert_allclose(
        theory.weights, [0.25778, 0.09704, 0.18705, 0.29132, 0.16681], atol=1e-4
    )


def test_the_papers_share_of_032_lies_in_a_flat_valley_above_the_optimum():
    theory, moments = cubic_theory(5, 4), reference.beta_moments(5, 4)
    _, xi = reference.best_plan(moments, fixed_w=0.32)
    assert theory.trace_at(0.32, xi) == pytest.approx(reference.trace(moments, 0.32, xi), rel=1e-9)
    assert 1.002 < theory.trace_at(0.32, xi) / theory.trace < 1.003
    assert theory.share == 0


@pytest.mark.parametrize(("shape", "a", "b"), [((2, 3), 1.39, 0.04987), ((5, 4), 1.01, 0.00904)])
def test_the_constants_where_the_share_is_0(shape, a, b):
    theory = cubic_theory(*shape)
    assert (pytest.approx(a, abs=0.01), pytest.approx(b, abs=1e-5)) == (theory.A, theory.B)
    best = min(range(1, 3000), key=lambda pilot: theory.risk(20_000, pilot))
    assert theory.optimal_pilot(20_000) == best


def estimated_plans(model, space, population, pilot, replicates=1500):
    """Each replicate's (w, xi) after a pilot, with the model as the truth."""
    loop = tal.Trainer(model, tal.ALA(space, pilot), population, pilot + 1, restarts=0).loop
    batch = loop.plan(loop.begin(0, range(replicates)))
    bound = loop.setting.model
    outputs = bound.outputs(bound.start.expand(replicates, -1), batch.queue)
    y = bound.likelihood.sample(outputs, batch.streams.uniform("noise", pilot, 1))
    masses = loop.plan(recorded(batch, batch.queue, y)).looks[0].optimum.weights
    return torch.cat([masses[:, -1:], masses[:, :-1] / (1 - masses[:, -1:])], 1)


def test_alpha_is_the_covariance_of_the_estimated_weights_of_a_nonlinear_model():
    # The noise is large, so that most of alpha comes from the error in the parameters.
    model = tal.Model(tal.Formula("y ~ a * exp(-k * x)", {"a": 1, "k": 3}), tal.Gaussian(sd=1))
    space, population = tal.Points([0, 0.4]), scipy.stats.beta(2, 3)
    simulated = 2000 * estimated_plans(model, space, population, 2000)[:, 1:].T.cov()
    torch.testing.assert_close(
        tal.Asymptotics(model, space, population).alpha, simulated, rtol=0.15, atol=0
    )


def test_beta_is_the_covariance_of_the_estimated_plan():
    model = tal.Model(tal.Polynomial(1), tal.Gaussian(sd=1))
    space, population = tal.Points([1.3]), scipy.stats.uniform()
    theory = tal.Asymptotics(model, space, population)
    simulated = 1000 * estimated_plans(model, space, population, 1000).T.cov()
    assert 0 < theory.share < 1
    torch.testing.assert_close(theory.beta, simulated, rtol=0.15, atol=1e-12)


def test_each_constant_belongs_to_its_regime():
    with pytest.raises(ValueError, match=r"w\* = 0.52.*best_pilot"):
        cubic_theory(6, 5).optimal_pilot(200)
    with pytest.raises(ValueError, match="C is defined only"):
        _ = cubic_theory(2, 3).C
    useless = cubic_theory(2, 3, tal.Points([0.3]))
    assert (useless.share, useless.weights) == (1, None)
    assert useless.risk(100, pilot=10) == pytest.approx(4 / 200)


class Decay(torch.nn.Module):
    def __init__(self, checks_inputs):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor([1.0, 3.0]))
        self.checks_inputs = checks_inputs

    def forward(self, x):
        if self.checks_inputs:  # which vmap cannot run
            assert (x >= 0).all()
        return self.rate[0] * torch.exp(-self.rate[1] * x)


def test_the_constants_do_not_depend_on_how_autograd_is_set_up():
    def constants(checks_inputs):
        model = tal.Model(Decay(checks_inputs), tal.Gaussian(sd=0.3))
        theory = tal.Asymptotics(model, tal.Bins(0, 1, 5), scipy.stats.beta(2, 3))
        return theory.A, theory.B, float(theory.alpha.trace())

    expected = pytest.approx(constants(checks_inputs=False), rel=1e-6)
    assert constants(checks_inputs=True) == expected
    with torch.inference_mode():
        assert constants(checks_inputs=False) == expected


def test_a_box_has_the_constants_of_a_fine_grid():
    box = cubic_theory(2, 3, tal.Box([0], [1]))
    grid = cubic_theory(2, 3, tal.Points(np.linspace(0, 1, 1001)))
    assert box.optimal_pilot(20_000) == pytest.approx(grid.optimal_pilot(20_000), rel=0.1)
