"""Spaces, criteria, and the designs that are optimal for them."""

from torchal.design.criteria import AOptimal, COptimal, Criterion, DOptimal, IOptimal
from torchal.design.design import Design
from torchal.design.grids import Box, Continuous, Grid, Stepped
from torchal.design.regions import Simplex
from torchal.design.spaces import Bins, Points, Space

__all__ = [
    "AOptimal",
    "Bins",
    "Box",
    "COptimal",
    "Continuous",
    "Criterion",
    "DOptimal",
    "Design",
    "Grid",
    "IOptimal",
    "Points",
    "Simplex",
    "Space",
    "Stepped",
]
