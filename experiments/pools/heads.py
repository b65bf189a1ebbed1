"""scikit-learn's logistic regression on Banking77's sentence embeddings, well and badly set up."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import torchal as tal
from experiments.common import reference_data
from experiments.pools.tasks import Task

BATCH = 154


@dataclass(frozen=True)
class HeadTask(Task):
    freedom: float = 100
    """scikit-learn's C. Its default of 1 leaves a head on unit vectors very unsure."""
    logit_scale: float = 1
    wrong_share: float = 0
    """Of the labels that are bought. The test set's are right."""
    rare_share: float = 1
    """How much of every second class stays in the pool. The test set is balanced."""

    def thin(self, rows: Tensor) -> Tensor:
        draws = torch.rand(len(self.y), generator=torch.Generator().manual_seed(0))
        return rows[((self.y % 2 == 0) | (draws < self.rare_share))[rows]]

    def train(self, rows: Tensor, seed: int) -> nn.Module:
        generator, y, classes = np.random.default_rng(seed), self.y.numpy(), int(self.y.max()) + 1
        others = (y + generator.integers(1, classes, len(y))) % classes
        y = np.where(generator.random(len(y)) < self.wrong_share, others, y)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = LogisticRegression(C=self.freedom).fit(self.x[rows].numpy(), y[rows.numpy()])
        fitted.coef_ *= self.logit_scale
        fitted.intercept_ *= self.logit_scale
        head = tal.Model(fitted, tal.Categorical()).module.float()
        head.register_buffer("classes", torch.from_numpy(fitted.classes_))
        return nn.Sequential(head)

    @torch.no_grad()
    def error(self, network: nn.Module, rows: Tensor) -> float:
        guesses = network.get_buffer("0.classes")[network(self.x[rows]).argmax(1)]
        return (guesses != self.y[rows]).float().mean().item()


def banking() -> list[HeadTask]:
    stored = np.load(reference_data("pools", "banking77.npz"))
    x, y = torch.from_numpy(stored["x"]) / 500, torch.from_numpy(stored["y"]).long()
    settings: dict[str, dict[str, float]] = {
        "default head": {"freedom": 1},
        "tuned head": {},
        "overconfident head": {"logit_scale": 10},
        "20% wrong labels": {"freedom": 10, "wrong_share": 0.2},
        "half the classes rare": {"rare_share": 0.1},
    }
    return [HeadTask(name, "classes", x, y, BATCH, **each) for name, each in settings.items()]
