"""A single fit as its user sees it."""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property

import scipy.special
import torch
from torch import Tensor

from torchal.estimation import diagnosis
from torchal.estimation.covariance import MAX_PARAMETERS, Covariance, covariance
from torchal.estimation.estimate import Estimate
from torchal.estimation.intervals import (
    BandKind,
    Interval,
    band,
    critical_value,
    require_level,
    wald,
)
from torchal.estimation.lack_of_fit import LackOfFit, lack_of_fit
from torchal.estimation.noise import differs_by_output
from torchal.estimation.objective import Observations
from torchal.estimation.residuals import is_exact, outlying, pearson, studentised
from torchal.estimation.search import affords_fisher
from torchal.estimation.summary import Summary, listed, summarise
from torchal.estimation.tiles import fitted_outputs
from torchal.models.data import Array, require_count
from torchal.models.likelihoods import Binomial, Categorical
from torchal.models.model import BoundModel, Model
from torchal.models.quantities import Quantity, entry_indices, entry_names, quantity_jacobian
from torchal.numerics.lbfgs import Status
from torchal.numerics.linalg import identity_like
from torchal.numerics.streams import Streams

_MESSAGES = {
    Status.CONVERGED: "The fit converged.",
    Status.OUT_OF_ITERATIONS: (
        "The fit was still improving at its last iteration, so the parameters may be running off "
        "to infinity; set prior_sd, use a smaller model, start nearer or raise max_iterations."
    ),
    Status.STALLED: (
        "The fit stopped short of an optimum: at a kink, at the edge of the module's domain, where "
        "it predicts with certainty, or at parameters of 0 that have no gradient; start elsewhere "
        "or raise restarts."
    ),
    Status.NOT_FINITE: (
        "The module's output or gradient is NaN or infinite at every start; give it starting "
        "parameters at which it is defined for all the inputs."
    ),
    Status.UNBOUNDED: (
        "The data show perfect separation, so {names} can grow without limit; set prior_sd, use a "
        "smaller model, or measure where the outcomes overlap."
    ),
}
_REGULARISED = " A weak prior was added, because the data alone could not settle the parameters."


class ConvergenceWarning(UserWarning):
    """A fit stopped short of an optimum, or there is none."""


class Fit:
    """Estimated parameters, their uncertainty, and predictions.

    `converged` says that the search reached an optimum, and `identified` that the data determine
    every parameter. Vectors and matrices are in the order of `names`.
    """

    def __init__(self, model: BoundModel, data: Observations, best: Estimate) -> None:
        """Unwrap a batch of one."""
        self._model, self._data, self._best = model, data, best
        self._status = Status(int(best.status))
        self.converged = self._status == Status.CONVERGED
        self.separated = self._status == Status.UNBOUNDED
        self.regularised = bool(best.ridge.any())
        """Whether a strategy added a prior of its own, because the data needed one."""
        self.sandwich = data.weights is not None or data.error_weights is not None
        """Whether the errors come from the residuals themselves, and not from the likelihood."""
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

    @property
    def x(self) -> Tensor:
        return self._data.x[0].clone()

    @property
    def y(self) -> Tensor:
        """The responses; counts from different numbers of trials are put on the likelihood's."""
        return self._model.likelihood.decode(self._data.y[0]).clone()

    @property
    def used(self) -> Tensor:
        """Which rows count, (n,): all but those with a weight of 0."""
        return self._data.counted[0].any(1)

    @property
    def rows_used(self) -> int:
        return int(self.used.sum())

    @cached_property
    def names(self) -> list[str]:
        """One for each entry of each parameter, such as "K" or "weight[0,1]"."""
        return entry_names(self._model)

    @property
    def message(self) -> str:
        names = listed(self.undetermined) if self.separated else ""
        return _MESSAGES[self._status].format(names=names) + _REGULARISED * self.regularised

    @property
    def identified(self) -> bool:
        return not self.undetermined

    @property
    def undetermined(self) -> list[str]:
        """The entries that the data do not determine. Their errors are infinite."""
        return self._named(self._errors.isinf())

    @property
    def at_bounds(self) -> list[str]:
        """The entries that ended on one of their bounds."""
        theta, model = self._best.theta[0], self._model
        return self._named((theta <= model.lower) | (theta >= model.upper) | self._at_zero)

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
        return float(self._covariance.freedom)

    @cached_property
    def deviance(self) -> float:
        """Twice the weighted loss: for `Gaussian()`, the residual sum of squares."""
        data = self._data.filled()
        outputs = fitted_outputs(self._model, data.x, self._best.theta)
        return 2 * float(data.scaled(self._model.likelihood.loss(outputs, data.y)).sum())

    @property
    def stderr(self) -> dict[str, Tensor]:
        return self._model.function.unflatten(self._errors.clone())

    @property
    def covariance(self) -> Tensor:
        """(P, P). An undetermined entry has an infinite variance, and NaN covariances."""
        root, lost = self._covariance.root[0], self._errors.isinf()
        matrix = (root @ root.T).masked_fill(lost | lost[:, None], torch.nan)
        return matrix.diagonal_scatter(self._errors.square())

    def intervals(self, level: float = 0.95) -> dict[str, Interval]:
        """Confidence intervals inside the bounds, on the log scale for positive parameters."""
        fields = [self._model.function.unflatten(field) for field in self._intervals(level)]
        return {name: Interval(*(field[name] for field in fields)) for name in self.parameters}

    def derive(self, quantity: Quantity, level: float = 0.95, *, log: bool = False) -> Interval:
        """A differentiable function of the dict of parameters, or a name, with its uncertainty.

        With `log`, the limits of a positive quantity are the estimate times or divided by a factor.
        """
        values, gradients = quantity_jacobian(self._model, quantity, self._best.theta)
        if not (values.sum() + gradients.sum()).isfinite() or (log and (values <= 0).any()):
            raise ValueError(
                f"The quantity is {values[0, :6].tolist()} at the estimates; it must be finite"
                f"{', positive' if log else ''} and differentiable there."
            )
        if isinstance(quantity, str) and not log:
            entries = entry_indices(self._model, [quantity], "The quantity")
            return Interval(*(field[entries].squeeze(0) for field in self._intervals(level)))
        errors = self._covariance.stderr(gradients)[0]
        # What rests on a parameter that has run away is no better known than that parameter.
        own = (gradients[0] * self._linear_errors).abs().masked_fill(~self._runaway, 0).amax(1)
        errors = errors.masked_fill((own > 0) & (errors > 1e-3 * own), torch.inf)
        interval = wald(values[0], errors, critical_value(level, self.freedom), log)
        return Interval(*(field.squeeze(0) for field in interval))

    def sample(self, count: int, seed: int = 0) -> dict[str, Tensor]:
        """Plausible parameters, each (count, ...), inside the bounds: log-normal where positive.

        Directions that the data do not see at all stay at the estimate.
        """
        theta, root, model = self._best.theta[0], self._covariance.root[0], self._model
        if not root.isfinite().all():
            raise ValueError(
                "The fit has no residuals to estimate its noise from; add rows, or give the sd."
            )
        streams = Streams(require_count(seed, "seed", minimum=0), range(1), theta.device)
        shifts = streams.normal("sample", require_count(count, "count"), len(theta))[0] @ root.T
        scaled = theta * (shifts / theta).clamp(-20, 20).exp()
        draws = torch.where(model.positive & ~self._at_zero, scaled, theta + shifts)
        draws = torch.where(model.positive, draws.abs(), draws).clamp(model.lower, model.upper)
        return torch.vmap(model.function.unflatten)(draws)

    def predict(self, x: Array) -> Tensor:
        """The fitted module's output: (n,), or (n, c) for several outputs."""
        rows = self._model.rows(x)
        return fitted_outputs(self._model, rows[None], self._best.theta)[0].squeeze(1)

    def band(self, x: Array, level: float = 0.95, *, kind: BandKind = "mean") -> Interval:
        """Pointwise limits on the mean response, the module's output, or one new observation."""
        limits = band(self._model, self._best, self._covariance, self._model.rows(x), level, kind)
        return Interval(*(field.squeeze(1) for field in limits))

    @property
    def residuals(self) -> Tensor:
        """Studentised, so about N(0, 1): (n,) or (n, c), with NaN for a response left out."""
        return self._residuals.squeeze(1).clone()

    def outliers(self, level: float = 0.05) -> list[int]:
        """The rows too far from the fit for chance. Clean data show any in `level` of all fits."""
        flags = outlying(self._residuals, float(self._best.freedom), require_level(level))
        exact = is_exact(self._model, self._data, self._best)
        return (flags & ~exact).nonzero()[:, 0].tolist()

    def lack_of_fit(self) -> LackOfFit | None:
        """A test of the model's shape, or None if the data leave no room for one."""
        tests = lack_of_fit(self._model, self._data, self._best)
        statistic, freedom, spare, p_value, pure_error = map(float, tests)
        if math.isnan(p_value) or self.separated:
            return None
        return LackOfFit(statistic, int(freedom), spare, p_value, bool(pure_error))

    @property
    def overdispersion(self) -> float | None:
        """The residuals' variance over what the likelihood states; None if it states none."""
        likelihood, data = self._model.likelihood, self._data.filled()
        counted = data.counted
        spare = int(counted.sum()) - int(self._covariance.whitener.any(1).sum())
        if self._residuals.shape[1] < counted.shape[2]:  # a row of class shares sums to 1
            spare -= self.rows_used
        if likelihood.estimates_dispersion or spare < 1:
            return None
        return float(pearson(self._model, data, self._best)[counted].square().sum()) / spare

    @property
    def overdispersed(self) -> bool:
        """Whether the residuals vary so much more than stated that the errors are too small."""
        ratio, likelihood = self.overdispersion, self._model.likelihood
        # A single trial's scatter follows from its mean, and cannot be too large.
        binary = isinstance(likelihood, Binomial) and likelihood.trials == 1
        single = isinstance(likelihood, Categorical) or (binary and not self.y.frac().any())
        if ratio is None or ratio <= 1.5 or single or self.sandwich:
            return False
        spare = max(self.rows_used - len(self.names), 1)
        return bool(scipy.special.chdtrc(spare, ratio * spare) < 0.01)

    def summary(self, level: float = 0.95, rows: Sequence[object] | None = None) -> Summary:
        """The estimates and every verdict on them, as text that a notebook shows as a table.

        `rows` are the names by which to call the rows, in place of their numbers.
        """
        if rows is not None and len(rows) != (count := self._data.y.shape[1]):
            raise ValueError(f"rows has {len(rows)} names; give one for each of {count} rows.")
        return summarise(self, require_level(level), None if rows is None else list(rows))

    def checked(self) -> "Fit":
        """This fit, after raising if it never began or warning if it stopped short."""
        if self._status == Status.NOT_FINITE:
            diagnosis.require_differentiable(self._model, self._data.x[0], self._best.theta)
            diagnosis.require_finite_loss(self._model, self._data.filled(), self._best.theta)
            raise ValueError(self.message)
        if not self.converged:
            if not self.separated and affords_fisher(self._model):
                diagnosis.require_open_path(self._model, self._data, self._best)
            warnings.warn(self.message, ConvergenceWarning, stacklevel=3)
        return self

    def __repr__(self) -> str:
        count = len(self._model.start)
        shown = f"{count} parameters"
        if count <= 12:
            pairs = zip(self.names, self._best.theta[0].tolist(), strict=True)
            shown = ", ".join(f"{name}={value:.6g}" for name, value in pairs)
        return f"Fit({shown}, converged={self.converged}{', regularised=True' * self.regularised})"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @cached_property
    def _covariance(self) -> Covariance:
        return covariance(self._model, self._data, self._best)

    @cached_property
    def _linear_errors(self) -> Tensor:
        root = self._covariance.root
        return self._covariance.stderr(identity_like(root)[None])[0]

    @cached_property
    def _runaway(self) -> Tensor:
        fit = self._model, self._data, self._best
        return diagnosis.on_plateau(*fit, self._covariance, self._linear_errors)

    @cached_property
    def _errors(self) -> Tensor:
        return self._linear_errors.masked_fill(self._runaway, torch.inf)

    @property
    def _at_zero(self) -> Tensor:
        """Positive parameters that the data push to 0, where a log scale means nothing."""
        positive = self._model.positive
        if not positive.any():
            return positive
        return positive & self._errors.isfinite() & (self._best.theta[0] < 1e-4 * self._errors)

    @cached_property
    def _residuals(self) -> Tensor:
        dense = len(self._model.start) <= MAX_PARAMETERS
        whitener = self._covariance.whitener if dense else None
        return studentised(self._model, self._data, self._best, whitener)[0]

    def _intervals(self, level: float) -> Interval:
        model, reach = self._model, critical_value(level, self.freedom)
        theta, errors = self._best.theta[0].clone(), self._errors.clone()
        _, _, low, high = wald(theta, errors, reach, model.positive & ~self._at_zero)
        return Interval(theta, errors, low.maximum(model.lower), high.minimum(model.upper))

    def _named(self, marked: Tensor) -> list[str]:
        return [self.names[index] for index in marked.nonzero()[:, 0].tolist()]
