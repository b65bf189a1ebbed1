"""Things to learn from a few labels, each in its own units, and a predictor's error on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray
from scipy.special import ndtr, softmax
from scipy.stats import qmc

import torchal as tal
from experiments.common import reference_data
from experiments.networks.simulators import Simulator

_TEST_ROWS = 2000


@dataclass(frozen=True)
class Task:
    population: Any
    oracle: Callable[[Any], ndarray]
    """One with noise gives other labels at each call."""
    even: Callable[[int, int], ndarray]
    """So many well-spread inputs, from a seed."""
    test_x: ndarray
    test_y: ndarray
    """(n, c): the true mean response or class probabilities, or a recorded label."""
    likelihood: tal.Likelihood

    @property
    def has_classes(self) -> bool:
        return self.likelihood == tal.Categorical()

    def error(self, outputs: Any) -> float:
        """The rms error in standard deviations; for classes, of the probabilities."""
        predicted = np.asarray(outputs).reshape(self.test_y.shape)
        predicted = softmax(predicted, axis=1) if self.has_classes else predicted
        return float(np.sqrt(np.mean(((predicted - self.test_y) / self.test_y.std(0)) ** 2)))


def simulated(simulator: Simulator, noise: float, seed: int, classes: int = 0) -> Task:
    """`noise` is a share of the sd. `classes` are equally common bands of the noisy output."""
    low, high = np.array(simulator.ranges, dtype=float).T
    generator = np.random.default_rng([seed, 1])
    test_x = np.random.default_rng(0).uniform(low, high, (_TEST_ROWS, len(low)))
    truth = simulator(test_x).reshape(_TEST_ROWS, -1)
    sd, cuts = noise * truth.std(0), np.quantile(truth, np.linspace(0, 1, classes + 1)[1:-1])

    def oracle(x: Any) -> ndarray:
        y = simulator(x).reshape(len(x), -1)
        y = y + sd * generator.standard_normal(y.shape)
        return np.digitize(y[:, 0], cuts) if classes else y

    def even(count: int, salt: int) -> ndarray:
        unit = qmc.Sobol(len(low), seed=1000 * seed + salt).random_base2(count.bit_length())
        return qmc.scale(unit[:count], low, high)

    if not classes:
        return Task(tal.Box(low, high), oracle, even, test_x, truth, tal.Gaussian())
    shares = np.diff(ndtr((cuts - truth) / sd), prepend=0, append=1)
    return Task(tal.Box(low, high), oracle, even, test_x, shares, tal.Categorical())


def recorded(name: str, seed: int) -> Task:
    """A public table whose last column is the label. Text columns become indicators."""
    table = pd.read_csv(reference_data("pools", f"{name}.csv")).dropna()
    y = table.pop(table.columns[-1]).to_numpy(float)[:, None]
    x = pd.get_dummies(table).to_numpy(float)
    test, pool = np.split(np.random.default_rng(seed).permutation(len(x)), [_TEST_ROWS])
    labels = {row.tobytes(): label for row, label in zip(x[pool], y[pool], strict=True)}

    def oracle(rows: Any) -> ndarray:
        return np.array([labels[row.tobytes()] for row in np.asarray(rows)])

    def even(count: int, salt: int) -> ndarray:
        return np.random.default_rng([seed, salt]).choice(x[pool], count, replace=False)

    return Task(x[pool], oracle, even, x[test], y[test], tal.Gaussian())
