"""A least distance between runs: one subject's sampling times, or settings that test a shape."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.design.spaces import Region, Space
from torchal.errors import DesignError
from torchal.numerics.matching import distances, first_rows, row_ranks

_ROUNDING = 1e-9
"""The share by which a gap may fall short, so that 0.3 - 0.2 counts as 0.1."""
_MOST_NEIGHBOURS = 4096


class Spacing(NamedTuple):
    column: int
    least: float

    def widened(self, space: Space, grid: Tensor, anchors: Tensor, n: int) -> Tensor:
        """The `grid`, and a region's rows at half gaps from its ends and from the `anchors`, where
        runs that would be repeats line up.
        """
        if not isinstance(space, Region) or space.is_listed:
            return grid
        anchors = torch.cat([anchors, grid[[0, -1]]])
        reach = min(2 * n, 1 + _MOST_NEIGHBOURS // (2 * len(anchors)))
        rows = anchors[:, None].repeat(1, 2 * reach + 1, 1)
        rows[..., self.column] += self.least / 2 * rows.new_tensor(range(-reach, reach + 1))
        rows = space.snap(rows.flatten(0, 1))
        rows = torch.cat([grid, rows[space.allows(rows)]])
        return rows[first_rows(rows)]

    def values(self, rows: Tensor) -> Tensor:
        """The input, in gaps."""
        return rows.flatten(1)[:, self.column] / (self.least * (1 - _ROUNDING))

    def packed(self, values: Tensor, free: Tensor, n: int) -> Tensor:
        """`n` of the `free` candidates, evenly chosen from as many as fit."""
        (places,) = torch.where(free)
        ordered, order = values[places].sort(stable=True)
        following = torch.searchsorted(ordered, ordered + 1).tolist()
        fitting, place = [], 0
        while place < len(following):
            fitting.append(place)
            place = max(following[place], place + 1)
        if len(fitting) < n:
            raise DesignError(
                f"Only {len(fitting)} new runs fit in the space with spacing={self.least:g}, not "
                f"{n}; lower it or n, or widen the space."
            )
        return places[order[[fitting[(2 * run + 1) * len(fitting) // (2 * n)] for run in range(n)]]]


def spread(
    ruler: Callable[[Tensor], Tensor],
    candidates: Tensor,
    rows: Tensor,
    known: Tensor,
    wanted: int,
    most: int,
) -> tuple[Tensor, int]:
    """Move up to `most` repeated `rows` into the widest gaps, until they and the `known` ones have
    `wanted` settings that the `ruler` puts 1 or more apart. Also say how many are still lacking.

    A search that only kept them apart would crowd them where the guessed model needs runs, and so
    test least where it is wrong.
    """

    def places(rows: Tensor) -> Tensor:
        measured = ruler(rows)
        return measured[:, None] if measured.ndim == 1 else measured

    rows, held = rows.clone(), places(torch.cat([rows, known]))
    apart, lacking = held[held[:, 0].argsort()], wanted
    while lacking and len(apart):
        apart, lacking = apart[distances(apart[:1], apart)[0] >= 1], lacking - 1
    if not lacking:
        return rows, 0
    spots = places(candidates)
    gaps = distances(spots, held[first_rows(held)]).amin(1)
    for _ in range(min(lacking, most)):
        kinds = row_ranks(torch.cat([rows, known]))
        repeats, widest = kinds.bincount()[kinds[: len(rows)]], int(gaps.argmax())
        if repeats.max() < 2 or gaps[widest] < 1:
            break
        rows[repeats.argmax()], lacking = candidates[widest], lacking - 1
        gaps = gaps.minimum((spots - spots[widest]).norm(dim=1))
    return rows, lacking


def crowded(values: Tensor, held: Tensor) -> Tensor:
    """Which `values`, (K,), are within a gap of any that a plan holds, (..., n): (..., K)."""
    return ((values - held[..., None]).abs() < 1).any(-2)
