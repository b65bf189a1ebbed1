"""What every strategy promises. Add a new one to STRATEGIES."""

import pytest
import scipy.stats
import torch

import torchal as tal
from experiments.paper.problems import D_OPTIMAL, UNIT_BINS

STRATEGIES = {
    "passive": lambda: tal.Passive(),
    "fixed": lambda: tal.Fixed(D_OPTIMAL),
    "ala": lambda: tal.ALA(UNIT_BINS, 8),
    "ala-on-points": lambda: tal.ALA(tal.Points([i / 99 for i in range(100)]), 8),
    "ala2": lambda: tal.ALA2(UNIT_BINS, 6, 12),
    "sequential": lambda: tal.Sequential(tal.Box([0.0], [1.0]), tal.DOptimal(), batch=3),
    "auto": lambda: tal.Auto(),
    "auto-on-a-box": lambda: tal.Auto(tal.Box([0.0], [1.0])),
}
BUDGET = 24


def truth(x):
    return 2 * torch.exp(-3 * x)


class Decay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.theta = torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.theta[0] * torch.exp(-self.theta[1] * x)


def build(strategy, module):
    model = tal.Model(module, tal.Gaussian(sd=0.05))
    return tal.Trainer(model, strategy(), scipy.stats.beta(2, 3), BUDGET, restarts=1)


@pytest.fixture(params=STRATEGIES.values(), ids=STRATEGIES)
def strategy(request):
    return request.param


@pytest.fixture
def trainer(strategy):
    return build(strategy, Decay())


def test_ask_and_tell_spend_the_budget_as_run_does(trainer):
    state = trainer.start(seed=2)
    while not state.done:
        x = trainer.ask(state)
        assert torch.equal(trainer.ask(state), x)
        state = trainer.tell(state, x, truth(x))
    by_hand, by_run = trainer.result(state), trainer.run(truth, seed=2)
    assert len(by_hand.x) == BUDGET
    assert torch.equal(by_hand.x, by_run.x)
    assert by_run.fit.parameters["theta"].tolist() == pytest.approx([2, 3])


def test_losses_do_not_depend_on_the_chunk_size(trainer):
    together = tal.risk(trainer, truth, 7, seed=1).losses
    apart = tal.risk(trainer, truth, 7, seed=1, chunk_size=2).losses
    torch.testing.assert_close(apart, together, rtol=1e-6, atol=0)
    assert len(together.unique()) == 7


def test_one_bad_replicate_changes_no_other(trainer):
    clean = tal.risk(trainer, truth, 6).losses
    calls = []

    def spoiled(x, uniform):
        y = truth(x[:, 0]) + 0.05 * torch.special.ndtri(uniform)
        calls.append(len(x))
        return y.index_fill(0, torch.tensor(0), torch.nan) if len(calls) == 1 else y

    nodes, weights = trainer.population.quadrature(torch.device("cpu"))

    def kl(predict):
        return (predict(nodes) - truth(nodes[:, 0])).square() @ weights / (2 * 0.05**2)

    with pytest.warns(RuntimeWarning, match="1 of 6 replicates, first number 0"):
        risk = tal.risk(trainer, oracle=spoiled, loss=kl, replicates=6)
    assert risk.failures == 1
    torch.testing.assert_close(risk.losses[1:], clean[1:], rtol=1e-6, atol=0)
    assert risk.mean == pytest.approx(float(clean[1:].mean()), rel=1e-6)


def test_every_tensor_names_its_device(strategy):
    expected, module = tal.risk(build(strategy, Decay()), truth, 3).losses, Decay()
    with torch.device("meta"):
        trainer = build(strategy, module)
        losses = tal.risk(trainer, truth, 3).losses
        stderr = trainer.run(truth).fit.stderr["theta"]
    assert torch.equal(losses, expected)
    assert stderr.isfinite().all()


def test_another_device_makes_the_same_draws_and_losses(strategy, device):
    on_cpu, on_gpu = build(strategy, Decay()), build(strategy, Decay().to(device))
    torch.testing.assert_close(
        tal.risk(on_cpu, truth, 50, device=device).losses,
        tal.risk(on_cpu, truth, 50).losses,
        rtol=1e-5,
        atol=0,
    )
    result = tal.simulate(on_gpu, truth)
    assert result.x.device == result.fit.stderr["theta"].device == device
    torch.testing.assert_close(result.x.cpu(), tal.simulate(on_cpu, truth).x)


def test_the_result_says_when_the_data_contradict_the_model(strategy):
    model = tal.Model(tal.Polynomial(1), tal.Gaussian())
    trainer = tal.Trainer(model, strategy(), scipy.stats.beta(2, 3), 100)
    noise = tal.Gaussian(sd=0.02)
    wrong = tal.simulate(trainer, truth, noise=noise)
    if len(wrong.x.unique()) == 2:  # a line passes through any two means
        assert wrong.contradicted is None
        assert "cannot test" in repr(wrong)
        return
    assert wrong.contradicted
    assert "contradict" in repr(wrong)
    assert tal.simulate(trainer, lambda x: 1 - x, noise=noise).contradicted is False
