"""Each row's gradient of a large network, in the dtype of its checked copy.

Where a weight serves only in linear layers, convolutions or embeddings, a row's gradient is a sum
of outer products. A short sum is handed over as its factors, and a long one is formed. If that
covers every unknown, one plain pass serves a chunk of rows. Any other parameter is repeated once
per row under `vmap`, as a view, so that one backward pass keeps the rows apart.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.func import vmap

from torchal.models.derivatives.backends import Derivatives, reason_for
from torchal.models.derivatives.batch import Batch, Inputs, row_shapes, tensors_in
from torchal.models.derivatives.probe import Probe, close, require_agreement, trial
from torchal.models.derivatives.torch_compat import write_count
from torchal.pool.layers import AssumePadding, Outer, Taps, Use

Gradients: TypeAlias = list[tuple[str, Tensor | Outer]]
"""Terms that add up to each named parameter's gradients. A tensor is (n, *parameter.shape)."""

Weigh: TypeAlias = Callable[[Tensor, Inputs], Tensor]
"""Maps outputs, (n, ...), and their rows to the r combinations to differentiate, (n, r, ...)."""

_WIDEST_INPUT = 3.0
"""An input with a larger sd counts as if it had this one, or its unit alone would rule a sketch."""


class Network:
    """Each row's gradients, from the checked copy that `probe` was taken of.

    `term_cost` is how many entries of a gradient cost as much to use as one outer product.
    """

    def __init__(self, probe: Probe, term_cost: int) -> None:
        self.snapshot, self._term_cost = probe.snapshot, term_cost
        self.parameters = self.snapshot.trainable
        self._tapped: dict[int, str] = {}
        self._factored: set[str] = set()
        self._surveyed: dict[str, list[Tensor]] = defaultdict(list)
        self._standards: dict[str | None, tuple[Tensor, Tensor]] = {}
        self._trials: dict[object, Taps] = {}
        reasons = []
        for way in ("layers", "vmap"):
            try:
                with trial():
                    self._prepare(way, probe.rows)
            except Exception as error:  # whatever it is, the module ran without taps and vmap
                reasons.append(reason_for(error))
            else:
                reason = "".join(f"one plain pass cannot serve: {each}" for each in reasons)
                self.derivatives = Derivatives(way, reason)
                return
        self.derivatives = Derivatives("loop", f"vmap cannot run the module: {reasons[-1]}")
        self._way, self._tapped, self._factored, self._trials = "loop", {}, set(), {}

    def numbers_per_row(self, rows: Inputs) -> int:
        """About how many numbers each row of this shape keeps alive."""
        taps = self._trial(rows[:1])
        return taps.activations + 8 * taps.largest + sum(
            self._term_cost * taps.terms[name] // 4 if name in self._factored else value.numel()
            for name, value in self.parameters.items()
        )  # fmt: skip

    def gradients(self, rows: Inputs, weigh: Weigh) -> Iterator[Gradients]:
        """The gradients of each combination of the outputs in turn."""
        rows = self.snapshot.checked(rows)
        if self._way != "loop":
            return self._together(rows, weigh)
        by_row = zip(*(self._single(row, weigh) for row in rows.split(1)), strict=True)
        return (list(zip(self.parameters, map(_stack, *each), strict=True)) for each in by_row)

    def survey(self, rows: Inputs) -> Tensor:
        """The outputs alone. The inputs of the first layers that count are kept to standardise."""
        outputs = self._run(taps := Taps(self._tapped), self.snapshot.checked(rows), {})
        for use in taps.uses:
            is_first = not use.argument.requires_grad and use.argument.shape[:-1] == (len(rows),)
            if is_first and use.weight and use.bias:
                self._surveyed[use.weight].append(use.argument)
        return outputs.detach()

    def standardise(self) -> None:
        """From now on, measure those inputs from their mean.

        With a bias beside it, a weight on x is the same model as a weight on x less its mean. Only
        in the second form does a prior on each weight ignore where the inputs' zero lies.
        """
        for name, arguments in self._surveyed.items():
            inputs = torch.cat(arguments)
            sd, mean = torch.std_mean(inputs.double().nan_to_num(0, 0, 0), 0, correction=0)
            self._standards[name] = mean.to(inputs), (sd / _WIDEST_INPUT).clamp(min=1).to(inputs)

    def _together(self, rows: Inputs, weigh: Weigh) -> Iterator[Gradients]:
        count = len(rows)
        dense = {
            n: _repeat(p, count) for n, p in self.parameters.items() if id(p) not in self._tapped
        }
        if self._way == "layers":
            outputs = self._run(taps := Taps(self._tapped), rows, {})
            uses = taps.uses
            shifts, arguments = [use.shift for use in uses], [use.argument for use in uses]
        else:
            tensors = self._without_stray_texts(rows)
            uses = self._trial(tensors[:1]).uses
            shifts = [_repeat(use.shift, count) for use in uses]
            outputs, arguments = vmap(self._of_row)(dense, shifts, tensors)
        for slopes in _backward(outputs, rows, [*dense.values(), *shifts], weigh):
            yield [
                *zip(dense, slopes, strict=False),
                *self._terms(uses, arguments, slopes[len(dense) :], count),
            ]

    def _without_stray_texts(self, rows: Inputs) -> Inputs:
        """`vmap` takes no text, such as the column that a tokenised data set still has.

        If the forward does use one that it does not name, the check against plain autograd fails.
        """
        if not isinstance(rows, Batch) or not rows.by_name or not tensors_in(rows):
            return rows
        named = inspect.signature(self.snapshot.module.forward).parameters
        parts = {k: v for k, v in rows.parts.items() if isinstance(v, Tensor) or k in named}
        return Batch(parts, by_name=True)

    def _of_row(self, dense: dict[str, Tensor], shifts: list[Tensor], row: Inputs) -> Any:
        outputs = self._run(taps := Taps(self._tapped, shifts), row[None], dense)
        return outputs[0], [use.argument for use in taps.uses]

    def _run(self, taps: Taps, rows: Inputs, values: dict[str, Tensor]) -> Tensor:
        module = self.snapshot.holding(values)
        if self._way != "vmap":
            with taps:
                return self.snapshot.run(module, rows)
        mask = rows.parts.get("attention_mask") if isinstance(rows, Batch) else None
        with (
            taps,
            self.snapshot.batchable(),
            nullcontext() if mask is None else AssumePadding(mask),
        ):
            return self.snapshot.run(module, rows)

    def _terms(
        self, uses: list[Use], arguments: list[Tensor], slopes: Sequence[Tensor], count: int
    ) -> Iterator[tuple[str, Tensor | Outer]]:
        # A weight's uses of one kind, such as the steps of a recurrence, make one sum.
        sums: dict[tuple[str, torch.dtype], list[Outer]] = defaultdict(list)
        for use, argument, slope in zip(uses, arguments, slopes, strict=True):
            if len(slope) % count:
                raise ArithmeticError("a layer's first axis is not the rows")
            argument, slope = (
                part.unflatten(0, (count, -1)) for part in (argument.detach(), slope)
            )
            if use.weight in self._standards:
                mean, scale = self._standards[use.weight]
                argument = (argument - mean).div_(scale)
            outer = use.outer(argument, slope)
            if use.weight:
                sums[use.weight, argument.dtype].append(outer)
            if use.bias:
                yield use.bias, outer.left[:, 0] if outer.left.shape[1] == 1 else outer.left.sum(1)
        for (name, _), parts in sums.items():
            sides = (torch.cat(s, 1) if len(s) > 1 else s[0] for s in zip(*parts, strict=True))
            outer = Outer(*sides)
            yield (
                name,
                outer if name in self._factored else outer.formed(self.parameters[name].shape),
            )

    def _single(self, row: Inputs, weigh: Weigh) -> list[Sequence[Tensor]]:
        """One row's gradients by plain autograd, which handles whatever `vmap` cannot."""
        outputs = self.snapshot.run(self.snapshot.module, row)
        return list(_backward(outputs, row, list(self.parameters.values()), weigh))

    def _trial(self, row: Inputs) -> Taps:
        if (shapes := row_shapes(row)) not in self._trials:
            self._run(taps := Taps(self._tapped), row, {})
            taps.uses = [use._replace(argument=use.shift) for use in taps.uses]  # frees the graph
            self._trials[shapes] = taps
        return self._trials[shapes]

    def _prepare(self, way: str, rows: Inputs) -> None:
        """Take this way, and raise unless it finds every gradient that plain autograd finds."""
        self._way, self._trials = way, {}
        self._choose_taps(rows[:1])
        if way == "layers":
            for name, value in self.parameters.items():
                if id(value) not in self._tapped:
                    raise NotImplementedError(f"{name} is not only a layer's weight or bias")
        # In both orders, which a forward that sorts its rows cannot both keep.
        for order in [0, 1, -2, -1], [-1, -2, 1, 0]:
            self._require_agreement(rows[[place % len(rows) for place in order]])

    def _choose_taps(self, row: Inputs) -> None:
        """Find the unknowns that have no other use, and those that are cheaper left in factors."""
        leaves = list(self.parameters.values())
        names = {id(value): name for name, value in self.parameters.items()}
        total = self._run(taps := Taps(names), row, {}).sum()
        leaks: Sequence[Tensor | None] = [None] * len(leaves)
        if total.requires_grad:
            leaks = torch.autograd.grad(total, leaves, allow_unused=True)
        overwritten = {use.weight for use in taps.uses if write_count(use.argument) != use.version}
        self._tapped = {
            key: name
            for (key, name), leak in zip(names.items(), leaks, strict=True)
            if leak is None and taps.terms[name] and name not in overwritten
        }
        self._factored = {
            name
            for name in self._tapped.values()
            if self.parameters[name].ndim > 1
            and (taps.terms[name] - 1) * self._term_cost < self.parameters[name].numel()
        }

    def _require_agreement(self, rows: Inputs) -> None:
        def weigh(outputs: Tensor, _: Inputs) -> Tensor:
            weights = torch.linspace(1, 2, outputs[0].numel(), device=outputs.device)
            return weights.view_as(outputs[0]).expand_as(outputs)[:, None]

        (terms,) = self._together(rows, weigh)
        ours = flat_gradients([(n, _last_row(term)) for n, term in terms], self.parameters)[0]
        theirs = torch.cat([slope.flatten() for slope in self._single(rows[-1:], weigh)[0]])
        # A GPU may multiply float32 as TF32, which has the digits of float16.
        dtypes = {torch.float16, *(value.dtype for value in self.snapshot.module.parameters())}
        coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        require_agreement(close(ours, theirs, axis=0, tolerance=8 * coarsest))


def flat_gradients(gradients: Gradients, parameters: Mapping[str, Tensor]) -> Tensor:
    """(n, P), with every term formed."""
    totals: dict[str, Tensor] = {}
    for name, term in gradients:
        term = term.formed(parameters[name].shape) if isinstance(term, Outer) else term
        term = term.reshape(len(term), -1)
        totals[name] = totals[name] + term if name in totals else term
    return torch.cat([totals[name] for name in parameters], 1)


def _last_row(term: Tensor | Outer) -> Tensor | Outer:
    return Outer(term.left[-1:], term.right[-1:]) if isinstance(term, Outer) else term[-1:]


def _backward(
    outputs: Tensor, rows: Inputs, leaves: list[Tensor], weigh: Weigh
) -> Iterator[Sequence[Tensor]]:
    for weights in weigh(outputs.detach(), rows).to(outputs.dtype).unbind(1):
        if not outputs.requires_grad:
            yield [torch.zeros_like(leaf) for leaf in leaves]
            continue
        # A scalar, since torch imports SymPy to check the shape of any other.
        total = (outputs * weights).sum()
        slopes = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
        yield [slope.to_dense() for slope in slopes]


def _stack(*slopes: Tensor) -> Tensor:
    return torch.stack(slopes)


def _repeat(value: Tensor, count: int) -> Tensor:
    return value.detach().expand(count, *value.shape).requires_grad_()
