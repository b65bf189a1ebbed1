"""What a fit is before any error is computed: its data, estimates and predictions."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchal.estimation.log_likelihood import log_likelihood
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import traits_of
from torchal.estimation.uncertainty.delta_method import Method
from torchal.estimation.uncertainty.intervals import Interval
from torchal.models.arrays import Array
from torchal.models.derivatives.backends import Derivatives
from torchal.models.likelihoods.traits import Traits
from torchal.models.model import BoundModel, Model
from torchal.models.quantities import entry_names
from torchal.numerics.optimiser.lbfgs import Status


class Fitted:
    """A batch of one, unwrapped. `Fit` adds its uncertainty and its checks."""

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
        """Whether the fit has a prior whose widths were chosen from the data."""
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
    def derivatives(self) -> Derivatives:
        """The `way` by which the Jacobians came, and the `reason` why no faster one served."""
        return self._model.derivatives

    @property
    def sd(self) -> float | Tensor | None:
        """The estimated noise sd, for each output if they differ; None if none was estimated."""
        if not self._model.likelihood.estimates_dispersion:
            return None
        sd = self._best.sds(self._model, self._data)[0]
        return sd if sd.ndim else float(sd)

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

    def predict(self, x: Array, *, groups: object = None) -> Tensor:
        """The fitted module's output: (n,), or (n, c) for several outputs.

        `groups` is one label, or one for each row. Without it, the group is a typical one.
        """
        rows = self._rows(x, groups)
        return self._best.outputs(self._model, rows[None])[0].squeeze(1)

    def _rows(self, x: Array, groups: object) -> Tensor:
        if groups is not None:
            raise ValueError("This fit has no groups; leave groups out.")
        return self._model.rows(x)

    def _with_gaps(self, x: Tensor, unread: Tensor) -> Self:
        """Rows with no reading hold stand-ins, at no weight. Show them as they were given."""
        self._gaps = (x, unread) if unread.any() else None
        return self

    @property
    def _traits(self) -> Traits:
        return traits_of(self._model)

    def _named(self, marked: Tensor) -> list[str]:
        return [self.names[index] for index in marked.nonzero()[:, 0].tolist()]
