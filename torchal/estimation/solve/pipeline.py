"""Maximum likelihood for many data sets at once, from several starts each."""

from dataclasses import replace

import torch
from torch import Tensor

from torchal.estimation.diagnostics.doubts import Doubts, doubts, on_saddle
from torchal.estimation.diagnostics.separation import separated
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import ADRIFT, Estimate
from torchal.estimation.solve.noise import (
    Noise,
    differs_by_output,
    grows,
    guess_noise,
    known_noise,
    measure_noise,
    needs_scale,
    with_noise,
    with_noise_at,
)
from torchal.estimation.solve.plan import DEFAULT_RESTARTS, FitPlan, sample_rows, traits_of
from torchal.estimation.solve.scouting import scouted_starts
from torchal.estimation.solve.search import search
from torchal.estimation.solve.starts import unsaturated, with_data_start
from torchal.estimation.tiles import fitted_outputs
from torchal.models.likelihoods import Gaussian
from torchal.models.model import BoundModel
from torchal.numerics.chunks import halving_tiles
from torchal.numerics.optimiser.lbfgs import LBFGS, Minimum, Status

_GLANCE = 20
_CENSORED_ITERATIONS = 200
_REWEIGHTING_ROUNDS = 100
_ROUNDS_WITHOUT_CONVERGENCE = 2


@halving_tiles
def estimate(
    model: BoundModel,
    data: Observations,
    starts: Tensor,
    ridge: Tensor | None = None,
    *,
    solver: LBFGS = LBFGS(),  # noqa: B008
) -> Estimate:
    """Fit each data set from each of its `starts`, (R, S, P), and keep its best.

    `ridge`, (R, P), is added to the precision of the model's prior. Without one, a fit that finds
    nothing where the data show something is not converged, and given several starts it looks wider.
    """
    model.likelihood.check_settled()
    data = data.filled()
    fits = from_starts(model, data, starts, ridge, solver)
    plan = FitPlan(model)
    if ridge is not None or model.is_linear or not plan.affords_fisher:
        return fits
    found = doubts(model, sample_rows(model, data), fits)
    adrift = found.adrift
    if starts.shape[1] > 1 and plan.affords_probes:
        lost = found.misses & (fits.status != Status.UNBOUNDED) | (fits.status == Status.NOT_FINITE)
        if starts.shape[1] > 2 * DEFAULT_RESTARTS and not plan.model_starts_itself:
            lost |= found.trivial  # who pays for many starts is served even where nothing shows
        if lost.any():
            fits = _searched_wider(model, data, fits, found, lost.nonzero()[:, 0], solver)
            adrift = doubts(model, sample_rows(model, data), fits).adrift
    if model.has_prior:  # which may rightly hold a fit flat
        return fits
    adrift &= fits.status == Status.CONVERGED
    return fits._replace(status=fits.status.masked_fill(adrift, ADRIFT))


def _searched_wider(
    model: BoundModel,
    data: Observations,
    fits: Estimate,
    found: Doubts,
    lost: Tensor,
    solver: LBFGS,
) -> Estimate:
    """Those of the `lost` fits are replaced for which a far start finds more than noise."""
    data, failed = data[lost], fits.status[lost] == Status.NOT_FINITE
    free = found.idle[lost] | (failed | found.trivial[lost])[:, None]
    glance = replace(solver, max_iterations=min(solver.max_iterations, _GLANCE))
    seen = from_starts(
        model, data, scouted_starts(model, data, fits.theta[lost], free), None, glance
    )
    judged = doubts(model, sample_rows(model, data), seen)
    better = ~judged.trivial & (judged.unexplained < 0.99 * found.unexplained[lost])
    if model.has_prior:
        better &= seen.objective < fits.objective[lost]
    (kept,) = torch.where((better | failed) & (seen.status != Status.NOT_FINITE))
    if len(kept) == 0:
        return fits
    starts = torch.cat([seen.theta[kept, None], seen.starts[kept]], dim=1)
    return fits.replace(lost[kept], from_starts(model, data[kept], starts, None, solver))


def from_starts(
    model: BoundModel, data: Observations, starts: Tensor, ridge: Tensor | None, solver: LBFGS
) -> Estimate:
    """As `estimate`, for `filled` data, but a fit that finds nothing is taken at its word."""
    starts = with_data_start(model, data, starts)
    if model.is_linear and not traits_of(model).is_normal:
        starts = unsaturated(model, data, starts)
    has_prior = model.has_prior or ridge is not None
    ridge = torch.zeros_like(starts[:, 0]) if ridge is None else ridge.expand_as(starts[:, 0])
    prior = model.prior_precision + ridge if has_prior else None
    if model.likelihood.estimates_dispersion:
        minimum, noise = _with_unknown_noise(model, data, starts, prior, solver)
    else:
        minimum, noise = _with_known_noise(model, data, starts, prior, solver), known_noise(data.y)
    fits = Estimate(*minimum[:4], *noise, starts, ridge)
    return fits._replace(status=_verdicts(model, data, fits))


def _verdicts(model: BoundModel, data: Observations, fits: Estimate) -> Tensor:
    """The searches' statuses, corrected for what a search cannot see by itself."""
    status = fits.status
    if not model.is_linear:
        stalled = status.index_fill(0, on_saddle(model, data, fits), Status.STALLED)
        status = stalled.where(status == Status.CONVERGED, status)
    if traits_of(model).saturates and not model.has_prior and FitPlan(model).affords_fisher:
        unbounded = status.index_fill(
            0, separated(model, data, fits.theta, fits.ridge)[0], Status.UNBOUNDED
        )
        status = unbounded.where(status != Status.NOT_FINITE, status)
    return status


def _with_known_noise(
    model: BoundModel, data: Observations, starts: Tensor, prior: Tensor | None, solver: LBFGS
) -> Minimum:
    if grows(model):
        # The likelihood is infinite wherever a mean crosses 0, so approach with the noise held.
        held = with_noise_at(model, data, _rough_means(data))
        starts = search(model, Gaussian(1.0), held, starts, prior, solver).point[:, None]
    return search(model, model.likelihood, data, starts, prior, solver)


def _with_unknown_noise(
    model: BoundModel, data: Observations, starts: Tensor, prior: Tensor | None, solver: LBFGS
) -> tuple[Minimum, Noise]:
    """The weights and the prior's pull depend on the noise, and the noise on the fit: alternate."""

    scaled = needs_scale(model, data)

    def refit(
        index: Tensor | slice, starts: Tensor, noise: Noise, solver: LBFGS, first: bool
    ) -> tuple[Minimum, Noise]:
        own, likelihood = data[index], model.likelihood
        pull = None if prior is None else noise.dispersion.nan_to_num()[:, None] * prior[index]
        held = with_noise(model, own, noise)
        if grows(model):
            means = _rough_means(own) if first else fitted_outputs(model, own.x, starts[:, 0])
            held, likelihood = with_noise_at(model, held, means), Gaussian(1.0)
        if first and scaled:  # least squares needs no scale, and shows one
            held, likelihood = replace(held, noise_scale=None, censored=None), Gaussian(1.0)
        minimum = search(model, likelihood, held, starts, pull, solver)
        return minimum, measure_noise(model, own, minimum.point, pull, noise)

    if prior is None and not (grows(model) or differs_by_output(model) or scaled):
        return refit(slice(None), starts, known_noise(data.y), solver, first=True)
    best, noise = refit(slice(None), starts, guess_noise(model, data), solver, first=True)
    (moving,) = torch.where(best.status != Status.NOT_FINITE)
    if data.censored is not None:
        solver = replace(solver, max_iterations=min(solver.max_iterations, _CENSORED_ITERATIONS))
    for round_ in range(_REWEIGHTING_ROUNDS):
        if len(moving) == 0:
            break
        theta, assumed = best.point[moving], Noise(*(field[moving] for field in noise))
        found, measured = refit(moving, theta[:, None], assumed, replace(solver, damping=0), False)
        moved = ((found.point - theta).abs() > 1e-10 * theta.abs()).any(1) & (found.iterations > 0)
        change = (measured.dispersion / assumed.dispersion).log().abs()
        if data.censored is not None:  # what only limits bear on can drift for ever, to no effect
            moved &= change > 1e-8
        moved |= change > 1e-2
        hopeful = (found.status == Status.CONVERGED) | (round_ < _ROUNDS_WITHOUT_CONVERGENCE)
        found = found._replace(iterations=found.iterations + best.iterations[moving])
        for kept, new in zip((*best, *noise), (*found, *measured), strict=True):
            kept[moving] = new
        moving = moving[moved & hopeful]
    best.status.index_fill_(0, moving, Status.OUT_OF_ITERATIONS)
    return best, noise


def _rough_means(data: Observations) -> Tensor:
    """The responses' sizes, with the smallest tenth raised.

    One that fell near 0 by chance would get all the weight, and hold the fit there for good.
    """
    sizes = data.y.abs()
    rank = min(sizes.shape[1] // 10 + 2, sizes.shape[1])
    return sizes.maximum(sizes.kthvalue(rank, dim=1, keepdim=True).values)
