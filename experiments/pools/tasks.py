"""Labelled data sets, and how a network is trained and scored on each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

import torchal as tal
from experiments.common import reference_data
from experiments.pools.networks import convolutional, perceptron

Kind = Literal["regression", "counts", "classes"]

ERRORS: dict[Kind, str] = {
    "regression": "RMSE, in standard deviations",
    "counts": "root mean Poisson deviance",
    "classes": "error rate",
}

_EPOCHS, _LEAST_STEPS = 60, 250


@dataclass(frozen=True)
class Task:
    name: str
    kind: Kind
    x: Tensor
    y: Tensor
    batch: int
    """How many rows are labelled at random to start with, and then in each round."""

    def to(self, device: str) -> "Task":
        return replace(self, x=self.x.to(device), y=self.y.to(device))

    def thin(self, rows: Tensor) -> Tensor:
        """Those of the rows outside the test set that may be labelled."""
        return rows

    @property
    def likelihood(self) -> tal.Likelihood:
        choices = {"regression": tal.Gaussian, "counts": tal.Poisson, "classes": tal.Categorical}
        return choices[self.kind]()

    def train(self, rows: Tensor, seed: int) -> nn.Module:
        """A new network, trained by Adam. One seed gives every method the same initial weights."""
        torch.manual_seed(seed)
        x, y = self.x[rows], self.y[rows]
        network = self._network(y).to(x.device)
        size = min(self.batch // 2, 64)
        steps = max(_EPOCHS * len(rows) // size, _LEAST_STEPS)
        optimiser = torch.optim.Adam(network.parameters(), fused=True)
        epochs = [torch.randperm(len(rows)) for _ in range(math.ceil(steps * size / len(rows)))]
        for step, batch in enumerate(torch.cat(epochs).to(x.device).split(size)[:steps]):
            optimiser.param_groups[0]["lr"] = 0.01 * min(10 * (step + 1) / steps, 1 - step / steps)
            optimiser.zero_grad()
            self._loss(network(x[batch]), y[batch]).backward()
            optimiser.step()
        return network.eval()

    @torch.no_grad()
    def error(self, network: nn.Module, rows: Tensor) -> float:
        outputs, y = network(self.x[rows]), self.y[rows]
        if self.kind == "classes":
            return (outputs.argmax(1) != y).float().mean().item()
        return self._loss(outputs, y).sqrt().item()

    def _loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self.kind == "classes":
            return functional.cross_entropy(outputs, y)
        if self.kind == "regression":
            return functional.mse_loss(outputs[:, 0], y)
        return 2 * (outputs[:, 0].exp() - y * outputs[:, 0] + y.xlogy(y) - y).mean()

    def _network(self, y: Tensor) -> nn.Module:
        outputs = int(self.y.max()) + 1 if self.kind == "classes" else 1
        if self.x.ndim == 4:
            return convolutional(outputs)
        network = perceptron(self.x.shape[1], 128, outputs)
        if self.kind == "counts":
            nn.init.constant_(network.get_parameter("4.bias"), math.log(y.mean() + 0.5))
        return network


def from_table(file: Path, kind: Kind, batch: int, factors: Sequence[str] = ()) -> Task:
    """A CSV file whose last column is the label. Text columns and `factors` become indicators."""
    table = pd.read_csv(file).dropna().astype(dict.fromkeys(factors, str))
    labels = table.pop(table.columns[-1])
    numbers = table.select_dtypes("number")
    # A soft clip, since one mistyped input would otherwise decide the test error.
    scores = torch.tensor(((numbers - numbers.mean()) / numbers.std()).fillna(0).to_numpy())
    columns = [5 * (scores / 5).tanh()]
    if len(text := table.columns.difference(numbers.columns)):
        columns.append(torch.tensor(pd.get_dummies(table[text]).to_numpy()))
    if kind == "classes":
        y = torch.tensor(pd.factorize(labels, sort=True)[0])
    else:
        y = torch.tensor(labels.to_numpy(), dtype=torch.float32)
        y = (y - y.mean()) / y.std() if kind == "regression" else y
    return Task(file.stem, kind, torch.cat(columns, 1).float(), y, batch)


_TABLES: dict[str, tuple[str, Kind, int, list[str]]] = {
    "diamonds": ("diamonds", "regression", 128, []),
    "bikeshare": ("bikeshare", "regression", 128, ["hr"]),
    "bikeshare-counts": ("bikeshare", "counts", 128, ["hr"]),
    "bikeshare-counts-numeric-hour": ("bikeshare", "counts", 128, []),
    "letter": ("letter", "classes", 256, []),
}

PUBLIC = [*_TABLES, "digits"]


def public(name: str) -> Task:
    if name in _TABLES:
        file = reference_data("pools", f"{_TABLES[name][0]}.csv")
        return replace(from_table(file, *_TABLES[name][1:]), name=name)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 8 - 0.5, dtype=torch.float32)
    return Task(name, "classes", images, torch.tensor(digits.target), 32)
