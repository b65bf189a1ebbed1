"""Last touches to a single fit: its final digits, and its signs."""

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import FitPlan, sample_rows
from torchal.estimation.solve.search import is_quadratic
from torchal.estimation.tiles import fitted_outputs
from torchal.models.model import BoundModel
from torchal.numerics.information import Information

_STEPS = 2
_MOST_SIGNS = 6


def refined(model: BoundModel, data: Observations, fit: Estimate) -> Estimate:
    """A small linear fit, corrected by residuals in twice the precision; any other as it is."""
    likelihood = model.likelihood
    if not is_quadratic(model, likelihood, data) or model.has_prior or model.is_bounded:
        return fit
    if not FitPlan.of(model, data).affords_refinement:
        return fit
    data, theta = fit.weighed(model, data), fit.theta[0]
    offset, jacobian = model.jacobian(torch.zeros_like(fit.theta), data.x)
    weights = data.scaled(likelihood.information(offset).expand_as(offset)).flatten()
    design, target = jacobian.flatten(0, 2), (data.y - offset).reshape(-1, 1)
    factors = design * weights.sqrt()[:, None]
    basis = Information.of(factors[None]).basis[0]
    for _ in range(_STEPS):
        residuals = _exact_dot(torch.cat([target, design], 1), torch.cat([theta[:1] ** 0, -theta]))
        theta = theta + basis @ (basis.T @ _exact_dot(design.T, weights * residuals))
    # More than a rounding's worth of change would mean that the module is not linear after all.
    slight = (factors @ (theta - fit.theta[0])).norm() <= 1e-8 * (
        factors.abs() @ theta.abs()
    ).norm()
    return fit._replace(theta=torch.where(slight, theta, fit.theta))


def with_starting_signs(model: BoundModel, data: Observations, fit: Estimate) -> Estimate:
    """Of the fit's mirror images, such as widths s and -s, the one most like the start."""
    (turned,) = torch.where(fit.theta[0] * model.start < 0)
    if not 0 < len(turned) <= _MOST_SIGNS or model.is_linear or not FitPlan(model).affords_probes:
        return fit
    subsets = torch.arange(2 ** len(turned), device=turned.device)[:, None]
    flips = (subsets >> torch.arange(len(turned), device=turned.device)) & 1
    images = fit.theta.repeat(len(flips), 1)
    images[:, turned] *= 1 - 2 * flips
    x = sample_rows(model, data).x
    outputs = fitted_outputs(model, x.expand(len(images), *x.shape[1:]), images)
    same = outputs.isclose(outputs[:1], rtol=1e-12, atol=0).flatten(1).all(1)
    best = (flips.sum(1) * (same & model.limits.contain(images).all(1))).argmax()
    return fit._replace(theta=images[best][None])


def _exact_dot(matrix: Tensor, vector: Tensor) -> Tensor:
    """matrix @ vector with one rounding, by Dekker's exact products and Knuth's exact sums."""
    (a, a_low), (b, b_low) = _halves(matrix), _halves(vector)
    terms = matrix * vector
    errors = (a * b - terms + a * b_low + a_low * b + a_low * b_low).sum(1)
    while terms.shape[1] > 1:
        left, right = torch.nn.functional.pad(terms, (0, terms.shape[1] % 2)).chunk(2, dim=1)
        terms = left + right
        taken = terms - left
        errors += ((left - (terms - taken)) + (right - taken)).sum(1)
    return terms[:, 0] + errors


def _halves(values: Tensor) -> tuple[Tensor, Tensor]:
    """Two parts of 26 bits each, whose products need no rounding."""
    lifted = values * (2**27 + 1)
    high = lifted - (lifted - values)
    return high, values - high
