"""Blocks and split-plots, against generalised least squares written out in full."""

import itertools

import numpy as np
import pytest
import torch

import torchal as tal
from experiments.benchmarks.quadratics import Quadratic
from experiments.benchmarks.split_plots import quality
from torchal.errors import TooFewRunsError

SQUARE = tal.Grid({"w": [-1, 1], "s": [-1, 0, 1]})
MODEL = tal.Model(tal.ResponseSurface("w + s + I(s**2)"), tal.Gaussian(2.0))


def covariance(terms, variances, labels, sd):
    labels = np.asarray(labels)
    noise = np.diag(variances) + sd**2 * (labels[:, None] == labels)
    return np.linalg.inv(terms.T @ np.linalg.solve(noise, terms))


def terms_of(w, s):
    return np.column_stack([np.ones(len(w)), w, s, np.square(s)])


def test_a_score_has_the_errors_of_generalised_least_squares():
    x, labels = np.array([-2, -1, 0, 0.5, 1, 2, 3]), list("abacbab")
    model = tal.Model(tal.Formula("a + b*x", {"a": 0.3, "b": 0.8}), tal.Poisson())
    scored = tal.score(model, x, tal.Box(-2, 3), groups=labels, group_sd=0.4)
    expected = covariance(np.column_stack([x**0, x]), np.exp(-0.3 - 0.8 * x), labels, 0.4)
    np.testing.assert_allclose(list(scored.stderr.values()), expected.diagonal() ** 0.5)
    assert scored.value == pytest.approx(-np.linalg.slogdet(7 * expected)[1])


@pytest.mark.parametrize(
    ("criterion", "loss"),
    [
        (tal.DOptimal(), np.linalg.det),
        (tal.AOptimal(), np.trace),
        (tal.DOptimal(["w", "s"]), lambda matrix: np.linalg.det(matrix[1:3, 1:3])),
    ],
    ids=["D", "A", "subset"],
)
def test_a_small_split_plot_is_the_best_of_all(criterion, loss):
    labels = [0, 0, 0, 1, 1, 2, 2]

    def loss_of(w, s):
        terms = terms_of(w, s)
        is_regular = np.linalg.matrix_rank(terms) == 4
        return loss(covariance(terms, [4] * 7, labels, 2)) if is_regular else np.inf

    wholes = [np.array(w)[labels] for w in ([1, -1, -1], [1, 1, -1])]
    best = min(loss_of(w, s) for w in wholes for s in itertools.product([-1, 0, 1], repeat=7))
    plan = tal.exact_design(MODEL, SQUARE, criterion, n=7, groups=3, shared="w", effort=0.2)
    assert plan.groups.tolist() == labels
    assert loss_of(*plan.points.numpy().T) == pytest.approx(best, rel=1e-5)


def test_a_split_plot_is_as_good_as_pyoptexs():
    model = tal.Model(Quadratic(3), tal.Gaussian(1.0))
    plan = tal.exact_design(model, tal.Box([-1] * 3, 1), groups=[4] * 6, shared=[0])
    assert quality(plan.points, 4, "D") > 0.27879
    assert tal.score(model, plan, tal.Box([-1] * 3, 1)).value == pytest.approx(plan.value)


def test_two_blocks_of_a_factorial_confound_the_highest_interaction():
    model = tal.Model(tal.ResponseSurface("(a + b + c)**2"), tal.Gaussian())
    plan = tal.exact_design(model, tal.Box([-1] * 3, 1), n=8, groups=2, effort=0.3)
    assert plan.points.prod(1).view(2, 4).sum(1).abs().tolist() == [4, 4]


@pytest.mark.parametrize(
    ("factors", "sizes", "shared"),
    [(12, [4] * 4, 0), (20, [6] * 4, 0), (8, [6, 6, 4], 0), (15, [4] * 4, 3)],
)
def test_screens_in_groups_are_orthogonal(factors, sizes, shared):
    model = tal.Model(torch.nn.Linear(factors, 1), tal.Gaussian())
    space = tal.Grid({f"f{i}": [10, 30] for i in range(factors)}).sampled()
    plan = tal.exact_design(model, space, groups=sizes, shared=range(shared), effort=0.02)
    coded = (plan.points - 20) / 10
    assert torch.equal(coded.T @ coded, sum(sizes) * torch.eye(factors).double())
    for size, group in zip(sizes, coded.split(sizes), strict=True):
        assert group.sum(0).abs().tolist() == [size] * shared + [0] * (factors - shared)
    assert 2 * factors > sum(sizes) or plan.aliasing.correlation == 0


def test_groups_reach_settings_that_no_table_holds():
    model = tal.Model(torch.nn.Linear(14, 1), tal.Gaussian(1.0))
    space = tal.Grid({f"f{i}": [-1, 1] for i in range(14)})
    plan = tal.exact_design(model, space, n=18, groups=3, shared=[0], effort=0.3)
    terms = np.column_stack([np.ones(18), plan.points])
    volume = np.linalg.det(covariance(terms, [1] * 18, plan.groups, 1))
    # Hadamard's bound, for a level and a shared factor that are seen through groups of six.
    assert (volume * (18 / 7) ** 2 * 18**13) ** (-1 / 15) > 0.87
    assert not plan.points[:, 0].view(3, 6).diff().any()


def test_groups_keep_to_a_constraint_and_to_listed_points():
    region = tal.Box([-1, -1], 1, constraint=lambda x: x.sum(1) - 0.6)
    rows = torch.tensor([[-1, -1], [-1, 0], [-1, 1], [1, -0.5], [1, -1], [0, 0.25]]).double()
    for space in (region, tal.Points(rows)):
        plan = tal.exact_design(MODEL, space, n=9, groups=3, shared=["w"], effort=0.1)
        assert region.allows(plan.points).all()
        assert not plan.points[:, 0].view(3, 3).diff().any()
    assert torch.equal(rows[plan.indices], plan.points)


@pytest.mark.parametrize(
    ("space", "terms"),
    [
        (tal.Box([0, 0], 1, constraint=lambda x: (x[:, 0] - x[:, 1]).abs() - 0.05), ["w", "s"]),
        (tal.Simplex(3, high=[0.83, 1, 1]), "y ~ 0 + (w + s + t)**2"),
    ],
    ids=["band", "mixture"],
)
def test_each_whole_plot_spans_what_its_shared_setting_leaves_open(space, terms):
    model = tal.Model(tal.ResponseSurface(terms), tal.Gaussian(1.0))
    plan = tal.exact_design(model, space, n=12, groups=3, shared="w", effort=0.2)
    w, s = plan.points.numpy().T[:2].reshape(2, 3, 4)
    ends = (w - 0.05, w + 0.05) if space.flat is None else (0 * w, 1 - w)
    np.testing.assert_allclose([s.min(1), s.max(1)], np.clip(ends, 0, 1)[..., 0], atol=1e-9)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"groups": 1, "shared": "w"}, TooFewRunsError, "Add runs, or groups"),
        ({"groups": 2, "shared": "oven"}, ValueError, "'oven', but the factors are"),
        ({"groups": [3, 4]}, ValueError, "do not add up to n=8"),
        ({"shared": "w"}, ValueError, "go with groups"),
    ],
)
def test_impossible_groups_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        tal.exact_design(MODEL, SQUARE, n=8, effort=0.1, **options)
