"""Equalities, against the same problems posed without them."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import torchal as tal
from torchal.errors import DesignError


def model(terms, **options):
    return tal.Model(tal.ResponseSurface(terms, **options), tal.Gaussian(1.0))


def sum_of_one(x):
    return x.sum(1) - 1


@pytest.mark.parametrize("criterion", [tal.DOptimal(), tal.IOptimal()], ids=repr)
def test_a_box_whose_inputs_sum_to_1_is_a_simplex(criterion):
    blend = model("0 + (a + b + c + d)**2")
    box, simplex = (
        tal.optimal_design(blend, space, criterion)
        for space in (tal.Box([0] * 4, 1, equality=sum_of_one), tal.Simplex(4))
    )
    assert box.value == pytest.approx(simplex.value, rel=5e-3 if "I" in repr(criterion) else 1e-8)
    np.testing.assert_allclose(box.points.sum(1), 1, atol=1e-13)


def test_two_equalities_leave_a_line_with_a_quadratics_design():
    def line(x):
        return x[:, 0] + x[:, 1] - 70, x[:, 2] - 0.01 * x[:, 0]

    space = tal.Box([0, 10, 0], [100, 50, 0.5], equality=line)
    design = tal.optimal_design(model("a + I(a**2)", inputs=["a", "b", "c"]), space)
    np.testing.assert_allclose(design.points, [[20, 50, 0.2], [35, 35, 0.35], [50, 20, 0.5]], 1e-4)


def test_an_equality_sees_the_grids_own_order_and_its_levels():
    factors = {"b": tal.Continuous(0, 1), "n": [0, 1, 2, 5], "a": tal.Continuous(0, 2)}
    space = tal.Grid(factors, equality=lambda x: 2 * x[:, 0] + x[:, 1] + x[:, 2] - 3)
    a, n, b = tal.exact_design(model("a + n", inputs=["a", "n", "b"]), space, n=5).points.T
    np.testing.assert_allclose(2 * b + n + a, 3, atol=1e-8)
    assert set(n.tolist()) <= {0, 1, 2}


def test_steps_that_sum_to_1_are_all_found_despite_rounding():
    space = tal.Grid(dict.fromkeys("abcd", tal.Stepped(0, 1, 0.1)), equality=sum_of_one)
    assert len(space.cells()[0]) == 286  # 13 choose 3


def test_the_nearest_row_is_the_one_that_scipy_finds():
    normal, row = np.array([1.0, -2, 0.5, 0]), np.array([0.9, 0.1, 1.4, 0.3])
    space = tal.Box([0] * 4, 1, equality=lambda x: x.numpy() @ normal + 0.7)
    rule = {"type": "eq", "fun": lambda x: x @ normal + 0.7}
    best = minimize(lambda x: np.sum((x - row) ** 2), row, bounds=[(0, 1)] * 4, constraints=rule)
    np.testing.assert_allclose(space.nearest(torch.tensor(row)[None])[0], best.x, atol=1e-6)


def test_values_mean_what_their_booleans_do():
    valued = tal.Box([0, 0], 1, constraint=lambda x: (x.sum(1) - 1.5, 0.2 - x[:, 0]))
    boolean = tal.Box([0, 0], 1, constraint=lambda x: (x.sum(1) <= 1.5) & (x[:, 0] >= 0.2))
    assert torch.equal(valued.cells()[0], boolean.cells()[0])
    mixed = tal.Box([0, 0], 1, constraint=lambda x: (x.sum(1) - 1.5, x[:, 0] >= 0.2))
    assert torch.equal(mixed.cells()[0], boolean.cells()[0])
    for rule in (lambda x: (x < 0.5).double(), lambda x: torch.cat([x - 0.9, x < 0.5], 1)):
        with pytest.raises(ValueError, match="only 0 and 1"):
            tal.Box(0, 1, constraint=rule).cells()


@pytest.mark.parametrize(
    ("equality", "error", "message"),
    [
        (lambda x: x.prod(1) - 0.5, ValueError, "not linear"),
        (lambda x: x.sum(1) == 1, TypeError, "values are 0 where it holds"),
        (lambda x: x.sum(1) - 3, DesignError, "empty or infeasible"),
    ],
)
def test_bad_equalities_are_refused(equality, error, message):
    with pytest.raises(error, match=message):
        tal.Box([0, 0], 1, equality=equality).cells()
