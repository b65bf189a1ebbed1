"""Learning a network from an oracle, and from a pool with the user's own training."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import torchal as tal
from experiments.benchmarks.features.feature import Feature, Jobs, Random
from experiments.pools.networks import perceptron

CUBE = tal.Box([-1] * 4, [1] * 4)


def surface(x: Tensor) -> Tensor:
    return (2 * x[:, 0]).sin() * x[:, 1] + x[:, 2].exp() + 0.3 * x[:, 3]


def labelled(x: Tensor) -> Tensor:
    return surface(x) + 0.05 * torch.randn(len(x))


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))


def error(outputs: Tensor, x: Tensor) -> float:
    return float((outputs.detach().flatten() - surface(x)).square().mean().sqrt())


def by_adam(module: nn.Module, x: Tensor, y: Tensor, steps: int) -> nn.Module:
    optimiser = torch.optim.Adam(module.parameters(), 0.01, weight_decay=1e-4, fused=True)
    for _ in range(steps):
        optimiser.zero_grad()
        (module(x)[:, 0] - y).square().mean().backward()
        optimiser.step()
    return module


def evidence(rows: int, random: Random) -> Jobs:
    """torchal fits an ensemble, and the peer one network for 1,500 steps."""
    x, unseen = (2 * torch.rand(count, 4) - 1 for count in (rows, 1000))
    y, model = labelled(x), tal.Model(network(), tal.Gaussian(), prior_sd="auto")
    return {
        "torchal": lambda: error(tal.fit(model, x, y).predict(unseen), unseen),
        "Adam": lambda: error(by_adam(network(), x, y, 1500)(unseen), unseen),
    }


def from_an_oracle(strategy: tal.Strategy, budget: int, random: Random) -> Jobs:
    trainer = tal.Trainer(tal.Model(network(), tal.Gaussian()), strategy, CUBE, budget)
    unseen = 2 * torch.rand(1000, 4) - 1
    return {"torchal": lambda: error(trainer.run(labelled).fit.predict(unseen), unseen)}


def from_a_pool(rows: int, random: Random) -> Jobs:
    """Four rounds of 50 labels, each with 50 steps of training."""
    pool = 2 * torch.rand(rows, 4) - 1
    model, y = tal.Model(perceptron(4, 64, 1), tal.Gaussian()), labelled(pool)

    def train(module: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
        return by_adam(module, x, y.flatten().float(), 50)

    def run() -> float:
        trainer = tal.Trainer(model, population=tal.Pool(pool), budget=200, batch=50, train=train)
        module = trainer.run(lambda indices: y[indices]).fit.model.module
        return error(module(pool[:1000]), pool[:1000])

    return {"torchal": run}


def first_labels(rows: int, random: Random) -> Jobs:
    """64 rows that cover a pool of embeddings. The peer only seeds its clusters."""
    pool = random.standard_normal((rows, 64), dtype=np.float32)
    model = tal.Model(nn.Linear(64, 10), tal.Categorical())

    def by_torchal() -> None:
        tal.cover(model, pool, 64)

    def by_sklearn() -> None:
        from sklearn.cluster import kmeans_plusplus

        kmeans_plusplus(pool, 64, random_state=0)

    return {"torchal": by_torchal, "k-means++": by_sklearn}


ERROR = "the rms error"
AUTO, EVEN = (partial(from_an_oracle, each) for each in (tal.Auto(), tal.SpaceFilling()))
FEATURES = [
    Feature('`fit`, a 4-32-1 network, `prior_sd="auto"`', "rows", (50, 500), evidence, ERROR),
    Feature("`Trainer.run`, that network, `Auto`", "labels", (40, 400), AUTO, ERROR),
    Feature("`Trainer.run`, that network, `SpaceFilling`", "labels", (40, 400), EVEN, ERROR),
    Feature("`Trainer.run` on a `Pool`", "rows", (1000, 100_000), from_a_pool, ERROR),
    Feature("`cover`", "rows", (1000, 100_000), first_labels),
]
