"""The three things that become of a data set: a fit in a batch, a fit by itself, or a refusal."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchal.errors import UndefinedError
from torchal.estimation.diagnostics.convergence import on_plateau
from torchal.estimation.diagnostics.verdict import describe
from torchal.estimation.many.search import Solved
from torchal.estimation.many.sets import DataSets
from torchal.estimation.observations import Observations
from torchal.estimation.result import Fit
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.noise import differs_by_output, known_noise
from torchal.estimation.summary import Summary, laid_out
from torchal.estimation.uncertainty.covariance import Covariance, covariance
from torchal.models.model import BoundModel
from torchal.numerics.chunks import halving_tiles
from torchal.numerics.optimiser.lbfgs import Status


class Part(ABC):
    """The fits of the data sets `numbers`. Each array has one entry for each of them."""

    def __init__(self, sets: DataSets, numbers: Tensor, model: BoundModel) -> None:
        self.numbers, self._sets, self._model = numbers, sets, model

    theta: Tensor
    converged: Tensor
    objective: Tensor

    @property
    @abstractmethod
    def errors(self) -> Tensor: ...

    @property
    @abstractmethod
    def covariance(self) -> Tensor: ...

    @property
    @abstractmethod
    def sd(self) -> Tensor: ...

    @abstractmethod
    def outputs(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def fit(self, place: int) -> Fit: ...

    def message(self, place: int) -> str:
        return self.fit(place).message


class Batched(Part):
    def __init__(self, sets: DataSets, solved: Solved) -> None:
        super().__init__(sets, solved.numbers, sets.model)
        _, self._data, self._fits = solved
        self.theta, self.objective = solved.fits.theta, solved.fits.objective
        self.converged = solved.fits.status == Status.CONVERGED

    @property
    def errors(self) -> Tensor:
        return self._uncertainty[1]

    @property
    def covariance(self) -> Tensor:
        return self._uncertainty[0].matrix(self.errors)

    @property
    def sd(self) -> Tensor:
        return self._fits.sds(self._model, self._data)

    def outputs(self, rows: Tensor) -> Tensor:
        return self._fits.outputs(self._model, rows[None])

    def fit(self, place: int) -> Fit:
        number, best = int(self.numbers[place]), self._fits.select(slice(place, place + 1))
        fit = Fit(self._model, self._sets.alone(number), best)
        return fit._with_gaps(*self._sets.as_given(number))

    def message(self, place: int) -> str:
        status = self._statuses[place]
        if status == Status.UNBOUNDED:  # which names the parameters
            return super().message(place)
        return describe(self._model, status, "", False)

    @cached_property
    def _statuses(self) -> list[int]:
        return self._fits.status.tolist()

    @cached_property
    @halving_tiles
    def _uncertainty(self) -> tuple[Covariance, Tensor]:
        found = covariance(self._model, self._data, self._fits)
        errors = found.of_parameters()
        runaway = on_plateau(self._model, self._data, self._fits, found, errors)
        return found, errors.masked_fill(runaway, torch.inf)


class Singles(Part):
    """Fits that were made one at a time. `model` has every parameter that any of them has."""

    def __init__(self, sets: DataSets, fits: Mapping[int, Fit], model: BoundModel) -> None:
        super().__init__(sets, sets.counts.new_tensor(list(fits)), model)
        self._fits = list(fits.values())
        self.theta = self._stacked([fit._best.theta[0] for fit in self._fits])
        self.converged = self.numbers.new_tensor([fit.converged for fit in self._fits]).bool()
        self.objective = self.theta.new_tensor([fit.objective for fit in self._fits])

    @property
    def errors(self) -> Tensor:
        return self._stacked([fit._uncertainty.errors for fit in self._fits])

    @property
    def covariance(self) -> Tensor:
        return self._stacked([fit.covariance for fit in self._fits])

    @property
    def sd(self) -> Tensor:
        like = self.theta
        return torch.stack(
            [torch.as_tensor(fit.sd, dtype=like.dtype).to(like) for fit in self._fits]
        )

    def outputs(self, rows: Tensor) -> Tensor:
        return torch.cat([fit._best.outputs(fit._model, rows[None]) for fit in self._fits])

    def fit(self, place: int) -> Fit:
        return self._fits[place]

    def _stacked(self, arrays: list[Tensor]) -> Tensor:
        """A set in which no control responded has no background: it is 0."""
        size = len(self._model.start)
        return torch.stack([pad(each, (0, size - len(each)) * each.ndim) for each in arrays])


class Refused(Part):
    """Sets with the error that `fit` would raise, or None if it is yet to be found."""

    def __init__(self, sets: DataSets, errors: Mapping[int, str | None], model: BoundModel) -> None:
        super().__init__(sets, sets.counts.new_tensor(list(errors)), model)
        self._errors = list(errors.values())
        self.theta, self.objective = self._unknown(len(model.start)), self._unknown()
        self.converged = torch.zeros_like(self.numbers, dtype=torch.bool)

    @property
    def errors(self) -> Tensor:
        return self.theta

    @property
    def covariance(self) -> Tensor:
        return self._unknown(*[len(self._model.start)] * 2)

    @property
    def sd(self) -> Tensor:
        return self._unknown(*[self._model.output_count] * differs_by_output(self._model))

    def outputs(self, rows: Tensor) -> Tensor:
        return self._unknown(len(rows), self._model.output_count)

    def fit(self, place: int) -> Fit:
        x, _ = self._sets.as_given(int(self.numbers[place]))
        return NoFit(self._model, x, self.message(place))

    def message(self, place: int) -> str:
        return self._errors[place] or self._sets.fault(int(self.numbers[place]))

    def _unknown(self, *shape: int) -> Tensor:
        return self._model.start.new_full((len(self.numbers), *shape), torch.nan)


class NoFit(Fit):
    """Its estimates and errors are NaN, and whatever would need more raises its message."""

    def __init__(self, model: BoundModel, x: Tensor, reason: str) -> None:
        y = x.new_full((1, len(x), model.output_count), torch.nan)
        theta = torch.full_like(model.start, torch.nan)[None]
        status = torch.full((1,), Status.NOT_FINITE, device=x.device)
        search = theta, theta[:, 0], status, 0 * status
        best = Estimate(*search, *known_noise(y), theta[:, None], torch.zeros_like(theta))
        data = Observations(x[None], y, precision=torch.zeros_like(y))
        super().__init__(model, data, best._replace(dispersion=theta[:, 0]))
        self._reason = reason

    @property
    def message(self) -> str:
        return self._reason

    @property
    def undetermined(self) -> list[str]:
        return self.names

    @property
    def at_bounds(self) -> list[str]:
        return []

    @property
    def stderr(self) -> dict[str, Tensor]:
        return self._model.unflatten(self._best.theta[0].clone())

    def summary(self, level: float = 0.95, rows: Sequence[object] | None = None) -> Summary:
        return laid_out("Not fitted", [], [self._reason])

    def lack_of_fit(self) -> None:
        return None

    def outliers(self, level: float = 0.05) -> list[int]:
        return []

    @cached_property
    def _uncertainty(self) -> NoReturn:
        raise UndefinedError(f"This data set was not fitted. {self._reason}")
