"""Each row's gradient of a large network, in the network's own dtype.

Where a weight is only multiplied by inputs (`linear`) or indexed by them (`embedding`), a row's
gradient is a short sum of outer products, and is handed over as their factors. Any other parameter
is repeated once per row, as a view, so that one backward pass keeps the rows' gradients apart.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchal.models.copies import deep_copy, shallow_copy
from torchal.models.snapshot import count_outputs
from torchal.pool.taps import Outer, Taps, Use

Gradients: TypeAlias = list[tuple[str, Tensor | Outer]]
"""Terms that add up to each named parameter's gradients. A tensor is (n, *parameter.shape)."""

Weigh: TypeAlias = Callable[[Tensor], Tensor]
"""Maps outputs, (n, c), to the r combinations of them to differentiate, (n, r, c)."""


class Network:
    """An eval-mode copy of a module, for inputs like `probe`, in which `names` are the unknowns.

    `term_cost` is how many entries of a gradient cost as much to use as one outer product.
    """

    def __init__(
        self, module: nn.Module, names: Collection[str], probe: Tensor, term_cost: int
    ) -> None:
        copies = {id(buffer): buffer.clone() for buffer in module.buffers()}
        for name, value in module.named_parameters():
            copies[id(value)] = nn.Parameter(value.detach().clone(), name in names)
        self._module = deep_copy(module, copies).eval()
        for part in self._module.modules():
            if isinstance(part, nn.RNNBase):
                part.train().dropout = 0.0  # cuDNN differentiates only in training mode
        self.parameters = {name: self._module.get_parameter(name) for name in names}
        self._input_dtypes: dict[torch.dtype, torch.dtype] = {}
        self._uses: dict[torch.Size, list[Use]] = {}
        outputs = self.try_out(probe)
        self.output_count = outputs.shape[1]
        self._require_independent_rows(probe := self._as_input(probe), outputs)
        try:
            self._factored = self._choose_factored(probe[:1], term_cost)
            self._batched = self._vmap_agrees(probe[:2])
        except Exception:  # whatever it is, the module ran without taps and vmap
            self._batched = False
        if not self._batched:
            self._factored = {}
        taps = self._trial(probe[:1])
        dense = sum(parameter.numel() for parameter in self._dense.values())
        self.numbers_per_row = taps.activations + dense + term_cost * taps.terms.total() // 4

    def gradients(self, rows: Tensor, weigh: Weigh) -> Iterator[Gradients]:
        """The gradients of each combination of the outputs in turn."""
        rows = self._as_input(rows)
        if self._batched:
            return self._mapped(rows, weigh)
        by_row = zip(*(self._single(row, weigh) for row in rows.split(1)), strict=True)
        return (list(zip(self._dense, map(_stack, *each), strict=True)) for each in by_row)

    @property
    def _dense(self) -> dict[str, Tensor]:
        return {n: p for n, p in self.parameters.items() if id(p) not in self._factored}

    def _as_input(self, rows: Tensor) -> Tensor:
        if rows.dtype not in self._input_dtypes:
            self.try_out(rows[:2])
        converted = rows.to(self._input_dtypes[rows.dtype], copy=True)  # a forward may write to it
        if not converted.is_floating_point() and (cut := converted != rows).any():
            raise ValueError(
                f"{type(self._module).__name__} takes whole numbers, but an input is "
                f"{rows[cut][0]:g}; correct it, or leave its row out."
            )
        return converted

    def _mapped(self, rows: Tensor, weigh: Weigh) -> Iterator[Gradients]:
        if rows.shape[1:] not in self._uses:
            self._uses[rows.shape[1:]] = self._trial(rows[:1]).uses
        count, uses = len(rows), self._uses[rows.shape[1:]]
        dense = {name: _repeat(value, count) for name, value in self._dense.items()}
        shifts = [_repeat(use.zero, count) for use in uses]

        def call(dense: dict[str, Tensor], shifts: list[Tensor], row: Tensor) -> Any:
            replacements = {id(self.parameters[name]): value for name, value in dense.items()}
            with Taps(self._factored, shifts) as taps:
                outputs = shallow_copy(self._module, replacements)(row[None])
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
        outputs = self._module(row.clone()).reshape(1, -1)
        return list(_backward(outputs, list(self._dense.values()), weigh))

    @torch.no_grad()
    def _trial(self, row: Tensor) -> Taps:
        with Taps(self._factored) as taps:
            self._module(row.clone())
        return taps

    def _choose_factored(self, row: Tensor, term_cost: int) -> dict[int, str]:
        """The weights, by id, that have no other use and are cheaper to leave in factors."""
        leaves = list(self.parameters.values())
        names = {id(value): name for name, value in self.parameters.items()}
        with Taps(names) as taps:
            total = self._module(row.clone()).sum()
        leaks: Sequence[Tensor | None] = [None] * len(leaves)
        if total.requires_grad:
            leaks = torch.autograd.grad(total, leaves, allow_unused=True)
        return {
            id(value): name
            for (name, value), leak in zip(self.parameters.items(), leaks, strict=True)
            if leak is None and 0 <= (taps.terms[name] - 1) * term_cost < value.numel()
        }

    def _vmap_agrees(self, rows: Tensor) -> bool:
        """Whether `vmap` finds every gradient that plain autograd finds."""

        def weigh(outputs: Tensor) -> Tensor:
            weights = torch.arange(1, outputs.shape[1] + 1, device=outputs.device)
            return weights.expand(len(outputs), 1, -1)

        (terms,) = self._mapped(rows.clone(), weigh)
        (expected,) = self._single(rows[-1:], weigh)
        found = [term[-1] for _, term in terms if isinstance(term, Tensor)]
        return not found or _close(
            *(torch.cat([t.flatten() for t in each]) for each in (found, expected))
        )

    def try_out(self, probe: Tensor) -> Tensor:
        """Find the dtype in which the module takes such rows, and give its outputs, (n, c)."""
        own = next(iter(self.parameters.values())).dtype
        whole = [torch.long] if probe.long().to(probe.dtype).equal(probe) else []
        name, errors = type(self._module).__name__, []
        for dtype in [own, *whole] if probe.is_floating_point() else [probe.dtype, own, *whole]:
            try:
                outputs = self._module(probe.to(dtype, copy=True))
            except (RuntimeError, IndexError) as error:
                errors.append(error)
                continue
            count = count_outputs(name, outputs, probe)
            self._input_dtypes[probe.dtype] = dtype
            return outputs.detach().reshape(len(probe), count)
        raise ValueError(
            f"{name} failed on inputs of shape {tuple(probe.shape)}: {errors[0]}. Give rows of the "
            "shape that the module takes."
        ) from errors[0]

    def _require_independent_rows(self, probe: Tensor, outputs: Tensor) -> None:
        alone = torch.stack([self._module(row.clone()).flatten() for row in probe.split(1)])
        if not _close(alone, outputs):
            raise ValueError(
                f"{type(self._module).__name__} gives a row a different output alone than in a "
                "batch; in eval mode its forward must be deterministic and keep the rows apart."
            )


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


def _close(found: Tensor, expected: Tensor) -> bool:
    """Equal but for rounding, which is coarse in half precision and TF32. NaN is reported later."""
    tolerance = max(8 * torch.finfo(found.dtype).eps, 1e-2 if found.is_cuda else 1e-4)
    return not (found - expected).abs().max() > tolerance * expected.abs().max()
