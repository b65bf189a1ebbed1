"""How a single fit's search ended, in words, and the error or warning that it deserves."""

import warnings

from torchal.errors import ConvergenceWarning, UndefinedError
from torchal.estimation.diagnostics import convergence
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import FitPlan
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.lbfgs import Status

# A study prints these in a terminal, so only the warning names Python's arguments.
_MESSAGES = {
    Status.CONVERGED: "The fit converged.",
    Status.OUT_OF_ITERATIONS: (
        "The fit was still improving at its last iteration, so the parameters may be running off "
        "to infinity; set prior_sd, use a smaller model, or start nearer."
    ),
    Status.STALLED: (
        "The fit stopped short of an optimum: at a kink, at the edge of the model's domain, where "
        "it predicts with certainty, or at parameters of 0 that have no gradient; start elsewhere."
    ),
    Status.NOT_FINITE: (
        "The model or its gradient is NaN or infinite at every start; give it starting values at "
        "which it is defined for all the inputs."
    ),
    Status.UNBOUNDED: (
        "The data show perfect separation, so {names} can grow without limit; set prior_sd, use a "
        "smaller model, or measure where the outcomes overlap."
    ),
}
_REGULARISED = " A weak prior was added, because the data alone could not settle the parameters."
_ARGUMENTS = {
    Status.OUT_OF_ITERATIONS: " You can also raise max_iterations.",
    Status.STALLED: " You can also raise restarts.",
}


def describe(status: Status, undetermined: str, regularised: bool) -> str:
    return _MESSAGES[status].format(names=undetermined) + _REGULARISED * regularised


def require_begun(model: BoundModel, data: Observations, fit: Estimate) -> None:
    """Raise for a fit that never began, or that some row blocked."""
    status = Status(int(fit.status))
    if status == Status.NOT_FINITE:
        convergence.require_differentiable(model, data.x[0], fit.theta)
        convergence.require_finite_loss(model, data.filled(), fit.theta)
        raise UndefinedError(_MESSAGES[status])
    if status not in (Status.CONVERGED, Status.UNBOUNDED) and FitPlan(model).affords_fisher:
        convergence.require_open_path(model, data, fit)


def warn(status: Status, message: str) -> None:
    warnings.warn(message + _ARGUMENTS.get(status, ""), ConvergenceWarning, stacklevel=4)
