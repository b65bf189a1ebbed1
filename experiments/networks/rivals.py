"""What a careful user would do without torchal. Each standardises its data, and returns its
outputs for the task's test inputs."""

import copy
import math
import warnings

import numpy as np
import torch
from numpy import ndarray
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel
from torch import nn

from experiments.networks.tasks import Task

ADAM_STEPS = 1500
_ROUNDS, _CANDIDATES = 4, 512


def adam(task: Task, network: nn.Module, budget: int) -> ndarray:
    """Full-batch Adam on Sobol points, with a cosine schedule and a little weight decay."""
    x, network = task.even(budget, 0), copy.deepcopy(network)
    y = task.oracle(x)
    mean, sd = (0, 1) if task.has_classes else (y.mean(0), y.std(0))
    inputs = torch.tensor(_unit(task, x)).float()
    targets = torch.tensor(y) if task.has_classes else torch.tensor((y - mean) / sd).float()
    loss = nn.CrossEntropyLoss() if task.has_classes else nn.MSELoss()
    optimiser = torch.optim.Adam(network.parameters(), weight_decay=1e-4, fused=True)
    for step in range(ADAM_STEPS):
        optimiser.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / ADAM_STEPS))
        optimiser.zero_grad()
        loss(network(inputs), targets).backward()
        optimiser.step()
    return network(torch.tensor(_unit(task, task.test_x)).float()).detach().numpy() * sd + mean


def gaussian_process(task: Task, budget: int) -> ndarray:
    x = task.even(budget, 0)
    return _likeliest(_unit(task, x), task.oracle(x)).predict(_unit(task, task.test_x))


def active_gaussian_process(task: Task, budget: int) -> ndarray:
    """A third of the labels on Sobol points, the rest in rounds of least integrated variance."""
    x = task.even(budget // 3, 0)
    y = task.oracle(x)
    for round_ in range(_ROUNDS):
        process, offered = _likeliest(_unit(task, x), y), task.even(_CANDIDATES, 1 + round_)
        signal, noise = process.kernel_.k1, process.kernel_.k2.noise_level
        seen = np.linalg.solve(process.L_, signal(process.X_train_, _unit(task, offered)))
        covariance = signal(_unit(task, offered)) - seen.T @ seen
        picks = []
        for _ in range((budget - len(x)) // (_ROUNDS - round_)):
            variances = covariance.diagonal().clip(0) + noise
            picks.append(best := ((covariance**2).sum(0) / variances).argmax())
            covariance = covariance - np.outer(covariance[best], covariance[best]) / variances[best]
        x, y = np.vstack([x, offered[picks]]), np.vstack([y, task.oracle(offered[picks])])
    return _likeliest(_unit(task, x), y).predict(_unit(task, task.test_x))


def _likeliest(x: ndarray, y: ndarray) -> GaussianProcessRegressor:
    """The better of an RBF and a Matern 5/2 kernel, each with a length for every input."""
    lengths = np.full(x.shape[1], 1.5), (2e-2, 2e3)
    kernels = [
        ConstantKernel(1.0, (1e-2, 1e4)) * shape + WhiteKernel(1e-2, (1e-8, 1))
        for shape in (RBF(*lengths), Matern(*lengths, nu=2.5))
    ]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fits = [GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y) for kernel in kernels]
    return max(fits, key=lambda process: process.log_marginal_likelihood_value_)


def _unit(task: Task, x: ndarray) -> ndarray:
    """Inputs on [-1, 1]."""
    low, high = task.test_x.min(0), task.test_x.max(0)
    return (2 * x - low - high) / np.where(high > low, high - low, 1)
