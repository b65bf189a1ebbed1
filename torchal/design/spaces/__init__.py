"""Where measurements may be taken."""

from torchal.design.spaces.grids import Box, Continuous, Grid, Stepped
from torchal.design.spaces.regions import Region
from torchal.design.spaces.simplex import Simplex
from torchal.design.spaces.space import Bins, Centres, Points, Space, require_space

__all__ = [
    "Bins",
    "Box",
    "Centres",
    "Continuous",
    "Grid",
    "Points",
    "Region",
    "Simplex",
    "Space",
    "Stepped",
    "require_space",
]
