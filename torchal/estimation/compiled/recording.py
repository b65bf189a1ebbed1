"""The objective's terms for one row, and the optimiser's step for one problem, as programs."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchal.estimation.observations import Observations
from torchal.estimation.solve.objective import trial_of
from torchal.models.derivatives.unroll import Program, record
from torchal.models.likelihoods import Likelihood
from torchal.numerics.branches import branchless
from torchal.numerics.optimiser.curvature import Limits
from torchal.numerics.optimiser.fisher import Gram
from torchal.numerics.optimiser.step import Rules, State, step
from torchal.numerics.streams import Streams

Layout = dict[str, tuple[int, ...]]

_MOST_SCALARS = 50_000

_NUMBERS = (
    *("value", "damping", "growth", "tried_undamped", "least_floor", "iterations"),
    *("promised", "length", "floor", "negligible"),
)
_VECTORS = ("point", "gradient", "diagonal", "scale", "size", "bend", "pivots")
_MASKS = ("tried_undamped", "negligible", "free", "shy")


def layout(parameters: int, is_bounded: bool) -> Layout:
    """One problem's shape in each field of the table that holds a `State`, in their order."""
    vectors = (*_VECTORS, "free", "shy") if is_bounded else _VECTORS
    return {
        "status": (),
        "target": (parameters,),
        **dict.fromkeys(_NUMBERS, ()),
        **dict.fromkeys(vectors, (parameters,)),
        "fisher": (parameters, parameters),
        "precision": (parameters,),
    }


def views(shapes: Layout, table: Tensor) -> dict[str, Tensor]:
    parts = table.split_with_sizes([math.prod(shape) for shape in shapes.values()])
    return {
        name: part if len(shape) == 1 else part.view(*shape, -1)
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


def state_of(fields: dict[str, Tensor]) -> State:
    given: dict[str, Any] = fields | {"fisher": Gram(fields["fisher"]), "pairs": ()}
    return State._make(map(given.get, State._fields))


def fields_of(state: State) -> dict[str, Any]:
    assert isinstance(state.fisher, Gram)
    return state._asdict() | {"fisher": state.fisher.matrix}


def flat_rules(rules: Rules) -> Tensor:
    by_size = rules.tolerance.new_zeros(()) if rules.by_size is None else rules.by_size
    numbers = torch.stack([*rules[:4], by_size.double()])
    return numbers if rules.box is None else torch.cat([numbers, torch.cat(rules.box)[:, 0]])


def triangle(size: int) -> list[tuple[int, int]]:
    """The entries of a symmetric matrix that are summed, in their order."""
    return [(row, column) for row in range(size) for column in range(row, size)]


def places(size: int) -> list[int]:
    """Where each entry of a symmetric matrix is among those."""
    numbers = {pair: number for number, pair in enumerate(triangle(size))}
    return [numbers[min(i, j), max(i, j)] for i in range(size) for j in range(size)]


def flat_step(shapes: Layout, table: Tensor, sums: Tensor, numbers: Tensor) -> Tensor:
    """`step`, given a `table` of states, the data's `sums` at their targets, and flat rules."""
    fields = views(shapes, table)
    fields |= {name: fields[name] != 0 for name in _MASKS if name in fields}
    size, entries, box = len(fields["point"]) + 1, sums.unbind(), None
    bordered = torch.stack([entries[place] for place in places(size)]).view(size, size, -1)
    if "free" in fields:
        lower, upper, positive = numbers[5:].view(3, -1, 1)
        box = Limits(lower, upper, positive != 0)
    trial = trial_of(bordered, fields["target"], fields["precision"])
    with branchless():
        rules = Rules(*numbers[:4])._replace(box=box, by_size=numbers[4] != 0)
        state = step(state_of(fields), trial, rules)
    fields |= fields_of(state)
    return torch.cat([fields[name].double().reshape(-1, table.shape[1]) for name in shapes])


def record_step(shapes: Layout, *examples: Tensor) -> Program:
    inputs = (example.clone(memory_format=torch.contiguous_format) for example in examples)
    return record(partial(flat_step, shapes), *inputs, most=_MOST_SCALARS)


def examples(shapes: Layout, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Well-conditioned arguments for `flat_step`, whose trials are better and worse by turns."""
    (size,), streams = shapes["point"], Streams(0, range(1), torch.device("cpu"))
    fields = {name: streams.uniform(name, *shape, count)[0] + 1 for name, shape in shapes.items()}
    factors = streams.normal("factors", 2, count, 4 * size + 4, size + 1)[0]
    before, after = (factors.mT @ factors).permute(0, 2, 3, 1)
    fields |= {"fisher": before[:-1, :-1], "value": after[-1, -1] / 2 + 5 * size * fields["value"]}
    fields |= {name: 0 * fields[name] for name in ("status", "bend", *_MASKS) if name in fields}
    fields["value"][::2] = 0.0
    rules = Rules(*factors.new_tensor([1e-12, 1000, 1e-11, 0.1]))
    if "free" in fields:
        fields["free"] += 1
        ones = factors.new_ones(size, 1)
        rules = rules._replace(box=Limits(ones, 2 * ones, ones > 0))
    sums = torch.stack([after[pair] for pair in triangle(size + 1)])
    return (
        torch.cat([field.reshape(-1, count) for field in fields.values()]),
        sums,
        flat_rules(rules),
    )


def data_fields(data: Observations) -> dict[str, Tensor]:
    """What the objective reads of the data. Each is (R, n, ...)."""
    names = "x", "y", "weights", "precision", "noise_scale", "censored"
    return {name: field for name in names if (field := getattr(data, name)) is not None}


def record_terms(
    module: Program, likelihood: Likelihood, data: Observations, theta: Tensor
) -> Program:
    """From `theta`, (P,), whether a row counts and its numbers, to its part of [F g; g' 2v]."""
    fields, count = data_fields(data), data.y.shape[2]

    def terms(theta: Tensor, counts: Tensor, *inputs: Tensor) -> Tensor:
        row = Observations(**dict(zip(fields, inputs, strict=True)))
        results = torch.stack(module([*theta, *row.x.flatten()]))
        outputs, jacobian = results[:count].view(1, 1, -1), results[count:].view(1, 1, count, -1)
        loss = row.scaled(row.loss(likelihood, outputs))
        slope = row.scaled(row.slope(likelihood, outputs))
        factors = row.factors(likelihood, outputs, jacobian)
        loss, slope, factors, jacobian = (
            part.where(counts, 0.0)[0, 0] for part in (loss, slope, factors, jacobian)
        )
        last = torch.cat([(slope[:, None] * jacobian).sum(0), 2.0 * loss.sum(0, keepdim=True)])
        rows = torch.cat([factors.T @ factors, last[:-1, None]], 1)
        return torch.cat([*(row[place:] for place, row in enumerate(rows)), last[-1:]])

    return record_row(terms, theta, fields.values())


@torch.inference_mode(False)
def record_row(terms: Callable[..., Tensor], point: Tensor, fields: Iterable[Tensor]) -> Program:
    """`terms` takes a `point`, whether a row counts, and that row of each field, as (1, 1, ...)."""
    rows = [field[:1, :1].double().clone() for field in fields]
    counts = torch.ones((), dtype=torch.bool, device=point.device)
    with branchless(), _Elementwise():
        return record(terms, point.clone(), counts, *rows, most=_MOST_SCALARS)


class _Elementwise(TorchFunctionMode):
    """torch's own log-sigmoid has a second result, for its backward pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.logsigmoid:
            return args[0].clamp(max=0.0) - (-args[0].abs()).exp().log1p()
        return func(*args, **(kwargs or {}))
