import numpy as np
import pytest

from experiments.lecture import batch, digits, quadratic, sequential


def test_the_best_four_inputs_are_the_ends_and_the_middle():
    x = batch.best_inputs()
    assert set(x.round(4)) == {-1, 0, 1}
    assert np.linalg.det(quadratic.gram(x)) == pytest.approx(8)


def test_the_prediction_variance_after_the_first_three():
    variances = quadratic.prediction_variance(sequential.FIRST, [-1, 0, 1, 0.5, -(0.5**0.5)])
    assert variances == pytest.approx([1, 1, 1, 0.71875, 0.625])


def test_sequential_picks_go_round_the_same_three_inputs():
    rounds = np.sort(sequential.inputs().reshape(-1, 3), axis=1)
    assert rounds == pytest.approx(np.tile([-1, 0, 1], (3, 1)), abs=1e-6)


def test_regression_on_digits_is_thresholded_ridge_regression():
    images, labels = digits.load()
    pool, test = np.split(np.random.default_rng(3).permutation(len(images)), [digits.POOL_SIZE])
    rows = np.column_stack([images, np.ones(len(images))])
    x, y = rows[pool[:20]], labels[pool[:20]]
    weights = np.linalg.solve(x.T @ x + (0.2 / 0.1) ** 2 * np.eye(65), x.T @ y)
    expected = ((rows[test] @ weights > 0.5) != labels[test]).mean()
    assert digits.error_rates("Regression", False, 3, [20]) == [expected]


@pytest.mark.parametrize(("method", "splits"), [("Regression", 30), ("Bernoulli", 8)])
def test_active_selection_reads_digits_better_than_random(method, splits):
    random, active = (
        np.mean([digits.error_rates(method, active, seed, [28]) for seed in range(splits)])
        for active in (False, True)
    )
    assert active < 0.8 * random
