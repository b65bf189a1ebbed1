"""How well a single fit knows its parameters, and functions of them."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor

from torchal.estimation.diagnostics.convergence import on_plateau
from torchal.estimation.diagnostics.residuals import is_exact
from torchal.estimation.observations import Observations
from torchal.estimation.solve import objective as solve
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.noise import held
from torchal.estimation.solve.plan import FitPlan
from torchal.estimation.uncertainty.covariance import Covariance, covariance
from torchal.estimation.uncertainty.intervals import Interval, wald
from torchal.estimation.uncertainty.profile import Scales, profile_limits
from torchal.models.model import BoundModel
from torchal.models.quantities import Quantity, entry_indices, quantity_jacobian
from torchal.numerics.linalg import identity_like
from torchal.numerics.optimiser.lbfgs import Status
from torchal.numerics.optimiser.walker import Objective
from torchal.numerics.streams import Streams

Method = Literal["profile", "wald"] | None
Evaluate = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From points, (B, P), to q quantities, (B, q), and their gradients, (B, q, P)."""


class Uncertainty:
    """One fit's errors and intervals, with bounds and runaway parameters allowed for."""

    _always_profiles = False
    """Whether the fit's objective has the shape of even a covariance that is given."""

    def __init__(
        self, model: BoundModel, data: Observations, fit: Estimate, known: Covariance | None = None
    ) -> None:
        self._model, self._data, self._fit, self._theta = model, data, fit, fit.theta[0]
        is_own = known is None or self._always_profiles
        self._has_profile = is_own and data.weights is None and data.error_weights is None
        self.covariance = covariance(model, data, fit) if known is None else known
        self.freedom = float(self.covariance.freedom)
        self._root = self.covariance.root[0]
        self._linear_errors = self.covariance.stderr(identity_like(self._root)[None])[0]
        self._runaway = torch.zeros_like(self._theta, dtype=torch.bool)
        if is_own:
            errors = self._linear_errors[None]
            self._runaway = on_plateau(model, data, fit, self.covariance, errors)[0]
        self.errors = self._linear_errors.masked_fill(self._runaway, torch.inf)

    @cached_property
    def at_zero(self) -> Tensor:
        """Positive parameters that the data push to 0, where a log scale means nothing."""
        return self._model.positive & self.errors.isfinite() & (self._theta < 1e-4 * self.errors)

    def matrix(self) -> Tensor:
        return self.covariance.matrix(self.errors[None])[0]

    def intervals(self, level: float, method: Method, entries: list[int] | None = None) -> Interval:
        """Of every entry, or of those."""
        model, units = self._model, identity_like(self._root)[entries or slice(None)]
        index = units.argmax(1)
        reach, logs = self.covariance.reach(units, level), (model.positive & ~self.at_zero)[index]
        limits = wald(self._theta[index], self.errors[index], reach, logs)
        if self._profiles(method, len(index), curved=False):
            limits = self._profiled(
                limits,
                lambda theta: (theta[:, index], units.expand(len(theta), -1, -1)),
                reach,
                logs,
            )
        low, high = limits.low.maximum(model.lower[index]), limits.high.minimum(model.upper[index])
        return limits._replace(low=low, high=high)

    def derive(self, quantity: Quantity, level: float, log: bool, method: Method) -> Interval:
        evaluate = partial(quantity_jacobian, self._model, quantity)
        values, gradients = evaluate(self._theta[None])
        if not (values.sum() + gradients.sum()).isfinite() or (log and (values <= 0).any()):
            raise ValueError(
                f"The quantity is {values[0, :6].tolist()} at the estimates; it must be finite"
                f"{', positive' if log else ''} and differentiable there."
            )
        if isinstance(quantity, str) and not log:
            entries = entry_indices(self._model, [quantity], "The quantity")
            return self.intervals(level, method, entries)
        errors = self.covariance.stderr(gradients)[0]
        # What rests on a parameter that has run away is no better known than that parameter.
        own = (gradients[0] * self._linear_errors).abs().masked_fill(~self._runaway, 0).amax(1)
        errors = errors.masked_fill((own > 0) & (errors > 1e-3 * own), torch.inf)
        reach = self.covariance.reach(gradients[0], level)
        limits = wald(values[0], errors, reach, log)
        if not self._profiles(method, len(errors), curved=True):
            return limits
        return self._profiled(
            limits, evaluate, reach, torch.full_like(errors, log, dtype=torch.bool)
        )

    def _profiles(self, method: Method, count: int, curved: bool) -> bool:
        if method not in (None, "profile", "wald"):
            raise ValueError(f"method={method!r} is not valid; use 'profile' or 'wald'.")
        if method == "profile" and not self._has_profile:
            raise ValueError(
                "Sandwich errors and ensembles have no profile likelihood; leave method out."
            )
        if method is not None or not self._has_profile:
            return method == "profile"
        is_curved = curved or not self._model.is_linear or self._data.censored is not None
        return is_curved and FitPlan.of(self._model, self._data).affords_profiles(count)

    def _profiled(
        self, limits: Interval, evaluate: Evaluate, reach: Tensor, logs: Tensor
    ) -> Interval:
        """Wald's `limits` stay where they are rounding, or the fit has no noise or no optimum."""
        margins = reach * limits.stderr / limits.estimate.where(logs, 1.0)
        wanted = (limits.stderr > 1e-7 * limits.estimate.abs()) & reach.isfinite()
        (kept,) = torch.where(wanted)
        has_noise = self._root.isfinite().all() & ~is_exact(self._model, self._data, self._fit)
        has_optimum = self._fit.status in (Status.CONVERGED, Status.UNBOUNDED)
        if len(kept) == 0 or not (has_noise and has_optimum):
            return limits

        def targets(theta: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
            rows, which = torch.arange(len(theta), device=theta.device), kept[which]
            values, gradients = (part[rows, which] for part in evaluate(theta))
            scales = values.where(logs[which], 1.0)
            return values.log().where(logs[which], values), gradients / scales[:, None]

        scales = Scales(margins[kept], reach[kept] * self._fit.dispersion.sqrt(), logs[kept])
        objective = partial(_objective, self._model, self._data, self._fit)
        ends = profile_limits(self._model, objective, self._theta, targets, scales)
        low, high = (end.exp().where(logs[kept], end) for end in ends)
        return limits._replace(
            low=limits.low.index_copy(0, kept, low), high=limits.high.index_copy(0, kept, high)
        )

    def sample(self, count: int, seed: int) -> Tensor:
        """(count, P)."""
        theta, model = self._theta, self._model
        if not self._root.isfinite().all():
            raise ValueError(
                "The fit has no residuals to estimate its noise from; add rows, or give the sd."
            )
        normal = Streams(seed, range(1), theta.device).normal("sample", count, len(theta))[0]
        shifts = normal @ self._root.T
        scaled = theta * (shifts / theta).clamp(-20, 20).exp()
        draws = torch.where(model.positive & ~self.at_zero, scaled, theta + shifts)
        return torch.where(model.positive, draws.abs(), draws).clamp(model.lower, model.upper)


def _objective(model: BoundModel, data: Observations, fit: Estimate, count: int) -> Objective:
    data, likelihood = held(model, fit.weighed(model, data), fit.theta)
    owners = fit.status.new_zeros(count)
    return solve.Objective(model, data, owners, fit.prior_precision(model), likelihood)
