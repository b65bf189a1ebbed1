"""Fits linearised one tile of their data at a time, so that no whole Jacobian is ever held."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.compiled.choice import generated
from torchal.estimation.observations import Observations
from torchal.estimation.solve.objective import Objective
from torchal.models.model import BoundModel
from torchal.numerics.chunks import halving_tiles
from torchal.numerics.linalg import cholesky, gram_root, join_roots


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


@halving_tiles
def information_root(model: BoundModel, data: Observations, theta: Tensor) -> Tensor:
    """U, (R, P, P), where U'U is the data's weighted information, without the prior."""
    information = generated_information(model, data, theta)
    return _root(model, data, theta, information)


def outputs_and_root(model: BoundModel, data: Observations, theta: Tensor) -> tuple[Tensor, Tensor]:
    """`fitted_outputs` and `information_root`."""
    if (information := generated_information(model, data, theta)) is not None:
        return fitted_outputs(model, data.x, theta), _root(model, data, theta, information)
    outputs, roots = torch.empty_like(data.y), new_roots(theta)
    for tile in linearised(model, data, theta):
        outputs[tile.group, tile.part] = tile.outputs
        tile.absorb(roots, tile.factors())
    return outputs, roots


def outputs_and_effects(
    model: BoundModel, data: Observations, theta: Tensor, rivals: int
) -> tuple[Tensor, Tensor]:
    """`fitted_outputs`, and the information's diagonal, after a search from so many starts."""
    if (information := generated_information(model, data, theta, rivals)) is not None:
        return fitted_outputs(model, data.x, theta), information.diagonal(0, 1, 2)
    outputs, effects = torch.empty_like(data.y), torch.zeros_like(theta)
    for tile in linearised(model, data, theta):
        outputs[tile.group, tile.part] = tile.outputs
        effects[tile.group] += torch.linalg.vector_norm(tile.factors(), dim=(1, 2)).square_()
    return outputs, effects


def generated_information(
    model: BoundModel, data: Observations, theta: Tensor, rivals: int = 1
) -> Tensor | None:
    """(R, P, P), if there are so many data sets that their search had generated code."""
    if theta.shape[0] == 1 or theta.shape[0] != data.y.shape[0] or theta.requires_grad:
        return None
    owners = torch.arange(len(theta), device=theta.device)
    code = generated(Objective(model, data, owners, None), theta[:, None], rivals)
    return None if code is None else code.bordered(theta.T, owners)[:-1, :-1].permute(2, 0, 1)


def _root(
    model: BoundModel, data: Observations, theta: Tensor, information: Tensor | None = None
) -> Tensor:
    """From the `information`, wherever that has kept the digits."""
    if information is not None:
        lower, rough = cholesky(information)
        if not len(rough):
            return lower.mT
        return lower.mT.index_copy(0, rough, _root(model, data[rough], theta[rough]))
    if data.censored is None:
        return model.information_root(theta, data.x, data.scale)
    scale = data.informing(model.likelihood, fitted_outputs(model, data.x, theta))
    return model.information_root(theta, data.x, scale)


@halving_tiles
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
