"""Local maxima of a function on a region, from many starts at once.

Each step is Newton's along each input, projected onto the region. Slopes come from differences, so
a module need not be differentiable in its inputs, and it is never asked outside the region.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchal.design.continuous.projection import inward, projected, retract
from torchal.design.spaces import Region

Heights = Callable[[Tensor, Tensor], Tensor]
"""Maps proposals, (N, J, inputs), and the start that each row of them belongs to, to (N, J)."""

_MAX_STEPS, _PATIENCE = 40, 3
_FINEST = 1e-7
_STRIDES = (0, 1, 2, 8, 1 / 2, 1 / 16, 1, 1)
_MOMENTA = (0, 0, 0, 0, 0, 0, 1, 4)
"""The moves that are tried: these multiples of the step, plus these of the recent moves."""


@torch.inference_mode()
def ascend(
    heights: Heights, region: Region, starts: Tensor, tolerance: float, goal: float | None = None
) -> tuple[Tensor, Tensor]:
    """Where each start ends up, and its height there, once steps gain less than `tolerance`.

    A height that is far from the `goal`, if there is one, needs fewer digits. Lengths are in units
    of each input's range. The work is on the CPU, as a constraint's is.
    """
    points, axes = starts.to("cpu", copy=True), region.axes
    tops, drifts = points.new_empty(len(points)), torch.zeros_like(points)
    reach = torch.full_like(tops, min(2 * region.spacing, 0.5))
    radii = points.new_full((len(points), len(axes)), 1e-5)
    active = torch.arange(len(points), device="cpu")
    failures = torch.zeros_like(active)
    strides, momenta = points.new_tensor([_STRIDES, _MOMENTA])[..., None]

    def measure(rows: Tensor) -> Tensor:
        allowed = region.allows(rows)
        rows = rows.where(allowed[..., None], here[:, None])
        found = heights(rows.to(starts.device), active.to(starts.device)).cpu()
        return found.where(allowed, -math.inf).nan_to_num_(-math.inf, -math.inf, -math.inf)

    for _ in range(_MAX_STEPS):
        here = points[active]
        centres, anchors, radius = _footing(region, here, radii[active])
        around = measure(stencil := region.stencil(centres, radius))
        slopes, bends, is_open = region.differences(centres, radius, around)
        room = region.room(here) * (is_open | (region.room(centres) == 0))
        # Where a height has no top along an input, the step is about `reach` long.
        pull = slopes.abs() * (room[0].where(slopes > 0, room[1]) > 0)
        least = (pull + pull.norm(dim=1, keepdim=True) / 16) / reach[active, None]
        stiffness = bends.maximum(least).clamp(min=1e-9)
        step = projected(region, here, centres, slopes / stiffness, stiffness, room)
        moves = strides * (step @ axes)[:, None] + momenta * drifts[active, None]
        moved = retract(region, anchors[:, None], region.settled(here[:, None] + moves))
        moved[:, 0] = here
        found = measure(moved := torch.cat([moved, region.jumps(here)], 1))
        top, choice = torch.cat([found, around], 1).max(1)
        reached = torch.cat([moved, stencil], 1).take_along_dim(choice[:, None, None], 1)[:, 0]
        points[active], tops[active] = reached, top
        drifts[active] = drifts[active] / 2 + (reached - here) * region.continuous
        # Differences as wide as the last move carry a search along a kink, or the top of a jump.
        travel = ((reached - here) @ region.ruler).abs()
        radii[active] = travel.maximum(radius / 8).clamp(_FINEST, region.spacing)
        stride = strides[found[:, : _MOMENTA.count(0)].argmax(1), 0]
        reach[active] = (reach[active] * stride).clamp(
            2 * radii[active].norm(dim=1), tops.new_tensor(64)
        )
        enough = tolerance + (0 if goal is None else 1e-4 * (top - goal).abs())
        gained = top - found[:, 0] > enough
        failures[active] = (failures[active] + 1) * ~gained
        is_hopeful = ((slopes * step).sum(1) > enough) & (failures[active] < _PATIENCE)
        is_blurred = (bends * radius.square() * (radius > _FINEST)).square().sum(1) > 1e3 * enough
        if len(active := active[gained | is_hopeful | is_blurred]) == 0:
            break
    return points.to(starts.device), tops.to(starts.device)


def _footing(region: Region, rows: Tensor, radii: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where to take each row's differences, a point well inside the constraint, and their radii.

    Near an end, features are no wider than the distance to it. At a constraint, the differences
    are taken from just inside.
    """
    room = region.room(rows).amin(0)
    radii = radii.minimum(room / 2).where(room > 0, 1e-5)
    if region.constraint is None:
        return rows, rows, radii
    anchors = inward(region, rows)
    depth = ((anchors - rows) @ region.ruler).norm(dim=1, keepdim=True)
    is_pressed = ~region.allows(region.stencil(rows, radii)).all(1, keepdim=True) & (depth > 0)
    return (
        rows.lerp(anchors, 5e-4 * is_pressed.to(rows)),
        anchors,
        radii.where(~is_pressed, 5e-6 * depth),
    )
