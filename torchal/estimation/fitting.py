"""One model fitted to one data set."""

import warnings
from functools import cached_property

import torch
from torch import Tensor

from torchal.estimation.estimate import DEFAULT_RESTARTS, Estimate, draw_starts, estimate
from torchal.estimation.objective import Observations
from torchal.models.data import (
    Array,
    as_rows,
    require_count,
    require_row_shape,
)
from torchal.models.model import BoundModel, Model
from torchal.numerics.lbfgs import Status
from torchal.numerics.linalg import gram_root, whiten
from torchal.numerics.streams import Streams

_MESSAGES = {
    Status.CONVERGED: "The fit converged.",
    Status.OUT_OF_ITERATIONS: (
        "The fit was still improving at its last iteration, so the parameters may be running off "
        "to infinity; set prior_sd, use a smaller model or start nearer."
    ),
    Status.STALLED: (
        "The fit stopped where its gradient is not zero, at a kink or at the edge of the module's "
        "domain; start elsewhere or raise restarts."
    ),
    Status.NOT_FINITE: (
        "The module's output or gradient is NaN or infinite at every start; give it starting "
        "parameters at which it is defined for all the inputs."
    ),
}


class ConvergenceWarning(UserWarning):
    """A fit stopped short of an optimum."""


class Fit:
    """Estimated parameters, their uncertainty, and predictions."""

    def __init__(self, model: BoundModel, data: Observations, best: Estimate) -> None:
        """Unwrap a batch of one."""
        self._model, self._data, self._best = model, data, best
        status = Status(int(best.status))
        self.converged = status == Status.CONVERGED
        self.message = _MESSAGES[status]
        self.iterations = int(best.iterations)
        self.objective = float(best.objective)
        """Half the deviance plus the prior's penalty; an unknown sd counts as 1."""
        self.starts = best.starts[0]
        """Where the searches began, (S, P)."""
        self.parameters = model.function.unflatten(best.theta[0].clone())

    @cached_property
    def model(self) -> Model:
        """A new model, with a float64 copy of the module that holds the estimates."""
        return self._model.at(self._best.theta[0])

    @cached_property
    def stderr(self) -> dict[str, Tensor]:
        """Standard errors from the expected information; infinite where it determines nothing."""
        dispersion = self._best.dispersion
        root = self._model.information_root(self._best.theta, self._data.x, self._data.weights)
        root = gram_root(root, self._best.prior_precision(self._model))
        basis, null = (part[0] for part in whiten(root))
        variances = dispersion * basis.square().sum(1)
        lengths = root[0].norm(dim=0)
        undetermined = (null.norm(dim=1) * lengths > 1e-6) | (lengths == 0) | variances.isnan()
        return self._model.function.unflatten(variances.sqrt().masked_fill(undetermined, torch.inf))

    def predict(self, x: Array) -> Tensor:
        """The fitted module's output: (n,), or (n, c) for several outputs."""
        rows = as_rows(x, "x", self._model.device)
        require_row_shape(rows.shape[1:], "x", self._model.function.row_shape, "the fitted data")
        return self._model.function.call(self._best.theta[0], rows).squeeze(1)

    def checked(self) -> "Fit":
        """This fit, after raising if it never began or warning if it stopped short."""
        if self._best.status == Status.NOT_FINITE:
            raise ValueError(self.message)
        if not self.converged:
            warnings.warn(self.message, ConvergenceWarning, stacklevel=3)
        return self

    def __repr__(self) -> str:
        return f"Fit(parameters={self.parameters}, converged={self.converged})"


def fit(
    model: Model, x: Array, y: Array, *, restarts: int = DEFAULT_RESTARTS, seed: int = 0
) -> Fit:
    """Maximise the likelihood, times the prior if the model has one.

    The search runs from the module's parameters and from `restarts` random points around them.
    """
    rows = as_rows(x, "x", model.device)
    bound = BoundModel(model, rows)
    responses = model.likelihood.encode(
        y, "y", (len(rows), bound.function.output_count), model.device
    )
    streams = Streams(require_count(seed, "seed", minimum=0), range(1), model.device)
    starts = draw_starts(bound, streams, require_count(restarts, "restarts", minimum=0), "starts")
    data = Observations(rows[None], responses[None])
    return Fit(bound, data, estimate(bound, data, starts)).checked()
