"""A prior of one width, chosen by the evidence, for a model that has no layers."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchal.estimation.evidence.priors import one_width, sizes_of
from torchal.estimation.evidence.tuning import Tuner
from torchal.estimation.evidence.units import Units
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.tiles import information_root
from torchal.models.model import BoundModel
from torchal.numerics.information import Information
from torchal.numerics.optimiser.lbfgs import LBFGS, Status

_GLANCE = 30
"""A search that runs away is the costliest kind, so at first only a glance is taken."""
_FULL, _WEAK = Tuner(rounds=40), Tuner(rounds=8)
"""A width that the user asked for is settled; one that merely holds a fit need not be."""


def with_one_width(
    model: BoundModel, data: Observations, starts: Tensor, solver: LBFGS
) -> Estimate:
    """Fits under the width with the best evidence, from `starts`, (R, S, P)."""
    free = estimate(model, data, starts, solver=_glance(solver))
    return _held(model, data, free, _FULL, solver)._replace(starts=starts)


def held_if_loose(
    model: BoundModel,
    data: Observations,
    starts: Tensor,
    visible: Callable[[], Tensor],
    solver: LBFGS,
) -> Estimate:
    """As `estimate`, with a weak prior for just the data sets that cannot identify the model.

    `visible` gives a root of the information of all the inputs that matter, (1, P, P).
    """
    free = estimate(model, data, starts, solver=_glance(solver))
    unfinished = free.status == Status.OUT_OF_ITERATIONS
    (loose,) = torch.where(unfinished | _unidentified(model, data, free, visible))
    if len(loose) == 0:
        return free
    held = _held(model, data[loose], free.select(loose), _WEAK, solver)
    fits = free.replace(loose, held)
    (slow,) = torch.where(unfinished[loose] & ~_unidentified(model, data[loose], held, visible))
    if len(slow) == 0:
        return fits
    slow = loose[slow]
    starts = torch.stack([fits.theta[slow], free.theta[slow]], 1)
    released = estimate(model, data[slow], starts, solver=solver)
    sound = released.status == Status.CONVERGED
    sound &= ~_unidentified(model, data[slow], released, visible)
    return fits.replace(slow[sound], released.select(sound))


def _glance(solver: LBFGS) -> LBFGS:
    return LBFGS(max_iterations=_GLANCE, preconditioned=solver.preconditioned)


def _held(
    model: BoundModel, data: Observations, free: Estimate, tuner: Tuner, solver: LBFGS
) -> Estimate:
    """The search from the `free` fit finds the width where y is far from the starts' scale."""
    starts = torch.cat([free.starts, free.theta[:, None]], 1)
    count, rivals, _ = starts.shape
    searches = one_width(model, starts.flatten(0, 1))
    tuned = tuner.tune(model, data, Units.unchanged(model, count), searches)
    best = tuned.evidence.view(count, rivals).argmax(1)
    best += rivals * torch.arange(count, device=best.device)
    return estimate(model, data, tuned.point[best, None], tuned.widths[best] ** -2, solver=solver)


def _unidentified(
    model: BoundModel, data: Observations, fits: Estimate, visible: Callable[[], Tensor]
) -> Tensor:
    """Which fits ran off, or leave predictions undetermined, or have errors that dwarf them."""
    root = information_root(model, fits.weighed(model, data), fits.theta)
    information, loose = Information.from_root(root), fits.status == Status.UNBOUNDED
    blind = information.unseen.any(1)
    if not model.is_linear:  # there, large errors need not reach the predictions
        sizes = sizes_of(model)
        errors = information.basis.norm(dim=2) * fits.dispersion.sqrt()[:, None] / sizes
        loose |= errors.amax(1) > (fits.theta / sizes).square().mean(1).sqrt().clamp(min=1)
    elif blind.any():  # redundancy that no input can see, such as a softmax's shift, is harmless
        blind &= ~information.sees(visible())
    return (loose | blind) & (fits.status != Status.NOT_FINITE)
