"""A `Walker` that runs generated code."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchal.estimation.compiled import kernels, recording
from torchal.estimation.compiled.code import LANES
from torchal.estimation.compiled.machine import Kernel, compiled
from torchal.estimation.solve.objective import Objective, trial_of
from torchal.models.derivatives.unroll import Program
from torchal.numerics.optimiser.step import Rules, State, Status, Trial
from torchal.numerics.optimiser.walker import Holding

_WORK_OF_A_THREAD = 2**20
"""Fewer derivatives than this take less time than starting a thread does."""


@dataclass(frozen=True)
class Generated:
    """One objective, and the optimiser's step, as machine code."""

    sums: Kernel
    step: Kernel
    objective: Objective
    columns: list[Tensor]
    """Kept alive for the addresses in `data`."""
    data: Tensor

    @staticmethod
    def of(objective: Objective, program: Program) -> "Generated":
        fields = recording.data_fields(objective.data).values()
        parts = [field.flatten(2) if field.ndim > 2 else field[..., None] for field in fields]
        columns = [_in_rows(column) for part in parts for column in part.unbind(2)]
        places = [number for column in columns for number in (column.data_ptr(), column.stride(0))]
        data = torch.tensor([objective.data.y.shape[1], *places], device="cpu")
        step = step_kernel(len(objective.model.start), objective.model.is_bounded)
        return Generated(
            _sums_kernel(objective, program, len(columns)), step, objective, columns, data
        )

    def walker(self, owners: Tensor) -> "CompiledWalker":
        return CompiledWalker(self, owners)

    def bordered(self, point: Tensor, owners: Tensor) -> Tensor:
        """As `trial_of` takes it, for the data sets `owners` at `point`, (P, B)."""
        size, count = len(point) + 1, len(owners)
        points, owners = _padded(point), _padded(owners)
        sums = point.new_empty(size * (size + 1) // 2, len(owners))
        self.run(_loops()[0], owners, count, points.data_ptr(), sums.data_ptr())
        return sums.index_select(0, _places(size)).view(size, size, -1)[..., :count]

    def run(self, loop: Kernel, owners: Tensor, evaluations: int, *arguments: int) -> None:
        work = evaluations * self.objective.data.y[0].numel() * len(self.objective.model.start)
        threads = max(1, min(torch.get_num_threads(), work // _WORK_OF_A_THREAD))
        shared = len(owners), self.sums.address, self.data.data_ptr(), owners.data_ptr()
        loop.run(threads, *shared, *arguments)


class CompiledWalker:
    """Its states are views of one table, which it changes in place."""

    def __init__(self, code: Generated, owners: Tensor) -> None:
        self._code, self._owners, self._objective = code, owners, code.objective
        model = code.objective.model
        self._layout = len(model.start), model.is_bounded
        self._rows: Tensor | None = None

    def evaluate(self, point: Tensor, rows: Tensor, with_fisher: bool) -> Trial:
        owners = self._owners.index_select(0, rows)
        return trial_of(
            self._code.bordered(point, owners), point, self._objective.precision_of(owners)
        )

    def walk(
        self, state: State, rows: Tensor, rules: Rules, iterations: range, holding: Holding | None
    ) -> tuple[State, int]:
        fields = recording.fields_of(state)
        if rows is not self._rows:
            fields["precision"] = self._lay_out(rows)
        for name, view in self._views.items():
            if (field := fields.get(name, view)) is None:
                view.fill_(name == "free")
            elif field is not view:
                view.copy_(field)
        flat, size = recording.flat_rules(rules), self._layout[0] + 1
        addresses = self._code.step.address, flat.data_ptr(), self._table.data_ptr()
        counts = len(self._table), size * (size + 1) // 2, len(iterations)
        self._code.run(_loops()[1], self._padded, len(rows) * len(iterations), *addresses, *counts)
        # The driver compares values from one lap to the next.
        fields = self._views | {"value": self._views["value"].clone()}
        return recording.state_of(fields), len(iterations)

    def wastes(self, ended: int, total: int) -> bool:
        """Ended searches cost the table nothing, but the driver still looks at them."""
        return ended > 1000 + 0.9 * total

    def _lay_out(self, rows: Tensor) -> Tensor | None:
        """Make a table for these rows, and give their priors."""
        shapes, owners = recording.layout(*self._layout), self._owners.index_select(0, rows)
        height = sum(map(math.prod, shapes.values()))
        self._rows, self._padded = rows, _padded(owners)
        self._table = self._objective.model.start.new_empty(height, len(self._padded))
        self._table[:, len(rows) :] = Status.CONVERGED
        self._views = recording.views(shapes, self._table[:, : len(rows)])
        return self._objective.precision_of(owners)


@cache
@torch.inference_mode(False)
def step_kernel(parameters: int, is_bounded: bool) -> Kernel:
    """The step, which serves every model of this size, once it has matched torch on examples."""
    shapes = recording.layout(parameters, is_bounded)
    table, sums, rules = recording.examples(shapes, LANES)
    program = recording.record_step(shapes, table[:, :1], sums[:, :1], rules)
    kernel = compiled(kernels.step_source(program, len(table), len(sums), len(rules)))
    expected = recording.flat_step(shapes, table, sums, rules)
    kernel.call(table.data_ptr(), sums.data_ptr(), rules.data_ptr())
    if not table.allclose(expected, rtol=1e-9, atol=1e-12):
        raise NotImplementedError("its step disagrees with torch's")
    return kernel


_KNOWN: WeakKeyDictionary[Program, dict[Any, Kernel]] = WeakKeyDictionary()


def _sums_kernel(objective: Objective, program: Program, columns: int) -> Kernel:
    model, data = objective.model, objective.data
    likelihood = objective.likelihood or model.likelihood
    settings = getattr(likelihood, "__dict__", {"": [None]})
    shapes = tuple((name, field.shape[2:]) for name, field in recording.data_fields(data).items())
    key = type(likelihood), repr(settings), shapes
    # Any other setting may have been changed in place.
    is_plain = all(
        isinstance(value, int | float | str | tuple | None) for value in settings.values()
    )
    known = _KNOWN.setdefault(program, {}) if is_plain else {}
    if key not in known:
        with torch.inference_mode(False):
            terms = recording.record_terms(program, likelihood, data, model.start)
        known[key] = compiled(kernels.sums_source(terms, len(model.start), columns))
    return known[key]


@cache
def _loops() -> tuple[Kernel, Kernel]:
    return compiled(kernels.sweep_source()), compiled(kernels.walk_source())


@cache
def _places(size: int) -> Tensor:
    return torch.tensor(recording.places(size), device="cpu")


def _in_rows(column: Tensor) -> Tensor:
    """(R, n), with each data set's numbers side by side, and at least one vector of them."""
    count, rows = column.shape
    column = (column[:1] if column.stride(0) == 0 else column).double()
    if rows < LANES:
        column = _padded(column)
    return (column if column.stride(1) == 1 else column.contiguous()).expand(count, -1)


def _padded(values: Tensor) -> Tensor:
    """Contiguous, with the last entry of the last axis repeated up to a whole number of vectors."""
    if not (missing := -values.shape[-1] % LANES):
        return values.contiguous()
    return torch.cat(
        [values, values[..., -1:].expand(*values.shape[:-1], missing)], -1
    ).contiguous()
