"""Spaces, criteria, and the designs that are optimal for them."""

from torchal.design.approximate import OptimalDesign, optimal_design, score
from torchal.design.criteria import AOptimal, COptimal, Criterion, DOptimal, IOptimal
from torchal.design.design import Design
from torchal.design.exact.plans import ExactDesign, exact_design
from torchal.design.results import ScoredDesign
from torchal.design.spaces import Bins, Box, Continuous, Grid, Points, Simplex, Space, Stepped

__all__ = [
    "AOptimal",
    "Bins",
    "Box",
    "COptimal",
    "Continuous",
    "Criterion",
    "DOptimal",
    "Design",
    "ExactDesign",
    "Grid",
    "IOptimal",
    "OptimalDesign",
    "Points",
    "ScoredDesign",
    "Simplex",
    "Space",
    "Stepped",
    "exact_design",
    "optimal_design",
    "score",
]
