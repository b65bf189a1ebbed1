"""The fit of a network: several searches, each tuned by the evidence, and their average."""

import torch
from torch import Tensor

from torchal.estimation.evidence.average import Average
from torchal.estimation.evidence.ensemble import Ensemble, Member
from torchal.estimation.evidence.held_out import tuned_on_held_out_rows
from torchal.estimation.evidence.posterior import without_copies
from torchal.estimation.evidence.priors import by_layer
from torchal.estimation.evidence.tuning import Tuned, Tuner
from torchal.estimation.evidence.units import Units
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.noise import Noise
from torchal.estimation.solve.plan import FitPlan
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.lbfgs import Status
from torchal.numerics.streams import Streams

_ROUNDS, _BRIEF_ROUNDS = 25, 9
_CAUTION = 1.4
"""Laplace's approximation takes the hidden units as given, though they too were fitted to the data.
Uncorrected, the noise comes out too small."""
_TEMPERING, _BRIEF_TEMPERING = 0.8, 0.25
"""The members' shares follow their evidence to this power over the root of the rows, which
is how its error grows. In choosing inputs, the runners-up count for more: where they disagree is
where to look."""
_LEAST_SHARE = 0.02
"""Of the leader's. A member with less is left out."""


def network_estimate(
    model: BoundModel, data: Observations, seed: int, members: int, *, brief: bool = False
) -> Estimate:
    """An ensemble for each data set. A `brief` fit is good enough to choose inputs by."""
    data = without_copies(model, data)
    units, count = Units.of(model, data), len(data.y)
    members = 1 if model.is_linear else members
    normal = Streams(seed, range(1), model.device).normal(
        f"members {data.y.shape[1]}", members, len(model.start)
    )
    searches = by_layer(model, data, units, normal.expand(count, -1, -1))
    if FitPlan.of(model, data).affords_evidence:
        corrections = () if model.is_linear else (_CAUTION, True)
        tuner = Tuner(_BRIEF_ROUNDS if brief else _ROUNDS, *corrections)
        tuned = tuner.tune(model, data, units, searches)
    else:  # the last search is the one that keeps a trained module
        searches, members = searches.select(slice(members - 1, None, members)), 1
        tuned = tuned_on_held_out_rows(model, data, units, searches)

    evidence, order = tuned.evidence.view(count, members).sort(descending=True, stable=True)
    power = (_BRIEF_TEMPERING if brief else _TEMPERING) / data.y.shape[1] ** 0.5
    shares = (power * (evidence - evidence[:, :1])).exp().nan_to_num(0)
    shares[:, 0] = 1
    if isinstance(model.module, Average):  # or each refit would multiply its size
        shares[:, 1:] = 0
    shares = shares.where(shares >= _LEAST_SHARE, 0)
    shares = shares / shares.sum(1, keepdim=True)
    # The leader stands in for those left out, which need not even be finite.
    order = order.where(shares > 0, order[:, :1])
    order = order + members * torch.arange(count, device=model.device)[:, None]
    ranked = [Tuned(*(field[places] for field in tuned)) for places in order.T[shares.any(0)]]
    ensemble = Ensemble(tuple(map(_member, shares.T, ranked, [units] * members)))

    def averaged(values: list[Tensor]) -> Tensor:
        return torch.einsum("rm,mr...->r...", shares[:, : len(ranked)], torch.stack(values))

    leader, unknown = ranked[0], model.likelihood.estimates_dispersion
    variances = averaged([each.measured[:, None] * each.spread for each in ranked])
    dispersion = variances.mean(1)
    freedom = averaged([each.freedom for each in ranked])
    finite = evidence[:, 0].isfinite()
    return Estimate(
        ensemble.members[0].theta,
        leader.objective * leader.dispersion,
        torch.where(finite, Status.CONVERGED, Status.NOT_FINITE),
        leader.iterations,
        dispersion if unknown else torch.ones_like(dispersion),
        (variances / dispersion[:, None]).nan_to_num(1.0),
        freedom if unknown else torch.full_like(freedom, torch.inf),
        torch.stack([units.theta(u) for u in searches.point.view(count, members, -1).unbind(1)], 1),
        torch.ones_like(leader.point),
        ensemble,
    )


def _member(share: Tensor, tuned: Tuned, units: Units) -> Member:
    noise = Noise(tuned.dispersion, tuned.spread, tuned.freedom)
    return Member(share, units.theta(tuned.point), units.around(tuned.point, tuned.widths), noise)
