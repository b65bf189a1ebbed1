"""Measurements with noise whose tails are heavy."""

import math
from dataclasses import dataclass

import scipy
import torch
from torch import Tensor

from torchal.models.arrays import Device, require_positive
from torchal.models.likelihoods.base import Likelihood
from torchal.models.likelihoods.censoring import Tail, student_tail
from torchal.models.likelihoods.traits import Traits
from torchal.numerics.quadrature import gauss

_NODES = 64


@dataclass(frozen=True, repr=False)
class StudentT(Likelihood):
    """y is the output plus `scale` times Student's t, so that a wild reading hardly moves a fit.

    Fewer degrees of `freedom` make heavier tails. With no `scale`, a fit estimates one for each
    output, and reports it as its `sd`.
    """

    freedom: float = 4.0
    scale: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "freedom", require_positive(self.freedom, "freedom"))
        if self.scale is not None:
            object.__setattr__(self, "scale", require_positive(self.scale, "scale"))

    @property
    def estimates_dispersion(self) -> bool:
        return self.scale is None

    @property
    def shares_dispersion(self) -> bool:
        return False

    def traits(self, outputs: int, device: Device = None) -> Traits:
        return Traits(is_additive=True)

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        return (self.freedom + 1) / 2 * ((output - y).square() / self._width).log1p()

    def slope(self, output: Tensor, y: Tensor) -> Tensor:
        return (self.freedom + 1) * (output - y) / (self._width + (output - y).square())

    def information(self, output: Tensor) -> Tensor:
        return output.new_full((), self.freedom / self._width * (1 - 2 / (self.freedom + 3)))

    def log_peak(self, output: Tensor, y: Tensor, precision: Tensor) -> Tensor:
        log_beta = scipy.special.betaln(0.5, self.freedom / 2)
        return torch.full_like(y, -log_beta - math.log(self._width) / 2)

    def tail(self, output: Tensor, y: Tensor, side: Tensor, size: Tensor | float) -> Tail:
        rate = side / (size * (self.scale or 1.0))
        return student_tail((output - y) * rate, rate, self.freedom)

    def mean(self, output: Tensor) -> Tensor:
        return output

    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        standard = scipy.special.stdtrit(self.freedom, uniform.cpu().numpy())  # torch has none
        return output + (self.scale or 1.0) * output.new_tensor(standard)

    def kl(
        self, output: Tensor, dispersion: Tensor, true_output: Tensor, noise: Likelihood
    ) -> Tensor:
        if not isinstance(noise, StudentT):
            raise ValueError(f"noise={noise} cannot be scored against {self}; use a StudentT.")
        levels, weights = (part.to(output) for part in gauss(_NODES))
        errors, zero = noise.sample(torch.zeros_like(levels), levels), output.new_zeros(())
        gaps = ((true_output - output)[..., None] + errors) / dispersion.sqrt()[..., None]
        rise = (self.loss(zero, gaps) - noise.loss(zero, errors)) @ weights
        peaks = noise.log_peak(zero, zero, zero) - self.log_peak(zero, zero, zero)
        return (rise + peaks + dispersion.log() / 2).sum(-1)

    def __repr__(self) -> str:
        scale = "" if self.scale is None else f", scale={self.scale}"
        return f"StudentT(freedom={self.freedom:g}{scale})"

    @property
    def _width(self) -> float:
        return self.freedom * (self.scale or 1.0) ** 2
