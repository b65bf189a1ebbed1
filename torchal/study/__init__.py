"""A measurement campaign kept in a folder of plain files."""

from torchal.study.study import Study
from torchal.study.tables import Sheet

__all__ = ["Sheet", "Study"]
