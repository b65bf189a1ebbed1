import numpy as np
import pytest
import scipy.stats
import torch

import torchal as tal
from experiments.paper.problems import CUBIC, cubic
from tests.estimation.test_fitting import LargestTensor
from torchal.numerics.optimiser.lbfgs import LBFGS

UNIT = tal.Box([0.0], [1.0])
GRID = np.random.default_rng(0).uniform(-1, 1, 40)
QUADRATIC = tal.Model(tal.Polynomial(2), tal.Gaussian(sd=1.0))
DECAY = tal.Model(tal.Formula("y ~ a * exp(-k * x)", {"a": 1.0, "k": 0.5}), tal.Gaussian(sd=0.01))


def told(trainer, inputs):
    state = trainer.start()
    for part in np.reshape(inputs, (-1, trainer.strategy.batch)):
        state = trainer.tell(state, part, np.zeros(len(part)))
    return state


def covariance(x):
    rows = np.vander(x, 3, increasing=True)
    return np.linalg.inv(rows.T @ rows)


@pytest.mark.parametrize(
    ("criterion", "loss"),
    [
        (tal.DOptimal(), np.linalg.det),
        (tal.DOptimal(["coefficients[2]"]), lambda c: c[2, 2]),
        (tal.AOptimal(), np.trace),
        (tal.IOptimal(), lambda c: np.trace(np.linalg.solve(covariance(GRID[:9]), c))),
        (tal.COptimal([1, 2, 4]), lambda c: np.array([1, 2, 4]) @ c @ [1, 2, 4]),
    ],
    ids=["D", "Ds", "A", "I", "c"],
)
def test_each_pick_of_a_batch_is_the_best_given_all_before_it(criterion, loss):
    trainer = tal.Trainer(QUADRATIC, tal.Sequential(tal.Points(GRID), criterion, 4), GRID[:9], 10)
    x = [-0.3, 0.1, 0.2, 0.6]
    asked = trainer.ask(told(trainer, x))
    for _ in range(4):
        x.append(min(GRID, key=lambda new: loss(covariance([*x, new]))))
    assert asked[:, 0].tolist() == x[4:]


def test_the_determinant_picks_the_largest_prediction_variance():
    trainer = tal.Trainer(QUADRATIC, tal.Sequential(tal.Points(GRID), tal.DOptimal()), GRID, 9)
    x, rows = [-1.0, 0.7, 1.0], np.vander(GRID, 3, increasing=True)
    variances = ((rows @ covariance(x)) * rows).sum(1)
    assert trainer.ask(told(trainer, x)).item() == GRID[variances.argmax()]


@pytest.mark.parametrize(
    ("shape", "limit", "target"), [((2, 3), 2.427, 2.46), ((5, 4), 2.135, 2.17)]
)
def test_a_right_cubic_comes_close_to_the_limit(shape, limit, target):
    strategy = tal.Sequential(UNIT, tal.IOptimal())
    trainer = tal.Trainer(CUBIC, strategy, scipy.stats.beta(*shape), 200)
    exact = 400 * tal.conditional_risk(trainer, 2).mean
    assert limit - 5e-4 < exact < target
    simulated = tal.risk(trainer, cubic, 2000)
    assert 400 * simulated.mean == pytest.approx(exact, abs=4 * 400 * simulated.stderr)


def test_a_linear_gaussian_model_is_never_refitted(monkeypatch):
    fits, solve = [], LBFGS.run
    monkeypatch.setattr(LBFGS, "run", lambda *a, **k: fits.append(1) or solve(*a, **k))
    model, sizes = tal.Model(tal.Polynomial(3), tal.Gaussian()), []

    def oracle(x):
        assert not fits
        sizes.append(len(x))
        return cubic(x)

    result = tal.Trainer(model, tal.Sequential(UNIT, tal.IOptimal(), 4), GRID, 10).run(oracle)
    assert sizes == [4, 4, 2]
    assert result.stages == ()


def test_avoiding_repeats_holds_no_matrix_of_labels_by_candidates():
    model = tal.Model(tal.Polynomial(1), tal.Gaussian())
    nodes, x = torch.linspace(0, 1, 20_000, dtype=torch.float64), torch.linspace(0, 1, 500)
    strategy = tal.Sequential(tal.Points(nodes), tal.DOptimal(), repeats=False)
    with LargestTensor() as largest:
        tal.Trainer(model, strategy, nodes, 2).start(given=(x, x))
    assert largest.size < len(x) * len(nodes) / 5


def test_a_nonlinear_quantity_of_a_linear_model_follows_the_labels():
    root = tal.COptimal(lambda p: -p["coefficients"][0] / p["coefficients"][1])
    module = tal.Polynomial(1)
    torch.nn.init.ones_(module.coefficients)
    model, space = tal.Model(module, tal.Gaussian(sd=0.01)), tal.Points([0.0, 1.0])
    result = tal.Trainer(model, tal.Sequential(space, root), space, 50).run(lambda x: x - 0.8)
    assert float(result.x.mean()) == pytest.approx(0.8, abs=0.021)


def test_a_curve_is_measured_where_its_true_parameters_call_for():
    strategy = tal.Sequential(tal.Box([0.0], [2.0]), tal.DOptimal(), batch=2)
    trainer = tal.Trainer(DECAY, strategy, scipy.stats.uniform(0, 3), 30)
    result = trainer.run(lambda x: 3 * torch.exp(-4 * x))
    assert result.x.max() <= 2
    assert result.x[-4:, 0].sort().values.tolist() == pytest.approx([0, 0, 0.25, 0.25], abs=0.03)
    assert [stage.labels for stage in result.stages] == list(range(4, 30, 2))


def test_a_logistic_model_recovers_from_a_separated_start():
    model = tal.Model(tal.Polynomial(1), tal.Bernoulli())
    strategy = tal.Sequential(tal.Box([-3.0], [3.0]), tal.DOptimal(), batch=4)
    trainer = tal.Trainer(model, strategy, scipy.stats.norm(), 200)
    results = [tal.simulate(trainer, lambda x: 4 * x, seed=seed) for seed in range(1, 7)]
    assert sum(result.stages[0].fit.regularised for result in results) > 3
    # The optimum puts the logits at -1.5434 and 1.5434. One run's slope is known to about 13%.
    distances = [float(result.x[-40:].abs().median()) for result in results]
    assert np.mean(distances) == pytest.approx(1.5434 / 4, rel=0.12)


@pytest.mark.parametrize("model", [QUADRATIC, DECAY], ids=["linear", "curve"])
def test_without_repeats_a_pool_is_used_up(model):
    pool = tal.Points(np.tile(GRID[:11], 2))
    strategy = tal.Sequential(pool, tal.DOptimal(), batch=3, repeats=False)
    result = tal.Trainer(model, strategy, GRID, 11).run(torch.exp)
    assert sorted(result.x[:, 0].tolist()) == sorted(GRID[:11])
    with pytest.raises(ValueError, match="budget=12 is above the 11 different"):
        tal.Trainer(model, strategy, GRID, 12)


@pytest.mark.parametrize("model", [QUADRATIC, DECAY], ids=["linear", "curve"])
def test_without_repeats_an_input_told_in_single_precision_is_used_up(model):
    strategy = tal.Sequential(tal.Points(GRID), tal.DOptimal(), repeats=False)
    trainer = tal.Trainer(model, strategy, GRID, 10)
    state = trainer.start()
    while not state.done:
        x = trainer.ask(state).float()
        state = trainer.tell(state, x, x.exp())
    assert len(state.x.unique()) == 10


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="batch"):
        tal.Sequential(UNIT, tal.DOptimal(), batch=0)
    with pytest.raises(TypeError, match="criterion='D'"):
        tal.Sequential(UNIT, "D")
    with pytest.raises(TypeError, match="The space is a list"):
        tal.Sequential([0, 1], tal.DOptimal())
    with pytest.raises(ValueError, match="the space"):
        tal.Trainer(CUBIC, tal.Sequential(tal.Box([0, 0], [1, 1]), tal.DOptimal()), GRID, 9)
    with pytest.raises(ValueError, match="4 parameters"):
        tal.Trainer(CUBIC, tal.Sequential(UNIT, tal.COptimal([1, 2])), GRID, 9)


def test_an_unlucky_label_does_not_lock_a_classifier_onto_a_false_step():
    model = tal.Model(tal.Polynomial(1), tal.Bernoulli())
    strategy = tal.Sequential(tal.Box(-6, 6), tal.IOptimal(), batch=40)
    trainer = tal.Trainer(model, strategy, scipy.stats.norm(0, 3), 400)
    result = tal.simulate(trainer, lambda x: 2 * x - 1, replicate=95)
    assert result.y[result.x[:, 0] < -1][:22].sum() == 1  # where the chance of a 1 is under 5%
    assert result.fit.parameters["coefficients"].tolist() == pytest.approx([-1, 2], abs=0.5)


def test_a_refit_that_is_near_enough_is_not_reported_as_stalled():
    model = tal.Model(tal.Polynomial(1), tal.Bernoulli(), prior_sd=5)
    trainer = tal.Trainer(model, tal.Sequential(UNIT, tal.DOptimal()), GRID, 40)
    draws = np.random.default_rng(0)
    result = trainer.run(lambda x: draws.random(len(x)) < 0.2 + 0.6 * x[:, 0].numpy())
    assert all(stage.fit.converged for stage in result.stages)
