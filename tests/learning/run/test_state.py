"""Labels in hand, batches, a larger budget, and stopping at an accuracy."""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from torch import nn

import torchal as tal
from experiments.paper.problems import CUBIC, D_OPTIMAL, UNIT_BINS, cubic

BETA = scipy.stats.beta(2, 3)
GRID = torch.tensor(BETA.ppf((np.arange(2000) + 0.5) / 2000))
STRATEGIES = {
    "auto": tal.Auto(),
    "passive": tal.Passive(),
    "space-filling": tal.SpaceFilling(),
    "fixed": tal.Fixed(D_OPTIMAL),
    "ala": tal.ALA(UNIT_BINS),
    "ala2": tal.ALA2(UNIT_BINS),
    "sequential": tal.Sequential(tal.Box(0, 1), tal.IOptimal(), batch=5),
}
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


class Bench:
    """A noisy oracle that notes how many rows it is asked for."""

    def __init__(self, truth=cubic, sd=0.3, seed=0):
        self.truth, self.sd, self.sizes = truth, sd, []
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, x):
        self.sizes.append(len(x))
        return self.truth(x) + self.sd * torch.randn(x.shape, generator=self.generator)


@every_strategy
@pytest.mark.parametrize("count", [1, 50])
def test_given_labels_are_fitted_and_not_charged(strategy, count):
    x, bench = torch.linspace(0.1, 0.5, count, dtype=torch.float64), Bench(sd=0)
    result = tal.Trainer(CUBIC, strategy, BETA, 20).run(bench, given=(x, cubic(x)))
    assert sum(bench.sizes) == 20
    assert torch.equal(result.fit.x[:count, 0], x)
    assert result.fit.parameters["coefficients"].tolist() == pytest.approx(
        [0, 12, -39, 30], abs=1e-6
    )


@pytest.mark.parametrize("name", ["auto", "ala", "sequential"])
def test_new_labels_go_where_the_given_ones_are_not(name):
    x = torch.linspace(0, 0.4, 200, dtype=torch.float64)
    result = tal.Trainer(CUBIC, STRATEGIES[name], BETA, 40).run(Bench(), given=(x, cubic(x)))
    assert (result.x[200:] > 0.4).double().mean() > 0.75  # against 0.48 of the population


@pytest.mark.parametrize("span", [(0.5, 0.9), (0.7, 3)], ids=["lopsided", "beyond"])
def test_auto_weights_given_labels_back_to_the_population(span):
    def truth(x):
        return 3 * x**2

    x, line = torch.linspace(*span, 150), tal.Model(tal.Polynomial(1), tal.Gaussian())
    result = tal.Trainer(line, None, BETA, 60).run(Bench(truth, 0.02), given=(x, truth(x)))
    best = np.polyfit(GRID, truth(GRID), 1)[::-1]
    assert result.fit.parameters["coefficients"].tolist() == pytest.approx(best, abs=0.08)
    assert abs(np.polyfit(result.x[:, 0], result.y, 1)[0] - best[1]) > 0.2


def test_given_tables_are_matched_by_name():
    pool = pd.DataFrame(np.random.default_rng(0).random((50, 2)), columns=["a", "b"])
    trainer = tal.Trainer(tal.Model(nn.Linear(2, 1), tal.Gaussian()), None, pool, 10)
    state = trainer.start(given=(pool[["b", "a"]], pool["a"]))
    assert state.x.tolist() == pool.to_numpy().tolist()
    with pytest.raises(ValueError, match="index"):
        trainer.start(given=(pool, pool["a"].sort_values()))


@every_strategy
def test_a_batch_size_splits_the_asks_and_changes_nothing_else(strategy):
    bench = Bench(sd=0)
    split = tal.Trainer(CUBIC, strategy, BETA, 30, batch=4).run(bench)
    assert max(bench.sizes) == 4
    assert torch.equal(split.x, tal.Trainer(CUBIC, strategy, BETA, 30).run(Bench(sd=0)).x)


@every_strategy
@pytest.mark.parametrize("told", [12, 30], ids=["midway", "finished"])
def test_a_larger_budget_takes_a_run_over(strategy, told):
    first, bench = tal.Trainer(CUBIC, strategy, BETA, 30, batch=1), Bench()
    state = first.start()
    while state.spent < told:
        state = first.tell(state, x := first.ask(state), cubic(x))
    result = tal.Trainer(CUBIC, strategy, BETA, 45).run(bench, state=state)
    assert sum(bench.sizes) == 45 - told
    assert torch.equal(result.x[:told], state.x)
    assert state.done or torch.equal(result.x[told], first.ask(state)[0])
    if isinstance(strategy, tal.Passive | tal.SpaceFilling):
        assert len(result.x.unique()) == 45


@pytest.mark.parametrize("name", ["auto", "passive"])
def test_until_stops_at_about_the_accuracy_asked_for(name):
    model = tal.Model(tal.Polynomial(3), tal.Gaussian())
    trainer = tal.Trainer(model, STRATEGIES[name], BETA, 1000, until=0.06)
    results = [trainer.run(Bench(seed=seed), seed) for seed in range(20)]
    errors = torch.stack([result.fit.predict(GRID) - cubic(GRID) for result in results])
    assert 0.035 < errors.square().mean().sqrt() < 0.07
    # Four parameters and an sd of 0.3 need 4 (0.3 / 0.06)^2 = 100 random labels.
    assert 70 < np.median([len(result.y) for result in results]) < 220
    assert all(result.error <= 0.06 or len(result.y) == 1000 for result in results)


def test_until_does_not_trust_the_bands_of_a_model_that_is_contradicted():
    line = tal.Model(tal.Polynomial(1), tal.Gaussian())
    result = tal.Trainer(line, tal.Passive(), BETA, 200, until=0.1).run(Bench(sd=0.05))
    assert len(result.y) == 200
    assert result.error == float("inf")


def test_a_stricter_until_goes_on_from_a_run_that_stopped():
    loose, bench = tal.Trainer(CUBIC, tal.Passive(), BETA, 500, until=0.2), Bench()
    state = loose.start()
    while not state.done:
        state = loose.tell(state, x := loose.ask(state), bench(x))
    strict = tal.Trainer(CUBIC, tal.Passive(), BETA, 500, until=0.08).run(bench, state=state)
    assert state.spent < 40 < len(strict.y) < 150
    with pytest.raises(ValueError, match="cannot be simulated"):
        tal.risk(loose, cubic, 3)


def test_the_progress_bar_counts_labels(capsys):
    trainer = tal.Trainer(CUBIC, None, tal.Box(0, 1), 20)
    trainer.run(cubic)
    assert capsys.readouterr().err == ""
    trainer.run(cubic, progress=True)
    assert "0/20" in capsys.readouterr().err


def test_space_filling_passes_over_given_rows():
    pool = torch.arange(40.0)
    trainer = tal.Trainer(CUBIC, tal.SpaceFilling(), pool, 20)
    assert trainer.ask(trainer.start(given=(pool[:20], pool[:20]))).unique().tolist() == [
        *range(20, 40)
    ]


def test_an_exit_keeps_the_labels():
    calls = []

    def quitting(x):
        calls.append(x)
        return cubic(x) if len(calls) == 1 else sys.exit()

    with pytest.raises(SystemExit) as caught:
        tal.Trainer(CUBIC, None, BETA, 20, batch=3).run(quitting)
    assert torch.equal(caught.value.state.x, calls[0])


def test_space_filling_puts_one_label_in_each_stratum():
    x = tal.Trainer(CUBIC, tal.SpaceFilling(), BETA, 32).run(cubic).x
    assert sorted((32 * BETA.cdf(x[:, 0])).astype(int)) == list(range(32))


@pytest.mark.parametrize(
    "make",
    [lambda points: tal.Sequential(points, tal.DOptimal()), tal.Auto],
    ids=["sequential", "auto"],
)
def test_two_strategies_in_one_run_keep_to_their_own_spaces(make):
    early, late = make(tal.Points([0, 0.1, 0.2])), make(tal.Points([0.8, 0.9, 1]))

    class Relay(tal.Strategy):
        def plan(self, setting, batch):
            plan = (early if batch.labels < 4 else late).plan(setting, batch)
            return plan._replace(inputs=plan.inputs[:, :1])

    x = tal.Trainer(tal.Model(tal.Polynomial(1), tal.Gaussian(1)), Relay(), BETA, 10).run(cubic).x
    assert x[:4].max() <= 0.2
    assert x[4:].min() >= 0.8


def test_a_users_strategy_can_keep_a_memory():
    @dataclass(frozen=True)
    class Turn(tal.Look):
        number: int

    class Counting(tal.Strategy):
        def plan(self, setting, batch):
            if batch.labels == 0:
                return tal.Plan(batch.arrivals[:, :5])
            turn = Turn(
                batch.labels, setting.fit(batch), batch.looks[-1].number + 1 if batch.looks else 1
            )
            return tal.Plan(0 * batch.arrivals[:, :1] + turn.number / 10, turn)

    result = tal.Trainer(CUBIC, Counting(), BETA, 8).run(cubic)
    assert result.x[5:, 0].tolist() == [0.1, 0.2, 0.3]
    assert [stage.labels for stage in result.stages] == [5, 6, 7]


def test_a_coarse_space_speaks_only_for_the_settings_that_it_reaches():
    def wavy(x):
        return cubic(x) + 0.3 * torch.sin(4 * torch.pi * x)

    levels = np.linspace(0, 1, 5)
    result = tal.Trainer(CUBIC, tal.Auto(tal.Points(levels)), BETA, 400).run(Bench(wavy))
    assert "only for the settings" in repr(result)
    assert "only for the settings" in result.fit.message
    shares = np.diff(BETA.cdf([0, 0.125, 0.375, 0.625, 0.875, 1]))
    assert result.reached.weights.tolist() == pytest.approx(shares, abs=0.01)
    fine = tal.Trainer(CUBIC, tal.Auto(tal.Box(0, 1)), BETA, 40).run(Bench(wavy))
    assert fine.reached is None
    assert "settings" not in fine.fit.message


@pytest.mark.parametrize("name", ["auto", "sequential", "ala"])
def test_inputs_too_far_from_zero_are_refused_before_any_label(name):
    start = 1.7e12
    space, times = tal.Bins(start, start + 100, 5), scipy.stats.uniform(start, 100)
    strategy = {"auto": tal.Auto(), "sequential": tal.Sequential(space, tal.DOptimal())}
    with pytest.raises(tal.OffsetError, match="Subtract a constant"):
        tal.Trainer(CUBIC, strategy.get(name, tal.ALA(space)), times, 30)


def test_fit_and_trainer_give_one_verdict_on_a_saddle():
    model = tal.Model(tal.Formula("y ~ a*b*x", {"a": 0, "b": 0}), tal.Gaussian())
    with pytest.warns(tal.ConvergenceWarning):
        result = tal.Trainer(model, tal.Passive(), BETA, 10, restarts=0).run(lambda x: 2 * x)
    with pytest.warns(tal.ConvergenceWarning):
        assert result.fit.message == tal.fit(model, result.x, result.y, restarts=0).message
