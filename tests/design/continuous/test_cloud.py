"""Many factors, against Kiefer's optimum for a full quadratic on a cube."""

import copy
import pickle

import pytest
import torch

import torchal as tal
from experiments.benchmarks.quadratics import Quadratic, factorial, kiefer_efficiency, quality

MODEL = tal.Model(Quadratic(10), tal.Gaussian(1.0))
CUBE = tal.Box([-1] * 10, 1)
LEVELS = tal.Grid({f"x{i}": [-1, 0, 1] for i in range(10)})


@pytest.mark.parametrize("space", [CUBE, LEVELS], ids=["continuous", "listed"])
def test_the_d_optimum_is_kiefers(space):
    design = tal.optimal_design(MODEL, space)
    assert 0.9999 < design.efficiency <= kiefer_efficiency(design.points, design.weights) < 1 + 1e-9


def test_no_point_of_the_whole_factorial_beats_the_bound_for_a_trace():
    design = tal.optimal_design(MODEL, CUBE, tal.AOptimal())
    assert design.efficiency > 0.9999
    assert design.sensitivity(factorial(3, 10)).max() < 1 + 2e-4


def test_a_plan_by_coordinates_is_good_in_any_units_and_keeps_its_bound():
    low, high = torch.tensor([[1990, 0], [2020, 1e-3]], dtype=torch.float64).repeat(1, 5)
    plan = tal.exact_design(MODEL, tal.Box(low, high), n=90, effort=0.1)
    true = kiefer_efficiency(2 * (plan.points - low) / (high - low) - 1, plan.weights)
    assert true > 0.88
    for each in (copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))):
        assert true - 1e-3 < each.efficiency <= true + 1e-9


def test_each_criterion_gets_the_plan_that_is_best_by_it():
    grid = factorial(3, 10)[::7]
    d, i = (
        tal.exact_design(MODEL, LEVELS, criterion, n=80, effort=0.05).points
        for criterion in (tal.DOptimal(), tal.IOptimal(grid))
    )
    assert set(i.flatten().tolist()) == {-1, 0, 1}
    assert quality(d, grid, "D") > 1.02 * quality(i, grid, "D")
    assert quality(i, grid, "I") < 0.9 * quality(d, grid, "I")


def test_many_factors_keep_to_a_constraint():
    cut = tal.Box([-1] * 10, 1, constraint=lambda x: x[:, :3].sum(1) - 1.5)
    design = tal.optimal_design(MODEL, cut, tolerance=1e-2)
    plan = tal.exact_design(MODEL, cut, n=80, effort=0.02)
    assert max(each.points[:, :3].sum(1).max() for each in (design, plan)) <= 1.5
    rows = factorial(3, 10)[::3]
    rows[:, 0].clamp_(max=1.5 - rows[:, 1:3].sum(1))
    assert design.sensitivity(rows).max() < 1.02
    assert (plan.value - design.value) / 66 > -0.25


def test_a_plan_by_coordinates_moves_along_a_limit_on_the_count():
    terms = " + ".join(f"x{i}" for i in range(12))
    model = tal.Model(tal.ResponseSurface(f"y ~ ({terms})**2"), tal.Gaussian(1.0))
    space = tal.Box([0] * 12, 1, constraint=lambda x: (x > 0).sum(1) <= 3)
    # Exchanges among the 299 allowed corners reach -295.6, and single factors alone -305.
    assert tal.exact_design(model, space, n=90, effort=0.15).value > -300
