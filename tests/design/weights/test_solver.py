"""The weights solver, against the paper's optima, SciPy and dense algebra."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch

import torchal as tal
from torchal.design.losses import DeterminantCriterion, TraceCriterion
from torchal.design.weights.solver import optimal_weights


def converged(result, tolerance=1e-9):
    return (result.efficiency >= 1 - tolerance) & result.value.isfinite()


def cubic(x):
    return x ** torch.arange(4)


def perceptron(x, theta=(2, 5, -1.5, 5, -1, 3, 0, -2, -1)):
    amplitude, weight, bias = torch.as_tensor(theta, dtype=torch.float64).chunk(3, -1)
    z = (2 * x - 1) * weight + bias
    slope = amplitude * z.sigmoid() * (-z).sigmoid()
    return torch.cat([z.sigmoid(), slope * (2 * x - 1), slope], -1)


def beta_root(features, a, b):
    nodes, weights = map(torch.from_numpy, scipy.special.roots_jacobi(80, b - 1, a - 1))
    return (features((nodes[:, None] + 1) / 2) * (weights / weights.sum()).sqrt()[:, None])[None]


def bins(features):
    nodes, weights = tal.Bins(0, 1, 5).cells()
    return (features(nodes) * weights.sqrt()[:, None])[None]


def normal(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


def information(cells, weights, fixed=None):
    total = torch.einsum("k,kmp,kmq->pq", weights, cells, cells)
    return total if fixed is None else total + fixed.T @ fixed


@pytest.mark.parametrize(
    ("features", "shape", "share", "probabilities", "trace"),
    [
        (cubic, (2, 3), 0, [0.23236, 0.31615, 0.13878, 0.22762, 0.08508], 2.814876),
        (cubic, (5, 4), 0, [0.06147, 0.23965, 0.23333, 0.35020, 0.11535], 2.410287),
        (cubic, (6, 5), 0.522, [0.11383, 0.35308, 0, 0.35164, 0.18145], 2.301023),
        (perceptron, (3, 4), 0.682, [0.25778, 0.09704, 0.18705, 0.29132, 0.16681], 6.495339),
    ],
)
def test_population_optima_of_the_paper(features, shape, share, probabilities, trace):
    root = beta_root(features, *shape)
    result = optimal_weights(bins(features), TraceCriterion(root), extra=root)
    *masses, pilot = result.weights[0].tolist()
    assert converged(result).item()
    assert result.value.item() == pytest.approx(trace, abs=1e-6)
    assert pilot == pytest.approx(share, abs=5e-4)
    assert np.array(masses) / (1 - pilot) == pytest.approx(probabilities, abs=2e-5)
    assert [weight == 0 for weight in (*masses, pilot)] == [p == 0 for p in (*probabilities, share)]


@pytest.mark.parametrize("kind", ["trace", "determinant", "subset"])
@pytest.mark.parametrize(("rank", "scenarios"), [(1, 1), (2, 1), (3, 1), (1, 3)])
def test_agrees_with_slsqp(kind, rank, scenarios):
    cells = normal(0, 1, scenarios, 12, rank, 5)
    fixed, target = 0.3 * normal(1, 1, scenarios, 2, 5), normal(2, 1, scenarios, 2, 5)

    def loss(weights):
        losses = []
        for own, prior, rows in zip(cells[0], fixed[0], target[0], strict=True):
            matrix = information(own, torch.from_numpy(weights), prior)
            block = rows @ torch.linalg.solve(matrix, rows.T)
            forms = {"trace": block.trace().log(), "subset": block.logdet() / 2}
            losses.append(forms.get(kind, -matrix.logdet() / 5))
        return float(np.mean(losses))

    criterion = {"trace": TraceCriterion(target), "subset": DeterminantCriterion(target)}
    result = optimal_weights(cells, criterion.get(kind, DeterminantCriterion()), fixed=fixed)
    reference = scipy.optimize.minimize(
        loss,
        np.full(12, 1 / 12),
        method="SLSQP",
        bounds=[(1e-12, 1)] * 12,
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
        options={"ftol": 1e-14, "maxiter": 500},
    )
    assert converged(result).item()
    assert result.loss.item() == pytest.approx(loss(result.weights[0].numpy()), abs=1e-10)
    assert result.loss.item() == pytest.approx(reference.fun, abs=1e-7)


def test_a_singular_target_agrees_with_elfvings_linear_program():
    rows = cubic(torch.linspace(0, 1, 401, dtype=torch.float64)[:, None])
    targets = torch.cat([normal(0, 4, 4), rows[[0, 133]]])
    result = optimal_weights(rows[None, :, None], TraceCriterion(targets[:, None]))
    assert converged(result).all()
    for target, value in zip(targets, result.value, strict=True):
        program = scipy.optimize.linprog(
            np.ones(802), A_eq=torch.cat([rows, -rows]).T.numpy(), b_eq=target.numpy()
        )
        assert value.item() == pytest.approx(program.fun**2, rel=1e-7)


def test_the_bound_holds_when_the_search_stops_early():
    cells = normal(0, 1, 3000, 1, 8)
    rough = optimal_weights(cells, DeterminantCriterion(), tolerance=0.3)
    best = optimal_weights(cells, DeterminantCriterion())
    achieved = ((rough.value - best.value) / 8).exp().item()
    assert 0.7 <= rough.efficiency.item() <= achieved < 0.999


def test_an_extra_cell_among_many_points_is_one_more_padded_cell():
    rows = cubic(torch.linspace(0.2, 0.8, 2001, dtype=torch.float64)[:, None])[None, :, None]
    pilots = cubic(torch.from_numpy(np.random.default_rng(0).random((5, 30, 1)))) / 30**0.5
    result = optimal_weights(rows, TraceCriterion(pilots), extra=pilots)
    assert converged(result).all()
    assert (result.weights[:, -1] > 0).any()
    for pilot, weights, value in zip(pilots, result.weights, result.value, strict=True):
        covariance = information(rows[0], weights[:-1], pilot * weights[-1].sqrt()).inverse()
        focus = covariance @ pilot.T
        assert value.item() == pytest.approx((pilot @ focus).trace().item(), rel=1e-9)
        assert (rows[0, :, 0] @ focus).square().sum(1).max() <= value * (1 + 1e-7)
        assert (pilot @ focus).square().sum() <= value * (1 + 1e-7)


@pytest.mark.parametrize("pilot", [1, 2, 3])
def test_singular_pilots_converge(pilot):
    roots = cubic(torch.from_numpy(np.random.default_rng(0).beta(5, 4, (300, pilot, 1))))
    result = optimal_weights(bins(cubic), TraceCriterion(roots), extra=roots)
    assert converged(result).all()
    assert (result.value <= pilot + 1e-8).all()  # what the pilot's own inputs give


def test_runaway_perceptrons_converge():
    thetas = 30 * normal(0, 200, 1, 9)
    roots = perceptron(torch.from_numpy(np.random.default_rng(1).beta(3, 4, (200, 40, 1))), thetas)
    cells = bins(lambda x: perceptron(x, thetas[:, None]))[0]
    result = optimal_weights(cells, TraceCriterion(roots), extra=roots / 40**0.5)
    assert converged(result).all()


def test_a_condition_number_of_1e16_changes_nothing():
    cells, target = normal(0, 1, 100, 1, 5), normal(1, 1, 5, 5)
    left, right = (torch.linalg.qr(normal(seed, 5, 5)).Q for seed in (2, 3))
    skew = left * torch.logspace(0, -8, 5, dtype=torch.float64) @ right
    plain = optimal_weights(cells, TraceCriterion(target))
    skewed = optimal_weights(cells @ skew, TraceCriterion(target @ skew))
    assert converged(skewed).item()
    torch.testing.assert_close(skewed.weights, plain.weights, atol=1e-6, rtol=0)


def test_unseen_directions_are_projected_out_unless_the_target_needs_them():
    cells, target = normal(0, 1, 30, 1, 3), normal(1, 1, 3, 3)
    embed = torch.linalg.qr(normal(2, 5, 3)).Q.T
    pairs = [
        (DeterminantCriterion(),) * 2,
        (TraceCriterion(target), TraceCriterion(target @ embed)),
    ]
    for small, large in pairs:
        expected = optimal_weights(cells, small).value
        torch.testing.assert_close(optimal_weights(cells @ embed, large).value, expected)
    blind = optimal_weights(cells @ embed, TraceCriterion(normal(3, 1, 1, 5)))
    assert blind.value.item() == np.inf
    assert not converged(blind).item()


@pytest.mark.parametrize("count", [6, 500])
def test_rows_are_independent_and_a_nan_row_is_flagged(count):
    cells, targets = normal(0, 7, count, 1, 4), normal(1, 7, 4, 4)
    cells[2, 3, 0, 1] = targets[5, 0, 0] = np.nan
    together = optimal_weights(cells, TraceCriterion(targets))
    assert converged(together).tolist() == [True, True, False, True, True, False, True]
    assert together.weights[[2, 5]].eq(1 / count).all()
    for row in (0, 3, 6):
        alone = optimal_weights(cells[None, row], TraceCriterion(targets[None, row]))
        torch.testing.assert_close(together.weights[row], alone.weights[0], atol=1e-10, rtol=0)


def test_small_weights_in_a_large_support_are_kept():
    rows = normal(0, 100_000, 30)
    criterion = TraceCriterion(rows[None] / len(rows) ** 0.5)
    result = optimal_weights(rows[None, :, None], criterion, tolerance=1e-6)
    assert converged(result, 1e-6).item()
    assert result.value.item() == pytest.approx(15.373562, rel=1e-6)


def test_cells_that_crowd_an_end_leave_their_weight_to_it():
    x = torch.cat([torch.linspace(0, 1, 101), torch.logspace(-8, -5, 30)]).double()
    cells = (x[:, None] ** torch.arange(3))[None, :, None]
    weights = optimal_weights(cells, DeterminantCriterion()).weights[0]
    assert x[weights > 0].tolist() == [0, 0.5, 1]
