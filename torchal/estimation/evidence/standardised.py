"""Plain maximum likelihood for a network whose data are far from unit size."""

import torch
from torch import Tensor

from torchal.estimation.evidence.units import Units, is_trained
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.pipeline import estimate
from torchal.models.derivatives.backends import Pullback
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.lbfgs import LBFGS

_FAR = 4.0
"""Inputs or outputs this many times too large, too small or off centre slow a search down."""


def standardised_estimate(
    model: BoundModel, data: Observations, starts: Tensor, solver: LBFGS
) -> Estimate:
    """As `estimate`, but searching in standard coordinates wherever the user's are far off."""
    units = Units.of(model, data)
    shifts = (units.spill.abs() + units.offset.abs()) / units.scale
    far = (units.scale.maximum(1 / units.scale).maximum(shifts) > _FAR).any(1)
    if not far.any():
        return estimate(model, data, starts, solver=solver)
    fits = []
    for number, is_far in enumerate(far.tolist()):
        one = slice(number, number + 1)
        own = units.select(one) if is_far else Units.unchanged(model, 1)
        view = Standardised(model, own)
        found = estimate(view, data[one], view.read(data[one], starts[number])[None], solver=solver)
        fits.append(
            found._replace(theta=own.theta(found.theta), starts=own.theta(found.starts[0])[None])
        )
    return Estimate.joined(fits)


class Standardised(BoundModel):
    """A model as a function of one data set's standard coordinates."""

    def __init__(self, model: BoundModel, units: Units) -> None:
        vars(self).update(vars(model))
        self._natural, self._units = model, units

    def read(self, data: Observations, starts: Tensor) -> Tensor:
        """`starts`, (S, P), taken as meant for standardised data, unless they suit these better."""
        trained = is_trained(self._natural, data, starts, self._units.theta(0 * starts))
        return torch.where(trained[:, None], self._units.standard(starts), starts)

    def outputs(self, theta: Tensor, x: Tensor) -> Tensor:
        return self._natural.outputs(self._units.theta(theta), x)

    def jacobian(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs, jacobian = self._natural.jacobian(self._units.theta(theta), x)
        return outputs, self._units.chain(jacobian)

    def pullback(self, theta: Tensor, x: Tensor) -> Pullback:
        outputs, backward = self._natural.pullback(self._units.theta(theta), x)
        return outputs, lambda vector: self._units.chain(backward(vector))
