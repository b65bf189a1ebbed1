"""A module, a likelihood and a prior, and the Fisher information that they imply."""

import dataclasses
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn

from torchal.models.data import Array, as_rows, require_finite, require_positive
from torchal.models.function import ModuleFunction
from torchal.models.likelihoods import Likelihood
from torchal.numerics.chunks import slices, tile_size
from torchal.numerics.linalg import gram_root, join_roots


@dataclass(frozen=True)
class Model:
    """Any `nn.Module` plus a likelihood. The module is never changed.

    Its current trainable parameters are the start of a fit and the guess at which information is
    computed. `prior_sd=s` puts an N(0, s^2) prior on each of them.
    """

    module: nn.Module
    likelihood: Likelihood
    prior_sd: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.module, nn.Module):
            raise TypeError(f"module={self.module!r} is not valid; pass an nn.Module instance.")
        if not isinstance(self.likelihood, Likelihood):
            raise TypeError(
                f"likelihood={self.likelihood!r} is not valid; pass one such as Gaussian(sd=0.3)."
            )
        if self.prior_sd is not None:
            require_positive(self.prior_sd, "prior_sd")

    @property
    def device(self) -> torch.device:
        return next((p.device for p in self.module.parameters()), torch.device("cpu"))


class BoundModel:
    """A model's snapshot for inputs like `rows`, on their device, batched over replicates.

    `theta` is (R, P), and `x` is (R, n, ...) or (1, n, ...).
    """

    def __init__(self, model: Model, rows: Tensor) -> None:
        self._model = model
        self.function = ModuleFunction(model.module, rows)
        self.likelihood = model.likelihood
        self.start = self.function.start
        self.device = rows.device
        self.has_prior = model.prior_sd is not None
        self.prior_precision = torch.full_like(self.start, (model.prior_sd or torch.inf) ** -2)

    def at(self, theta: Tensor) -> Model:
        """A new model whose module holds `theta`, (P,)."""
        return dataclasses.replace(self._model, module=self.function.module_at(theta))

    def factors(self, theta: Tensor, x: Tensor) -> Tensor:
        """Fisher factors F, (R, n, c, P): a row's information is F'F."""
        return self.likelihood.factors(*self.function.jacobian(theta, x))

    def tiles(self, replicates: int, rows: int) -> tuple[list[slice], list[slice]]:
        """Slices of the replicates and of the rows, such that one pair's Jacobian is small."""
        width = len(self.start) * self.function.output_count
        capacity = max(tile_size(self.device) // width, 4 * len(self.start))
        return slices(replicates, capacity // rows), slices(rows, capacity)

    def information_root(self, theta: Tensor, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """U, (R, P, P), with U'U the rows' information summed with `weights`, (n,); no prior."""
        x = x.expand(len(theta), *x.shape[1:])
        groups, parts = self.tiles(len(theta), x.shape[1])

        def tile_root(group: slice, part: slice) -> Tensor:
            factors = self.factors(theta[group], x[group, part])
            if weights is not None:
                factors = factors * weights[part, None, None].sqrt()
            return gram_root(factors.flatten(1, 2))

        return torch.cat(
            [reduce(join_roots, (tile_root(group, part) for part in parts)) for group in groups]
        )


def fisher(model: Model, x: Array) -> Tensor:
    """The mean expected information per row of `x`, (P, P), at the module's current parameters.

    Parameters are in the order of the trainable `named_parameters()`. The prior is left out, and
    an unknown sd counts as 1.
    """
    rows = as_rows(x, "x", model.device)
    bound = BoundModel(model, rows)
    information = bound.start.new_zeros(len(bound.start), len(bound.start))
    for part in bound.tiles(1, len(rows))[1]:
        factors = bound.factors(bound.start[None], rows[None, part])[0]
        require_finite(factors, "The module's gradient", first_row=part.start)
        information.addmm_(factors.flatten(0, 1).T, factors.flatten(0, 1))
    return information / len(rows)
