"""What a fit, a design and a simulation need from a likelihood."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from torchal.models.arrays import Array, Device, as_columns, require_finite
from torchal.models.likelihoods.censoring import Tail
from torchal.models.likelihoods.traits import Traits, measure_traits


class Likelihood(ABC):
    """The distribution of a response y given the module's output; both are (..., c).

    A subclass defines `loss`, `information`, `mean`, `sample` and `kl`. One that
    `estimates_dispersion` computes as if its scale were 1. The fit then scales additive noise, and
    multiplies the variance of any other kind.
    """

    def __init_subclass__(cls) -> None:
        """What a parent states of its own loss need not hold for a loss that replaces it."""
        super().__init_subclass__()
        for name in ("slope", "traits"):
            nearest = next(each for each in cls.__mro__ if vars(each).keys() & {"loss", name})
            if name not in vars(nearest):
                setattr(cls, name, getattr(Likelihood, name))

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the size of the noise is unknown, and is estimated from the residuals."""
        return False

    @property
    def can_simulate(self) -> bool:
        """Whether `sample` draws noise of the true size."""
        return not self.estimates_dispersion

    @property
    def shares_dispersion(self) -> bool:
        """Whether that size is one for all the outputs, and not one for each."""
        return True

    @property
    def range(self) -> tuple[float, float]:
        """Readings at or past these ends are censored."""
        return -math.inf, math.inf

    @property
    def growth(self) -> tuple[float | Literal["auto", "choose"], float]:
        """The power of the mean by which the noise is stated to grow, and its floor."""
        return 0.0, 0.0

    @property
    def learns_power(self) -> bool:
        """Whether `fit` is to find the power. Until then the noise counts as constant."""
        return self.growth[0] in ("auto", "choose")

    def with_growth(self, power: float, floor: float) -> "Likelihood | None":
        """Itself with that `growth` and a size to estimate, or None if no fit may reshape it."""
        return None

    def to_begin_with(self) -> "Likelihood":
        """What a fit first uses: the `range` is marked on the data, and a power to find is 0."""
        return self

    def traits(self, outputs: int, device: Device = None) -> Traits:
        """What kind it is, for a module with so many outputs. By default that is measured."""
        return measure_traits(self, outputs, device)

    @abstractmethod
    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        """Half the deviance, (..., c): the negative log-likelihood above that of a mean of y."""

    def slope(self, output: Tensor, y: Tensor) -> Tensor:
        """The derivative of the summed `loss` in the output, (..., c)."""
        with torch.inference_mode(False), torch.enable_grad():
            leaf = output.detach().clone().requires_grad_()
            return torch.autograd.grad(self.loss(leaf, y.clone()).sum(), leaf)[0]

    @abstractmethod
    def information(self, output: Tensor) -> Tensor:
        """The variance of `slope`. It broadcasts against the output."""

    def factors(self, output: Tensor, jacobian: Tensor) -> Tensor:
        """F, (..., c, P), whose F'F is a row's expected information, from its Jacobian."""
        return jacobian * self.information(output).sqrt()[..., None]

    def log_peak(self, output: Tensor, y: Tensor, precision: Tensor) -> Tensor:
        """The log-likelihood plus the `loss`, of responses that are each worth `precision`.

        Leaving it at 0 shifts the log-likelihood of every model of the same data alike.
        """
        return torch.zeros_like(y)

    def tail(self, output: Tensor, y: Tensor, side: Tensor, size: Tensor | float) -> Tail:
        """For readings below (`side` -1) or above (+1) y, with noise `size` times its own."""
        raise ValueError(f"{self} takes no censored readings; use Gaussian, StudentT or Poisson.")

    def check_settled(self) -> None:
        """Raise a ValueError if it has a setting that only `fit` can settle."""
        return

    @abstractmethod
    def mean(self, output: Tensor) -> Tensor:
        """The expected response."""

    def rough_output(self, y: Tensor) -> Tensor:
        """An output whose mean is about y, from which a curve can find its starting values."""
        traits = self.traits(y.shape[-1], y.device)
        if traits.is_additive or traits.is_normal or traits.is_choice:
            return y
        if traits.trials:
            y = y.clamp(0.02 * traits.trials, 0.98 * traits.trials)
        elif traits.saturates:
            y = y.clamp(min=0.25)
        # Bisection. A mean that is the output itself may exist only at responses like y.
        if self.mean(y).equal(y):
            return y
        output, sign = torch.zeros_like(y), (self.mean(y * 0 + 1) - self.mean(y * 0 + 0.5)).sign()
        for power in range(5, -25, -1):
            output = output + 2.0**power * sign * (y - self.mean(output)).sign().nan_to_num(0)
        return output + 0 * y

    def noise_variance(self, output: Tensor) -> Tensor:
        """The variance of normal noise, or of the normal that is as informative as other noise."""
        return self.information(output).reciprocal()

    @abstractmethod
    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        """Responses made from U(0, 1) draws of the output's shape: their quantile function."""

    @abstractmethod
    def kl(
        self, output: Tensor, dispersion: Tensor, true_output: Tensor, noise: "Likelihood"
    ) -> Tensor:
        """KL(noise at true_output || this likelihood at output), (...), in nats.

        `dispersion` broadcasts against the output, and is 1 unless it was estimated.
        """

    def check_outputs(self, count: int) -> None:
        """Raise a ValueError if a module with this many outputs does not suit the likelihood."""
        return

    def check_last_step(self, step: str) -> None:
        """Raise a ValueError if a module that ends in this operation does not suit it."""
        return

    def violations(self, y: Tensor) -> Iterator[tuple[Tensor, str]]:
        """Each rule on responses: the entries of `y` that break it, and the rule in words."""
        yield from ()

    def arrange(
        self, values: Array, name: str, shape: tuple[int, int], device: Device = None
    ) -> Tensor:
        """A user's responses as (n, c), with only their shape checked."""
        self.check_outputs(shape[1])
        return as_columns(values, name, shape, device)

    def usable(self, y: Tensor) -> Tensor:
        """Which rows of `y`, (..., c), are possible. Some outputs may be NaN (missing), not all."""
        bad = y.isinf() | y.isnan().all(-1, keepdim=True)
        for broken, _ in self.violations(y):
            bad = bad | broken
        return ~bad.any(-1)

    def encode(
        self, values: Array, name: str, shape: tuple[int, int], device: Device = None
    ) -> Tensor:
        """A user's responses as (n, c), or an error that names the first row not `usable`."""
        y = self.arrange(values, name, shape, device)
        if not y.sum().isfinite():
            require_finite(y.masked_fill(missing_outputs(y), 0), name)
        for broken, rule in self.violations(y):
            refuse(broken, y, name, self._remedy(rule))
        return y

    def decode(self, y: Tensor) -> Tensor:
        """Responses, (..., c), as a user would give them: (...) where one number says it all."""
        return y.squeeze(-1)

    def _remedy(self, rule: str) -> str:
        """What to tell a caller in Python whose responses break the `rule`."""
        return rule


def missing_outputs(y: Tensor) -> Tensor:
    """The NaN entries of `y`, (..., c), in rows that have some other output."""
    unknown = y.isnan()
    return unknown & ~unknown.all(-1, keepdim=True)


def refuse(bad: Tensor, y: Tensor, name: str, remedy: str) -> None:
    """Raise a ValueError that names the first entry of `y`, (n, c), marked as `bad`."""
    if bad.any():
        row, column = bad.nonzero()[0].tolist()
        count = int(bad.any(1).sum())
        others = f" (the first of {count} such rows)" if count > 1 else ""
        raise ValueError(f"{name} holds {y[row, column].item():g} in row {row}{others}; {remedy}.")
