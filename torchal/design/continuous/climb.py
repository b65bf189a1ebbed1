"""Local maxima of a function on a region, from many starts at once and without derivatives.

A model need not be differentiable in its inputs, and a constraint only says yes or no.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchal.design import layouts
from torchal.design.spaces import Region
from torchal.numerics.samplers import sobol

Heights = Callable[[Tensor, Tensor], Tensor]
"""Maps proposals, (N, J, inputs), and the start that each row of them belongs to, to (N, J)."""

_MAX_STEPS = 60


def climb(
    heights: Heights, region: Region, starts: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    """Where each start ends up, and its height there, once steps gain less than `tolerance`."""
    points, previous = starts.clone(), starts.clone()
    active = torch.arange(len(starts), device=starts.device)
    best = heights(points[:, None], active)[:, 0]
    low, high = region.low.to(starts.device), region.high.to(starts.device)
    moving = region.continuous.to(starts.device)
    axes = moving.to(starts.dtype).diag()[moving]
    widest = (high - low) * region.spacing * moving
    # Near an end, features are no wider than the distance to it.
    room = torch.minimum(points - low, high - points)
    radius = torch.where(room > 0, torch.minimum(widest / 2, room / 2), widest / 2)
    anchors = _anchors(region, points)
    failures = torch.zeros_like(active)

    def attempt(proposals: Tensor) -> tuple[Tensor, Tensor]:
        if region.constraint is not None:
            proposals = _confined(region, proposals, points[active, None], anchors[active, None])
        return proposals, heights(proposals, active).nan_to_num(-math.inf)

    for _ in range(_MAX_STEPS):
        here, level, reach = points[active, None], best[active, None], radius[active, None]
        offsets = reach * axes
        nearby = region.move(here, torch.cat([offsets, -offsets], 1))
        stencil, around = attempt(torch.cat([nearby, region.jumps(here[:, 0])], 1))
        up, down = around[:, : len(axes)], around[:, len(axes) : 2 * len(axes)]
        # The top of a parabola along each axis, or a long step uphill where it has no top.
        bend = (2 * level - up - down).clamp(min=1e-300)
        step = ((up - down) / (2 * bend)).nan_to_num(0.0).clamp(-3, 3)[:, None] @ offsets
        momentum = here - previous[active, None]
        moves = [step, step / 2, step / 5, 1.6 * step, step + momentum, step + 4 * momentum]
        leaps, beyond = attempt(region.move(here, torch.cat(moves, 1)))
        top, choice = torch.cat([level, around, beyond], 1).max(1)
        reached = torch.cat([here, stencil, leaps], 1).take_along_dim(choice[:, None, None], 1)
        travelled = (reached - here).abs() * moving
        radius[active] = torch.maximum(travelled, reach / 6).minimum(2 * widest)[:, 0]
        failures[active] = (failures[active] + 1) * ~(top - level[:, 0] > tolerance)
        previous[active], points[active], best[active] = here[:, 0], reached[:, 0], top
        active = active[failures[active] < (3 if region.constraint is None else 5)]
        if len(active) == 0:
            break
    return points, best


def slide(region: Region, origins: Tensor, offsets: Tensor) -> Tensor:
    """Rows, (N, J or 2J, inputs), that meet the constraint, near each origin plus its `offsets`."""
    proposals = region.move(origins[:, None], offsets)
    if region.constraint is None:
        return proposals
    return _confined(region, proposals, origins[:, None], _anchors(region, origins)[:, None])


def _confined(region: Region, proposals: Tensor, origins: Tensor, anchors: Tensor) -> Tensor:
    """Proposals that meet the constraint: as they are, or else two for each.

    The first slides along the boundary, toward the anchor or, from an origin on the boundary, away
    from it. The second falls back toward its origin, which finds corners and ways inward.
    """
    outward = (origins - anchors) * region.continuous.to(origins.device)
    is_pressed = ~region.allows(region.move(origins, 1e-9 * outward))
    pushed = region.move(proposals, outward * is_pressed[..., None])
    both = torch.stack([pushed, proposals], 1)
    if region.allows(both).all():
        return proposals
    return retract(region, torch.stack([anchors, origins], 1), both).flatten(1, 2)


def retract(region: Region, inside: Tensor, rows: Tensor) -> Tensor:
    """`rows`, with each that breaks the constraint drawn back toward `inside` until it does not."""
    outside = ~region.allows(rows)
    near, far = inside.expand_as(rows)[outside], rows[outside]
    # A change of level cannot be made in part, so it is undone.
    far = torch.where(region.continuous.to(rows.device), far, near)
    # Few rows pay by the call and many by the row, so few are cut more ways at a time.
    bits = 4 if len(far) < 256 else 2 if len(far) < 2048 else 1
    shares = layouts.evenly(0, 1, 2**bits + 1).to(rows.device)[:, None]
    each = torch.arange(len(far), device=rows.device)
    for _ in range(44 // bits if len(far) else 0):
        path = near[:, None].lerp(far[:, None], shares)
        last = region.allows(path[:, 1:-1]).cumprod(1).sum(1)
        near, far = path[each, last], path[each, last + 1]
    return rows.index_put((outside,), near)


def inner_points(region: Region, points: Tensor) -> Tensor:
    """A point well inside the constraint and the ends, near each of `points`."""
    return _centres(region, points, torch.ones_like(points))[0]


def _anchors(region: Region, points: Tensor) -> Tensor:
    """As `inner_points`, but if possible on the same face."""
    if region.constraint is None:
        return points
    free = (points > region.low.to(points.device)) & (points < region.high.to(points.device))
    anchors, is_cornered = _centres(region, points, free)
    return anchors.index_put_((is_cornered,), inner_points(region, points[is_cornered]))


def _centres(region: Region, rows: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of what is allowed near each row along its `free` inputs, and where it fails."""
    reach = ((region.high - region.low) * region.spacing * region.continuous).to(rows.device)
    offsets = (2 * sobol(64, rows.shape[1]).to(rows.device) - 1) * 4 * reach
    cloud = region.move(rows[:, None], offsets * free[:, None])
    allowed = region.allows(cloud)[..., None]
    shifts = ((cloud - rows[:, None]) * allowed).sum(1) / allowed.sum(1).clamp(min=1)
    is_inside = region.allows(rows + shifts)
    is_cornered = ~is_inside | (shifts.abs() <= 0.1 * reach).all(-1)
    return rows + shifts * is_inside[:, None], is_cornered
