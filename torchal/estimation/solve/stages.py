"""A search in up to three stages, each of which costs more and has fewer rows than the last.

The starts race to a rough tolerance, and only each data set's winner is polished. Both use Gram
matrices. A winner that is too ill-conditioned for those, or closes in slowly, is finished with
roots and curvature pairs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchal.estimation.compiled.choice import walkers
from torchal.estimation.solve.objective import Objective
from torchal.estimation.solve.plan import FitPlan
from torchal.numerics.optimiser.fisher import PRECONDITIONER_PIVOT, SHIFT
from torchal.numerics.optimiser.lbfgs import LBFGS, Minimum, Status
from torchal.numerics.optimiser.rivals import Field
from torchal.numerics.optimiser.walker import TorchWalker, Walker

_ROUGH = 1e-5
_FAILED_PIVOT = SHIFT / 10


@dataclass(frozen=True)
class Stages:
    objective: Objective
    """With one problem for each data set."""
    floor: Tensor
    """The value, (R,), that rounding leaves at a perfect fit."""

    def best(self, starts: Tensor, solver: LBFGS) -> Minimum:
        """Each data set's best minimum, from its `starts`, (R, S, P)."""
        if not solver.preconditioned:
            found = self._winners(starts, solver, self.objective.walker)
            return self._judged(found, solver) if self._plan.affords_fisher else found
        walker = walkers(self.objective, starts)
        quick = solver if self._plan.holds_fisher else replace(solver, history=0)
        # With a single pass, a root is no better than its Gram matrix.
        least = PRECONDITIONER_PIVOT if self.objective.passes > 1 else _FAILED_PIVOT
        # Pairs save most where the most digits are wanted.
        stint = torch.inf if quick.history else 15 if solver.tolerance < 1e-13 else 500
        polishing, everyone = replace(quick, least_pivot=least, stint=stint), self.objective.owners
        if starts.shape[1] == 1:
            found = self._winners(starts, polishing, walker)
        else:
            rough = max(solver.tolerance, min(10 * solver.tolerance**0.5, _ROUGH))
            racing = replace(quick, tolerance=rough, slight=0.1, least_pivot=_FAILED_PIVOT)
            found = self._winners(starts, racing, walker)
            found = self._resumed(found, polishing, walker(everyone), everyone)
        (left,) = torch.where(
            (found.status == Status.ILL_CONDITIONED) | (found.status == Status.SLOW)
        )
        if not len(left):
            return found
        exact = TorchWalker.of(replace(self.objective, owners=left), self._plan.work)
        return found.replace(left, self._resumed(found.select(left), solver, exact, left))

    def run(
        self, solver: LBFGS, walker: Walker, start: Tensor, owners: Tensor, **options: Any
    ) -> Minimum:
        """One stage, whose row b fits the data set `owners[b]`."""
        model = self.objective.model
        box = model.limits if model.is_bounded else None
        return solver.run(walker, start, box=box, floor=self.floor[owners], **options)

    def _winners(
        self, starts: Tensor, solver: LBFGS, walker: Callable[[Tensor], Walker]
    ) -> Minimum:
        rivals = starts.shape[1]
        owners = self.objective.owners[:, None].expand(-1, rivals).flatten()
        opening = self._plan.opening(rivals) if solver.damping and solver.preconditioned else None
        start = starts.flatten(0, 1)
        found = self.run(solver, walker(owners), start, owners, rivals=rivals, opening=opening)
        if rivals == 1:
            return found
        field = Field(found.value.view(-1, rivals), found.status.view(-1, rivals))
        return found.select(field.winners(found.noise.view(-1, rivals), solver.tolerance))

    def _judged(self, found: Minimum, solver: LBFGS) -> Minimum:
        """A textbook search cannot tell a narrow valley from a minimum. A Fisher matrix can."""
        exact = TorchWalker.of(self.objective, self._plan.work)
        judge = LBFGS(solver.tolerance**0.5, max_iterations=0, damping=0)
        verdict = self.run(judge, exact, found.point, self.objective.owners).status
        verdict = verdict.masked_fill(verdict != Status.CONVERGED, Status.STALLED)
        has_stopped = (found.status == Status.CONVERGED) | (found.status == Status.STALLED)
        return found._replace(status=verdict.where(has_stopped, found.status))

    def _resumed(self, found: Minimum, solver: LBFGS, walker: Walker, owners: Tensor) -> Minimum:
        """An earlier stage ends with an undamped step, so the next begins with one."""
        solver = replace(solver, damping=0)
        return self.run(solver, walker, found.point, owners, spent=found.iterations)

    @cached_property
    def _plan(self) -> FitPlan:
        return FitPlan.of(self.objective.model, self.objective.data)
