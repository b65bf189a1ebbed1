"""Laplace's approximation around a fit, in the smaller of its responses and its parameters."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.noise import Noise, grows, with_noise
from torchal.estimation.solve.plan import traits_of
from torchal.models.likelihoods import Gaussian, Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.linalg import gram, gram_root, identity_like
from torchal.numerics.matching import first_rows


class Posterior(NamedTuple):
    """The covariance (I + Z'Z)^-1 of B fits, in units of their priors' widths.

    It is V'V if V is square, and with fewer responses than parameters I - V'V.
    """

    factor: Tensor
    """V, (B, min(m, P), P)."""
    log_volume: Tensor
    """log det (I + Z'Z), (B,)."""

    @staticmethod
    def of(factors: Tensor) -> "Posterior":
        """From the data's Fisher factors Z, (B, m, P), in those units."""
        if factors.shape[1] < factors.shape[2]:
            kernel = gram(factors.mT)
            lower = torch.linalg.cholesky_ex(kernel + identity_like(kernel)).L
        else:
            lower = gram_root(factors, torch.ones_like(factors[:, 0])).mT
            factors = identity_like(lower)
        factor = torch.linalg.solve_triangular(lower, factors, upper=False)
        return Posterior(factor, 2 * lower.diagonal(0, 1, 2).log().sum(1))

    @property
    def determined(self) -> Tensor:
        """The share of each parameter's prior variance that the data remove, (B, P)."""
        squares = self.factor.square().sum(1)
        return (1 - squares).clamp(min=0) if self._is_square else squares

    def variances(self, slopes: Tensor) -> Tensor:
        """Of the quantities with these gradients, (B, q, P)."""
        squares = (slopes @ self.factor.mT).square().sum(2)
        return squares if self._is_square else (slopes.square().sum(2) - squares).clamp(min=0)

    def times(self, slopes: Tensor) -> Tensor:
        """`slopes`, (B, q, P), times the covariance."""
        product = slopes @ self.factor.mT @ self.factor
        return product if self._is_square else slopes - product

    @property
    def _is_square(self) -> bool:
        return self.factor.shape[1] == self.factor.shape[2]


def normaliser(data: Observations, noise: Noise) -> Tensor:
    """What the size of the noise adds to the negative log-likelihood, (R,)."""
    return (data.measured.sum(1) * noise.variances.log()).sum(1) / 2


def without_copies(model: BoundModel, data: Observations) -> Observations:
    """If no input ever got two labels that differ, its repeats are copies, and count for nothing.

    Taken for measurements, they would prove that there is no noise, and the fit would follow it.
    """
    if model.is_linear or not traits_of(model).is_normal:
        return data
    kept = torch.ones_like(data.y[..., 0])
    for own, x, y in zip(kept, data.x.reshape(*kept.shape, -1), data.y.nan_to_num(0), strict=True):
        firsts = first_rows(x)
        if len(x) > len(firsts) == len(first_rows(torch.cat([x, y], 1))):
            own.zero_().index_fill_(0, firsts, 1)
    if kept.all():
        return data
    return replace(data, weights=kept if data.weights is None else kept * data.weights)


def under_noise(
    model: BoundModel, data: Observations, noise: Noise, outputs: Tensor
) -> tuple[Observations, Likelihood]:
    """Data whose loss is in nats under this noise, and the likelihood to take it from.

    Noise that grows is held at the present `outputs`, or at half of y where they are far too small.
    """
    weights = torch.ones_like(data.y[..., 0]) if data.weights is None else data.weights
    typical = weights.sum(1) / (weights > 0).sum(1)  # only their ratios mean anything
    weights = weights / (typical * noise.dispersion)[:, None]
    data = replace(with_noise(model, data, noise), weights=weights)
    if not grows(model):
        return data, model.likelihood
    means = outputs.abs().maximum(data.y.abs() / 2)
    return data.sharpened(1 / model.likelihood.noise_variance(means)), Gaussian(1.0)
