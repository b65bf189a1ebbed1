"""The negative log-posterior of many data sets, as the optimiser sees it."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.models.derivatives.backends import transposed_product
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.linalg import gram_root
from torchal.numerics.optimiser.curvature import PRECONDITIONER_PIVOT
from torchal.numerics.optimiser.step import Evaluation


@dataclass(frozen=True)
class Objective:
    """Half the deviance plus the prior's penalty. Problem b fits data set `owners[b]`."""

    model: BoundModel
    data: Observations
    owners: Tensor
    precision: Tensor | None
    """Each data set's prior precision, (R, P)."""
    likelihood: Likelihood | None = None
    """One to use in place of the model's."""
    passes: int = 4
    """Of `gram_root`. With 1, a direction that the data miss gets a slight curvature, not none."""

    def __call__(self, point: Tensor, rows: Tensor, with_root: bool) -> Evaluation:
        count, length, _ = self.data.y.shape
        owners = self.owners[rows] if count > 1 else None  # one data set broadcasts
        precision = self.precision
        if precision is not None:
            precision = precision.expand_as(point) if owners is None else precision[owners]
        groups, parts = self.model.tiles(point.shape[0], length, jacobian=with_root)

        def tile(group: slice, part: slice) -> Evaluation:
            ridge = precision[group] if precision is not None and part.start == 0 else None
            data = self.data if len(parts) == 1 else self.data[:, part]
            data = data if owners is None else data[owners[group]]
            return self._evaluate(point[group], data, ridge, with_root)

        sums = [reduce(self._add, (tile(group, part) for part in parts)) for group in groups]
        value, gradient, root = sums[0] if len(sums) == 1 else _stack(sums)
        if precision is not None:
            pull = precision * point
            value, gradient = value + 0.5 * torch.linalg.vecdot(pull, point), gradient + pull
        return Evaluation(value, gradient, root)

    def _evaluate(
        self, theta: Tensor, data: Observations, ridge: Tensor | None, with_root: bool
    ) -> Evaluation:
        model, likelihood = self.model, self.likelihood or self.model.likelihood
        if with_root:
            outputs, jacobian = model.jacobian(theta, data.x)
        else:
            outputs, pull_back = model.pullback(theta, data.x)
        value = data.scaled(data.loss(likelihood, outputs)).sum((1, 2))
        slope = data.scaled(data.slope(likelihood, outputs))
        if not with_root:
            return Evaluation(value, pull_back(slope), None)
        factors = data.factors(likelihood, outputs, jacobian)
        root = self._root(factors.flatten(1, 2), ridge)
        return Evaluation(value, transposed_product(jacobian, slope), root)

    def _add(self, first: Evaluation, second: Evaluation) -> Evaluation:
        root = None
        if first.root is not None and second.root is not None:
            root = self._root(torch.cat([first.root, second.root], dim=1))
        return Evaluation(first.value + second.value, first.gradient + second.gradient, root)

    def _root(self, factors: Tensor, ridge: Tensor | None = None) -> Tensor:
        return gram_root(factors, ridge, min_pivot=PRECONDITIONER_PIVOT, passes=self.passes)


def _stack(groups: list[Evaluation]) -> Evaluation:
    values, gradients, roots = zip(*groups, strict=True)
    root = None if roots[0] is None else torch.cat(roots)
    return Evaluation(torch.cat(values), torch.cat(gradients), root)
