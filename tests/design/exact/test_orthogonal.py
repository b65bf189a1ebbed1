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
