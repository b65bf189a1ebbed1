"""Three ways to evaluate a snapshot over replicates and rows, from the fastest to the most general.

Shapes: `theta` is (R, P) and `x` is (R, n, ...) or (1, n, ...). Outputs are (R, n, c), and
Jacobians (R, n, c, P).
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.func import grad, jacrev, vmap

from torchal.models.derivatives.batch import Inputs, each_tensor
from torchal.models.derivatives.snapshot import Snapshot, gradient, recording
from torchal.models.derivatives.torch_compat import raise_if_out_of_memory
from torchal.models.derivatives.unroll import MAX_SCALARS, Program, unroll

Function: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""(P,) and (n, ...) to (n, c)."""

Pullback: TypeAlias = tuple[Tensor, Callable[[Tensor], Tensor]]
"""The outputs, and the map from v, (R, n, c), to J'v, (R, P)."""

_MAX_COLUMN_PASSES = 64
_Result = TypeVar("_Result")


class Derivatives(NamedTuple):
    """Which way a module's derivatives come, and why no faster way serves."""

    way: Literal["unrolled", "layers", "vmap", "loop"]
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.way}: {self.reason}" if self.reason else self.way


def reason_for(error: Exception) -> str:
    """Why a faster way is given up, in a line. Running out of memory is no reason, and raises."""
    raise_if_out_of_memory(error)
    return str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__


class Evaluator(Protocol):
    def outputs(self, theta: Tensor, x: Tensor) -> Tensor: ...
    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]: ...
    def pullback(self, theta: Tensor, x: Tensor) -> Pullback: ...


class Unrolled:
    """A small module's forward and backward passes, recorded once as elementwise operations."""

    def __init__(self, values: Program, derivatives: Program, output_count: int) -> None:
        self._values, self.derivatives, self._count = values, derivatives, output_count

    @classmethod
    def record(cls, snapshot: Snapshot, row: Tensor) -> Self:
        if len(snapshot.start) * snapshot.output_count > MAX_SCALARS:
            raise NotImplementedError("it is too large")
        # torch.func takes a second to import the compiler, which a typed command should not pay.
        is_typed = getattr(snapshot.module, "is_typed_formula", False)
        programs = unroll(
            snapshot,
            _leaf(snapshot.start) if is_typed else snapshot.start,
            row[None],
            differentiate=_by_autograd if is_typed else _by_jacrev,
        )
        return cls(*programs, snapshot.output_count)

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        return _run(self._values, theta, x).mT

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        results, count = _run(self.derivatives, theta, x).mT, self._count
        outputs, slopes = results.split_with_sizes([count, count * theta.shape[1]], dim=2)
        return outputs, slopes.view(*outputs.shape, -1)

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        outputs, jacobian = self.jacobian(theta, x)
        return outputs, lambda vector: transposed_product(jacobian, vector)


class Mapped:
    """torch.func's `vmap`, over the replicates and, for a Jacobian, over the rows."""

    def __init__(self, snapshot: Snapshot, weights: Tensor | None = None) -> None:
        """With `weights`, (c, 1), the outputs are summed into one."""
        self._snapshot, self._weights = snapshot, weights
        is_single = weights is not None or snapshot.output_count == 1
        # `grad` spares the third vmap that `jacrev` makes over the outputs.
        of_row = grad(self._only_output, has_aux=True) if is_single else _by_jacrev(snapshot)
        self._values, self._derivatives = vmap(self._of_rows), vmap(vmap(of_row, (None, 0)))

    def outputs(self, theta: Tensor, x: Inputs) -> Tensor:
        with self._snapshot.batchable():
            return self._values(theta, _for_each(theta, x))

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        # Under inference_mode, torch 2.11's jacrev silently returns zeros.
        with self._snapshot.batchable(), torch.inference_mode(False):
            theta, x = (part.clone() if part.is_inference() else part for part in (theta, x))
            slopes, outputs = self._derivatives(theta, _for_each(theta, x[:, :, None]))
        return outputs.flatten(2), slopes.reshape(*outputs.shape[:2], -1, theta.shape[1])

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        return _pullback(self.outputs, theta, x)

    def _of_rows(self, theta: Tensor, rows: Inputs) -> Tensor:
        outputs = self._snapshot(theta, rows)
        return outputs if self._weights is None else outputs @ self._weights

    def _only_output(self, theta: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self._of_rows(theta, row)
        return outputs.view(()), outputs


class Looped:
    """Plain autograd, one replicate at a time. It runs anything that trains in PyTorch."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def outputs(self, theta: Tensor, x: Inputs) -> Tensor:
        pairs = zip(theta, _for_each(theta, x), strict=True)
        return torch.stack([self._values(*pair) for pair in pairs])

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(theta, _for_each(theta, x), strict=True)
        outputs, jacobians = zip(*(self._jacobian(*pair) for pair in pairs), strict=True)
        return torch.stack(outputs), torch.stack(jacobians)

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        return _pullback(self.outputs, theta, x)

    def _values(self, theta: Tensor, rows: Inputs) -> Tensor:
        try:
            return self._snapshot(theta, rows)
        except Exception as error:
            raise_if_out_of_memory(error)
            # A solver may give up at parameters that a search merely tries: that is a NaN. If the
            # fault lies with the rows, it is raised here.
            return torch.full_like(self._snapshot(self._snapshot.start, rows), torch.nan)

    @recording()
    def _jacobian(self, theta: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        theta = _leaf(theta)
        outputs = self._values(theta, rows)
        jacobian = None
        if len(theta) <= min(outputs.numel() // 2, _MAX_COLUMN_PASSES):
            jacobian = _by_columns(outputs, theta)
        if jacobian is None:
            # One graph a row: linear in the rows, and a NaN stays in its own row.
            singles = (self._values(theta, row)[0] for row in rows.split(1))
            parts = [gradient(output, theta) for single in singles for output in single]
            jacobian = torch.stack(parts).unflatten(0, outputs.shape)
        return outputs.detach(), jacobian


class Guarded:
    """`Mapped`, but `Looped` for a batch in which the forward raises.

    A forward may reject parameters that a search merely tries, as `torch.distributions` and
    `cholesky` do. Under `vmap` that would end every replicate; in a loop it is one replicate's NaN.
    """

    def __init__(self, mapped: Mapped, looped: Looped) -> None:
        self._mapped, self._looped = mapped, looped
        self.rejection = ""
        """What the forward last raised."""

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        return self._either(lambda way: way.outputs(theta, x))

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._either(lambda way: way.jacobian(theta, x))

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        return self._either(lambda way: way.pullback(theta, x))

    def _either(self, evaluate: Callable[[Evaluator], _Result]) -> _Result:
        try:
            return evaluate(self._mapped)
        except Exception as error:  # a user's forward may raise anything
            self.rejection = reason_for(error)
            return evaluate(self._looped)


def transposed_product(jacobian: Tensor, vector: Tensor) -> Tensor:
    """J'v, (R, P), for J, (R, n, c, P), and v, (R, n, c)."""
    return vector.flatten(1).unsqueeze(1).bmm(jacobian.flatten(1, 2)).squeeze(1)


def _by_jacrev(function: Function) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The Jacobian, and then the outputs."""

    def twice(theta: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        outputs = function(theta, row)
        return outputs, outputs

    return jacrev(twice, has_aux=True)


def _by_autograd(function: Function) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    def both(theta: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        outputs = function(theta, row)
        return torch.stack([gradient(output, theta) for output in outputs[0]]), outputs

    return both


def _by_columns(outputs: Tensor, theta: Tensor) -> Tensor | None:
    """J as the derivative of J'v in v: a pass for each parameter, where there are few of them."""
    vector = torch.linspace(1, 2, outputs.numel(), dtype=theta.dtype, device=theta.device)
    vector = vector.view_as(outputs).requires_grad_()
    try:
        product = gradient((outputs * vector).sum(), theta, create_graph=True)
        jacobian = torch.stack([gradient(entry, vector) for entry in product], dim=-1)
    except Exception as error:  # not every backward pass can be differentiated
        raise_if_out_of_memory(error)
        return None
    terms = jacobian.flatten(0, 1) * vector.detach().view(-1, 1)
    return jacobian if ((terms.sum(0) - product).abs() <= 1e-9 * terms.abs().sum(0)).all() else None


@recording()
def _pullback(outputs_at: Function, theta: Tensor, x: Tensor) -> Pullback:
    theta = _leaf(theta)
    outputs = outputs_at(theta, x)

    @recording()
    def backward(vector: Tensor) -> Tensor:
        return gradient((outputs * vector.clone()).sum(), theta)

    return outputs.detach(), backward


def _leaf(theta: Tensor) -> Tensor:
    return theta.detach().clone().requires_grad_()


def _for_each(theta: Tensor, x: Inputs) -> Any:
    return each_tensor(x, lambda part: part.expand(len(theta), *part.shape[1:]))


def _run(program: Program, theta: Tensor, x: Tensor) -> Tensor:
    """A program's results, (R, results, n)."""
    shape = theta.shape[0], x.shape[1]
    arrays = dict(zip(program.results, program.at(theta, x), strict=True))
    # Among several outputs, most derivatives are 0 or repeat another: gather those in one go.
    repeats = 2 * len(arrays) + 16 < len(program.results)
    results = arrays.values() if repeats else map(arrays.__getitem__, program.results)
    stacked = torch.stack([r if r.shape == shape else r.expand(shape) for r in results], dim=1)
    if not repeats:
        return stacked
    places = dict(zip(arrays, range(len(arrays)), strict=True))
    index = torch.from_numpy(np.array([places[register] for register in program.results]))
    return stacked.index_select(1, index.to(stacked.device))
