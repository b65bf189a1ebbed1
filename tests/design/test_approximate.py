"""`optimal_design` and `score`, against designs with known answers and dense algebra."""

import math
import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
import torch
from torch import nn

import torchal as tal

UNIT = tal.Gaussian(sd=1.0)
D = tal.DOptimal()


def formula(text, likelihood=UNIT, **start):
    return tal.Model(tal.Formula(text, start), likelihood)


def polynomial(degree, likelihood=UNIT, **options):
    return tal.Model(tal.Polynomial(degree), likelihood, **options)


def surface(terms, **options):
    return tal.Model(tal.ResponseSurface(terms, **options), UNIT)


def linear(inputs, outputs, likelihood, bias=True):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return tal.Model(nn.Linear(inputs, outputs, bias=bias), likelihood)


def row_information(model, rows):
    return torch.stack([tal.fisher(model, row[None]) for row in torch.as_tensor(rows)])


def information(model, design):
    return torch.tensordot(design.weights, row_information(model, design.points), 1)


def time_of_peak(p):
    return (p["a"] / p["e"]).log() / (p["a"] - p["e"])


ABSORPTION = formula("y ~ s*(exp(-e*t) - exp(-a*t))", a=4.298, e=0.05884, s=21.8)
EMAX = formula("y ~ a + b*x/(x + c)", a=1, b=2, c=3)
SCHEFFE = surface("y ~ 0 + (a + b + c)**2")
CORNER, EDGE, VERTEX, MIDPOINT = 0.145791, 0.080161, 0.100163, 0.201553
SIX = [[0, 0, 1], [0, 0.5, 0.5], [0, 1, 0], [0.5, 0, 0.5], [0.5, 0.5, 0], [1, 0, 0]]

KNOWN = {
    "michaelis-menten": (
        (formula("y ~ a*x/(b + x)", a=1, b=2), tal.Box([0.0], [3.0]), D),
        ([6 / 7, 3], None, -8.610131),
    ),
    "emax": ((EMAX, tal.Box(0, 9), D), ([0, 1.8, 9], None, -8.605448)),
    "logistic": (
        (formula("y ~ a + b*x", tal.Bernoulli(), a=0.9, b=0.8), tal.Box(-5, 5), D),
        ([-3.054256, 0.804256], None, -2.547078),
    ),
    "absorption": (
        (ABSORPTION, tal.Box(0, 48), D),
        ([0.228772, 1.388586, 18.41684], None, 7.388692),
    ),
    "effective dose": (
        (
            formula("y ~ a + b*x/(x + c)", a=0, b=2 / 3, c=25),
            tal.Box(0, 150),
            tal.COptimal(lambda p: 0.2 * p["c"] / (p["b"] - 0.2)),
        ),
        ([0, 18.75, 150], [0.44231, 0.5, 0.05769], 19400.51),
    ),
    "cubic": (
        (polynomial(3), tal.Box(0, 1), D),
        ([0, (5 - 5**0.5) / 10, (5 + 5**0.5) / 10, 1], None, -13.592367),
    ),
    "quadratic A": (
        (polynomial(2), tal.Box(-1, 1), tal.AOptimal()),
        ([-1, 0, 1], [0.25, 0.5, 0.25], 8),
    ),
    "quadratic I": (
        (polynomial(2), tal.Box(-1, 1), tal.IOptimal()),
        ([-1, 0, 1], [0.25, 0.5, 0.25], 32 / 15),
    ),
    "quadratic, its curvature alone": (
        (polynomial(2), tal.Box(-1, 1), tal.DOptimal("coefficients[2]")),
        ([-1, 0, 1], [0.25, 0.5, 0.25], -math.log(4)),
    ),
    "square": (
        (surface(["a", "b"]), tal.Box([-1, -1], [1, 1]), D),
        (
            [[a, b] for a in (-1, 0, 1) for b in (-1, 0, 1)],
            [CORNER, EDGE, CORNER, EDGE, 0.096193, EDGE, CORNER, EDGE, CORNER],
            -4.471776,
        ),
    ),
    "cube": ((surface(["a", "b", "c"]), tal.Box([-1] * 3, 1), D), (None, None, -7.455396)),
    "mixture D": ((SCHEFFE, tal.Simplex(3), D), (SIX, None, -19.068323)),
    "mixture I": (
        (SCHEFFE, tal.Simplex(3), tal.IOptimal()),
        (
            [*SIX[:3], [1 / 3] * 3, *SIX[3:]],
            [VERTEX, MIDPOINT, VERTEX, 0.094852, MIDPOINT, MIDPOINT, VERTEX],
            3.240611,
        ),
    ),
    "prediction at one point": (
        (polynomial(3), tal.Box(0, 1), tal.IOptimal([0.3333])),
        ([0.3333], None, 1),
    ),
    "calendar years": (
        (polynomial(2), tal.Box(1990, 2020), D),
        ([1990, 2005, 2020], None, math.log(4 / 27 * 15**6)),
    ),
    "counts": (
        (formula("y ~ a + b*x", tal.Poisson(), a=0, b=-1), tal.Box(0, 20), D),
        ([0, 2], None, -2),
    ),
    "a feature far finer than the grid": (
        (formula("y ~ a*x/(b + x)", a=1, b=0.002), tal.Box(0, 3000), D),
        ([0.002, 3000], None, 8.270329),
    ),
}


@pytest.mark.parametrize(("problem", "answer"), KNOWN.values(), ids=KNOWN)
def test_known_designs(problem, answer):
    points, weights, value = answer
    design = tal.optimal_design(*problem)
    assert design.value == pytest.approx(value, abs=1e-6, rel=1e-7)
    assert 1 - 1e-9 <= design.efficiency <= 1
    if points is not None:
        assert design.points.flatten().tolist() == pytest.approx(np.ravel(points), abs=3e-5)
        equal = [1 / len(points)] * len(points)
        assert design.weights.tolist() == pytest.approx(weights or equal, abs=1e-5)


def test_a_singular_optimum_agrees_with_a_search_over_two_point_designs():
    a, e, s = 4.298, 0.05884, 21.8
    ratio = math.log(a / e) / (a - e) ** 2
    gradient = [1 / a / (a - e) - ratio, ratio - 1 / e / (a - e), 0]

    def row(t):
        return [s * t * np.exp(-a * t), -s * t * np.exp(-e * t), np.exp(-e * t) - np.exp(-a * t)]

    def partner(late):
        return scipy.optimize.brentq(
            lambda t: np.linalg.det([row(t), row(late), gradient]), 0.05, 0.5, xtol=1e-15
        )

    def variance(late):
        rows = np.transpose([row(partner(late)), row(late)])
        return np.abs(np.linalg.lstsq(rows, gradient, rcond=None)[0]).sum() ** 2

    best = scipy.optimize.minimize_scalar(variance, (3, 3.5, 4), tol=1e-10)
    design = tal.optimal_design(ABSORPTION, tal.Box(0, 48), tal.COptimal(time_of_peak))
    assert design.value == pytest.approx(best.fun, rel=1e-7)
    assert design.value == pytest.approx(0.028138, abs=1e-6)
    assert design.points.flatten().tolist() == pytest.approx([partner(best.x), best.x], abs=1e-4)
    assert design.weights.tolist() == pytest.approx([0.6062, 0.3938], abs=1e-4)
    assert design.stderr_of(time_of_peak).item() ** 2 == pytest.approx(best.fun, rel=1e-6)
    assert design.stderr["s"].item() == math.inf


def test_a_large_grid():
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 21, dtype=torch.float64)] * 3)
    model = surface(["a", "b", "c"])
    design = tal.optimal_design(model, tal.Points(grid), tal.IOptimal(grid))
    assert design.value == pytest.approx(5.730678, abs=1e-6)
    assert design.checked_on == "all 9,261 points"


def test_bins_keep_their_order_and_are_drawn_from_whole():
    criterion = tal.IOptimal(scipy.stats.beta(2, 3))
    design = tal.optimal_design(polynomial(3), tal.Bins(0, 1, 5), criterion)
    assert design.value == pytest.approx(2.814876, abs=1e-6)
    expected = [0.23236, 0.31615, 0.13878, 0.22762, 0.08508]
    assert design.weights.tolist() == pytest.approx(expected, abs=1e-5)
    assert isinstance(design.space, tal.Bins)
    assert tal.score(polynomial(3), design, tal.Bins(0, 1, 5), criterion).efficiency > 1 - 1e-8


@pytest.mark.parametrize(
    "model",
    [
        linear(2, 2, tal.Gaussian(sd=[1.0, 3.0])),
        linear(2, 1, tal.Binomial(10)),
        linear(2, 1, tal.Poisson()),
        linear(2, 3, tal.Categorical()),
    ],
    ids=["two outputs", "binomial", "poisson", "softmax"],
)
def test_the_equivalence_theorem_holds_for_every_likelihood(model):
    x = np.random.default_rng(0).standard_normal((50, 2))
    rows = row_information(model, x)
    for criterion in (D, tal.AOptimal()):
        design = tal.optimal_design(model, tal.Points(x), criterion)
        matrix = information(model, design)
        inverse = torch.linalg.pinv(matrix, rtol=1e-10, hermitian=True)
        spectrum = torch.linalg.eigvalsh(matrix)
        spectrum = spectrum[spectrum > 1e-10]
        value = spectrum.log().sum() if criterion is D else inverse.trace()
        focus = inverse / len(spectrum) if criterion is D else inverse @ inverse / value
        assert design.value == pytest.approx(value.item(), rel=1e-9)
        sensitivity = (rows * focus).sum((1, 2))
        assert sensitivity.max() < 1 + 1e-7
        torch.testing.assert_close(design.sensitivity(x), sensitivity, atol=1e-6, rtol=0)
        assert bool(design.redundant) == (len(spectrum) < len(matrix))


def test_given_runs_and_a_prior_enter_the_information():
    model, given = polynomial(2, prior_sd=2.0), [-1.0] * 5 + [1.0]
    design = tal.optimal_design(model, tal.Box(-1, 1), D, given=given, n=7)
    total = torch.eye(3) / 4 + 6 * tal.fisher(model, given) + 7 * information(model, design)
    assert design.value == pytest.approx((total / 13).logdet().item(), abs=1e-9)
    assert design.points.min() > -0.5
    variances = (row_information(model, np.linspace(-1, 1, 41)) * total.inverse()).sum((1, 2))
    assert variances.max() <= (information(model, design) * total.inverse()).sum() + 1e-8
    torch.testing.assert_close(design.stderr["coefficients"], total.inverse().diag().sqrt())


def test_a_budget_is_shared_equally_by_a_saturated_d_optimal_design():
    design = tal.optimal_design(polynomial(1), tal.Points([0, 1]), cost=[1, 4], budget=40)
    assert (design.n * design.weights).tolist() == pytest.approx([20, 5])
    assert design.cost == pytest.approx(40)


def test_listed_costs_follow_their_points():
    space, cost = tal.Points([0, 1, 2]), [1, 2, 3]
    design = tal.optimal_design(polynomial(1), space, cost=cost, budget=10)
    assert design.sensitivity([2, 1, 0]).tolist() == pytest.approx([1, 0.5, 1])
    scored = tal.score(polynomial(1), [0, 0, 0, 2], space, cost=cost)
    assert (scored.cost, scored.efficiency) == pytest.approx((6, 1))


@pytest.mark.parametrize(("n", "runs"), [(10, [5, 5]), (19, [12, 7]), (30, [20, 5])])
def test_a_count_and_a_budget_together(n, runs):
    space = tal.Points([0, 1])
    design = tal.optimal_design(polynomial(1), space, n=n, cost=lambda x: 1 + 3 * x, budget=40)
    assert (design.n * design.weights).tolist() == pytest.approx(runs, abs=1e-5)
    assert design.efficiency > 1 - 1e-8


def test_support_slides_along_a_constraint():
    disc = tal.Box([-1, -1], 1, constraint=lambda x: x.square().sum(1) <= 1)
    design = tal.optimal_design(surface(["a", "b"]), disc)
    # A sixth of the weight at the centre, and the rest evenly around the circle.
    angles = torch.arange(5, dtype=torch.float64) * 2 * math.pi / 5
    pentagon = [[0, 0], *zip(angles.cos().tolist(), angles.sin().tolist(), strict=True)]
    assert design.value == pytest.approx(tal.fisher(surface(["a", "b"]), pentagon).logdet().item())
    assert design.points.square().sum(1).max() <= 1


def test_support_finds_the_corners_of_a_constraint():
    space = tal.Box([0, 0], 1, constraint=lambda x: (x[:, 0] + 2 * x[:, 1] <= 0.7371).numpy())
    design = tal.optimal_design(surface("y ~ a + b"), space)
    assert design.points.flatten().tolist() == pytest.approx(
        [0, 0, 0, 0.36855, 0.7371, 0], abs=1e-7
    )


def test_a_region_that_is_a_speck_of_its_box():
    speck = tal.Box([0, 0], 1, constraint=lambda x: (x - 0.4137).norm(dim=1) <= 0.004)
    design = tal.optimal_design(surface(["a", "b"]), speck, tolerance=1e-5)
    radii = (design.points - 0.4137).norm(dim=1)
    assert design.weights[radii < 0.002].sum() == pytest.approx(1 / 6, abs=1e-3)


def test_mixed_factors_give_the_product_of_their_own_optima():
    model = surface("y ~ x + I(x**2) + I(x**3) + t + kind", levels={"kind": ["A", "B", "C"]})
    factors = {"kind": ["B", "C", "A"], "t": tal.Stepped(20, 42, 5), "x": tal.Continuous(0, 1)}
    design = tal.optimal_design(model, tal.Grid(factors))
    product = [
        (x, t, kind)
        for x in (0, (5 - 5**0.5) / 10, (5 + 5**0.5) / 10, 1)
        for t in (20, 40)
        for kind in "ABC"
    ]
    expected = tal.fisher(model, pd.DataFrame(product, columns=["x", "t", "kind"])).logdet()
    assert design.value == pytest.approx(expected.item(), abs=1e-7)
    assert set(design.columns["kind"]) == {"A", "B", "C"}
    assert set(design.columns["t"]) == {20, 40}


def test_a_grid_too_large_to_list_is_searched():
    space = tal.Grid({f"x{i}": [-1, 1] for i in range(22)})
    design = tal.optimal_design(linear(22, 1, UNIT), space, tolerance=1e-6)
    assert design.value == pytest.approx(0, abs=1e-4)
    assert "local searches" in design.checked_on


def test_a_peak_between_the_grids_points_is_found():
    space, width = tal.Box(0, 1000), 0.05
    model = formula("y ~ b + a*exp(-(x - m)**2/(2*s**2))", b=1, a=1, m=502.5, s=width)
    design = tal.optimal_design(model, space)
    assert not design.redundant
    assert design.sensitivity(np.linspace(502, 503, 1001)).max() < 1 + 1e-6
    # The grid sees enough of this model to certify a design at the lower peak.
    model = formula("y ~ b + a*(exp(-(x - 300)**2/5000) + 3*exp(-(x - 702.5)**2/0.1))", a=1, b=1)
    assert tal.optimal_design(model, space).value == pytest.approx(math.log(3**2 / 4))


def test_a_module_that_runs_row_by_row_is_spared_the_scan():
    rows = []

    class Branching(nn.Linear):
        def forward(self, x):
            rows.append(len(x))
            return torch.stack([self.weight[0] * row if row > 0 else self.bias for row in x])

    design = tal.optimal_design(tal.Model(Branching(1, 1), UNIT), tal.Box(0, 1))
    assert design.points.flatten().tolist() == [0, 1]
    assert sum(rows) < 10_000


def test_a_peak_that_the_grid_barely_sees_keeps_all_its_parameters():
    model = formula("y ~ a*exp(-(x - m)**2/(2*s**2))", a=1, m=501.3, s=0.3)
    design = tal.optimal_design(model, tal.Box(0, 1000))
    known = 501.3 + 0.3 * 1.5**0.5 * np.array([-1, 0, 1])
    assert design.points.flatten().tolist() == pytest.approx(known, abs=1e-5)
    assert design.value == pytest.approx(tal.fisher(model, known).logdet().item())


@pytest.mark.parametrize("options", [{}, {"cost": lambda x: 2 + x[:, 0], "budget": 300, "n": 170}])
def test_of_many_optima_one_with_few_points_is_returned(options):
    model = linear(7, 1, UNIT)
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1], dtype=torch.float64)] * 7)
    design = tal.optimal_design(model, tal.Points(corners), **options)
    assert len(design.points) <= 1 + 7 + math.comb(7, 2)  # the moments that can differ
    assert design.efficiency > 1 - 1e-8
    assert design.value == pytest.approx(information(model, design).logdet().item(), abs=1e-9)
    if options:
        assert design.n <= 170 + 1e-9
        assert design.cost <= 300 + 1e-9


def test_a_robust_design_averages_the_log_criterion():
    # For exp(-k x) the optimum for two rates this close is one point, at 1 / their mean.
    model = formula("y ~ exp(-k*x)", k=1)
    design = tal.optimal_design(model, tal.Box(0, 10), over=[{"k": 1}, {"k": 2}])
    assert design.points.flatten().tolist() == pytest.approx([2 / 3], abs=1e-5)
    assert design.value == pytest.approx(2 * math.log(2 / 3) - 2)
    means = {(1, 2): 1 / math.log(2), scipy.stats.uniform(1, 1): 1.5}
    for spread, mean in means.items():
        design = tal.optimal_design(model, tal.Box(0, 10), over={"k": spread})
        assert design.points.flatten().tolist() == pytest.approx([1 / mean], abs=1e-4)
    assert len(tal.optimal_design(model, tal.Box(0, 10), over={"k": (0.1, 100)}).points) > 2


def test_a_design_over_a_fits_uncertainty_spreads_when_the_fit_is_vague():
    x = torch.tensor([0.0, 0.2, 0.5, 3, 20] * 2, dtype=torch.float64)
    counts = []
    for sd in (0.001, 0.6):
        module = tal.Formula("y ~ a + b*x/(x + c)", {"a": 1, "b": 2, "c": 3})
        fit = tal.fit(tal.Model(module, tal.Gaussian(sd), positive=["c"]), x, 1 + 2 * x / (x + 3))
        design = tal.optimal_design(fit.model, tal.Box(0, 900), tal.COptimal("c"), over=fit)
        counts.append(len(design.points))
    assert counts[0] == 3
    assert counts[1] > 3


def test_score_gives_efficiency_and_errors_of_any_plan():
    model, plan = polynomial(2, tal.Gaussian(sd=0.5)), np.linspace(-1, 1, 9)
    scored = tal.score(model, plan, tal.Box(-1, 1), tal.AOptimal())
    rows = np.vander(plan, 3, increasing=True)
    covariance = 0.25 * np.linalg.inv(rows.T @ rows)
    assert scored.value == pytest.approx(9 * covariance.trace())
    assert scored.efficiency == pytest.approx(0.25 * 8 / scored.value)
    assert scored.stderr["coefficients"].tolist() == pytest.approx(np.sqrt(covariance.diagonal()))
    assert scored.prediction_variance(plan).tolist() == pytest.approx(
        (rows @ covariance * rows).sum(1)
    )
    focus = np.square(rows @ covariance).sum(1)
    assert scored.sensitivity(plan).tolist() == pytest.approx(focus / focus.mean())


@pytest.mark.parametrize("criterion", [D, tal.AOptimal(), tal.DOptimal("coefficients[2]")])
def test_a_singular_plan_scores_nothing(criterion):
    scored = tal.score(polynomial(2), [-1, 1, 1, -1], tal.Box(-1, 1), criterion)
    assert scored.efficiency == 0
    assert math.isinf(scored.value)
    assert scored.stderr["coefficients"].tolist() == pytest.approx([math.inf, 0.5, math.inf])


def test_an_unknown_sd_forecasts_no_errors():
    assert tal.optimal_design(polynomial(1, tal.Gaussian()), tal.Box(0, 1), n=9).stderr is None


def test_harmless_redundancy_is_projected_out_and_reported():
    x = np.random.default_rng(0).standard_normal((30, 3)) * [1, 0, 1]
    design = tal.optimal_design(linear(3, 1, UNIT), tal.Points(x))
    assert design.value == pytest.approx(
        tal.optimal_design(linear(2, 1, UNIT), tal.Points(x[:, ::2])).value
    )
    assert design.redundant == ["weight[0,1]"]
    assert "weight[0,1]" in repr(design)
    product = formula("y ~ a*b*x + c", a=1, b=2, c=0)
    quantity = tal.COptimal(lambda p: p["a"] * p["b"])
    assert tal.optimal_design(product, tal.Box(-1, 1), quantity).value == pytest.approx(1)


def test_a_relu_networks_redundancy_is_harmless():
    # Kinks closer to each other, or to an end, than the grid's step.
    network = nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1)).double()
    kinks = torch.tensor([-0.5, 0.203, 0.205, 1.0001], dtype=torch.float64)
    network[0].weight.data.fill_(1)
    network[0].bias.data = -kinks
    network[2].weight.data.fill_(1)
    design = tal.optimal_design(tal.Model(network, UNIT), tal.Box(-1, 1))
    assert len(design.points) == 1 + 2 * 3  # a constant, and a step and a slope at each live kink
    assert design.efficiency > 0.999999


@pytest.mark.parametrize("seed", range(4))
def test_kinks_between_the_same_listed_points_are_harmless(seed):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(1, 20), nn.ReLU(), nn.Linear(20, 1))
    points = tal.Points(torch.linspace(-2, 2, 100))
    design = tal.optimal_design(tal.Model(network, UNIT), points)
    assert design.redundant
    assert design.prediction_variance(points.x).isfinite().all()


def test_a_peak_where_a_constraint_meets_a_face_is_found():
    surface = tal.ResponseSurface("y ~ (a + b + c)**2 + I(a**2) + I(b**2) + I(c**2)")
    region = tal.Box([-1] * 3, [1] * 3, constraint=lambda x: x.sum(1) <= 0.7)
    design = tal.optimal_design(tal.Model(surface, UNIT), region, tal.IOptimal())
    steps = torch.linspace(-1, 1, 201, dtype=torch.float64)
    pairs = torch.cartesian_prod(steps, steps)
    boundary = torch.cat([pairs, 0.7 - pairs.sum(1, keepdim=True)], 1)
    assert design.sensitivity(boundary[boundary[:, 2].abs() <= 1 + 1e-12]).max() < 1 + 1e-7


@pytest.mark.parametrize(
    ("model", "space", "criterion", "names"),
    [
        (polynomial(2), tal.Points([-1, 1] * 9), D, r"coefficients\[0\], coefficients\[2\] und"),
        (polynomial(2), tal.Points([-1, 1]), tal.IOptimal([0.0]), r"coefficients\[0\]"),
        (polynomial(1), tal.Points([0]), tal.AOptimal(), r"coefficients\[1\]"),
        (polynomial(1), tal.Points([2, 2, 2]), D, r"coefficients\[0\], coefficients\[1\]"),
        (formula("y ~ a*b*x", a=1, b=2), tal.Box(0, 1), tal.COptimal("a"), "a, b undetermined"),
        (formula("y ~ a*exp(-k*x)", a=0, k=1), tal.Box(0, 1), D, "k undetermined"),
        (formula("y ~ exp(-j*x) + exp(-k*x)", j=1, k=1), tal.Box(0, 1), D, "j, k undetermined"),
        (polynomial(9), tal.Points(np.linspace(0, 1, 9)), D, "only 9 combination"),
    ],
)
def test_a_target_that_cannot_be_estimated_names_the_parameters(model, space, criterion, names):
    with pytest.raises(ValueError, match=f"No design on this space.*{names}"):
        tal.optimal_design(model, space, criterion)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": [0.5]}, "pass n="),
        ({"given": [[0.5, 1]], "n": 3}, "given has"),
        ({"given": [np.nan], "n": 3}, "given holds nan"),
        ({"n": -1}, "n=-1"),
        ({"budget": 5}, "cost and budget"),
        ({"cost": lambda x: x[:, 0], "budget": 5}, "cost holds 0"),
        ({"cost": [1, 2], "budget": 5}, "cost has 2 values"),
        ({"over": {"z": (1, 2)}}, "names 'z'"),
        ({"over": {"c": (2, 1)}}, "lower first"),
        ({"over": {"c": 2}}, r"give \(low, high\)"),
        ({"criterion": tal.DOptimal("z")}, "names 'z'"),
        ({"criterion": tal.COptimal([1, 2])}, "3 parameters"),
        ({"criterion": tal.COptimal(lambda p: 0 * p["a"])}, "is zero"),
        ({"criterion": tal.IOptimal([[1, 2]])}, "population has"),
        ({"tolerance": 0}, "tolerance=0"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        tal.optimal_design(EMAX, tal.Box(0, 9), **options)


def test_an_undefined_input_is_named():
    with pytest.raises(ValueError, match=r"\[0.0\]"):
        tal.optimal_design(formula("y ~ a + b*log(x)", a=1, b=1), tal.Box(0, 1))


def test_a_problem_past_the_limits_is_refused():
    with pytest.raises(ValueError, match=r"2,000 parameters.*select"):
        tal.optimal_design(linear(100, 50, UNIT), tal.Points(np.eye(100)))


def test_a_copy_of_a_result_keeps_its_model():
    design = tal.optimal_design(EMAX, tal.Box(0, 9))
    twin = deepcopy(design)
    design.points.zero_()
    assert twin.sensitivity(twin.points).tolist() == pytest.approx([1, 1, 1])
    assert twin.points.max() == 9


def test_a_result_pickles_whatever_functions_made_it():
    design = tal.optimal_design(EMAX, tal.Box(0, 9), tal.COptimal(lambda p: p["c"].log()))
    copy = pickle.loads(pickle.dumps(design))
    assert copy.points.equal(design.points)
    assert repr(copy) == repr(design)
    assert copy.stderr == design.stderr
    with pytest.raises(ValueError, match="pass it to score"):
        copy.sensitivity([1.0])


def test_a_mixture_with_more_peaks_than_first_searches_converges():
    names = list("abcdefgh")
    blend = tal.ResponseSurface(f"y ~ 0 + ({' + '.join(names)})**2")
    region = tal.Simplex(names, high=0.7)
    design = tal.optimal_design(tal.Model(blend, UNIT), region, tal.IOptimal(), tolerance=1e-5)
    faces = torch.cartesian_prod(*torch.tensor([[0.0, 1.0]] * 8, dtype=torch.float64))
    faces = faces[faces.sum(1) > 1]
    assert design.sensitivity(faces / faces.sum(1, keepdim=True)).max() < 1 + 1e-4
