"""Checks, on a few rows, that a module is a smooth function of each row and its parameters alone.

Fits and pools run the same ones, and every refusal rests on float64.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from torchal.errors import ModuleError
from torchal.models.derivatives.backends import Evaluator, Looped, Mapped
from torchal.models.derivatives.batch import Batch, Forward, Inputs
from torchal.models.derivatives.probe import LARGE, Probe, trial
from torchal.models.derivatives.snapshot import Snapshot
from torchal.models.derivatives.torch_compat import raise_if_out_of_memory
from torchal.numerics.chunks import slices

_STEPS = (1e-5, 1e-4)
_LONG_STEPS = (1e-2, 0.25)
_SOLVER_ERROR = 1e-3
"""An adaptive solver's results, and their derivatives, are only about this accurate."""


def checked_copy(
    module: nn.Module,
    rows: Inputs,
    frozen: Collection[str],
    forward: Forward | None = None,
    *,
    precise: bool = False,
) -> Probe:
    """The probe of a copy, in the module's own dtype unless `precise`. Float64 settles a doubt."""
    with trial():
        probe = Probe(Snapshot(module, rows, frozen, forward, precise=precise), rows)
        if probe.leaves_autograd or _mixing(probe):
            judge = probe if precise else Probe(Snapshot(module, rows, frozen, forward), rows)
            require_independent_rows(judge)
            require_true_gradient(judge, Looped(judge.snapshot))
    return probe


def require_independent_rows(probe: Probe) -> None:
    if evidence := _mixing(probe):
        raise ModuleError(
            f"{probe.snapshot.name} mixes rows: {evidence}. Each output must depend on its own row "
            "only; replace statistics of the batch, such as x.max() or a BatchNorm without "
            "running statistics, by constants, and tighten the tolerances of any solver."
        )


@torch.no_grad()
def _mixing(probe: Probe) -> str:
    """What shows that a row's output depends on the other rows, if anything does."""
    try:
        return _mixing_without_branches(probe)
    except Exception as error:  # vmap raises on a branch, and a forward may raise anything
        raise_if_out_of_memory(error)
    # A solver chooses its steps for the whole batch, which moves the last digits.
    looped, theta, rows = Looped(probe.snapshot), probe.theta[None], probe.rows
    if len(probe.theta) > LARGE or not probe.snapshot.is_precise or isinstance(rows, Batch):
        alone = torch.cat([looped.outputs(theta, row[None]) for row in rows.split(1)], 1)
        return _difference(alone, probe.outputs[None], _slack(probe, probe.outputs[None]))
    outputs, backwards = zip(*(looped.pullback(theta, r[None]) for r in rows.split(1)), strict=True)
    slack = _slack(probe, probe.outputs[None])
    if evidence := _difference(torch.cat(outputs, 1), probe.outputs[None], slack):
        return evidence
    # A term behind a parameter that starts small hides in that slack, but not in its derivative.
    terms = torch.cat(
        [back(v[None, None]) for back, v in zip(backwards, probe.vector, strict=True)]
    )
    slack = _SOLVER_ERROR * slack.sum() / probe.theta.abs().clamp(min=1)
    slack += _SOLVER_ERROR**0.5 * terms.abs().sum(0)
    return _difference(terms.sum(0), probe.gradient, slack, "a derivative is")


def _mixing_without_branches(probe: Probe) -> str:
    """The same kernels must then give a row the same digits, whichever rows stand beside it."""
    mapped, rows, theta = Mapped(probe.snapshot), probe.rows, probe.theta[None]
    if len(probe.theta) <= LARGE:  # the start may shut a term off, or dwarf it
        draws = probe.direction
        theta = torch.stack([probe.theta, draws, draws.abs(), -draws.abs()])
    together = mapped.outputs(theta, rows[None])
    rounding = probe.rounding * together.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    places, half = torch.arange(len(rows), device=rows.device), len(rows) // 2
    for kept, neighbours in (
        (slice(half), places.clamp(max=half - 1)),
        (slice(half, None), places.clamp(min=half)),
    ):
        moved = mapped.outputs(theta, rows[neighbours][None])
        if evidence := _difference(moved[:, kept], together[:, kept], rounding):
            return evidence
    alone = mapped.outputs(theta, rows[None, :1])
    return _difference(alone, together[:, :1], _slack(probe, together))


def _slack(probe: Probe, outputs: Tensor) -> Tensor:
    """How far other kernels or a solver's other steps may move `outputs`, (R, n, c)."""
    finite = outputs.nan_to_num(0, 0, 0)
    spread = finite.amax(1, keepdim=True) - finite.amin(1, keepdim=True)
    size = finite.abs().amax((1, 2), keepdim=True)
    return _SOLVER_ERROR * spread + probe.rounding**0.5 * size


def _difference(found: Tensor, expected: Tensor, allowed: Tensor, what: str = "a row gives") -> str:
    differs = expected.isfinite() & ~((found - expected).abs() <= allowed)
    if not differs.any():
        return ""
    first, second = expected[differs][0].item(), found[differs][0].item()
    return f"{what} {first:.6g} in one batch, and {second - first:+.3g} more in another"


@torch.no_grad()
def require_true_gradient(probe: Probe, evaluator: Evaluator) -> None:
    """Refuse a module whose finite differences agree with each other but not with autograd."""
    if not probe.leaves_autograd:
        return
    size = torch.where(probe.theta == 0, 1.0, probe.theta.abs())
    for parts in _batches(probe.snapshot):
        signs = size.new_zeros(len(parts), len(size))
        for sign, part in zip(signs, parts, strict=True):
            sign[part] = probe.direction[part].sign()
        # A step that the outputs' rounding swallows is lengthened until it shows.
        for length in size, size.clamp(min=1), 1e3 * size.clamp(min=1):
            wrong, unseen = _contradicted(probe, evaluator, signs * length)
            if wrong.any():
                raise _hidden_gradient(probe.snapshot, signs[wrong].abs().sum(0))
            if not len(signs := signs[unseen]):
                break


def _hidden_gradient(snapshot: Snapshot, moved: Tensor) -> ModuleError:
    names = [name for name, part in snapshot.unflatten(moved).items() if part.any()]
    return ModuleError(
        f"The gradient of {snapshot.name} in {', '.join(names[:20])} disagrees "
        "with finite differences, so part of the forward is hidden from autograd. "
        "Look for a parameter that passes through math, NumPy, float(), .item(), "
        ".detach(), torch.tensor() or no_grad, and use torch operations instead. If "
        "the forward runs a solver, tighten its tolerances."
    )


def _batches(snapshot: Snapshot) -> list[list[slice]]:
    """Parameters that move together: each by itself where a forward is cheap."""
    count = len(snapshot.start)
    if count <= 32:
        return [slices(count, 1)]
    if count > LARGE:
        return [[part] for part in slices(count, -(-count // 4))]
    sizes = [parameter.numel() for parameter in snapshot.trainable.values()]
    ends = torch.tensor([0, *sizes], device="cpu").cumsum(0).tolist()
    groups = slices(len(sizes), -(-len(sizes) // 32))
    return [[slice(ends[group.start], ends[group.stop]) for group in groups]]


def _contradicted(probe: Probe, evaluator: Evaluator, directions: Tensor) -> tuple[Tensor, Tensor]:
    """The directions, (D, P), in which autograd is wrong, and those too short to tell."""

    def slopes(step: float) -> Tensor:
        """Each output's weighted slope to the right and to the left, (2, D, n c)."""
        theta = probe.theta + step * torch.cat([directions, -directions])
        moved = evaluator.outputs(theta, probe.rows[None]).unflatten(0, (2, -1))
        right, left = ((moved - probe.outputs) * probe.vector).flatten(2) / step
        return torch.stack([right, -left])

    claimed = torch.where(directions != 0, directions * probe.gradient, 0.0).sum(1)
    near = slopes(_STEPS[0])
    gap, steepness = (near.sum(2).mean(0) - claimed).abs(), near.abs().sum(2).mean(0)
    rounding = 1e-13 * (probe.outputs * probe.vector).abs().sum() / _STEPS[0]
    suspect, unseen = gap > _SOLVER_ERROR * steepness + rounding, steepness < 10 * rounding
    if not suspect.any():
        return suspect, unseen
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
    return suspect, unseen
