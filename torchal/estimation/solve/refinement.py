"""Last touches to a fit: its final digits, and its signs."""

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import FitPlan, sample_rows
from torchal.estimation.solve.search import is_quadratic
from torchal.estimation.tiles import fitted_outputs
from torchal.models.model import BoundModel
from torchal.numerics.chunks import memory_budget, slices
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


def with_starting_signs(model: BoundModel, data: Observations, fits: Estimate) -> Estimate:
    """Of each fit's mirror images, such as widths s and -s, the one most like the start."""
    turns = fits.theta * model.start < 0
    if not turns.any() or model.is_linear or not FitPlan(model).affords_probes:
        return fits
    theta, x = fits.theta.clone(), sample_rows(model, data).x
    places = torch.arange(theta.shape[1], device=theta.device)
    patterns = (turns.long() << places).sum(1)
    for pattern in patterns.unique().tolist():
        (sets,) = torch.where(patterns == pattern)
        if 0 < len(turned := places[turns[sets[0]]]) <= _MOST_SIGNS:
            theta[sets] = _most_turned_back(model, x[sets], theta[sets], turned)
    return fits._replace(theta=theta)


def _most_turned_back(model: BoundModel, x: Tensor, theta: Tensor, turned: Tensor) -> Tensor:
    """`theta`, (R, P), with as many of the `turned` entries negated as leave the outputs alone."""
    subsets = torch.arange(2 ** len(turned), device=turned.device)[:, None]
    flips = (subsets >> torch.arange(len(turned), device=turned.device)) & 1
    images = theta[:, None].repeat(1, len(flips), 1)
    images[..., turned] *= 1 - 2 * flips
    same = model.limits.contain(images).all(2)
    for part in slices(len(x), memory_budget(x.device) // (4 * len(flips) * x[0].numel())):
        rows = x[part, None].expand(-1, len(flips), *x.shape[1:]).flatten(0, 1)
        outputs = fitted_outputs(model, rows, images[part].flatten(0, 1))
        outputs = outputs.view(*same[part].shape, -1)
        same[part] &= outputs.isclose(outputs[:, :1], rtol=1e-12, atol=0).all(2)
    return images.take_along_dim((flips.sum(1) * same).argmax(1)[:, None, None], 1)[:, 0]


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
