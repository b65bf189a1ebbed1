"""Plans for many factors, annealed by changing one factor of one run at a time.

This needs neither a list of candidates nor the approximate optimum.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchal.design.continuous.cloud import has_many_factors
from torchal.design.continuous.projection import retract
from torchal.design.exact.exchange import RIDGE, Terms
from torchal.design.exact.swaps import HOT, Swaps
from torchal.design.problem import Problem
from torchal.design.spaces import Grid
from torchal.numerics.chunks import slices, tile_size

_WORK, _STEP_OVERHEAD = 1e11, 2e6
"""In multiplications: what a search may cost, and what a step costs by itself."""
_WARM, _COOL = 0.6 * HOT, 0.15 * HOT
"""A large plan takes its shape between these temperatures, and is then quenched."""
_COLD_SHARE = 0.08
"""The last sweeps only move runs off their landmarks, by ever shorter steps."""


def exchanges_coordinates(problem: Problem) -> bool:
    return problem.model.output_count == 1 and has_many_factors(problem)


@torch.inference_mode()
def coordinate_exchange(
    problem: Problem, region: Grid, n: int, generator: np.random.Generator, effort: float
) -> Tensor:
    """The runs, (n, inputs)."""
    problem.candidates()
    terms, device = Terms.of(problem, RIDGE), problem.model.device
    size, plan = problem.theta.shape[1], _first_plan(region, n, generator)
    every = torch.arange(len(region.low), device="cpu")
    for heat in cooling(terms, n, len(every), effort):
        # A run's alternatives depend on it alone, so a whole sweep's are evaluated together.
        options, noise = alternatives(region, plan, every, heat, n * size, generator)
        held = terms.lift(problem.factors(plan.to(device)))
        swaps = Swaps(terms, terms.inverse_root(held, held.new_ones(1, n)), terms.basis)
        order = torch.from_numpy(generator.permutation(n))
        for part in slices(n, 4 * tile_size(device) // (options.shape[1] * held[:, 0].numel())):
            runs = order[part]
            factors = problem.factors(options[runs].flatten(0, 1).to(device), strict=False)
            factors = factors.view(len(held), len(runs), -1, size).split(1, 1)
            chosen = map(swaps.exchange, factors, noise[runs].to(device).split(1))
            plan[runs] = options[runs, torch.cat(list(chosen)).cpu()]
    return plan.to(device)


def cooling(terms: Terms, n: int, inputs: int, effort: float) -> list[float]:
    """Each sweep's heat, which falls from 1. Below 0, it says how finely runs are nudged."""
    products = len(terms.basis) * (1 if terms.target is None else 2)
    step_cost = _STEP_OVERHEAD + 2 * inputs * terms.basis.shape[-1] ** 2 * products
    sweeps = math.ceil(effort * max(_WORK / (max(n, 100) * step_cost), inputs))
    heats = [1 - sweep / (sweeps * (1 - _COLD_SHARE)) for sweep in range(sweeps)]
    return [heat if heat > 2 / sweeps else min(heat * (1 / _COLD_SHARE - 1), 0) for heat in heats]


def alternatives(
    region: Grid,
    plan: Tensor,
    columns: Tensor,
    heat: float,
    size: int,
    generator: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """Each row and then others, (n, J, inputs), that differ in one of the `columns`, and the noise
    with which to choose among them in a plan of this `size`: its runs times its parameters.
    """
    leaps = _leaps(region, plan, columns, generator) if heat >= 0 else plan[:, None][:, :0]
    if heat >= 0 and region.constraint is not None:
        leaps = torch.cat([leaps, _trades(region, plan, columns, generator)], 1)
    count, reach = (
        (len(columns) // 8, 0.25) if heat >= 0 else (2 * len(columns), 0.25 * 0.03**-heat)
    )
    nudges = _nudges(region, plan, columns, count, reach, generator)
    options = retract(region, plan[:, None], torch.cat([plan[:, None], leaps, nudges], 1))
    temperature = (_COOL + (_WARM - _COOL) * heat) * (heat > 0) / size
    drawn = torch.from_numpy(generator.gumbel(size=(len(plan), 1 + leaps.shape[1])) * temperature)
    noise = torch.cat([drawn, (drawn[:, :1] - 1e-11).expand(-1, count)], 1)
    # Leaps that the constraint has undone would each be one more chance to stay.
    is_undone = ((options - plan[:, None]).abs() <= 1e-9 * (region.high - region.low)).all(2)
    noise[:, 1:].masked_fill_(is_undone[:, 1:], -math.inf)
    return options, noise


def _first_plan(region: Grid, n: int, generator: np.random.Generator) -> Tensor:
    """Most settings are at an end, as in a good plan. The rest tell higher powers apart."""
    rows = torch.from_numpy(region.population().sample(generator, n))
    middle = (region.low + region.high) / 2
    return region.or_else(
        region.project(middle.lerp(rows, 6.0)).where(region.continuous, rows), rows
    )


def _leaps(region: Grid, plan: Tensor, columns: Tensor, generator: np.random.Generator) -> Tensor:
    """Rows, (n, J, inputs), in which one factor is at one of two other landmarks."""
    changed, landmarks = [], region.landmarks()
    for column in columns.tolist():
        values = landmarks[column]
        place = (plan[:, column, None] == values).int().argmax(1, keepdim=True)
        offsets = torch.from_numpy(1 + generator.permutation(len(values) - 1)[:2])
        changed.append(plan[:, None].repeat(1, len(offsets), 1))
        changed[-1][..., column] = values[(place + offsets) % len(values)]
    return torch.cat(changed, 1)


def _trades(region: Grid, plan: Tensor, columns: Tensor, generator: np.random.Generator) -> Tensor:
    """Rows, (n, J, inputs), in which two factors have swapped places in their ranges. At a limit on
    a total or a count, one can rise only as another falls.
    """
    spans = (region.high - region.low).clamp(min=1e-300)
    shares = ((plan - region.low) / spans)[:, None].expand(-1, 2 * len(columns), -1)
    # A high factor is paired with a low one.
    draws = torch.from_numpy(generator.random((2, *shares.shape[:2], len(columns))))
    own = shares[..., columns]
    pairs = columns[torch.stack([(draws[0] + own).argmax(2), (draws[1] - own).argmax(2)], 2)]
    values = region.low[pairs].lerp(region.high[pairs], shares.gather(2, pairs.flip(2)))
    return region.snap(plan[:, None].expand_as(shares).scatter(2, pairs, values))


def _nudges(
    region: Grid,
    plan: Tensor,
    among: Tensor,
    count: int,
    reach: float,
    generator: np.random.Generator,
) -> Tensor:
    """Rows, (n, count, inputs), in which one factor has moved by about `reach` of its range."""
    columns = among[torch.from_numpy(generator.integers(len(among), size=(len(plan), count, 1)))]
    steps = reach * torch.from_numpy(generator.normal(size=columns.shape))
    rows = plan[:, None].repeat(1, count, 1)
    return region.snap(rows.scatter_add_(2, columns, steps * (region.high - region.low)[columns]))
