"""A program of one row, summed over each data set's rows by generated code."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.compiled import kernels
from torchal.estimation.compiled.code import LANES
from torchal.estimation.compiled.machine import Kernel, compiled
from torchal.models.derivatives.unroll import Program

_WORK_OF_A_THREAD = 2**23
"""Fewer operations than this take about as long as starting a thread does."""


class Terms(NamedTuple):
    """A compiled program of parameters, whether a row counts, and the row's numbers."""

    kernel: Kernel
    results: int
    operations: int

    @staticmethod
    def of(program: Program, parameters: int, fields: Iterable[Tensor]) -> "Terms":
        columns = sum(field[0, 0].numel() for field in fields)
        kernel = compiled(kernels.sums_source(program, parameters, columns))
        return Terms(kernel, len(program.results), len(program.steps))


class Sums:
    def __init__(self, terms: Terms, fields: Iterable[Tensor], sets: int, rows: int) -> None:
        """Each field is (`sets` or 1, `rows`, ...)."""
        self.terms, self._work = terms, terms.operations * rows
        parts = (field.unsqueeze(-1).flatten(2).expand(sets, rows, -1) for field in fields)
        self._columns = [_in_rows(column) for part in parts for column in part.unbind(2)]
        places = [n for column in self._columns for n in (column.data_ptr(), column.stride(0))]
        self._data = torch.tensor([rows, *places], device="cpu")

    def at(self, point: Tensor, owners: Tensor) -> Tensor:
        """(terms, B), for the data sets `owners` at `point`, (P, B)."""
        count, point, owners = len(owners), padded(point.double()), padded(owners)
        sums = point.new_empty(self.terms.results, len(owners))
        self.run(_sweep(), owners, count, point.data_ptr(), sums.data_ptr())
        return sums[:, :count]

    def run(self, loop: Kernel, owners: Tensor, evaluations: int, *arguments: int) -> None:
        """One of the loops in `kernels`, on as many of torch's threads as it can keep busy."""
        wanted = evaluations * self._work // _WORK_OF_A_THREAD
        shared = len(owners), self.terms.kernel.address, self._data.data_ptr(), owners.data_ptr()
        loop.run(max(1, min(torch.get_num_threads(), wanted)), *shared, *arguments)


def padded(values: Tensor) -> Tensor:
    """Contiguous, with the last axis's last entry repeated up to a whole number of vectors."""
    *leading, count = values.shape
    if count == 1:
        values = values.expand(*leading, LANES)
    elif missing := -count % LANES:
        values = torch.cat([values, values[..., -1:].expand(*leading, missing)], -1)
    return values.contiguous()


@cache
def _sweep() -> Kernel:
    return compiled(kernels.sweep_source())


def _in_rows(column: Tensor) -> Tensor:
    """(R, n), with each data set's numbers side by side, and at least one vector of them."""
    count, rows = column.shape
    column = (column[:1] if column.stride(0) == 0 else column).double()
    if rows < LANES:
        column = padded(column)
    return (column if column.stride(1) == 1 else column.contiguous()).expand(count, -1)
