"""Fits to a campaign whose rounds may differ, and are too few to show that they do not."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence

from torch import Tensor

from torchal.estimation.groups.fitting import grouped_fit, in_groups
from torchal.estimation.growth import with_growth
from torchal.estimation.result import Fit
from torchal.estimation.solve.starts import linear_parameters
from torchal.estimation.uncertainty.levels import critical_value
from torchal.models.group_sd import GroupSd
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel
from torchal.models.quantities import entry_names
from torchal.numerics.optimiser.curvature import Limits

MOST_VARYING = 6

_LOG_SD = 0.2
"""The scale of the prior on a relative sd. Potencies often shift by 10% to 30% between days."""
_REJECTED = 0.01


class Variation:
    """The entries that differ between rounds: each one's sd, or None to give it a weak prior.

    The sds of positive entries, and of those named `relative`, are shares of their values.
    """

    def __init__(
        self, model: BoundModel, sds: Mapping[str, float | None], relative: Collection[str] = ()
    ) -> None:
        self._model, self._sds, self._relative = model, sds, relative
        self._places = {name: place for place, name in enumerate(entry_names(model))}

    def fitted(
        self, pooled: Fit, rounds: Sequence[Hashable], rows: Tensor, stated: Likelihood
    ) -> Fit:
        """From the fit that takes all `rounds` as one. `rows` are those that bear on the model.

        A plate's gain or background would pass for a wrong shape. So where the model is rejected,
        its heights may differ too, if that is all that was wrong.
        """
        theta, scales = pooled._best.theta[0, : len(self._places)], self._scales(pooled)
        model = _with_positive(pooled._model, scales)

        def under(sds: Mapping[str, float | None]) -> Fit:
            random = self._beliefs(sds, theta, model.positive, rows, float(pooled.sd or 1))
            if not random:
                return with_growth(pooled, stated)
            grouped = in_groups(model, pooled._data, rounds, (), random)
            return with_growth(grouped_fit(*grouped, pooled._best, random), stated)

        usual = self._with_whole_plots(pooled.x, rounds)
        fit = under(usual)
        if not fit.group_sd or len(set(rounds)) < 2 or rejection(fit) is None:
            return fit
        marks = linear_parameters(self._model, rows[None], theta).tolist()
        heights = [name for name, place in self._places.items() if marks[place]]
        sds = {**dict.fromkeys(heights), **usual}
        if not len(usual) < len(sds) <= MOST_VARYING:
            return fit
        wider = under(sds)
        return wider if wider.converged and rejection(wider) is None else fit

    def found(self, fit: Fit) -> Tensor:
        """Each entry's sd in a fit that was `fitted`, in the entry's own units, (1, P)."""
        theta, logs = fit._best.theta[0], fit._model.positive
        return self._laid_out(fit.group_sd) * theta.where(logs, 1.0)[: len(self._places)]

    def expected(self, theta: Tensor, rows: Tensor, noise: float) -> Tensor:
        """The same before any fit, at each of `theta`, (S, P)."""
        model = self._model
        logs = model.positive | (self._laid_out(dict.fromkeys(self._relative, 1.0))[0] > 0)
        beliefs = self._beliefs(self._sds, model.start, logs, rows, noise)
        sds = self._laid_out({name: each.sd for name, each in beliefs.items()})
        return sds * theta.abs().where(logs, 1.0)

    def _with_whole_plots(
        self, x: Tensor, rounds: Sequence[Hashable]
    ) -> Mapping[str, float | None]:
        """An input that changes only between rounds takes the blame for whatever else does.

        A surface's intercept carries that. In a formula any entry may, unless the sds are stated.
        """
        is_open = set(self._sds.values()) == {None} and "Intercept" not in self._sds
        if not is_open or len(self._places) > MOST_VARYING:
            return self._sds
        last = {name: row for row, name in enumerate(rounds)}
        is_shared = (x == x[[last[name] for name in rounds]]).all(0) & (x != x[0]).any(0)
        return dict.fromkeys(self._places) if is_shared.any() else self._sds

    def _scales(self, pooled: Fit) -> list[int]:
        """The relative entries of a curve that both the guess and the data show to be positive.

        A typed formula does not say so of its K, which still shifts by factors and not by amounts.
        """
        model, theta = self._model, pooled._best.theta[0]
        places = [self._places[name] for name in self._relative if name in self._sds]
        return [
            place
            for place in ([] if model.is_linear else places)
            if not model.positive[place]
            and model.start[place] > 0
            and theta[place] > 3 * pooled._uncertainty.errors[place]
        ]

    def _beliefs(
        self,
        sds: Mapping[str, float | None],
        theta: Tensor,
        logs: Tensor,
        rows: Tensor,
        noise: float,
    ) -> dict[str, GroupSd]:
        """For a fit near `theta`, (P,). `noise` is one run's, as a multiple of the model's."""
        sensitivity = self._model.information_root(theta[None], rows[None])[0].norm(dim=0)
        found = {}
        for name, stated in sds.items():
            place = self._places[name]
            if logs[place]:
                usual, unit = _LOG_SD, 1.0
            elif name in self._relative:
                usual, unit = _LOG_SD, abs(float(theta[place]))
            else:  # with no scale of its own, it moves the results about as much as the noise does
                usual, unit = float(noise * len(rows) ** 0.5 / sensitivity[place]), 1.0
            if 0 < (sd := unit * (usual if stated is None else stated)) < math.inf:
                found[name] = GroupSd(sd, "prior" if stated is None else "known")
        return found

    def _laid_out(self, values: Mapping[str, float]) -> Tensor:
        return self._model.start.new_tensor([[values.get(name, 0.0) for name in self._places]])


def _with_positive(model: BoundModel, places: list[int]) -> BoundModel:
    if not places:
        return model
    model = model.copy()
    positive = model.positive.clone()
    positive[places] = True
    model.limits = Limits(
        model.lower.where(~positive, model.lower.clamp(min=0)), model.upper, positive
    )
    model.is_bounded, (model.lower, model.upper, model.positive) = True, model.limits
    return model


def rejection(fit: Fit) -> float | None:
    """The p-value of the test of the model's shape, if the data clearly reject it."""
    test = fit.lack_of_fit()
    return test.p_value if test and test.p_value < _REJECTED else None


def excess_scatter(fit: Fit) -> float | None:
    """How many times the stated noise the results scatter, if that is clearly too much."""
    return math.sqrt(fit.overdispersion or 1.0) if fit.overdispersed else None


def scatter_weight(excess: float, spare: int, confidence: float) -> float:
    """Each row's weight in a quasi-likelihood fit, with Student's t since `excess` is estimated."""
    return (critical_value(confidence, math.inf) / critical_value(confidence, spare) / excess) ** 2
