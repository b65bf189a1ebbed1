"""Runs in groups, such as blocks or whole plots, each of which shifts its outputs at random."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchal.design.problem import Problem
from torchal.design.subjects.problem import SubjectProblem, Subjects
from torchal.models.arrays import Array, require_count, require_positive


class Groups(NamedTuple):
    labels: Tensor
    """(n,): each run's group, from 0."""
    sd: float
    """Of the shifts, on the scale of the module's output."""

    @classmethod
    def of(cls, problem: Problem, labels: Tensor, sd: float | None) -> "Groups | Subjects":
        """By default, a shift is as large as one run's noise."""
        if isinstance(problem, SubjectProblem):
            if sd is not None:
                raise ValueError("random= says how the groups vary; leave group_sd out.")
            return Subjects(labels.to(problem.model.device))
        if problem.model.output_count > 1 or problem.cost is not None:
            raise ValueError("groups go with one output and a number of runs, not with cost=.")
        if sd is None:
            rows = problem.space.cells(problem.model.device)[0].flatten(0, 1)
            sd = float(shift_factors(problem, rows).square().nanmean().rsqrt())
        return cls(labels.to(problem.model.device), require_positive(sd, "group_sd"))

    def decorrelated(self, problem: Problem, rows: Tensor, theta: Tensor | None = None) -> Tensor:
        """Factors, (S, n, 1, P), whose F'F is the runs' information once the shifts are unknown."""
        factors, shifts = problem.factors(rows, theta), shift_factors(problem, rows, theta)
        shifts, count = self.sd * shifts[..., None, None], int(self.labels.max()) + 1

        def totals(values: Tensor) -> Tensor:
            sums = values.new_zeros(len(values), count, *values.shape[2:])
            return sums.index_add_(1, self.labels, values)[:, self.labels]

        spread = 1 + totals(shifts.square())
        return factors - shifts * totals(shifts * factors) / (spread + spread.sqrt())


def shift_factors(problem: Problem, rows: Tensor, theta: Tensor | None = None) -> Tensor:
    """Each row's Fisher factor, (S, n), for a constant added to the output."""
    outputs = problem.model.outputs(problem.theta if theta is None else theta, rows[None])
    return problem.model.likelihood.factors(outputs, torch.ones_like(outputs)[..., None])[..., 0, 0]


def group_sizes(groups: int | Array, n: int | None) -> list[int]:
    """From a number of groups, which share `n` runs evenly, or from their sizes."""
    if np.ndim(groups) == 0:
        count, n = require_count(groups, "groups"), require_count(n, "n")
        if count > n:
            raise ValueError(f"groups={count} is more than n={n}; give each group a run.")
        return [n // count + (group < n % count) for group in range(count)]
    sizes = [require_count(size, "A group's size") for size in np.asarray(groups).tolist()]
    if not sizes or n not in (None, sum(sizes)):
        raise ValueError(f"groups={sizes} do not add up to n={n}; list the runs in each group.")
    return sizes


def group_labels(groups: Array, n: int) -> Tensor:
    """Numbers from 0 for the labels of `n` runs, of any kind."""
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups, dtype=object)
    if labels.shape != (n,):
        raise ValueError(f"groups has shape {labels.shape}; give a label for each of the {n} runs.")
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels.tolist()))}
    if any(str(label) in ("None", "nan", "<NA>") for label in numbers):
        raise ValueError("groups has a missing label; give every run its group.")
    return torch.tensor([numbers[label] for label in labels.tolist()], device="cpu")
