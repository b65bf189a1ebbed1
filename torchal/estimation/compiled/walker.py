"""A `Walker` that runs generated code."""

import math
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchal.estimation.compiled import kernels, recording
from torchal.estimation.compiled.code import LANES
from torchal.estimation.compiled.machine import Kernel, compiled
from torchal.estimation.compiled.sums import Sums, Terms, padded
from torchal.estimation.observations import Observations
from torchal.estimation.solve.objective import Objective, trial_of
from torchal.models.derivatives.fingerprints import Operations
from torchal.models.derivatives.unroll import Program
from torchal.models.likelihoods import Likelihood
from torchal.numerics.branches import branchless
from torchal.numerics.optimiser.step import Rules, State, Status, Trial
from torchal.numerics.optimiser.walker import Holding

_KNOWN: WeakKeyDictionary[Program, dict[Any, Terms]] = WeakKeyDictionary()


class Generated:
    """One objective, and the optimiser's step, as machine code."""

    def __init__(self, objective: Objective, program: Program) -> None:
        model, data = objective.model, objective.data
        fields = recording.data_fields(data)
        self.objective = objective
        self.sums = Sums(_terms(objective, program, fields), fields.values(), *data.y.shape[:2])
        self.step = step_kernel(len(model.start), model.is_bounded)

    def walker(self, owners: Tensor) -> "CompiledWalker":
        return CompiledWalker(self, owners)

    def bordered(self, point: Tensor, owners: Tensor) -> Tensor:
        """As `trial_of` takes it, for the data sets `owners` at `point`, (P, B)."""
        size = len(point) + 1
        return self.sums.at(point, owners).index_select(0, _places(size)).view(size, size, -1)


class CompiledWalker:
    """Its states are views of one table, which it changes in place."""

    def __init__(self, code: Generated, owners: Tensor) -> None:
        self._code, self._owners, self._objective = code, owners, code.objective
        model = code.objective.model
        self._layout = len(model.start), model.is_bounded
        self._rows: Tensor | None = None

    def evaluate(self, point: Tensor, rows: Tensor, with_fisher: bool) -> Trial:
        owners = self._owners.index_select(0, rows)
        bordered = self._code.bordered(point, owners)
        return trial_of(bordered, point, self._objective.precision_of(owners))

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
        flat, sums = recording.flat_rules(rules), self._code.sums
        addresses = self._code.step.address, flat.data_ptr(), self._table.data_ptr()
        counts = len(self._table), sums.terms.results, len(iterations)
        sums.run(_walk(), self._padded, len(rows) * len(iterations), *addresses, *counts)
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
        self._rows, self._padded = rows, padded(owners)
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


def _terms(objective: Objective, program: Program, fields: dict[str, Tensor]) -> Terms:
    likelihood, start = objective.likelihood or objective.model.likelihood, objective.model.start
    shapes = ((name, field.shape[2:]) for name, field in fields.items())
    key = type(likelihood), _fingerprint(likelihood, objective.data), *shapes
    known = _KNOWN.setdefault(program, {})
    if key not in known:
        # Away from any start, so that the check shows a value that NumPy made pass for a constant.
        theta = objective.model.scatter(torch.full_like(start, 0.013))
        terms = recording.record_terms(program, likelihood, objective.data, theta)
        known[key] = Terms.of(terms, len(start), fields.values())
    return known[key]


def _fingerprint(likelihood: Likelihood, data: Observations) -> str | bytes:
    """A user's likelihood may read anything, so it is known by what it computes."""
    if type(likelihood).__module__.startswith("torchal."):
        return repr(vars(likelihood))
    with torch.inference_mode(False):
        fields = {k: v[:1, :1].clone() for k, v in recording.data_fields(data).items()}
        row, outputs = Observations(**fields), fields["y"].clone()
        with branchless(), Operations(repr(likelihood), [outputs, *fields.values()]) as operations:
            row.loss(likelihood, outputs)
            row.slope(likelihood, outputs)
            row.factors(likelihood, outputs, outputs[..., None])
    return operations.digest


@cache
def _walk() -> Kernel:
    return compiled(kernels.walk_source())


@cache
def _places(size: int) -> Tensor:
    return torch.tensor(recording.places(size), device="cpu")
