"""Keeping a step within a region, whose constraint is measured as planes where rays leave it."""

import numpy as np
import torch
from torch import Tensor

from torchal.design.spaces import Region
from torchal.numerics.samplers import golden

_GUIDES, _DEPTH = 32, 0.02
_MARGIN = 1e-13
"""How far inside the constraint a step ends, so that rounding does not carry it out."""


def projected(
    region: Region, rows: Tensor, centres: Tensor, aims: Tensor, stiffness: Tensor, room: Tensor
) -> Tensor:
    """The steps from `rows`, (N, k), that are closest to their `aims`, weighted by `stiffness`.

    They keep to the `room` up and down each input, to the equalities and, nearly, to the
    constraint. Each plane that a ray from the `centres` meets on the way cuts the step again.
    """
    axes, steps = region.axes, aims.clamp(-room[1], room[0])
    if len(axes) == 0 or (region.flat is None and region.constraint is None):
        return steps
    ties = axes[:0] if region.flat is None else region.flat.normals
    faces = torch.cat([torch.ones_like(aims[0]).diag(), ties @ axes.T])
    planes = torch.cat([faces, -faces]).expand(len(rows), -1, -1)
    limits = torch.nn.functional.pad(room, (0, len(ties))).transpose(0, 1).flatten(1)
    if len(ties):
        steps = _closest(aims, stiffness, planes, limits)
    cut = torch.arange(len(rows), device="cpu")
    for _ in range(0 if region.constraint is None else len(axes) - len(ties)):
        ends = region.settled(rows[cut] + steps[cut] @ axes)
        is_cut = ~region.allows(centres[cut].lerp(ends, 0.99))
        if len(cut := cut[is_cut]) == 0:
            break
        normals, hits = _walls(region, centres[cut], ends[is_cut])
        gaps = ((hits - rows[cut]) @ region.ruler * normals).sum(1, keepdim=True)
        planes = torch.cat([planes[is_cut], normals[:, None]], 1)
        limits = torch.cat([limits[is_cut], (gaps - _MARGIN).clamp(min=0)], 1)
        steps[cut] = _closest(aims[cut], stiffness[cut], planes, limits)
        # Two planes that hardly differ are one curved wall, which more would only trace.
        is_new = (planes[:, len(faces) * 2 : -1] @ normals[..., None] < 0.99).all(1)[:, 0]
        cut, planes, limits = cut[is_new], planes[is_new], limits[is_new]
    return steps


def retract(region: Region, inside: Tensor, rows: Tensor) -> Tensor:
    """`rows`, with each that breaks the constraint drawn back toward `inside` until it does not."""
    if not (outside := ~region.allows(rows)).any():
        return rows
    near = inside.expand_as(rows)[outside][:, None]
    # A change of level cannot be made in part, so it is undone.
    ray = (rows[outside][:, None] - near) * region.continuous.to(rows.device)
    share = torch.zeros_like(near[..., :1])
    # Few rows pay by the call and many by the row, so few are cut more ways at a time.
    bits = 4 if len(near) < 256 else 2 if len(near) < 2048 else 1
    cuts = near.new_tensor(range(1, 2**bits))[:, None]
    for width in (2.0**-known for known in range(bits, 49, bits)):
        allowed = region.allows(near.addcmul(share + width * cuts, ray))
        share.add_(allowed.cumprod(1).sum(1)[:, None, None], alpha=width)
    return rows.index_put((outside,), near.addcmul((share - _MARGIN).clamp(min=0), ray)[:, 0])


def inward(region: Region, rows: Tensor) -> Tensor:
    """A point inside the constraint near each row: the mean of short moves toward the grid's."""
    if region.constraint is None:
        return rows
    grid = region.cells(rows.device)[0][:, 0]
    guides = grid[(golden(_GUIDES, rows.device) * len(grid)).long()]
    moves = _DEPTH * (guides - rows[:, None]) * region.continuous.to(rows.device)
    moves = region.move(rows[:, None], moves) - rows[:, None]
    allowed = region.allows(rows[:, None] + moves)[..., None]
    means = rows + (moves * allowed).sum(1) / allowed.sum(1).clamp(min=1)
    return region.or_else(means, rows)


def _walls(region: Region, inside: Tensor, outside: Tensor) -> tuple[Tensor, Tensor]:
    """The outward normals, (N, k), and the rows, where rays to `outside` meet the constraint."""
    if region.has_values:
        centres = hits = retract(region, inside, outside)
        radii = hits.new_full((len(hits), len(region.axes)), 1e-8)
        excess = region.excess(region.stencil(hits, radii))
    else:
        # A ray's length, over that of its allowed part, is linear in its end behind a plane.
        length = ((outside - inside) @ region.ruler).norm(dim=1, keepdim=True)
        centres, radii = outside, 1e-4 * length.expand(-1, len(region.axes))
        ends, inside = region.stencil(outside, radii), inside[:, None]
        reached = retract(region, inside, ends)
        hits, excess = reached[:, 0], (ends - inside).norm(dim=2) / (reached - inside).norm(dim=2)
    normals = region.differences(centres, radii, excess)[0]
    return torch.nn.functional.normalize(normals), hits


def _closest(aims: Tensor, stiffness: Tensor, planes: Tensor, limits: Tensor) -> Tensor:
    """The closest steps for which `planes @ step <= limits`, by Lawson and Hanson's method."""
    from scipy.optimize import nnls  # slow to import

    units = (stiffness * aims.square()).sum(1, keepdim=True).sqrt() * stiffness.rsqrt()
    excess = (planes @ aims[..., None])[..., 0] - limits
    systems = torch.cat([-(planes * units[:, None]).mT, excess[:, None]], 1)
    arrays = torch.nn.functional.normalize(systems, eps=1e-300).numpy()
    last = np.eye(arrays.shape[1])[-1]
    blends = np.stack([nnls(each, last, maxiter=100 * each.size)[0] for each in arrays])
    left = torch.from_numpy((arrays @ blends[..., None])[..., 0] - last)
    return (aims - units * left[:, :-1] / left[:, -1:]).nan_to_num(0.0, 0.0, 0.0)
