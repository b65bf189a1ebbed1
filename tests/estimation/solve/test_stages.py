import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from torch import nn

import torchal as tal
from torchal.estimation.observations import Observations
from torchal.estimation.solve.objective import Objective
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.solve.plan import FitPlan
from torchal.models.model import BoundModel
from torchal.numerics.optimiser import step
from torchal.numerics.optimiser.lbfgs import LBFGS

X = np.linspace(0.1, 4, 30)
Y = 3 * np.exp(-1.2 * X) + 0.5 + 0.05 * np.sin(40 * X)
DECAY = tal.Model(tal.Formula("a*exp(-k*x) + c", {"a": 2, "k": 1, "c": 0}), tal.Gaussian(0.05))


@pytest.fixture
def matrices(monkeypatch):
    """Grows with each Fisher matrix that a search solves with."""
    seen, learned = [], step.learned
    monkeypatch.setattr(
        step,
        "learned",
        lambda state, *rest: seen.extend(state.fisher or ()) or learned(state, *rest),
    )
    return seen


def test_textbook_lbfgs_finds_the_same_fit_without_a_fisher_matrix(matrices):
    textbook = tal.fit(DECAY, X, Y, preconditioned=False)
    assert not matrices
    usual = tal.fit(DECAY, X, Y)
    assert matrices
    assert textbook.converged
    torch.testing.assert_close(textbook.parameters, usual.parameters, rtol=1e-5, atol=0)
    with pytest.raises(TypeError, match="preconditioned='no' is not valid"):
        tal.fit(DECAY, X, Y, preconditioned="no")


def test_textbook_lbfgs_is_converged_only_at_the_optimum():
    quintic = tal.Model(tal.Polynomial(5), tal.Gaussian())
    with pytest.warns(tal.ConvergenceWarning, match="stopped short"):
        stuck = tal.fit(quintic, 10 * X, Y, preconditioned=False)
    assert stuck.deviance > 2 * np.polyfit(X, Y, 5, full=True)[1][0]
    robust = tal.Model(DECAY.module, tal.StudentT())
    textbook, usual = (tal.fit(robust, X, Y, preconditioned=flag) for flag in (False, True))
    assert textbook.converged
    torch.testing.assert_close(textbook.parameters, usual.parameters, rtol=1e-5, atol=0)


@pytest.mark.parametrize("strategy", [tal.ALA(tal.Bins(0, 4, count=4), 20), tal.Passive()])
def test_the_switch_reaches_every_fit_of_a_risk_study(matrices, strategy):
    def losses(**switch):
        trainer = tal.Trainer(DECAY, strategy, scipy.stats.uniform(0, 4), 40, **switch)
        return tal.risk(trainer, DECAY.module, 3).losses

    textbook = losses(preconditioned=False)
    assert not matrices
    torch.testing.assert_close(textbook, losses(), rtol=1e-3, atol=0)


def test_only_the_winner_is_polished(monkeypatch):
    counts, bordered = [], Objective.bordered
    monkeypatch.setattr(Objective, "bordered", lambda *a: counts.append(len(a[2])) or bordered(*a))
    tal.fit(DECAY, X, Y, restarts=5)
    assert counts[:2] == [6, 7]  # the amplitudes are solved, and the race begins
    assert counts[-2:] == [1, 1]


def test_large_residuals_are_finished_with_curvature_pairs():
    # The curve cannot reach these responses, and Fisher scoring gains only 3% of a digit a step.
    model = tal.Model(
        tal.Formula("x*(b + 1) + (1 - x)*(0.97*b^2 + b - 1)", {"b": 1}), tal.Gaussian(1)
    )
    fit = tal.fit(model, [0, 1], [0, 0], restarts=0)
    assert fit.converged
    assert fit.iterations < 70
    assert float(fit.parameters["b"]) == pytest.approx(0, abs=1e-6)


def test_a_peak_that_a_sample_of_the_rows_misses_is_kept():
    x = np.arange(2.0**16)
    y = 5 * np.exp(-(((x - 800) / 0.8) ** 2)) + 0.01 * np.sin(x)
    module = tal.Formula("a*exp(-((x - m)/s)^2)", {"a": 4, "m": 800.2, "s": 1})
    model = BoundModel(tal.Model(module, tal.Gaussian(0.01)), torch.tensor(x[:, None]))
    seen = FitPlan(model, len(x)).sample_numbers()
    y[seen] = 0
    assert (seen - 800).abs().min() > 1
    data = Observations(torch.tensor(x)[None, :, None], torch.tensor(y)[None, :, None])
    found = estimate(model, data, model.start[None, None])
    assert found.theta[0].tolist() == pytest.approx([5, 800, 0.8], abs=0.02)


def test_one_start_of_a_tanh_network_goes_as_deep_as_minpack_with_unit_scaling():
    generator = np.random.default_rng(1)
    x = np.linspace(-2, 2, 60)
    y = np.sin(3 * x) + x / 2 + 0.1 * generator.normal(size=60)
    starts = generator.uniform(-1, 1, (40, 10)) * np.repeat([1, 3**-0.5], [6, 4])

    def errors(t):
        return (t[6:9] @ np.tanh(t[:3, None] * x + t[3:6, None]) + t[9] - y) / 0.1

    theirs = np.array(
        [
            np.square(
                scipy.optimize.leastsq(errors, t, diag=np.ones(10), maxfev=1100, full_output=True)[
                    2
                ]["fvec"]
            ).sum()
            / 2
            for t in starts
        ]
    )
    module = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1))
    data = Observations(*(torch.tensor(v)[:, None].expand(40, -1, -1) for v in (x, y)))
    model = BoundModel(tal.Model(module, tal.Gaussian(0.1)), data.x[0])
    solver = LBFGS(max_iterations=100)
    ours = estimate(model, data, torch.tensor(starts)[:, None], solver=solver).objective.numpy()
    deep = 1.25 * theirs.min()
    assert (ours < deep).mean() >= (theirs < deep).mean() - 0.05 > 0.5
