"""Fits that get a weak prior when, and only when, their data cannot identify the parameters.

The prior is N(0, (width size)^2). Each parameter's size comes from the module's start, and the one
width from the data, by MacKay's update of the evidence.
"""

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.noise import guess_noise
from torchal.estimation.solve.pipeline import Estimate, estimate
from torchal.estimation.tiles import information_root
from torchal.learning.strategy import Setting
from torchal.models.model import BoundModel
from torchal.numerics.linalg import estimable, gram_root, whiten
from torchal.numerics.optimiser.lbfgs import LBFGS, Status

_GLANCE = LBFGS(max_iterations=30)
_FIRST_WIDTH = 10.0
_CAUTION = 1.5
"""One width cannot suit every parameter, and too narrow a prior does more harm than too wide."""
_WIDENING = 4.0
_ROUNDS = 20
_SETTLED = 1.5
"""A width that would change by a smaller factor stays as it is."""


def regularised_estimate(setting: Setting, data: Observations, starts: Tensor) -> Estimate:
    """As `estimate`. A model's own prior is left to do the job alone."""
    model = setting.model
    if model.has_prior:
        return estimate(model, data, starts)
    # A search that runs away is the costliest kind, so at first only a glance is taken.
    free = estimate(model, data, starts, solver=_GLANCE)
    unfinished = free.status == Status.OUT_OF_ITERATIONS
    (loose,) = torch.where(unfinished | _unidentified(setting, data, free))
    if len(loose) == 0:
        return free
    held = _with_ridge(model, data[loose], starts[loose], free.select(loose))
    fits = free.replace(loose, held)
    (slow,) = torch.where(unfinished[loose] & ~_unidentified(setting, data[loose], held))
    if len(slow) == 0:
        return fits
    slow = loose[slow]
    released = estimate(model, data[slow], torch.stack([fits.theta[slow], free.theta[slow]], 1))
    sound = (released.status == Status.CONVERGED) & ~_unidentified(setting, data[slow], released)
    return fits.replace(slow[sound], released.select(sound))


def _unidentified(setting: Setting, data: Observations, fits: Estimate) -> Tensor:
    """Which fits ran off, or leave predictions undetermined, or have errors that dwarf them."""
    model = setting.model
    root = information_root(model, fits.weighed(model, data), fits.theta)
    basis, null = whiten(root)
    loose = fits.status == Status.UNBOUNDED
    if not model.is_linear:  # there, large errors need not reach the predictions
        errors = basis.norm(dim=2) * fits.dispersion.sqrt()[:, None] / _sizes(model)
        scale = (fits.theta / _sizes(model)).square().mean(1).sqrt().clamp(min=1)
        loose |= errors.amax(1) > scale
    (blind,) = torch.where(null.flatten(1).any(1) & ~loose)
    if len(blind) and model.is_linear:
        # Redundancy that no input can see, such as a softmax's shift, is harmless.
        nodes, weights = (part[None] for part in setting.population.quadrature(model.device))
        target = setting.once(
            "visible", lambda: model.information_root(model.start[None], nodes, weights)
        )
        blind = blind[~estimable(target, root[blind].norm(dim=1), null[blind], together=True)]
    return loose.index_fill(0, blind, True) & (fits.status != Status.NOT_FINITE)


def _with_ridge(model: BoundModel, data: Observations, starts: Tensor, free: Estimate) -> Estimate:
    """Fits at the width that the evidence suggests, or wider if that strays from `free`."""
    sizes, count = _sizes(model), len(model.start)
    noise = torch.where(
        free.dispersion.isnan(), guess_noise(model, data).dispersion, free.dispersion
    )
    # The edge of the free fit's confidence region, at about 95%.
    worst = free.objective + noise * (count / 2 + (2 * count) ** 0.5)
    width, least = torch.full_like(worst, _FIRST_WIDTH), torch.ones_like(worst)
    moving = torch.arange(len(width), device=width.device)
    fits = latest = estimate(model, data, starts, (width[:, None] * sizes) ** -2)
    for _ in range(_ROUNDS):
        prior = latest.prior_precision(model)
        root = information_root(model, latest.weighed(model, data[moving]), latest.theta)
        used = (root @ whiten(gram_root(root, prior)).basis).square().sum((1, 2))
        rejected = latest.objective - (prior * latest.theta.square()).sum(1) / 2 > worst[moving]
        least[moving] = torch.where(rejected, _WIDENING * width[moving], least[moving])
        likeliest = ((latest.theta / sizes).square().sum(1) / used).sqrt()
        wanted = (_CAUTION * likeliest).fmax(least[moving])
        unsettled = (wanted / width[moving]).log().abs().exp() > _SETTLED
        moving = moving[unsettled]
        if len(moving) == 0:
            break
        width[moving] = wanted[unsettled]
        warm = torch.where(rejected[unsettled, None], free.theta[moving], fits.theta[moving])
        latest = estimate(model, data[moving], warm[:, None], (width[moving, None] * sizes) ** -2)
        fits = fits.replace(moving, latest)
    return fits


def _sizes(model: BoundModel) -> Tensor:
    return model.scatter(torch.ones_like(model.start)) - model.start
