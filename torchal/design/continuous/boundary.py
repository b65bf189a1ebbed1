"""Peaks on the boundary of a constraint, which no grid point lies on.

A search along the axes stalls on a ridge, where two limits meet at a slant. So the limits are
measured as planes, from where rays leave the region, and steps are projected onto them.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchal.design.continuous.climb import Heights, inner_points, retract
from torchal.design.spaces import Region
from torchal.numerics.matching import first_rows
from torchal.numerics.samplers import sobol

_RIM_NUMBERS, _RIM_ROWS, _CORNERS = 2**24, 4096, 256
_MAX_STEPS, _PATIENCE = 40, 4
_STRIDES = (0.3, 0.06, 0.015, 0.004)
"""Multiples of the slope to step by, where each input's range is 1."""


def rim(region: Region, grid: Tensor) -> Tensor:
    """Where steps along the axes from the `grid` meet the constraint, and the corners nearby."""
    if region.constraint is None or not region.continuous.any():
        return grid[:0]
    steps = (2 * region.spacing * (region.high - region.low)).diag()[region.continuous]
    origins = grid[:: 1 + len(grid) * grid.shape[1] ** 3 // _RIM_NUMBERS, None]
    beyond = region.move(origins, torch.cat([steps, -steps]).to(grid.device))
    blocked = ~region.allows(beyond)
    every = 1 + int(blocked.sum()) // _RIM_ROWS
    rows = retract(region, origins.expand_as(beyond)[blocked][::every], beyond[blocked][::every])
    rows = torch.cat([grid, rows, _corners(region, rows)])
    ranges = (region.high - region.low).clamp(min=1e-300).to(grid.device)
    firsts = first_rows(((rows - rows[0]) / ranges).round(decimals=6))
    return rows[firsts[firsts >= len(grid)]]


def _corners(region: Region, rows: Tensor) -> Tensor:
    """The furthest that the region reaches in many directions, from the furthest of the `rows`."""
    directions = region.directions()
    if len(rows) == 0 or len(directions) < 2:
        return rows[:0]
    aims = 2 * sobol(_CORNERS, len(directions)) - 1
    aims = (10 * aims @ torch.linalg.pinv(directions).T).to(rows.device)

    def heights(proposals: Tensor, moving: Tensor) -> Tensor:
        return (proposals * aims[moving, None]).sum(-1)

    return follow_ridges(heights, region, rows[(aims @ rows.T).argmax(1)], 0.03)[0]


def follow_ridges(
    heights: Heights, region: Region, starts: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    """As `climb`, by projected slopes. The work is on the CPU, as the constraint's is."""
    active = torch.arange(len(starts), device="cpu")

    def measure(rows: Tensor) -> Tensor:
        return heights(rows.to(starts.device), active.to(starts.device)).cpu().nan_to_num(-math.inf)

    points, directions = starts.to("cpu", copy=True), region.directions()
    best, anchors = measure(points[:, None])[:, 0], inner_points(region, points)
    faces = torch.cat([directions.T, -directions.T])
    strides = points.new_tensor(_STRIDES)[:, None]
    # A plane is a normal along the directions, and a row on it. Only the latest are kept, since
    # the boundary may curve.
    normals = points.new_zeros(len(points), _PATIENCE * len(strides), len(directions))
    touches = points.new_zeros(*normals.shape[:2], points.shape[1])
    coordinates = torch.linalg.pinv(directions)
    failures = torch.zeros_like(active)
    for _ in range(_MAX_STEPS):
        here, anchor = points[active, None], anchors[active, None]
        inward = here.lerp(anchor, 1e-5)
        probes = region.project(inward + 1e-8 * torch.cat([directions, -directions]))
        up, down = measure(probes.where(region.allows(probes)[..., None], inward)).chunk(2, 1)
        slopes = ((up - down) / 2e-8).nan_to_num(0.0, 0.0, 0.0)
        gaps = ((touches[active] - here) @ coordinates * normals[active]).sum(-1)
        room = torch.cat([region.high - here[:, 0], here[:, 0] - region.low, gaps], 1)
        planes = torch.cat([faces.expand(len(active), -1, -1), normals[active]], 1)
        planes = planes * (room > -1e-9)[..., None]  # a concave boundary has bent past the others
        steps = _closest(strides * slopes[:, None], planes, room.clamp(min=0))
        wanted = region.project(here + steps @ directions)
        reached = retract(region, anchor, wanted)
        found = _normals(region, directions, anchor, reached, wanted)
        is_learning = found.flatten(1).any(1)
        learners = active[is_learning]
        for known, new in (normals, found), (touches, reached):
            known[learners] = torch.cat([known[learners, len(strides) :], new[is_learning]], 1)
        top, choice = torch.cat([best[active, None], measure(reached)], 1).max(1)
        gained = top - best[active] > tolerance
        chosen = torch.cat([here, reached], 1).take_along_dim(choice[:, None, None], 1)
        points[active], best[active] = chosen[:, 0], top
        failures[active] = (failures[active] + 1) * ~gained
        active = active[(gained | is_learning) & (failures[active] < _PATIENCE)]
        if len(active) == 0:
            break
    return points.to(starts.device), best.to(starts.device)


def _normals(
    region: Region, directions: Tensor, anchors: Tensor, reached: Tensor, wanted: Tensor
) -> Tensor:
    """The outward normal, along the `directions`, where each ray was stopped short, or else 0."""
    lost = (wanted - reached).norm(dim=-1) / (wanted - anchors).norm(dim=-1)
    stopped = lost > 1e-6
    inside, hits = anchors.expand_as(reached)[stopped][:, None], reached[stopped][:, None]
    nudges = (1e-3 * lost[stopped]).clamp(max=1e-6)[:, None, None] * directions
    ends = region.project(hits.lerp(wanted[stopped][:, None], 0.5) + nudges)
    coordinates = torch.linalg.pinv(directions)
    tangents = (retract(region, inside, ends) - hits) @ coordinates
    normals = torch.linalg.svd(tangents).Vh[:, -1]
    sides = ((hits - inside)[:, 0] @ coordinates * normals).sum(-1, keepdim=True).sign()
    return lost.new_zeros(*lost.shape, len(directions)).index_put_((stopped,), sides * normals)


def _closest(steps: Tensor, planes: Tensor, room: Tensor) -> Tensor:
    """The closest to each of the `steps`, (N, J, k), for which `planes @ step <= room`.

    This is Lawson and Hanson's least distance programming.
    """
    from scipy.optimize import nnls  # slow to import

    excess = steps @ planes.mT - room[:, None]
    systems = torch.cat([-planes.mT[:, None].expand(*steps.shape, -1), excess[:, :, None]], 2)
    last = np.eye(systems.shape[2])[-1]
    residuals = [
        each @ nnls(each, last, maxiter=100 * each.size)[0] - last
        for each in systems.flatten(0, 1).numpy()
    ]
    left = torch.from_numpy(np.stack(residuals)).view(*systems.shape[:3])
    return (steps - left[..., :-1] / left[..., -1:]).nan_to_num(0.0, 0.0, 0.0)
