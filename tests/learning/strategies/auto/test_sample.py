import numpy as np
import torch

from torchal.learning.strategies.auto.candidates import Candidates, spread_order, stratified
from torchal.learning.strategies.auto.sample import Sample
from torchal.models.population import as_population
from torchal.numerics.streams import Streams

CPU = torch.device("cpu")
STREAMS = Streams(0, range(4000), CPU)


def test_stratified_counts_are_right_on_average_and_never_far_off():
    rate = torch.tensor([[0.0, 2.5, 0.3, 0.0, 6.2, 1.0, 0.0]], dtype=torch.float64)
    counts = torch.nn.functional.one_hot(stratified(rate, STREAMS.uniform("u", 10), 10), 7).sum(1)
    torch.testing.assert_close(counts.double().mean(0), rate[0], atol=0.03, rtol=0)
    assert ((counts - rate).abs() < 2).all()
    assert not counts[:, rate[0] == 0].any()


def test_every_prefix_of_the_spread_order_is_even():
    order = spread_order(500, CPU)
    assert sorted(order.tolist()) == list(range(500))
    for count in (10, 50, 200):
        assert order[:count].sort().values.diff().max() < 3 * 500 / count


def test_the_stages_together_choose_each_candidate_as_often_as_the_weights_assume():
    candidates = Candidates.of(as_population(np.arange(40.0)), None, 20, CPU)
    goal = 20 * torch.arange(40.0, dtype=torch.float64).expand(4000, -1) / 780
    sample = Sample.given(candidates, goal.new_empty(4000, 0, 1))
    sample = sample.extended(6 * candidates.mass, STREAMS.uniform("pilot", 6), 6)
    sample = sample.extended(goal, STREAMS.uniform("rest", 14), goal.new_full((4000, 1), 14))
    counts = torch.nn.functional.one_hot(sample.chosen, 40).sum(1).double().mean(0)
    torch.testing.assert_close(counts, (sample.expected + sample.rate)[0], atol=0.06, rtol=0)
    x = candidates.take(sample.chosen)[..., 0]
    assert x.mean() > 24
    assert abs((sample.weights() * x).mean() - 19.5) < 0.3


def test_a_subsample_of_a_large_pool_keeps_its_moments():
    pool = np.random.default_rng(0).exponential(size=(20_000, 2))
    streams = Streams(0, range(50), CPU)
    thinned = Candidates.of(as_population(pool), None, 100, CPU).thinned(100, streams)
    means = (thinned.mass[..., None] * thinned.rows).sum(1).numpy()
    assert thinned.rows.shape == (50, 1024, 2)
    assert np.sqrt(np.square(means - pool.mean(0)).mean()) < 0.4 / 1024**0.5
