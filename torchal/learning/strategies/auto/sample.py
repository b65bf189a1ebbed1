"""A sample of candidates taken in stages, and the weights that undo its bias."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from torchal.learning.strategies.auto.candidates import Candidates, spread_order, stratified
from torchal.numerics.matching import nearest_rows
from torchal.numerics.samplers import golden

_ROWS_PER_STRETCH = 4
_STRAY = 1e-3
"""The weight of a given row beyond the population, which counts only if the model proves right."""


@dataclass(frozen=True)
class Sample:
    """The candidates that R replicates have asked for, stage by stage."""

    candidates: Candidates
    chosen: Tensor
    """The candidate in each slot so far, (R, n)."""
    expected: Tensor
    """How often each candidate was expected to be chosen before the last stage, (R or 1, K)."""
    rate: Tensor
    """And how often in that stage, (R or 1, K)."""
    first: int
    """The first slot of that stage."""
    relevance: Tensor
    """What multiplies the weights of the first slots, which were given and not drawn, (R, g)."""

    @staticmethod
    def given(candidates: Candidates, x: Tensor) -> "Sample":
        """Rows, (R, g, ...), that came from elsewhere, as a stage whose rate is read from them."""
        mass, count = candidates.mass, x.shape[1]
        none = torch.zeros_like(mass)
        if count == 0:
            return Sample(candidates, x.new_zeros(len(x), 0).long(), none, none, 0, none[:, :0])
        each = zip(
            x,
            candidates.rows.expand(len(x), -1, *x.shape[2:]),
            mass.expand(len(x), -1),
            strict=True,
        )
        chosen, rate, relevance = map(torch.stack, zip(*starmap(_placed, each), strict=True))
        return Sample(candidates, chosen, torch.zeros_like(rate), rate, 0, relevance)

    @property
    def inputs(self) -> Tensor:
        """Those of the last stage, (R, m, ...)."""
        return self.candidates.take(self.chosen[:, self.first :])

    def answered(self, ids: Sequence[int]) -> "Sample":
        """This sample in the order of the slots `ids` that have labels, which may not be all."""
        places = self.chosen.new_tensor(ids)
        share = (len(ids) - self.first) / (self.chosen.shape[1] - self.first)
        # Earlier stages, and rows that were given, are in the order of their labels already.
        places[: self.first] = torch.arange(self.first, device=places.device)
        rate = self.rate if share == 1 else share * self.rate
        return replace(self, chosen=self.chosen[:, places], rate=rate)

    def weights(self) -> Tensor:
        """Each slot's probability under the population over that under all the stages, (R, n)."""
        mass, expected, rate = map(self.at_chosen, (self.candidates.mass, self.expected, self.rate))
        weights = (mass / (expected + rate)).nan_to_num(0, 0)
        weights[:, : self.relevance.shape[1]] *= self.relevance
        return weights / weights.mean(1, keepdim=True)

    def at_chosen(self, values: Tensor) -> Tensor:
        return values.expand(len(self.chosen), -1).gather(1, self.chosen)

    def extended(self, goal: Tensor, uniform: Tensor, count: Tensor | int) -> "Sample":
        """A further stage, which moves the expected counts toward `goal`, (R, K).

        It has a slot for each of `uniform`, (R, m), but fills only the first `count`, (R, 1). Pass
        the rest to `with_probes`.
        """
        expected = self.expected + self.rate
        rate = (goal - expected).clamp_(min=0)
        rate *= count / rate.sum(1, keepdim=True)
        drawn = stratified(self._yielded(rate, expected), uniform, count)
        chosen = torch.cat([self.chosen, drawn], 1)
        return Sample(self.candidates, chosen, expected, rate, self.chosen.shape[1], self.relevance)

    def _yielded(self, rate: Tensor, expected: Tensor) -> Tensor:
        """Candidates that came up more often than expected give way, so that a pool's rows are not
        repeated. The surplus is 0 on average, which leaves each one's overall rate as it was."""
        if self.chosen.shape[1] == 0:
            return rate
        once = rate.new_ones(()).expand_as(self.chosen)
        surplus = (-expected).expand(len(once), -1).scatter_add(1, self.chosen, once)
        yielding = (rate / (1 - expected.frac())).clamp_(max=1)
        return rate.addcmul(yielding, surplus, value=-1).clamp_(min=0)

    def with_probes(self, probes: Tensor, where: Tensor) -> "Sample":
        """Put the candidates `probes` in the slots of the last stage marked in `where`, (R, m)."""
        earlier, stage = self.chosen.split([self.first, where.shape[1]], 1)
        rate = self.rate.scatter_add(1, probes, where.to(self.rate.dtype))
        chosen = torch.cat([earlier, torch.where(where, probes, stage)], 1)
        return replace(self, chosen=chosen, rate=rate)

    def shuffled(self) -> "Sample":
        """Order the last stage so that a run stopped part of the way through it is still even."""
        earlier, stage = self.chosen[:, : self.first], self.chosen[:, self.first :]
        order = spread_order(stage.shape[1], stage.device)
        return replace(self, chosen=torch.cat([earlier, stage[:, order]], 1))


def _placed(x: Tensor, rows: Tensor, mass: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For one replicate's rows `x`: the nearest candidates, each candidate's rate, and relevance.

    The list of candidates is cut into stretches that hold a few of the rows each, and within a
    stretch the rate follows the population.
    """
    (possible,) = torch.where(mass > 0)
    chosen = possible[nearest_rows(x, rows[possible])]
    edges = torch.cat([mass.new_zeros(1), mass.cumsum(0)]).cpu()
    places = edges[chosen.cpu()] + mass[chosen].cpu() * golden(len(x), edges.device, first=1)
    counts = np.arange(_ROWS_PER_STRETCH, len(x) - _ROWS_PER_STRETCH // 2, _ROWS_PER_STRETCH)
    ordered = places.sort().values.numpy()
    cuts = (ordered[counts - 1] + ordered[counts]) / 2
    below = np.interp(edges.numpy(), [0, *cuts, float(edges[-1])], [0, *counts, len(x)])
    low, high = rows[possible].aminmax(dim=0)
    margin = 0.05 * (high - low)
    strays = ((x < low - margin) | (x > high + margin)).flatten(1).any(1)
    return chosen, mass.new_tensor(np.diff(below)), torch.where(strays, _STRAY, 1.0).to(mass)
