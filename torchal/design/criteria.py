"""What a design should be good at. M is the information for one observation."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchal.design.losses import DeterminantCriterion, MatrixCriterion, TraceCriterion
from torchal.design.spaces import Space
from torchal.models.arrays import Array, as_names, as_tensor, is_table, require_row_shape
from torchal.models.columns import Named, column_names
from torchal.models.model import BoundModel
from torchal.models.population import Population, as_population
from torchal.models.quantities import Quantity, entry_indices, quantity_jacobian
from torchal.numerics.quadrature import Quadrature, equally_weighted


class Criterion(Named, ABC):
    """What a design should be good at: `DOptimal`, `AOptimal`, `IOptimal` or `COptimal`."""

    @abstractmethod
    def matrix(
        self, model: BoundModel, theta: Tensor, population: Callable[[], Quadrature]
    ) -> MatrixCriterion:
        """The criterion at each of the parameters `theta`, (R, P): its target is (R, rows, P).

        `population` gives the inputs to predict at, for a criterion that needs but names none.
        """


class _OnParameters(Criterion):
    def __init__(self, parameters: str | Iterable[str] | None = None) -> None:
        self.parameters = None if parameters is None else as_names(parameters, "parameters")
        if self.parameters == ():
            raise ValueError("parameters is empty; name at least one, or leave it out for all.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.parameters) if self.parameters else ''})"

    def _selector(self, model: BoundModel, theta: Tensor) -> Tensor:
        rows = torch.eye(theta.shape[1], dtype=theta.dtype, device=theta.device)
        if self.parameters is not None:
            rows = rows[sorted(set(entry_indices(model, self.parameters, "parameters")))]
        return rows.expand(len(theta), -1, -1)


class DOptimal(_OnParameters):
    """The smallest joint confidence region: maximise log det M.

    With `parameters`, such as ["K", "weight[0,1]"], the rest are nuisances, and the value is minus
    the log determinant of the named ones' block of M^-1.
    """

    def matrix(
        self, model: BoundModel, theta: Tensor, population: Callable[[], Quadrature]
    ) -> MatrixCriterion:
        return DeterminantCriterion(self._selector(model, theta) if self.parameters else None)


class AOptimal(_OnParameters):
    """The smallest sum of variances, tr M^-1, of all the parameters or the named ones."""

    def matrix(
        self, model: BoundModel, theta: Tensor, population: Callable[[], Quadrature]
    ) -> MatrixCriterion:
        return TraceCriterion(self._selector(model, theta))


class IOptimal(Criterion):
    """The best predictions on average: minimise tr(L M^-1), with L the population's information.

    `population` is inputs, a distribution or a space. By default it is the Trainer's, or else
    uniform on the space.
    """

    def __init__(self, population: Any = None) -> None:
        self.population: Population | Space | Array | None
        self.names = column_names(population)
        if isinstance(population, Tensor):
            self.population = as_tensor(population, "population")
        elif isinstance(population, Space):
            self.population = population
        elif is_table(population) or hasattr(population, "__array__"):
            self.population = copy.deepcopy(population)
        else:
            self.population = population if population is None else as_population(population)

    def __repr__(self) -> str:
        return "IOptimal()" if self.population is None else "IOptimal(population)"

    def matrix(
        self, model: BoundModel, theta: Tensor, population: Callable[[], Quadrature]
    ) -> MatrixCriterion:
        if self.population is None:
            nodes, weights = population()
        elif isinstance(self.population, Space):
            nodes, weights = self.population.bind(model).uniform(model.device)
        elif isinstance(self.population, Population):
            nodes, weights = self.population.quadrature(model.device)
        else:  # merging equal rows, as a `Population` does, would cost more than it saves
            nodes, weights = equally_weighted(model.rows(self.population, "population"))
        require_row_shape(nodes.shape[1:], "The population", model.row_shape, "the space")
        return TraceCriterion(model.information_root(theta, nodes[None], weights[None]))


class COptimal(Criterion):
    """The smallest variance, c' M^-1 c, of one quantity with gradient c.

    `quantity` is a differentiable function of the dict of parameters, such as
    `lambda p: p["K"].log()`; a parameter's name; or the vector c itself. If it has several values,
    their variances are summed.
    """

    def __init__(self, quantity: Quantity | Array) -> None:
        named = callable(quantity) or isinstance(quantity, str)
        self.quantity = quantity if named else as_tensor(quantity, "quantity")

    def __repr__(self) -> str:
        return f"COptimal({'quantity' if callable(self.quantity) else repr(self.quantity)})"

    def matrix(
        self, model: BoundModel, theta: Tensor, population: Callable[[], Quadrature]
    ) -> MatrixCriterion:
        if not isinstance(self.quantity, Tensor):
            return TraceCriterion(quantity_jacobian(model, self.quantity, theta)[1])
        rows = torch.atleast_2d(self.quantity).to(theta.device)
        if rows.shape[1:] != theta.shape[1:]:
            raise ValueError(
                f"quantity has shape {tuple(self.quantity.shape)}, but the model has "
                f"{theta.shape[1]} parameters; give a coefficient for each, or a function of them."
            )
        return TraceCriterion(rows.expand(len(theta), -1, -1))


def require_criterion(criterion: object) -> Criterion:
    if not isinstance(criterion, Criterion):
        raise TypeError(
            f"criterion={criterion!r} is not valid; pass DOptimal(), AOptimal(), IOptimal() or "
            "COptimal(quantity)."
        )
    return criterion
