"""What a strategy is given, and what it gives back.

Everything here has a leading axis of R replicates. A single run is a batch of one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from torchal.estimation.estimate import Estimate, draw_starts, estimate
from torchal.estimation.fitting import Fit
from torchal.estimation.objective import Observations
from torchal.models.model import BoundModel
from torchal.models.population import Population
from torchal.numerics.streams import Streams


@dataclass(frozen=True)
class Stage:
    """One look at the data of a single run."""

    labels: int
    """How many labels there were."""
    fit: Fit


@dataclass(frozen=True)
class Look(ABC):
    """What a strategy concluded from the first `labels` labels, and remembers until its next turn."""

    labels: int
    theta: Tensor
    """Each replicate's latest estimate, (R, P): the next fit's first start."""
    failed: Tensor
    """Replicates for which the model was not finite, so that nothing could be decided, (R,)."""

    @abstractmethod
    def stage(self, model: BoundModel, data: Observations) -> Stage:
        """This look as users see it, for a batch of one whose first labels are `data`."""


@dataclass(frozen=True)
class Batch:
    """Where R replicates of a run stand."""

    streams: Streams
    data: Observations
    queue: Tensor
    """Inputs that are planned but have no label yet, (R, m, ...)."""
    arrivals: Tensor
    """A draw from the population for every slot of the budget, (R, T, ...), used or not."""
    looks: tuple[Look, ...] = ()

    @property
    def labels(self) -> int:
        return self.data.y.shape[1]


class Plan(NamedTuple):
    inputs: Tensor
    """What to label before the strategy is asked again, (R, m, ...), within the budget."""
    look: Look | None = None


@dataclass(frozen=True)
class Setting:
    """What all the replicates of a run share."""

    model: BoundModel
    population: Population
    budget: int
    restarts: int

    def starts(self, batch: Batch) -> Tensor:
        warm = batch.looks[-1].theta if batch.looks else None
        return draw_starts(self.model, batch.streams, self.restarts, f"fit {batch.labels}", warm)


class Strategy(ABC):
    """A rule for choosing inputs. It is frozen configuration: its memory is the batch's looks."""

    def check(self, population: Population, budget: int) -> None:  # noqa: B027
        """Raise a ValueError if this strategy cannot serve such a run."""

    def footprint(self, setting: Setting) -> int:
        """About how many numbers planning holds for each replicate, beside its data."""
        return 0

    @abstractmethod
    def plan(self, setting: Setting, batch: Batch) -> Plan:
        """Choose the next inputs. Called whenever the queue is empty and budget remains."""

    def conclude(self, setting: Setting, batch: Batch) -> tuple[Observations, Estimate]:
        """The final fit, and the data as it weighted them."""
        return batch.data, estimate(setting.model, batch.data, setting.starts(batch))
