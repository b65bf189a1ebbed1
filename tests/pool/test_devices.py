import copy

import pytest
import torch

import torchal as tal
from tests.pool import networks
from tests.pool.networks import normal, perceptron
from torchal.design.greedy.picks import greedy
from torchal.design.losses import TraceCriterion
from torchal.pool import select


@pytest.mark.parametrize("make", networks.ZOO)
@pytest.mark.parametrize("width", [None, 8])
def test_every_network_gets_the_gains_that_it_gets_on_the_cpu(device, make, width):
    torch.manual_seed(0)
    module, rows = make()
    expected = select(tal.Model(module, tal.Gaussian()), rows, 4, width=width)
    picked = select(tal.Model(module.to(device), tal.Gaussian()), rows, 4, width=width)
    torch.testing.assert_close(picked.gains, expected.gains, rtol=0.02, atol=0)


@pytest.mark.parametrize("likelihood", [tal.Gaussian(), tal.Categorical()])
def test_a_long_pool_gets_the_picks_that_it_gets_on_the_cpu(device, likelihood):
    module, pool = perceptron(6, 64, 64, 3), normal(5000, 6)
    expected = select(tal.Model(module, likelihood), pool, 16, given=pool[:50], exclude=range(50))
    model = tal.Model(copy.deepcopy(module).to(device), likelihood)
    for rows in (pool.numpy(), pool.to(device)):
        picked = select(model, rows, 16, given=rows[:50], exclude=range(50))
        assert picked.indices.equal(expected.indices)


def test_tf32_never_touches_the_information(device):
    factors, fixed = (
        normal(1, 5000, 1, 256).to(device),
        normal(1, 300, 256, seed=1).double().to(device),
    )
    expected = greedy(factors, TraceCriterion(fixed), 30, fixed=fixed)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        picks = greedy(factors, TraceCriterion(fixed), 30, fixed=fixed)
    finally:
        torch.set_float32_matmul_precision(before)
    torch.testing.assert_close(picks.gains, expected.gains, rtol=1e-12, atol=0)


def test_a_request_past_the_devices_memory_is_refused(device):
    model = tal.Model(perceptron(2, 512, 512, 1).to(device), tal.Gaussian())
    with pytest.raises(MemoryError, match=f"on {device}"):
        select(model, torch.zeros(10**6, 2), 5, width=100_000)
