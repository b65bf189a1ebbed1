"""`exact_design`, against enumeration of every plan and published plans."""

import math
from itertools import combinations, combinations_with_replacement, product

import numpy as np
import pytest
import torch
from torch import nn

import torchal as tal

UNIT = tal.Gaussian(sd=1.0)
X = np.array([0, 0.1, 0.3, 0.7, 1.5, 3, 5, 9])
COSTS = np.array([1, 1, 1.5, 2, 2, 3, 4, 7])


def emax(c=2.0):
    return tal.Model(tal.Formula("y ~ a + b*x/(x + c)", {"a": 1, "b": 2, "c": c}), UNIT)


def polynomial(degree):
    return tal.Model(tal.Polynomial(degree), UNIT)


class TwoCurves(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.tensor(v)) for v in (1.0, 0.5, 2.0))

    def forward(self, x):
        return torch.cat([self.a * (-self.b * x).exp(), self.a * x / (x + self.c)], 1)


def row_information(model):
    return np.stack([tal.fisher(model, [x]).numpy() for x in X])


def losses(matrices, criterion):
    """The log criterion of total information matrices, (..., 3, 3); infinite where singular."""
    regular = np.linalg.eigvalsh(matrices)[..., 0] > 1e-11
    covariance = np.linalg.inv(np.where(regular[..., None, None], matrices, np.eye(3)))
    chosen = {
        "D": np.linalg.det(covariance),
        "A": covariance.trace(axis1=-2, axis2=-1),
        "c": covariance[..., 2, 2],
        "Ds": np.linalg.det(covariance[..., 1:, 1:]),
    }
    return np.where(regular, np.log(chosen[criterion]), np.inf)


def assert_best(plan, plans, models, criterion, given=()):
    def loss(runs):
        counts = np.array([np.bincount([*each, *given], minlength=len(X)) for each in runs])
        totals = [np.tensordot(counts, row_information(model), 1) for model in models]
        return losses(np.array(totals), criterion).mean(0)

    plans = list(plans)
    assert tuple(plan.indices.tolist()) in plans
    assert plan.points.flatten().tolist() == X[plan.indices].tolist()
    assert loss([plan.indices.tolist()])[0] == pytest.approx(loss(plans).min(), abs=1e-9)


CRITERIA = {
    "D": tal.DOptimal(),
    "A": tal.AOptimal(),
    "c": tal.COptimal("c"),
    "Ds": tal.DOptimal(["b", "c"]),
}


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize(
    ("model", "n"), [(emax(), 3), (emax(), 7), (tal.Model(TwoCurves(), UNIT), 2)]
)
def test_finds_the_best_of_all_plans(criterion, model, n):
    plan = tal.exact_design(model, tal.Points(X), CRITERIA[criterion], n)
    assert_best(plan, combinations_with_replacement(range(8), n), [model], criterion)
    optimum = tal.optimal_design(model, tal.Points(X), CRITERIA[criterion])
    powers = {"D": 3, "Ds": 2}
    gap = plan.value - optimum.value
    ratio = math.exp(gap / powers[criterion]) if criterion in powers else optimum.value / plan.value
    assert plan.efficiency == pytest.approx(ratio, abs=1e-6)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_robust_plans_with_given_runs(criterion):
    over, given = [{"c": 0.2}, {"c": 5.0}], [0, 0, 7]
    plan = tal.exact_design(
        emax(), tal.Points(X), CRITERIA[criterion], 4, given=X[given], over=over
    )
    plans = combinations_with_replacement(range(8), 4)
    assert_best(plan, plans, [emax(0.2), emax(5.0)], criterion, given)


def test_without_repeats_given_runs_are_used_up():
    plan = tal.exact_design(emax(), tal.Points(X), n=4, repeats=False, given=X[[0, 4]])
    assert_best(plan, combinations([1, 2, 3, 5, 6, 7], 4), [emax()], "D", [0, 4])


def test_distinct_counts_given_settings():
    plan = tal.exact_design(emax(), tal.Points(X), n=7, distinct=6, given=X[[1, 1]])
    plans = (p for p in combinations_with_replacement(range(8), 7) if len({*p, 1}) >= 6)
    assert_best(plan, plans, [emax()], "D", [1, 1])


@pytest.mark.parametrize("criterion", ["D", "A"])
@pytest.mark.parametrize(
    ("budget", "n", "repeats"),
    [(3.5, None, True), (11, None, True), (12, 5, True), (12, None, False), (12, 4, False)],
)
def test_the_best_plan_within_a_budget(criterion, budget, n, repeats):
    options = {"cost": COSTS, "budget": budget, "repeats": repeats}
    plan = tal.exact_design(emax(), tal.Points(X), CRITERIA[criterion], n, **options)
    choose = combinations_with_replacement if repeats else combinations
    sizes = range(3, 12) if n is None else [n]
    plans = (p for k in sizes for p in choose(range(8), k) if sum(COSTS[i] for i in p) <= budget)
    assert_best(plan, plans, [emax()], criterion)
    assert plan.cost == COSTS[plan.indices].sum()


def test_the_lectures_four_points():
    plan = tal.exact_design(polynomial(2), tal.Box(-1, 1), tal.DOptimal(), n=4)
    assert set(plan.points.flatten().tolist()) == {-1, 0, 1}
    assert math.exp(plan.value) * 4**3 == pytest.approx(8)


def test_settings_move_off_the_grid():
    # Box and Draper's six runs for a quadratic on the square, with a = (4 - sqrt 13) / 3.
    model, a = tal.Model(tal.ResponseSurface(["u", "v"]), UNIT), (4 - 13**0.5) / 3
    known = [[-1, -1], [1, -1], [-1, 1], [-a, -a], [1, 3 * a], [3 * a, 1]]
    plan = tal.exact_design(model, tal.Box([-1, -1], 1), n=6)
    assert plan.value == pytest.approx(tal.fisher(model, known).logdet().item(), abs=1e-7)


def test_moving_settings_respect_a_constraint_and_a_budget():
    space = tal.Box([0, 0], 1, constraint=lambda x: x.square().sum(1) <= 0.9)
    model = tal.Model(tal.ResponseSurface(["u", "v"]), UNIT)
    plan = tal.exact_design(model, space, cost=lambda x: 1 + x[:, 0], budget=15, effort=0.3)
    assert plan.points.square().sum(1).max() <= 0.9
    assert (1 + plan.points[:, 0]).sum() <= 15 + 1e-9
    assert plan.efficiency > 0.9


def test_moving_settings_do_not_overspend_by_rounding():
    options = {"cost": lambda x: x[:, 0].exp(), "budget": 10, "effort": 0.3}
    assert 9.99 < tal.exact_design(polynomial(1), tal.Box(0, 1), **options).cost <= 10


@pytest.mark.parametrize("count", [5, 2])
def test_a_plan_on_bins_predicts_over_the_whole_bins(count):
    plan = tal.exact_design(polynomial(2), tal.Bins(0, 1, count), tal.IOptimal(), n=4)
    rows = np.vander(plan.points.flatten(), 3, increasing=True)
    moments = 1 / (1 + np.add.outer(range(3), range(3)))
    assert plan.value == pytest.approx(np.linalg.solve(rows.T @ rows / 4, moments).trace())
    # Two centres could not determine a quadratic.
    expected = [0.1, 0.5, 0.5, 0.9] if count == 5 else [0, 0.5, 0.5, 1]
    assert plan.points.flatten().tolist() == pytest.approx(expected)


def test_too_few_runs_counts_every_output_of_a_run():
    with pytest.raises(ValueError, match="Allow 2 more"):
        tal.exact_design(tal.Model(nn.Linear(3, 2), UNIT), tal.Box([0] * 3, 1), n=2)


@pytest.mark.parametrize("options", [{"distinct": 4}, {"repeats": False}])
def test_different_settings_of_a_box_can_be_told_apart(options):
    plan = tal.exact_design(polynomial(1), tal.Box(0, 1), n=4, effort=0.3, **options)
    assert plan.points[[0, -1], 0].tolist() == [0, 1]
    assert plan.points.flatten().diff().min() > 1e-3


def test_a_hard_plan_matches_the_best_known():
    grid = list(product([-1, 0, 1], repeat=5))
    model = tal.Model(tal.ResponseSurface(list("abcde")), UNIT)
    plan = tal.exact_design(model, tal.Points(grid), tal.DOptimal(), n=30)
    assert math.exp(tal.fisher(model, plan.points).logdet() / 21) > 0.486667


def test_a_long_list_and_many_runs():
    x = np.linspace(0, 1, 30_001)
    plan = tal.exact_design(polynomial(3), tal.Points(x), n=2001, effort=0.2)
    assert len(plan.points) == 2001
    assert plan.efficiency > 0.999999
    single = tal.exact_design(polynomial(1), tal.Points(x), n=200, repeats=False, effort=0.2)
    assert single.indices.tolist() == [*range(100), *range(29_901, 30_001)]


def test_a_seed_fixes_the_plan_and_no_global_state_changes():
    grid = tal.Points(list(product([-1, 0, 1], repeat=3)))
    model = tal.Model(tal.ResponseSurface(list("abc")), UNIT)
    state = torch.get_rng_state()
    plans = [tal.exact_design(model, grid, n=11, seed=s, effort=0.2).points for s in (0, 0, 1, 2)]
    assert plans[0].equal(plans[1])
    assert not all(plans[0].equal(other) for other in plans[2:])
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("space", [tal.Box(-1, 1), tal.Points([-1, -0.5, 0, 1])])
def test_a_plan_is_regular_even_if_the_optimum_is_singular(space):
    slope = tal.COptimal("coefficients[1]")
    plan = tal.exact_design(polynomial(2), space, slope, n=6)
    assert torch.linalg.cond(tal.fisher(polynomial(2), plan.points)) < 1e7
    assert plan.efficiency > 0.79
    assert tal.exact_design(polynomial(2), space, slope, n=2).points.flatten().tolist() == [-1, 1]


def test_the_one_informative_row_among_many_is_found():
    x = np.vstack([np.tile([[1.0, 0, 0], [0, 1, 0]], (500, 1)), [[1, 1, 1e-4]]])
    model = tal.Model(nn.Linear(3, 1, bias=False), UNIT)
    assert 1000 in tal.exact_design(model, tal.Points(x), tal.COptimal([1, 0, 0]), 3).indices


def test_a_softmax_needs_only_as_many_runs_as_it_has_directions():
    model = tal.Model(nn.Linear(2, 3), tal.Categorical())
    x = np.random.default_rng(0).standard_normal((40, 2))
    plan = tal.exact_design(model, tal.Points(x), tal.IOptimal(), n=3, effort=0.3)
    assert torch.linalg.matrix_rank(tal.fisher(model, plan.points)) == 6
    assert plan.prediction_variance(x).shape == (40, 3)


def test_sixteen_robust_wells_pin_an_ic50_wherever_it_is():
    def curve(ic50):
        module = tal.FourParameterLogistic(E0=100, Einf=0, EC50=ic50, slope=0.85)
        return tal.Model(module, tal.Gaussian(sd=5.0))

    def log_ic50(p):
        return p["EC50"].log()

    def fold(plan, ic50):
        return (1.96 * tal.score(curve(ic50), plan, doses).stderr_of(log_ic50)).exp().item()

    doses = tal.Points([0, *(100 / 2**step for step in range(15))])
    robust = tal.exact_design(
        curve(5), doses, tal.COptimal(log_ic50), 16, over={"EC50": (0.01, 50)}
    )
    local = tal.exact_design(curve(5), doses, tal.DOptimal(), 16)
    assert max(fold(robust, ic50) for ic50 in (5, 0.42, 0.05)) < 1.8
    assert fold(local, 0.05) > 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "Too few runs.*n=2.*leaves .*c undetermined. Allow 1 more"),
        ({"n": 1, "criterion": tal.COptimal("c")}, "Too few runs"),
        ({"cost": COSTS, "budget": 3}, "Too few runs.*budget=3"),
        ({"cost": COSTS, "budget": 0.5}, "buys no run"),
        ({"cost": COSTS, "budget": 5, "n": 6}, "budget=5 is too little"),
        ({"n": 9, "repeats": False}, "8 unused candidates"),
        ({"n": 4, "distinct": 5}, "distinct needs 5"),
        ({"n": 2.5}, "n=2.5"),
        ({"n": 10**7}, "limit"),
        ({}, "no size"),
    ],
)
def test_impossible_requests_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tal.exact_design(emax(), tal.Points(X), **options)


def test_an_approximate_optimum_with_whole_runs_needs_no_search(monkeypatch):
    monkeypatch.setattr("torchal.design.exact.search.anneal", None)
    plan = tal.exact_design(tal.Model(tal.Polynomial(3), tal.Gaussian()), tal.Box(-1, 1), n=8)
    expected = [x for x in (-1, -(5**-0.5), 5**-0.5, 1) for _ in range(2)]
    assert plan.points.flatten().tolist() == pytest.approx(expected, abs=1e-5)
