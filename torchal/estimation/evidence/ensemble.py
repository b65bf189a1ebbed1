"""Several fits of one network, averaged by their evidence."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.evidence.posterior import Posterior, under_noise, without_copies
from torchal.estimation.evidence.units import Units
from torchal.estimation.observations import Observations
from torchal.estimation.solve.noise import Noise
from torchal.estimation.solve.plan import FitPlan
from torchal.estimation.tiles import fitted_outputs
from torchal.models.model import BoundModel
from torchal.numerics.chunks import halving_tiles, slices, tile_size
from torchal.numerics.linalg import identity_like

Transform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From outputs and their Jacobian to other quantities and theirs."""

_JITTER = 1e-9


class Member(NamedTuple):
    """One fit of each of R data sets."""

    share: Tensor
    """Its weight in the average, (R,)."""
    theta: Tensor
    coordinates: Units
    """In which its prior has widths of 1."""
    noise: Noise

    def linearised(self, model: BoundModel, x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, (R, n, c), and their Jacobian in those coordinates."""
        outputs, jacobian = model.jacobian(self.theta, x)
        return outputs, self.coordinates.chain(jacobian)

    def factors(self, model: BoundModel, data: Observations) -> Tensor:
        """The data's Fisher factors in those coordinates, (R, n c, P)."""
        FitPlan.of(model, data).require_posterior()
        outputs = fitted_outputs(model, data.x, self.theta)
        held, likelihood = under_noise(
            model, without_copies(model, data.filled()), self.noise, outputs
        )
        factors = self.theta.new_empty(*outputs.shape, len(model.start))
        for part, linear in _tiles(model, self, data.x):
            factors[:, part] = held[:, part].factors(likelihood, *linear)
        return factors.flatten(1, 2)

    def posterior(self, model: BoundModel, data: Observations) -> Posterior:
        return Posterior.of(self.factors(model, data))

    def select(self, index: Tensor | slice) -> "Member":
        noise = Noise(*(field[index] for field in self.noise))
        return Member(self.share[index], self.theta[index], self.coordinates.select(index), noise)


class Ensemble(NamedTuple):
    """Members in falling order of their shares. Their covariance is each one's own, averaged, plus
    the scatter among them."""

    members: tuple[Member, ...]

    def select(self, index: Tensor | slice) -> "Ensemble":
        return Ensemble(tuple(member.select(index) for member in self.members))

    def outputs(self, model: BoundModel, x: Tensor) -> Tensor:
        """The average, (R, n, c), at `x`, (R or 1, n, ...)."""
        x = x.expand(len(self.members[0].share), *x.shape[1:])
        parts = [m.share[:, None, None] * fitted_outputs(model, x, m.theta) for m in self.members]
        return torch.stack(parts).sum(0)

    @halving_tiles
    def moments(
        self, model: BoundModel, data: Observations, x: Tensor, transform: Transform | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs at `x`, or a `transform` of them, and their variances; each (R, n, c)."""
        mean = self.outputs(model, x)
        if transform is not None:
            mean = transform(mean, mean[..., None])[0]
        variances = torch.zeros_like(mean)
        for member in self.members:
            posterior = member.posterior(model, data)
            for part, linear in _tiles(model, member, x):
                values, slopes = linear if transform is None else transform(*linear)
                own = posterior.variances(slopes.flatten(1, 2)).view_as(values)
                apart = (values - mean[:, part]).square()
                variances[:, part] += member.share[:, None, None] * (own + apart)
        return mean, variances

    def factors(self, model: BoundModel, data: Observations, x: Tensor, landmarks: int) -> Tensor:
        """Fisher factors of the rows `x`, (R, n, c, L), for L parameters that are now N(0, 1)."""
        mean, features = self._features(model, data, x, landmarks)
        shares, _, _, noises = zip(*self.members, strict=True)
        variances = torch.stack([noise.variances for noise in noises])
        sds = (torch.stack(shares)[..., None] * variances).sum(0).sqrt()[:, None, :, None]
        return (model.likelihood.factors(mean, features) / sds).nan_to_num_(0, 0, 0)

    def _features(
        self, model: BoundModel, data: Observations, x: Tensor, landmarks: int
    ) -> tuple[Tensor, Tensor]:
        """The outputs at `x`, and G, (R, n, c, L), with G G' their covariance.

        That is exact for the outputs of the first `landmarks` rows, and Nystrom's for the others.
        """
        mean = self.outputs(model, x)
        count = landmarks * model.output_count
        covariance = mean.new_zeros(*mean.shape, count)
        for member in self.members:
            values, slopes = member.linearised(model, x[:, :landmarks])
            solved = member.posterior(model, data).times(slopes.flatten(1, 2))
            theirs = (values - mean[:, :landmarks]).flatten(1)[:, None, None]
            for part, (values, slopes) in _tiles(model, member, x):
                own = (slopes.flatten(1, 2) @ solved.mT).unflatten(1, values.shape[1:])
                own.addcmul_((values - mean[:, part])[..., None], theirs)
                covariance[:, part].addcmul_(own, member.share[:, None, None, None])
        covariance = covariance.flatten(1, 2).nan_to_num_(0, 0, 0)
        among = covariance[:, :count]
        sizes = among.diagonal(0, 1, 2).unflatten(1, (landmarks, -1)).amax(1).repeat(1, landmarks)
        jitter = (_JITTER * sizes + 1e-300)[:, None] * identity_like(among)
        upper = torch.linalg.cholesky_ex(among + jitter, upper=True).L
        features = torch.linalg.solve_triangular(upper, covariance, upper=True, left=False)
        return mean, features.unflatten(1, mean.shape[1:])


def _tiles(
    model: BoundModel, member: Member, x: Tensor
) -> Iterator[tuple[slice, tuple[Tensor, Tensor]]]:
    width = member.theta.numel() * model.output_count
    for part in slices(x.shape[1], max(4 * tile_size(model.device) // width, 64)):
        yield part, member.linearised(model, x[:, part])
