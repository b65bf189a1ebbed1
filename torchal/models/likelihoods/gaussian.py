"""Measurements with normal noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, cast

import torch
from torch import Tensor

from torchal.models.arrays import Device, as_tensor, require_positive
from torchal.models.likelihoods.base import Likelihood
from torchal.models.likelihoods.censoring import Tail, expected_information, normal_tail
from torchal.models.likelihoods.traits import Traits


@dataclass(frozen=True, repr=False)
class Gaussian(Likelihood):
    """y ~ N(output, sd^2). `sd` is one number, one for each output, or None to estimate it.

    An estimated sd is one for each output, unless it is `shared`. With a `power`, the noise grows
    with the mean m as sd (m^2 + floor^2)^(power / 2): 1 is a constant coefficient of variation,
    and `floor` is the mean below which the noise stops shrinking. `fit` estimates a power of
    "auto", and with "choose" it keeps the noise constant unless the data show that it grows.

    Readings outside the `limits`, (low, high) with None for no limit, are censored. Designs then
    avoid the settings that would give them.

    `sd=0` is a simulator with no noise. A fit then estimates the model's own misfit as its sd.
    """

    sd: float | Sequence[float] | None = None
    _: KW_ONLY
    power: float | Literal["auto", "choose"] = 0.0
    floor: float = 0.0
    shared: bool = False
    limits: tuple[float | None, float | None] | None = None

    def __post_init__(self) -> None:
        if self.sd is not None and not (isinstance(self.sd, int | float) and self.sd == 0):
            object.__setattr__(self, "sd", _as_sd(self.sd))
        for name in ("power", "floor"):
            if getattr(self, name) != 0 and not (name == "power" and self.learns_power):
                object.__setattr__(self, name, require_positive(getattr(self, name), name))
        if self.learns_power and self.sd:
            raise ValueError(f"power={self.power!r} needs the sd to be estimated; leave sd out.")
        if self.limits is not None:
            object.__setattr__(self, "limits", _as_limits(self.limits))
        if self.floor and not self.power:
            raise ValueError(f"floor={self.floor} has no effect alone; also set power, such as 1.")

    @property
    def growth(self) -> tuple[float | Literal["auto", "choose"], float]:
        return self.power, self.floor

    def with_growth(self, power: float, floor: float) -> "Gaussian | None":
        return None if self.sd else replace(self, sd=None, power=power, floor=floor)

    def to_begin_with(self) -> "Gaussian":
        unlimited = replace(self, limits=None)
        return replace(unlimited, power=0.0, floor=0.0) if self.learns_power else unlimited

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
        return Traits(is_additive=not self._power, is_normal=True)

    def noise_variance(self, output: Tensor) -> Tensor:
        return self.variance(output)

    def variance(self, output: Tensor) -> Tensor:
        """The noise variance, which broadcasts against the output; an unknown sd counts as 1."""
        if isinstance(self.sd, Sequence):
            self.check_outputs(output.shape[-1])
            variance = output.new_tensor(self.sd).square()
        else:
            variance = output.new_full((), (self.sd or 1.0) ** 2)
        return variance * self._level(output) ** self._power if self._power else variance

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        loss = (output - y).square() * (0.5 * self._precision(output))
        if self._learns_from_spread:
            return loss + 0.5 * self._power * (self._level(output) / self._level(y)).log()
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
        if self.limits is None:
            return jacobian if self._is_standard else super().factors(output, jacobian)
        if not self.sd:
            raise ValueError(f"What {self} loses to its limits depends on the sd; give the sd.")
        sd = self.variance(output).sqrt()
        low, high = ((end - output) / sd for end in self.range)
        growth = sd * self._log_sd_slope(output) if self._power else 0.0
        return jacobian * (expected_information(low, high, growth).sqrt() / sd)[..., None]

    @property
    def range(self) -> tuple[float, float]:
        if self.limits is None:
            return super().range
        low, high = self.limits  # an open side stays finite, for the information's sake
        return -1e100 if low is None else low, 1e100 if high is None else high

    def log_peak(self, output: Tensor, y: Tensor, precision: Tensor) -> Tensor:
        variance = self.variance(y if self._learns_from_spread else output)
        return (precision / (2 * math.pi * variance)).log() / 2

    def tail(self, output: Tensor, y: Tensor, side: Tensor, size: Tensor | float) -> Tail:
        rate = side / (size * self.variance(output).sqrt())
        gap = (output - y) * rate
        if self._learns_from_spread:
            rate = rate - gap * self._log_sd_slope(output)
        return normal_tail(gap, rate)

    def check_settled(self) -> None:
        if self.learns_power or self.limits is not None:
            raise ValueError(
                f"{self} is for fit and for designs; here, give the power as a number, and leave "
                "the limits out."
            )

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
        if self._power and not self.floor:
            yield y == 0, f"{self} has no noise at 0, so give it a floor"

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name, value in vars(self).items() if value]
        return f"Gaussian({', '.join(['sd=0'] * (self.sd == 0) + settings)})"

    @property
    def _power(self) -> float:
        return 0.0 if isinstance(self.power, str) else self.power

    @property
    def _learns_from_spread(self) -> bool:
        """Only noise of a known size says how large the mean is; otherwise it just weights rows."""
        return self._power > 0 and not self.estimates_dispersion

    @property
    def _is_standard(self) -> bool:
        return self.sd in (None, 0, 1) and not self._power

    def _precision(self, output: Tensor) -> Tensor | float:
        if self._power or isinstance(self.sd, tuple):
            return self.variance(output).reciprocal()
        return cast(float, self.sd or 1.0) ** -2

    def _level(self, mean: Tensor) -> Tensor:
        return mean.square() + self.floor**2

    def _log_sd_slope(self, mean: Tensor) -> Tensor:
        return self._power * mean / self._level(mean)


def _as_limits(limits: object) -> tuple[float | None, float | None]:
    try:
        low, high = (None if end is None else float(end) for end in cast(Sequence[float], limits))
        if (-math.inf if low is None else low) < (math.inf if high is None else high):
            return None if low == -math.inf else low, None if high == math.inf else high
    except (TypeError, ValueError):
        pass
    raise ValueError(f"limits={limits!r} is not valid; give (low, high), each a number or None.")


def _as_sd(sd: object) -> float | tuple[float, ...]:
    values = sd if isinstance(sd, str | float | int) else as_tensor(sd, "sd").tolist()
    if isinstance(values, list) and values:
        return tuple(require_positive(value, "sd") for value in values)
    return require_positive(values, "sd")
