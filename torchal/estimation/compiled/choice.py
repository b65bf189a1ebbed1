"""Whether a search runs generated code. torch serves whatever that cannot."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING
from weakref import WeakSet

import torch
from torch import Tensor

from torchal.estimation.solve.objective import Objective
from torchal.estimation.solve.plan import FitPlan
from torchal.models.derivatives.torch_compat import raise_if_out_of_memory
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.walker import Walker

if TYPE_CHECKING:
    from torchal.estimation.compiled.walker import Generated

_LOG = logging.getLogger("torchal")
_CHOICES = ("auto", "always", "never")
_CHECKED = 16
_PASSED: WeakSet[object] = WeakSet()
_REPEATS = ContextVar("repeats", default=1)


@contextmanager
def repeated(times: int) -> Iterator[None]:
    """The fits inside are one of about so many like them, which share the cost of compiling."""
    token = _REPEATS.set(_REPEATS.get() * times)
    try:
        yield
    finally:
        _REPEATS.reset(token)


def walkers(objective: Objective, starts: Tensor) -> Callable[[Tensor], Walker]:
    """Makes the quickest walker, on Gram matrices, for problems with the given owners.

    `objective` has a problem for each data set, and `starts` are (R, S, P).
    """
    # For one data set a check takes as long as the search.
    if code := generated(objective, starts, starts.shape[1], recheck=starts.shape[0] > 1):
        return code.walker
    return objective.walker


def generated(
    objective: Objective, starts: Tensor, rivals: int, *, recheck: bool = False
) -> "Generated | None":
    """The objective as generated code, checked at `starts`, (R, S, P), if the job repays that.

    The job is a search of each data set from `rivals` starts. The choice rests on the job's size
    alone, and never on what is cached, so that a second call repeats every bit of the first.
    Code that has passed before is spared the check, unless it is to `recheck`.
    """
    plan = FitPlan.of(objective.model, objective.data)
    repays = plan.repays_compiling(starts.shape[0] * rivals, _REPEATS.get())
    if not (_is_wanted(starts, repays) and plan.can_compile):
        return None
    if (program := objective.model.program(objective.data.x)) is None:
        return None
    from torchal.estimation.compiled.walker import Generated

    with _if_possible():
        code = Generated(objective, program)
        engine = code.sums.terms.kernel.engine
        if recheck or engine not in _PASSED:
            _require(_agrees(code, starts))
            _PASSED.add(engine)
        return code
    return None


def generated_totals(
    model: BoundModel, term: Callable[..., Tensor], point: Tensor, x: Tensor, *fields: Tensor
) -> Tensor | None:
    """The sums, (R,), of `term(outputs, extra, *fields)` over rows that R fits share, if it pays.

    `point` is theta with `extra` beside it, (R, P + k). `x` and the `fields` are (1, n, ...).
    """
    count, rows, size = len(point), x.shape[1], len(model.start)
    evaluations = _REPEATS.get() * count * rows
    if not _is_wanted(point, evaluations > 2**17) or (program := model.program(x)) is None:
        return None
    from torchal.estimation.compiled.recording import record_row
    from torchal.estimation.compiled.sums import Sums, Terms

    def terms(point: Tensor, counts: Tensor, x: Tensor, *fields: Tensor) -> Tensor:
        outputs = torch.stack(program([*point[:size], *x.flatten()])[: model.output_count])
        return term(outputs.view(1, 1, -1), point[None, size:], *fields).where(counts, 0.0)

    with _if_possible():
        recorded = record_row(terms, point[0], (x, *fields))
        if not _is_wanted(point, evaluations * len(recorded.steps) > 2**25):
            return None
        sums = Sums(Terms.of(recorded, point.shape[1], (x, *fields)), (x, *fields), 1, rows)
        totals = sums.at(point.T, point.new_zeros(count, dtype=torch.long))[0]
        theta, extra = point[:2, :size], point[:2, size:]
        expected = term(model.outputs(theta, x), extra, *fields).sum(1)
        _require(totals[:2].allclose(expected, rtol=1e-7, atol=1e-14, equal_nan=True))
        return totals
    return None


def _is_wanted(example: Tensor, repays: bool) -> bool:
    if (choice := os.environ.get("TORCHAL_COMPILE") or "auto") not in _CHOICES:
        raise ValueError(f"TORCHAL_COMPILE={choice!r} is not valid; use one of {_CHOICES}.")
    is_chosen = repays if choice == "auto" else choice == "always"
    return is_chosen and example.is_cpu and _is_installed()


@contextmanager
def _if_possible() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a user's likelihood may do anything that torch can run
        raise_if_out_of_memory(error)
        _LOG.info("No generated code is used: %s", error)


def _require(agrees: bool) -> None:
    if not agrees:
        raise NotImplementedError("it disagrees with torch")


@cache
def _is_installed() -> bool:
    return os.name == "posix" and all(map(find_spec, ("llvmlite", "platformdirs")))


def _agrees(code: "Generated", starts: Tensor) -> bool:
    """Whether torch finds the same sums at some of the starts."""
    count, rivals, _ = starts.shape
    chosen = torch.arange(0, count * rivals, -(-count * rivals // _CHECKED) | 1, device="cpu")
    point, owners = starts.flatten(0, 1)[chosen].T, chosen // rivals
    ours, theirs = code.bordered(point, owners), code.objective.bordered(point, owners)
    sizes = theirs.diagonal().T.abs()
    # At a perfect fit the value is all rounding, in proportion to what the parameters contribute.
    sizes[-1] += 1e-10 * (sizes[:-1] * point.square()).sum(0)
    close = (ours - theirs).abs() <= 1e-7 * sizes.sqrt() * sizes.sqrt().unsqueeze(1) + 1e-200
    undefined = ~(ours.sum((0, 1)).isfinite() | theirs.sum((0, 1)).isfinite())
    return bool((close.flatten(0, 1).all(0) | undefined).all())
