"""What a module and plain autograd give on a few rows, to hold checks and faster ways against.

It runs a little away from the module's parameters, since zeros there sit on kinks and hide faults.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchal.errors import ModuleError
from torchal.models.derivatives.backends import Looped, Mapped, Unrolled, transposed_product
from torchal.models.derivatives.batch import Inputs
from torchal.models.derivatives.snapshot import Snapshot, not_differentiable, recording
from torchal.models.derivatives.torch_compat import last_step, quietly, raise_if_out_of_memory
from torchal.models.derivatives.watch import Exits, is_random
from torchal.numerics.streams import Streams

LARGE = 10_000
"""With more parameters, one replicate is already enough work for a call."""

_SPREAD_ROWS = 4


def probe_rows(rows: Tensor) -> Tensor:
    """Up to 8 rows, in their order: some spread evenly, and the extremes, which take branches."""
    if len(rows) <= 2 * _SPREAD_ROWS:
        return rows.clone()
    spread = torch.arange(1, 2 * _SPREAD_ROWS, 2, device=rows.device) * len(rows)
    flat = rows.reshape(len(rows), -1)
    ends = torch.stack([flat[:, 0], flat[:, -1]])
    return rows[torch.cat([spread // (2 * _SPREAD_ROWS), ends.argmin(1), ends.argmax(1)]).unique()]


@contextmanager
def trial() -> Iterator[None]:
    """Probe with autograd on, and without the warnings of runs that the user never asked for."""
    with quietly(), recording():
        yield


class Probe:
    """Refuses a module that does not repeat itself, or whose gradient cannot reach `theta`."""

    def __init__(self, snapshot: Snapshot, rows: Inputs) -> None:
        self.snapshot = snapshot
        start = snapshot.start
        normal = Streams(0, range(1), start.device).normal
        draws = normal("probe", min(len(start), LARGE))[0].to(start.dtype)
        self.direction = draws.repeat(-(-len(start) // LARGE))[: len(start)]
        """N(0, 1) draws, (P,)."""
        self.theta, self.rows, self.outputs = self._choose_point(rows)
        self.vector = 1 + normal("probe rows", *self.outputs.shape)[0].abs()
        self.rounding = max(8 * torch.finfo(self.outputs.dtype).eps, 1e-12)
        """How far two runs of the same kernels may differ, as a share of the outputs."""
        self._require_repeatable()
        self.gradient = self._differentiate()
        """J'v, (P,)."""

    def unrolled(self, far: Tensor) -> Unrolled:
        """The module unrolled. Raises unless that agrees here and at the parameters `far`."""
        candidate = Unrolled.record(self.snapshot, self.rows[0])
        # vmap also raises where values leave torch unseen, as through `.tolist()`.
        with torch.no_grad():
            expected = Mapped(self.snapshot).outputs(far, self.rows[None])
        outputs = candidate.outputs(far, self.rows[None])
        require_agreement(close(outputs, expected, axis=1) and self.agrees_with(candidate))
        return candidate

    def agrees_with(self, unrolled: Unrolled) -> bool:
        outputs, jacobian = unrolled.jacobian(self.theta[None], self.rows[None])
        terms = (jacobian[0] * self.vector[..., None]).flatten(0, 1)
        near = (terms.sum(0) - self.gradient).abs() <= 1e-8 * terms.abs().sum(0)
        agrees = bool((near | ~self.gradient.isfinite()).all())
        return agrees and close(outputs[0], self.outputs, axis=0)

    def moved(self, rows: Tensor, outputs: Tensor, gradient: Tensor) -> "Probe":
        """The same probe on as many other rows, given what autograd finds there."""
        probe = copy.copy(self)
        probe.rows, probe.outputs, probe.gradient = rows, outputs, gradient
        return probe

    def mapped(self) -> Mapped:
        """The module under torch.func. Raises unless that runs and agrees with autograd."""
        # One weighted sum of the outputs keeps the Jacobian small for a large network.
        theta, weights = self.theta.expand(2, -1), self.vector[0]
        summed = Mapped(self.snapshot, weights[:, None])
        vector = self.vector[None, :, :1]
        jacobian = summed.jacobian(theta[:1], self.rows[None])[1][0]
        outputs, backward = summed.pullback(theta, self.rows[None])
        gradients = backward(vector.expand(2, -1, -1))
        expected = Looped(self.snapshot).pullback(theta[:1], self.rows[None])[1]
        products = torch.cat([gradients, transposed_product(jacobian[None], vector)])
        require_agreement(
            close(outputs[..., 0], self.outputs @ weights, axis=0)
            and close(products, expected(vector * weights), axis=1)
        )
        return Mapped(self.snapshot)

    @torch.no_grad()
    def _choose_point(self, rows: Inputs) -> tuple[Tensor, Any, Tensor]:
        """Parameters near the start, the rows that are defined there, and their outputs."""
        start, looped = self.snapshot.start, Looped(self.snapshot)
        move = torch.where(start == 0, self.direction.abs(), start * self.direction)
        self.snapshot.has_aliases = True
        for share in (1e-2, 1e-6, 0):
            theta = start + share * move
            outputs = looped.outputs(theta[None], rows[None])[0]
            defined = outputs.isfinite().all(1)
            if 2 * defined.sum() > len(rows):
                break
        if defined.any() and not defined.all():
            rows = rows[defined]
            outputs = looped.outputs(theta[None], rows[None])[0]
        return theta, rows, outputs

    @torch.no_grad()
    def _require_repeatable(self) -> None:
        """Take the cheap kind of copy if it repeats the outputs of the thorough kind."""
        looped = Looped(self.snapshot)
        for self.snapshot.has_aliases in (False, True):
            again = looped.outputs(self.theta[None], self.rows[None])[0]
            if close(again, self.outputs, axis=0, tolerance=self.rounding):
                return
        raise is_random(self.snapshot.name)

    def _differentiate(self) -> Tensor:
        snapshot, theta = self.snapshot, self.theta.clone().requires_grad_()
        try:
            with torch.enable_grad(), Exits() as exits:
                outputs = snapshot(theta, self.rows)
            total = (outputs * self.vector).sum()
            self.last_step, self.leaves_autograd = last_step(outputs), exits.found
            if not total.requires_grad:
                return torch.zeros_like(self.theta)
            found = torch.autograd.grad(total, [theta, *snapshot.outsiders], allow_unused=True)
        except Exception as error:  # a user's forward may raise anything
            raise_if_out_of_memory(error)
            raise not_differentiable(snapshot.name, error) from error
        if all(part is None for part in found[1:]):
            return torch.zeros_like(self.theta) if found[0] is None else found[0]
        if not snapshot.has_aliases:
            snapshot.has_aliases = True
            return self._differentiate()
        raise ModuleError(
            f"{snapshot.name} uses a tensor that requires grad but is not reached through its "
            "named_parameters(): one kept only in a plain list, one computed in __init__, or a "
            "parameter captured by a lambda. Use nn.ParameterList or nn.ModuleList, compute it in "
            "forward or a method, or detach it if it is a constant."
        )


def close(found: Tensor, expected: Tensor, axis: int, tolerance: float = 1e-9) -> bool:
    """Whether they agree wherever `expected` is finite, for its largest entry along `axis`."""
    allowed = tolerance * expected.nan_to_num(0, 0, 0).abs().amax(axis, keepdim=True)
    return bool((((found - expected).abs() <= allowed) | ~expected.isfinite()).all())


def require_agreement(agrees: bool) -> None:
    if not agrees:
        raise ArithmeticError("it then disagrees with plain autograd")
