"""A module as a pure function of a flat parameter vector, with per-sample Jacobians.

Shapes: R replicates, n rows, c outputs, P parameters. `theta` is (R, P); `x` is (R, n, ...), or
(1, n, ...) where the replicates share their inputs.
"""

from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor, nn

from torchal.errors import ModuleError
from torchal.models.derivatives.backends import (
    Derivatives,
    Evaluator,
    Guarded,
    Looped,
    Pullback,
    Unrolled,
    reason_for,
)
from torchal.models.derivatives.batch import Forward
from torchal.models.derivatives.checks import require_independent_rows, require_true_gradient
from torchal.models.derivatives.copies import AnyPrecision, float64_copy
from torchal.models.derivatives.probe import LARGE, Probe, probe_rows, trial
from torchal.models.derivatives.snapshot import Snapshot, gradient
from torchal.models.derivatives.torch_compat import raise_if_out_of_memory

_FEW, _FEW_LINEAR = 32, 8


class ModuleFunction:
    """A checked float64, eval-mode snapshot of a module, for inputs like `rows`, on their device.

    It is evaluated in the fastest way that agrees with plain autograd. A module that mixes rows,
    is random, or whose gradient disagrees with finite differences is refused.
    """

    def __init__(
        self,
        module: nn.Module,
        rows: Tensor,
        frozen: Collection[str] = (),
        forward: Forward | None = None,
    ) -> None:
        self.row_shape = tuple(rows.shape[1:])
        with trial():
            rows = probe_rows(rows)
            self._snapshot = Snapshot(module, rows, frozen, forward)
            if len(shape := self._snapshot.output_shape) > 1:
                raise ModuleError(
                    f"{self._snapshot.name} returned the shape {tuple(shape)} for each row; only "
                    "select takes that. Flatten it to (n,) or (n, outputs)."
                )
            self.start = self._snapshot.start
            self.shapes = {name: p.shape for name, p in self._snapshot.trainable.items()}
            self.output_count = self._snapshot.output_count
            self._probe = Probe(self._snapshot, rows)
            self.last_step = self._probe.last_step
            self._looped = Looped(self._snapshot)
            self._reasons: dict[str, str] = {}
            if self._unrolled is None:  # agreeing with its unrolled form has proved it
                require_independent_rows(self._probe)
            require_true_gradient(self._probe, self._unrolled or self._looped)

    def __getstate__(self) -> dict[str, object]:
        """Recorded operations cannot be pickled, so a copy records them again."""
        return {k: v for k, v in vars(self).items() if k not in ("_unrolled", "_fastest")}

    @property
    def module(self) -> nn.Module:
        """The snapshot's own module, at the start. It must not be changed."""
        return self._snapshot.module

    def unflatten(self, theta: Tensor) -> dict[str, Tensor]:
        """One vector, (P,), as the module's named parameters."""
        return self._snapshot.unflatten(theta)

    def module_at(self, theta: Tensor) -> nn.Module:
        """A new copy of the module that holds `theta`, (P,), and takes floats of any precision."""
        module, _ = float64_copy(self.module, theta.device)
        parameters = dict(module.named_parameters())
        with torch.no_grad():
            for name, value in self.unflatten(self._snapshot.hold_padding(theta)).items():
                parameters[name].copy_(value)
        vars(module).setdefault("forward", AnyPrecision(module, self._snapshot.widens))
        return module

    def scatter(self, normal: Tensor) -> Tensor:
        """Parameters as far from the start as it is from 0, for N(0, 1) draws, (..., P)."""
        return self._snapshot.hold_padding(self.start + self._spread * normal)

    def call(self, theta: Tensor, rows: Tensor) -> Tensor:
        """One replicate's outputs, (n, c), differentiable in `theta`, (P,)."""
        return self._snapshot(theta, self._snapshot.checked(rows))

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        """(R, n, c)."""
        return self._over_replicates(theta).outputs(theta, self._snapshot.checked(x))

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, (R, n, c), and each row's derivatives of them, (R, n, c, P)."""
        return self._fastest.jacobian(theta, self._snapshot.checked(x))

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        """The outputs, and the map from v, (R, n, c), to J'v, (R, P), by the cheapest way."""
        return self._over_replicates(theta).pullback(theta, self._snapshot.checked(x))

    @cached_property
    def is_linear(self) -> bool:
        """Whether the gradient is free of the parameters. Fits verify what they assume."""
        probe = self._probe
        # A saturated or dead network has one gradient far and wide, but still computes it from
        # its parameters. A branch on them, which autograd does not record, shows in the values.
        with trial():
            theta = probe.theta.clone().requires_grad_()
            total = (self._snapshot(theta, probe.rows) * probe.vector).sum()
            try:
                if gradient(total, theta, create_graph=True).requires_grad:
                    return False
            except Exception as error:  # not every backward pass can be differentiated
                raise_if_out_of_memory(error)
                return False
        theta = torch.cat([self.start[None], self._far_parameters])
        backward = (self._unrolled or self._looped).pullback(theta, probe.rows[None])[1]
        gradients = backward(probe.vector.expand(len(theta), -1, -1))
        return torch.allclose(gradients[1:], gradients[:1], rtol=1e-12, atol=0)

    @property
    def is_looped(self) -> bool:
        """Whether each replicate costs a run of its own, as with a solver inside the module."""
        return self._fastest is self._looped

    @property
    def derivatives(self) -> Derivatives:
        """Which way the Jacobians come, and why no faster way serves."""
        way = self._fastest
        if isinstance(way, Unrolled):
            return Derivatives("unrolled")
        if not isinstance(way, Guarded):
            return Derivatives("loop", f"vmap cannot run the module: {self._reasons['vmap']}")
        reason = f"the module cannot be unrolled: {self._reasons['unrolled']}"
        if way.rejection:
            reason += f"; a loop took over where the forward raised: {way.rejection}"
        return Derivatives("vmap", reason)

    @cached_property
    def _unrolled(self) -> Unrolled | None:
        try:
            with trial():
                return self._probe.unrolled(self._far_parameters)
        except Exception as error:  # whatever it is, the module ran without it
            self._reasons["unrolled"] = reason_for(error)
            return None

    @cached_property
    def _fastest(self) -> Evaluator:
        try:
            with trial():
                return self._unrolled or Guarded(self._probe.mapped(), self._looped)
        except Exception as error:  # whatever it is, the module ran without it
            self._reasons["vmap"] = reason_for(error)
            return self._looped

    def _over_replicates(self, theta: Tensor) -> Evaluator:
        count, alone = len(self.start), len(theta) == 1
        if count > LARGE or (alone and self._unrolled is None):
            return self._looped
        # On one replicate, the module's own matrix products beat all but a short unrolled form.
        if alone and count > (_FEW_LINEAR if self.is_linear else _FEW):
            return self._looped
        return self._fastest

    @cached_property
    def _spread(self) -> Tensor:
        parts = self.unflatten(self.start).values()
        size = torch.cat([part.square().mean().sqrt().expand(part.numel()) for part in parts])
        return torch.where(size > 0, size, 1.0)

    @cached_property
    def _far_parameters(self) -> Tensor:
        direction = self._probe.direction
        return self.scatter(torch.stack([3 * direction, -3 * direction]))
