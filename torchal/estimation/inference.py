"""A fit's errors, intervals and bands, as its user asks for them."""

from collections.abc import Hashable
from functools import cached_property

import torch
from torch import Tensor

from torchal.estimation.fitted import Fitted
from torchal.estimation.uncertainty.delta_method import Method, Uncertainty
from torchal.estimation.uncertainty.intervals import BandKind, Interval, band
from torchal.estimation.uncertainty.levels import require_level
from torchal.models.arrays import Array, require_count
from torchal.models.quantities import Quantity


class Inference(Fitted):
    """Each is computed when first asked for."""

    @property
    def identified(self) -> bool:
        """Whether the data determine every parameter."""
        return not self.undetermined

    @property
    def undetermined(self) -> list[str]:
        """The entries that the data do not determine. Their errors are infinite."""
        return self._named(self._uncertainty.errors.isinf())

    @property
    def at_bounds(self) -> list[str]:
        """The entries that ended on one of their bounds."""
        theta, model = self._best.theta[0], self._model
        ends = (theta <= model.lower) | (theta >= model.upper)
        return self._named(ends | self._uncertainty.at_zero if model.positive.any() else ends)

    @property
    def freedom(self) -> float:
        """The degrees of freedom of the intervals' t; infinite where the noise is known."""
        return self._uncertainty.freedom

    @property
    def stderr(self) -> dict[str, Tensor]:
        """The standard errors, laid out as `parameters`; infinite where undetermined."""
        return self._model.unflatten(self._uncertainty.errors.clone())

    @property
    def covariance(self) -> Tensor:
        """The estimates' covariance, (P, P): infinite or NaN for an undetermined entry."""
        return self._uncertainty.matrix()

    def intervals(self, level: float = 0.95, *, method: Method = None) -> dict[str, Interval]:
        """Confidence intervals. An end that the data leave open is infinite, or at its bound.

        A nonlinear fit's come from the profile likelihood. `method="wald"` asks for the estimate
        plus or minus so many errors, on the log scale for a positive parameter.
        """
        if (key := (require_level(level), method)) not in self._intervals:
            self._intervals[key] = self._uncertainty.intervals(level, method)
        fields = [self._model.unflatten(field.clone()) for field in self._intervals[key]]
        return {name: Interval(*(field[name] for field in fields)) for name in self.parameters}

    def derive(
        self, quantity: Quantity, level: float = 0.95, *, log: bool = False, method: Method = None
    ) -> Interval:
        """A differentiable function of the dict of parameters, or a name, with its uncertainty.

        `log` says that it is positive, so that its limits are sought on the log scale.
        """
        parts = self._uncertainty.derive(quantity, level, log, method)
        return Interval(*(part.squeeze(0) for part in parts))

    def ratio(
        self, name: str, group: Hashable, reference: Hashable, level: float = 0.95
    ) -> Interval:
        """A separate parameter in one group over that in another, such as a relative potency."""
        above, below = f"{name}[{group}]", f"{name}[{reference}]"
        top, bottom = (self.derive(each, level, method="wald") for each in (above, below))

        def quotient(parameters: dict[str, Tensor]) -> Tensor:
            return parameters[above] / parameters[below]

        if ((bottom.low < 0) & (bottom.high > 0)).all():  # by Fieller, no ratio is then too large
            found = self.derive(quotient, level, method="wald")
            return found._replace(low=found.low - torch.inf, high=found.high + torch.inf)
        same_sign = (top.low >= 0) & (bottom.low >= 0) | (top.high < 0) & (bottom.high < 0)
        return self.derive(quotient, level, log=bool((same_sign & (top.estimate != 0)).all()))

    def sample(self, count: int, seed: int = 0) -> dict[str, Tensor]:
        """Plausible parameters, each (count, ...), inside the bounds: log-normal where positive.

        Directions that the data do not see at all stay at the estimate.
        """
        count, seed = require_count(count, "count"), require_count(seed, "seed", minimum=0)
        return torch.vmap(self._model.unflatten)(self._uncertainty.sample(count, seed))

    def band(
        self, x: Array, level: float = 0.95, *, kind: BandKind = "mean", groups: object = None
    ) -> Interval:
        """Pointwise limits on the mean response, the module's output, or one new observation."""
        rows = self._rows(x, groups)
        limits = band(self._model, self._best, self._uncertainty.covariance, rows, level, kind)
        return Interval(*(field.squeeze(1) for field in limits))

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        return Uncertainty(self._model, self._data, self._best)

    @property
    def _rank(self) -> int:
        return int(self._uncertainty.covariance.information.basis.any(1).sum())
