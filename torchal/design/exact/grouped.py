"""Plans in blocks or whole plots, annealed on a table of settings, and then factor by factor.

The table has a row for each setting of the shared factors, and a column for each of the others'.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchal.design.continuous.projection import retract
from torchal.design.exact.coordinates import alternatives, cooling
from torchal.design.exact.group_swaps import GroupSwaps
from torchal.design.exact.orthogonal import array_on_ends
from torchal.design.exact.swaps import HOT
from torchal.design.groups import Groups
from torchal.design.problem import Problem
from torchal.design.spaces import Grid, Region
from torchal.design.spaces.flat import Flat
from torchal.design.weights.allocation import Optimum
from torchal.numerics.matching import first_rows, same_rows
from torchal.numerics.quadrature import product
from torchal.numerics.samplers import choose, golden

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
    judge, space = GroupSwaps(problem, groups), problem.space
    table, allowed, is_cut = _table(problem, optimum, shared)
    moves = isinstance(space, Grid) and space.flat is None and (is_cut or len(space.axes) > 0)
    plans = _OnTable(judge, table, allowed, generator)
    sweeps = math.ceil(effort * _SWEEPS / (4 if moves and is_cut else 1))
    for sweep in range(sweeps + 3):
        plans.sweep(max(1 - sweep / sweeps, 0) * HOT / judge.size)
    best = judge.best(table[plans.whole[:, groups.labels], plans.own])
    if isinstance(space, Grid) and moves:
        # A table that lacks most settings gives only a start. Any other leaves only nudges to try.
        heats = cooling(judge.terms, len(best), len(shared), effort / 2)
        sweep_by = partial(_by_coordinates, judge, space, shared.cpu(), generator)
        if is_cut:
            annealed = reduce(sweep_by, [heat for heat in heats if heat >= 0], best.cpu())
            best = judge.best(torch.stack([best, annealed.to(best.device)]))
        best = reduce(sweep_by, [heat for heat in heats if heat < 0], best.cpu()).to(best.device)
    array = array_on_ends(problem, groups.labels.bincount().tolist(), shared, generator)
    return best if array is None else judge.best(torch.stack([array, best]))


def _table(problem: Problem, optimum: Optimum, shared: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Rows, (W, J, inputs), which are in the space, and whether any settings found no room. The
    optimum's own come first.
    """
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
    is_cut = len(whole) > _SHARED_SETTINGS or len(own) > _OWN_SETTINGS
    return table[allowed.any(1)], allowed[allowed.any(1)], is_cut


def _drawn_in(region: Region, table: Tensor, whole: Tensor, shared: Tensor) -> Tensor:
    """Where the region ties the factors together, a group's own move to suit its shared ones."""
    if (flat := region.flat) is not None:
        scales = flat.scales * ~shared.cpu()
        table = Flat(flat.normals, flat.levels, flat.low, flat.high, scales).project(table)
    return retract(region, whole[:, None], table)


class _OnTable:
    """B plans: each group's row of the table, `whole`, and each run's column, `own`."""

    def __init__(
        self, judge: GroupSwaps, table: Tensor, allowed: Tensor, generator: np.random.Generator
    ) -> None:
        self._judge, self._generator, self._heat = judge, generator, math.inf
        self._factors = judge.factors(table, 2)
        self._barred = torch.zeros_like(allowed, dtype=table.dtype).masked_fill(~allowed, -math.inf)
        chains = min(max(_STEP_NUMBERS // self._factors[:, 0].numel(), 4), _CHAINS)
        self.whole = self._noise(chains, len(judge.spans), len(table)).argmax(2)
        self.own = self._any_allowed(self.whole[:, judge.labels])

    def sweep(self, heat: float) -> None:
        if 0 < heat < self._heat < math.inf:
            self._resample(1 / heat - 1 / self._heat)
        self._heat = heat
        if len(self._barred) > 1:
            self._move_groups(heat)
        chosen = self._judge.exchange_runs(self._held(), self._offers(heat))
        self.own = (chosen - 1).where(chosen > 0, self.own)

    def _held(self) -> Tensor:
        return self._factors[:, self.whole[:, self._judge.labels], self.own]

    def _resample(self, chill: float) -> None:
        """Population annealing: as they cool, good plans multiply and poor ones die out."""
        weights = (-chill * self._judge.losses(self._held()).clamp(max=1e6)).softmax(0)
        steps = (np.arange(len(weights)) + self._generator.random()) / len(weights)
        kept = choose(weights, weights.new_tensor(steps))
        self.whole, self.own = self.whole[kept], self.own[kept]

    def _move_groups(self, heat: float) -> None:
        """Each group may take other shared settings, and keeps its own where they allow."""
        count, labels = len(self._barred), self._judge.labels
        offsets = [
            np.append(0, 1 + self._generator.permutation(count - 1)[:_TRIED]) for _ in self.whole.T
        ]
        whole = (self.whole[:, None] + self.whole.new_tensor(np.array(offsets).T)) % count
        own = self.own[:, None].expand(-1, whole.shape[1], -1).clone()
        if (is_barred := self._barred[whole[..., labels], own] < 0).any():
            own[is_barred] = self._any_allowed(whole[..., labels][is_barred])
        options = self._factors[:, whole[..., labels], own]
        chosen = self._judge.exchange_groups(options, heat * self._noise(*whole.shape))[:, None]
        self.whole = whole.gather(1, chosen)[:, 0]
        self.own = own.gather(1, chosen[..., labels])[:, 0]

    def _offers(self, heat: float) -> Iterator[tuple[Tensor, Tensor]]:
        for whole, span in zip(self.whole.T, self._judge.spans, strict=True):
            options = pad(self._factors[:, whole], (0, 0, 1, 0))
            barred = pad(self._barred[whole], (1, 0), value=1e-12)
            for noise in barred + heat * self._noise(span.stop - span.start, *barred.shape):
                yield options, noise

    def _any_allowed(self, whole: Tensor) -> Tensor:
        return (self._barred[whole] + self._noise(*whole.shape, self._barred.shape[1])).argmax(-1)

    def _noise(self, *shape: int) -> Tensor:
        """With Gumbel noise, the best of some options is a draw from Boltzmann's distribution."""
        uniform = torch.from_numpy(self._generator.random(shape)).to(self._barred.device)
        return uniform.log_().neg_().log_().neg_()


def _by_coordinates(
    judge: GroupSwaps,
    region: Grid,
    shared: Tensor,
    generator: np.random.Generator,
    plan: Tensor,
    heat: float,
) -> Tensor:
    """The `plan` after each group, and then each run, has had the chance to change one factor."""
    labels, device = judge.labels.cpu(), judge.labels.device
    offer = partial(alternatives, region, heat=heat, size=judge.size, generator=generator)
    runs = torch.arange(len(plan), device="cpu")
    if shared.any():
        firsts, noise = offer(plan[[span.start for span in judge.spans]], torch.where(shared)[0])
        options = firsts[labels].where(shared, plan[:, None])
        noise.index_add_(0, labels, region.allows(options).to(noise).log())
        factors = judge.factors(options.transpose(0, 1)[None].to(device), 3)
        plan = options[
            runs, judge.exchange_groups(factors, noise.T[None].to(device))[0].cpu()[labels]
        ]
    if shared.all():
        return plan
    options, noise = offer(plan, torch.where(~shared)[0])
    factors = judge.factors(options.to(device), 2)
    offers = zip(factors.split(1, 1), noise.to(device).split(1), strict=True)
    return options[runs, judge.exchange_runs(factors[:, None, :, 0], offers)[0].cpu()]
