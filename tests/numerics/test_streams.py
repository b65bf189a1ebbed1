import scipy.stats
import torch

from torchal.numerics.streams import Streams


def uniform(replicates, seed=0, purpose="noise"):
    return Streams(seed, replicates, torch.device("cpu")).uniform(purpose, 5)


def test_a_replicates_draws_do_not_depend_on_its_neighbours():
    whole = uniform(range(300))
    for first, stop in [(0, 1), (1, 2), (60, 70), (64, 65), (65, 300)]:
        assert torch.equal(uniform(range(first, stop)), whole[first:stop])


def test_seeds_purposes_and_replicates_share_no_draws():
    many = range(200)
    draws = torch.cat([uniform(many), uniform(many, seed=1), uniform(many, purpose="design")])
    assert len(draws.unique()) == draws.numel()
    assert scipy.stats.kstest(draws.flatten(), "uniform").pvalue > 0.01


def test_skipping_other_replicates_changes_no_number():
    streams = Streams(5, range(40, 150), torch.device("cpu"))
    whole_blocks = streams.draw("noise", lambda generator, count: generator.random((count, 7, 2)))
    assert torch.equal(streams.uniform("noise", 7, 2), whole_blocks)
