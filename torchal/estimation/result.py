"""A single fit as its user sees it, with the checks of its residuals."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from torch import Tensor

from torchal.estimation.diagnostics.lack_of_fit import LackOfFit, Tests, lack_of_fit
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
from torchal.estimation.inference import Inference
from torchal.estimation.solve.noise import differs_by_output
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.solve.plan import FitPlan
from torchal.estimation.summary import Summary, summarise
from torchal.estimation.uncertainty.levels import require_level
from torchal.models.likelihoods import Likelihood
from torchal.numerics.optimiser.lbfgs import LBFGS
from torchal.prose import listed


class Fit(Inference):
    """Estimated parameters, their uncertainty, and predictions.

    Vectors and matrices are in the order of `names`. Errors are computed when first asked for.
    """

    @property
    def message(self) -> str:
        """How the search ended, and what to do if it failed."""
        names = listed(self.undetermined) if self.separated else ""
        return " ".join(
            [describe(self._model, self._status, names, self.regularised), *self._notes]
        )

    @property
    def aic(self) -> float:
        """Akaike's criterion. Of several models of the same responses, the least predicts best."""
        return 2 * (self._rank + self._noise_parameters - self.log_likelihood)

    def by_group(self) -> "Fit":
        """The fit in which the random parameters are separate: each group's own estimates."""
        return self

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
        statistic, freedom, spare, p_value, pure_error = map(float, self._shape_tests)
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
    def _shape_tests(self) -> Tests:
        return lack_of_fit(self._model, self._data, self._best, self._spent_on_groups)

    @cached_property
    def _residuals(self) -> Tensor:
        return studentised(self._model, self._data, self._best, self._leverage())[0]

    def _leverage(self) -> Tensor | None:
        if not FitPlan(self._model).affords_covariance:
            return None
        whitener = self._uncertainty.covariance.information.basis
        return leverages(self._model, self._data, self._best, whitener)

    def _influences(self) -> Tensor:
        """How far one sd of noise in each response moves the estimates, (n c, P)."""
        model, best = self._model, self._best
        data, basis = (
            best.weighed(model, self._data),
            self._uncertainty.covariance.information.basis,
        )
        factors = data.factors(model.likelihood, *model.jacobian(best.theta, data.x))
        return (factors.flatten(1, 2) @ basis @ basis.mT)[0] * best.dispersion.sqrt()

    @property
    def _noise_parameters(self) -> int:
        sds = self._model.output_count if differs_by_output(self._model) else 1
        return sds * self._model.likelihood.estimates_dispersion + self._growth_parameters

    @property
    def _scatters_too_much(self) -> bool:
        ratio = self.overdispersion
        return ratio is not None and is_overdispersed(self._model, self._data, ratio)


def warned(fit: Fit) -> Fit:
    """The fit on its way to the user, with a warning if it did not converge."""
    if not fit.converged:
        warn(fit._status, fit.message)
    return fit
