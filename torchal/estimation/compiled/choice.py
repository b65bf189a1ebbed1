"""Whether a search runs generated code. torch serves whatever that cannot."""

import logging
import os
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchal.estimation.solve.objective import Objective
from torchal.estimation.solve.plan import FitPlan
from torchal.models.derivatives.torch_compat import raise_if_out_of_memory
from torchal.numerics.optimiser.lbfgs import LBFGS

if TYPE_CHECKING:
    from torchal.estimation.compiled.walker import Sums

_LOG = logging.getLogger("torchal")
_CHOICES = ("auto", "always", "never")
_CHECKED = 16


def generated(objective: Objective, starts: Tensor, floor: Tensor, solver: LBFGS) -> "Sums | None":
    """The objective as generated code, if a search from these `starts`, (R, S, P), should use it.

    The choice rests on the job's size, and never on what is cached, so a rerun repeats every bit.
    """
    if (choice := os.environ.get("TORCHAL_COMPILE") or "auto") not in _CHOICES:
        raise ValueError(f"TORCHAL_COMPILE={choice!r} is not valid; use one of {_CHOICES}.")
    plan = FitPlan.of(objective.model, objective.data)
    if choice == "never" or not (starts.is_cpu and solver.preconditioned and plan.can_compile):
        return None
    if choice == "auto" and not plan.repays_compiling(
        starts.shape[0] * starts.shape[1], solver.repeats
    ):
        return None
    if not _is_installed() or (program := objective.model.program(objective.data.x)) is None:
        return None
    from torchal.estimation.compiled.walker import Sums

    try:
        sums = Sums.of(objective, program)
        sums.walker(objective.owners)
    except Exception as error:  # a user's likelihood may do anything that torch can run
        raise_if_out_of_memory(error)
        _LOG.info("No code was generated: %s", error)
        return None
    if not _agrees(sums, starts, floor):
        _LOG.info("Generated code was not used: it disagrees with torch.")
        return None
    return sums


@cache
def _is_installed() -> bool:
    return os.name == "posix" and all(map(find_spec, ("llvmlite", "platformdirs")))


def _agrees(sums: "Sums", starts: Tensor, floor: Tensor) -> bool:
    """Whether torch finds the same sums at some of the starts."""
    count, rivals, _ = starts.shape
    chosen = torch.arange(0, count * rivals, -(-count * rivals // _CHECKED) | 1, device="cpu")
    point, owners = starts.flatten(0, 1)[chosen].T, chosen // rivals
    ours, theirs = sums.bordered(point, owners), sums.objective.bordered(point, owners)
    sizes = theirs.diagonal().T.abs()
    sizes[-1] += 1e18 * floor[owners]  # or at a perfect fit, rounding would be compared
    close = (ours - theirs).abs() <= 1e-7 * sizes.sqrt() * sizes.sqrt().unsqueeze(1) + 1e-200
    undefined = ~(ours.sum((0, 1)).isfinite() | theirs.sum((0, 1)).isfinite())
    return bool((close.flatten(0, 1).all(0) | undefined).all())
