"""The distribution of inputs that matters to the user: q in Kanamori's paper."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from torchal.models import distributions
from torchal.models.arrays import as_rows, as_tensor, require_finite
from torchal.models.columns import Named
from torchal.models.model import BoundModel, Model
from torchal.numerics.matching import neighbourly_order
from torchal.numerics.quadrature import Quadrature
from torchal.numerics.samplers import choose, sobol

_QUANTILE_NODES = 400
_SAMPLED_NODES = 2**14
_DRAWS_PER_ROW = 16

Rule: TypeAlias = tuple[np.ndarray, np.ndarray]


class Population(ABC):
    """Inputs that can be drawn and averaged over."""

    dimensions = 0
    """Of the unit cube that `from_unit` takes; 0 for a population known only by its draws."""

    @abstractmethod
    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Independent rows, (count, ...)."""

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        """Rows that follow this population, for uniform points, (count, dimensions)."""
        raise NotImplementedError

    def spread(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Random rows, (count, ...), of which every prefix covers the population evenly."""
        if self.dimensions:
            return self.from_unit(sobol(count, self.dimensions, _seed(generator)).numpy())
        return Recorded(self.sample(generator, _DRAWS_PER_ROW * count)).spread(generator, count)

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
    def _rules(self) -> dict[int, Rule]:
        return {}

    def _rule(self, at_least: int) -> Rule:
        if self.dimensions == 1:
            # The trapezoid rule in normal scores converges geometrically, and reaches the tails.
            scores = np.linspace(-7, 7, max(_QUANTILE_NODES, at_least))
            unit = torch.special.ndtr(torch.from_numpy(scores)).numpy()
            return self.from_unit(unit[:, None]), np.exp(-0.5 * scores**2)
        count = max(_SAMPLED_NODES, at_least)
        if self.dimensions:
            count = 2 ** (count - 1).bit_length()
            return self.from_unit(sobol(count, self.dimensions).numpy()), np.ones(count)
        if self.row_shape == (1,):
            return self._strata(at_least)
        return self.sample(np.random.default_rng(0), count), np.ones(count)

    def _strata(self, at_least: int) -> Rule:
        """The medians of equal strata of many draws. The outer strata shrink to single draws."""
        count = max(2**11, at_least)
        depth = max(2**21 // count, 1)
        ordered = np.sort(self.sample(np.random.default_rng(0), count * depth)[:, 0])
        tail = np.geomspace(1, min(8, count) * depth, 64).astype(int)
        even = np.arange(count + 1) * depth
        edges = np.unique(np.concatenate([even, tail, len(ordered) - tail]))
        nodes, which = np.unique(ordered[(edges[1:] + edges[:-1]) // 2], return_inverse=True)
        return nodes, np.bincount(which, np.diff(edges))


class Domain(Named, ABC):
    """A bounded set of inputs, which as a population means uniform on it."""

    @abstractmethod
    def bind(self, model: Model | BoundModel) -> "Domain":
        """This set with its named columns and labels arranged as the module takes them."""

    @abstractmethod
    def population(self) -> Population:
        """The uniform distribution on the set."""


def is_distribution(source: Any) -> bool:
    """Whether `source` is a population in some other form than its rows."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, Population | Domain | Distribution) or distributions.is_scipy(first)


def as_population(population: Any, model: Model | BoundModel | None = None) -> Population:
    """From a SciPy or torch distribution, a list of independent SciPy ones, a space, or rows.

    A `model` matches the names in a table or a space to its inputs, and may refuse their values.
    """
    found = _read(population, model)
    if model is not None and (check := model.columns.check) is not None:
        check(found.examples, "The population")
    return found


def _read(population: Any, model: Model | BoundModel | None) -> Population:
    if isinstance(population, Population):
        return population
    if isinstance(population, Domain):
        return (population if model is None else population.bind(model)).population()
    if isinstance(population, Distribution):
        return _Torch(population)
    if distributions.is_scipy(population):
        return _Scipy(population)
    listed = population if isinstance(population, list | tuple) else []
    if listed and all(map(distributions.is_scipy, listed)):
        return _Independent(listed) if len(listed) > 1 else _Scipy(listed[0])
    if not isinstance(population, Sized) or any(map(is_distribution, listed[:100])):
        raise TypeError(
            f"population={population!r:.80} is not valid; pass a SciPy or torch distribution such "
            "as scipy.stats.beta(2, 3), a list of SciPy ones, a space such as Box(0, 1), or an "
            "array of unlabelled inputs."
        )
    read = as_rows if model is None else model.rows
    return Recorded(read(population, "population").cpu().numpy())


class Recorded(Population):
    """Equally likely rows. `spread` gives each of them once before it gives any twice."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return self.rows[generator.integers(len(self.rows), size=count)]

    def spread(self, generator: np.random.Generator, count: int) -> np.ndarray:
        # Ranks make a permutation of the sequence, whose prefixes halve the tree as it does.
        places = sobol(len(self.rows), 1, _seed(generator))[:, 0].argsort().argsort().numpy()
        return self.rows[self._order[np.resize(places, count)]]

    @cached_property
    def _order(self) -> np.ndarray:
        flat = self.rows.reshape(len(self.rows), -1)
        scale = (flat - flat[0]).std(0)
        return neighbourly_order(torch.from_numpy(flat / np.where(scale > 0, scale, 1))).numpy()

    def _rule(self, at_least: int) -> Rule:
        return np.unique(self.rows, axis=0, return_counts=True)


class Mapped(Population):
    """The image of the unit cube's uniform distribution."""

    def __init__(self, place: Callable[[Tensor], Tensor], dimensions: int) -> None:
        self._place, self.dimensions = place, dimensions

    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return self.from_unit(generator.random((count, self.dimensions)))

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        return self._place(torch.from_numpy(unit)).numpy()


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
        self._is_normal = type(distribution).__name__ == "multivariate_normal_frozen"
        self.dimensions = distribution.dim if self._is_normal else int(self.univariate)

    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return distributions.scipy_draws(self.distribution, generator, count)

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        if self._is_normal:
            variances, axes = np.linalg.eigh(self.distribution.cov)
            scores = torch.special.ndtri(torch.from_numpy(unit)).numpy()
            return self.distribution.mean + scores @ (axes * variances.clip(0) ** 0.5).T[::-1]
        if self._has_quantiles:
            return distributions.scipy_quantiles(self.distribution, unit)
        nodes, weights = self.quadrature(torch.device("cpu"), 2 ** len(unit).bit_length())
        return nodes[choose(weights, torch.from_numpy(unit[:, 0]))].numpy()

    @cached_property
    def _has_quantiles(self) -> bool:
        """Whether it is continuous, and draws between its quantiles: angles are wrapped."""
        if distributions.is_discrete(self.distribution):
            return False
        low, high = distributions.scipy_quantiles(self.distribution, np.array([1e-9, 1 - 1e-9]))
        draws = self.sample(np.random.default_rng(0), 256)
        return not ((draws < low) | (draws > high)).any()

    def _rule(self, at_least: int) -> Rule:
        if not self.univariate or self._has_quantiles:
            return super()._rule(at_least)
        is_discrete = distributions.is_discrete(self.distribution)
        return (is_discrete and distributions.atoms(self.distribution)) or self._strata(at_least)


class _Independent(Population):
    def __init__(self, marginals: Sequence[Any]) -> None:
        self.marginals = [_Scipy(marginal) for marginal in marginals]
        self.dimensions = len(marginals)
        if not all(marginal.univariate for marginal in self.marginals):
            raise ValueError("population is a list, so each entry must have exactly one input.")

    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return np.hstack([marginal.sample(generator, count) for marginal in self.marginals])

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        columns = zip(self.marginals, unit.T, strict=True)
        return np.hstack([marginal.from_unit(column[:, None]) for marginal, column in columns])


class _Torch(Population):
    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution
        self._device = distributions.torch_device(distribution)
        inputs = math.prod(self.row_shape)
        with suppress(NotImplementedError):
            self.from_unit(np.full((1, inputs), 0.5))
            self.dimensions = inputs if inputs <= torch.quasirandom.SobolEngine.MAXDIM else 0

    def sample(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return distributions.torch_draws(self.distribution, generator, count)

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        return distributions.torch_quantiles(self.distribution, unit, self._device)


def _seed(generator: np.random.Generator) -> int:
    return int(generator.integers(2**63))
