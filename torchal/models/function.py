"""A module as a pure function of a flat parameter vector, with per-sample Jacobians.

Shapes: R replicates, n rows, c outputs, P parameters. `theta` is (R, P); `x` is (R, n, ...), or
(1, n, ...) where the replicates share their inputs.
"""

import copy
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vjp, vmap

from torchal.numerics.streams import Streams
from torchal.numerics.unroll import Program, unroll

_PROBE_ROWS = 8


class ModuleFunction:
    """A float64, eval-mode snapshot of a module, for inputs like `rows`, on their device."""

    def __init__(self, module: nn.Module, rows: Tensor) -> None:
        self._module = copy.deepcopy(module).to(rows.device, torch.float64).eval()
        trainable = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        if not trainable:
            raise ValueError(
                f"{type(module).__name__} has no trainable parameters; wrap the unknowns in "
                "nn.Parameter and leave requires_grad on."
            )
        self.shapes = {name: parameter.shape for name, parameter in trainable.items()}
        self.start = torch.cat([parameter.detach().flatten() for parameter in trainable.values()])
        self.row_shape = tuple(rows.shape[1:])
        self._probe = rows[:: -(-len(rows) // _PROBE_ROWS)]
        self.output_count = self._count_outputs()

    def unflatten(self, theta: Tensor) -> dict[str, Tensor]:
        """One vector, (P,), as the module's named parameters."""
        parts = theta.split([shape.numel() for shape in self.shapes.values()])
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(shape) for (name, shape), part in named}

    def module_at(self, theta: Tensor) -> nn.Module:
        """A new copy of the module that holds `theta`, (P,)."""
        module = copy.deepcopy(self._module)
        with torch.no_grad():
            for name, value in self.unflatten(theta).items():
                module.get_parameter(name).copy_(value)
        return module

    def scatter(self, normal: Tensor) -> Tensor:
        """Parameters around the start, as far from it as it is from 0, for N(0, 1) draws (..., P)."""
        parts = self.unflatten(self.start).values()
        size = torch.cat([part.square().mean().sqrt().expand(part.numel()) for part in parts])
        return self.start + torch.where(size > 0, size, 1.0) * normal

    def call(self, theta: Tensor, rows: Tensor) -> Tensor:
        """One replicate's outputs, (n, c), differentiable in `theta`, (P,)."""
        outputs = functional_call(self._module, self.unflatten(theta), (rows,))
        return outputs.reshape(len(rows), -1)

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        """(R, n, c)."""
        if self._programs is None:
            return vmap(self.call)(theta, x.expand(len(theta), *x.shape[1:]))
        return torch.stack(_run(self._programs[0], theta, x), dim=1).mT

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, (R, n, c), and each row's derivatives of them, (R, n, c, P)."""
        if self._programs is None:
            return self._mapped_jacobian(theta, x)
        return self._unrolled_jacobian(self._programs[1], theta, x)

    def pullback(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The outputs, and the map from v, (R, n, c), to J'v, (R, P), by the cheapest way."""
        if self._programs is None:
            outputs, backward = vjp(lambda theta: self.outputs(theta, x), theta)[:2]
            return outputs, lambda vector: backward(vector)[0]
        outputs, jacobian = self.jacobian(theta, x)
        return outputs, lambda vector: transposed_product(jacobian, vector)

    @cached_property
    def is_linear(self) -> bool:
        """Whether the Jacobian is the same at far-apart parameters. Fits verify what they assume."""
        _, jacobians = self.jacobian(self._probe_parameters, self._probe[None])
        return torch.allclose(jacobians, jacobians[:1], rtol=1e-12, atol=0)

    def _row_jacobian(self, theta: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        def twice(theta: Tensor) -> tuple[Tensor, Tensor]:
            outputs = self.call(theta, row[None])[0]
            return outputs, outputs

        jacobian, outputs = jacrev(twice, has_aux=True)(theta)
        return outputs, jacobian

    def _mapped_jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        over_rows = vmap(self._row_jacobian, in_dims=(None, 0))
        return vmap(over_rows)(theta, x.expand(len(theta), *x.shape[1:]))

    def _unrolled_jacobian(
        self, program: Program, theta: Tensor, x: Tensor
    ) -> tuple[Tensor, Tensor]:
        count = self.output_count
        results = torch.stack(_run(program, theta, x), dim=1)
        jacobian = results[:, count:].unflatten(1, (count, -1))
        return results[:, :count].mT, jacobian.permute(0, 3, 1, 2)

    @cached_property
    def _programs(self) -> list[Program] | None:
        """The unrolled outputs and Jacobian of a small module, once they agree with vmap's."""
        programs = unroll(self._row_jacobian, self.start, self._probe[0])
        if programs is None:
            return None
        probe = self._probe_parameters, self._probe[None]
        pairs = zip(
            self._unrolled_jacobian(programs[1], *probe), self._mapped_jacobian(*probe), strict=True
        )
        agree = all(
            ((unrolled - mapped).abs() <= 1e-9 * mapped.nan_to_num(0, 0, 0).abs().amax(1, True))
            .logical_or(~mapped.isfinite())
            .all()
            for unrolled, mapped in pairs
        )
        return programs if agree else None

    @cached_property
    def _probe_parameters(self) -> Tensor:
        normal = Streams(0, range(1), self.start.device).normal("probe", len(self.start))
        return self.scatter(torch.cat([0 * normal, 0.1 * normal, 3 * normal, -3 * normal]))

    def _count_outputs(self) -> int:
        name, count = type(self._module).__name__, len(self._probe)
        try:
            with torch.no_grad():
                outputs = self._module(self._probe.clone())
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"{name} failed on inputs of shape {tuple(self._probe.shape)}: {error}. "
                "Give inputs with one column for each input that the module takes."
            ) from error
        shape = tuple(torch.atleast_1d(outputs).shape) if isinstance(outputs, Tensor) else ()
        if len(shape) not in (1, 2) or shape[0] != count:
            raise ValueError(
                f"{name} returned {shape or type(outputs).__name__} for inputs of shape "
                f"{tuple(self._probe.shape)}; it must return a tensor of shape (n,) or (n, outputs)."
            )
        return outputs.numel() // count


def transposed_product(jacobian: Tensor, vector: Tensor) -> Tensor:
    """J'v, (R, P), for J, (R, n, c, P), and v, (R, n, c)."""
    return (vector.flatten(1)[:, None] @ jacobian.flatten(1, 2))[:, 0]


def _run(program: Program, theta: Tensor, x: Tensor) -> list[Tensor]:
    """A program's results, each (R, n)."""
    count = x.shape[1]
    inputs = x.reshape(len(x), count, -1).movedim(2, 0).contiguous()
    results = program([*theta.T[:, :, None], *inputs])
    return [result.expand(len(theta), count) for result in results]
