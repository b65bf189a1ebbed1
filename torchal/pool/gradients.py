"""Each row's gradient of a large network, in the network's own dtype.

Where a weight serves only in linear layers, convolutions or embeddings, a row's gradient is a sum
of outer products. A short sum is handed over as its factors, and a long one is formed. Any other
parameter is repeated once per row, as a view, so that one backward pass keeps the rows apart.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.func import vmap

from torchal.models.derivatives.backends import Derivatives, reason_for
from torchal.models.derivatives.probe import Probe, close, require_agreement
from torchal.models.derivatives.torch_compat import write_count
from torchal.pool.layers import Outer, Taps

Gradients: TypeAlias = list[tuple[str, Tensor | Outer]]
"""Terms that add up to each named parameter's gradients. A tensor is (n, *parameter.shape)."""

Weigh: TypeAlias = Callable[[Tensor], Tensor]
"""Maps outputs, (n, c), to the r combinations of them to differentiate, (n, r, c)."""


class Network:
    """Each row's gradients, from the checked copy that `probe` was taken of.

    `term_cost` is how many entries of a gradient cost as much to use as one outer product.
    """

    def __init__(self, probe: Probe, term_cost: int) -> None:
        self.snapshot, self._term_cost = probe.snapshot, term_cost
        self.parameters = self.snapshot.trainable
        self._tapped: dict[int, str] = {}
        self._factored: set[str] = set()
        self._trials: dict[torch.Size, Taps] = {}
        self.derivatives = Derivatives("vmap")
        try:
            self._choose_taps(probe.rows[:1])
            self._require_agreement(probe.rows[:2])
        except Exception as error:  # whatever it is, the module ran without taps and vmap
            reason = f"vmap cannot run the module: {reason_for(error)}"
            self.derivatives = Derivatives("loop", reason)
            self._tapped, self._factored, self._trials = {}, set(), {}

    def numbers_per_row(self, rows: Tensor) -> int:
        """About how many numbers each row of this shape keeps alive."""
        taps = self._trial(rows[:1])
        return taps.activations + sum(
            self._term_cost * taps.terms[name] // 4 if name in self._factored else value.numel()
            for name, value in self.parameters.items()
        )

    def gradients(self, rows: Tensor, weigh: Weigh) -> Iterator[Gradients]:
        """The gradients of each combination of the outputs in turn."""
        rows = self.snapshot.checked(rows)
        if self.derivatives.way == "vmap":
            return self._mapped(rows, weigh)
        by_row = zip(*(self._single(row, weigh) for row in rows.split(1)), strict=True)
        return (list(zip(self.parameters, map(_stack, *each), strict=True)) for each in by_row)

    def _mapped(self, rows: Tensor, weigh: Weigh) -> Iterator[Gradients]:
        count, uses = len(rows), self._trial(rows[:1]).uses
        dense = {
            n: _repeat(p, count) for n, p in self.parameters.items() if id(p) not in self._tapped
        }
        shifts = [_repeat(use.zero, count) for use in uses]

        def call(dense: dict[str, Tensor], shifts: list[Tensor], row: Tensor) -> Any:
            taps = Taps(self._tapped, shifts)
            outputs = self._run(taps, row[None], dense)
            return outputs[0], [use.argument for use in taps.uses]

        outputs, arguments = vmap(call)(dense, shifts, rows)
        for slopes in _backward(outputs, [*dense.values(), *shifts], weigh):
            # A weight's uses of one kind, such as the steps of a recurrence, make one sum.
            sums: dict[tuple[str, torch.dtype], list[Outer]] = defaultdict(list)
            for use, argument, slope in zip(uses, arguments, slopes[len(dense) :], strict=True):
                sums[use.name, argument.dtype].append(use.outer(argument.detach(), slope))
            yield [
                *zip(dense, slopes, strict=False),
                *((name, self._term(name, parts)) for (name, _), parts in sums.items()),
            ]

    def _run(self, taps: Taps, rows: Tensor, values: dict[str, Tensor]) -> Tensor:
        module = self.snapshot.holding(values)
        with taps, self.snapshot.batchable():
            return self.snapshot.run(module, rows)

    def _term(self, name: str, parts: list[Outer]) -> Tensor | Outer:
        outer = (
            parts[0]
            if len(parts) == 1
            else Outer(*(torch.cat(s, 1) for s in zip(*parts, strict=True)))
        )
        return outer if name in self._factored else outer.formed(self.parameters[name].shape)

    def _single(self, row: Tensor, weigh: Weigh) -> list[Sequence[Tensor]]:
        """One row's gradients by plain autograd, which handles whatever `vmap` cannot."""
        outputs = self.snapshot.run(self.snapshot.module, row)
        return list(_backward(outputs, list(self.parameters.values()), weigh))

    @torch.no_grad()
    def _trial(self, row: Tensor) -> Taps:
        if row.shape not in self._trials:
            self._run(taps := Taps(self._tapped), row, {})
            self._trials[row.shape] = taps
        return self._trials[row.shape]

    def _choose_taps(self, row: Tensor) -> None:
        """Find the weights that have no other use, and those that are cheaper left in factors."""
        leaves = list(self.parameters.values())
        names = {id(value): name for name, value in self.parameters.items()}
        total = self._run(taps := Taps(names), row, {}).sum()
        leaks: Sequence[Tensor | None] = [None] * len(leaves)
        if total.requires_grad:
            leaks = torch.autograd.grad(total, leaves, allow_unused=True)
        overwritten = {use.name for use in taps.uses if write_count(use.argument) != use.version}
        self._tapped = {
            key: name
            for (key, name), leak in zip(names.items(), leaks, strict=True)
            if leak is None and taps.terms[name] and name not in overwritten
        }
        self._factored = {
            name
            for name in self._tapped.values()
            if (taps.terms[name] - 1) * self._term_cost < self.parameters[name].numel()
        }

    def _require_agreement(self, rows: Tensor) -> None:
        """Raise unless `vmap` finds every gradient that plain autograd finds."""

        def weigh(outputs: Tensor) -> Tensor:
            weights = torch.arange(1, outputs.shape[1] + 1, device=outputs.device)
            return weights.expand(len(outputs), 1, -1)

        (terms,) = self._mapped(rows, weigh)
        found = {name: torch.zeros_like(value) for name, value in self.parameters.items()}
        for name, term in terms:
            if isinstance(term, Outer):
                term = Outer(term.left[-1:], term.right[-1:]).formed(found[name].shape)
            found[name] += term[-1]
        (expected,) = self._single(rows[-1:], weigh)
        ours, theirs = (torch.cat([s.flatten() for s in e]) for e in (found.values(), expected))
        # A GPU may multiply float32 as TF32, which has the digits of float16.
        coarsest = max(torch.finfo(each.dtype).eps for each in (*expected, ours.half()))
        require_agreement(close(ours, theirs, axis=0, tolerance=8 * coarsest))


def _backward(outputs: Tensor, leaves: list[Tensor], weigh: Weigh) -> Iterator[Sequence[Tensor]]:
    for weights in weigh(outputs.detach()).to(outputs.dtype).unbind(1):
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
