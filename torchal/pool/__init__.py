"""Choosing which rows of an unlabelled pool to label, for networks of any size."""

from torchal.pool.coverage import cover
from torchal.pool.indexing import take
from torchal.pool.selection import Selection, select

__all__ = ["Selection", "cover", "select", "take"]
