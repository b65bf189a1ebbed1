"""The two examples of the paper's section 4."""

from collections.abc import Callable

import scipy.stats
import torch
from torch import Tensor

import torchal as tal

Truth = Callable[[Tensor], Tensor]

CUBIC_SD = 0.3


def cubic_model(device: str = "cpu", sd: float = CUBIC_SD) -> tal.Model:
    return tal.Model(tal.Polynomial(degree=3).to(device), tal.Gaussian(sd=sd))


CUBIC = cubic_model()
UNIT_BINS = tal.Bins(0, 1, count=5)
D_OPTIMAL = tal.Design([0, (5 - 5**0.5) / 10, (5 + 5**0.5) / 10, 1])

HIDDEN = 3
PERCEPTRON_SD = 0.1
PERCEPTRON_BINS = tal.Bins(-1, 1, count=5)
# The paper's density, proportional to u^2 (1 - u)^3, is Beta(3, 4).
PERCEPTRON_POPULATION = scipy.stats.beta(3, 4, loc=-1, scale=2)


def cubic(x: Tensor) -> Tensor:
    """Eq. 4.3."""
    return 3 * x * (2 * x - 1) * (5 * x - 4)


def perceptron(x: Tensor) -> Tensor:
    """Eq. 4.2."""
    return 2 * torch.sigmoid(5 * x) + 5 * torch.sigmoid(-x - 2) - 1.5 * torch.sigmoid(3 * x - 1)


def perceptron_model(
    prior_sd: float | None = None, hidden: int = HIDDEN, sd: float = PERCEPTRON_SD
) -> tal.Model:
    return tal.Model(tal.SigmoidPerceptron(hidden), tal.Gaussian(sd=sd), prior_sd)


def true_perceptron() -> tal.Model:
    """The model at eq. 4.2's parameters: for asymptotic values, never as the start of a fit."""
    model = perceptron_model()
    values = {"amplitude": [2, 5, -1.5], "weight": [[5], [-1], [3]], "bias": [0, -2, -1]}
    model.module.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    return model


def perceptron_limits(device: str = "cpu") -> tal.Asymptotics:
    model = true_perceptron()
    model.module.to(device)
    return tal.Asymptotics(model, PERCEPTRON_BINS, PERCEPTRON_POPULATION)
