"""What answers a simulated run's questions, and scores its final fit."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from torchal.design.whitening import estimable
from torchal.estimation.divergence import Divergence
from torchal.estimation.estimate import Estimate
from torchal.estimation.objective import Observations
from torchal.learning.strategy import Setting
from torchal.models.data import Array, as_columns, as_tensor, require_finite
from torchal.models.function import ModuleFunction
from torchal.models.likelihoods import Likelihood
from torchal.numerics.chunks import slices
from torchal.numerics.linalg import gram_root, whiten

Truth = Callable[[Tensor], Array]
"""Takes rows, (n, k), and returns the true module output for them."""

Loss = Callable[[Callable[[Array], Tensor]], Any]
"""Takes one replicate's `predict` function, and returns a number."""

_LOSSES_AT_ONCE = 64


class World(ABC):
    def __init__(self, setting: Setting, loss: Loss | None) -> None:
        self._setting, self._model, self._loss = setting, setting.model, loss

    @abstractmethod
    def respond(self, x: Tensor, uniform: Tensor) -> Tensor:
        """Responses, (n, c), to rows `x`, with U(0, 1) draws, (n, c), as the source of noise."""

    def losses(self, data: Observations, fits: Estimate) -> Tensor:
        """(R,)."""
        try:
            groups = slices(len(fits.theta), _LOSSES_AT_ONCE)
            return torch.cat([vmap(self._one_loss)(fits.theta[group]) for group in groups])
        except (RuntimeError, TypeError):  # a loss that leaves torch, say for NumPy
            return torch.stack([self._one_loss(theta) for theta in fits.theta])

    def least_loss(self) -> float:
        raise ValueError("excess needs the KL loss; pass truth, and leave loss= out.")

    def _one_loss(self, theta: Tensor) -> Tensor:
        def predict(x: Array) -> Tensor:
            return self._model.function.call(theta, self._model.rows(x, "x")).squeeze(1)

        assert self._loss is not None
        loss = as_tensor(self._loss(predict), "loss(predict)", theta.device)
        if loss.numel() != 1:
            raise ValueError(f"loss(predict) has shape {tuple(loss.shape)}; return one number.")
        return loss.reshape(())

    def _label_shape(self, x: Tensor) -> tuple[int, int]:
        return len(x), self._model.function.output_count


class KnownTruth(World):
    """Labels are the truth plus noise, and the loss is the KL divergence unless one is given."""

    def __init__(
        self, setting: Setting, truth: Truth, noise: Likelihood | None, loss: Loss | None
    ) -> None:
        super().__init__(setting, loss)
        self._noise = self._model.likelihood if noise is None else noise
        if not isinstance(self._noise, Likelihood) or self._noise.estimates_dispersion:
            raise ValueError(
                f"Labels cannot be simulated from {self._noise!r}; pass the true likelihood, such "
                "as noise=Gaussian(sd=0.3)."
            )
        self._truth = truth
        examples = setting.population.examples.to(self._model.device)
        if isinstance(truth, nn.Module) and any(p.requires_grad for p in truth.parameters()):
            snapshot = ModuleFunction(truth, examples)
            self._truth = lambda x: snapshot.call(snapshot.start, x)
        self._true_outputs(examples)

    def respond(self, x: Tensor, uniform: Tensor) -> Tensor:
        return self._noise.sample(self._true_outputs(x), uniform)

    def losses(self, data: Observations, fits: Estimate) -> Tensor:
        return super().losses(data, fits) if self._loss else self._divergence(fits)

    def least_loss(self) -> float:
        return super().least_loss() if self._loss else self._divergence.least()

    def _true_outputs(self, x: Tensor) -> Tensor:
        return as_columns(self._truth(x.clone()), "truth(x)", self._label_shape(x), x.device)

    @cached_property
    def _divergence(self) -> Divergence:
        quadrature = self._setting.population.quadrature(self._model.device)
        outputs = self._true_outputs(quadrature.nodes)
        require_finite(outputs, "truth(x), for x across the population,")
        return Divergence(self._model, quadrature, outputs, self._noise)


class NoiseAveraged(World):
    """The model is its own truth, and a run's loss is its expectation given the run's inputs."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, None)
        if self._model.likelihood.estimates_dispersion:
            raise ValueError(
                "Labels cannot be simulated with an unknown sd; give the model its sd."
            )
        self._truth = self._model.start[None]
        nodes, weights = setting.population.quadrature(self._model.device)
        self._population_root = self._model.information_root(
            self._truth, nodes[None], weights[None]
        )

    def respond(self, x: Tensor, uniform: Tensor) -> Tensor:
        outputs = self._model.function.outputs(self._truth, x[None])[0]
        return self._model.likelihood.sample(outputs, uniform)

    def losses(self, data: Observations, fits: Estimate) -> Tensor:
        truths = self._truth.expand_as(fits.theta)
        root = gram_root(
            self._model.information_root(truths, data.x), fits.prior_precision(self._model)
        )
        basis, null = whiten(root)
        losses = (self._population_root @ basis).square().sum((1, 2)) / 2
        return losses.masked_fill(~estimable(self._population_root, root, null), torch.inf)

    def least_loss(self) -> float:
        return 0.0


class UserOracle(World):
    """Labels come from an oracle, which gets the run's own draws if it takes `uniform`."""

    def __init__(self, setting: Setting, oracle: Callable[..., Array], loss: Loss) -> None:
        super().__init__(setting, loss)
        self._oracle = oracle
        self._seeded = "uniform" in inspect.signature(oracle).parameters

    def respond(self, x: Tensor, uniform: Tensor) -> Tensor:
        options = {"uniform": uniform[:, 0]} if self._seeded else {}
        likelihood, answer = self._model.likelihood, self._oracle(x.clone(), **options)
        y = likelihood.arrange(answer, "oracle(x)", self._label_shape(x), x.device)
        return y.masked_fill(~likelihood.usable(y)[:, None], torch.nan)


def make_world(
    setting: Setting,
    truth: Truth | None,
    noise: Likelihood | None,
    oracle: Callable[..., Array] | None,
    loss: Loss | None,
) -> World:
    if truth is not None and oracle is None:
        return KnownTruth(setting, truth, noise, loss)
    if truth is None and noise is None and oracle is not None and loss is not None:
        return UserOracle(setting, oracle, loss)
    given = {"truth": truth, "noise": noise, "oracle": oracle, "loss": loss}
    names = [name for name, value in given.items() if value is not None]
    raise ValueError(f"Got {names}; pass either truth (and noise), or both oracle and loss.")
