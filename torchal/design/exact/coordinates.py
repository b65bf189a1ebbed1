"""Plans for many factors, annealed by changing one factor of one run at a time.

This needs neither a list of candidates nor the approximate optimum. It holds W, with W W' = M^-1,
and for a trace C W under it, so badly scaled factors cost only the square root of their condition.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchal.design.exact.exchange import RIDGE, Terms
from torchal.design.problem import Problem
from torchal.design.spaces import Grid
from torchal.numerics.chunks import slices, tile_size

_HOT = 6.0
"""The first temperature, as a gain in log det M, times the runs."""
_WORK, _STEP_OVERHEAD = 1e11, 2e6
"""In multiplications: what a search may cost, and what a step costs by itself."""
_COLD_SHARE = 0.08
"""The last sweeps only move runs off their landmarks, by ever shorter steps."""


def exchanges_coordinates(problem: Problem) -> bool:
    return problem.theta.shape[0] == problem.model.output_count == 1 and problem.cost is None


@torch.inference_mode()
def coordinate_exchange(
    problem: Problem, region: Grid, n: int, generator: np.random.Generator, effort: float
) -> Tensor:
    """The runs, (n, inputs). Call `problem.candidates` first."""
    terms, device = Terms.of(problem, RIDGE), problem.model.device
    size, inputs = problem.theta.shape[1], len(region.low)
    plan = _first_plan(region, n, generator)
    step_cost = _STEP_OVERHEAD + 2 * inputs * size**2 * (1 if terms.target is None else 2)
    sweeps = math.ceil(effort * max(_WORK / (max(n, 100) * step_cost), inputs))
    for sweep in range(sweeps):
        heat = 1 - sweep / (sweeps * (1 - _COLD_SHARE))
        reach = 0.25 * 0.03 ** (max(-heat, 0) * (1 - _COLD_SHARE) / _COLD_SHARE)
        # A run's alternatives depend on it alone, so a whole sweep's are evaluated together.
        leaps = _leaps(region, plan, generator) if heat > 0 else plan[:, None][:, :0]
        count = inputs // 8 if heat > 0 else 2 * inputs
        nudges = _nudges(region, plan, count, reach, generator)
        options = torch.cat([plan[:, None], leaps, nudges], 1)
        noise = torch.zeros_like(options[..., 0])
        drawn = generator.gumbel(size=(n, 1 + leaps.shape[1])) * _HOT / n * max(heat, 0)
        noise[:] = torch.from_numpy(drawn[:, :1]) - 1e-9
        noise[:, : drawn.shape[1]] = torch.from_numpy(drawn)
        state = _State(terms, problem.factors(plan.to(device)))
        order = torch.from_numpy(generator.permutation(n))
        for part in slices(n, 4 * tile_size(device) // (options.shape[1] * size)):
            runs = order[part]
            factors = problem.factors(options[runs].flatten(0, 1).to(device), strict=False)
            each = zip(factors.view(len(runs), -1, size), noise[runs].to(device), strict=True)
            plan[runs] = options[runs, [state.exchange(*run) for run in each]]
    return plan.to(device)


def _first_plan(region: Grid, n: int, generator: np.random.Generator) -> Tensor:
    """Most settings are at an end, as in a good plan. The rest tell higher powers apart."""
    rows = torch.from_numpy(region.population().sample(generator, n))
    middle = (region.low + region.high) / 2
    return region.project(middle.lerp(rows, 6.0)).where(region.continuous, rows)


def _leaps(region: Grid, plan: Tensor, generator: np.random.Generator) -> Tensor:
    """Rows, (n, J, inputs), in which one factor is at one of two other landmarks."""
    changed = []
    for column, values in enumerate(region.landmarks()):
        place = (plan[:, column, None] == values).int().argmax(1, keepdim=True)
        offsets = torch.from_numpy(1 + generator.permutation(len(values) - 1)[:2])
        changed.append(plan[:, None].repeat(1, len(offsets), 1))
        changed[-1][..., column] = values[(place + offsets) % len(values)]
    return torch.cat(changed, 1)


def _nudges(
    region: Grid, plan: Tensor, count: int, reach: float, generator: np.random.Generator
) -> Tensor:
    """Rows, (n, count, inputs), in which one factor has moved by about `reach` of its range."""
    columns = torch.from_numpy(generator.integers(plan.shape[1], size=(len(plan), count, 1)))
    steps = reach * torch.from_numpy(generator.normal(size=columns.shape))
    rows = plan[:, None].repeat(1, count, 1)
    return region.snap(rows.scatter_add_(2, columns, steps * (region.high - region.low)[columns]))


class _State:
    def __init__(self, terms: Terms, factors: Tensor) -> None:
        counts = factors.new_ones(1, factors.shape[1])
        root = terms.inverse_root(terms.lift(factors), counts)[0, 0]
        self._size = len(root)
        parts = [terms.basis[0]] if terms.target is None else [terms.basis[0], terms.target[0]]
        self._stack = torch.cat(parts) @ root

    def exchange(self, options: Tensor, noise: Tensor) -> int:
        """Put the best of `options`, (J, P), after `noise`, in place of the first; say which."""
        rows = options @ self._stack[: self._size]
        own, cross = torch.linalg.vecdot(rows, rows), rows @ rows[0]
        spare = 1 - own[0]
        ratio = torch.addcmul((1 + own) * spare, cross, cross)
        if len(target := self._stack[self._size :]):
            # The share by which the trace falls, on the scale of a determinant's.
            seen = rows @ target.T
            norms = torch.linalg.vecdot(seen, seen)
            fall = spare * norms + 2 * cross * (seen @ seen[0]) - (1 + own) * norms[0]
            gains = (
                (fall / ratio).where(ratio > 1e-6, -math.inf) * self._size / target.square().sum()
            )
        else:
            gains = ratio.log()
        best = int(gains.add_(noise).nan_to_num_(-math.inf).argmax())
        if best:
            entering, length = rows[best], float(own[best])
            shrink = -1 / (1 + length + math.sqrt(1 + length))
            leaving = rows[0].add(entering, alpha=shrink * float(cross[best]))
            left = float(ratio[best]) / (1 + length)
            self._stack.addr_(self._stack @ entering, entering, alpha=shrink)
            self._stack.addr_(self._stack @ leaving, leaving, alpha=1 / (left + math.sqrt(left)))
        return best
