"""Bound models that are built around another, with parameters of their own."""

from abc import abstractmethod
from functools import partial
from typing import Self

import torch
from torch import Tensor

from torchal.models.derivatives.backends import Derivatives, Pullback, transposed_product
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.curvature import Limits


class AdaptedModel(BoundModel):
    """It calls the `base` for every output and Jacobian, so no module is traced again."""

    def __init__(
        self, base: BoundModel, start: dict[str, Tensor], limits: Limits, prior_precision: Tensor
    ) -> None:
        vars(self).update(base.__getstate__())
        self.base, self.is_linear = base, False
        self.shapes = {name: value.shape for name, value in start.items()}
        self.start = torch.cat([value.flatten() for value in start.values()])
        self.prior_precision, self.limits = prior_precision, limits
        self.lower, self.upper, self.positive = limits

    @abstractmethod
    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]: ...

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        return self.jacobian(theta, x)[0]

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        outputs, jacobian = self.jacobian(theta, x)
        return outputs, partial(transposed_product, jacobian)

    def unflatten(self, theta: Tensor) -> dict[str, Tensor]:
        parts = theta.split_with_sizes([shape.numel() for shape in self.shapes.values()])
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(shape) for (name, shape), part in named}

    def scatter(self, normal: Tensor) -> Tensor:
        return self.start + self.start.abs().where(self.start != 0, 1.0) * normal

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        model = super().with_likelihood(likelihood)
        model.base = self.base.with_likelihood(likelihood)
        return model

    @property
    def is_looped(self) -> bool:
        return self.base.is_looped

    @property
    def derivatives(self) -> Derivatives:
        return self.base.derivatives
