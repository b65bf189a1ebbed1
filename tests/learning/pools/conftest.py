import pytest
import torch
from torch import nn

import torchal as tal


class Blobs:
    """Three overlapping classes, and a quick training that keeps a record of its calls."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.y = torch.randint(3, (400,), generator=generator)
        self.x = 2 * torch.eye(4)[self.y] + torch.randn(400, 4, generator=generator)
        self.module = nn.Linear(4, 3)
        nn.init.zeros_(self.module.weight), nn.init.zeros_(self.module.bias)
        self.calls = []

    def train(self, module, x, y):
        self.calls.append((x, y))
        optimiser = torch.optim.SGD(module.parameters(), lr=0.3)
        for _ in range(15):
            optimiser.zero_grad()
            nn.functional.cross_entropy(module(x), y).backward()
            optimiser.step()
        return module

    def oracle(self, indices):
        return self.y[indices]

    def trainer(self, strategy=None, budget=60, rows=None, **options):
        pool = tal.Pool(self.x if rows is None else rows)
        options = {"batch": 20, "train": self.train} | options
        return tal.Trainer(
            tal.Model(self.module, tal.Categorical()), strategy, pool, budget, **options
        )

    def answer(self, trainer, state):
        asked = trainer.ask(state)
        return trainer.tell(state, asked, self.y[asked])


@pytest.fixture
def blobs():
    return Blobs()
