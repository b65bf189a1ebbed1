"""Maximum likelihood for many data sets at once, from several starts each."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.objective import Objective, Observations
from torchal.models.model import BoundModel
from torchal.numerics.lbfgs import LBFGS, Status
from torchal.numerics.linalg import gram_root, whiten
from torchal.numerics.streams import Streams

DEFAULT_RESTARTS = 3

_DISPERSION_ROUNDS = 30


class Estimate(NamedTuple):
    """The best fit of each of R data sets."""

    theta: Tensor
    """(R, P)."""
    objective: Tensor
    """Half the deviance plus the prior's penalty, (R,); an unknown sd counts as 1."""
    status: Tensor
    iterations: Tensor
    dispersion: Tensor
    """The estimated noise variance, (R,); 1 where the likelihood states its own."""
    starts: Tensor
    """Where the searches began, (R, S, P)."""

    def factors(self, model: BoundModel, x: Tensor) -> Tensor:
        """Fisher factors at these fits, (R, n, c, P), in units of the estimated dispersion."""
        return model.factors(self.theta, x)

    def prior_precision(self, model: BoundModel) -> Tensor:
        """(R, P), in the same units as `factors`."""
        return self.dispersion.nan_to_num()[:, None] * model.prior_precision

    def select(self, index: Tensor | slice) -> "Estimate":
        return Estimate(*(field[index] for field in self))

    def replace(self, index: Tensor, other: "Estimate") -> "Estimate":
        """A copy in which the data sets numbered `index` have `other`'s fits."""
        pairs = zip(self, other._replace(starts=self.starts[index]), strict=True)
        return Estimate(*(own.index_copy(0, index, new) for own, new in pairs))


def draw_starts(
    model: BoundModel, streams: Streams, restarts: int, purpose: str, warm: Tensor | None = None
) -> Tensor:
    """(R, S, P): an earlier estimate, if any, the module's own start, and `restarts` random ones.

    A linear model has one optimum, and gets one start.
    """
    own = model.start.expand(len(streams.replicates), 1, -1)
    if model.function.is_linear:
        return own
    scattered = model.function.scatter(streams.normal(purpose, restarts, len(model.start)))
    return torch.cat([own, scattered] if warm is None else [warm[:, None], own, scattered], dim=1)


def estimate(model: BoundModel, data: Observations, starts: Tensor) -> Estimate:
    """Fit each data set from each of its `starts`, (R, S, P), and keep its best."""
    dispersion = data.y.new_ones(len(starts))
    if not model.likelihood.estimates_dispersion:
        return _search(model, data, starts, dispersion)
    if not model.has_prior:
        return _with_dispersion(model, data, _search(model, data, starts, dispersion))

    # The prior's pull depends on the noise and the noise on the fit, so alternate. Start from
    # little noise: from much, the prior can flatten the fit and leave the signal in the residuals.
    dispersion = 1e-4 * data.y.square().mean((1, 2))
    best = _with_dispersion(model, data, _search(model, data, starts, dispersion))
    for _ in range(_DISPERSION_ROUNDS):
        (moving,) = torch.where((best.dispersion - dispersion).abs() > 1e-8 * dispersion)
        if len(moving) == 0:
            break
        dispersion = best.dispersion
        refit = _search(model, data[moving], best.theta[moving, None], dispersion[moving])
        best = best.replace(moving, _with_dispersion(model, data[moving], refit))
    return best


def _search(model: BoundModel, data: Observations, starts: Tensor, dispersion: Tensor) -> Estimate:
    count, per_set, _ = starts.shape
    sets = torch.arange(count, device=starts.device)
    precision = dispersion[:, None] * model.prior_precision
    objective = Objective(model, data, sets.repeat_interleave(per_set), precision)
    solver = LBFGS(damping=0) if model.function.is_linear else LBFGS()
    minimum = solver.minimize(objective, starts.flatten(0, 1))

    values = minimum.value.masked_fill(minimum.status == Status.NOT_FINITE, torch.inf)
    values = values.view(count, per_set)
    # Mirror images of one optimum differ by rounding: take the first that converged.
    tied = values <= values.amin(1, keepdim=True) * (1 + 1e-9)
    converged = (minimum.status == Status.CONVERGED).view(count, per_set)
    best = sets * per_set + (tied.int() + (tied & converged)).argmax(1)
    point, value, status, iterations = (field[best] for field in minimum)
    return Estimate(point, value, status, iterations, dispersion, starts)


def _with_dispersion(model: BoundModel, data: Observations, fit: Estimate) -> Estimate:
    """Estimate the variance as RSS / (n - effective parameters); NaN where that is 0 / 0."""
    precision = fit.prior_precision(model)
    root = model.information_root(fit.theta, data.x, data.weights)
    used = (root @ whiten(gram_root(root, precision)).basis).square().sum((1, 2))
    deviance = 2 * fit.objective - torch.linalg.vecdot(precision, fit.theta.square())
    freedom = data.y[0].numel() - used
    return fit._replace(
        dispersion=torch.where(freedom > 1e-6, deviance.clamp(min=0) / freedom, torch.nan)
    )
