import math
import pickle
from functools import partial

import numpy as np
import pytest
import scipy.stats
import torch

import torchal as tal
from experiments import auto_trials, chwirut, departures, misspecification
from experiments.paper import problems
from experiments.paper.problems import CUBIC, cubic

UNIT, BETA, NORMAL = tal.Box([0.0], [1.0]), scipy.stats.beta(5, 4), scipy.stats.norm()
LINE = departures.polynomial(1)


def scaled_excess(trainer, truth, replicates):
    risk = tal.risk(trainer, truth, replicates)
    return 2 * trainer.budget * risk.excess, 2 * trainer.budget * risk.stderr


def test_a_right_model_gets_most_of_the_gain():
    assert scaled_excess(tal.Trainer(CUBIC, tal.Auto(UNIT), BETA, 200), cubic, 5000)[0] < 2.8


@pytest.mark.parametrize(("budget", "delta"), [(200, 0.1), (200, 0.3), (2000, 0.03), (2000, 0.3)])
def test_a_wrong_cubic_stays_below_the_best_that_passive_can_do(budget, delta):
    trainer = tal.Trainer(CUBIC, tal.Auto(UNIT), BETA, budget)
    assert scaled_excess(trainer, partial(misspecification.truth, delta), 600)[0] < 4


@pytest.mark.parametrize("name", departures.cases())
def test_other_departures_are_no_worse_than_passive(name):
    case = departures.cases()[name]
    (passive, passive_error), (auto, auto_error) = (
        scaled_excess(tal.Trainer(case.model, s, case.population, case.budget), case.truth, 300)
        for s in (tal.Passive(), tal.Auto(case.space))
    )
    assert auto < passive + 2 * math.hypot(passive_error, auto_error)


def test_a_short_run_of_a_steep_classifier_is_no_worse_than_passive():
    model = departures.plane(1, tal.Bernoulli())
    passive, auto = (
        tal.risk(tal.Trainer(model, s, NORMAL, 80, restarts=0), lambda x: 4 * x - 1, 2000, seed=7)
        for s in (tal.Passive(), tal.Auto())
    )
    assert auto.mean < passive.mean + math.hypot(passive.stderr, auto.stderr)


@pytest.mark.parametrize(("delta", "target"), [(0, 2.08), (0.005, 2.10), (0.05, 1.05 * 4.61)])
def test_sugiyamas_test(delta, target):
    trainer = tal.Trainer(departures.polynomial(2), tal.Auto(), scipy.stats.norm(0.2, 0.4), 100)
    risk = tal.risk(trainer, partial(auto_trials.sugiyama_truth, delta), 6000)
    assert 2000 * 0.3**2 * risk.mean < target


def test_the_perceptron_needs_no_prior():
    model = tal.Model(tal.SigmoidPerceptron(3), tal.Gaussian(sd=problems.PERCEPTRON_SD))
    trainer = tal.Trainer(model, tal.Auto(), problems.PERCEPTRON_POPULATION, 100)
    risk = tal.risk(trainer, problems.perceptron, 80)
    assert 200 * risk.mean < 7.2
    assert risk.failures == 0


@pytest.mark.parametrize(
    ("load", "module"),
    [(auto_trials.diamonds, tal.Polynomial(2)), (chwirut.load, chwirut.Chwirut())],
)
def test_real_data_replays_beat_passive(reference_data, load, module):
    replay, model = load(), tal.Model(module, tal.Gaussian())
    passive, auto = (
        tal.risk(
            tal.Trainer(model, s, replay.x, 60), None, 200, oracle=replay.oracle, loss=replay.loss
        )
        for s in (tal.Passive(), tal.Auto())
    )
    assert auto.mean + 2 * auto.stderr < passive.mean


def test_a_large_run_finds_the_best_model_for_the_population():
    # For a standard normal, the best line through x^3 is 3x, by Stein's lemma.
    result = tal.Trainer(LINE, tal.Auto(), NORMAL, 5000).run(lambda x: x**3)
    assert result.fit.parameters["coefficients"].tolist() == pytest.approx([0, 3], abs=0.02)
    assert float(result.x.std()) > 1.15
    assert result.contradicted


def test_the_forecast_saving_is_that_of_wienss_density():
    result = tal.simulate(tal.Trainer(LINE, tal.Auto(), NORMAL, 400), lambda x: x, seed=1)
    variance = NORMAL.expect(lambda z: math.sqrt(1 + z * z)) ** 2
    assert [(stage.labels, stage.exponent) for stage in result.stages] == [(80, 0.5), (200, 0.5)]
    assert result.stages[-1].saving == pytest.approx(1 - variance / 2, abs=1e-6)


@pytest.mark.parametrize(("power", "exponent"), [(-0.3, 0.35), (0.4, 0.7)])
def test_the_sampling_follows_noise_that_varies(power, exponent):
    generator = np.random.default_rng(0)

    def oracle(x):
        return generator.normal(0, (1 + x.numpy() ** 2) ** (power / 2))

    result = tal.Trainer(LINE, tal.Auto(), NORMAL, 8000).run(oracle)
    assert result.stages[-1].exponent == pytest.approx(exponent, abs=0.06)


@pytest.mark.parametrize(("delta", "widest"), [(0, 2), (0.07, 1.3), (0.12, 1.3), (0.3, 1.3)])
def test_intervals_cover_the_best_parameters(delta, widest):
    truth, x = partial(misspecification.truth, delta), BETA.ppf((np.arange(20000) + 0.5) / 20000)
    best = torch.tensor(np.polyfit(x, truth(torch.tensor(x)), 3)[::-1].copy())
    trainer = tal.Trainer(CUBIC, tal.Auto(UNIT), BETA, 200)
    fits = [tal.simulate(trainer, truth, replicate=number).fit for number in range(100)]
    errors = torch.stack([fit.parameters["coefficients"] - best for fit in fits])
    stated = torch.stack([fit.stderr["coefficients"] for fit in fits])
    assert (errors.abs() < 2 * stated).double().mean() > 0.92
    assert (stated.mean(0) < 1.15 * widest * errors.square().mean(0).sqrt()).all()


@pytest.mark.parametrize(
    ("space", "allowed"),
    [
        (tal.Box([0.3], [0.7]), lambda x: (x >= 0.3) & (x <= 0.7)),
        (tal.Bins(0.3, 0.7, 3), lambda x: (x >= 0.3) & (x <= 0.7)),
        (tal.Points([0, 0.25, 0.5, 0.75, 1]), lambda x: 4 * x == (4 * x).round()),
        (tal.Box([2.0], [3.0]), lambda x: (x >= 2) & (x <= 3)),
    ],
    ids=["box", "bins", "points", "apart"],
)
def test_inputs_stay_in_the_space_and_identify_the_model(space, allowed):
    result = tal.Trainer(CUBIC, tal.Auto(space), BETA, 60).run(cubic)
    assert allowed(result.x).all()
    assert result.fit.parameters["coefficients"].tolist() == pytest.approx(
        [0, 12, -39, 30], abs=1e-6
    )


def test_a_pool_gives_its_own_rows_and_hardly_repeats_them():
    pool = np.random.default_rng(0).normal(size=(900, 3))
    x = tal.Trainer(departures.plane(3), tal.Auto(), pool, 300).run(lambda x: x.sum(1)).x
    assert set(map(tuple, x.tolist())) <= set(map(tuple, pool.tolist()))
    assert len(x.unique(dim=0)) > 290  # independent draws would give about 255


def test_the_order_of_the_answers_does_not_matter():
    trainer, truth = (
        tal.Trainer(CUBIC, tal.Auto(UNIT), BETA, 80),
        partial(misspecification.truth, 1),
    )
    state = trainer.start()
    while not state.done:
        for part in trainer.ask(state).flip(0).chunk(2):
            state = pickle.loads(pickle.dumps(trainer.tell(state, part, truth(part))))
    expected = trainer.run(truth).fit.parameters
    torch.testing.assert_close(trainer.result(state).fit.parameters, expected)


def test_a_run_may_stop_part_of_the_way_with_rounded_inputs():
    trainer = tal.Trainer(LINE, tal.Auto(), NORMAL, 2000)
    state = trainer.start()
    for count in (400, 600, 300):
        x = trainer.ask(state)[:count].round(decimals=2)
        state = trainer.tell(state, x, x**3)
    coefficients = trainer.result(state).fit.parameters["coefficients"]
    assert coefficients.tolist() == pytest.approx([0, 3], abs=0.1)


@pytest.mark.parametrize("sd", [0.3, None])
@pytest.mark.parametrize("unit", [1, 1e5])
def test_too_few_labels_get_a_prior_on_their_own_scale(sd, unit):
    model = tal.Model(tal.Polynomial(3), tal.Gaussian(sd))
    result = tal.Trainer(model, tal.Auto(), BETA, 3).run(lambda x: unit * (5 + 9 * x))
    assert result.fit.regularised
    assert "weak prior" in result.fit.summary()
    torch.testing.assert_close(result.fit.predict(result.x), result.y, rtol=0.03, atol=0)


def test_separated_classes_get_a_finite_fit():
    model = departures.polynomial(1, tal.Bernoulli())
    fit = tal.Trainer(model, tal.Auto(), NORMAL, 60).run(lambda x: (x > 0.3).double()).fit
    assert fit.regularised
    assert fit.converged
    intercept, slope = fit.parameters["coefficients"].tolist()
    assert -intercept / slope == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (departures.polynomial(3, tal.Bernoulli()), lambda x: 0 * x),
        (departures.plane(1, tal.Categorical(), 3), lambda x: torch.cat([x, 0 * x, -x], 1)),
        (
            tal.Model(tal.Formula("y ~ a * exp(-k * x)", {"a": 1, "k": 1}), tal.Gaussian(sd=1e4)),
            lambda x: 1e6 * torch.exp(-3 * x),
        ),
    ],
    ids=["large errors", "softmax", "far start"],
)
def test_data_that_settle_the_predictions_get_no_prior(model, truth):
    assert not tal.simulate(tal.Trainer(model, tal.Auto(), BETA, 150), truth).fit.regularised


def test_bad_settings_are_named():
    with pytest.raises(TypeError, match="The space is a list"):
        tal.Auto([0, 1])
    with pytest.raises(ValueError, match="the space"):
        tal.Trainer(CUBIC, tal.Auto(tal.Box([0, 0], [1, 1])), BETA, 50)
    with pytest.raises(ValueError, match="5,001 trainable parameters"):
        tal.Trainer(departures.plane(5000), tal.Auto(), np.ones((9, 5000)), 50)


def test_every_tensor_names_its_device_with_counts_and_a_large_pool():
    model, pool = (
        departures.plane(2, tal.Bernoulli()),
        np.random.default_rng(0).normal(size=(3000, 2)),
    )

    def losses():
        trainer = tal.Trainer(model, tal.Auto(tal.Box([-2, -2], [2, 2])), pool, 40)
        return tal.risk(trainer, lambda x: 9 * x[:, 0], 4).losses

    expected = losses()
    with torch.device("meta"):
        assert torch.equal(losses(), expected)
