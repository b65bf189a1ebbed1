"""Spaces: their cells, draws, averages and errors."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchal as tal


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def test_bins_average_polynomials_exactly():
    nodes, weights = tal.Bins([0, 1], [2, 4], [2, 3]).cells()
    means = (nodes[..., 0] ** 6 * nodes[..., 1] ** 2) @ weights
    expected = [
        ((i + 1) ** 7 - i**7) / 7 * ((j + 1) ** 3 - j**3) / 3 for i in (0, 1) for j in (1, 2, 3)
    ]
    assert means.tolist() == pytest.approx(expected, rel=1e-12)


def test_draws_follow_the_weights_and_fill_the_bin():
    uniform = torch.from_numpy(np.random.default_rng(0).random((2, 20_000, 3)))
    weights = tensor([[0.2, 0, 0.8, 0], [0, 0, 0, 3]])
    rows = tal.Bins(0, [2, 2], 2).draw(weights, uniform)
    cells = (2 * rows[..., 0].floor() + rows[..., 1].floor()).long()
    assert (cells[0].bincount(minlength=4) / 20_000).tolist() == pytest.approx(
        [0.2, 0, 0.8, 0], abs=0.01
    )
    assert cells[1].eq(3).all()
    torch.testing.assert_close(rows.frac(), uniform[..., 1:])


def test_extreme_uniforms_never_pick_a_cell_without_weight():
    uniform = tensor([[[0.0], [1 - 2**-53]]])
    rows = tal.Points([0, 1, 2, 3]).draw(tensor([[0, 0.1, 0.2, 0]]), uniform)
    assert rows.flatten().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("space", "mean_square", "tolerance"),
    [
        (tal.Box([-1, 0], [2, 1]), 1.0, 1e-12),
        (tal.Box([0] * 14, 1), 1 / 3, 1e-4),
        (tal.Simplex(4), 0.1, 1e-12),
        (tal.Simplex(3, low=0.2), 0.04 + 0.16 / 3 + 0.16 / 6, 1e-12),
        (tal.Box([-1, -1], 1, constraint=lambda x: x.square().sum(1) <= 1), 0.25, 1e-3),
        (tal.Grid({"a": [1, 3], "b": tal.Continuous(0, 1)}), 5.0, 1e-12),
        (tal.Bins(0, 3, 4), 3.0, 1e-12),
    ],
)
def test_uniform_averages(space, mean_square, tolerance):
    nodes, weights = space.uniform()
    assert (weights @ nodes[:, 0] ** 2).item() == pytest.approx(mean_square, abs=tolerance)


def test_steps_are_the_numbers_that_a_user_would_type():
    nodes, _ = tal.Grid({"x": tal.Stepped(0.1, 0.75, 0.1)}).cells()
    assert nodes.flatten().tolist() == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]


def test_a_bounded_simplex_holds_only_mixtures_within_its_limits():
    space = tal.Simplex(4, low=[0.1, 0, 0, 0.2], high=[0.3, 0.5, 1, 0.4])
    wild = torch.from_numpy(np.random.default_rng(0).standard_normal((200, 4)))
    for rows in (space.cells()[0][:, 0], space.nearest(wild)):
        assert (rows.sum(1) - 1).abs().max() < 1e-12
        assert ((rows >= space.low) & (rows <= space.high)).all()
    closest_on_grid = torch.cdist(wild, space.cells()[0][:, 0]).amin(1)
    assert ((space.nearest(wild) - wild).norm(dim=1) <= closest_on_grid + 1e-9).all()


def test_nearest_rounds_clamps_and_respects_the_constraint():
    factors = {"a": tal.Continuous(0, 1), "b": tal.Stepped(0, 10, 5)}
    space = tal.Grid(factors, constraint=lambda x: x[:, 0] + x[:, 1] <= 10.5)
    rows = tensor([[0.123, 6.0], [-3, -3], [0.9, 10]])
    assert space.nearest(rows).tolist() == [[0.123, 5], [0, 0], [0.5, 10]]


@pytest.mark.parametrize("count", [10, 3000])
def test_nearest_points(count):
    x = torch.from_numpy(np.random.default_rng(0).random((count, 2))) * tensor([1, 1000])
    assert tal.Points(x).nearest(x + tensor([1e-7, 1e-4])).equal(x)


def test_names_and_labels_are_matched_to_the_module():
    surface = tal.ResponseSurface("y ~ t + kind", levels={"kind": ["A", "B", "C"]})
    model = tal.Model(surface, tal.Gaussian())
    frame = pd.DataFrame({"kind": ["C", "A"], "t": [1.0, 2.0]})
    assert tal.Points(frame).bind(model).x.tolist() == [[1, 2], [2, 0]]
    assert tal.Design(frame, [1, 3]).bind(model).points.tolist() == [[1, 2], [2, 0]]
    # The constraint sees the grid's own order, in which "C" is 0.
    grid = tal.Grid({"kind": ["C", "A"], "t": [1, 2]}, constraint=lambda x: x[:, 0] + x[:, 1] < 3)
    assert sorted(grid.bind(model).cells()[0][:, 0].tolist()) == [[1, 0], [1, 2], [2, 2]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tal.Points([]), "empty"),
        (lambda: tal.Points(pd.DataFrame({"x": []})), "empty"),
        (lambda: tal.Points([0, np.nan]), "nan in row 1"),
        (lambda: tal.Bins(1, 1, 5), "empty"),
        (lambda: tal.Bins(0, 1, 0), "count=0"),
        (lambda: tal.Bins(0, 1, 2.5), "count=2.5"),
        (lambda: tal.Bins([0] * 9, 1, 50), "limit"),
        (lambda: tal.Box([0, 0], [1, 1, 1]), "one per input"),
        (lambda: tal.Box(2, 1), "empty"),
        (lambda: tal.Box(0, np.inf), "high holds inf"),
        (lambda: tal.Box(0, 1, constraint=lambda x: x[:, 0] > 2).cells(), "infeasible"),
        (
            lambda: tal.Box(0, 1, constraint=lambda x: (x[:, 0] < 1).int()).cells(),
            "one boolean a row",
        ),
        (lambda: tal.Simplex(1), "components=1"),
        (lambda: tal.Simplex(3, low=0.4), "infeasible"),
        (lambda: tal.Grid({"a": []}), "'a' has no levels"),
        (lambda: tal.Grid({"a": (0, 1)}), r"Continuous\(0, 1\)"),
        (lambda: tal.Stepped(0, 1, 0), "step=0"),
        (lambda: tal.Design([0, 1], [1]), "one weight for each point"),
        (lambda: tal.Design([0, 1], [1, -1]), "0 or more"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("space", "mean", "sd"),
    [
        (tal.Box([0] * 8, 1, constraint=lambda x: x.sum(1) <= 1), 1 / 9, (8 / 810) ** 0.5),
        (tal.Simplex(6, high=0.18), 1 / 6, 0.08 * (5 / 252) ** 0.5),
    ],
)
def test_a_small_share_of_a_box_is_still_covered_uniformly(space, mean, sd):
    # Both are simplices, on which the uniform distribution is Dirichlet's.
    nodes, _ = space.uniform()
    assert nodes.mean(0).numpy() == pytest.approx(mean, abs=0.06 * sd)
    assert nodes.std(0).numpy() == pytest.approx(sd, rel=0.08)


def test_a_constraint_written_for_one_row_is_explained():
    with pytest.raises(ValueError, match="many rows at once"):
        tal.Box([0, 0], 1, constraint=lambda x: x[:, 0] < 1 and x[:, 1] < 1).cells()


def test_a_mixture_moves_within_its_face():
    origin = torch.tensor([[0.5, 0.3, 0.2, 0.0]], dtype=torch.float64)
    offsets = origin.new_tensor([[-0.03, 0, 0, 0], [0, 0, 0, -0.1], [0, 0, 0.9, 0]])
    expected = origin.new_tensor(
        [[0.48, 0.31, 0.21, 0], [0.5, 0.3, 0.2, 0], [0.7 / 3, 0.1 / 3, 2.2 / 3, 0]]
    )
    torch.testing.assert_close(tal.Simplex(4).move(origin, offsets), expected)
