"""A single fit as its user sees it."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchal.estimation.diagnostics.lack_of_fit import LackOfFit, lack_of_fit
from torchal.estimation.diagnostics.residuals import (
    is_exact,
    is_overdispersed,
    leverages,
    outlying,
    overdispersion,
    studentised,
)
from torchal.estimation.diagnostics.verdict import describe, warn
from torchal.estimation.growth import growth_remarks, uneven_noise
from torchal.estimation.log_likelihood import log_likelihood
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.noise import differs_by_output
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.solve.plan import FitPlan, traits_of
from torchal.estimation.summary import Summary, summarise
from torchal.estimation.uncertainty.delta_method import Method, Uncertainty
from torchal.estimation.uncertainty.intervals import BandKind, Interval, band
from torchal.estimation.uncertainty.levels import require_level
from torchal.models.arrays import Array, require_count
from torchal.models.derivatives.backends import Derivatives
from torchal.models.likelihoods import Likelihood
from torchal.models.likelihoods.traits import Traits
from torchal.models.model import BoundModel, Model
from torchal.models.quantities import Quantity, entry_names
from torchal.numerics.optimiser.lbfgs import LBFGS, Status
from torchal.prose import listed


class Fit:
    """Estimated parameters, their uncertainty, and predictions.

    Vectors and matrices are in the order of `names`. Errors are computed when first asked for.
    """

    def __init__(
        self, model: BoundModel, data: Observations, best: Estimate, notes: Sequence[str] = ()
    ) -> None:
        self._model, self._data, self._best, self._notes = model, data, best, tuple(notes)
        self._status = int(best.status)
        self._intervals: dict[tuple[float, Method], Interval] = {}
        self._growth_was_sought, self._growth_parameters = False, 0
        self._gaps: tuple[Tensor, Tensor] | None = None
        self.parameters = model.unflatten(best.theta[0].clone())
        """The estimates: each trainable parameter's name, and a tensor of its shape."""
        self.converged = self._status == Status.CONVERGED
        """Whether the search reached an optimum. If not, `message` says why."""
        self.separated = self._status == Status.UNBOUNDED
        """Whether counts or classes are matched only as some parameters run to infinity."""
        self.regularised = bool(best.ridge.any())
        """Whether the fit has a prior whose widths the evidence chose."""
        self.sandwich = data.weights is not None or data.error_weights is not None
        """Whether the errors come from the residuals themselves, and not from the likelihood."""
        self.iterations = int(best.iterations)
        """The iterations of the search that won."""
        self.objective = float(best.objective)
        """Half the deviance plus the prior's penalty; an unknown sd counts as 1."""
        self.starts = best.starts[0]
        """Where the searches began, (S, P)."""

    @cached_property
    def model(self) -> Model:
        """A new model, whose module gives `predict`'s answers, in the dtype of its inputs."""
        return self._model.at(self._best.theta[0])

    @property
    def x(self) -> Tensor:
        """The inputs, as the rows that the module was given."""
        return (self._data.x[0] if self._gaps is None else self._gaps[0]).clone()

    @property
    def y(self) -> Tensor:
        """The responses; counts from different numbers of trials are put on the likelihood's."""
        y = self._model.likelihood.decode(self._data.y[0]).clone()
        if self._gaps is not None:
            y = y.double()
            y[self._gaps[1]] = torch.nan
        return y

    @property
    def censored(self) -> Tensor:
        """Shaped as `y`: -1 where the response is below it, +1 where above, and otherwise 0."""
        sides = self._data.censored
        return (torch.zeros_like(self._data.y) if sides is None else sides)[0].squeeze(1).long()

    @property
    def used(self) -> Tensor:
        """Which rows count, (n,): all but those with a weight of 0."""
        return self._data.counted[0].any(1)

    @property
    def rows_used(self) -> int:
        """How many rows count."""
        return int(self.used.sum())

    @cached_property
    def names(self) -> list[str]:
        """A name for each entry of each parameter, such as "K" or "weight[0,1]"."""
        return entry_names(self._model)

    @property
    def message(self) -> str:
        """How the search ended, and what to do if it failed."""
        names = listed(self.undetermined) if self.separated else ""
        return " ".join(
            [describe(self._model, self._status, names, self.regularised), *self._notes]
        )

    @property
    def derivatives(self) -> Derivatives:
        """The `way` by which the Jacobians came, and the `reason` why no faster one served."""
        return self._model.derivatives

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
    def sd(self) -> float | Tensor | None:
        """The estimated noise sd, for each output if they differ; None if none was estimated."""
        if not self._model.likelihood.estimates_dispersion:
            return None
        sds = (self._best.dispersion * self._best.spread[0]).sqrt()
        if differs_by_output(self._model):
            return sds.masked_fill(~self._data.filled().counted[0].any(0), torch.nan)
        return float(sds[0])

    @property
    def freedom(self) -> float:
        """The degrees of freedom of the intervals' t; infinite where the noise is known."""
        return self._uncertainty.freedom

    @cached_property
    def deviance(self) -> float:
        """Twice the weighted loss: for `Gaussian()`, the residual sum of squares."""
        data = self._data.filled()
        data = replace(data, noise_scale=self._best.weighed(self._model, data).noise_scale)
        outputs = self._best.outputs(self._model, data.x)
        return 2 * float(data.scaled(data.loss(self._model.likelihood, outputs)).sum())

    @cached_property
    def log_likelihood(self) -> float:
        """With all its constants, at the likeliest sd if that is unknown, and without a prior."""
        return float(log_likelihood(self._model, self._data, self._best))

    @property
    def aic(self) -> float:
        """Akaike's criterion. Of several models of the same responses, the least predicts best."""
        return 2 * (self._rank + self._noise_parameters - self.log_likelihood)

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
        positive = bool(
            (
                self.derive(above, method="wald").estimate
                * self.derive(below, method="wald").estimate
                > 0
            ).all()
        )
        return self.derive(lambda p: p[above] / p[below], level, log=positive)

    @property
    def groups(self) -> list[Hashable] | None:
        """Each row's label, if the fit has groups."""
        return None

    @property
    def group_parameters(self) -> dict[Hashable, dict[str, Tensor]]:
        """The module's parameters in each group. Random ones lean towards the typical value."""
        return {}

    @property
    def group_sd(self) -> dict[str, float]:
        """Each random parameter's sd between groups: of its logarithm, if it is positive."""
        return {}

    def by_group(self) -> "Fit":
        """The fit in which the random parameters are separate: each group's own estimates."""
        return self

    def sample(self, count: int, seed: int = 0) -> dict[str, Tensor]:
        """Plausible parameters, each (count, ...), inside the bounds: log-normal where positive.

        Directions that the data do not see at all stay at the estimate.
        """
        count, seed = require_count(count, "count"), require_count(seed, "seed", minimum=0)
        return torch.vmap(self._model.unflatten)(self._uncertainty.sample(count, seed))

    def predict(self, x: Array, *, groups: object = None) -> Tensor:
        """The fitted module's output: (n,), or (n, c) for several outputs.

        `groups` is one label, or one for each row. Without it, the group is a typical one.
        """
        rows = self._rows(x, groups)
        return self._best.outputs(self._model, rows[None])[0].squeeze(1)

    def band(
        self, x: Array, level: float = 0.95, *, kind: BandKind = "mean", groups: object = None
    ) -> Interval:
        """Pointwise limits on the mean response, the module's output, or one new observation."""
        rows = self._rows(x, groups)
        limits = band(self._model, self._best, self._uncertainty.covariance, rows, level, kind)
        return Interval(*(field.squeeze(1) for field in limits))

    @property
    def residuals(self) -> Tensor:
        """Studentised residuals, about N(0, 1): (n,) or (n, c), and NaN for one left out."""
        return self._residuals.squeeze(1).clone()

    def outliers(self, level: float = 0.05) -> list[int]:
        """The rows too far from the fit for chance. Clean data show any in `level` of all fits.

        Where the data as a whole scatter more than stated, a row is judged by the others' scatter.
        """
        residuals, level = self._residuals, require_level(level)
        flags = outlying(residuals, float(self._best.freedom), level)
        if flags.any() and (uneven := self._uneven_noise) is not None:
            sizes = uneven.noise_variance(self._best.outputs(self._model, self._data.x)[0]).sqrt()
            residuals = residuals / sizes / (residuals / sizes).square().nanmean(0).sqrt()
            flags &= outlying(residuals, float(self._best.freedom), level)
        if flags.any() and FitPlan(self._model).affords_covariance and self._scatters_too_much:
            # The stated variance is then no yardstick, so a row must also stand out from the rest.
            spare = int(residuals.isfinite().sum()) - self._rank
            flags &= outlying(residuals / residuals.square().nanmean().sqrt(), spare, level)
        return [] if self._is_exact else flags.nonzero()[:, 0].tolist()

    def lack_of_fit(self) -> LackOfFit | None:
        """A test of the model's shape, or None if the data leave no room for one."""
        tests = lack_of_fit(self._model, self._data, self._best, self._spent_on_groups)
        statistic, freedom, spare, p_value, pure_error = map(float, tests)
        if math.isnan(p_value) or self.separated or self._is_exact:
            return None
        return LackOfFit(statistic, int(freedom), spare, p_value, bool(pure_error))

    @cached_property
    def overdispersion(self) -> float | None:
        """The residuals' variance over what the likelihood states; None if it states none."""
        if self._model.likelihood.estimates_dispersion:
            return None
        return overdispersion(self._model, self._data, self._best, self._rank)

    @property
    def overdispersed(self) -> bool:
        """Whether the residuals vary so much more than stated that the errors are too small."""
        return not self.sandwich and self._scatters_too_much

    def summary(self, level: float = 0.95, rows: Sequence[object] | None = None) -> Summary:
        """The estimates and every verdict on them, as text that a notebook shows as a table.

        `rows` are the names by which to call the rows, in place of their numbers.
        """
        if rows is not None and len(rows) != (count := self._data.y.shape[1]):
            raise ValueError(f"rows has {len(rows)} names; give one for each of {count} rows.")
        return summarise(self, require_level(level), rows)

    def __repr__(self) -> str:
        count = len(self._model.start)
        shown = f"{count} parameters"
        if count <= 12:
            pairs = zip(self.names, self._best.theta[0].tolist(), strict=True)
            shown = ", ".join(f"{name}={value:.6g}" for name, value in pairs)
        return f"Fit({shown}, converged={self.converged}{', regularised=True' * self.regularised})"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _rows(self, x: Array, groups: object) -> Tensor:
        if groups is not None:
            raise ValueError("This fit has no groups; leave groups out.")
        return self._model.rows(x)

    def _with_gaps(self, x: Tensor, unread: Tensor) -> Self:
        """Rows with no reading hold stand-ins, at no weight. Show them as they were given."""
        self._gaps = (x, unread) if unread.any() else None
        return self

    def _refitted(self, likelihood: Likelihood) -> "Fit":
        model = self._model.with_likelihood(likelihood)
        best = estimate(model, self._data, self._best.theta[:, None], solver=LBFGS(1e-14))
        return type(self)(model, self._data, best._replace(starts=self._best.starts))

    def _remarks(self) -> Iterator[str]:
        """What the summary has to say of the noise, beyond its size."""
        return growth_remarks(self)

    @cached_property
    def _uneven_noise(self) -> Likelihood | None:
        return uneven_noise(self)

    @property
    def _has_residuals(self) -> bool:
        """Whether they show the noise: they are more than rounding, and no fitted prior's doing."""
        return not (self.regularised or self._is_exact)

    @cached_property
    def _is_exact(self) -> bool:
        return bool(is_exact(self._model, self._data, self._best))

    @property
    def _spent_on_groups(self) -> int:
        return 0

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        return Uncertainty(self._model, self._data, self._best)

    @cached_property
    def _residuals(self) -> Tensor:
        return studentised(self._model, self._data, self._best, self._leverage())[0]

    def _leverage(self) -> Tensor | None:
        if not FitPlan(self._model).affords_covariance:
            return None
        whitener = self._uncertainty.covariance.information.basis
        return leverages(self._model, self._data, self._best, whitener)

    @property
    def _traits(self) -> Traits:
        return traits_of(self._model)

    @property
    def _rank(self) -> int:
        return int(self._uncertainty.covariance.information.basis.any(1).sum())

    @property
    def _noise_parameters(self) -> int:
        sds = self._model.output_count if differs_by_output(self._model) else 1
        return sds * self._model.likelihood.estimates_dispersion + self._growth_parameters

    @property
    def _scatters_too_much(self) -> bool:
        ratio = self.overdispersion
        return ratio is not None and is_overdispersed(self._model, self._data, ratio)

    def _named(self, marked: Tensor) -> list[str]:
        return [self.names[index] for index in marked.nonzero()[:, 0].tolist()]


def warned(fit: Fit) -> Fit:
    """The fit on its way to the user, with a warning if it did not converge."""
    if not fit.converged:
        warn(fit._status, fit.message)
    return fit
