"""The intervals that runs yet to be made would give, and how many a goal needs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from torchal.estimation.uncertainty.levels import critical_value
from torchal.models.model import BoundModel
from torchal.numerics.information import Information


class Need(NamedTuple):
    """What would meet a goal, beyond the runs that are counted."""

    runs: float
    """Infinite if the most that are allowed would not do."""
    rounds: int | None = None
    """How many rounds of the usual size those are, if one round of any size would not do."""
    fewest: int | None = None
    """How few rounds would then do, however large."""


class Runs(NamedTuple):
    """What some runs tell. Each number may be one for each of the S roots."""

    root: Tensor
    """Of their information, (S, m, P), without the prior."""
    number: Tensor | int
    rounds: Tensor | float
    """Infinite to leave out the differences between rounds."""


@dataclass(frozen=True)
class Forecast:
    """For q quantities, at each of S values of the parameters, or at one."""

    model: BoundModel
    gradients: Tensor
    """(S, q, k, P). A quantity's variance is the sum of its k rows'."""
    spread: Tensor
    """Each parameter's sd between rounds, (S, P)."""
    scale: float
    """The noise, as a multiple of the model's."""
    is_scale_known: bool
    level: float

    def margins(self, runs: Runs) -> Tensor:
        """The intervals' half-widths, (S, q); infinite where the runs do not determine one."""
        root, prior = runs.root, (self.scale * self.model.prior_precision.sqrt()).nan_to_num(0.0)
        information = Information.of(root, prior.diag().expand(len(root), -1, -1))
        variances = information.variances(self.gradients.flatten(1, 2))
        within = self.scale * variances.unflatten(1, self.gradients.shape[1:3]).sum(2).sqrt()
        freedom = (runs.number - information.rank).cpu().numpy()
        freedom = freedom + (math.inf if self.is_scale_known else 0)
        reach = root.new_tensor(scipy.special.stdtrit(freedom, (1 + self.level) / 2))

        between = (self.gradients * self.spread[:, None, None]).norm(dim=(2, 3))
        between = between * torch.as_tensor(runs.rounds, device=root.device).view(-1, 1) ** -0.5
        margins = (reach[:, None] * within).hypot(critical_value(self.level, math.inf) * between)
        return margins.nan_to_num(math.inf, math.inf)

    def need(self, known: Runs, typical: Tensor, size: int, limits: Tensor, most: int) -> Need:
        """To bring the margins within `limits`, (q,), by rounds of that `size`.

        `typical` is the root of one more run's information, (1, P, P).
        """
        counts = torch.logspace(0, math.log10(most), 2000, dtype=typical.dtype, device="cpu")
        counts = counts.round().unique().to(typical.device)
        added = counts.sqrt()[:, None, None] * typical
        roots, more = torch.cat([known.root.expand(len(counts), -1, -1), added], 1), counts / size
        met = (self.margins(Runs(roots, known.number + counts, known.rounds + more)) <= limits).all(
            1
        )
        if not met.any():
            return Need(math.inf)
        first = int(met.nonzero()[0])
        rounds = math.ceil(more[first])
        fewer = counts[counts < rounds]
        would_do = (self.margins(Runs(roots[-1:], most, known.rounds + fewer)) <= limits).all(1)
        fewest = int(fewer[would_do][0]) if would_do.any() else rounds
        return Need(int(counts[first]), *((rounds, fewest) if fewest > 1 else ()))
