"""Every public call gives on a second device what it gives on the CPU, and leaves it there."""

import threading

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, TensorDataset

import torchal as tal
from experiments.paper.problems import UNIT_BINS, cubic
from torchal.models.population import as_population
from torchal.numerics.linalg import gram_root
from torchal.numerics.streams import Streams

CPU = torch.device("cpu")
BETA = scipy.stats.beta(2, 3)


@pytest.fixture
def agree(device):
    """Compares `job(device)` with `job(cpu)`, whose tensors must be on `home` if that is given."""

    def compare(job, home=device, rtol=1e-5):
        found = job(device)
        assert {leaf.device for leaf in tree_leaves(found) if torch.is_tensor(leaf)} <= {home}
        found = tree_map(lambda leaf: leaf.cpu() if torch.is_tensor(leaf) else leaf, found)
        torch.testing.assert_close(found, job(CPU), rtol=rtol, atol=1e-7, equal_nan=True)

    return compare


def uniform(*shape, device, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).random(shape)).to(device)


def linear(inputs, outputs, device):
    module = nn.Linear(inputs, outputs)
    nn.utils.vector_to_parameters(
        uniform((inputs + 1) * outputs, device=CPU).float(), module.parameters()
    )
    return module.to(device)


def axes(*shape):
    return pytest.importorskip("matplotlib.figure").Figure().subplots(*shape)


def line(device, **settings):
    return tal.Model(tal.Polynomial(1).to(device), tal.Gaussian(sd=0.3), **settings)


def saturation(device):
    return tal.Model(tal.MichaelisMenten(Vm=1, K=0.3).to(device), tal.Gaussian(sd=0.05))


def everything_about(fit, x):
    assert fit.converged
    assert fit.names[0] in fit.summary()
    return [
        *(fit.parameters, fit.stderr, fit.covariance, fit.intervals(), fit.deviance),
        *(fit.derive(fit.names[0]), fit.predict(x), fit.band(x), fit.residuals, fit.outliers()),
        *(fit.lack_of_fit().p_value, fit.x, fit.y, fit.used, tal.fisher(fit.model, x)),
    ]


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (tal.Gaussian(), 1),
        (tal.Gaussian(sd=(0.1, 0.3)), 2),
        (tal.Gaussian(power=1, floor=0.1), 1),
        (tal.Bernoulli(link="probit"), 1),
        (tal.Binomial(500, link="cloglog"), 1),
        (tal.Poisson(), 1),
        (tal.Categorical(), 3),
    ],
    ids=repr,
)
def test_a_fit_under_each_likelihood(agree, likelihood, outputs):
    x, draws = uniform(60, 2, device=CPU), uniform(60, outputs, device=CPU, seed=1)
    truth = linear(2, outputs, CPU).double()(x).detach()
    noise = tal.Gaussian(sd=0.1) if likelihood.estimates_dispersion else likelihood

    def job(device):
        y = noise.decode(noise.sample(truth.to(device), draws.to(device)))
        fit = tal.fit(tal.Model(linear(2, outputs, device), likelihood), x.to(device), y)
        return everything_about(fit, x[:3])

    agree(job)


def test_a_weighted_fit_of_a_curve_and_its_plot(agree):
    def job(device):
        x = 2 * uniform(30, device=device)
        y = x / (0.5 + x) + uniform(30, device=device, seed=1) / 10
        model = tal.Model(tal.MichaelisMenten().to(device), tal.Gaussian(), bounds={"Vm": (0, 9)})
        fit = tal.fit(model, x, y, weights=(4 * x).floor(), errors="sandwich")
        panels = axes(2)
        curve, _ = tal.plot.fit(fit, panels)
        drawn = curve.lines[0].get_ydata().tolist()
        return everything_about(fit, x), fit.sample(3), fit.band(x, kind="observation"), drawn

    agree(job)


def test_many_fits(agree, monkeypatch):
    monkeypatch.setattr("torchal.estimation.many.search._FEW", 100)

    def job(device):
        x = 2 * uniform(12, device=device)
        y = x / (0.5 + x) + uniform(130, 12, device=device, seed=1) / 10
        y[3, 4], y[5] = torch.nan, torch.nan
        with pytest.warns(tal.ConvergenceWarning, match="1 of 130"):
            fits = tal.fit_many(saturation(device), x, y)
        ragged = tal.fit_many(saturation(device), [x, x[:5]], [y[0], y[1, :5]])
        return fits.parameters, fits.stderr, fits.predict(x), fits[3].y, ragged.covariance

    agree(job)


def test_a_design_whose_options_are_on_the_device_and_its_plots(agree):
    def job(device):
        model, x = saturation(device), uniform(12, device=device)
        design = tal.optimal_design(
            model, tal.Points(x), tal.IOptimal(x[:5]), given=x[:2], cost=1 + x, budget=9
        )
        aim = tal.COptimal(x[:2])
        plan = tal.exact_design(model, tal.Points(x), aim, 3, repeats=False, effort=0.05)
        mine = tal.score(model, tal.Design(x[:3], x[3:6]), tal.Box(x.min(), x.max()), n=4)
        for plot, drawn in ("sensitivity", axes()), ("prediction_variance", axes()):
            assert getattr(tal.plot, plot)(mine, drawn).lines
        return [
            (each.value, each.stderr, each.sensitivity(x), each.prediction_variance(x))
            for each in (design, plan, mine)
        ], (design.points, design.weights, mine.stderr_of("K"), mine.efficiency)

    agree(job, rtol=1e-4)


def test_a_pool_of_any_kind(agree):
    def job(device):
        model = tal.Model(linear(3, 2, device), tal.Poisson(), prior_sd=2)
        pool = uniform(40, 3, device=device)
        picked = [
            tal.select(model, pool, 3, exclude=pool[:, 0] > 0.8, target=[BETA] * 3, width=4),
            tal.select(model, DataLoader(TensorDataset(pool), 16), 3, criterion=tal.DOptimal()),
            tal.select(model, pool.cpu().numpy(), 3, given=pool[:2], criterion=tal.AOptimal()),
        ]
        return [(each.indices, each.gains) for each in picked]

    agree(job, home=CPU, rtol=1e-4)


POPULATIONS = {
    "list": lambda device: [BETA],
    "rows": lambda device: uniform(50, device=device),
    "torch": lambda device: torch.distributions.Uniform(*torch.tensor([0.0, 1.0]).unbind()),
}


@pytest.mark.parametrize("population", POPULATIONS.values(), ids=POPULATIONS)
def test_a_run_on_each_population(agree, population):
    def job(device):
        trainer = tal.Trainer(line(device), tal.ALA(UNIT_BINS, 6), population(device), 12)
        state = trainer.start(seed=1)
        while not state.done:
            x = trainer.ask(state)
            state = trainer.tell(state, x.tolist(), cubic(x).cpu().numpy())
        result = trainer.result(state)
        assert repr(result)
        return result.x, result.y, result.fit.stderr, result.stages[0].weights

    agree(job)


def test_risk_of_a_replay_and_of_a_module(agree):
    def job(device):
        x = (5 * uniform(40, device=device)).floor() / 4
        replay = tal.Replay(x, cubic(x) + uniform(40, device=device, seed=1))
        trainer = tal.Trainer(line(CPU), tal.ALA(tal.Points(replay.levels), 8), replay.x, 16)
        replayed = tal.risk(trainer, oracle=replay.oracle, loss=replay.loss, device=device)
        known = tal.risk(trainer, saturation(CPU).module, 70, device=device)
        averaged = tal.conditional_risk(trainer, 70, device=device)
        return replayed.losses, known.losses, known.excess, averaged.losses

    agree(job, home=CPU)


def test_the_theory_and_the_planning_calls(agree):
    def job(device):
        model = saturation(device)
        theory = tal.Asymptotics(model, UNIT_BINS, BETA)
        count = tal.labels_needed(line(device), UNIT_BINS, BETA, rmse=0.2, replicates=20)
        pilot = tal.best_pilot(line(device), UNIT_BINS, BETA, 30, pilots=[6, 20], replicates=20)
        return theory.weights, theory.alpha, theory.risk(500, 40), count.active, pilot

    agree(job, rtol=1e-4)


def test_a_tall_batch_of_deficient_factors_gets_its_roots(agree):
    def job(device):
        root = gram_root(uniform(2, 600_000, 1, device=device).expand(-1, -1, 2))
        return root.mT @ root

    agree(job)


class LargestResult(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def curve(device):
    return tal.Model(tal.Polynomial(9).to(device), tal.Gaussian(sd=1))


LONG_JOBS = {
    "fisher": lambda device: tal.fisher(curve(device), uniform(50_000, device=device)),
    "fit": lambda device: tal.fit(curve(device), *uniform(2, 50_000, device=device)).deviance,
    "risk": lambda device: (
        tal.risk(tal.Trainer(line(device), tal.Passive(), BETA, 500), cubic, 500).losses
    ),
}


@pytest.mark.parametrize("job", LONG_JOBS.values(), ids=LONG_JOBS)
def test_chunks_follow_the_devices_free_memory(device, job, monkeypatch):
    gauges = torch.get_device_module(device)
    monkeypatch.setattr(gauges, "memory_reserved", gauges.memory_allocated)
    outcomes = []
    for free in (2**30, 2**25):
        monkeypatch.setattr(gauges, "mem_get_info", lambda device, free=free: (free, free))
        with LargestResult() as largest:
            outcomes.append((job(device), largest))
    (whole, roomy), (pieced, tight) = outcomes
    assert tight.size < roomy.size / 3
    torch.testing.assert_close(pieced, whole)


@pytest.mark.parametrize("population", POPULATIONS.values(), ids=POPULATIONS)
def test_draws_made_by_several_threads_are_those_of_one(device, population, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    threaded, plain = (Streams(3, range(50, 3000), place) for place in (device, CPU))
    sample, threads = as_population(population(device)).sample, set()

    def sampler(generator, count):
        threads.add(threading.current_thread())
        return sample(generator, 100 * count).reshape(count, 100)

    drawn = threaded.draw("inputs", sampler)
    assert threading.current_thread() not in threads
    assert drawn.cpu().equal(plain.draw("inputs", sampler))
    assert threaded.uniform("noise", 7).cpu().equal(plain.uniform("noise", 7))


LEAKS = {
    "a host operand": lambda x: x + torch.ones(3),
    "a host operand in a join": lambda x: torch.cat([x, torch.ones(3)]),
    "a host result": lambda x: torch.zeros(()).add_(x[0]),
    "a host table": lambda x: torch.ones(3)[x.long()],
    "a host index to gather": lambda x: x.gather(0, torch.tensor([0])),
    "a host operand under vmap": lambda x: torch.vmap(lambda one: one * torch.ones(2))(x),
    "a host generator": lambda x: x.normal_(generator=torch.Generator()),
    "NumPy": np.asarray,
    "an integer product": lambda x: x.long()[None] @ x.long()[:, None],
}


@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
def test_the_device_refuses_what_the_cpu_accepts(device, leak):
    leak(torch.ones(3))
    with pytest.raises((RuntimeError, TypeError), match=r"cpu|numpy|not implemented"):
        leak(torch.ones(3, device=device))
