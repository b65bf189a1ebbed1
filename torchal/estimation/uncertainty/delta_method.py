"""How well a single fit knows its parameters, and functions of them."""

from functools import cached_property

import torch
from torch import Tensor

from torchal.estimation.diagnostics.convergence import on_plateau
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.uncertainty.covariance import Covariance, covariance
from torchal.estimation.uncertainty.intervals import Interval, wald
from torchal.models.model import BoundModel
from torchal.models.quantities import Quantity, entry_indices, quantity_jacobian
from torchal.numerics.linalg import identity_like
from torchal.numerics.streams import Streams


class Uncertainty:
    """The delta method for a batch of one fit, with bounds and runaway parameters allowed for."""

    def __init__(
        self, model: BoundModel, data: Observations, fit: Estimate, known: Covariance | None = None
    ) -> None:
        self._model, self._theta = model, fit.theta[0]
        self.covariance = covariance(model, data, fit) if known is None else known
        self.freedom = float(self.covariance.freedom)
        self._root = self.covariance.root[0]
        self._linear_errors = self.covariance.stderr(identity_like(self._root)[None])[0]
        self._runaway = torch.zeros_like(self._theta, dtype=torch.bool)
        if known is None:
            self._runaway = on_plateau(model, data, fit, self.covariance, self._linear_errors)
        self.errors = self._linear_errors.masked_fill(self._runaway, torch.inf)

    @cached_property
    def at_zero(self) -> Tensor:
        """Positive parameters that the data push to 0, where a log scale means nothing."""
        return self._model.positive & self.errors.isfinite() & (self._theta < 1e-4 * self.errors)

    def matrix(self) -> Tensor:
        lost = self.errors.isinf()
        matrix = (self._root @ self._root.T).masked_fill(lost | lost[:, None], torch.nan)
        return matrix.diagonal_scatter(self.errors.square())

    def intervals(self, level: float) -> Interval:
        model, reach = self._model, self.covariance.reach(identity_like(self._root), level)
        theta, errors = self._theta.clone(), self.errors.clone()
        _, _, low, high = wald(theta, errors, reach, model.positive & ~self.at_zero)
        return Interval(theta, errors, low.maximum(model.lower), high.minimum(model.upper))

    def derive(self, quantity: Quantity, level: float, log: bool) -> Interval:
        values, gradients = quantity_jacobian(self._model, quantity, self._theta[None])
        if not (values.sum() + gradients.sum()).isfinite() or (log and (values <= 0).any()):
            raise ValueError(
                f"The quantity is {values[0, :6].tolist()} at the estimates; it must be finite"
                f"{', positive' if log else ''} and differentiable there."
            )
        if isinstance(quantity, str) and not log:
            entries = entry_indices(self._model, [quantity], "The quantity")
            return Interval(*(field[entries] for field in self.intervals(level)))
        errors = self.covariance.stderr(gradients)[0]
        # What rests on a parameter that has run away is no better known than that parameter.
        own = (gradients[0] * self._linear_errors).abs().masked_fill(~self._runaway, 0).amax(1)
        errors = errors.masked_fill((own > 0) & (errors > 1e-3 * own), torch.inf)
        return wald(values[0], errors, self.covariance.reach(gradients[0], level), log)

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
