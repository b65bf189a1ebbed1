"""What answers a simulated run's questions, and scores its final fit."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from torchal.estimation.solve.estimates import Estimate
from torchal.learning.simulation.divergence import Divergence
from torchal.learning.strategy import Batch, Setting, Strategy
from torchal.models.arrays import Array, as_columns, as_tensor, require_finite
from torchal.models.columns import Columns
from torchal.models.derivatives.copies import float64_copy
from torchal.models.derivatives.snapshot import Snapshot
from torchal.models.likelihoods import Likelihood
from torchal.numerics.chunks import slices, tile_size
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram_root
from torchal.numerics.optimiser.lbfgs import Status

Truth = Callable[[Tensor], Array]
"""Takes rows, (n, k), and returns the true module output for them."""

Loss = Callable[..., Any]
"""Takes one replicate's `predict` function, and returns a number."""


class World(ABC):
    def __init__(self, setting: Setting, loss: Loss | None) -> None:
        self._setting, self._model, self._loss = setting, setting.model, loss
        if loss is not None and _takes(loss, "likelihood"):
            self._loss = partial(loss, likelihood=self._model.likelihood)

    @abstractmethod
    def respond(self, x: Tensor, uniform: Tensor) -> Tensor:
        """Responses, (n, c), to rows `x`, with U(0, 1) draws, (n, c), as the source of noise."""

    def score(self, strategy: Strategy, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each finished replicate's loss, (R,), and whether its final fit fell short."""
        _, fits = strategy.conclude(self._setting, batch)
        # A fit that never began still sits at its start, whose loss would mean nothing.
        losses = self._losses(fits).masked_fill(fits.status == Status.NOT_FINITE, torch.nan)
        return losses, fits.status != Status.CONVERGED

    def _losses(self, fits: Estimate) -> Tensor:
        """The user's loss for each fit, (R,)."""
        # One plain call raises the loss's own errors, and shows how many rows it predicts.
        sizes = [1]
        thetas, shares = fits.mixture()
        self._one_loss(thetas[0], shares[0], sizes)
        groups, _ = self._model.tiles(len(thetas), max(sizes))
        try:
            return torch.cat([vmap(self._one_loss)(thetas[part], shares[part]) for part in groups])
        except Exception:  # a loss that leaves torch, say for NumPy, may raise anything
            return torch.stack(list(map(self._one_loss, thetas, shares)))

    def least_loss(self) -> float | None:
        """The best loss within the model, where that can be found."""
        return None

    def _one_loss(self, thetas: Tensor, shares: Tensor, sizes: list[int] | None = None) -> Tensor:
        def predict(x: Array) -> Tensor:
            rows = self._model.rows(x, "x")
            if sizes is not None:
                sizes.append(len(rows))
            outputs = torch.stack([self._model.call(theta, rows) for theta in thetas], dim=-1)
            return (outputs @ shares).squeeze(1)

        assert self._loss is not None
        loss = as_tensor(self._loss(predict), "loss(predict)", thetas.device)
        if loss.numel() != 1:
            raise ValueError(f"loss(predict) has shape {tuple(loss.shape)}; return one number.")
        return loss.reshape(())


class KnownTruth(World):
    """Labels are the truth plus noise, and the loss is the KL divergence unless one is given."""

    def __init__(
        self, setting: Setting, truth: Truth, noise: Likelihood | None, loss: Loss | None
    ) -> None:
        super().__init__(setting, loss)
        self._noise = self._model.likelihood if noise is None else noise
        if not isinstance(self._noise, Likelihood) or not self._noise.can_simulate:
            raise ValueError(
                f"Labels cannot be simulated from {self._noise!r}; pass the true likelihood, such "
                "as noise=Gaussian(sd=0.3)."
            )
        examples = setting.population.examples.to(self._model.device)
        if isinstance(truth, nn.Module):
            truth = _by_name(truth, self._model.columns, examples)
        self._truth = truth
        self._true_outputs(examples)

    def respond(self, x: Tensor, uniform: Tensor) -> Tensor:
        return self._noise.sample(self._true_outputs(x), uniform)

    def _losses(self, fits: Estimate) -> Tensor:
        return super()._losses(fits) if self._loss else self.divergence(fits)

    def least_loss(self) -> float | None:
        return None if self._loss else self.divergence.least()

    def _true_outputs(self, x: Tensor) -> Tensor:
        def at(rows: Tensor) -> Tensor:
            outputs = self._truth(rows.clone())
            return as_columns(outputs, "truth(x)", self._setting.label_shape(rows), x.device)

        return torch.cat([at(rows) for rows in _pieces(x)])

    @cached_property
    def divergence(self) -> Divergence:
        quadrature = self._setting.population.quadrature(self._model.device)
        outputs = self._true_outputs(quadrature.nodes)
        require_finite(outputs, "truth(x), for x across the population,")
        return Divergence(self._model, quadrature, outputs, self._noise)


class NoiseAveraged(World):
    """The model is its own truth, and a run's loss is its expectation given the run's inputs."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, None)
        setting.require_dense("conditional_risk")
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
        outputs = [self._setting.outputs(self._truth, rows[None])[0] for rows in _pieces(x)]
        return self._model.likelihood.sample(torch.cat(outputs), uniform)

    def score(self, strategy: Strategy, batch: Batch) -> tuple[Tensor, Tensor]:
        x = batch.data.x
        root = self._model.information_root(self._truth.expand(len(x), -1), x)
        root = gram_root(root, self._model.prior_precision.expand(len(x), -1))
        losses = Information.from_root(root).trace(self._population_root) / 2
        # With no final fit to make, none can fall short.
        return losses, torch.zeros_like(losses, dtype=torch.bool)

    def least_loss(self) -> float:
        return 0.0


class UserOracle(World):
    """Labels come from an oracle, which gets the run's own draws if it takes `uniform`."""

    def __init__(self, setting: Setting, oracle: Callable[..., Array], loss: Loss) -> None:
        super().__init__(setting, loss)
        self._oracle = oracle
        self._seeded = _takes(oracle, "uniform")

    def respond(self, x: Tensor, uniform: Tensor) -> Tensor:
        options = {"uniform": uniform[:, 0]} if self._seeded else {}
        likelihood, answer = self._model.likelihood, self._oracle(x.clone(), **options)
        y = likelihood.arrange(answer, "oracle(x)", self._setting.label_shape(x), x.device)
        return y.masked_fill(~likelihood.usable(y)[:, None], torch.nan)


def make_world(
    setting: Setting,
    truth: Truth | None,
    noise: Likelihood | None,
    oracle: Callable[..., Array] | None,
    loss: Loss | None,
) -> World:
    for name, function in {"truth": truth, "oracle": oracle, "loss": loss}.items():
        if function is not None and not callable(function):
            raise TypeError(
                f"{name} is a {type(function).__name__}; pass a function, or an nn.Module."
            )
    if truth is not None and oracle is None:
        return KnownTruth(setting, truth, noise, loss)
    if truth is None and noise is None and oracle is not None and loss is not None:
        return UserOracle(setting, oracle, loss)
    given = {"truth": truth, "noise": noise, "oracle": oracle, "loss": loss}
    names = [name for name, value in given.items() if value is not None]
    raise ValueError(f"Got {names}; pass either truth (and noise), or both oracle and loss.")


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except ValueError:  # built-ins such as torch.sin have no signature
        return False


def _pieces(x: Tensor) -> list[Tensor]:
    """A chunk's rows, in groups small enough for a wide network's activations."""
    return [x[part] for part in slices(len(x), tile_size(x.device) // 32)]


def _by_name(module: nn.Module, ours: Columns, examples: Tensor) -> Truth:
    """`module` as a function of the model's rows. With no name in common, they go as they are."""
    theirs = Columns.of(module)
    is_alike = (theirs.names, theirs.levels) == (ours.names, ours.levels)
    if is_alike or set(theirs.names or ()).isdisjoint(ours.names or ()):
        return _as_function(module, examples)

    def arranged(rows: Tensor) -> Tensor:
        return theirs.rows(ours.table(rows), "The truth's table of inputs", rows.device)

    function = _as_function(module, arranged(examples))
    return lambda rows: function(arranged(rows))


@torch.inference_mode(False)
def _as_function(module: nn.Module, examples: Tensor) -> Truth:
    """A float64, eval-mode snapshot of `module`, frozen or not, on the device of `examples`."""
    module = float64_copy(module, examples.device)
    numbers = [parameter for parameter in module.parameters() if parameter.is_floating_point()]
    if not numbers:
        return module
    numbers[0].requires_grad_()  # a snapshot needs one trainable parameter
    snapshot = Snapshot(module, examples, frozen=())
    return partial(snapshot, snapshot.start)
