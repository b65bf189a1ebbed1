"""The negative log-posterior of many data sets, as the optimiser sees it."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from torchal.models.function import transposed_product
from torchal.models.model import BoundModel
from torchal.numerics.lbfgs import PRECONDITIONER_PIVOT, Evaluation
from torchal.numerics.linalg import gram_root, join_roots


@dataclass(frozen=True)
class Observations:
    """R data sets of n rows each."""

    x: Tensor
    """(R, n, ...)."""
    y: Tensor
    """(R, n, c)."""
    weights: Tensor | None = None
    """(R, n)."""

    def __getitem__(self, index: tuple[Tensor | slice, slice] | Tensor) -> "Observations":
        weights = None if self.weights is None else self.weights[index]
        return Observations(self.x[index], self.y[index], weights)


@dataclass(frozen=True)
class Objective:
    """Half the deviance plus the prior's penalty. Problem b fits data set `owners[b]`."""

    model: BoundModel
    data: Observations
    owners: Tensor
    precision: Tensor
    """Each data set's prior precision, (R, P)."""

    def __call__(self, point: Tensor, rows: Tensor, with_root: bool) -> Evaluation:
        owners = self.owners[rows]
        precision = self.precision[owners]
        groups, parts = self.model.tiles(len(point), self.data.y.shape[1])

        def tile(group: slice, part: slice) -> Evaluation:
            ridge = precision[group] if part.start == 0 else None
            return self._evaluate(point[group], self.data[owners[group], part], ridge, with_root)

        sums = [reduce(_add, (tile(group, part) for part in parts)) for group in groups]
        values, gradients, roots = zip(*sums, strict=True)
        pull = precision * point
        return Evaluation(
            torch.cat(values) + 0.5 * torch.linalg.vecdot(pull, point),
            torch.cat(gradients) + pull,
            torch.cat(roots) if with_root else None,
        )

    def _evaluate(
        self, theta: Tensor, data: Observations, ridge: Tensor | None, with_root: bool
    ) -> Evaluation:
        function, likelihood = self.model.function, self.model.likelihood
        if with_root:
            outputs, jacobian = function.jacobian(theta, data.x)
        else:
            outputs, pull_back = function.pullback(theta, data.x)
        loss, slope = likelihood.loss(outputs, data.y).sum(-1), likelihood.slope(outputs, data.y)
        if data.weights is not None:
            loss, slope = loss * data.weights, slope * data.weights[..., None]
        if not with_root:
            return Evaluation(loss.sum(1), pull_back(slope), None)
        factors = likelihood.factors(outputs, jacobian)
        if data.weights is not None:
            factors = factors * data.weights[..., None, None].sqrt()
        root = gram_root(factors.flatten(1, 2), ridge, min_pivot=PRECONDITIONER_PIVOT)
        return Evaluation(loss.sum(1), transposed_product(jacobian, slope), root)


def _add(first: Evaluation, second: Evaluation) -> Evaluation:
    root = None
    if first.root is not None and second.root is not None:
        root = join_roots(first.root, second.root)
    return Evaluation(first.value + second.value, first.gradient + second.gradient, root)
