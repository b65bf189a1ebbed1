"""The best minimum of each data set's objective, from several starts."""

from dataclasses import replace

import torch
from torch import Tensor

from torchal.estimation.objective import Objective, Observations
from torchal.models.likelihoods import Gaussian, Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.descent import ROUNDING
from torchal.numerics.lbfgs import LBFGS, Minimum, Status

MANY_ROWS = 2**16
"""From here on, the starts compete on a sample of the rows, and only the winner sees them all."""

_SAMPLE_ROWS = 2**13
_REFINING_ITERATIONS = 20


def affords_fisher(model: BoundModel) -> bool:
    """Whether Fisher matrices pay for themselves. A linear model needs only a few."""
    count = len(model.start)
    return count <= 200 or (count <= 2000 and model.function.is_linear)


def search(
    model: BoundModel,
    likelihood: Likelihood,
    data: Observations,
    starts: Tensor,
    prior: Tensor | None,
    solver: LBFGS,
) -> Minimum:
    """One minimum for each data set, given its `starts`, (R, S, P), and `prior` precision."""
    count = data.y.shape[1]
    if count < MANY_ROWS or model.function.is_linear or not affords_fisher(model):
        return _compete(model, likelihood, data, starts, prior, solver)

    rough = starts[:, 0]
    if starts.shape[1] > 1 or solver.damping > 0:
        share = None if prior is None else prior * (_SAMPLE_ROWS / count)
        loose = replace(solver, tolerance=1e-6)
        rough = _compete(model, likelihood, sample_rows(data), starts, share, loose).point
    # So many rows make the Fisher matrix all but exact: it can be held, and the last step trusted.
    most = min(solver.max_iterations, _REFINING_ITERATIONS)
    brief = LBFGS(max(solver.tolerance, 1e-14), most, damping=0, near=0.1)
    best = _compete(model, likelihood, data, rough[:, None], prior, brief)
    (misled,) = torch.where(best.status != Status.CONVERGED)
    if len(misled) == 0:
        return best
    starts = torch.cat([starts, best.point[:, None]], dim=1)[misled]
    prior = None if prior is None else prior[misled]
    again = _compete(model, likelihood, data[misled], starts, prior, solver)
    return Minimum(*(own.index_copy(0, misled, new) for own, new in zip(best, again, strict=True)))


def sample_rows(data: Observations) -> Observations:
    """A few thousand rows, at even steps with an irrational jitter that no period can match."""
    count = data.y.shape[1]
    if count <= _SAMPLE_ROWS:
        return data
    steps = torch.arange(_SAMPLE_ROWS, dtype=torch.float64, device=data.y.device)
    return data[:, ((steps + (steps * 5**0.5).frac()) * (count / _SAMPLE_ROWS)).long()]


def _compete(
    model: BoundModel,
    likelihood: Likelihood,
    data: Observations,
    starts: Tensor,
    prior: Tensor | None,
    solver: LBFGS,
) -> Minimum:
    count, rivals, _ = starts.shape
    sets = torch.arange(count, device=starts.device)
    owners = sets.repeat_interleave(rivals)
    if not affords_fisher(model):
        solver = replace(solver, preconditioned=False, tolerance=max(solver.tolerance, 1e-14))
    elif model.function.is_linear:
        constant = isinstance(likelihood, Gaussian) and not likelihood.power
        solver = replace(solver, damping=0, near=torch.inf if constant else solver.near)
    floor = _rounding_floor(likelihood, data)[owners]
    with torch.inference_mode():  # small fits spend their time in dispatch, and this cuts it
        minimum = solver.minimize(
            Objective(model, data, owners, prior, likelihood),
            starts.flatten(0, 1),
            box=model.limits if model.is_bounded else None,
            floor=floor,
            rivals=rivals,
        )
    failed = minimum.status == Status.NOT_FINITE
    values = minimum.value.masked_fill(failed, torch.inf).view(count, rivals)
    least, leader = values.min(1, keepdim=True)
    # Mirror images of one optimum differ by rounding: take the first that converged.
    noise = minimum.noise.view(count, rivals).gather(1, leader)
    tied = values <= least + 1e-9 * least.abs() + 4 * noise
    converged = (minimum.status == Status.CONVERGED).view(count, rivals)
    best = sets * rivals + (tied.int() + (tied & converged)).argmax(1)
    return Minimum(*(field[best] for field in minimum))


def _rounding_floor(likelihood: Likelihood, data: Observations) -> Tensor:
    """The value, (R,), that rounding the outputs leaves at a perfect fit."""
    if isinstance(likelihood, Gaussian):
        return ROUNDING**2 * data.scaled(data.y.square() / likelihood.variance(data.y)).sum((1, 2))
    return 1e-22 * data.scaled(torch.ones_like(data.y)).sum((1, 2))
