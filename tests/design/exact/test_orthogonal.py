import numpy as np
import pytest
import torch

import torchal as tal
from torchal.design.exact.orthogonal import hadamard


def screen(factors, space, n):
    return tal.exact_design(tal.Model(torch.nn.Linear(factors, 1), tal.Gaussian()), space, n=n)


@pytest.mark.parametrize("n", range(4, 52, 4))
def test_every_multiple_of_four_has_a_hadamard_matrix(n):
    matrix = hadamard(n)
    assert set(matrix.flat) == {-1, 1}
    assert (matrix.T @ matrix == n * np.eye(n)).all()


@pytest.mark.parametrize(("factors", "n"), [(11, 12), (12, 20), (13, 28)])
@pytest.mark.parametrize("factor", [tal.Continuous(10, 30), [10, 30]], ids=["range", "levels"])
def test_screens_are_orthogonal(factor, factors, n):
    plan = screen(factors, tal.Grid({f"f{i}": factor for i in range(factors)}), n)
    coded = np.column_stack([np.ones(n), (plan.points - 20) / 10])
    assert (coded.T @ coded == n * np.eye(factors + 1)).all()


@pytest.mark.parametrize(("factors", "n", "worst"), [(7, 8, 1), (11, 12, 1 / 3), (8, 16, 0)])
def test_screens_have_the_textbook_aliasing(factors, n, worst):
    plan = screen(factors, tal.Box([0] * factors, 1), n)
    assert plan.aliasing.correlation == pytest.approx(worst)


def test_aliasing_names_the_generator_of_a_fraction():
    model = tal.Model(
        tal.ResponseSurface("t + a + kind", levels={"kind": ["p", "q"]}), tal.Gaussian()
    )
    plan = {"t": [20, 40, 20, 40], "a": [0, 0, 1, 1], "kind": ["q", "p", "p", "q"]}
    space = tal.Grid({"t": [20, 40], "a": [0, 1], "kind": ["p", "q"]})
    assert tal.score(model, plan, space).aliasing == (1, "a", "t:kind[p]")


@pytest.mark.parametrize(("n", "determinant"), [(13, 12**11 * 24), (14, 12**10 * 24**2)])
def test_spare_runs_reach_the_known_bounds_on_the_determinant(n, determinant):
    coded = np.column_stack([np.ones(n), screen(11, tal.Box([-1] * 11, 1), n).points])
    assert np.linalg.det(coded.T @ coded) == pytest.approx(determinant)


def test_redundancy_is_projected_out_once_however_a_plan_is_found():
    model = tal.Model(tal.Formula("a*b*x + c*y + 0*z", {"a": 1, "b": 1, "c": 1}), tal.Gaussian(1))
    plan = tal.exact_design(model, tal.Box([-1] * 3, 1), tal.AOptimal(), n=5, effort=0.05)
    assert plan.value == pytest.approx((1 / 2 + 1) / 0.96)


@pytest.mark.parametrize(("n", "given"), [(20, 1), (19, 0)])
def test_an_array_is_the_start_where_it_cannot_be_proved_best(n, given):
    model = tal.Model(torch.nn.Linear(18, 1), tal.Gaussian())
    space = tal.Grid({f"f{i}": [-1, 1] for i in range(18)}).sampled()
    plan = tal.exact_design(model, space, n=n, given=np.zeros((given, 18)), effort=0.05)
    coded = np.column_stack([np.ones(n), plan.points])
    # The determinant of an array of 20 runs, with a centre point more or one run less.
    known = 20.0**18 * (20 + given if n == 20 else 1)
    assert np.linalg.det(coded.T @ coded + np.diag([given] + [0] * 18)) > 0.999 * known
