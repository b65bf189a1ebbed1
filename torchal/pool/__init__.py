"""Choosing which rows of an unlabelled pool to label, for networks of any size."""

from torchal.pool.selection import Selection, select

__all__ = ["Selection", "select"]
