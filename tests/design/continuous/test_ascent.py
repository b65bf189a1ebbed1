import itertools

import numpy as np
import pytest
import torch

import torchal as tal
from torchal.design.continuous.ascent import ascend

QUADRATIC = "y ~ (a + b + c + d)**2 + I(a**2) + I(b**2) + I(c**2) + I(d**2)"


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def cut_cube(normals, limits):
    normals, limits = tensor(normals), tensor(limits)
    ends = torch.ones(normals.shape[1])
    return tal.Box(-ends, ends, constraint=lambda x: (x @ normals.T <= limits).all(1))


def edges(normals, limits):
    """Rows on the lines between all the vertices of a cut cube."""
    size = len(normals[0])
    planes = np.concatenate([normals, np.eye(size), -np.eye(size)])
    room = np.concatenate([limits, np.ones(2 * size)])
    corners = [
        np.linalg.solve(planes[chosen], room[chosen])
        for chosen in map(list, itertools.combinations(range(len(planes)), size))
        if abs(np.linalg.det(planes[chosen])) > 1e-9
    ]
    vertices = tensor(np.array([x for x in corners if (planes @ x <= room + 1e-12).all()]))
    shares = torch.linspace(0, 1, 101, dtype=torch.float64)[:, None, None, None]
    return vertices[:, None].lerp(vertices, shares).flatten(0, 2)


@pytest.mark.parametrize(
    ("normals", "limits", "criterion"),
    [
        ([[-0.643, -0.694, 0.237, -0.221]], [0.382], tal.AOptimal()),
        (
            [[-0.427, 0.254, -0.418, 0.76], [0.468, -0.182, 0.289, 0.815]],
            [0.373, 0.488],
            tal.AOptimal(),
        ),
        ([[-0.44, -0.45, -0.12, -0.77], [-0.12, -0.59, 0.55, 0.59]], [0.59, 0.44], tal.DOptimal()),
        ([[0.209, 0.564, 0.393, -0.695]], [0.658], tal.DOptimal()),
    ],
)
def test_no_edge_of_a_cut_cube_beats_the_bound(normals, limits, criterion):
    model = tal.Model(tal.ResponseSurface(QUADRATIC), tal.Gaussian(sd=1.0))
    design = tal.optimal_design(model, cut_cube(normals, limits), criterion)
    assert design.efficiency > 1 - 1e-7
    assert design.sensitivity(edges(normals, limits)).max() < 1 + 1e-6


@pytest.mark.parametrize("judge", [lambda excess: excess <= 0, lambda excess: excess])
def test_a_search_reaches_the_corners_that_a_constraint_cuts(judge):
    region = tal.Box([-1, -1], 1, constraint=lambda x: judge(x[:, 0] + 2 * x[:, 1] - 1.37))
    aims = tensor([[1, 0.5], [0.1, 1]])
    starts = tensor([[0, 0], [0.3, -0.9]])
    found, _ = ascend(lambda rows, own: (rows * aims[own, None]).sum(2), region, starts, 1e-13)
    torch.testing.assert_close(found, tensor([[1, 0.185], [-0.63, 1]]), rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("region", "start", "aim", "peak"),
    [
        (
            cut_cube([[1, -1, 3], [1, -1, -3]], [0, 0]),
            [-0.5, -0.5, 0],
            [0.9, -0.3, 0.1],
            [0.3, 0.3, 0],
        ),
        (
            tal.Simplex(4, constraint=lambda x: (x[:, 0] <= x[:, 1]) & (x[:, 0] <= x[:, 2])),
            [0.1, 0.1, 0.1, 0.7],
            [0.7, 0.1, 0.1, 0.1],
            [0.3, 0.3, 0.3, 0.1],
        ),
    ],
)
def test_a_search_follows_the_ridge_between_two_limits(region, start, aim, peak):
    def heights(rows, _):
        assert region.allows(rows).all()
        return -5 * (rows - tensor(aim)).square().sum(-1)

    found, _ = ascend(heights, region, tensor([start]), 1e-13)
    torch.testing.assert_close(found[0], tensor(peak), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "region",
    [
        tal.Box([0] * 3, 1, constraint=lambda x: x[:, 0] < 2),
        tal.Box([0] * 3, [1e-6, 1, 1e6], constraint=lambda x: 1e6 * x[:, 0] + x[:, 1] <= 1.3),
        tal.Box([0] * 3, 1, constraint=lambda x: (x[:, 0] - x[:, 1]).abs() <= 1e-3),
        tal.Box([0] * 3, 1, constraint=lambda x: x[:, 0] == x[:, 1]),
        tal.Simplex(3, [0.2, 0, 0], [0.2, 1, 1], constraint=lambda x: x[:, 1] <= 0.33),
        tal.Simplex(3, [0.2, 0.3, 0.5], constraint=lambda x: x[:, 1] <= 0.33),
        tal.Grid(
            {"a": tal.Continuous(0, 1), "b": tal.Continuous(0, 1), "c": [0, 1]},
            constraint=lambda x: x.sum(1) <= 1.33,
        ),
    ],
)
def test_awkward_regions_keep_their_support_inside(region):
    model = tal.Model(tal.ResponseSurface("y ~ a + b + c"), tal.Gaussian(sd=1.0))
    design = tal.optimal_design(model, region, tal.IOptimal())
    assert design.efficiency > 1 - 1e-6
    assert region.allows(design.points).all()
    torch.testing.assert_close(region.snap(design.points), design.points)


def test_values_lead_to_a_region_that_no_sample_hits():
    centre = tensor([0.31, 0.62, 0.17, 0.83, 0.44, 0.58])
    speck = tal.Box([0] * 6, 1, constraint=lambda x: (x - centre).norm(dim=1) - 0.02)
    offsets = speck.uniform().nodes - centre
    assert offsets.norm(dim=1).max() <= 0.02
    assert offsets.square().mean() == pytest.approx(0.02**2 / 8, rel=0.05)  # r^2 / (k + 2)


def test_the_model_is_never_asked_outside_a_convex_region():
    def cost(x):
        assert (x.square().sum(1) <= 1 + 1e-12).all()
        return 2 + x[:, 0]

    disc = tal.Box([-1, -1], 1, constraint=lambda x: x.square().sum(1) <= 1)
    model = tal.Model(torch.nn.Linear(2, 1), tal.Gaussian(sd=1.0))
    assert tal.optimal_design(model, disc, cost=cost, budget=9, tolerance=1e-6).efficiency > 0.99999
