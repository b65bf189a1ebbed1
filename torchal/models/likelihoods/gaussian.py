"""Measurements with normal noise."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import cast

import torch
from torch import Tensor

from torchal.models.arrays import Device, as_tensor, require_positive
from torchal.models.likelihoods.base import Likelihood
from torchal.models.likelihoods.traits import Traits


@dataclass(frozen=True, repr=False)
class Gaussian(Likelihood):
    """y ~ N(output, sd^2). `sd` is one number, one for each output, or None to estimate it.

    An estimated sd is one for each output, unless it is `shared`. With a `power`, the noise grows
    with the mean m as sd (m^2 + floor^2)^(power / 2): 1 is a constant coefficient of variation,
    and `floor` is the mean below which the noise stops shrinking.

    `sd=0` is a simulator with no noise. A fit then estimates the model's own misfit as its sd.
    """

    sd: float | Sequence[float] | None = None
    _: KW_ONLY
    power: float = 0.0
    floor: float = 0.0
    shared: bool = False

    def __post_init__(self) -> None:
        if self.sd is not None and not (isinstance(self.sd, int | float) and self.sd == 0):
            object.__setattr__(self, "sd", _as_sd(self.sd))
        for name in ("power", "floor"):
            if getattr(self, name) != 0:
                object.__setattr__(self, name, require_positive(getattr(self, name), name))
        if self.floor and not self.power:
            raise ValueError(f"floor={self.floor} has no effect alone; also set power, such as 1.")

    @property
    def estimates_dispersion(self) -> bool:
        return not self.sd

    @property
    def can_simulate(self) -> bool:
        return self.sd is not None

    @property
    def shares_dispersion(self) -> bool:
        return self.shared

    def traits(self, outputs: int, device: Device = None) -> Traits:
        return Traits(is_additive=not self.power, is_normal=True)

    def noise_variance(self, output: Tensor) -> Tensor:
        return self.variance(output)

    def variance(self, output: Tensor) -> Tensor:
        """The noise variance, which broadcasts against the output; an unknown sd counts as 1."""
        if isinstance(self.sd, Sequence):
            self.check_outputs(output.shape[-1])
            variance = output.new_tensor(self.sd).square()
        else:
            variance = output.new_full((), (self.sd or 1.0) ** 2)
        return variance * self._level(output) ** self.power if self.power else variance

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        loss = (output - y).square() * (0.5 * self._precision(output))
        if self._learns_from_spread:
            return loss + 0.5 * self.power * (self._level(output) / self._level(y)).log()
        return loss

    def slope(self, output: Tensor, y: Tensor) -> Tensor:
        slope = output - y if self._is_standard else (output - y) * self._precision(output)
        if self._learns_from_spread:
            return slope + self._log_sd_slope(output) * (1 - slope * (output - y))
        return slope

    def information(self, output: Tensor) -> Tensor:
        precision = self.variance(output).reciprocal()
        if self._learns_from_spread:
            return precision + 2 * self._log_sd_slope(output).square()
        return precision

    def factors(self, output: Tensor, jacobian: Tensor) -> Tensor:
        return jacobian if self._is_standard else super().factors(output, jacobian)

    def mean(self, output: Tensor) -> Tensor:
        return output

    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        if self.sd == 0:
            return output + 0 * uniform
        return output + self.variance(output).sqrt() * torch.special.ndtri(uniform)

    def kl(
        self, output: Tensor, dispersion: Tensor, true_output: Tensor, noise: Likelihood
    ) -> Tensor:
        if not isinstance(noise, Gaussian):
            raise ValueError(f"noise={noise} cannot be scored against {self}; use a Gaussian.")
        if noise.sd == 0:
            raise ValueError(f"noise={noise} has no density, so no KL divergence; pass loss=.")
        variance = dispersion * self.variance(output)
        ratio = noise.variance(true_output) / variance
        terms = (output - true_output).square() / variance + (ratio - 1 - ratio.log())
        return 0.5 * terms.sum(-1)

    def check_outputs(self, count: int) -> None:
        if isinstance(self.sd, Sequence) and len(self.sd) != count:
            raise ValueError(
                f"sd={self.sd} has {len(self.sd)} values, but the module has {count} output(s); "
                "give one sd, or one for each output."
            )

    def violations(self, y: Tensor) -> Iterator[tuple[Tensor, str]]:
        if self.power and not self.floor:
            yield y == 0, f"{self} has no noise at 0, so give it a floor"

    def __repr__(self) -> str:
        settings = [f"{name}={value}" for name, value in vars(self).items() if value]
        return f"Gaussian({', '.join(['sd=0'] * (self.sd == 0) + settings)})"

    @property
    def _learns_from_spread(self) -> bool:
        """Only noise of a known size says how large the mean is; otherwise it just weights rows."""
        return self.power > 0 and not self.estimates_dispersion

    @property
    def _is_standard(self) -> bool:
        return self.sd in (None, 0, 1) and not self.power

    def _precision(self, output: Tensor) -> Tensor | float:
        if self.power or isinstance(self.sd, tuple):
            return self.variance(output).reciprocal()
        return cast(float, self.sd or 1.0) ** -2

    def _level(self, mean: Tensor) -> Tensor:
        return mean.square() + self.floor**2

    def _log_sd_slope(self, mean: Tensor) -> Tensor:
        return self.power * mean / self._level(mean)


def _as_sd(sd: object) -> float | tuple[float, ...]:
    values = sd if isinstance(sd, str | float | int) else as_tensor(sd, "sd").tolist()
    if isinstance(values, list) and values:
        return tuple(require_positive(value, "sd") for value in values)
    return require_positive(values, "sd")
