"""Which rows are equal, and which are near each other. Rows may have any shape."""

import numpy as np
import torch
from torch import Tensor

from torchal.numerics.chunks import slices, tile_size

_TREE_INPUTS = 16
"""With more inputs, a k-d tree visits most of its leaves."""


def nearest_rows(rows: Tensor, among: Tensor) -> Tensor:
    """The index in `among` of the row closest to each of `rows`, with inputs scaled by range."""
    low, high = among.flatten(1).aminmax(dim=0)
    scale = torch.where(high > low, high - low, 1.0)
    among, rows = (((each.flatten(1) - low) / scale).nan_to_num(0.0) for each in (among, rows))
    parts = slices(max(len(rows), 1), min(8 * tile_size(rows.device), 2**30) // len(among))
    if len(parts) == 1 or among.shape[1] > _TREE_INPUTS:
        return torch.cat([distances(rows[part], among).argmin(1) for part in parts])
    from scipy.spatial import KDTree  # slow to import

    return torch.from_numpy(KDTree(among.cpu()).query(rows.cpu())[1]).to(rows.device)


def same_rows(rows: Tensor, among: Tensor) -> Tensor:
    """The index in `among` of the row that each of `rows` is, or else -1.

    A setting may come back typed in, or in single precision.
    """
    nearest = nearest_rows(rows, among)
    rows, among = rows.flatten(1), among.flatten(1)
    span = among.amax(0) - among.amin(0)
    slack = (2**-23 * rows.abs()).minimum(torch.where(span > 0, 1e-4 * span, torch.inf))
    return nearest.where(((rows - among[nearest]).abs() <= slack).all(1), -1)


def distances(left: Tensor, right: Tensor) -> Tensor:
    """Between flat rows, and accurate for close ones too. It is for sets that are small."""
    return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")


def first_rows(rows: Tensor) -> Tensor:
    """The index of the first of each set of equal rows, in order."""
    firsts = np.unique(row_ranks(rows).cpu().numpy(), return_index=True)[1]
    return torch.from_numpy(np.sort(firsts)).to(rows.device)


def new_rows(rows: Tensor, known: Tensor) -> Tensor:
    """Which `rows` equal none of the `known` ones, and none before them."""
    new = rows.new_zeros(len(known) + len(rows), dtype=torch.bool)
    return new.index_fill_(0, first_rows(torch.cat([known, rows])), True)[len(known) :]


def row_ranks(rows: Tensor) -> Tensor:
    """Each row's place among the distinct rows, sorted. `unique(dim=0)` is far slower."""
    rank = rows.new_zeros(len(rows), dtype=torch.long)
    for column in rows.flatten(1).T:
        values, place = column.unique(return_inverse=True)
        distinct, rank = (rank * len(values) + place).unique(return_inverse=True)
        if len(distinct) == len(rows):
            break
    return rank


def neighbourly_order(rows: Tensor) -> Tensor:
    """A permutation that keeps neighbours together: the leaves of a k-d tree, left to right."""
    flat = rows.flatten(1)
    if flat.shape[1] == 1:
        return flat[:, 0].argsort(stable=True)
    from scipy.spatial import KDTree  # slow to import

    return torch.from_numpy(KDTree(flat.cpu(), leafsize=2).indices.copy()).to(rows.device)
