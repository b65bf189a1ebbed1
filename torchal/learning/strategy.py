"""What a strategy is given, and what it gives back.

Everything here has a leading axis of R replicates. A single run is a batch of one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchal.design.design import Design
from torchal.design.spaces import Space
from torchal.estimation.fitter import Fitter, as_fit
from torchal.estimation.observations import Observations
from torchal.estimation.result import Fit
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import MAX_PARAMETERS, FitPlan, traits_of
from torchal.estimation.solve.starts import starting_points
from torchal.models.arrays import require_row_shape
from torchal.models.model import BoundModel
from torchal.models.population import Population
from torchal.numerics.optimiser.lbfgs import LBFGS
from torchal.numerics.streams import Streams

T = TypeVar("T")


@dataclass(frozen=True)
class Stage:
    """One look at the data of a single run."""

    labels: int
    """How many labels there were."""
    fit: Fit
    """The fit to those labels."""


@dataclass(frozen=True)
class Look:
    """A strategy's memory: what it concluded from the first `labels` labels.

    Return one in a `Plan`, and find it again in `batch.looks`. A subclass can add fields.
    """

    labels: int
    fits: Estimate
    """What `setting.fit` gave. The next fit starts from it."""

    @property
    def theta(self) -> Tensor:
        """Each replicate's latest estimate, (R, P)."""
        return self.fits.theta

    @property
    def failed(self) -> Tensor:
        """Replicates for which the model was not finite, so that nothing could be decided, (R,)."""
        return ~self.fits.objective.isfinite()

    def stage(self, model: BoundModel, data: Observations) -> Stage:
        """This look as users see it, for a batch of one whose first labels are `data`."""
        return Stage(self.labels, as_fit(model, data, self.fits))


@dataclass(frozen=True)
class Batch:
    """Where R replicates of a run stand. A single run is a batch of one."""

    streams: Streams
    """`streams.uniform(purpose, *shape)` gives U(0, 1) draws, (R, *shape), which depend only on
    the seed, the replicate and the text `purpose`."""
    data: Observations
    """The inputs so far are `data.x`, (R, n, ...), and their labels `data.y`, (R, n, c)."""
    arrivals: Tensor
    """A draw from the population for every slot of the budget, (R, T, ...), used or not."""
    asked: Tensor
    """Every input planned so far, (R, N, ...). A row's id is its place here."""
    ids: tuple[int, ...] = ()
    """The id of the row that each label answers."""
    waiting: tuple[int, ...] = ()
    """The ids that have no label yet."""
    given: int = 0
    """How many of the first labels the strategy did not plan. They count in `labels` and in T."""
    looks: tuple[Look, ...] = ()

    @property
    def labels(self) -> int:
        """n: how many labels each replicate has."""
        return self.data.y.shape[1]

    @property
    def queue(self) -> Tensor:
        """Inputs that are planned but have no label yet, (R, m, ...)."""
        if self.waiting and self.waiting[0] == self.labels:
            return self.asked[:, self.labels :]
        return self.asked[:, list(self.waiting)]


class Plan(NamedTuple):
    """What a strategy's `plan` returns."""

    inputs: Tensor
    """What to label before the strategy is asked again, (R, m, ...), within the budget."""
    look: Look | None = None


@dataclass(frozen=True)
class Setting:
    """What all the replicates of a run share, and a strategy's way to the model."""

    model: BoundModel
    population: Population
    budget: int
    """T: how many labels a run has in the end."""
    restarts: int
    solver: LBFGS = field(default_factory=LBFGS)
    _shared: dict[Hashable, Any] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    def fit(self, batch: Batch) -> Estimate:
        """Fit every replicate's labels. The estimates are the result's `theta`, (R, P)."""
        return self.fitter(batch)(batch.data, self.starts(batch))

    def spread(self, batch: Batch, purpose: str, count: int) -> Tensor:
        """Rows, (R, count, ...), of which every prefix covers the population evenly."""

        seeds = (batch.streams.uniform(purpose) * 2**53).long().tolist()
        rows = [self.population.spread(np.random.default_rng(seed), count) for seed in seeds]
        return (
            torch.from_numpy(np.stack(rows))
            .to(batch.arrivals)
            .view(len(seeds), count, *self.model.row_shape)
        )

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        """The module's outputs, (R, n, c), for parameters, (R, P), and inputs, (R or 1, n, ...)."""
        return self.model.outputs(theta, x)

    def factors(self, theta: Tensor, x: Tensor) -> Tensor:
        """As `outputs`, but each input's F, (R, n, c, P), whose F'F is its Fisher information."""
        return self.model.factors(theta, x)

    def label_shape(self, x: Tensor) -> tuple[int, int]:
        return len(x), self.model.output_count

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Work that no label can change, done for the first batch and kept for the rest.

        All the strategies of a run share the keys, so put in one whatever the work depends on.
        """
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def bind(self, space: Space) -> Space:
        """`space` as the model takes it, once it is known to suit the population."""
        bound = self.once(space, lambda: space.bind(self.model))
        require_row_shape(self.population.row_shape, "The population", bound.row_shape, "the space")
        return bound

    def require_dense(self, strategy: str) -> None:
        """Refuse a model whose information matrices would take gigabytes and minutes."""
        if not FitPlan(self.model).affords_covariance:
            raise ValueError(
                f"The module has {len(self.model.start):,} trainable parameters, and {strategy} is "
                f"limited to {MAX_PARAMETERS:,}; freeze all but the last layer, or use select()."
            )

    @property
    def has_fixed_information(self) -> bool:
        """Whether no label can change which inputs are informative: a linear Gaussian model."""
        model = self.model
        if not traits_of(model).is_quadratic or not model.is_linear or model.learns_prior:
            return False
        # An unknown sd matters only against a prior, or against another output's.
        alone = model.output_count == 1 and not model.has_prior
        return alone or not model.likelihood.estimates_dispersion

    def fitter(self, batch: Batch, *, wary: bool = False, brief: bool = False) -> Fitter:
        # A wary one gives a prior to any fit that its data leave loose.
        visible = (lambda: self._visible) if wary else None
        return Fitter(self.model, batch.streams.seed, self.restarts, self.solver, visible, brief)

    def starts(self, batch: Batch) -> Tensor:
        warm, purpose = batch.looks[-1].theta if batch.looks else None, f"fit {batch.labels}"
        return starting_points(self.model, batch.data, batch.streams, self.restarts, purpose, warm)

    @cached_property
    def _visible(self) -> Tensor:
        nodes, weights = self.population.quadrature(self.model.device)
        return self.model.information_root(self.model.start[None], nodes[None], weights[None])


class Strategy(ABC):
    """A rule for choosing inputs. A subclass defines `plan`.

    One object serves many runs, so it must keep no state of its own: its memory is the batch.
    """

    def prepare(self, setting: Setting) -> None:  # noqa: B027
        """Raise a ValueError if this strategy cannot serve such a run."""

    def footprint(self, setting: Setting) -> int:
        """About how many numbers planning holds for each replicate, beside its data."""
        return 0

    @abstractmethod
    def plan(self, setting: Setting, batch: Batch) -> Plan:
        """Choose the next inputs. Called whenever the queue is empty and budget remains."""

    def conclude(self, setting: Setting, batch: Batch) -> tuple[Observations, Estimate]:
        """The final fit, and the data as it weighted them."""
        return batch.data, setting.fit(batch)

    def reach(self, setting: Setting) -> Design | None:
        """The inputs that the final fit speaks for, if they fall short of the population."""
        return None
