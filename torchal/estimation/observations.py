"""The data of many fits, with their weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter, methodcaller

import torch
from torch import Tensor

from torchal.models.likelihoods.base import Likelihood, missing_outputs
from torchal.models.likelihoods.censoring import Tail

Index = Tensor | slice


@dataclass(frozen=True)
class Observations:
    """R data sets of n rows each."""

    x: Tensor
    """(R, n, ...)."""
    y: Tensor
    """(R, n, c). NaN marks a missing output, in a row that has some other."""
    weights: Tensor | None = None
    """How much each row matters, (R, n), which says nothing about its noise."""
    precision: Tensor | None = None
    """How many observations each response is worth, (R, n, 1) or (R, n, c)."""
    error_weights: Tensor | None = None
    """Weights at which to take the errors, where `weights` were chosen by looking at y."""
    noise_scale: Tensor | None = None
    """The size, (R, n, c), of additive noise whose loss is not a sum of squares."""
    censored: Tensor | None = None
    """(R, n, c): -1 where the response is somewhere below y, +1 where above, and otherwise 0."""

    def __getitem__(self, index: tuple[Index, Index] | Index) -> "Observations":
        take = itemgetter(index)
        if isinstance(index, Tensor) and index.ndim == 1 and index.dtype == torch.long:
            take = methodcaller("index_select", 0, index)  # type: ignore[assignment]
        optional = self.weights, self.precision, self.error_weights, self.noise_scale, self.censored
        rest = (None if field is None else take(field) for field in optional)
        return Observations(take(self.x), take(self.y), *rest)

    @cached_property
    def scale(self) -> Tensor | None:
        """What multiplies each response's loss, if anything does."""
        if self.weights is None:
            return self.precision
        return self.weights[..., None] * (1 if self.precision is None else self.precision)

    @property
    def counted(self) -> Tensor:
        """Which responses count at all, (R, n, c)."""
        if self.scale is None:
            return torch.ones_like(self.y, dtype=torch.bool)
        return (self.scale > 0).expand_as(self.y)

    @property
    def measured(self) -> Tensor:
        """Which of those are not censored."""
        return self.counted if self.censored is None else self.counted & (self.censored == 0)

    def loss(self, likelihood: Likelihood, outputs: Tensor) -> Tensor:
        """Each response's loss, (R, n, c), before its weight, and times any unknown dispersion."""
        if (size := self._rescaling(likelihood)) is None:
            loss = likelihood.loss(outputs, self.y)
        else:
            errors = (self.y - outputs) / size
            loss = size.square() * likelihood.loss(torch.zeros_like(errors), errors)
        if self.censored is None:
            return loss
        return loss.where(self.censored == 0, self.tail(likelihood, outputs).loss)

    def total_loss(self, likelihood: Likelihood, outputs: Tensor) -> Tensor:
        """Each data set's weighted sum of those, (R,)."""
        return self.scaled(self.loss(likelihood, outputs)).sum((1, 2))

    def slope(self, likelihood: Likelihood, outputs: Tensor) -> Tensor:
        """The derivative of `loss` in the outputs."""
        if (size := self._rescaling(likelihood)) is None:
            slope = likelihood.slope(outputs, self.y)
        else:
            errors = (self.y - outputs) / size
            slope = size * likelihood.slope(torch.zeros_like(errors), errors)
        if self.censored is None:
            return slope
        return slope.where(self.censored == 0, self.tail(likelihood, outputs).slope)

    def tail(self, likelihood: Likelihood, outputs: Tensor) -> Tail:
        """In the units of `loss`. It means nothing for a response that is not censored."""
        assert self.censored is not None
        size = 1.0 if self.noise_scale is None else self.noise_scale
        if self.precision is not None and self._is_normal(likelihood):  # it is an inverse variance
            size = size * self.precision.where(self.precision > 0, 1.0).rsqrt()
        loss, slope, share = likelihood.tail(outputs, self.y, self.censored, size)
        return Tail(loss * size**2, slope * size**2, share)

    def _rescaling(self, likelihood: Likelihood) -> Tensor | None:
        """The `noise_scale`, unless it cancels, as it does in a sum of squares."""
        return None if self.noise_scale is None or self._is_normal(likelihood) else self.noise_scale

    def _is_normal(self, likelihood: Likelihood) -> bool:
        """Only censored data ask, since no others give normal noise a scale."""
        return (
            self.censored is not None
            and likelihood.traits(self.y.shape[2], self.y.device).is_normal
        )

    def informing(self, likelihood: Likelihood, outputs: Tensor) -> Tensor | None:
        """What multiplies each response's information: `scale`, less what censoring takes."""
        if self.censored is None:
            return self.scale
        return self.scaled(self.tail(likelihood, outputs).share.where(self.censored != 0, 1.0))

    def information(self, likelihood: Likelihood, outputs: Tensor) -> Tensor:
        """Each response's, (R, n, c), as it enters the sum."""
        information = likelihood.information(outputs).expand_as(outputs)
        scale = self.informing(likelihood, outputs)
        return information if scale is None else information * scale

    def factors(self, likelihood: Likelihood, outputs: Tensor, jacobian: Tensor) -> Tensor:
        """Fisher factors, (R, n, c, P), as they enter the sum."""
        factors, scale = likelihood.factors(outputs, jacobian), self.informing(likelihood, outputs)
        return factors if scale is None else factors * scale.sqrt()[..., None]

    def scaled(self, terms: Tensor) -> Tensor:
        """Terms of the loss or of its slope, (R, n, c), as they enter the sum."""
        return terms if self.scale is None else terms * self.scale

    def scaled_factors(self, factors: Tensor) -> Tensor:
        return factors if self.scale is None else factors * self.scale.sqrt()[..., None]

    def sharpened(self, precision: Tensor) -> "Observations":
        """These data, with their precision multiplied by one that broadcasts against y."""
        product = precision if self.precision is None else precision * self.precision
        return replace(self, precision=product.expand(*self.y.shape[:2], -1))

    def filled(self) -> "Observations":
        """These data, with a possible value of no precision in place of each missing output."""
        if self.y.shape[2] == 1 or not (missing := missing_outputs(self.y)).any():
            return self
        other = self.y.masked_fill(missing, -torch.inf).amax(2, keepdim=True)
        return replace(self, y=torch.where(missing, other, self.y)).sharpened((~missing).double())
