import pickle

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import torchal as tal
from experiments.paper.problems import CUBIC, UNIT_BINS, cubic


@pytest.fixture(scope="module")
def trainer():
    return tal.Trainer(CUBIC, tal.ALA(UNIT_BINS, 10), scipy.stats.beta(2, 3), 30)


def failing_at_second_call(fault):
    calls = []

    def oracle(x):
        calls.append(x)
        return fault(x) if len(calls) == 2 else cubic(x)

    return oracle


def test_noiseless_labels_recover_the_cubic(trainer):
    result = trainer.run(lambda x: cubic(x.numpy()[:, 0]).tolist())
    assert (result.x.shape, result.y.shape) == ((30, 1), (30,))
    np.testing.assert_allclose(result.fit.parameters["coefficients"], [0, 12, -39, 30], atol=1e-9)


def test_labels_may_be_told_in_parts_and_in_any_order(trainer):
    state = trainer.start()
    asked = trainer.ask(state)
    state = trainer.tell(state, asked[[7, 2]], cubic(asked[[7, 2]]))
    assert torch.equal(trainer.ask(state), asked[[0, 1, 3, 4, 5, 6, 8, 9]])


def test_the_setting_really_applied_replaces_the_one_asked(trainer):
    state = trainer.start()
    asked = trainer.ask(state)
    applied = torch.stack([asked[7].round(decimals=3), asked[4], asked[2].float().double()])
    state = trainer.tell(state, applied, cubic(applied))
    assert torch.equal(state.x, applied)
    assert torch.equal(trainer.ask(state), asked[[0, 1, 3, 5, 6, 8, 9]])


def test_an_oracle_that_edits_its_inputs_cannot_corrupt_the_run(trainer):
    def oracle(x):
        y = cubic(x)
        x.zero_()
        return y

    assert torch.equal(trainer.run(oracle).x, trainer.run(cubic).x)


def test_a_failed_oracle_leaves_a_state_that_resumes_even_after_pickling(trainer):
    with pytest.raises(tal.RunError, match="ZeroDivisionError") as caught:
        trainer.run(failing_at_second_call(lambda x: 1 / 0), seed=4)
    state = pickle.loads(pickle.dumps(caught.value)).state
    assert len(state.y) == 10
    assert torch.equal(trainer.run(cubic, state=state).x, trainer.run(cubic, seed=4).x)


def test_one_nan_label_costs_no_other(trainer):
    def spoil(x):
        return cubic(x).index_fill(0, torch.tensor(3), torch.nan)

    with pytest.raises(tal.RunError, match=r"nan in row 3") as caught:
        trainer.run(failing_at_second_call(spoil))
    state = caught.value.state
    assert len(state.y) == 29
    assert torch.equal(trainer.ask(state), trainer.run(cubic).x[[13]])


def test_a_misshapen_answer_is_handed_back(trainer):
    with pytest.raises(tal.RunError, match=r"shape \(20, 2\).*need shape \(20,\)") as caught:
        trainer.run(failing_at_second_call(lambda x: x.repeat(1, 2)))
    assert caught.value.answer.shape == (20, 2)
    assert len(caught.value.state.y) == 10


def test_an_interrupt_stays_an_interrupt_and_keeps_the_labels(trainer):
    def interrupt(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        trainer.run(failing_at_second_call(interrupt))
    assert len(caught.value.state.y) == 10


class Logarithm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.scale * x.log()


def test_a_model_undefined_in_the_space_keeps_the_pilot_for_another_trainer():
    def over(space):
        model = tal.Model(Logarithm(), tal.Gaussian(sd=1))
        return tal.Trainer(model, tal.ALA(space, 5), scipy.stats.uniform(1, 1), 12)

    with pytest.raises(tal.RunError, match="narrow the space") as caught:
        over(tal.Bins(-1, 2, 3)).run(torch.log)
    result = over(tal.Bins(1, 2, 3)).run(torch.log, state=caught.value.state)
    assert torch.equal(result.x[:5], caught.value.state.x)
    assert float(result.fit.parameters["scale"]) == pytest.approx(1)


def test_a_failed_final_fit_keeps_every_label():
    model = tal.Model(Logarithm(), tal.Gaussian(sd=1))
    trainer = tal.Trainer(model, tal.Fixed(tal.Design([-1.0, 2.0])), scipy.stats.uniform(1, 1), 12)
    with pytest.raises(tal.RunError, match="final fit failed") as caught:
        trainer.run(torch.exp)
    assert len(caught.value.state.y) == 12


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([0.1, 0.2], [1.0, np.nan], "nan in row 1"),
        ([0.1, 0.2], [1.0], r"shape \(1,\)"),
        ([[0.1, 0.2]], [1.0], "2 input"),
        (np.linspace(0, 1, 11), np.zeros(11), "11 rows, but only 10"),
    ],
)
def test_tell_refuses_bad_labels(trainer, x, y, message):
    with pytest.raises(ValueError, match=message):
        trainer.tell(trainer.start(), x, y)


def test_a_smaller_budget_cannot_take_a_state_over(trainer):
    other = tal.Trainer(CUBIC, tal.Passive(), scipy.stats.beta(2, 3), 29)
    with pytest.raises(ValueError, match="budget=30"):
        other.ask(trainer.start())


def test_a_state_with_another_models_estimates_is_refused_before_any_label_is_bought(trainer):
    state = trainer.start()
    state = trainer.tell(state, trainer.ask(state), cubic(trainer.ask(state)))
    line = tal.Model(tal.Polynomial(1), tal.Gaussian())
    other = tal.Trainer(line, tal.Passive(), scipy.stats.beta(2, 3), 30)
    with pytest.raises(ValueError, match=r"parameters=4.*parameters=2.*state\.x, state\.y"):
        other.run(lambda x: 1 / 0, state=state)


def test_a_run_leaves_the_module_and_the_global_random_state_alone():
    module = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1))
    before = {name: value.clone() for name, value in module.state_dict().items()}
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1]  # noqa: NPY002
    model = tal.Model(module, tal.Gaussian(sd=0.1), prior_sd=3)
    population = torch.distributions.Beta(2.0, 3.0)
    tal.Trainer(model, tal.ALA(UNIT_BINS, 10), population, 20).run(torch.tanh)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert (np.random.get_state()[1] == numpy_state).all()  # noqa: NPY002


def test_the_default_strategy_is_auto():
    assert tal.Trainer(CUBIC, population=[0.1, 0.5, 0.9], budget=5).strategy == tal.Auto()
    with pytest.raises(TypeError, match="population is missing"):
        tal.Trainer(CUBIC, budget=5)
    with pytest.raises(TypeError, match="second argument is the strategy"):
        tal.Trainer(CUBIC, tal.Box(0, 1), 40)


@pytest.mark.parametrize(
    "ranges",
    [{"m": (1, 10), "k": (5, 50)}, [(1, 10), (5, 50)], torch.tensor([[1.0, 5], [10, 50]])],
)
def test_ranges_are_not_taken_for_two_rows(ranges):
    model = tal.Model(nn.Linear(2, 1), tal.Gaussian())
    with pytest.raises(ValueError, match="Box"):
        tal.Trainer(model, population=ranges, budget=5)
    trainer = tal.Trainer(model, tal.Passive(), tal.Points([[1, 5], [10, 50]]), 5)
    assert set(trainer.ask(trainer.start())[:, 0].tolist()) <= {1, 10}


def test_a_network_that_is_too_large_for_its_budget_is_told_so():
    network = nn.Sequential(nn.Linear(2, 100_000), nn.Tanh(), nn.Linear(100_000, 1))
    with pytest.raises(ValueError, match="1,000 responses and 400,001 parameters"):
        tal.Trainer(tal.Model(network, tal.Gaussian()), None, tal.Box([0, 0], [1, 1]), 1000)


@pytest.mark.parametrize("rounds", [1, 3])
def test_an_exact_plan_is_run_as_it_stands(rounds):
    plan = tal.exact_design(CUBIC, tal.Points(np.linspace(0, 1, 11)), n=6)
    result = tal.Trainer(CUBIC, tal.Fixed(plan), scipy.stats.beta(2, 3), 6 * rounds).run(cubic)
    assert sorted(result.x.tolist()) == sorted(plan.points.tolist() * rounds)


def test_the_start_need_not_be_in_the_units_of_the_labels():
    curve = tal.Formula("y ~ a * exp(-k * x) + c", {"a": 1, "k": 1, "c": 1})
    model = tal.Model(curve, tal.Gaussian(sd=30))
    trainer = tal.Trainer(model, tal.Passive(), scipy.stats.uniform(0, 5), 100)
    risk = tal.risk(trainer, lambda x: 500 * torch.exp(-x) + 1000, 100)
    assert 200 * risk.mean == pytest.approx(3, abs=1)  # three parameters


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda arrivals: arrivals, "returned a Tensor; return Plan"),
        (lambda arrivals: tal.Plan(arrivals[:, :0]), "m from 1 to the 10 labels"),
        (lambda arrivals: tal.Plan(arrivals[:, :7]), "m from 1 to the 3 labels"),
        (lambda arrivals: tal.Plan(arrivals[..., 0]), r"shape \(2, 10\); return \(2, m, 1\)"),
    ],
)
def test_a_users_strategy_is_held_to_the_shape_and_the_budget(plan, message):
    class Own(tal.Strategy):
        def plan(self, setting, batch):
            return plan(batch.arrivals)

    line = tal.Model(tal.Polynomial(1), tal.Gaussian(sd=1.0))
    with pytest.raises((TypeError, ValueError), match=message):
        tal.risk(tal.Trainer(line, Own(), scipy.stats.norm(), 10), torch.sin, 2)


def test_a_likelihood_that_only_fit_can_settle_is_refused_before_any_label():
    model = tal.Model(tal.Polynomial(1), tal.Gaussian(power="auto"))
    with pytest.raises(ValueError, match="give the power as a number"):
        tal.Trainer(model, tal.Passive(), tal.Box(1, 2), budget=10)
