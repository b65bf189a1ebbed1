"""An ensemble's fit as its user sees it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from torchal.estimation.diagnostics.lack_of_fit import LackOfFit
from torchal.estimation.evidence.average import Average
from torchal.estimation.evidence.ensemble import Ensemble
from torchal.estimation.evidence.posterior import Posterior
from torchal.estimation.observations import Observations
from torchal.estimation.result import Fit
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import FitPlan
from torchal.estimation.uncertainty.covariance import Covariance, require_dense
from torchal.estimation.uncertainty.delta_method import Uncertainty
from torchal.estimation.uncertainty.intervals import (
    BandKind,
    Interval,
    band_from,
    log_odds,
    takes_log_odds,
)
from torchal.models.arrays import Array
from torchal.models.model import BoundModel, Model
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram_root, identity_like


class EnsembleFit(Fit):
    """Predictions, bands and residuals are the ensemble's. Parameters and their errors are those of
    the member with the best evidence, under its prior."""

    def __init__(
        self, model: BoundModel, data: Observations, best: Estimate, notes: Sequence[str] = ()
    ) -> None:
        super().__init__(model, data, best, notes)
        self.sandwich = False

    @cached_property
    def model(self) -> Model:
        models = [self._model.at(member.theta[0]) for member in self._ensemble.members]
        if len(models) == 1:
            return models[0]
        shares = [float(member.share) for member in self._ensemble.members]
        first, prefixes = models[0], [f"members.{number}." for number in range(len(models))]
        return replace(
            first,
            module=Average([model.module for model in models], shares).eval(),
            bounds={at + name: ends for at in prefixes for name, ends in first.bounds.items()},
            positive=[at + name for at in prefixes for name in first.positive],
            frozen=[at + name for at in prefixes for name in first.frozen],
            inputs=first.columns.names,
        )

    @property
    def message(self) -> str:
        if self._is_large:
            return " ".join(["Held-out rows chose the width of a prior.", *self._notes])
        count = len(self._ensemble.members)
        average = f", and the predictions average {count} fits" * (count > 1)
        spent = f"The data determine about {self._rank} of {len(self._model.start):,} parameters."
        chosen = f"The evidence chose the widths of a prior{average}."
        return " ".join([chosen, spent, *self._notes])

    @property
    def undetermined(self) -> list[str]:
        return self._named(self._posterior.determined[0] < 0.5)

    @property
    def freedom(self) -> float:
        return float(self._best.freedom)

    def band(
        self, x: Array, level: float = 0.95, *, kind: BandKind = "mean", groups: object = None
    ) -> Interval:
        model, rows = self._model, self._rows(x, groups)[None]
        transform = log_odds if takes_log_odds(model, kind) else None
        centres, variances = self._ensemble.moments(model, self._data, rows, transform)
        if model.likelihood.estimates_dispersion and model.likelihood.can_simulate:
            # Where there is no noise, the residuals are what the network cannot follow.
            misfit = self._best.dispersion[:, None, None] * self._best.spread[:, None]
            variances = variances + misfit * model.likelihood.noise_variance(centres)
        linear = centres[0], variances[0].sqrt()
        limits = band_from(model, self._best, linear, self.freedom, level, kind)
        return Interval(*(field.squeeze(1) for field in limits))

    def lack_of_fit(self) -> LackOfFit | None:
        return None  # its tests count parameters, and take no account of a prior that was fitted

    @property
    def _ensemble(self) -> Ensemble:
        assert self._best.ensemble is not None
        return self._best.ensemble

    @cached_property
    def _posterior(self) -> Posterior:
        return self._ensemble.members[0].posterior(self._model, self._data)

    @property
    def _rank(self) -> int:
        return round(float(self._posterior.determined.sum()))

    @property
    def _is_large(self) -> bool:
        return not FitPlan.of(self._model, self._data).affords_evidence

    def _leverage(self) -> Tensor | None:
        if self._is_large:
            return None
        factors = self._ensemble.members[0].factors(self._model, self._data)
        return self._posterior.variances(factors).view_as(self._data.y)

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        require_dense(self._model)
        leader = self._ensemble.members[0]
        factors = leader.factors(self._model, self._data)
        information = Information.from_root(gram_root(factors, torch.ones_like(leader.theta)))
        root = leader.coordinates.chain(identity_like(factors)[None]) @ information.basis
        known = Covariance(root, information, self._best.freedom)
        return Uncertainty(self._model, self._data, self._best, known)
