"""How responses scatter around a module's outputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from torchal.models.data import require_positive


class Likelihood(ABC):
    """The distribution of a response y given the module's output; both are (..., c).

    One that `estimates_dispersion` computes as if its variance were 1, and the fit scales it.
    """

    @property
    def estimates_dispersion(self) -> bool:
        return False

    @abstractmethod
    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        """Half the deviance, (...): the negative log-likelihood above that of a perfect fit."""

    @abstractmethod
    def slope(self, output: Tensor, y: Tensor) -> Tensor:
        """The derivative of `loss` in the output, (..., c)."""

    @abstractmethod
    def factors(self, output: Tensor, jacobian: Tensor) -> Tensor:
        """F, (..., c, P), whose F'F is a row's expected information, from its Jacobian."""

    @abstractmethod
    def mean(self, output: Tensor) -> Tensor:
        """The expected response."""

    @abstractmethod
    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        """Responses made from U(0, 1) draws of the output's shape."""

    @abstractmethod
    def kl(
        self, output: Tensor, dispersion: Tensor, true_output: Tensor, noise: "Likelihood"
    ) -> Tensor:
        """KL(noise at true_output || this likelihood at output), (...), in nats.

        `dispersion` broadcasts against the output, and is 1 unless it was estimated.
        """


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """y ~ N(output, sd^2). With no `sd`, it is estimated from the residuals."""

    sd: float | None = None

    def __post_init__(self) -> None:
        if self.sd is not None:
            object.__setattr__(self, "sd", require_positive(self.sd, "sd"))

    @property
    def estimates_dispersion(self) -> bool:
        return self.sd is None

    @property
    def variance(self) -> float:
        return (self.sd or 1.0) ** 2

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        return (output - y).square_().sum(-1) * (0.5 / self.variance)

    def slope(self, output: Tensor, y: Tensor) -> Tensor:
        return (output - y) * (1 / self.variance)

    def factors(self, output: Tensor, jacobian: Tensor) -> Tensor:
        return jacobian * self.variance**-0.5

    def mean(self, output: Tensor) -> Tensor:
        return output

    def sample(self, output: Tensor, uniform: Tensor) -> Tensor:
        return output + self.variance**0.5 * torch.special.ndtri(uniform)

    def kl(
        self, output: Tensor, dispersion: Tensor, true_output: Tensor, noise: Likelihood
    ) -> Tensor:
        if not isinstance(noise, Gaussian):
            raise ValueError(f"noise={noise} cannot be scored against {self}; use a Gaussian.")
        variance = dispersion * self.variance
        ratio = noise.variance / variance
        return 0.5 * ((output - true_output).square() / variance + (ratio - 1 - ratio.log())).sum(
            -1
        )
