"""Spaces, criteria, and the designs that are optimal for them."""

from torchal.design.design import Design
from torchal.design.spaces import Bins, Points

__all__ = ["Bins", "Design", "Points"]
