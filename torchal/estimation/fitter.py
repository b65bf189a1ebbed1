"""The way in for every fit, which decides between maximum likelihood and the evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from torchal.estimation.diagnostics.verdict import require_begun
from torchal.estimation.evidence.layers import is_network, layers_of
from torchal.estimation.evidence.network import network_estimate
from torchal.estimation.evidence.result import EnsembleFit
from torchal.estimation.evidence.standardised import standardised_estimate
from torchal.estimation.evidence.weak_prior import held_if_loose, with_one_width
from torchal.estimation.observations import Observations
from torchal.estimation.result import Fit
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.solve.plan import DEFAULT_RESTARTS, FitPlan
from torchal.estimation.solve.refinement import with_starting_signs
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.lbfgs import LBFGS, Status


@dataclass(frozen=True)
class Fitter:
    """How a caller wants its data sets fitted."""

    model: BoundModel
    seed: int = 0
    restarts: int = DEFAULT_RESTARTS
    solver: LBFGS = field(default_factory=LBFGS)
    visible: Callable[[], Tensor] | None = None
    """A root of the population's information, (1, P, P). Given that, the caller is after
    predictions, and any fit that the data leave loose gets a prior."""
    brief: bool = False
    """Whether the fit only steers the next inputs."""

    def __call__(self, data: Observations, starts: Tensor) -> Estimate:
        """Each data set's fit, from `starts`, (R, S, P), unless it is an ensemble."""
        model, plan = self.model, FitPlan.of(self.model, data)
        if makes_ensemble(plan, data.x, is_wary=self.visible is not None):
            members = plan.members(self.restarts)
            return network_estimate(model, data, self.seed, members, brief=self.brief)
        if model.learns_prior:
            plan.require_evidence()
            return with_one_width(model, data, starts, self.solver)
        if self.visible is not None and not (model.has_prior or is_network(model, data.x)):
            return held_if_loose(model, data, starts, self.visible, self.solver)
        return plain_estimate(model, data, starts, self.solver)


def makes_ensemble(plan: FitPlan, x: Tensor, *, is_wary: bool = False) -> bool:
    """Whether the fit is several searches under priors by layer."""
    model = plan.model
    if model.has_prior:
        return False
    if model.learns_prior:
        return bool(layers_of(model, x))
    return (plan.overfits or (is_wary and plan.affords_evidence)) and is_network(model, x)


def plain_estimate(
    model: BoundModel,
    data: Observations,
    starts: Tensor,
    solver: LBFGS = LBFGS(),  # noqa: B008
) -> Estimate:
    """Maximum likelihood, times any stated prior, in whatever units the data come."""
    if not model.has_prior and is_network(model, data.x):
        return standardised_estimate(model, data, starts, solver)
    return estimate(model, data, starts, solver=solver)


def as_fit(model: BoundModel, data: Observations, best: Estimate, notes: Sequence[str] = ()) -> Fit:
    """A batch of one as its user sees it."""
    return (Fit if best.ensemble is None else EnsembleFit)(model, data, best, notes)


def checked_fit(
    model: BoundModel, data: Observations, best: Estimate, notes: Sequence[str] = ()
) -> Fit:
    """A final fit, or an error if its search never began or some row blocked it."""
    # A network is searched in standard coordinates, and the signs of its weights mean nothing.
    is_standardised = best.ensemble is not None or (
        not model.has_prior and is_network(model, data.x)
    )
    if not is_standardised or best.status == Status.NOT_FINITE:
        require_begun(model, data, best)
        best = with_starting_signs(model, data, best)
    return as_fit(model, data, best, notes)
