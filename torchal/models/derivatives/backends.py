"""Three ways to evaluate a snapshot over replicates and rows, from the fastest to the most general.

Shapes: `theta` is (R, P) and `x` is (R, n, ...) or (1, n, ...). Outputs are (R, n, c), and
Jacobians (R, n, c, P).
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol, Self, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.func import jacrev, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchal.models.derivatives.snapshot import GLOBAL_STATE, Snapshot, gradient, recording
from torchal.models.derivatives.unroll import MAX_SCALARS, Program, unroll

Function: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""(P,) and (n, ...) to (n, c)."""

Pullback: TypeAlias = tuple[Tensor, Callable[[Tensor], Tensor]]
"""The outputs, and the map from v, (R, n, c), to J'v, (R, P)."""

UNBATCHED_KERNEL = "There is a performance drop"
"""How vmap's warning begins where it has to loop."""

_MAX_COLUMN_PASSES = 64
_Result = TypeVar("_Result")


class Evaluator(Protocol):
    def outputs(self, theta: Tensor, x: Tensor) -> Tensor: ...
    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]: ...
    def pullback(self, theta: Tensor, x: Tensor) -> Pullback: ...


class Unrolled:
    """A small module's forward and backward passes, recorded once as elementwise operations."""

    def __init__(self, values: Program, derivatives: Program, output_count: int) -> None:
        self._values, self._derivatives, self._count = values, derivatives, output_count

    @classmethod
    def record(cls, snapshot: Snapshot, row: Tensor) -> Self | None:
        if len(snapshot.start) * snapshot.output_count > MAX_SCALARS:
            return None

        # Plain autograd, since torch.func's gradients take a second to import the compiler.
        def both(theta: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
            outputs = snapshot(theta, row[None])[0]
            return outputs, torch.stack([gradient(output, theta) for output in outputs])

        programs = unroll(both, _leaf(snapshot.start), row)
        return None if programs is None else cls(programs[0], programs[1], snapshot.output_count)

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        return _run(self._values, theta, x).mT

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        results, count = _run(self._derivatives, theta, x).mT, self._count
        outputs, slopes = results.split_with_sizes([count, count * theta.shape[1]], dim=2)
        return outputs, slopes.view(*outputs.shape, -1)

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        outputs, jacobian = self.jacobian(theta, x)
        return outputs, lambda vector: transposed_product(jacobian, vector)


class Mapped:
    """torch.func's `vmap`, over the replicates and, for a Jacobian, over the rows."""

    def __init__(self, function: Function, *, steer_kernels: bool = False) -> None:
        self._function = function
        self._kernels = _batchable_kernels if steer_kernels else nullcontext

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        with self._kernels():
            return vmap(self._function)(theta, _for_each(theta, x))

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        def twice(theta: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
            outputs = self._function(theta, row[None])[0]
            return outputs, outputs

        over_rows = vmap(jacrev(twice, has_aux=True), in_dims=(None, 0))
        # Under inference_mode, torch 2.11's jacrev silently returns zeros.
        with self._kernels(), torch.inference_mode(False):
            theta, x = (part.clone() if part.is_inference() else part for part in (theta, x))
            jacobian, outputs = vmap(over_rows)(theta, _for_each(theta, x))
        return outputs, jacobian

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        return _pullback(self.outputs, theta, x)


class Looped:
    """Plain autograd, one replicate at a time. It runs anything that trains in PyTorch."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        pairs = zip(theta, _for_each(theta, x), strict=True)
        return torch.stack([self._values(*pair) for pair in pairs])

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(theta, _for_each(theta, x), strict=True)
        outputs, jacobians = zip(*(self._jacobian(*pair) for pair in pairs), strict=True)
        return torch.stack(outputs), torch.stack(jacobians)

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        return _pullback(self.outputs, theta, x)

    def _values(self, theta: Tensor, rows: Tensor) -> Tensor:
        try:
            return self._snapshot(theta, rows)
        except Exception:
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

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        return self._either(lambda way: way.outputs(theta, x))

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._either(lambda way: way.jacobian(theta, x))

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        return self._either(lambda way: way.pullback(theta, x))

    def _either(self, evaluate: Callable[[Evaluator], _Result]) -> _Result:
        try:
            return evaluate(self._mapped)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a user's forward may raise anything
            return evaluate(self._looped)


def transposed_product(jacobian: Tensor, vector: Tensor) -> Tensor:
    """J'v, (R, P), for J, (R, n, c, P), and v, (R, n, c)."""
    return vector.flatten(1).unsqueeze(1).bmm(jacobian.flatten(1, 2)).squeeze(1)


def _by_columns(outputs: Tensor, theta: Tensor) -> Tensor | None:
    """J as the derivative of J'v in v: a pass for each parameter, where there are few of them."""
    vector = torch.linspace(1, 2, outputs.numel(), dtype=theta.dtype, device=theta.device)
    vector = vector.view_as(outputs).requires_grad_()
    try:
        product = gradient((outputs * vector).sum(), theta, create_graph=True)
        jacobian = torch.stack([gradient(entry, vector) for entry in product], dim=-1)
    except Exception:  # not every backward pass can be differentiated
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


def _for_each(theta: Tensor, x: Tensor) -> Tensor:
    return x.expand(len(theta), *x.shape[1:])


def _run(program: Program, theta: Tensor, x: Tensor) -> Tensor:
    """A program's results, (R, results, n)."""
    columns = x.flatten(2).permute(2, 0, 1).contiguous().unbind()
    parameters = theta.T.unsqueeze(2).unbind()
    results = program(parameters + columns)
    return torch.stack(torch.broadcast_tensors(parameters[0], columns[0], *results)[2:], dim=1)


@contextmanager
def _batchable_kernels() -> Iterator[None]:
    """Attention's fused kernels have no batching rule. For other such kernels, vmap loops."""
    with GLOBAL_STATE, sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", UNBATCHED_KERNEL)
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)
