"""Fits to groups as their user sees them."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from torchal.estimation.groups.effects import Marginal
from torchal.estimation.groups.mixed import Beliefs, Mixed, mixed_estimate
from torchal.estimation.groups.model import GroupedModel
from torchal.estimation.groups.separate import separate_estimate
from torchal.estimation.groups.uncertainty import (
    MixedCovariance,
    MixedUncertainty,
    mixed_covariance,
)
from torchal.estimation.groups.variances import LinearMixed
from torchal.estimation.log_likelihood import log_likelihood_at
from torchal.estimation.observations import Observations
from torchal.estimation.result import Fit
from torchal.estimation.uncertainty.delta_method import Uncertainty
from torchal.models.arrays import Array
from torchal.models.likelihoods import Likelihood
from torchal.models.model import Model
from torchal.models.quantities import entry_names
from torchal.prose import counted, listed


class GroupedFit(Fit):
    """Some parameters have a free value in each group."""

    _model: GroupedModel

    @property
    def x(self) -> Tensor:
        return self._model.split(self._data.x[0])[0].clone()

    @property
    def groups(self) -> list[Hashable]:
        numbers = self._model.split(self._data.x[0])[1]
        return [self._model.labels[number] for number in numbers.tolist()]

    @property
    def group_parameters(self) -> dict[Hashable, dict[str, Tensor]]:
        values = self._model.of_groups(self._best.theta)[0, :-1]
        return dict(zip(self._model.labels, map(self._model.base.unflatten, values), strict=True))

    def _rows(self, x: Array, groups: object) -> Tensor:
        return self._model.rows(x, groups=groups)


class MixedFit(GroupedFit):
    """Some vary at random. `parameters` are a typical group's, and residuals are each group's."""

    def __init__(self, data: Observations, mixed: Mixed, beliefs: Beliefs) -> None:
        super().__init__(mixed.model, data, mixed.fit)
        self._mixed, self._beliefs = mixed, beliefs

    @cached_property
    def model(self) -> Model:
        model, beliefs = self._model.at(self._best.theta[0]), self._beliefs
        marks = self._model.base.unflatten(self._model.base.positive)
        logs = [name for name in beliefs.stated if name in marks and marks[name].all()]
        model = replace(model, positive=list(dict.fromkeys([*model.positive, *logs])))
        if (beliefs.known | beliefs.has_prior).any():
            return replace(model, random=beliefs.stated)
        return replace(model, random={name: max(sd, 1e-100) for name, sd in self.group_sd.items()})

    @property
    def sd(self) -> float | Tensor | None:
        sd = super().sd
        return sd if sd is None or self._mixed.has_freedom else sd * torch.nan

    @property
    def group_sd(self) -> dict[str, float]:
        names = entry_names(self._model.base)
        pairs = zip(self._model.random.tolist(), self._covariance.sds.tolist(), strict=True)
        return {names[entry]: sd for entry, sd in pairs}

    def by_group(self) -> Fit:
        model, base = self._model, self._model.base
        varies = torch.zeros_like(base.positive).index_fill(0, model.random, True)
        names = [name for name, marks in base.unflatten(varies).items() if marks.any()]
        apart = GroupedModel(base, model.labels, [*model.separate, *names], ())
        start = model.of_groups(self._best.theta)[:, :-1].flatten(1)
        start = torch.empty_like(apart.start).scatter(0, apart.places[:-1].flatten(), start[0])
        return GroupedFit(apart, self._data, separate_estimate(apart, self._data, start[None]))

    @cached_property
    def log_likelihood(self) -> float:
        """By Laplace's method, with the variances at their likeliest, so that AICs compare."""
        data = self._data.filled()
        model, fit, sds, _ = mixed = mixed_estimate(
            data, self._mixed, self._beliefs, restricted=False
        )
        given = log_likelihood_at(model, data, fit.outputs(model, data.x), fit.noise)
        penalty = (model.effects / sds).nan_to_num(0, 0, 0).square().sum() / 2
        return float(given - penalty - _linear(data, mixed).solved(sds[None]).log_volume)

    def _refitted(self, likelihood: Likelihood) -> Fit:
        model, fit, sds, _ = self._mixed
        outputs = fit.outputs(model, self._data.x)
        ratio = model.likelihood.noise_variance(outputs) / likelihood.noise_variance(outputs)
        fit = fit._replace(dispersion=fit.dispersion * ratio.log().mean().exp())
        start = Mixed(model.with_likelihood(likelihood), fit, sds)
        mixed = mixed_estimate(self._data.filled(), start, self._beliefs)
        return MixedFit(self._data, mixed, self._beliefs)

    def _remarks(self) -> Iterator[str]:
        yield from super()._remarks()
        logs, beliefs = self._model.base.positive[self._model.random].tolist(), self._beliefs
        kinds = zip(beliefs.known.tolist(), beliefs.has_prior.tolist(), strict=True)
        sds = [
            f"{'log ' * log}{name} {sd:.3g}{' (stated)' * known}{' (with a prior)' * prior}"
            for (name, sd), log, (known, prior) in zip(
                self.group_sd.items(), logs, kinds, strict=True
            )
        ]
        count = counted(len(self._model.labels), "group")
        yield f"The sd between groups, from {count}: {listed(sds)}."

    @cached_property
    def _linear(self) -> LinearMixed:
        return _linear(self._data, self._mixed)

    @cached_property
    def _covariance(self) -> MixedCovariance:
        return mixed_covariance(self._mixed, self._linear, self._beliefs)

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        return MixedUncertainty(self._model, self._data, self._best, self._covariance)

    @property
    def _is_exact(self) -> bool:
        return self._mixed.is_exact

    def _leverage(self) -> Tensor:
        return self._linear.leverages.view_as(self._data.y)

    def _influences(self) -> Tensor:
        return self._linear.influences

    @property
    def _spent_on_groups(self) -> int:
        return max(round(float(self._linear.leverages.sum())) - self._rank, 0)

    @property
    def _noise_parameters(self) -> int:
        return super()._noise_parameters + int((~self._beliefs.known).sum())


def _linear(data: Observations, mixed: Mixed) -> LinearMixed:
    model, fit, sds, _ = mixed
    marginal, at = Marginal(model, data, fit, sds), (fit.theta, model.effects)
    return LinearMixed(marginal, marginal.linearised(*at), *at)
