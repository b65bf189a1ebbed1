import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

from experiments.labelling import error_estimate
from torchal.learning.pools.sample import drawn, error_rate, mean_share, rms_error
from torchal.learning.pools.state import Ledger

RESERVE = 300


def draw(doubts, rounds=3, count=20):
    ledger = Ledger(RESERVE, (), 0.2, tuple(range(RESERVE)))
    for number in range(rounds):
        ledger = drawn(ledger, count, doubts[number])
    return np.array(ledger.tested), np.array(ledger.chances)


def test_the_chances_are_how_often_rows_are_drawn_though_the_doubts_change():
    generator, doubts = np.random.default_rng(0), np.linspace(0, 1, RESERVE)
    counts, stated = np.zeros(RESERVE), np.zeros(RESERVE)
    for _ in range(400):
        order = generator.permutation(RESERVE)
        places, chances = draw([None, -doubts[order], doubts[order]])
        assert len(set(places)) == 60
        counts[order[places]] += 1
        stated[order[places]] += 1 / chances
    assert counts[-50:].sum() > 1.2 * counts[:50].sum()
    assert np.allclose(stated.reshape(6, -1).mean(1) / 400, 1, atol=0.06)


@pytest.mark.parametrize(
    ("slope", "shift", "widest"), [(2.5, -3, 0.9), (0, -1, 1.15), (2, -6, 1.1)]
)
def test_the_interval_covers_and_is_narrow_where_doubt_foretells_errors(slope, shift, widest):
    generator = np.random.default_rng(0)
    truth = scipy.stats.norm.expect(lambda doubt: scipy.special.expit(slope * doubt + shift))
    limits, plain = [], []
    for _ in range(250):
        doubts = generator.standard_normal(RESERVE)
        wrong = generator.random(RESERVE) < scipy.special.expit(slope * doubts + shift)
        places, chances = draw([None, doubts + generator.standard_normal(RESERVE), doubts])
        limits.append(error_rate(wrong[places].astype(float), chances, places, doubts))
        plain.append(wrong[:60].sum())
    rate, low, high = np.array(limits).T
    wilson = {
        k: np.ptp(scipy.stats.binomtest(k, 60).proportion_ci(0.95, "wilson")) for k in {*plain}
    }
    assert abs(rate.mean() - truth) < 3 * rate.std() / 250**0.5
    assert ((low <= truth) & (truth <= high)).mean() >= 0.92
    assert (high - low).mean() < widest * np.mean([wilson[k] for k in plain])


@pytest.mark.parametrize("noise", [scipy.stats.norm(), scipy.stats.laplace()])
def test_the_interval_for_an_rms_covers(noise):
    squares = noise.rvs((250, 40), random_state=0) ** 2
    _, low, high = np.array([rms_error(each) for each in squares]).T
    assert ((low <= noise.std()) & (noise.std() <= high)).mean() >= 0.92


@pytest.mark.parametrize("shape", [0.3, 3])
def test_the_interval_for_a_share_of_tokens_covers_though_they_err_together(shape):
    generator = np.random.default_rng(0)
    shares = generator.binomial(12, generator.beta(shape, 9 * shape, (250, 30))) / 12
    _, low, high = np.array([mean_share(each) for each in shares]).T
    assert ((low <= 0.1) & (high >= 0.1)).mean() >= 0.92
    assert np.median(high - low) < 0.8 * np.ptp(scipy.stats.binomtest(3, 30).proportion_ci())


@pytest.mark.parametrize("count", [1, 2, 10, 50])
@pytest.mark.parametrize("wrong", [0.0, 1.0])
def test_labels_that_all_agree_leave_some_doubt(count, wrong):
    rate, low, high = error_rate(
        np.full(count, wrong), np.ones(count), np.arange(count), np.zeros(99)
    )
    assert rate == wrong
    assert 3.84 / (count + 3.84) < high - low <= 1  # Wilson's width


def test_the_estimate_on_banking77_is_near_the_held_out_error(reference_data):
    stored = np.load(reference_data / "pools" / "banking77.npz")
    x, y = torch.from_numpy(stored["x"]).float() / 500, torch.from_numpy(stored["y"]).long()
    case = error_estimate.Case("", budget=1000, test=0.5)
    truth, _, low, high, *_ = error_estimate.repeat(case, x, y, seed=0, by_select=False)
    assert truth - 0.1 < low < truth < high < truth + 0.1
