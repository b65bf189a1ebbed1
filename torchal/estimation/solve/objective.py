"""The negative log-posterior of many data sets, as the optimiser sees it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.plan import FitPlan
from torchal.models.derivatives.backends import transposed_product
from torchal.models.derivatives.unroll import Program
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.chunks import halving_tiles
from torchal.numerics.linalg import gram, gram_root, is_long
from torchal.numerics.optimiser.curvature import dot
from torchal.numerics.optimiser.fisher import PRECONDITIONER_PIVOT, Gram
from torchal.numerics.optimiser.step import Trial
from torchal.numerics.optimiser.walker import Evaluation, TorchWalker

_Sum = TypeVar("_Sum")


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
        owners, precision = self._owners(rows), self.precision
        if precision is not None:
            precision = precision.expand_as(point) if owners is None else precision[owners]

        def tile(group: slice, part: slice, data: Observations) -> Evaluation:
            ridge = precision[group] if precision is not None and part.start == 0 else None
            value, gradient, factors = self._linearised(point[group], data, with_root)
            return Evaluation(value, gradient, self._root(factors, ridge) if with_root else None)

        sums = self._over_tiles(tile, self._add, owners, len(point), with_root)
        value, gradient, root = sums[0] if len(sums) == 1 else _stack(sums)
        if precision is not None:
            pull = precision * point
            value, gradient = value + 0.5 * torch.linalg.vecdot(pull, point), gradient + pull
        return Evaluation(value, gradient, root)

    def walker(self, owners: Tensor) -> TorchWalker:
        """One that searches with Gram matrices, for problems with these `owners`."""
        work = FitPlan.of(self.model, self.data).work
        return TorchWalker(replace(self, owners=owners).squared, work)

    def squared(self, point: Tensor, rows: Tensor, with_fisher: bool) -> Trial:
        """At `point`, (P, B), with Fisher matrices that are quicker than roots, and less exact."""
        if not with_fisher:
            return self(point.T, rows, False).trial()
        return trial_of(self.bordered(point, rows), point, self.precision_of(rows))

    def bordered(self, point: Tensor, rows: Tensor) -> Tensor:
        """The data's part of that, as `trial_of` takes it."""
        theta = point.T

        def tile(group: slice, _: slice, data: Observations) -> Tensor:
            return self._bordered(theta[group], data)

        sums = self._over_tiles(tile, torch.add, self._owners(rows), len(rows), True)
        bordered = (sums[0] if len(sums) == 1 else torch.cat(sums)).permute(1, 2, 0)
        return bordered.contiguous() if is_long(*point.shape) else bordered

    @halving_tiles
    def _over_tiles(
        self,
        tile: Callable[[slice, slice, Observations], _Sum],
        add: Callable[[_Sum, _Sum], _Sum],
        owners: Tensor | None,
        count: int,
        jacobian: bool,
    ) -> list[_Sum]:
        """For each group of the `count` problems, the sum of `tile` over the parts of its rows."""

        def total(group: slice, parts: list[slice]) -> _Sum:
            pieces = [self.data] if len(parts) == 1 else (self.data[:, part] for part in parts)
            if owners is not None:
                pieces = (piece[owners[group]] for piece in pieces)
            return reduce(add, map(partial(tile, group), parts, pieces))

        groups, parts = self.model.tiles(count, self.data.y.shape[1], jacobian=jacobian)
        return [total(group, parts) for group in groups]

    def _owners(self, rows: Tensor) -> Tensor | None:
        """None if there is one data set, which broadcasts."""
        return self.owners.index_select(0, rows) if self.data.y.shape[0] > 1 else None

    def precision_of(self, rows: Tensor) -> Tensor | None:
        """(P, B)."""
        if self.precision is None:
            return None
        return self.precision.index_select(0, self.owners.index_select(0, rows)).T

    def _linearised(
        self, theta: Tensor, data: Observations, with_factors: bool = True
    ) -> tuple[Tensor, Tensor, Any]:
        """The value, the gradient and, if asked for, Fisher factors, (B, m, P)."""
        model, likelihood = self.model, self.likelihood or self.model.likelihood
        if with_factors:
            outputs, jacobian = model.jacobian(theta, data.x)
        else:
            outputs, pull_back = model.pullback(theta, data.x)
        value = data.total_loss(likelihood, outputs)
        slope = data.scaled(data.slope(likelihood, outputs))
        if not with_factors:
            return value, pull_back(slope), None
        factors = data.factors(likelihood, outputs, jacobian).flatten(1, 2)
        return value, transposed_product(jacobian, slope), factors

    def _bordered(self, theta: Tensor, data: Observations) -> Tensor:
        """(B, P + 1, P + 1), as `trial_of` takes it. For a sum of squares, it is [J r]'[J r]."""
        if self._squares is None:
            value, gradient, factors = self._linearised(theta, data)
            last = torch.cat([gradient, 2.0 * value.unsqueeze(1)], 1).unsqueeze(1)
            return torch.cat([torch.cat([gram(factors), last[..., :-1].mT], 2), last], 1)
        program, weights = self._squares
        count, width = self.model.output_count, theta.shape[1] + 1
        results = program.at(theta, data.x)
        errors = [output - y for output, y in zip(results, data.y.unbind(2), strict=False)]
        slopes = [column for p in range(width - 1) for column in results[count + p :: width - 1]]
        spare = 12 - width if 8 < width < 12 else 0  # BLAS is quicker with them than without
        columns = torch.broadcast_tensors(theta[:, :1], *slopes, *errors * (1 + spare))[1:]
        columns = torch.stack(columns, 1).view(len(theta), -1, count, data.y.shape[1])
        is_even = data.scale is None and weights.numel() == 1
        if not is_even:
            columns *= data.scaled(weights).expand_as(data.y).mT.sqrt().unsqueeze(1)
        columns = columns.flatten(2)
        product = columns.bmm(columns.mT)
        product = product[:, :width, :width] if spare else product
        return product * weights if is_even else product

    @cached_property
    def _squares(self) -> tuple[Program, Tensor] | None:
        """The module's program and the outputs' weights, if the loss is a short sum of squares."""
        likelihood, model = self.likelihood or self.model.likelihood, self.model
        traits = likelihood.traits(model.output_count, model.device)
        if not traits.is_quadratic or self.data.censored is not None or FitPlan(model).is_wide:
            return None
        program = model.program(self.data.x)
        return None if program is None else (program, likelihood.information(self.data.y[0, 0]))

    def _add(self, first: Evaluation, second: Evaluation) -> Evaluation:
        root = None
        if first.root is not None and second.root is not None:
            root = self._root(torch.cat([first.root, second.root], dim=1))
        return Evaluation(first.value + second.value, first.gradient + second.gradient, root)

    def _root(self, factors: Tensor, ridge: Tensor | None = None) -> Tensor:
        return gram_root(factors, ridge, min_pivot=PRECONDITIONER_PIVOT, passes=self.passes)


def trial_of(bordered: Tensor, point: Tensor, precision: Tensor | None) -> Trial:
    """Adds a prior, (P, B), to the data's [F g; g' 2v], (P + 1, P + 1, B), which it may change."""
    value, gradient, fisher = bordered[-1, -1], bordered[-1, :-1], bordered[:-1, :-1]
    if precision is not None:
        pull = precision * point
        value, gradient = value + dot(pull, point), gradient + pull
        fisher.diagonal().add_(precision.T)
    return Trial(value * 0.5, gradient, Gram(fisher))


def _stack(groups: list[Evaluation]) -> Evaluation:
    values, gradients, roots = zip(*groups, strict=True)
    root = None if roots[0] is None else torch.cat(roots)
    return Evaluation(torch.cat(values), torch.cat(gradients), root)
