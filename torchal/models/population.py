"""The distribution of inputs that matters to the user: q in Kanamori's paper."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Sized
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchal.models.arrays import as_rows, as_tensor, require_finite
from torchal.models.derivatives.snapshot import GLOBAL_STATE
from torchal.models.model import Model

_QUANTILE_NODES = 400
_SAMPLED_NODES = 2**14
_MAX_ATOMS = 10_000


class Quadrature(NamedTuple):
    """A mean over a population is the sum over `nodes`, (m, ...), with `weights`, (m,)."""

    nodes: Tensor
    weights: Tensor


class Population(ABC):
    """Inputs that can be drawn and averaged over."""

    @abstractmethod
    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Independent rows, (count, ...)."""

    @cached_property
    def examples(self) -> Tensor:
        """A few rows that are the same on every call."""
        return as_rows(self.sample(np.random.default_rng(0), 8), "The population's sample")

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.examples.shape[1:])

    def quadrature(self, device: torch.device, at_least: int = 0) -> Quadrature:
        """A fixed rule. A continuous population's has `at_least` so many nodes."""
        if at_least not in self._rules:
            self._rules[at_least] = self._rule(at_least)
        nodes, weights = (as_tensor(part, "population", device) for part in self._rules[at_least])
        require_finite(nodes, "The population's quadrature")
        return Quadrature(nodes.reshape(-1, *self.row_shape), weights / weights.sum())

    @cached_property
    def _rules(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        return {}

    def _rule(self, at_least: int) -> tuple[np.ndarray, np.ndarray]:
        """For a distribution known only by its draws: a fixed sample, stratified if it is 1-D."""
        generator = np.random.default_rng(0)
        if self.row_shape != (1,):
            count = max(_SAMPLED_NODES, at_least)
            return self.sample(generator, count), np.ones(count)
        count = max(2**11, at_least)
        depth = max(2**21 // count, 1)
        ordered = np.sort(self.sample(generator, count * depth)[:, 0])
        return np.unique(ordered[depth // 2 :: depth], return_counts=True)


def as_population(population: Any, model: Model | None = None) -> Population:
    """From a scipy.stats or torch distribution, a list of independent SciPy ones, or an array.

    A `model` matches a data frame's columns to its inputs.
    """
    if isinstance(population, Population):
        return population
    if isinstance(population, torch.distributions.Distribution):
        return _Torch(population)
    if _is_scipy(population):
        return _Scipy(population)
    if isinstance(population, list | tuple) and population and all(map(_is_scipy, population)):
        return _Independent(population)
    listed = population if isinstance(population, list | tuple) else []
    if not isinstance(population, Sized) or any(map(_is_distribution, listed[:100])):
        raise TypeError(
            f"population={population!r:.80} is not valid; pass a SciPy or torch distribution such "
            "as scipy.stats.beta(2, 3), a list of SciPy ones, or an array of unlabelled inputs."
        )
    rows = (
        as_rows(population, "population") if model is None else model.rows(population, "population")
    )
    return _Recorded(rows.cpu().numpy())


def _is_distribution(candidate: Any) -> bool:
    has_methods = hasattr(candidate, "rvs") or hasattr(candidate, "icdf")
    return has_methods and not isinstance(candidate, type)


def _is_scipy(candidate: Any) -> bool:
    from_torch = isinstance(candidate, torch.distributions.Distribution)
    return _is_distribution(candidate) and not from_torch


def _quantile(distribution: Any, probability: np.ndarray) -> np.ndarray:
    # SciPy has two families of distributions, with different method names.
    return (distribution.ppf if hasattr(distribution, "ppf") else distribution.icdf)(probability)


class _Recorded(Population):
    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return self.rows[generator.integers(len(self.rows), size=count)]

    def _rule(self, at_least: int) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(self.rows, axis=0, return_counts=True)


class _Scipy(Population):
    def __init__(self, distribution: Any) -> None:
        self.distribution = distribution
        self.univariate = hasattr(distribution, "median")
        if getattr(distribution, "shapes", None):
            raise TypeError(
                f"population={distribution.name} lacks its parameters; pass "
                f"{distribution.name}({distribution.shapes}) with their values."
            )
        if self.univariate and np.ndim(median := distribution.median()):
            raise ValueError(
                f"population holds {np.size(median)} distributions in one object; for several "
                "inputs, pass a list with one distribution for each."
            )

    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        if hasattr(self.distribution, "rvs"):
            draws = self.distribution.rvs(size=count, random_state=generator)
        else:
            draws = self.distribution.sample(count, rng=generator)
        return np.asarray(draws, dtype=np.float64).reshape(count, -1)

    def _rule(self, at_least: int) -> tuple[np.ndarray, np.ndarray]:
        if not self.univariate:
            return super()._rule(at_least)
        # The trapezoid rule in normal scores converges geometrically, and reaches into the tails.
        count = max(_QUANTILE_NODES, at_least)
        scores = torch.linspace(-7, 7, count, dtype=torch.float64, device="cpu")
        nodes = _quantile(self.distribution, torch.special.ndtr(scores).numpy())
        discrete = hasattr(self.distribution, "pmf") and self.distribution.pmf(nodes).any()
        if discrete:
            listed = getattr(self.distribution, "xk", ())  # rv_discrete(values=...)
            whole = np.arange(nodes[0], min(nodes[-1], nodes[0] + _MAX_ATOMS))
            atoms = np.unique(np.concatenate([nodes, listed, whole]))
            masses = self.distribution.pmf(atoms)
            if masses.sum() > 1 - 1e-9:
                return atoms[masses > 0], masses[masses > 0]
        return nodes, np.exp(-0.5 * scores.numpy() ** 2)


class _Independent(Population):
    def __init__(self, marginals: Sequence[Any]) -> None:
        self.marginals = [_Scipy(marginal) for marginal in marginals]
        if not all(marginal.univariate for marginal in self.marginals):
            raise ValueError("population is a list, so each entry must have exactly one input.")

    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return np.hstack([marginal.sample(generator, count) for marginal in self.marginals])

    def _rule(self, at_least: int) -> tuple[np.ndarray, np.ndarray]:
        if len(self.marginals) == 1:
            return self.marginals[0]._rule(at_least)
        from scipy.stats import qmc  # slow to import, and already loaded by such a user

        exponent = (max(_SAMPLED_NODES, at_least) - 1).bit_length()
        points = qmc.Sobol(len(self.marginals), bits=52, seed=0).random_base2(exponent)
        columns = zip(self.marginals, points.T, strict=True)
        nodes = [_quantile(marginal.distribution, column) for marginal, column in columns]
        return np.column_stack(nodes), np.ones(len(points))


class _Torch(Population):
    def __init__(self, distribution: torch.distributions.Distribution) -> None:
        self.distribution = distribution

    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        # torch distributions take no generator, so borrow the global ones and put them back.
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with GLOBAL_STATE, torch.random.fork_rng(gpus):
            seed = int(generator.integers(2**63))
            for source in (torch.default_generator, *torch.cuda.default_generators):
                source.manual_seed(seed)
            draws = self.distribution.sample((count,))
        return draws.reshape(count, *(draws.shape[1:] or [1])).to("cpu", torch.float64).numpy()
