"""The last digits of a linear least-squares fit, from residuals in twice the precision."""

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import FitPlan
from torchal.estimation.solve.search import is_quadratic
from torchal.models.model import BoundModel
from torchal.numerics.linalg import gram_root, whiten

_STEPS = 2


def refined(model: BoundModel, data: Observations, fit: Estimate) -> Estimate:
    """One small linear fit, moved closer to the exact solution; any other fit as it is."""
    likelihood = model.likelihood
    if not is_quadratic(model, likelihood) or model.has_prior or model.is_bounded:
        return fit
    if not FitPlan.of(model, data).affords_refinement:
        return fit
    data, theta = fit.weighed(model, data), fit.theta[0]
    offset, jacobian = model.jacobian(torch.zeros_like(fit.theta), data.x)
    weights = data.scaled(likelihood.information(offset).expand_as(offset)).flatten()
    design, target = jacobian.flatten(0, 2), (data.y - offset).reshape(-1, 1)
    factors = design * weights.sqrt()[:, None]
    basis = whiten(gram_root(factors[None])).basis[0]
    for _ in range(_STEPS):
        residuals = _exact_dot(torch.cat([target, design], 1), torch.cat([theta[:1] ** 0, -theta]))
        theta = theta + basis @ (basis.T @ _exact_dot(design.T, weights * residuals))
    # More than a rounding's worth of change would mean that the module is not linear after all.
    slight = (factors @ (theta - fit.theta[0])).norm() <= 1e-8 * (
        factors.abs() @ theta.abs()
    ).norm()
    return fit._replace(theta=torch.where(slight, theta, fit.theta))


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
