"""The covariance of many fits, and what their data leave undetermined."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchal.estimation.diagnostics.separation import separated
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import MAX_PARAMETERS, FitPlan
from torchal.estimation.tiles import fitted_outputs, information_root, linearised, new_roots
from torchal.estimation.uncertainty.levels import critical_value, critical_values
from torchal.models.derivatives.backends import transposed_product
from torchal.models.model import BoundModel
from torchal.numerics.chunks import halving_tiles
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram_root, identity_like, svd
from torchal.numerics.optimiser.lbfgs import Status

_LEAST_NOISE = torch.finfo(torch.float64).eps / 4
"""The relative sd that storing a number adds to it."""


@dataclass(frozen=True)
class Covariance:
    root: Tensor
    """B, (R, P, P), with B B' the covariance of whatever the data determine."""
    information: Information
    """The weighted information. What separated data see only through certainties is `null`."""
    freedom: Tensor
    """Of Student's t, (R,); infinite where the noise is known."""
    widening: float = 1.0
    """What intervals multiply the errors by, where those rest on the likeliest sd."""
    growth_slopes: Tensor | None = None
    """The covariance's changes, (v, P, P), for one error in each of v parameters of the noise's
    growth, if one fit's data chose that."""

    def reach(self, gradients: Tensor, level: float) -> Tensor:
        """How many errors, (q,), reach either end of one fit's intervals; `gradients` is (q, P)."""
        if self.growth_slopes is not None:
            return self.widening * critical_values(level, self.with_growth(self.freedom, gradients))
        reach = self.widening * critical_value(level, float(self.freedom))
        return gradients.new_full((len(gradients),), reach)

    def with_growth(self, freedom: Tensor, gradients: Tensor) -> Tensor:
        """By Satterthwaite, what is left of `freedom`, (q,), where the growth is estimated too.

        A quantity that rests on the faintest readings has only those few to show its noise.
        """
        if self.growth_slopes is None:
            return freedom
        changes = torch.einsum("qp,vpr,qr->qv", gradients, self.growth_slopes, gradients)
        shares = changes / (gradients @ self.root[0]).square().sum(1, keepdim=True)
        left = 1 / (1 / freedom + shares.nan_to_num(0, 0, 0).square().sum(1) / 2)
        return left.maximum(freedom.clamp(max=1))

    def stderr(self, gradients: Tensor) -> Tensor:
        """Errors, (R, q), of quantities with `gradients`, (R, q, P); infinite if undetermined."""
        errors = (gradients @ self.root).norm(dim=2)
        undetermined = errors.isnan()
        if self.information.null.any():
            undetermined |= ~self.information.determines(gradients)
        return errors.masked_fill(undetermined, torch.inf)

    def of_parameters(self) -> Tensor:
        """Their own errors, (R, P)."""
        return self.stderr(identity_like(self.root).expand_as(self.root))

    def matrix(self, errors: Tensor) -> Tensor:
        """(R, P, P), with these `errors`, (R, P), squared. Beside an infinite one it is NaN."""
        lost = errors.isinf()
        matrix = (self.root @ self.root.mT).masked_fill(lost[:, None] | lost[..., None], torch.nan)
        return matrix.diagonal_scatter(errors.square(), dim1=1, dim2=2)


@halving_tiles
def covariance(model: BoundModel, data: Observations, fits: Estimate) -> Covariance:
    """From the expected information, or for data with `weights` from a sandwich around it."""
    require_dense(model)
    moved = data.error_weights is not None
    data, prior = fits.weighed(model, data), fits.prior_precision(model)
    root = gram_root(information_root(model, data, fits.theta), prior)
    _, whitener, null = information = Information.from_root(root)

    (unbounded,) = torch.where(fits.status == Status.UNBOUNDED)
    if len(unbounded):
        found, seen = separated(model, data[unbounded], fits.theta[unbounded], prior[unbounded])
        null[unbounded[found]], root[unbounded[found]] = Information.from_root(seen).null, seen

    if data.weights is None:
        scaled = whitener * _dispersion(model, data, fits).sqrt()[:, None, None]
        if data.censored is None or not model.likelihood.estimates_dispersion:
            return Covariance(scaled, information, fits.freedom)
        widening = float((1 + information.rank / fits.freedom.clamp(min=0.1)).sqrt().max())
        scaled = scaled @ _sd_unknown(model, data, fits, scaled)
        return Covariance(scaled, information, fits.freedom, widening)
    # Uneven weights leave fewer responses' worth of residuals: Kish's effective number.
    weights = data.counted * data.weights[..., None]
    effective = weights.sum((1, 2)).square() / weights.square().sum((1, 2))
    freedom = (effective - whitener.any(1).sum(1)).clamp(min=1).minimum(fits.freedom)
    filling, settled = _sandwich_filling(model, data, fits, whitener, moved)
    if moved:  # such weights follow the leverage, so a few surprises can make up the whole error
        freedom = freedom.fmin(settled.clamp(min=1))
    return Covariance(whitener @ filling.mT, information, freedom)


def _sd_unknown(model: BoundModel, data: Observations, fits: Estimate, root: Tensor) -> Tensor:
    """What to multiply `root` by, (R, P, P), since censoring ties the estimates to the sd."""
    likelihood, dispersion = model.likelihood, fits.dispersion[:, None, None]
    outputs = fitted_outputs(model, data.x, fits.theta)
    errors, slope = outputs - data.y, data.scaled(data.slope(likelihood, outputs))
    # The loss's second derivatives in the log sd, and in that and each output.
    across = (slope + data.information(likelihood, outputs) * errors) / dispersion
    own = (across * errors).sum((1, 2))
    mixed = torch.zeros_like(fits.theta)
    for tile in linearised(model, data, fits.theta):
        mixed[tile.group] += transposed_product(tile.jacobian, across[tile.group, tile.part])
    mixed = mixed[:, None] @ root
    size = mixed.square().sum(2, keepdim=True)
    stretch = (1 - size / own[:, None, None]).clamp(min=1e-6).rsqrt() - 1
    return identity_like(root) + mixed.mT @ mixed * (stretch / size).nan_to_num(0)


def require_dense(model: BoundModel) -> None:
    if not FitPlan(model).affords_covariance:
        raise ValueError(
            f"The module has {len(model.start):,} trainable parameters, and uncertainty is limited "
            f"to {MAX_PARAMETERS:,}; freeze all but the last layer of fit.model, and fit again."
        )


def _dispersion(model: BoundModel, data: Observations, fits: Estimate) -> Tensor:
    """No less than the rounding in y, or a perfect fit would be sure even of what it cannot see."""
    if not model.likelihood.estimates_dispersion:
        return fits.dispersion
    y = model.likelihood.rough_output(data.y)
    squares = y.square() / model.likelihood.noise_variance(y)
    if data.precision is not None:
        squares = squares * data.precision
    return fits.dispersion.maximum(_LEAST_NOISE**2 * squares.mean((1, 2)))


def _sandwich_filling(
    model: BoundModel, data: Observations, fits: Estimate, whitener: Tensor, moved: bool
) -> tuple[Tensor, Tensor]:
    """The root of the scores' variance, whitened, each score enlarged by its leverage (HC3).

    If the weights have `moved` since the fit, the step to the fit at these counts as error too.
    With the root come Satterthwaite's degrees of freedom, (R,), for the least settled parameter.
    """
    total = (fits.prior_precision(model) * fits.theta)[:, None] @ whitener
    observed, stated = new_roots(fits.theta), new_roots(fits.theta)
    squares, fourths = torch.zeros_like(fits.theta), torch.zeros_like(fits.theta)
    for tile in linearised(model, data, fits.theta):
        assert tile.data.weights is not None
        basis = whitener[tile.group, None]
        factors = tile.factors() @ basis
        spare = 1 - factors.square().sum(3).amax(2, keepdim=True)
        scores = (tile.slope()[..., None, :] @ tile.jacobian @ basis)[:, :, 0]
        total[tile.group] += scores.sum(1, keepdim=True)
        scores = scores / spare.masked_fill(spare < 1e-6, 1)
        effects = (scores @ whitener[tile.group].mT).square()
        squares[tile.group] += effects.sum(1)
        fourths[tile.group] += effects.square().sum(1)
        tile.absorb(observed, scores)
        tile.absorb(stated, factors * tile.data.weights[..., None, None].sqrt())
    sd = _dispersion(model, data, fits).sqrt()[:, None, None]
    pull = fits.prior_precision(model).sqrt()[..., None] * sd * whitener
    parts = [observed, _unobserved(observed, sd * stated), pull]
    settled = (2 * squares.square() / fourths).nan_to_num(torch.inf).amin(1)
    return gram_root(torch.cat([*parts, total] if moved else parts, dim=1)), settled


def _unobserved(observed: Tensor, stated: Tensor) -> Tensor:
    """The part of the root `stated` in the directions where the root `observed` is empty.

    A row that the fit passes through, or a group of equal counts, shows nothing of its noise. The
    likelihood's word then has to do, since the error would otherwise be 0.
    """
    basis = Information.from_root(stated).basis
    _, ratios, directions = svd((observed @ basis).nan_to_num(0, 0, 0))
    return (directions * (ratios < 1e-5)[..., None]) @ (stated @ basis).mT @ stated
