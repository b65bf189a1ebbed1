"""Exchanges of runs, or of whole groups, in plans whose groups shift their outputs at random."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchal.design.exact.exchange import RIDGE, Terms
from torchal.design.exact.swaps import Swaps
from torchal.design.groups import Groups, shift_factors
from torchal.design.problem import Problem
from torchal.design.weights.problem import inverse
from torchal.numerics.linalg import identity_like


class GroupSwaps:
    """For B plans of n runs in G groups, whose runs are adjacent, under S terms."""

    def __init__(self, problem: Problem, groups: Groups) -> None:
        self._problem, self._sd = problem, groups.sd
        self.terms, self.labels = Terms.of(problem, RIDGE), groups.labels
        self.size = len(self.labels) * problem.theta.shape[1]
        ends = groups.labels.bincount().cumsum(0).tolist()
        self.spans = list(map(slice, [0, *ends], ends))

    def factors(self, rows: Tensor, axes: int) -> Tensor:
        """(S, the rows' first `axes`, P + 1): the last column is the shift, in units of its sd."""
        flat = rows.flatten(0, axes - 1)
        factors = self.terms.lift(self._problem.factors(flat, strict=False))[:, :, 0]
        shifts = self._sd * shift_factors(self._problem, flat)
        shifts = shifts.repeat(len(factors) // len(shifts), 1)[..., None]
        return torch.cat([factors, shifts], 2).unflatten(1, rows.shape[:axes])

    def best(self, plans: Tensor) -> Tensor:
        """The first of the `plans`, (B, n, ...), that none clearly beats."""
        losses = self.losses(self.factors(plans, 2))
        return plans[(losses <= losses.min() + 1e-9).int().argmax()]

    def losses(self, factors: Tensor) -> Tensor:
        """(B,), of plans with these factors, (S, B, n, P + 1)."""
        return self._loss(self._total(factors))

    def exchange_groups(self, options: Tensor, noise: Tensor) -> Tensor:
        """Which of its `options`, (S, B, J, n, P + 1), each group in turn takes for its first.

        `noise`, (B, J, G), is added to what each would take off the loss.
        """
        total, each = self._total(options[:, :, 0]), torch.arange(len(noise), device=noise.device)
        chosen = []
        for span, group_noise in zip(self.spans, noise.unbind(2), strict=True):
            own = _information(options[..., span, :])
            trials = (total - own[:, :, 0])[:, :, None] + own
            losses = self._loss(trials.flatten(1, 2)).view_as(group_noise)
            chosen.append((losses - group_noise).argmin(1))
            total = trials[:, each, chosen[-1]]
        return torch.stack(chosen, 1)

    def exchange_runs(self, held: Tensor, offers: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
        """Which option, (B, n), each run in turn takes, given the factors `held`, (S, B, n, P + 1).

        An offer is a run's options, (S, B, J, P + 1), whose first is set to its own, and `noise`.
        """
        root = self._root(self._total(held))
        swaps = Swaps(self.terms, root, identity_like(root).expand_as(root[:, 0]))
        each, chosen = torch.arange(held.shape[1], device=root.device), []
        for span in self.spans:
            sums = (held[:, :, span] * held[:, :, span, -1:]).sum(2)
            for leaving in held[:, :, span].clone().unbind(2):
                options, noise = next(offers)
                options[:, :, 0] = leaving
                sums -= leaving * leaving[..., -1:]
                # What a run adds, given what the group's other runs say of the shift.
                shift, known = options[..., -1:], 1 + sums[:, :, None, -1:]
                news = options[..., :-1].addcmul(shift, sums[:, :, None, :-1] / -known)
                chosen.append(
                    swaps.exchange(news.mul_((1 + shift.square() / known).rsqrt_()), noise)
                )
                sums += (entering := options[:, each, chosen[-1]]) * entering[..., -1:]
        return torch.stack(chosen, 1)

    def _total(self, factors: Tensor) -> Tensor:
        return torch.stack([_information(factors[:, :, span]) for span in self.spans]).sum(0)

    def _loss(self, information: Tensor) -> Tensor:
        return self.terms.loss(self.terms.sizes(self._root(information))).nan_to_num(math.inf)

    def _root(self, information: Tensor) -> Tensor:
        fixed = (self.terms.fixed.mT @ self.terms.fixed)[:, None]
        return inverse(torch.linalg.cholesky_ex(information + fixed, upper=True).L)


def _information(factors: Tensor) -> Tensor:
    """(..., P, P), of one group with these factors, (..., runs, P + 1)."""
    moments = factors.mT @ factors
    overlap = moments[..., :-1, -1:]
    return moments[..., :-1, :-1] - overlap * overlap.mT / (1 + moments[..., -1:, -1:])
