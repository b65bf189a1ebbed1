"""Schedules, improved by the best of many random changes to one or a few samples."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchal.design.continuous.peaks import Bounds
from torchal.design.exact.exchange import RIDGE, Terms
from torchal.design.exact.spacing import Spacing
from torchal.design.problem import Cells
from torchal.design.subjects.problem import SubjectProblem
from torchal.design.weights.allocation import Optimum, Resources, Sensitivity, allocate
from torchal.design.weights.problem import inverse
from torchal.errors import DesignError
from torchal.numerics.information import root_of

_CHAINS, _PROPOSALS = 6, 32
_WORTHWHILE = 0.01
"""The gain in efficiency for which a trial takes on one more schedule."""
_PENALTY = 1e3
_BOUND_ROUNDS = 8


def best_schedules(problem: SubjectProblem, labels: Tensor) -> Optimum:
    """What a plan is held against: as many subjects, each sampled as often as any in it."""
    sizes, search = labels.bincount(), ScheduleSearch(problem, np.random.default_rng(0))
    return search.optimum(len(sizes), int(sizes.max()))


def _lowness(sensitivity: Sensitivity, cells: Cells) -> Tensor:
    return -sensitivity(cells)


class _Arm(NamedTuple):
    rows: Tensor
    subjects: int


class ScheduleSearch:
    def __init__(
        self,
        problem: SubjectProblem,
        generator: np.random.Generator,
        effort: float = 1.0,
        shared: Tensor | None = None,
        spacing: Spacing | None = None,
    ) -> None:
        self._problem, self._generator, self._effort = problem, generator, effort
        self._grid, self._spacing = problem.candidates(), spacing
        self._rows = self._grid.points.flatten(1)
        self._shared = (
            torch.zeros_like(self._rows[0], dtype=torch.bool) if shared is None else shared
        )
        self._terms = Terms.of(problem, RIDGE)

    def plan(self, sizes: list[int]) -> Tensor:
        """Rows for subjects of these `sizes`, in turn. They share as few schedules as serve."""
        arms = [_Arm(self._starts(size)[0], count) for size, count in Counter(sizes).items()]
        arms, loss = self._refined(arms, 1.0)
        while (largest := max(arms, key=lambda arm: arm.subjects)).subjects > 1:
            half = largest.subjects // 2
            halves = [largest._replace(subjects=n) for n in (half, largest.subjects - half)]
            more, lower = self._refined(halves + [arm for arm in arms if arm is not largest], 0.4)
            if not lower < loss - _WORTHWHILE:
                break
            arms, loss = more, lower
        if len(arms) > 1:
            arms = self._refined(arms, 1.0)[0]
        if any(self._faults(arm.rows[None]) for arm in arms):
            raise DesignError(
                "No schedule was found that keeps to spacing and shared within the space; loosen "
                "them, or take fewer samples from each subject."
            )
        queues = {m: [r for r, n in arms for _ in range(n) if len(r) == m] for m in set(sizes)}
        rows = torch.cat([queues[size].pop() for size in sizes])
        return rows.unflatten(1, self._grid.points.shape[1:])

    def optimum(self, subjects: int, size: int) -> Optimum:
        """The best mixture of schedules of this `size`, with the bound that searches support."""
        problem, bounds = self._problem, Bounds()
        best = self._refined([_Arm(self._starts(size)[0], subjects)], 0.5)[0][0].rows
        cells = self._cells(torch.cat([best[None], *(self._starts(size) for _ in range(8))]))
        for _ in range(_BOUND_ROUNDS):
            allocation = allocate(problem, cells, Resources(subjects, None), 1e-6)
            bounds.add(allocation)
            heaviest = cells.points[allocation.runs.topk(_CHAINS // 2).indices].flatten(2)
            starts = torch.cat([heaviest, self._starts(size)[len(heaviest) :]])
            found = self._descend(partial(_lowness, allocation.sensitivity), starts, 0.5)[0]
            peaks = self._cells(found)
            if bounds.gap_after(peaks) < 1e-3:
                break
            cells = cells.join(peaks)
        checked_on = f"the schedules of {size} samples that local searches found"
        return Optimum(self._grid, cells, bounds.best(), checked_on)

    def _refined(self, arms: list[_Arm], effort: float) -> tuple[list[_Arm], float]:
        """Each arm in turn takes the best schedule, and the most subjects, given the others."""
        for _ in range(len(arms) * min(len(arms), 2)):
            (rows, subjects), *others = arms
            rest = self._root(others)

            def losses(cells: Cells, rest: Tensor = rest, subjects: int = subjects) -> Tensor:
                return self._losses(subjects**0.5 * self._terms.lift(cells.factors), rest)

            starts = torch.cat([rows[None], self._starts(len(rows))[1:]])
            found, levels = self._descend(losses, starts, effort / min(len(arms), 2))
            arms = self._balanced([*others, _Arm(found[levels.argmin()], subjects)])
        return arms, self._loss(arms)

    def _balanced(self, arms: list[_Arm]) -> list[_Arm]:
        """The last arm takes subjects from the others that have as many samples, while it helps."""
        for place, (rows, _) in enumerate(arms[:-1]):
            while len(rows) == len(arms[-1].rows) and (share := arms[place].subjects) > 1:
                trial, moved = list(arms), 1 + share // 16
                trial[place] = _Arm(rows, share - moved)
                trial[-1] = _Arm(arms[-1].rows, arms[-1].subjects + moved)
                if not self._loss(trial) < self._loss(arms):
                    break
                arms = trial
        return arms

    def _descend(
        self, losses: Callable[[Cells], Tensor], schedules: Tensor, effort: float
    ) -> tuple[Tensor, Tensor]:
        """Where chains from these `schedules`, (B, m, inputs), end, and their losses."""
        steps = math.ceil(effort * self._effort * (40 + 10 * schedules.shape[1]))
        for step in range(steps):
            trials = torch.cat([schedules[:, None], self._changed(schedules, step / steps)], 1)
            flat = trials.flatten(0, 1)
            found = losses(self._cells(flat)).nan_to_num(math.inf) + _PENALTY * self._faults(flat)
            levels, best = found.view(trials.shape[:2]).min(1)
            schedules = trials.take_along_dim(best[:, None, None, None], 1)[:, 0]
        return schedules, levels

    def _changed(self, schedules: Tensor, progress: float) -> Tensor:
        """(B, J, m, inputs). A sample moves anywhere, or next to another; or those with close
        settings of one input shift together. A shared input changes for all.
        """
        rows = schedules[:, None].expand(-1, _PROPOSALS, -1, -1)
        draws = torch.from_numpy(self._generator.random((7, *rows.shape[:2], 1, 1))).to(rows.device)
        kind, first, second, anywhere, axis, sign, scale = draws
        size, inputs = rows.shape[2:]
        slot, other = ((each * size).long() for each in (first, second))
        is_slot = torch.arange(size, device=rows.device)[:, None] == slot
        is_axis = torch.arange(inputs, device=rows.device) == (axis * inputs).long()
        own, sign = rows.take_along_dim(slot, 2), (sign - 0.5).sign()
        beside = rows.take_along_dim(other, 2)
        is_between = (rows - own) * (rows - beside.where(kind > 0.85, own)) <= 0
        if self._spacing is not None:
            beside[..., self._spacing.column] += sign[..., 0] * self._spacing.least
        far = self._rows[(anywhere[..., 0] * len(self._rows)).long()]
        far = far.where(is_axis | ((scale < 0.5) & ~self._shared), own)
        leaps = far.where(kind < 0.3, beside)
        leaps = leaps.where(is_slot | self._shared, rows)
        low, high = self._rows.aminmax(dim=0)
        # Early samples are placed far more finely than late ones.
        reach = (own - low + 1e-3 * (high - low)) * 1e-2 ** (scale * (1 + progress))
        shifts = rows + sign * reach * (is_axis & is_between)
        moved = leaps.where(kind < 0.45, shifts).flatten(0, 2)
        return self._problem.space.nearest(moved.view(-1, *self._grid.points.shape[1:])).view_as(
            rows
        )

    def _faults(self, schedules: Tensor) -> Tensor:
        """How many samples differ in a shared input, or are too close to the one before."""
        faults = ((schedules != schedules[:, :1]) & self._shared).any(2).sum(1)
        if self._spacing is None:
            return faults
        places = self._spacing.values(schedules.flatten(0, 1)).view(schedules.shape[:2])
        return faults + (places.sort().values.diff() < 1).sum(1)

    def _starts(self, size: int) -> Tensor:
        """A random schedule for each chain."""
        rows = self._rows[self._generator.integers(len(self._rows), size=(_CHAINS, size))]
        rows = rows[:, :1].where(self._shared, rows)
        if self._spacing is not None:
            fitting = self._spacing.widened(self._problem.space, self._rows, self._rows[:0], size)
            places = self._spacing.values(fitting)
            fitting = fitting[self._spacing.packed(places, places.isfinite(), size)]
            rows[0, :, self._spacing.column] = fitting[:, self._spacing.column]
        shape = self._grid.points.shape[1:]
        return self._problem.space.nearest(rows.view(-1, *shape)).view_as(rows)

    def _cells(self, schedules: Tensor) -> Cells:
        return self._problem.schedules(schedules.unflatten(2, self._grid.points.shape[1:]))

    def _root(self, arms: list[_Arm]) -> Tensor:
        """Of what these arms and the prior give, (S, 1, P, P), as the terms see it."""
        parts = [n**0.5 * self._terms.lift(self._cells(rows[None]).factors) for rows, n in arms]
        return root_of(torch.cat([*parts, self._terms.fixed[:, None]], 2))

    def _losses(self, factors: Tensor, rest: Tensor) -> Tensor:
        root = root_of(torch.cat([factors, rest.expand(-1, factors.shape[1], -1, -1)], 2))
        return self._terms.loss(self._terms.sizes(inverse(root)))

    def _loss(self, arms: list[_Arm]) -> float:
        return float(self._terms.loss(self._terms.sizes(inverse(self._root(arms)))))
