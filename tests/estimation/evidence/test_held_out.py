"""The fit of networks past the evidence's limit, which is lowered here to keep them small."""

import pytest
import torch

import torchal as tal
from tests.estimation.evidence.networks import (
    SIZE,
    TEST,
    draws,
    error,
    natural,
    perceptron,
    truth,
    unit_rows,
)
from torchal.estimation.evidence import held_out
from torchal.estimation.solve.plan import FitPlan
from torchal.numerics.optimiser.lbfgs import LBFGS

X = natural(unit_rows(400))


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(FitPlan, "affords_evidence", False)
    monkeypatch.setattr(held_out, "_SOLVER", LBFGS(max_iterations=50))


def fitted(y, likelihood=None, outputs=1):
    network = perceptron(48, outputs=outputs)
    return tal.fit(tal.Model(network, likelihood or tal.Gaussian()), X, y)


def test_the_noise_is_found_and_the_band_covers():
    fit = fitted(truth(X) + 0.3 * SIZE * draws(400))
    assert "Held-out" in fit.message
    assert float(fit.sd) == pytest.approx(0.3 * SIZE, rel=0.2)
    assert error(fit.predict) < 0.12
    _, _, low, high = fit.band(TEST)
    assert ((low < truth(TEST)) & (truth(TEST) < high)).double().mean() > 0.8
    assert (high - low).mean() < 0.6 * SIZE


def test_pure_noise_is_not_followed():
    assert fitted(draws(400)).predict(TEST).std() < 0.15


def test_each_output_gets_its_own_noise():
    sds = SIZE * torch.tensor([0.03, 0.5])
    fit = fitted(truth(X)[:, None] + sds * draws(400, 2), outputs=2)
    assert fit.sd.tolist() == pytest.approx(sds.tolist(), rel=0.35)


def test_blunders_under_heavy_tails_set_no_scale():
    y = truth(X) + 0.1 * SIZE * draws(400)
    y[1:4] = 1e11
    assert error(fitted(y, tal.StudentT(4)).predict) < 0.06


def test_a_fit_too_large_for_bands_still_has_a_summary(monkeypatch):
    monkeypatch.setattr(FitPlan, "affords_posterior", False)
    fit = fitted(draws(400))
    assert "Estimated sd" in fit.summary()
    with pytest.raises(ValueError, match="too many for errors and bands"):
        fit.band(TEST)
