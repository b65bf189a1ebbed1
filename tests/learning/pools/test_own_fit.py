import numpy as np
import pytest
import torch

import torchal as tal

X = torch.randn(1000, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
NOISE = 0.1 * torch.randn(1000, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def line(y, strategy=None, seed=0, budget=40, **options):
    model = tal.Model(tal.Polynomial(1), tal.Gaussian())
    trainer = tal.Trainer(model, strategy, tal.Pool(X), budget, **options)
    return trainer.run(lambda indices: y[indices] + NOISE[indices], seed)


def test_a_right_line_is_least_squares_on_the_pools_extremes():
    result = line(2 * X[:, 0])
    expected = np.polyval(np.polyfit(result.x[:, 0], result.y, 1), X[:, 0])
    assert np.allclose(result.fit.predict(X), expected)
    assert result.x[-20:].abs().min() > 2
    assert result.error < line(2 * X[:, 0], tal.Passive()).error


def test_a_wrong_line_is_still_near_the_best_one_for_the_pool():
    truth = X[:, 0] ** 2
    least = np.polyfit(X[:, 0], truth, 1, full=True)[1][0]
    result = line(truth)
    assert result.contradicted
    assert (result.fit.predict(X) - truth).square().sum() < 1.1 * least


def test_until_is_judged_by_the_bands_and_spends_no_label_on_a_test():
    result = line(2 * X[:, 0], budget=500, batch=10, until=0.02)
    assert result.test is None
    assert result.error <= 0.02
    assert len(result.y) < 150


def test_a_regressions_test_error_is_the_rms_with_the_noise():
    result = line(2 * X[:, 0], budget=100, test=0.5)
    rows = result.test.indices
    misses = result.fit.predict(X[rows]) - 2 * X[rows, 0] - NOISE[rows]
    assert result.error == pytest.approx(float(misses.square().mean().sqrt()))
    assert result.test.low < 0.1 < result.test.high


def test_a_classifier_needs_no_training_code(blobs):
    result = blobs.trainer(train=None, budget=45, batch=15).run(blobs.oracle)
    assert (result.fit.predict(blobs.x).argmax(1) != blobs.y).double().mean() < 0.2
