"""What the pipeline gives back: a fit for each of many data sets."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.noise import Noise, differs_by_output, with_noise
from torchal.estimation.tiles import fitted_outputs
from torchal.models.model import BoundModel

if TYPE_CHECKING:
    from torchal.estimation.evidence.ensemble import Ensemble

ADRIFT = -1
"""A status beside the optimiser's: it converged, but to no more than a constant."""


class Estimate(NamedTuple):
    """The best fit of each of R data sets."""

    theta: Tensor
    """(R, P)."""
    objective: Tensor
    """Half the deviance plus the prior's penalty, (R,); an unknown sd counts as 1."""
    status: Tensor
    iterations: Tensor
    dispersion: Tensor
    """The estimated noise variance, (R,); 1 where the likelihood states its own."""
    spread: Tensor
    """Each output's estimated variance over `dispersion`, (R, c)."""
    freedom: Tensor
    """The degrees of freedom of those estimates, (R,); infinite where nothing was estimated."""
    starts: Tensor
    """Where the searches began, (R, S, P)."""
    ridge: Tensor
    """The precision that was added to the model's prior, (R, P)."""
    ensemble: "Ensemble | None" = None
    """The fits that predictions average, if any. `theta` is then the first of them, and `ridge` and
    `factors` are in its coordinates."""

    @property
    def noise(self) -> Noise:
        return Noise(self.dispersion, self.spread, self.freedom)

    def sds(self, model: BoundModel, data: Observations) -> Tensor:
        """The noise's: (R,), or (R, c) if the outputs' differ, with NaN for one never measured."""
        sds = self.noise.variances.sqrt()
        if not differs_by_output(model):
            return sds[:, 0]
        return sds.masked_fill(~data.filled().counted.any(1), torch.nan)

    def outputs(self, model: BoundModel, x: Tensor) -> Tensor:
        """The predictions, (R, n, c), at `x`, (R or 1, n, ...)."""
        if self.ensemble is not None:
            return self.ensemble.outputs(model, x)
        return fitted_outputs(model, x.expand(len(self.theta), *x.shape[1:]), self.theta)

    def mixture(self) -> tuple[Tensor, Tensor]:
        """The parameters, (R, M, P), whose outputs the predictions average, and their shares."""
        if self.ensemble is None:
            return self.theta[:, None], torch.ones_like(self.theta[:, :1])
        shares, thetas, *_ = zip(*self.ensemble.members, strict=True)
        return torch.stack(thetas, 1), torch.stack(shares, 1)

    def in_coordinates(self, slopes: Tensor) -> Tensor:
        """Derivatives in theta, (R, ..., P), as derivatives in the coordinates of `ridge`."""
        return (
            slopes if self.ensemble is None else self.ensemble.members[0].coordinates.chain(slopes)
        )

    def factors(self, model: BoundModel, x: Tensor) -> Tensor:
        """Fisher factors at these fits, (R, n, c, P), in units of the estimated dispersion."""
        factors = self.in_coordinates(model.factors(self.theta, x))
        if differs_by_output(model):
            return factors * self.spread.rsqrt()[:, None, :, None]
        return factors

    def prior_precision(self, model: BoundModel) -> Tensor:
        """(R, P), in the same units as `factors`."""
        return self.dispersion.nan_to_num()[:, None] * (model.prior_precision + self.ridge)

    def weighed(self, model: BoundModel, data: Observations) -> Observations:
        """The data as they count in these fits' errors, in the same units."""
        data = data.filled()
        if data.error_weights is not None:
            data = replace(data, weights=data.error_weights)
        return with_noise(model, data, self.noise)

    def select(self, index: Tensor | slice) -> "Estimate":
        ensemble = None if self.ensemble is None else self.ensemble.select(index)
        return Estimate._make([*(field[index] for field in self[:-1]), ensemble])

    def replace(self, index: Tensor, other: "Estimate") -> "Estimate":
        """A copy in which the data sets numbered `index` have `other`'s fits. Neither averages."""
        pairs = zip(self[:-1], other._replace(starts=self.starts[index])[:-1], strict=True)
        return Estimate._make([*(own.index_copy(0, index, new) for own, new in pairs), None])

    @staticmethod
    def joined(parts: list["Estimate"]) -> "Estimate":
        """Several batches, none of which averages, as one."""
        fields = zip(*(part[:-1] for part in parts), strict=True)
        return Estimate._make([*map(torch.cat, fields), None])
