"""Checks, on a few rows, that a module is a smooth function of each row and its parameters alone.

They run a little away from the module's parameters, since zeros there sit on kinks and hide faults.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchal.models.derivatives.backends import (
    UNBATCHED_KERNEL,
    Evaluator,
    Looped,
    Mapped,
    Unrolled,
    transposed_product,
)
from torchal.models.derivatives.snapshot import (
    GLOBAL_STATE,
    Snapshot,
    last_step,
    not_differentiable,
    recording,
)
from torchal.numerics.chunks import slices
from torchal.numerics.streams import Streams

_SPREAD_ROWS = 4
_STEPS = (1e-5, 1e-4)
_LONG_STEPS = (1e-2, 0.25)
_SLOPE_TOLERANCE = 1e-3
"""Adaptive solvers give derivatives that are only about this close to finite differences."""


def probe_rows(rows: Tensor) -> Tensor:
    """Up to 8 rows, in their order: some spread evenly, and the extremes, which take branches."""
    if len(rows) <= 2 * _SPREAD_ROWS:
        return rows.clone()
    spread = torch.arange(1, 2 * _SPREAD_ROWS, 2, device=rows.device) * len(rows)
    flat = rows.reshape(len(rows), -1)
    ends = torch.stack([flat[:, 0], flat[:, -1]])
    return rows[torch.cat([spread // (2 * _SPREAD_ROWS), ends.argmin(1), ends.argmax(1)]).unique()]


@contextmanager
def trial(name: str, device: torch.device) -> Iterator[None]:
    """Probe quietly. Refuse a forward that draws from torch's generators, and restore them."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    with GLOBAL_STATE, warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", UNBATCHED_KERNEL)
        states = {generator: generator.get_state() for generator in generators}
        try:
            with recording():
                yield
        finally:
            if any(not source.get_state().equal(state) for source, state in states.items()):
                for source, state in states.items():
                    source.set_state(state)
                raise _random(name) from None


class Probe:
    """What the module itself and plain autograd give on a few rows, to hold faster ways against."""

    def __init__(self, snapshot: Snapshot, rows: Tensor) -> None:
        self._snapshot = snapshot
        start = snapshot.start
        normal = Streams(0, range(1), start.device).normal
        self.direction = normal("probe", len(start))[0]
        """N(0, 1) draws, (P,)."""
        self.theta, self.rows, self.outputs = self._choose_point(rows)
        self.vector = 1 + normal("probe rows", *self.outputs.shape)[0].abs()
        self._require_repeatable()
        self.gradient = self._differentiate()
        """J'v, (P,)."""

    def unrolled(self, far: Tensor) -> Unrolled | None:
        """The module unrolled, if that agrees with it here and at the parameters `far`, (R, P)."""
        try:
            candidate = Unrolled.record(self._snapshot, self.rows[0])
            if candidate is None:
                return None
            # vmap also raises where values leave torch unseen, as through `.tolist()`.
            with torch.no_grad():
                expected = Mapped(self._snapshot).outputs(far, self.rows[None])
        except Exception:  # whatever it is, the module ran without it
            return None
        theta = torch.cat([self.theta[None], far])
        outputs, jacobian = candidate.jacobian(theta, self.rows[None])
        agrees = _close(outputs, torch.cat([self.outputs[None], expected]), axis=1)
        return candidate if agrees and self._matches(jacobian[0]) else None

    def mapped(self) -> Mapped | None:
        """The module under torch.func, if that runs and agrees with autograd."""
        return self._mapped(steer_kernels=False) or self._mapped(steer_kernels=True)

    def _mapped(self, steer_kernels: bool) -> Mapped | None:
        # One weighted sum of the outputs keeps the Jacobian small for a large network.
        theta, weights = self.theta.expand(2, -1), self.vector[0]
        summed = Mapped(
            lambda theta, rows: self._snapshot(theta, rows) @ weights[:, None],
            steer_kernels=steer_kernels,
        )
        vector = self.vector[None, :, :1]
        try:
            jacobian = summed.jacobian(theta[:1], self.rows[None])[1][0]
            outputs, backward = summed.pullback(theta, self.rows[None])
            gradients = backward(vector.expand(2, -1, -1))
            expected = Looped(self._snapshot).pullback(theta[:1], self.rows[None])[1]
        except Exception:  # whatever it is, the module ran without it
            return None
        products = torch.cat([gradients, transposed_product(jacobian[None], vector)])
        agrees = _close(outputs[..., 0], self.outputs @ weights, axis=0)
        agrees = agrees and _close(products, expected(vector * weights), axis=1)
        return Mapped(self._snapshot, steer_kernels=steer_kernels) if agrees else None

    def require_independent_rows(self) -> None:
        name, together = self._snapshot.name, self.outputs
        alone = torch.cat([self._snapshot(self.theta, row) for row in self.rows.split(1)])
        # A solver chooses its steps for the whole batch, which moves the last digits.
        finite = together.nan_to_num(0, 0, 0)
        allowed = 1e-3 * (finite.amax(0) - finite.amin(0)) + 1e-6 * finite.abs().amax()
        differs = together.isfinite() & ~((alone - together).abs() <= allowed)
        if differs.any():
            raise ValueError(
                f"{name} mixes rows: one row gives {alone[differs][0]:.6g} alone, but "
                f"{together[differs][0]:.6g} in a batch. Each output must depend on its own row "
                "only; replace statistics of the batch, such as x.max() or a BatchNorm without "
                "running statistics, by constants, and tighten the tolerances of any solver."
            )

    def require_true_gradient(self, evaluator: Evaluator) -> None:
        """Refuse a module whose finite differences agree with each other but not with autograd."""
        size = torch.where(self.theta == 0, 1.0, self.theta.abs())
        for parts in self._batches():
            directions = size.new_zeros(len(parts), len(size))
            for direction, part in zip(directions, parts, strict=True):
                direction[part] = size[part].copysign(self.direction[part])
            wrong = self._contradicted(evaluator, directions)
            if wrong.any():
                named = self._snapshot.unflatten(directions[wrong].abs().sum(0))
                names = [name for name, moved in named.items() if moved.any()]
                raise ValueError(
                    f"The gradient of {self._snapshot.name} in {', '.join(names[:20])} disagrees "
                    "with finite differences, so part of the forward is hidden from autograd. "
                    "Look for a parameter that passes through math, NumPy, float(), .item(), "
                    ".detach(), torch.tensor() or no_grad, and use torch operations instead. If "
                    "the forward runs a solver, tighten its tolerances."
                )

    def _batches(self) -> list[list[slice]]:
        """Parameters that move together: each by itself where a forward is cheap."""
        count = len(self.theta)
        if count <= 32:
            return [slices(count, 1)]
        if count > 10_000:
            return [[part] for part in slices(count, -(-count // 4))]
        sizes = [parameter.numel() for parameter in self._snapshot.trainable.values()]
        ends = torch.tensor([0, *sizes], device="cpu").cumsum(0).tolist()
        groups = slices(len(sizes), -(-len(sizes) // 32))
        return [[slice(ends[group.start], ends[group.stop]) for group in groups]]

    def _contradicted(self, evaluator: Evaluator, directions: Tensor) -> Tensor:
        def slopes(step: float) -> Tensor:
            """Each output's weighted slope to the right and to the left, (2, D, n c)."""
            theta = self.theta + step * torch.cat([directions, -directions])
            moved = evaluator.outputs(theta, self.rows[None]).unflatten(0, (2, -1))
            right, left = ((moved - self.outputs) * self.vector).flatten(2) / step
            return torch.stack([right, -left])

        claimed = torch.where(directions != 0, directions * self.gradient, 0.0).sum(1)
        near = slopes(_STEPS[0])
        gap = (near.sum(2).mean(0) - claimed).abs()
        rounding = 1e-13 * (self.outputs * self.vector).abs().sum() / _STEPS[0]
        suspect = gap > _SLOPE_TOLERANCE * near.abs().sum(2).mean(0) + rounding
        if not suspect.any():
            return suspect
        # At a kink or in noise the four one-sided slopes differ, and a step that is lost to
        # rounding makes them all 0. Neither proves anything.
        sides = torch.cat([near, slopes(_STEPS[1])]).sum(2)
        scale = torch.minimum(gap, sides.abs().amin(0))
        suspect &= sides.amax(0) - sides.amin(0) < 0.2 * scale
        # Where terms cancel, as in exp(z) - 1 - z, rounding can swallow a short step in one of them
        # alone. A long step then sides with autograd.
        for step in _LONG_STEPS:
            vindicated = (slopes(step).sum(2).mean(0) - claimed).abs() < 0.1 * gap
            suspect &= ~(vindicated & (claimed != 0))
        return suspect

    @torch.no_grad()
    def _choose_point(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Parameters near the start, the rows that are defined there, and their outputs."""
        start, looped = self._snapshot.start, Looped(self._snapshot)
        move = torch.where(start == 0, self.direction.abs(), start * self.direction)
        self._snapshot.has_aliases = True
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
        looped = Looped(self._snapshot)
        for self._snapshot.has_aliases in (False, True):
            again = looped.outputs(self.theta[None], self.rows[None])[0]
            if _close(again, self.outputs, axis=0, tolerance=1e-12):
                return
        raise _random(self._snapshot.name)

    def _differentiate(self) -> Tensor:
        snapshot, theta = self._snapshot, self.theta.clone().requires_grad_()
        try:
            with torch.enable_grad():
                outputs = snapshot(theta, self.rows)
                total = (outputs * self.vector).sum()
            self.last_step = last_step(outputs)
            if not total.requires_grad:
                return torch.zeros_like(self.theta)
            found = torch.autograd.grad(total, [theta, *snapshot.outsiders], allow_unused=True)
        except Exception as error:  # a user's forward may raise anything
            raise not_differentiable(snapshot.name, error) from error
        if all(part is None for part in found[1:]):
            return torch.zeros_like(self.theta) if found[0] is None else found[0]
        if not snapshot.has_aliases:
            snapshot.has_aliases = True
            return self._differentiate()
        raise ValueError(
            f"{snapshot.name} uses a tensor that requires grad but is not reached through its "
            "named_parameters(): one kept only in a plain list, one computed in __init__, or a "
            "parameter captured by a lambda. Use nn.ParameterList or nn.ModuleList, compute it in "
            "forward or a method, or detach it if it is a constant."
        )

    def _matches(self, jacobian: Tensor) -> bool:
        terms = (jacobian * self.vector[..., None]).flatten(0, 1)
        allowed = 1e-8 * terms.abs().sum(0)
        return bool(
            (((terms.sum(0) - self.gradient).abs() <= allowed) | ~self.gradient.isfinite()).all()
        )


def _close(found: Tensor, expected: Tensor, axis: int, tolerance: float = 1e-9) -> bool:
    """Whether they agree wherever `expected` is finite, for its largest entry along `axis`."""
    allowed = tolerance * expected.nan_to_num(0, 0, 0).abs().amax(axis, keepdim=True)
    return bool((((found - expected).abs() <= allowed) | ~expected.isfinite()).all())


def _random(name: str) -> ValueError:
    return ValueError(
        f"{name} is random, or keeps state between calls, even in eval mode. Leave noise to the "
        "likelihood, and pass training=self.training to functional dropout."
    )
