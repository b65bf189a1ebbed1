"""Seeded random problems, on which properties must hold whatever the answer is."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import torchal as tal

LIKELIHOODS = [tal.Gaussian(sd=0.5), tal.Bernoulli(), tal.Poisson()]
pytestmark = pytest.mark.parametrize("seed", range(6))


def linear(weights, likelihood):
    module = nn.Linear(len(weights), 1, bias=False, dtype=torch.float64)
    module.load_state_dict({"weight": torch.tensor(weights)[None]})
    return tal.Model(module, likelihood)


def problem(seed, rows=30, size=4):
    """Rows, coefficients, a likelihood, and each row's Fisher factor worked out by hand."""
    generator = np.random.default_rng(seed)
    x, weights = generator.normal(size=(rows, size)), generator.normal(size=size) / 2
    rate = np.exp(x @ weights)
    information = [np.full(rows, 4.0), rate / (1 + rate) ** 2, rate][seed % 3]
    return x, weights, LIKELIHOODS[seed % 3], x * np.sqrt(information)[:, None]


def answers(model, x):
    """Each call's choice, as weights on the rows of x."""
    choices = []
    for criterion in (tal.DOptimal(), tal.IOptimal()):
        design = tal.optimal_design(model, tal.Points(x), criterion)
        choices.append((x[:, None] == design.points.numpy()).all(2) @ design.weights.numpy())
        # Which point of a saturated plan to repeat is an exact tie, so only its support counts.
        plan = tal.exact_design(model, tal.Points(x), criterion, n=6, effort=0.2)
        choices.append(np.isin(np.arange(len(x)), plan.indices))
    choices.append(np.isin(np.arange(len(x)), tal.select(model, x, 5).indices))
    return np.array(choices)


def test_reordering_the_candidates_changes_no_choice(seed):
    x, weights, likelihood, _ = problem(seed)
    model, order = linear(weights, likelihood), np.random.default_rng(seed).permutation(len(x))
    np.testing.assert_allclose(answers(model, x[order]), answers(model, x)[:, order], atol=1e-5)


def test_rescaling_and_reordering_the_parameters_changes_no_design(seed):
    x, weights, likelihood, _ = problem(seed)
    generator = np.random.default_rng(seed)
    units, order = 10 ** generator.uniform(-8, 8, size=4), generator.permutation(4)
    changed = answers(linear((weights / units)[order], likelihood), (x * units)[:, order])
    # select's ridge is the same in every direction, so it is left out.
    np.testing.assert_allclose(changed[:4], answers(linear(weights, likelihood), x)[:4], atol=1e-5)


def test_more_data_never_raise_a_variance(seed):
    x, weights, likelihood, _ = problem(seed)
    plans = [tal.score(linear(weights, likelihood), x[:n], tal.Points(x)) for n in range(2, 12)]
    for fewer, more in itertools.pairwise(plans):
        assert (more.stderr["weight"] <= fewer.stderr["weight"] * (1 + 1e-9)).all()
        assert (more.prediction_variance(x) <= fewer.prediction_variance(x) * (1 + 1e-9)).all()
    assert plans[0].stderr["weight"].isinf().all()
    assert plans[-1].stderr["weight"].isfinite().all()


@pytest.mark.parametrize("tolerance", [0.3, 1e-9])
def test_no_design_beats_a_certificate(seed, tolerance):
    x, weights, likelihood, factors = problem(seed, rows=5, size=2)
    counts = np.array([c for c in itertools.product(range(17), repeat=4) if sum(c) <= 16])
    shares = np.column_stack([counts, 16 - counts.sum(1)]) / 16 + 1e-12
    matrices = np.einsum("dk,ki,kj->dij", shares, factors, factors)
    model, space = linear(weights, likelihood), tal.Points(x)

    d = tal.optimal_design(model, space, tal.DOptimal(), tolerance=tolerance)
    assert np.exp((d.value - np.linalg.slogdet(matrices)[1].max()) / 2) >= d.efficiency - 1e-9
    a = tal.optimal_design(model, space, tal.AOptimal(), tolerance=tolerance)
    assert np.linalg.inv(matrices).trace(0, 1, 2).min() / a.value >= a.efficiency - 1e-9
    assert min(d.efficiency, a.efficiency) >= 1 - tolerance
