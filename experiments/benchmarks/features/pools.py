"""64 picks after 64 labelled rows, beside the faster of bmdal_reg's two best methods."""

from functools import partial

import torch
from torch import Tensor, nn

import torchal as tal
from experiments.benchmarks.features.feature import Feature, Jobs, Random
from experiments.pools.networks import perceptron
from experiments.pools.pickers import PICKERS

PICKS = 64


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.recurrent, self.head = nn.GRU(6, 32, batch_first=True), nn.Linear(32, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.recurrent(x)[0][:, -1])


def picks(model: tal.Model, rows: int, *shape: int, peer: bool = True) -> Jobs:
    pool, given = torch.randn(rows, *shape), torch.randn(PICKS, *shape)

    def pick(tool: str) -> None:
        PICKERS[tool](model, pool, given, PICKS, 0)

    tools = ["torchal", "bmdal_reg LCMD"] if peer else ["torchal"]
    return {tool: partial(pick, tool) for tool in tools}


def tabular(rows: int, random: Random) -> Jobs:
    return picks(tal.Model(perceptron(30, 200, 1), tal.Gaussian()), rows, 30)


def images(rows: int, random: Random) -> Jobs:
    """The peer sums the outputs, and leaves out the convolutions."""
    network = nn.Sequential(
        *(nn.Conv2d(3, 12, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(12, 24, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(600, 64), nn.ReLU(), nn.Linear(64, 6)),
    )
    return picks(tal.Model(network, tal.Categorical()), rows, 3, 16, 16)


def sequences(rows: int, random: Random) -> Jobs:
    return picks(tal.Model(Reader(), tal.Categorical()), rows, 12, 6, peer=False)


FEATURES = [
    Feature("`select`, a 30-200-200-1 network", "rows", (1000, 200_000), tabular),
    Feature("`select`, convolutions", "rows", (1000, 50_000), images),
    Feature("`select`, a GRU", "rows", (300, 10_000), sequences),
]
