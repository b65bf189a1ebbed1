"""A module as a pure function of a flat parameter vector, with per-sample Jacobians.

Shapes: R replicates, n rows, c outputs, P parameters. `theta` is (R, P); `x` is (R, n, ...), or
(1, n, ...) where the replicates share their inputs.
"""

import sys
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor, nn

from torchal.models.derivatives.backends import Derivatives, Evaluator, Guarded, Pullback, Unrolled
from torchal.models.derivatives.batch import Forward
from torchal.models.derivatives.copies import AnyPrecision, float64_copy
from torchal.models.derivatives.probe import LARGE
from torchal.models.derivatives.reuse import checked_for
from torchal.models.derivatives.unroll import Program
from torchal.numerics.chunks import memory_budget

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
        self._checked = checked = checked_for(module, rows, frozen, forward)
        self._snapshot, self._looped = checked.snapshot, checked.looped
        with torch.inference_mode(False):  # results may be views of it, and users may edit those
            self.start = self._snapshot.start.clone()
        self.shapes = {name: p.shape for name, p in self._snapshot.trainable.items()}
        self.output_count, self.last_step = self._snapshot.output_count, checked.last_step

    def __getstate__(self) -> dict[str, object]:
        """Recorded operations cannot be pickled, so a copy records them again."""
        return {k: v for k, v in vars(self).items() if k != "_fastest"}

    @property
    def module(self) -> nn.Module:
        """The snapshot's own module, at the start. It must not be changed."""
        return self._snapshot.module

    def unflatten(self, theta: Tensor) -> dict[str, Tensor]:
        """One vector, (P,), as the module's named parameters."""
        return self._snapshot.unflatten(theta)

    def module_at(self, theta: Tensor) -> nn.Module:
        """A new copy of the module that holds `theta`, (P,), and takes floats of any precision."""
        module = float64_copy(self.module, theta.device)
        parameters = dict(module.named_parameters())
        with torch.no_grad():
            for name, value in self.unflatten(self._snapshot.hold_padding(theta)).items():
                parameters[name].copy_(value)
        vars(module).setdefault("forward", AnyPrecision(module, self._snapshot.widens))
        return module

    def scatter(self, normal: Tensor) -> Tensor:
        """Parameters as far from the start as it is from 0, for N(0, 1) draws, (..., P)."""
        return self._checked.scatter(normal)

    def call(self, theta: Tensor, rows: Tensor) -> Tensor:
        """One replicate's outputs, (n, c), differentiable in `theta`, (P,)."""
        return self._snapshot(theta, self._snapshot.checked(rows))

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        """(R, n, c)."""
        return self._over_replicates(theta).outputs(theta, self._snapshot.checked(x))

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, (R, n, c), and each row's derivatives of them, (R, n, c, P)."""
        return self._fastest.jacobian(theta, self._snapshot.checked(x))

    def program(self, x: Tensor) -> Program | None:
        """What `jacobian` runs on `x`, if that is just an unrolled module."""
        if self._unrolled is None or type(self).jacobian is not ModuleFunction.jacobian:
            return None
        self._snapshot.checked(x)
        return self._unrolled.derivatives

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        """The outputs, and the map from v, (R, n, c), to J'v, (R, P), by the cheapest way."""
        return self._over_replicates(theta).pullback(theta, self._snapshot.checked(x))

    @cached_property
    def is_linear(self) -> bool:
        """Whether the gradient is free of the parameters. Fits verify what they assume."""
        return self._checked.is_linear

    def most_rows(self, *, jacobian: bool = True) -> int:
        """How many rows' activations fit in memory at once. A Jacobian has each output's."""
        if not (activations := self._checked.activations):
            return sys.maxsize
        each = activations * (2 + 2 * (self.output_count if jacobian else 1))
        return max(memory_budget(self.start.device) // each, 1)

    @property
    def is_looped(self) -> bool:
        """Whether each replicate costs a run of its own, as with a solver inside the module."""
        return self._fastest is self._looped

    @property
    def derivatives(self) -> Derivatives:
        """Which way the Jacobians come, and why no faster way serves."""
        way, reasons = self._fastest, self._checked.reasons
        if isinstance(way, Unrolled):
            return Derivatives("unrolled")
        if not isinstance(way, Guarded):
            return Derivatives("loop", f"vmap cannot run the module: {reasons['vmap']}")
        reason = f"the module cannot be unrolled: {reasons['unrolled']}"
        if way.rejection:
            reason += f"; a loop took over where the forward raised: {way.rejection}"
        return Derivatives("vmap", reason)

    @property
    def _unrolled(self) -> Unrolled | None:
        return self._checked.unrolled

    @cached_property
    def _fastest(self) -> Evaluator:
        if self._unrolled is not None:
            return self._unrolled
        mapped = self._checked.mapped
        return self._looped if mapped is None else Guarded(mapped, self._looped)

    def _over_replicates(self, theta: Tensor) -> Evaluator:
        count, alone = len(self.start), len(theta) == 1
        if count > LARGE or (alone and self._unrolled is None):
            return self._looped
        # On one replicate, the module's own matrix products beat all but a short unrolled form.
        if alone and count > (_FEW_LINEAR if self.is_linear else _FEW):
            return self._looped
        return self._fastest
