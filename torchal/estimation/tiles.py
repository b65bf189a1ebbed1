"""Fits linearised one tile of their data at a time, so that no whole Jacobian is ever held."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.models.model import BoundModel
from torchal.numerics.linalg import gram_root, join_roots


class Tile(NamedTuple):
    """The rows `part` of the data sets `group`."""

    group: slice
    part: slice
    data: Observations
    outputs: Tensor
    jacobian: Tensor
    model: BoundModel

    def factors(self) -> Tensor:
        """Fisher factors, (r, m, c, P), weighted as the data are."""
        return self.data.factors(self.model.likelihood, self.outputs, self.jacobian)

    def slope(self) -> Tensor:
        """The objective's derivative in each output, (r, m, c)."""
        return self.data.scaled(self.data.slope(self.model.likelihood, self.outputs))

    def absorb(self, roots: Tensor, factors: Tensor) -> None:
        """Add this tile's `factors`, (r, ..., P), to the Gram matrices whose `roots` are given."""
        root = gram_root(factors.flatten(1, -2))
        roots[self.group] = join_roots(roots[self.group], root) if self.part.start else root


def linearised(model: BoundModel, data: Observations, theta: Tensor) -> Iterator[Tile]:
    groups, parts = model.tiles(*data.y.shape[:2])
    for group in groups:
        for part in parts:
            piece = data[group, part]
            yield Tile(group, part, piece, *model.jacobian(theta[group], piece.x), model)


def information_root(model: BoundModel, data: Observations, theta: Tensor) -> Tensor:
    """U, (R, P, P), where U'U is the data's weighted information, without the prior."""
    if data.censored is None:
        return model.information_root(theta, data.x, data.scale)
    scale = data.informing(model.likelihood, fitted_outputs(model, data.x, theta))
    return model.information_root(theta, data.x, scale)


def fitted_outputs(model: BoundModel, x: Tensor, theta: Tensor) -> Tensor:
    """(R, n, c)."""
    outputs = theta.new_empty(*x.shape[:2], model.output_count)
    groups, parts = model.tiles(*x.shape[:2], jacobian=False)
    for group in groups:
        for part in parts:
            outputs[group, part] = model.outputs(theta[group], x[group, part])
    return outputs


def new_roots(theta: Tensor) -> Tensor:
    return theta.new_zeros(*theta.shape, theta.shape[1])
