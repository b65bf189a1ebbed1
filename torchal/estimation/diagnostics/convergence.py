"""What went wrong with a single fit, down to the row or the parameter."""

import torch
from torch import Tensor

from torchal.errors import UndefinedError
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.objective import Objective
from torchal.estimation.solve.plan import FitPlan
from torchal.estimation.tiles import fitted_outputs, information_root
from torchal.estimation.uncertainty.covariance import Covariance
from torchal.models.arrays import finite_rows
from torchal.models.model import BoundModel, require_defined
from torchal.numerics.chunks import slices, tile_size
from torchal.numerics.information import Information
from torchal.numerics.linalg import identity_like
from torchal.numerics.optimiser.walker import Evaluation


def require_differentiable(model: BoundModel, rows: Tensor, theta: Tensor) -> None:
    """Name the first of the `rows` at which the module or its gradient fails at `theta`, (1, P)."""
    width = theta.shape[1] * model.output_count
    for part in slices(len(rows), tile_size(rows.device) // width):
        outputs, jacobian = model.jacobian(theta, rows[None, part])
        require_defined(outputs[0], jacobian[0], rows[part], first_row=part.start)


def overflows(model: BoundModel, rows: Tensor, theta: Tensor) -> bool:
    """Whether it is the size of `theta`, (1, P), that leaves outputs infinite, and not the rows."""
    there = fitted_outputs(model, rows[None], theta).isinf()
    if not there.any():
        return False
    # A pole, unlike an overflow, is gone a step away.
    beside, nearer = (
        fitted_outputs(model, rows[None], (theta * factor).clamp(model.lower, model.upper))
        for factor in (0.999, 1e-3)
    )
    return bool((there & beside.isinf()).any() & nearer.isfinite().all())


def require_finite_loss(model: BoundModel, data: Observations, theta: Tensor) -> None:
    outputs = fitted_outputs(model, data.x, theta)
    terms = data.loss(model.likelihood, outputs) + model.likelihood.information(outputs)
    (bad,) = torch.where(~finite_rows(terms[0]))
    if len(bad):
        row = int(bad[0])
        raise UndefinedError(
            f"{model.likelihood} is not finite in row {row}, where the module returns "
            f"{outputs[0, row, :6].tolist()} and y is {data.y[0, row, :6].tolist()}; start nearer, "
            "or rescale the inputs. Noise that grows with the mean needs a floor if a mean is 0.",
            row,
        )


def require_open_path(model: BoundModel, data: Observations, fit: Estimate) -> None:
    """Name the row whose gradient stopped a search, though its output was defined further on."""
    _, gradient, root = _evaluate(model, data, fit, fit.theta, with_root=True)
    assert root is not None
    basis = Information.from_root(root).basis
    downhill = -gradient / root.square().sum(1), -(gradient[:, None] @ basis @ basis.mT)[:, 0]
    for move in downhill:
        beyond = (fit.theta + 1e-3 * move.nan_to_num(0, 0, 0)).clamp(model.lower, model.upper)
        if fitted_outputs(model, data.x, beyond).isfinite().all():
            require_differentiable(model, data.x[0], beyond)


def on_plateau(
    model: BoundModel, data: Observations, fits: Estimate, covariance: Covariance, errors: Tensor
) -> Tensor:
    """Which parameters, (R, P), have run off to where they hardly matter, or into a cusp.

    Their `errors` are finite but mean nothing: a thousandth of one changes the information. That
    tells them from parameters whose errors dwarf them only because they are near 0.
    """
    plateau = _dragged(fits.theta, covariance, errors)
    suspects = errors.isfinite() & (errors > 1e3 * fits.theta.abs())
    if model.is_linear or not suspects.any():
        return plateau
    if not FitPlan(model).affords_probing(int(suspects.sum(1).max())):
        return plateau
    data = fits.weighed(model, data)
    for entry in suspects.any(0).nonzero()[:, 0].tolist():
        (sets,) = torch.where(suspects[:, entry])
        own, theta, root = data[sets], fits.theta[sets], covariance.root[sets]
        direction = 1e-3 * (root @ root[:, entry, :, None])[..., 0] / errors[sets, entry, None]
        ways = torch.stack([direction, identity_like(root)[entry].expand_as(direction)], dim=2)
        before = (information_root(model, own, theta) @ ways).norm(dim=1)
        for moved in (theta + direction, theta - direction):
            there = information_root(model, own, moved.clamp(model.lower, model.upper))
            after = (there @ ways).norm(dim=1)
            changes = ~((after > before / 2) & (after < 2 * before)) & (before != 0)
            plateau[sets, entry] |= changes.any(1) & model.limits.contain(moved)[:, entry]
    return plateau


def _dragged(theta: Tensor, covariance: Covariance, errors: Tensor) -> Tensor:
    """Parameters that an unseen direction moves by more than their errors, before it doubles any.

    As a rate falls to 0 and its amplitude grows without limit, the rate's own part in that
    direction vanishes beside the amplitude's, and only seems to be rounding.
    """
    root, _, null = covariance.information
    if not null.any():
        return torch.zeros_like(theta, dtype=torch.bool)
    null = null.abs() * (null.abs() * root.norm(dim=1)[..., None] > 1e-11)
    reach = (null / theta.abs()[..., None]).nan_to_num(0, torch.inf).amax(1, keepdim=True)
    return ((null / reach).nan_to_num(0) > errors[..., None]).any(2)


def _evaluate(
    model: BoundModel, data: Observations, fit: Estimate, theta: Tensor, with_root: bool = False
) -> Evaluation:
    """One fit's objective at each of `theta`, (B, P)."""
    owners = fit.status.new_zeros(len(theta))
    objective = Objective(model, fit.weighed(model, data), owners, fit.prior_precision(model))
    return objective(theta, owners, with_root)
