import pickle
from concurrent.futures import Executor, ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import torch

import torchal as tal
from experiments.paper.problems import CUBIC, UNIT_BINS, cubic

POPULATION = scipy.stats.beta(2, 3)


def passive(model, budget=40):
    return tal.Trainer(model, tal.Passive(), POPULATION, budget)


def test_a_constants_risk_is_one_over_twice_the_budget():
    model = tal.Model(tal.Polynomial(0), tal.Gaussian(sd=2))
    risk = tal.risk(passive(model), torch.ones_like, 4000)
    # Each loss is chi-squared with one degree of freedom, over 2T.
    assert risk.stderr == pytest.approx(2**0.5 / 80 / 4000**0.5, rel=0.1)
    assert risk.mean == pytest.approx(1 / 80, abs=4 * risk.stderr)


def test_more_replicates_extend_the_same_losses():
    few, many = (tal.risk(passive(CUBIC), cubic, count).losses for count in (70, 200))
    torch.testing.assert_close(few, many[:70])
    assert not torch.allclose(few, tal.risk(passive(CUBIC), cubic, 70, seed=1).losses)


def test_the_loss_with_an_estimated_sd_is_the_full_kl():
    trainer, noise = passive(tal.Model(tal.Polynomial(1), tal.Gaussian())), tal.Gaussian(sd=0.3)
    result = tal.simulate(trainer, cubic, noise=noise)
    line, (rss,), *_ = np.polyfit(result.x[:, 0], result.y, 1, full=True)
    variance = rss / 38

    def kl(x):
        squared = (np.polyval(line, x) - cubic(x)) ** 2 + 0.09
        return POPULATION.pdf(x) * (squared / variance - 1 + np.log(variance / 0.09)) / 2

    loss = tal.risk(trainer, cubic, 1, noise=noise).mean
    assert loss == pytest.approx(scipy.integrate.quad(kl, 0, 1)[0], rel=1e-8)


def test_excess_removes_what_no_fit_could():
    risk = tal.risk(passive(tal.Model(tal.Polynomial(0), tal.Gaussian(sd=0.5))), lambda x: x, 20)
    assert risk.mean - risk.excess == pytest.approx(POPULATION.var() / (2 * 0.25), rel=1e-8)


@pytest.mark.parametrize("trainable", [True, False])
def test_a_float32_module_can_be_the_truth(trainable):
    truth = torch.nn.Linear(1, 1).requires_grad_(trainable)
    by_module = tal.risk(passive(CUBIC), truth, 5).losses
    torch.testing.assert_close(by_module, tal.risk(passive(CUBIC), cubic, 5).losses)


def test_a_loss_may_use_numpy():
    def with_torch(predict):
        return predict([0.2, 0.7]).square().mean()

    def with_numpy(predict):
        return np.mean(predict([0.2, 0.7]).numpy() ** 2)

    first, second = (tal.risk(passive(CUBIC), cubic, 5, loss=f) for f in (with_torch, with_numpy))
    torch.testing.assert_close(first.losses, second.losses)


def test_the_truth_gets_a_bounded_number_of_rows():
    sizes = []
    tal.risk(passive(CUBIC, 100), lambda x: sizes.append(len(x)) or cubic(x), 500)
    assert sum(sizes) > 50_000 > 2 * max(sizes)


def test_a_loss_over_many_rows_is_not_taken_for_many_replicates_at_once():
    x, calls = torch.linspace(0, 1, 100_000), []
    tal.risk(passive(CUBIC), cubic, 8, loss=lambda predict: calls.append(1) or predict(x).mean())
    assert len(calls) >= 8


def test_a_built_in_function_can_be_the_oracle():
    risk = tal.risk(passive(CUBIC), oracle=torch.square, loss=lambda f: f([2.0]), replicates=2)
    assert risk.mean == pytest.approx(4)


def test_too_few_labels_have_infinite_conditional_risk():
    risk = tal.conditional_risk(passive(CUBIC, 3), 5)
    assert (risk.mean, risk.stderr, risk.failures) == (np.inf, np.inf, 5)


def test_arguments_of_the_wrong_kind_are_named():
    with pytest.raises(TypeError, match="trainer is a Model"):
        tal.risk(CUBIC, cubic)
    with pytest.raises(TypeError, match="truth is a Model"):
        tal.risk(passive(CUBIC), CUBIC)


def test_an_executor_gives_the_same_losses():
    trainer = tal.Trainer(CUBIC, tal.ALA2(UNIT_BINS), torch.distributions.Beta(2.0, 3.0), 40)
    with ThreadPoolExecutor(2) as threads:
        spread = tal.risk(trainer, cubic, 40, executor=threads, chunk_size=10)
    assert torch.equal(spread.losses, tal.risk(trainer, cubic, 40, chunk_size=10).losses)


def test_outcomes_cross_between_processes_as_plain_bytes():
    class Pipe(Executor):
        def map(self, task, chunks):
            # A tensor would come as shared memory, which holds a descriptor until it is freed.
            for message in (ForkingPickler.dumps(task(chunk)) for chunk in chunks):
                assert b"rebuild_storage" not in bytes(message)
                yield pickle.loads(message)

    piped = tal.risk(passive(CUBIC), cubic, 4, executor=Pipe(), chunk_size=2)
    assert torch.equal(piped.losses, tal.risk(passive(CUBIC), cubic, 4, chunk_size=2).losses)


@pytest.mark.parametrize("formula", ["y ~ q * b + p * a", "y ~ p * a + q * b", "y ~ q * b + 0 * p"])
def test_a_truths_inputs_are_matched_by_name(formula):
    model = tal.Model(tal.Formula("y ~ p * a + q * b", {"p": 0, "q": 0}), tal.Gaussian(sd=1e-6))
    trainer = tal.Trainer(model, tal.Passive(), [POPULATION, POPULATION], 10)
    fit = tal.simulate(trainer, tal.Formula(formula, {"p": 1, "q": 10})).fit
    assert fit.parameters["q"].item() == pytest.approx(10, abs=1e-3)


def test_a_truth_with_an_input_that_the_model_lacks_is_refused():
    model = tal.Model(tal.Formula("y ~ p * a + b", {"p": 0}), tal.Gaussian(sd=1))
    trainer = tal.Trainer(model, tal.Passive(), [POPULATION, POPULATION], 10)
    with pytest.raises(ValueError, match="no column named 'c'"):
        tal.simulate(trainer, tal.Formula("y ~ p * b + c", {"p": 1}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "pass either truth"),
        ({"oracle": cubic}, "both oracle and loss"),
        ({"truth": cubic, "replicates": 0}, "replicates=0"),
        ({"truth": cubic, "noise": tal.Gaussian()}, "pass the true likelihood"),
        ({"truth": cubic, "device": "cuda:99"}, "device='cuda:99' is not available"),
        ({"truth": lambda x: x.T}, r"truth\(x\) has shape \(1, "),
        ({"truth": lambda x: (x - 0.5).log()}, r"truth\(x\).* holds nan"),
        ({"truth": cubic, "loss": lambda predict: predict([0, 1])}, "return one number"),
        ({"oracle": lambda x: x * np.nan, "loss": lambda predict: 0}, "No replicate has a loss"),
    ],
)
def test_bad_arguments_name_the_remedy(arguments, message):
    with pytest.raises(ValueError, match=message):
        tal.risk(passive(CUBIC), **{"replicates": 3, **arguments})


def test_a_risk_is_pickled_whole_though_its_truth_is_a_lambda():
    line = tal.Model(tal.Polynomial(1), tal.Gaussian(sd=1.0))
    trainer = tal.Trainer(line, tal.Passive(), scipy.stats.norm(), 20)
    risk = tal.risk(trainer, lambda x: x**2, 10)
    loaded = pickle.loads(pickle.dumps(risk))
    assert torch.equal(loaded.losses, risk.losses)
    assert loaded.mean - loaded.excess == pytest.approx(1)  # half the variance of x^2


def test_conditional_risk_refuses_a_strategy_that_weights_its_fit():
    with pytest.raises(ValueError, match="Auto makes its own final fit"):
        tal.conditional_risk(tal.Trainer(CUBIC, tal.Auto(), scipy.stats.norm(), 50))
