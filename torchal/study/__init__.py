"""A measurement campaign kept in a folder of plain files."""

from torchal.study.sheets.table import Sheet
from torchal.study.study import Study

__all__ = ["Sheet", "Study"]
