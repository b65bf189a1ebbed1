"""A sample of candidates taken in stages, and the weights that undo its bias."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchal.design.layouts import nearest_rows
from torchal.learning.strategies.auto.candidates import Candidates, spread_order, stratified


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

    @staticmethod
    def pilot(candidates: Candidates, uniform: Tensor) -> "Sample":
        """One draw from the population for each of `uniform`, (R, m)."""
        count = uniform.shape[1]
        rate = count * candidates.mass
        chosen = stratified(rate, uniform, count)
        return Sample(candidates, chosen, torch.zeros_like(rate), rate, 0).shuffled()

    @property
    def inputs(self) -> Tensor:
        """Those of the last stage, (R, m, ...)."""
        return self.candidates.take(self.chosen[:, self.first :])

    def as_told(self, x: Tensor) -> "Sample":
        """This sample in the order of the labelled rows `x`, which may stop short of its end.

        A row that was not asked for stands for the nearest one that was.
        """
        labels, slots = x.shape[1], self.chosen.shape[1]
        asked, chosen = self.candidates.take(self.chosen), self.chosen[:, :labels]
        if not torch.equal(asked[:, :labels], x):
            places = [nearest_rows(told, rows) for told, rows in zip(x, asked, strict=True)]
            chosen = self.chosen.gather(1, torch.stack(places))
        share = (labels - self.first) / (slots - self.first)
        return replace(self, chosen=chosen, rate=self.rate if share == 1 else share * self.rate)

    def weights(self) -> Tensor:
        """Each slot's probability under the population over that under all the stages, (R, n)."""
        mass, expected, rate = map(self.at_chosen, (self.candidates.mass, self.expected, self.rate))
        weights = (mass / (expected + rate)).nan_to_num(0, 0)
        return weights / weights.mean(1, keepdim=True)

    def at_chosen(self, values: Tensor) -> Tensor:
        return values.expand(len(self.chosen), -1).gather(1, self.chosen)

    def extended(self, goal: Tensor, uniform: Tensor, count: Tensor) -> "Sample":
        """A further stage, which moves the expected counts toward `goal`, (R, K).

        It has a slot for each of `uniform`, (R, m), but fills only the first `count`, (R, 1). Pass
        the rest to `with_probes`.
        """
        expected = self.expected + self.rate
        rate = (goal - expected).clamp_(min=0)
        rate *= count / rate.sum(1, keepdim=True)
        # Candidates that came up more often than expected give way, so that a pool's rows are not
        # repeated. The surplus is 0 on average, which leaves each one's overall rate as it was.
        once = rate.new_ones(()).expand_as(self.chosen)
        surplus = (-expected).expand_as(rate).scatter_add(1, self.chosen, once)
        yielding = (rate / (1 - expected.frac())).clamp_(max=1)
        drawn = stratified(rate.addcmul(yielding, surplus, value=-1).clamp_(min=0), uniform, count)
        chosen = torch.cat([self.chosen, drawn], 1)
        return Sample(self.candidates, chosen, expected, rate, self.chosen.shape[1])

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
