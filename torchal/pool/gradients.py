"""Each row's gradient of a large network, in the network's own dtype.

Where a weight is only multiplied by inputs (`linear`) or indexed by them (`embedding`), a row's
gradient is a short sum of outer products, and is handed over as their factors. Any other parameter
is repeated once per row, as a view, so that one backward pass keeps the rows' gradients apart.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchal.models.copies import deep_copy, shallow_copy
from torchal.pool.replica import Replica, close
from torchal.pool.taps import Outer, Taps

Gradients: TypeAlias = list[tuple[str, Tensor | Outer]]
"""Terms that add up to each named parameter's gradients. A tensor is (n, *parameter.shape)."""

Weigh: TypeAlias = Callable[[Tensor], Tensor]
"""Maps outputs, (n, c), to the r combinations of them to differentiate, (n, r, c)."""


class Network(Replica):
    """A replica that gives each row's gradients.

    `term_cost` is how many entries of a gradient cost as much to use as one outer product.
    """

    def __init__(
        self, module: nn.Module, names: Collection[str], probe: Tensor, term_cost: int
    ) -> None:
        super().__init__(module, names, probe)
        self._term_cost = term_cost
        self._factored: dict[int, str] = {}
        self._trials: dict[torch.Size, Taps] = {}
        self._batched = self._prepare_vmap(self.as_input(probe[:2]))
        if not self._batched:
            self._factored, self._trials = {}, {}

    def numbers_per_row(self, rows: Tensor) -> int:
        """About how many numbers each row of this shape keeps alive."""
        taps = self._trial(self.as_input(rows[:1]))
        dense = sum(parameter.numel() for parameter in self._dense.values())
        return taps.activations + dense + self._term_cost * taps.terms.total() // 4

    def gradients(self, rows: Tensor, weigh: Weigh) -> Iterator[Gradients]:
        """The gradients of each combination of the outputs in turn."""
        rows = self.as_input(rows)
        if self._batched:
            return self._mapped(rows, weigh)
        by_row = zip(*(self._single(row, weigh) for row in rows.split(1)), strict=True)
        return (list(zip(self._dense, map(_stack, *each), strict=True)) for each in by_row)

    @property
    def _dense(self) -> dict[str, Tensor]:
        return {n: p for n, p in self.parameters.items() if id(p) not in self._factored}

    def _mapped(self, rows: Tensor, weigh: Weigh) -> Iterator[Gradients]:
        count, uses = len(rows), self._trial(rows[:1]).uses
        dense = {name: _repeat(value, count) for name, value in self._dense.items()}
        shifts = [_repeat(use.zero, count) for use in uses]

        def call(dense: dict[str, Tensor], shifts: list[Tensor], row: Tensor) -> Any:
            replacements = {id(self.parameters[name]): value for name, value in dense.items()}
            module = self._copy(self.module, replacements)
            with Taps(self._factored, shifts) as taps:
                outputs = module(row[None])
            return outputs.reshape(-1), [use.argument for use in taps.uses]

        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            outputs, arguments = vmap(call)(dense, shifts, rows)
        for slopes in _backward(outputs, [*dense.values(), *shifts], weigh):
            terms: Gradients = list(zip(dense, slopes, strict=False))
            for use, argument, slope in zip(uses, arguments, slopes[len(dense) :], strict=True):
                terms.append((use.name, use.outer(argument.detach(), slope)))
            yield terms

    def _single(self, row: Tensor, weigh: Weigh) -> list[Sequence[Tensor]]:
        """One row's gradients by plain autograd, which handles whatever `vmap` cannot."""
        outputs = self.module(row.clone()).reshape(1, -1)
        return list(_backward(outputs, list(self._dense.values()), weigh))

    @torch.no_grad()
    def _trial(self, row: Tensor) -> Taps:
        if row.shape not in self._trials:
            with Taps(self._factored) as taps:
                self.module(row.clone())
            self._trials[row.shape] = taps
        return self._trials[row.shape]

    def _prepare_vmap(self, rows: Tensor) -> bool:
        """Find the cheapest kind of copy with which `vmap` is right, if there is one."""
        for self._copy in (shallow_copy, deep_copy):
            with suppress(Exception):  # whatever it is, the module ran without taps and vmap
                self._factored = self._choose_factored(rows[:1])
                if self._vmap_agrees(rows):
                    return True
        return False

    def _choose_factored(self, row: Tensor) -> dict[int, str]:
        """The weights, by id, that have no other use and are cheaper to leave in factors."""
        leaves = list(self.parameters.values())
        names = {id(value): name for name, value in self.parameters.items()}
        with Taps(names) as taps:
            total = self.module(row.clone()).sum()
        leaks: Sequence[Tensor | None] = [None] * len(leaves)
        if total.requires_grad:
            leaks = torch.autograd.grad(total, leaves, allow_unused=True)
        return {
            id(value): name
            for (name, value), leak in zip(self.parameters.items(), leaks, strict=True)
            if leak is None and 0 <= (taps.terms[name] - 1) * self._term_cost < value.numel()
        }

    def _vmap_agrees(self, rows: Tensor) -> bool:
        """Whether `vmap` finds every gradient that plain autograd finds."""

        def weigh(outputs: Tensor) -> Tensor:
            weights = torch.arange(1, outputs.shape[1] + 1, device=outputs.device)
            return weights.expand(len(outputs), 1, -1)

        (terms,) = self._mapped(rows.clone(), weigh)
        found = [term[-1].flatten() for _, term in terms if isinstance(term, Tensor)]
        if not found:
            return True
        (expected,) = self._single(rows[-1:], weigh)
        return close(torch.cat(found), torch.cat([slope.flatten() for slope in expected]))


def _backward(outputs: Tensor, leaves: list[Tensor], weigh: Weigh) -> Iterator[Sequence[Tensor]]:
    for weights in weigh(outputs.detach()).to(outputs.dtype).unbind(1):
        if not outputs.requires_grad:
            yield [torch.zeros_like(leaf) for leaf in leaves]
            continue
        slopes = torch.autograd.grad(
            outputs, leaves, weights, retain_graph=True, materialize_grads=True
        )
        yield [slope.to_dense() for slope in slopes]


def _stack(*slopes: Tensor) -> Tensor:
    return torch.stack(slopes)


def _repeat(value: Tensor, count: int) -> Tensor:
    return value.detach().expand(count, *value.shape).requires_grad_()
