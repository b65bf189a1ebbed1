"""A network too large for the evidence: rows that are held out choose its prior's one scale.

Only gradients are needed, so time and memory are linear in both the rows and the parameters.
"""

import torch
from torch import Tensor

from torchal.estimation.evidence.posterior import under_noise
from torchal.estimation.evidence.priors import Search
from torchal.estimation.evidence.standardised import Standardised
from torchal.estimation.evidence.tuning import Tuned, first_noise, has_noise
from torchal.estimation.evidence.units import Units
from torchal.estimation.observations import Observations
from torchal.estimation.solve.noise import Noise, noise_of
from torchal.estimation.solve.search import search
from torchal.estimation.tiles import fitted_outputs
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.lbfgs import LBFGS
from torchal.numerics.samplers import golden

_HELD_SHARE = 0.15
_STAGE = LBFGS(max_iterations=200)
_STAGES, _LOOSENING, _PATIENCE = 12, 3.0, 2
"""Each stage weakens the prior by that factor, until so many in a row have predicted no better."""
_FIRST_NOISE, _FIRST_TEMPERATURE = 0.3, 3.0
"""What the first stage takes for noise, as a share of y's variance, or else divides the loss by."""


def tuned_on_held_out_rows(
    model: BoundModel, data: Observations, units: Units, searches: Search
) -> Tuned:
    """One search for each data set."""
    ones = [slice(number, number + 1) for number in range(len(data.y))]
    parts = [_tuned(model, data[i].filled(), units.select(i), searches.select(i)) for i in ones]
    return Tuned(*map(torch.cat, zip(*parts, strict=True)))


def _tuned(model: BoundModel, data: Observations, units: Units, start: Search) -> Tuned:
    view = Standardised(model, units.around(start.mean, start.widths))
    is_held = golden(data.y.shape[1], model.device) < _HELD_SHARE
    seen, held = data[:, ~is_held], data[:, is_held]

    def fitted(rows: Observations, point: Tensor, noise: Noise) -> Tensor:
        rows, likelihood = under_noise(model, rows, noise, fitted_outputs(view, rows.x, point))
        return search(view, likelihood, rows, point[:, None], torch.ones_like(point), _STAGE).point

    noise, _ = first_noise(model, data, torch.full_like(start.first_noise, _FIRST_NOISE))
    if not has_noise(model):
        noise = noise._replace(dispersion=_FIRST_TEMPERATURE * noise.dispersion)
    judged, likelihood = under_noise(model, held, noise, held.y)
    point, path, losses = (start.point - start.mean) / start.widths, [], []
    for stage in range(_STAGES):
        point = fitted(seen, point, noise)
        outputs = fitted_outputs(view, held.x, point)
        path.append((point, noise, outputs))
        losses.append(judged.scaled(judged.loss(likelihood, outputs)).sum().nan_to_num(torch.inf))
        if stage - (best := int(torch.stack(losses).argmin())) == _PATIENCE:
            break
        noise = noise._replace(dispersion=noise.dispersion / _LOOSENING)

    point, noise, outputs = path[best]
    point = fitted(data, point, noise)
    measured = noise_of(model, held, outputs, point.new_zeros(1, 1), noise)
    dispersion = measured.dispersion if has_noise(model) else torch.ones_like(noise.dispersion)
    # Only the ratio of noise to prior was chosen, so the widths follow the noise that was found.
    widths = start.widths * (dispersion / noise.dispersion).sqrt()[:, None]
    loss = losses[best][None]
    return Tuned(
        start.mean.addcmul(start.widths, point),
        widths,
        -loss,
        loss,
        dispersion,
        noise.spread,
        dispersion,
        measured.freedom,
        torch.full_like(loss, (len(path) + 1) * _STAGE.max_iterations, dtype=torch.long),
    )
