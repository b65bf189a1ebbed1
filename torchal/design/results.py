"""Designs that know how good they are, and what precision they would give."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchal.design.aliasing import Aliasing, worst_aliasing
from torchal.design.criteria import COptimal
from torchal.design.design import Design
from torchal.design.groups import Groups
from torchal.design.problem import Cells, Problem
from torchal.design.spaces import Grid, Space
from torchal.design.subjects.problem import Subjects
from torchal.design.weights.allocation import Allocation, Optimum, Sensitivity
from torchal.design.weights.problem import Frame
from torchal.models.arrays import Array
from torchal.models.quantities import Quantity
from torchal.numerics.information import Information
from torchal.numerics.linalg import identity_like
from torchal.numerics.matching import row_ranks
from torchal.prose import listed

_SHOWN = 40
_UNPICKLED = {
    *("_problem", "_cells", "criterion"),
    *("_find_optimum", "_yardstick", "_sensitivity"),
}


class ScoredDesign(Design):
    """A design, judged against the best approximate design that uses the same resources."""

    def __init__(
        self,
        problem: Problem,
        cells: Cells,
        runs: Tensor,
        optimum: Optimum | Callable[[], Optimum],
        *,
        sensitivity: Sensitivity | None = None,
        is_sized: bool = True,
        groups: Groups | Subjects | None = None,
    ) -> None:
        super().__init__(cells.points, runs)
        self._problem, self._runs = problem, runs
        self.names = problem.model.columns.names
        self._groups = groups
        self.groups = None if groups is None else groups.labels
        """Each run's group, numbered from 0, if the runs are in blocks, whole plots or subjects."""
        self.group_sd = None if groups is None else groups.sd
        """The sd of the groups' shifts that the plan was judged with."""
        if sensitivity is None:
            self._cells = cells
        else:
            self._sensitivity = sensitivity
        losses = problem.losses(
            problem.information(cells, runs) if groups is None else self._in_groups(problem.theta)
        )
        self._loss = float(losses.mean())
        if callable(optimum):
            self._find_optimum = optimum
        else:
            self._yardstick = optimum.allocation, optimum.checked_on
        self.criterion = problem.criterion
        """What the design was judged by."""
        self.value = problem.value(losses, float(runs.sum()))
        """log det M for D, and tr(L M^-1) otherwise. M is the information per observation."""
        self.n = round(float(runs.sum()), 9) if is_sized else None
        """The number of new runs, if a count or a budget set it."""
        self.cost = None if problem.cost is None else float(runs @ cells.costs)
        """The total cost of the new runs, if `cost` was given."""
        self.redundant = problem.redundant
        """Parameters with a direction that changes no prediction, and was projected out."""
        self.columns = _columns(problem, self.points)
        """The points as a dict of named columns, with labels in place of their codes."""

    @cached_property
    def efficiency(self) -> float:
        """A lower bound on the information, as a share of the best approximate design's."""
        return math.exp(min(self._yardstick[0].bound - self._loss, 0.0))

    @cached_property
    def checked_on(self) -> str:
        """The inputs for which that bound is proved."""
        return self._yardstick[1]

    @cached_property
    def aliasing(self) -> Aliasing | None:
        """The largest correlation of a factor with another, or with a two-factor interaction, and
        their names: 0 if all are clear, and 1 if two cannot be told apart. None for one factor.
        """
        return worst_aliasing(self.columns, self.weights)

    @property
    def region(self) -> Space:
        # The space that the design was chosen from, or judged on.
        return self._problem.space

    @cached_property
    def stderr(self) -> dict[str, Tensor] | None:
        """The parameters' standard errors at the module's values, after `n` runs (or else one).
        It is None if the noise sd is unknown, and infinite for what the design leaves open.
        """
        errors = self._errors(identity_like(self._information.root))
        return None if errors is None else self._problem.model.unflatten(errors)

    def stderr_of(self, quantity: Quantity) -> Tensor | None:
        """As `stderr`, for a function of the parameters, (q,); see `COptimal`."""
        model = self._problem.model
        rows = COptimal(quantity).matrix(model, model.start[None], self.region.uniform).target
        assert rows is not None
        return self._errors(rows[0])

    def prediction_variance(self, x: Array) -> Tensor:
        """The variance of the fitted output, (n,) or (n, c); an unknown sd counts as 1."""
        model = self._problem.model
        rows = model.rows(x)
        parts = [
            self._information.variances(
                model.jacobian(model.start[None], rows[None, part])[1].flatten(1, 2)
            )
            for part in model.tiles(1, len(rows))[1]
        ]
        return torch.cat(parts, 1).view(len(rows), -1).squeeze(1)

    def sensitivity(self, x: Array) -> Tensor:
        """What a run at each row would add, relative to this design's own runs, (n,).

        A design is optimal exactly when this is at most 1 on the whole space.
        """
        cells = self._problem.cells(self._problem.model.rows(x))
        return self._sensitivity(cells)

    @cached_property
    def _yardstick(self) -> tuple[Allocation, str]:
        """With many factors, the optimum costs as much as a plan, so it waits to be asked for."""
        optimum = self._find_optimum()
        return optimum.allocation, optimum.checked_on

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        if isinstance(self._groups, Subjects):
            raise ValueError(
                "What a sample adds depends on its subject's others, so this plan has no "
                "sensitivity; score a changed schedule instead."
            )
        problem, cells = self._problem, self._cells
        if self._groups is not None:
            cells = cells._replace(factors=self._groups.decorrelated(problem, cells.points))
        return _sensitivity_of(problem, cells, self._runs, self._yardstick[0].sensitivity)

    def _in_groups(self, theta: Tensor) -> Information:
        assert self._groups is not None
        factors = self._groups.decorrelated(self._problem, self.points.to(theta.device), theta)
        return Information.of(factors.flatten(1, 2), self._problem.fixed_at(theta))

    @cached_property
    def _information(self) -> Information:
        problem, theta = self._problem, self._problem.model.start[None]
        if self._groups is not None:
            return self._in_groups(theta)
        nodes, weights = self.space.cells(theta.device)
        shares = (self._runs[:, None] * weights).flatten()
        root = problem.model.information_root(theta, nodes.flatten(0, 1)[None], shares[None])
        return Information.of(root, problem.fixed_at(theta))

    def _errors(self, rows: Tensor) -> Tensor | None:
        if self._problem.model.likelihood.estimates_dispersion:
            return None
        return self._information.variances(rows[None])[0].sqrt()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Unlike a pickle, a copy can share the problem, which never changes.
        problem = vars(self).get("_problem")
        memo[id(problem)] = problem
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # The problem holds a user's functions, which may not pickle; the numbers always do.
        state = {name: value for name, value in vars(self).items() if name not in _UNPICKLED}
        state |= {"stderr": self.stderr, "efficiency": self.efficiency}
        return object.__new__, (type(self),), state | {"checked_on": self.checked_on}

    @cached_property
    def _problem(self) -> Problem:
        raise ValueError(
            "A pickled design keeps its numbers, but not its model; pass it to score()."
        )

    def __repr__(self) -> str:
        size = "" if self.n is None else f", n={self.n:g}"
        size += "" if self.cost is None else f", cost={self.cost:g}"
        bound = int(self.efficiency * 1e9) / 1e9
        lines = [f"{type(self).__name__}(value={self.value:.7g}, efficiency>={bound:.9g}{size})"]
        lines += [*self._table(), f"Bound checked on {self.checked_on}."]
        if self.redundant:
            lines.append(f"Projected out redundant directions in {listed(self.redundant)}.")
        return "\n".join(lines)

    def _table(self) -> list[str]:
        if not 0 < len(self.columns) <= 16:
            return [f"{len(self.weights)} points of shape {tuple(self.points.shape[1:])}"]
        totals: dict[tuple[str, ...], float] = {}
        columns = (
            self.columns
            if self.groups is None
            else {"(group)": self.groups.tolist()} | self.columns
        )
        for *row, runs in zip(*columns.values(), self._runs.tolist(), strict=True):
            texts = tuple(f"{x:.6g}" if isinstance(x, float) else str(x) for x in row)
            totals[texts] = totals.get(texts, 0.0) + runs
        rows = [(*columns, "weight" if self.n is None else "runs")]
        rows += [(*texts, f"{runs:.5g}") for texts, runs in totals.items()][:_SHOWN]
        widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
        more = [f"  and {len(totals) - _SHOWN} more"] if len(totals) > _SHOWN else []
        return ["".join(map(str.rjust, row, widths)) for row in rows] + more


def _sensitivity_of(
    problem: Problem, cells: Cells, runs: Tensor, pricing: Sensitivity
) -> Sensitivity:
    """The sensitivity function of any design, at the optimum's prices."""
    information = problem.information(cells, runs)
    lens = Frame.of(information, cells.factors[:, :0], problem.fixed, problem.target).lens(
        problem.matrix
    )
    unscaled = pricing._replace(lens=information.basis @ lens)
    spent = runs * pricing.resources.prices(cells.costs, pricing.blend)
    return pricing._replace(lens=unscaled.lens * (spent.sum() / (spent @ unscaled(cells))).sqrt())


def _columns(problem: Problem, points: Tensor) -> dict[str, list[Any]]:
    if points.ndim != 2:
        return {}
    columns, space = problem.model.columns, problem.space
    factors = space.factors if isinstance(space, Grid) else {}
    levels = {name: factor for name, factor in factors.items() if isinstance(factor, list)}
    return replace(columns, levels={**levels, **columns.levels}).table(points)


def in_order(points: Tensor) -> Tensor:
    """The permutation that sorts rows by their first input, then their second, and so on."""
    flat = points.flatten(1) - points.flatten(1).amin(0)
    # Rounding keeps the noise in one input from hiding the order of the next.
    scale = flat.amax(0).maximum(1e-5 * points.flatten(1).abs().amax(0)).clamp(min=1e-300)
    return row_ranks((flat / scale).round(decimals=10)).argsort(stable=True)
