"""How a single fit's search ended, in words, and the error or warning that it deserves."""

import warnings

from torchal.errors import ConvergenceWarning, UndefinedError
from torchal.estimation.diagnostics import convergence
from torchal.estimation.diagnostics.offsets import require_near_origin
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import ADRIFT, Estimate
from torchal.estimation.solve.plan import FitPlan
from torchal.models.model import BoundModel
from torchal.models.quantities import entry_names
from torchal.numerics.optimiser.lbfgs import Status
from torchal.prose import listed

# A study prints these in a terminal, so only the warning names Python's arguments.
_MESSAGES: dict[int, str] = {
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
        "The model or its gradient is NaN or infinite at its start, {start}, and at every other "
        "that was tried; give it starting values at which it is defined for all the inputs."
    ),
    ADRIFT: (
        "From its start, {start}, the fit found little more than a constant; start nearer the "
        "answer, or use a model that can follow the data."
    ),
    Status.UNBOUNDED: (
        "The data show perfect separation, so {names} can grow without limit; set prior_sd, use a "
        "smaller model, or measure where the outcomes overlap."
    ),
}
_REGULARISED = " A weak prior was added, with the width that the evidence chose."
_ARGUMENTS: dict[int, str] = {
    Status.OUT_OF_ITERATIONS: " You can also raise max_iterations.",
    Status.STALLED: " You can also raise restarts.",
}


def describe(model: BoundModel, status: int, undetermined: str, regularised: bool) -> str:
    message, start = _MESSAGES[status], ""
    if "{start}" in message:
        pairs = zip(entry_names(model), model.start.tolist(), strict=True)
        start = listed([f"{name} = {value:g}" for name, value in pairs])
    return message.format(names=undetermined, start=start) + _REGULARISED * regularised


def require_begun(model: BoundModel, data: Observations, fit: Estimate) -> None:
    """Raise for a fit that never began, or that some row or an input's offset blocked."""
    require_near_origin(model, data, fit)
    status = int(fit.status)
    if status == Status.NOT_FINITE:
        if not convergence.overflows(model, data.x[0], fit.theta):
            convergence.require_differentiable(model, data.x[0], fit.theta)
            convergence.require_finite_loss(model, data.filled(), fit.theta)
        raise UndefinedError(describe(model, status, "", False))
    if status in (Status.STALLED, Status.OUT_OF_ITERATIONS) and FitPlan(model).affords_fisher:
        convergence.require_open_path(model, data, fit)


def warn(status: int, message: str) -> None:
    warnings.warn(message + _ARGUMENTS.get(status, ""), ConvergenceWarning, stacklevel=4)
