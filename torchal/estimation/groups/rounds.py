"""Fits to a campaign whose rounds may differ, and are too few to show that they do not."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from torchal.estimation.groups.fitting import regrouped
from torchal.estimation.growth import with_growth
from torchal.estimation.result import Fit
from torchal.estimation.solve.starts import linear_parameters
from torchal.models.group_sd import GroupSd
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel
from torchal.models.quantities import entry_names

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
        theta = pooled._best.theta[0, : len(self._places)]

        def under(variation: Variation) -> Fit:
            random = variation.beliefs(theta, rows, float(pooled.sd or 1))
            return with_growth(regrouped(pooled, rounds, random) if random else pooled, stated)

        fit = under(self)
        if not fit.group_sd or len(set(rounds)) < 2 or rejection(fit) is None:
            return fit
        marks = linear_parameters(self._model, rows[None], theta).tolist()
        heights = [name for name, place in self._places.items() if marks[place]]
        sds = {**dict.fromkeys(heights), **self._sds}
        if not len(self._sds) < len(sds) <= MOST_VARYING:
            return fit
        wider = under(Variation(self._model, sds, self._relative))
        return wider if wider.converged and rejection(wider) is None else fit

    def beliefs(self, theta: Tensor, rows: Tensor, noise: float) -> dict[str, GroupSd]:
        """For a fit near `theta`, (P,). `noise` is one run's, as a multiple of the model's."""
        model, found = self._model, {}
        sensitivity = model.information_root(theta[None], rows[None])[0].norm(dim=0)
        for name, stated in self._sds.items():
            place = self._places[name]
            if model.positive[place]:
                usual, unit = _LOG_SD, 1.0
            elif name in self._relative:
                usual, unit = _LOG_SD, abs(float(theta[place]))
            else:  # with no scale of its own, it moves the results about as much as the noise does
                usual, unit = float(noise * len(rows) ** 0.5 / sensitivity[place]), 1.0
            if 0 < (sd := unit * (usual if stated is None else stated)) < math.inf:
                found[name] = GroupSd(sd, "prior" if stated is None else "known")
        return found

    def spread(self, theta: Tensor, sds: Mapping[str, float]) -> Tensor:
        """Those sds in the parameters' own units, at `theta`, (S, P)."""
        spread = torch.zeros_like(theta)
        for name, sd in sds.items():
            spread[:, self._places[name]] = sd
        return spread * theta.where(self._model.positive, 1.0)


def rejection(fit: Fit) -> float | None:
    """The p-value of the test of the model's shape, if the data clearly reject it."""
    test = fit.lack_of_fit()
    return test.p_value if test and test.p_value < _REJECTED else None
