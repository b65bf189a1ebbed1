"""A module's copy, once it has passed the checks, with the fastest ways to evaluate it."""

from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor, nn

from torchal.errors import ModuleError
from torchal.models.derivatives.backends import Looped, Mapped, Unrolled, reason_for
from torchal.models.derivatives.batch import Forward
from torchal.models.derivatives.checks import require_independent_rows, require_true_gradient
from torchal.models.derivatives.fingerprints import Operations
from torchal.models.derivatives.probe import Probe, trial
from torchal.models.derivatives.snapshot import Snapshot, gradient
from torchal.models.derivatives.torch_compat import raise_if_out_of_memory
from torchal.models.derivatives.watch import Made


class Checked:
    """A float64 snapshot, checked on a few `rows`. Calls and threads may share one."""

    def __init__(
        self, module: nn.Module, rows: Tensor, frozen: Collection[str], forward: Forward | None
    ) -> None:
        self.snapshot = snapshot = Snapshot(module, rows, frozen, forward)
        if len(shape := snapshot.output_shape) > 1:
            raise ModuleError(
                f"{snapshot.name} returned the shape {tuple(shape)} for each row; only "
                "select takes that. Flatten it to (n,) or (n, outputs)."
            )
        self._rows, self.looped = rows, Looped(snapshot)
        self.last_step = self.probe.last_step
        parts = snapshot.unflatten(snapshot.start).values()
        size = torch.cat([part.square().mean().sqrt().expand(part.numel()) for part in parts])
        self._spread = torch.where(size > 0, size, 1.0)
        self.reasons: dict[str, str] = {}
        """Why each faster way was given up."""
        self._digest = b""
        if self.unrolled is None:  # agreeing with its unrolled form has proved it
            require_independent_rows(self.probe)
        require_true_gradient(self.probe, self.unrolled or self.looped)

    def __getstate__(self) -> dict[str, object]:
        """Recorded operations cannot be pickled, and the probe may hold another call's rows."""
        return {k: v for k, v in vars(self).items() if k not in ("unrolled", "mapped", "probe")}

    def scatter(self, normal: Tensor) -> Tensor:
        return self.snapshot.hold_padding(self.snapshot.start + self._spread * normal)

    def note_operations(self) -> None:
        """Remember what the forward computes now, for `again`."""
        if not self._is_closed:
            self._digest = self._watched(self.probe.rows)[0]

    def again(self, rows: Tensor) -> "Checked | None":
        """This copy, checked for as many `rows`, or None if that takes a fresh start.

        Its forward still reads the caller's globals, so it must compute what it computed then.
        """
        if self._is_closed:
            return self._with(_rows=rows)
        if rows.equal(self._rows):
            return self if self._watched(self.probe.rows)[0] == self._digest else None
        if not self._takes_other_rows:
            return None
        digest, outputs, slopes = self._watched(self.snapshot.checked(rows))
        if digest != self._digest or not outputs.isfinite().all():
            return None
        probe = self.probe.moved(rows, outputs, slopes)
        if self.unrolled is None:
            require_independent_rows(probe)
        elif not probe.agrees_with(self.unrolled):
            return None
        require_true_gradient(probe, self.unrolled or self.looped)
        return self._with(_rows=rows, probe=probe)

    @cached_property
    def probe(self) -> Probe:
        with trial():
            return Probe(self.snapshot, self._rows)

    @cached_property
    def unrolled(self) -> Unrolled | None:
        try:
            with trial():
                return self.probe.unrolled(self._far_parameters)
        except Exception as error:  # whatever it is, the module ran without it
            self.reasons["unrolled"] = reason_for(error)
            return None

    @cached_property
    def mapped(self) -> Mapped | None:
        try:
            with trial():
                return self.probe.mapped()
        except Exception as error:  # whatever it is, the module ran without it
            self.reasons["vmap"] = reason_for(error)
            return None

    @cached_property
    def is_linear(self) -> bool:
        # A saturated or dead network has one gradient far and wide, but still computes it from
        # its parameters. A branch on them, which autograd does not record, shows in the values.
        if self._is_curved:
            return False
        probe, theta = self.probe, torch.cat([self.snapshot.start[None], self._far_parameters])
        backward = (self.unrolled or self.looped).pullback(theta, probe.rows[None])[1]
        gradients = backward(probe.vector.expand(len(theta), -1, -1))
        return torch.allclose(gradients[1:], gradients[:1], rtol=1e-12, atol=0)

    @cached_property
    def activations(self) -> int:
        """How many numbers a forward pass makes for each row. An unrolled one keeps none."""
        if self.unrolled is not None:
            return 0
        snapshot, rows = self.snapshot, self.probe.rows
        with trial(), torch.no_grad():
            module = snapshot.at(self.probe.theta)
            with snapshot.batchable(), Made() as made:
                snapshot.run(module, rows)
        return made.count // len(rows)

    @cached_property
    def _is_curved(self) -> bool:
        """Whether autograd computes the gradient from the parameters."""
        probe = self.probe
        with trial():
            theta = probe.theta.clone().requires_grad_()
            total = (self.snapshot(theta, probe.rows) * probe.vector).sum()
            try:
                return gradient(total, theta, create_graph=True).requires_grad
            except Exception as error:  # not every backward pass can be differentiated
                raise_if_out_of_memory(error)
                return True

    @cached_property
    def _is_closed(self) -> bool:
        """Whether neither rows nor anything outside the module can change what is known of it."""
        return self.snapshot.is_parsed and self.unrolled is not None and self._is_curved

    @cached_property
    def _takes_other_rows(self) -> bool:
        """Rows that were alike, or undefined, proved too little."""
        rows, outputs = self.probe.rows, self.probe.outputs
        differ = self.unrolled is None or (rows != rows[0]).any(0).all()
        return len(rows) == len(self._rows) and bool(outputs.isfinite().all() & differ)

    def _with(self, **changes: object) -> "Checked":
        other = object.__new__(Checked)
        vars(other).update(vars(self), **changes)
        vars(other).pop("is_linear", None)
        return other

    @property
    def _far_parameters(self) -> Tensor:
        return self.scatter(torch.stack([3 * self.probe.direction, -3 * self.probe.direction]))

    def _watched(self, rows: Tensor) -> tuple[bytes, Tensor, Tensor]:
        """The digest of a forward and a backward pass at the probe, their outputs and their J'v."""
        snapshot, vector = self.snapshot, self.probe.vector
        named = snapshot.unflatten(snapshot.hold_padding(self.probe.theta))
        # Computed from leaves, since a forward may clip its parameters in place.
        values = {name: value.detach().requires_grad_().clone() for name, value in named.items()}
        inputs, module = list(values.values()), snapshot.holding(values)
        with Operations(snapshot.name, [rows, vector, *inputs]) as operations:
            outputs = snapshot.run(module, rows)
            slopes = torch.autograd.grad(outputs, inputs, vector, materialize_grads=True)
        return operations.digest, outputs.detach(), torch.cat([part.flatten() for part in slopes])
