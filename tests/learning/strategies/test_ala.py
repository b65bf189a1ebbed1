import numpy as np
import pytest
import scipy.stats
import torch

import torchal as tal
from experiments.paper import problems
from experiments.paper.problems import CUBIC, D_OPTIMAL, UNIT_BINS, cubic
from tests import reference
from torchal.numerics.streams import Streams


def test_each_row_of_a_batch_follows_the_papers_ala2():
    population, count = scipy.stats.beta(6, 5), 40
    trainer = tal.Trainer(CUBIC, tal.ALA2(UNIT_BINS, 28, 90), population, 200)
    losses = tal.risk(trainer, cubic, count, seed=3).losses
    streams = Streams(3, range(count), torch.device("cpu"))
    from_q = trainer.loop.begin(3, range(count)).arrivals[..., 0].numpy()
    uniforms = streams.uniform("design", 200, 2).numpy()
    noise = 0.3 * streams.normal("noise", 200).numpy()

    cases = set()
    for row in range(count):
        case, x, theta = reference.ala2(28, 90, 200, from_q[row], uniforms[row], noise[row])
        cases.add(case)
        error = theta - [0, 12, -39, 30]
        kl = error @ reference.beta_moments(6, 5) @ error / (2 * 0.3**2)
        assert float(losses[row]) == pytest.approx(kl, rel=1e-7)

        alone = tal.simulate(trainer, cubic, seed=3, replicate=row)
        np.testing.assert_allclose(alone.x[:, 0], x, rtol=1e-12)
        np.testing.assert_allclose(alone.fit.parameters["coefficients"], theta, atol=1e-8)
        assert [stage.labels for stage in alone.stages] == ([28] if case == "1" else [28, 90])
        assert alone.stages[0].switch == (28 if case == "1" else None)
        assert (alone.stages[-1].switch > 90) == (case == "2b")
    assert cases == {"1", "2a", "2b"}


@pytest.mark.parametrize(
    ("shape", "strategy", "expected"),
    [
        ((2, 3), tal.Passive(), 4.260),
        ((2, 3), tal.Fixed(D_OPTIMAL), 3.597),
        ((2, 3), tal.ALA(UNIT_BINS, 28), 3.063),
        ((2, 3), tal.ALA(UNIT_BINS, 150), 3.475),
        ((5, 4), tal.ALA(UNIT_BINS, 10), 2.677),
        ((5, 4), tal.ALA(UNIT_BINS, 48), 2.536),
    ],
)
def test_scaled_risk_matches_independently_computed_values(shape, strategy, expected):
    trainer = tal.Trainer(CUBIC, strategy, scipy.stats.beta(*shape), 200)
    for risk in (tal.risk(trainer, cubic, 2000), tal.conditional_risk(trainer, 2000)):
        assert 400 * risk.mean == pytest.approx(expected, abs=4 * 400 * risk.stderr)
        assert risk.failures == 0
    assert 400 * risk.stderr < 0.04


def test_a_stage_reports_the_pilots_fit_and_plan():
    trainer = tal.Trainer(CUBIC, tal.ALA(UNIT_BINS, 60), scipy.stats.beta(6, 5), 200)
    result = tal.simulate(trainer, cubic, seed=1)
    (stage,) = result.stages
    design = reference.features(result.x[:60, 0].numpy())
    pilot_matrix = design.T @ design / 60
    w, xi = reference.best_plan(pilot_matrix)
    assert stage.share == pytest.approx(w, abs=1e-5)
    np.testing.assert_allclose(stage.weights, xi, atol=1e-5)
    assert stage.trace == pytest.approx(reference.trace(pilot_matrix, w, xi), rel=1e-8)
    assert stage.efficiency > 1 - 1e-8
    assert stage.switch == max(60, round(200 * w))
    theta = np.linalg.lstsq(design, result.y[:60], rcond=None)[0]
    np.testing.assert_allclose(stage.fit.parameters["coefficients"], theta, rtol=1e-8)


def test_a_space_that_cannot_help_leaves_every_input_to_the_population():
    population, useless = scipy.stats.uniform(-1, 2), tal.Points([0.0])
    line = tal.Model(tal.Formula("y ~ slope * x", {"slope": 1}), tal.Gaussian(sd=1))
    active, passive = (
        tal.simulate(tal.Trainer(line, strategy, population, 30), lambda x: x)
        for strategy in (tal.ALA(useless, 5), tal.Passive())
    )
    assert (active.stages[0].share, active.stages[0].weights) == (1, None)
    assert torch.equal(active.x, passive.x)


@pytest.mark.parametrize("pilot", [1, 2, 3])
def test_a_singular_pilot_still_gives_a_certified_plan(pilot):
    trainer = tal.Trainer(CUBIC, tal.ALA(UNIT_BINS, pilot), scipy.stats.beta(2, 3), 40)
    (stage,) = tal.simulate(trainer, cubic).stages
    assert stage.efficiency > 0.999999
    assert stage.trace <= pilot + 1e-6  # what the pilot's own inputs achieve
    assert stage.fit.stderr["coefficients"].isinf().all()


def test_two_inputs_send_labels_to_the_corner_bins():
    plane = tal.Model(torch.nn.Linear(2, 1), tal.Gaussian(sd=1))
    population = scipy.stats.multivariate_normal([0, 0], 0.04)
    trainer = tal.Trainer(plane, tal.ALA(tal.Bins([-1, -1], [1, 1], 3), 20), population, 100)
    result = tal.simulate(trainer, lambda x: x.sum(1))
    assert (result.x[20:].abs() > 1 / 3).all()


def test_active_learning_beats_passive_on_the_perceptron():
    model = tal.Model(tal.SigmoidPerceptron(3), tal.Gaussian(sd=0.1), prior_sd=10)
    passive, active = (
        tal.risk(
            tal.Trainer(model, strategy, problems.PERCEPTRON_POPULATION, 100, restarts=1),
            problems.perceptron,
            300,
        )
        for strategy in (tal.Passive(), tal.ALA(problems.PERCEPTRON_BINS, 40))
    )
    assert active.mean < 0.85 * passive.mean


@pytest.mark.parametrize(
    ("strategy", "looks"),
    [
        (tal.ALA(UNIT_BINS), [42]),
        (tal.ALA2(UNIT_BINS), [28, 48]),
        (tal.ALA2(UNIT_BINS, t1=60), [60, 60]),
        (tal.ALA2(UNIT_BINS, t2=20), [20, 20]),
    ],
)
def test_default_pilots(strategy, looks):
    trainer = tal.Trainer(CUBIC, strategy, scipy.stats.beta(2, 3), 200)
    assert strategy.pilots(trainer.loop.setting) == looks
    assert len(trainer.ask(trainer.start())) == looks[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tal.ALA(UNIT_BINS, 300), "pilot=300 is above budget=200; lower it"),
        (lambda: tal.ALA2(UNIT_BINS, 20, 201), "t2=201 is above budget=200"),
        (lambda: tal.ALA2(UNIT_BINS, 30, 20), "t1=30 is above t2=20"),
        (lambda: tal.ALA(UNIT_BINS, 28.3), "pilot=28.3 is not valid; use a whole number"),
        (lambda: tal.ALA(UNIT_BINS, 0), "pilot=0 is not valid"),
        (lambda: tal.ALA(tal.Bins([0, 0], [1, 1], 2), 9), "population has 1 input.*space has 2"),
        (lambda: tal.ALA(tal.Points([]), 9), "empty"),
        (lambda: tal.Fixed(tal.Design([[0, 1]])), "population has 1 input.*design has 2"),
    ],
)
def test_bad_settings_name_the_value(build, message):
    with pytest.raises(ValueError, match=message):
        tal.Trainer(CUBIC, build(), scipy.stats.beta(2, 3), 200)


def test_a_module_too_wide_to_plan_for_is_refused_before_the_pilot():
    wide = tal.Model(tal.SigmoidPerceptron(2000), tal.Gaussian(sd=1))
    with pytest.raises(ValueError, match=r"6,000 trainable parameters.*select"):
        tal.Trainer(wide, tal.ALA(UNIT_BINS), scipy.stats.beta(2, 3), 200)
