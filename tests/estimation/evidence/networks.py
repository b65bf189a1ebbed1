"""A small problem in natural units, and networks for it."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn

import torchal as tal

LOW, HIGH = np.array([9e4, 1e-6, 1.7e9]), np.array([1.1e5, 9e-6, 1.7e9 + 3600])
BOX = tal.Box(LOW, HIGH)
LEVEL, SIZE = 3e5, 2e3


def natural(unit):
    return torch.tensor(LOW + HIGH) / 2 + unit * torch.tensor(HIGH - LOW) / 2


def smooth(unit):
    """Its sd is about 1, and its third input has no effect."""
    return torch.sin(2 * unit[:, 0]) + unit[:, 0] * unit[:, 1] + unit[:, 1]


def truth(x):
    return LEVEL + SIZE * smooth((2 * x - torch.tensor(LOW + HIGH)) / torch.tensor(HIGH - LOW))


def draws(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape))


def unit_rows(count, seed=0):
    return torch.tensor(np.random.default_rng(seed).uniform(-1, 1, (count, 3)))


TEST = natural(unit_rows(500, seed=9))


def noisy(x):
    return truth(x) + 0.05 * SIZE * draws(len(x), seed=int(x.sum()))


def error(predict):
    return float((predict(TEST).flatten() - truth(TEST)).square().mean().sqrt()) / SIZE


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def perceptron(*hidden, outputs=1, activation=nn.Tanh, inputs=3):
    def build():
        sizes = pairwise([inputs, *hidden, outputs])
        return nn.Sequential(*[m for pair in sizes for m in (nn.Linear(*pair), activation())][:-1])

    return seeded(build)
