import numpy as np
import pytest
import torch

import torchal as tal
from tests.estimation.evidence.networks import (
    BOX,
    HIGH,
    LOW,
    SIZE,
    TEST,
    error,
    natural,
    noisy,
    perceptron,
    truth,
    unit_rows,
)

MODEL = tal.Model(perceptron(16), tal.Gaussian())
BINS = tal.Bins(LOW, HIGH, 2)


def build(strategy=None, population=BOX, budget=45, **options):
    return tal.Trainer(MODEL, strategy, population, budget, restarts=1, **options)


def test_the_default_starts_evenly_and_looks_several_times():
    result = build().run(noisy)
    assert torch.equal(result.x[:15], build(tal.SpaceFilling()).run(noisy).x[:15])
    assert [stage.labels for stage in result.stages] == [15, 23, 31, 38]
    assert error(result.fit.predict) < 0.05 < error(result.stages[0].fit.predict)
    assert result.contradicted is None


def test_picks_go_where_the_function_is_hard():
    def bump(x):
        return torch.tanh(40 * (x - 0.7)) + 0.02 * torch.sin(1e4 * x)

    model = tal.Model(perceptron(16, inputs=1), tal.Gaussian())
    x = tal.Trainer(model, population=tal.Box(0, 1), budget=45).run(bump).x[15:]
    assert (
        (x - 0.7).abs() < 0.05
    ).sum() >= 6  # against 3 of 30 from the population of the population


@pytest.mark.parametrize(
    "strategy",
    [tal.Passive(), tal.ALA(BINS), tal.ALA2(BINS), tal.Sequential(BOX, tal.IOptimal(), 5)],
    ids=lambda strategy: type(strategy).__name__,
)
def test_every_strategy_learns_in_natural_units(strategy):
    assert error(build(strategy).run(noisy).fit.predict) < 0.12


def test_a_recorded_row_is_asked_for_once_and_a_space_is_kept_to():
    pool = natural(unit_rows(60))
    x = build(population=pool).run(noisy).x
    assert len(x.unique(dim=0)) == 45
    levels = natural(unit_rows(12))
    result = build(tal.Auto(tal.Points(levels))).run(noisy)
    assert (result.x[:, None] == levels).all(2).any(1).all()
    assert "only for the settings" in result.fit.message


def test_given_labels_take_the_place_of_the_start_and_a_saved_run_goes_on(tmp_path):
    x, trainer = natural(unit_rows(30)), build(budget=12)
    state = trainer.start(given=(x, noisy(x)))
    state = trainer.tell(state, asked := trainer.ask(state), noisy(asked))
    state.save(tmp_path / "run.json")
    loaded = build(budget=12).load(tmp_path / "run.json")
    assert torch.equal(trainer.ask(loaded), trainer.ask(state))
    assert [stage.labels for stage in trainer.result(loaded).stages] == [30, 33]


def test_until_stops_a_network_near_the_accuracy_asked_for():
    result = build(budget=300, until=0.06 * SIZE).run(noisy)
    assert len(result.y) < 100
    assert error(result.fit.predict) < 0.07


def test_until_does_not_take_a_rough_function_for_noise():
    model = tal.Model(perceptron(16, inputs=1), tal.Gaussian())
    trainer = tal.Trainer(model, population=tal.Box(0, 1), budget=60, until=0.15, restarts=1)
    fit, x = trainer.run(lambda x: torch.sin(20 * x)).fit, torch.linspace(0, 1, 200)
    assert (fit.predict(x) - torch.sin(20 * x)).square().mean().sqrt() < 0.15


def test_risk_scores_the_ensemble_whatever_the_chunks():
    def loss(predict):
        return (predict(TEST) - truth(TEST)).square().mean().sqrt() / SIZE

    trainer, noise = build(tal.SpaceFilling(), budget=30), tal.Gaussian(0.05 * SIZE)
    losses = tal.risk(trainer, truth, 3, noise=noise, loss=loss).losses
    alone = tal.simulate(trainer, truth, replicate=2, noise=noise).fit
    assert float(losses[2]) == pytest.approx(error(alone.predict), rel=0.02)
    divergence = np.log(alone.sd / noise.sd) - 0.5
    divergence += (noise.sd**2 + (SIZE * error(alone.predict)) ** 2) / (2 * alone.sd**2)
    assert float(tal.risk(trainer, truth, 3, noise=noise).losses[2]) == pytest.approx(
        divergence, rel=0.3
    )


def test_every_tensor_names_its_device():
    expected = build(budget=12).run(truth)
    labels = iter(expected.y.split([4, 2, 2, 2, 2]))
    with torch.device("meta"):
        result = build(budget=12).run(lambda x: next(labels))
        stderr = result.fit.band(TEST).stderr
    assert torch.equal(stderr, expected.fit.band(TEST).stderr)


def test_another_device_makes_the_same_run(device):
    model = tal.Model(perceptron(16).to(device), tal.Gaussian())
    there, here = (
        tal.Trainer(each, population=BOX, budget=3, restarts=0).run(lambda x: truth(x.cpu()))
        for each in (model, MODEL)
    )
    stderr = there.fit.band(TEST).stderr
    assert stderr.device == device
    torch.testing.assert_close(stderr.cpu(), here.fit.band(TEST).stderr, rtol=0.05, atol=0)
