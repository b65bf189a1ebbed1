import pytest
import scipy.stats

import torchal as tal
from experiments.paper.problems import CUBIC, D_OPTIMAL, UNIT_BINS

POPULATION = scipy.stats.beta(2, 3)


def test_the_labels_needed_match_known_risks():
    # At 200 labels, 2T x risk is 4.26 for passive learning and 3.04 for ALA.
    assert tal.labels_needed(
        CUBIC, UNIT_BINS, POPULATION, risk=4.26 / 400
    ).passive == pytest.approx(200, abs=6)
    count = tal.labels_needed(CUBIC, UNIT_BINS, POPULATION, rmse=0.3 * (3.04 / 200) ** 0.5)
    assert count.active == pytest.approx(200, abs=6)
    assert (count.passive_limit, count.active_limit) == (264, 186)
    assert count.saved == pytest.approx(76, abs=10)


def test_a_huge_count_is_not_simulated():
    count = tal.labels_needed(CUBIC, UNIT_BINS, POPULATION, risk=1e-9)
    assert count.active == pytest.approx(2.814876 / 2e-9, rel=1e-6)


def test_a_huge_count_is_for_the_strategy_named():
    fixed = tal.Fixed(D_OPTIMAL)
    count = tal.labels_needed(
        CUBIC, UNIT_BINS, POPULATION, risk=1e-6, strategy=fixed, replicates=20
    )
    assert count.active == pytest.approx(3.542857 / 2e-6, rel=0.01)


def test_the_count_is_never_below_the_pilot_named():
    strategy = tal.ALA(UNIT_BINS, 60)
    count = tal.labels_needed(CUBIC, UNIT_BINS, POPULATION, risk=0.1, strategy=strategy)
    assert count.active == 60


def test_a_design_that_cannot_reach_the_target_is_refused():
    ends = tal.Fixed(tal.Design([0, 1]))
    with pytest.raises(ValueError, match="infinite even at 5000 labels"):
        tal.labels_needed(CUBIC, UNIT_BINS, POPULATION, risk=1e-6, strategy=ends, replicates=2)


def test_rmse_needs_noise_that_does_not_grow():
    model = tal.Model(tal.Polynomial(1), tal.Gaussian(sd=0.1, power=1, floor=1))
    with pytest.raises(ValueError, match="one constant sd"):
        tal.labels_needed(model, UNIT_BINS, POPULATION, rmse=0.01)


def test_the_best_pilot_lies_in_the_known_valley():
    assert 28 <= tal.best_pilot(CUBIC, UNIT_BINS, POPULATION, 200, replicates=500) <= 80


def test_planning_needs_one_target_and_the_noise():
    with pytest.raises(ValueError, match="exactly one target"):
        tal.labels_needed(CUBIC, UNIT_BINS, POPULATION)
    unknown = tal.Model(tal.Polynomial(3), tal.Gaussian())
    with pytest.raises(ValueError, match="give the likelihood its sd"):
        tal.labels_needed(unknown, UNIT_BINS, POPULATION, risk=0.01)


def test_the_labels_for_a_slopes_precision():
    # The slope's variance per label is 1 / var(x): 3 for uniform inputs, and 1 at the two ends.
    line = tal.Model(tal.Formula("y ~ a + b * x", {"a": 0, "b": 1}), tal.Gaussian(sd=1))
    uniform = scipy.stats.uniform(-1, 2)
    count = tal.labels_needed(line, tal.Box([-1], [1]), uniform, stderr=0.1, of="b")
    assert (count.passive, count.active) == (300, 100)


def test_a_nonlinear_count_agrees_with_the_asymptotic_one_at_a_large_budget():
    decay = tal.Model(tal.Formula("y ~ a*exp(-k*x)", {"a": 2, "k": 3}), tal.Gaussian(sd=0.05))
    count = tal.labels_needed(decay, UNIT_BINS, POPULATION, risk=2 / (2 * 300), replicates=400)
    assert count.passive == pytest.approx(300, rel=0.15)  # three standard errors
