"""Plans in blocks or whole plots, annealed side by side on a table of settings.

The table has a row for each setting of the shared factors, and a column for each of the others'.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchal.design.continuous.projection import retract
from torchal.design.exact.exchange import RIDGE, Terms
from torchal.design.exact.swaps import HOT, Swaps
from torchal.design.groups import Groups, shift_factors
from torchal.design.problem import Problem
from torchal.design.spaces import Grid, Region
from torchal.design.spaces.flat import Flat
from torchal.design.weights.allocation import Optimum
from torchal.design.weights.problem import inverse
from torchal.numerics.linalg import identity_like
from torchal.numerics.matching import first_rows, same_rows
from torchal.numerics.quadrature import product
from torchal.numerics.samplers import golden

_SHARED_SETTINGS, _OWN_SETTINGS = 81, 729
_TRIED = 8
"""Shared settings that a group tries in a sweep."""
_SWEEPS, _CHAINS, _STEP_NUMBERS = 60, 32, 2**17


@torch.inference_mode()
def grouped_plan(
    problem: Problem,
    optimum: Optimum,
    groups: Groups,
    shared: Tensor,
    generator: np.random.Generator,
    effort: float,
) -> Tensor:
    """A row for each run, given which inputs are `shared`. The runs of a group are adjacent."""
    table, allowed = _table(problem, optimum, shared)
    plans = _Plans(problem, groups, table, allowed, generator)
    sweeps, runs = math.ceil(effort * _SWEEPS), len(groups.labels)
    for sweep in range(sweeps + 3):
        heat = max(1 - sweep / sweeps, 0) * HOT / (runs * problem.theta.shape[1])
        if len(table) > 1:
            plans.move_groups(heat)
        plans.move_runs(heat)
    best = plans.loss(plans.information().sum(2)).argmin()
    return table[plans.whole[best, groups.labels], plans.own[best]]


def _table(problem: Problem, optimum: Optimum, shared: Tensor) -> tuple[Tensor, Tensor]:
    """Rows, (W, J, inputs), and which are in the space. The optimum's own settings come first."""
    space, rows = problem.space, optimum.grid.points
    is_region = isinstance(space, Region) and not space.is_listed
    # Ends and middles make most of a polynomial's plan, and a grid would crowd them out.
    if is_region and isinstance(space, Grid) and len(shared) > 1 and problem.model.is_linear:
        landmarks = space.landmarks()
        if math.prod(map(len, landmarks)) <= _SHARED_SETTINGS * _OWN_SETTINGS:
            rows = space.project(product(landmarks)).to(rows.device)
    heaviest = optimum.support.points[optimum.allocation.runs.argsort(descending=True, stable=True)]
    rows = torch.cat([heaviest, rows[golden(len(rows), rows.device).argsort()]])
    whole, own = (rows[first_rows(rows.flatten(1) * mask)] for mask in (shared, ~shared))
    table = whole[:_SHARED_SETTINGS, None].where(shared.view(rows.shape[1:]), own[:_OWN_SETTINGS])
    if is_region and isinstance(space, Region) and shared.any():
        table = _drawn_in(space, table, whole[:_SHARED_SETTINGS], shared)
    if isinstance(space, Region):
        allowed = space.allows(table) & (True if space.flat is None else space.flat.contains(table))
    else:
        allowed = same_rows(table.flatten(0, 1), optimum.grid.points).view(table.shape[:2]) >= 0
    table = table.where(allowed.view(*allowed.shape, *[1] * (rows.ndim - 1)), heaviest[0])
    return table[allowed.any(1)], allowed[allowed.any(1)]


def _drawn_in(region: Region, table: Tensor, whole: Tensor, shared: Tensor) -> Tensor:
    """Where the region ties the factors together, a group's own move to suit its shared ones."""
    if (flat := region.flat) is not None:
        scales = flat.scales * ~shared.cpu()
        table = Flat(flat.normals, flat.levels, flat.low, flat.high, scales).project(table)
    return retract(region, whole[:, None], table)


class _Plans:
    """B plans: each group's row of the table, `whole`, and each run's column, `own`."""

    def __init__(
        self,
        problem: Problem,
        groups: Groups,
        table: Tensor,
        allowed: Tensor,
        generator: np.random.Generator,
    ) -> None:
        self._terms, self._generator = Terms.of(problem, RIDGE), generator
        rows = table.flatten(0, 1)
        factors = self._terms.lift(problem.factors(rows))[:, :, 0]
        shifts = groups.sd * shift_factors(problem, rows)
        shifts = shifts.repeat(len(factors) // len(shifts), 1)[..., None]
        self._factors = torch.cat([factors, shifts], 2).unflatten(1, allowed.shape)
        """(S, W, J, P + 1): the last column is the group's shift, in units of its sd."""
        self._barred = torch.zeros_like(allowed, dtype=rows.dtype).masked_fill(~allowed, -math.inf)
        ends = groups.labels.bincount().cumsum(0).tolist()
        self._spans = list(map(slice, [0, *ends], ends))
        chains = min(max(_STEP_NUMBERS // self._factors[:, 0].numel(), 4), _CHAINS)
        self.whole = self._noise(chains, len(ends), len(table)).argmax(2)
        self.own = self._any_allowed(self.whole[:, groups.labels])

    def information(self) -> Tensor:
        """Each group's, (S, B, G, P, P)."""
        each = zip(self.whole.T, self._spans, strict=True)
        return torch.stack([self._of(whole[:, None], self.own[:, span]) for whole, span in each], 2)

    def loss(self, information: Tensor) -> Tensor:
        """Of plans with this information, (S, N, P, P)."""
        return self._terms.loss(self._terms.sizes(self._root(information))).nan_to_num(math.inf)

    def move_groups(self, heat: float) -> None:
        """Each group in turn takes other shared settings, and keeps its own where it may."""
        parts, (chains, count) = self.information(), (len(self.own), len(self._barred))
        total, each = parts.sum(2), torch.arange(chains, device=parts.device)
        for group, span in enumerate(self._spans):
            offsets = np.append(0, 1 + self._generator.permutation(count - 1)[:_TRIED])
            whole = (self.whole[:, group, None] + each.new_tensor(offsets))[..., None] % count
            own = self.own[:, None, span].expand(-1, len(offsets), -1)
            if (is_barred := self._barred[whole, own] < 0).any():
                own = self._any_allowed(whole.expand_as(own)).where(is_barred, own)
            trials = (total - parts[:, :, group])[:, :, None] + self._of(whole, own)
            losses = self.loss(trials.flatten(1, 2)).view(chains, -1)
            best = (losses - heat * self._noise(*losses.shape)).argmin(1)
            self.whole[:, group], self.own[:, span] = whole[each, best, 0], own[each, best]
            total = trials[:, each, best]

    def move_runs(self, heat: float) -> None:
        root = self._root(self.information().sum(2))
        swaps = Swaps(self._terms, root, identity_like(root).expand_as(root[:, 0]))
        each = torch.arange(len(self.own), device=root.device)
        for whole, span in zip(self.whole.T, self._spans, strict=True):
            options, barred = self._factors[:, whole], self._barred[whole]
            # The run that may leave comes first.
            options, barred = pad(options, (0, 0, 1, 0)), pad(barred, (1, 0), value=-1e-12)
            noise = barred + heat * self._noise(span.stop - span.start, *barred.shape)
            held = self._factors[:, whole[:, None], self.own[:, span]]
            sums = (held * held[..., -1:]).sum(2)
            for run, run_noise in zip(range(span.start, span.stop), noise, strict=True):
                options[:, :, 0] = leaving = options[:, each, 1 + self.own[:, run]]
                sums -= leaving * leaving[..., -1:]
                # What a run adds, given what the group's other runs say of the shift.
                shift, known = options[..., -1:], 1 + sums[:, :, None, -1:]
                news = options[..., :-1].addcmul(shift, sums[:, :, None, :-1] / -known)
                best = swaps.exchange(news.mul_((1 + shift.square() / known).rsqrt_()), run_noise)
                self.own[:, run] = (best - 1).where(best > 0, self.own[:, run])
                sums += (entering := options[:, each, best]) * entering[..., -1:]

    def _of(self, whole: Tensor, own: Tensor) -> Tensor:
        """The information, (S, ..., P, P), of groups with these settings, (..., runs)."""
        factors = self._factors[:, whole, own]
        moments = factors.mT @ factors
        overlap = moments[..., :-1, -1:]
        return moments[..., :-1, :-1] - overlap * overlap.mT / (1 + moments[..., -1:, -1:])

    def _root(self, information: Tensor) -> Tensor:
        fixed = (self._terms.fixed.mT @ self._terms.fixed)[:, None]
        return inverse(torch.linalg.cholesky_ex(information + fixed, upper=True).L)

    def _any_allowed(self, whole: Tensor) -> Tensor:
        return (self._barred[whole] + self._noise(*whole.shape, self._barred.shape[1])).argmax(-1)

    def _noise(self, *shape: int) -> Tensor:
        """With Gumbel noise, the best of some options is a draw from Boltzmann's distribution."""
        uniform = torch.from_numpy(self._generator.random(shape)).to(self._barred.device)
        return uniform.log_().neg_().log_().neg_()
