"""The best minimum of each data set's objective, from several starts."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.objective import Objective
from torchal.estimation.solve.plan import FitPlan, sample_rows, traits_of
from torchal.estimation.solve.stages import Stages
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.optimiser import walker
from torchal.numerics.optimiser.lbfgs import LBFGS, Minimum, Status
from torchal.numerics.optimiser.step import ROUNDING
from torchal.numerics.optimiser.walker import Evaluation, TorchWalker

_REFINING_ITERATIONS = 20


def search(
    model: BoundModel,
    likelihood: Likelihood,
    data: Observations,
    starts: Tensor,
    prior: Tensor | None,
    solver: LBFGS,
) -> Minimum:
    """One minimum for each data set, given its `starts`, (R, S, P), and `prior` precision."""
    whole = _Problem(model, likelihood, data, prior)
    plain = not (solver.preconditioned and FitPlan(model).affords_fisher)
    direct = plain or is_quadratic(model, likelihood, data)
    if direct or not FitPlan.of(model, data).has_many_rows:
        return whole.solve(starts, solver)

    # The starts compete on a sample of the rows, and only the winner sees them all.
    rough, most = starts[:, 0], min(solver.max_iterations, _REFINING_ITERATIONS)
    linear = model.is_linear
    if starts.shape[1] > 1 or solver.damping > 0:
        limit = most if linear else solver.max_iterations
        first = whole.sampled().solve(starts, replace(solver, tolerance=1e-6, max_iterations=limit))
        if linear and (first.status == Status.OUT_OF_ITERATIONS).all():  # a separated sample
            return whole.solve(starts, solver)
        rough = first.point
    # So many rows make the Fisher matrix all but exact: it can be held, and the last step trusted.
    brief = LBFGS(max(solver.tolerance, 1e-14), most, damping=0, near=0.1, refresh=10)
    best = whole.solve(rough[:, None], brief, sampled_root=linear and FitPlan(model).is_wide)
    is_misled = best.status != Status.CONVERGED
    if not linear:  # a sample can miss a narrow feature that the module's own start has found
        sets = torch.arange(len(starts), device=starts.device)
        own = Objective(model, data, sets, prior, likelihood)(starts[:, 0], sets, False).value
        is_misled |= own < best.value - 1e3 * best.noise
    (misled,) = torch.where(is_misled)
    if len(misled) == 0:
        return best
    if not linear:
        starts = torch.cat([starts, best.point[:, None]], dim=1)
    again = whole.select(misled).solve(starts[misled], solver)
    return best.replace(misled, again)


def is_quadratic(model: BoundModel, likelihood: Likelihood, data: Observations) -> bool:
    traits = likelihood.traits(model.output_count, model.device)
    return model.is_linear and traits.is_quadratic and data.censored is None


class _Problem(NamedTuple):
    model: BoundModel
    likelihood: Likelihood
    data: Observations
    prior: Tensor | None

    def select(self, index: Tensor) -> "_Problem":
        prior = None if self.prior is None else self.prior[index]
        return self._replace(data=self.data[index], prior=prior)

    @property
    def sampled_share(self) -> float:
        return FitPlan(self.model).sample_size / self.data.y.shape[1]

    def sampled(self) -> "_Problem":
        prior = None if self.prior is None else self.prior * self.sampled_share
        return self._replace(data=sample_rows(self.model, self.data), prior=prior)

    def solve(self, starts: Tensor, solver: LBFGS, sampled_root: bool = False) -> Minimum:
        plan = FitPlan.of(self.model, self.data)
        if not (plan.affords_fisher and solver.preconditioned):
            solver = replace(solver, preconditioned=False, tolerance=max(solver.tolerance, 1e-14))
        elif is_quadratic(self.model, self.likelihood, self.data):
            solver = replace(solver, damping=0, near=torch.inf)
        elif self.model.is_linear:
            near = max(solver.near, 0.01) if plan.is_wide else solver.near
            solver = replace(solver, damping=0, near=near)
        # A softmax is always singular, and for a wide one further passes would only confirm it.
        passes = 1 if plan.is_wide and traits_of(self.model).is_choice else 4
        owners = torch.arange(len(starts), device=starts.device)
        objective = Objective(self.model, self.data, owners, self.prior, self.likelihood, passes)
        stages = Stages(objective, _rounding_floor(self.likelihood, self.data))
        with torch.inference_mode():  # small fits spend their time in dispatch, and this cuts it
            if sampled_root:
                sampling = TorchWalker.of(self._with_sampled_root(objective))
                found = stages.run(solver, sampling, starts[:, 0], owners)
            else:
                found = stages.best(starts, solver)
        return Minimum._make(field.clone() for field in found)

    def _with_sampled_root(self, whole: Objective) -> walker.Objective:
        """The value and gradient of all the rows, and the Fisher matrix of a sample.

        A sample never knows more than the whole, so it cannot hide a fall that is left. Where it
        knows much less, the steps overshoot, and the search fails rather than stops short.
        """
        sample = self.sampled()
        part = replace(whole, data=sample.data, precision=sample.prior, passes=1)

        def evaluate(point: Tensor, rows: Tensor, with_root: bool) -> Evaluation:
            root = part(point, rows, True).root if with_root else None
            scaled = None if root is None else root * self.sampled_share**-0.5
            return whole(point, rows, False)._replace(root=scaled)

        return evaluate


def _rounding_floor(likelihood: Likelihood, data: Observations) -> Tensor:
    """The value, (R,), that rounding the outputs leaves at a perfect fit."""
    traits = likelihood.traits(data.y.shape[2], data.y.device)
    if traits.is_normal or traits.is_additive:
        return ROUNDING**2 * data.scaled(data.y.square() / likelihood.noise_variance(data.y)).sum(
            (1, 2)
        )
    return 1e-22 * data.scaled(torch.ones_like(data.y)).sum((1, 2))
