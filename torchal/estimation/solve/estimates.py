"""What the pipeline gives back: a fit for each of many data sets."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.noise import Noise, differs_by_output, with_noise
from torchal.models.model import BoundModel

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

    def factors(self, model: BoundModel, x: Tensor) -> Tensor:
        """Fisher factors at these fits, (R, n, c, P), in units of the estimated dispersion."""
        factors = model.factors(self.theta, x)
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
        return with_noise(model, data, Noise(self.dispersion, self.spread, self.freedom))

    def select(self, index: Tensor | slice) -> "Estimate":
        return Estimate(*(field[index] for field in self))

    def replace(self, index: Tensor, other: "Estimate") -> "Estimate":
        """A copy in which the data sets numbered `index` have `other`'s fits."""
        pairs = zip(self, other._replace(starts=self.starts[index]), strict=True)
        return Estimate(*(own.index_copy(0, index, new) for own, new in pairs))
