"""A design problem in which a cell is one subject's whole schedule."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchal.design.identifiability import undetermined
from torchal.design.problem import Cells, Problem
from torchal.design.subjects.information import VaryingModel
from torchal.errors import InestimableError
from torchal.models.model import BoundModel, Model
from torchal.numerics.chunks import slices, tile_size
from torchal.numerics.information import Information
from torchal.numerics.samplers import sobol
from torchal.prose import listed


class SubjectProblem(Problem):
    model: VaryingModel

    def _checked_cells(self) -> Cells:
        """Single samples. The `reference` is a subject who gives many, from all over the space."""
        if self.given is not None or self.cost is not None:
            raise ValueError("A model with random= takes neither given nor cost; leave them out.")
        cells = self.cells_of(self.space)
        picks = sobol(64, 2 * self.theta.shape[1]).to(self.model.device) * len(cells.points)
        factors = self.schedules(cells.points[picks.long()]).factors.flatten(1, 2)
        self.reference = Information.of(factors / 8, self.fixed)
        is_whole = self.matrix.target is None
        if self.reference.unseen.any() if is_whole else not self.reference.sees(self.target).all():
            names = undetermined(self.model, self.reference)
            raise InestimableError(
                f"No schedule on this space can estimate the target of {self.criterion!r}: it "
                f"leaves {listed(names)} undetermined. Widen the space, or freeze some.",
                names,
            )
        return cells

    def schedules(self, rows: Tensor, theta: Tensor | None = None) -> Cells:
        """A cell for each subject's `rows`, (n, m, ...)."""
        theta = self.theta if theta is None else theta
        size = theta.numel() * max(rows.shape[1] * self.model.output_count, theta.shape[1])
        parts = slices(len(rows), tile_size(rows.device) // size)
        factors = torch.cat([self.model.schedule_factors(theta, rows[part]) for part in parts], 1)
        return Cells(rows, factors, rows.new_ones(len(rows)))

    def _bind(self, model: Model, rows: Tensor) -> VaryingModel:
        assert isinstance(model.random, dict)
        return VaryingModel(BoundModel(model, rows), model.random)


def problem_for(model: Model, groups: object) -> type[Problem]:
    has_subjects = isinstance(model, Model) and model.random and not model.separate
    return SubjectProblem if has_subjects and groups is not None else Problem


class Subjects(NamedTuple):
    """As `Groups`, for runs that are samples from subjects."""

    labels: Tensor
    sd: None = None

    def decorrelated(self, problem: Problem, rows: Tensor, theta: Tensor | None = None) -> Tensor:
        """Factors, (S, subjects, P, P)."""
        assert isinstance(problem, SubjectProblem)
        order, sizes = self.labels.argsort(stable=True), self.labels.bincount()
        own = sizes[self.labels[order]]
        alike = [rows[order[own == size]].unflatten(0, (-1, size)) for size in set(sizes.tolist())]
        return torch.cat([problem.schedules(each, theta).factors for each in alike], 1)
