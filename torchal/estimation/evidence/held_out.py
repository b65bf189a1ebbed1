"""A network too large for the evidence: rows that are held out choose its prior's one scale.

Only gradients are needed, so time and memory are linear in both the rows and the parameters.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.evidence.posterior import normaliser, under_noise
from torchal.estimation.evidence.priors import Search
from torchal.estimation.evidence.standardised import Standardised
from torchal.estimation.evidence.tuning import Tuned, first_noise, has_noise
from torchal.estimation.evidence.units import Units
from torchal.estimation.observations import Observations
from torchal.estimation.solve.noise import Noise, known_noise, noise_of
from torchal.estimation.solve.search import search
from torchal.estimation.tiles import fitted_outputs
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.lbfgs import LBFGS
from torchal.numerics.samplers import golden

_HELD_SHARE = 0.15
_SOLVER = LBFGS(max_iterations=200)
_STAGES, _LOOSENING, _PATIENCE = 16, 3.0, 2
"""Each stage weakens the prior by that factor, until so many in a row have predicted no better."""
_TOLL = 0.7
"""The nats that each stage must gain, or luck would choose among those that predict alike."""
_FIRST_NOISE = 8.0
"""In units of y's variance: so much that the first stage would learn nothing from pure noise.
For counts and classes, it divides the loss."""


class _Stage(NamedTuple):
    point: Tensor
    assumed: Noise
    measured: Noise
    surprise: Tensor
    """The held-out rows' negative log-likelihood."""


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
        return search(view, likelihood, rows, point[:, None], torch.ones_like(point), _SOLVER).point

    noise, _ = first_noise(model, data, torch.full_like(start.first_noise, _FIRST_NOISE))
    point, stages = (start.point - start.mean) / start.widths, list[_Stage]()
    for number in range(_STAGES):
        point = fitted(seen, point, noise)
        stages.append(latest := _judged(view, held, point, noise))
        best = min(range(len(stages)), key=lambda each: float(stages[each].surprise) + _TOLL * each)
        is_loose = (noise.dispersion < latest.measured.dispersion).all()
        if is_loose and number - best >= _PATIENCE:
            break
        # Each output gets the weight that its noise calls for, and the prior as a whole gets less.
        level = (noise.spread / latest.measured.spread).log().mean(1).exp() / _LOOSENING
        noise = latest.measured._replace(dispersion=level * noise.dispersion)

    point, noise, measured, surprise = stages[best]
    point = fitted(data, point, noise)
    # Only the ratio of noise to prior was chosen, so the widths follow the noise that was found.
    excess = measured.dispersion * (measured.spread / noise.spread).log().mean(1).exp()
    return Tuned(
        start.mean.addcmul(start.widths, point),
        start.widths * (excess / noise.dispersion).sqrt()[:, None],
        -surprise,
        surprise,
        measured.dispersion,
        measured.spread,
        measured.dispersion,
        measured.freedom,
        torch.full_like(surprise, (len(stages) + 1) * _SOLVER.max_iterations, dtype=torch.long),
    )


def _judged(model: BoundModel, held: Observations, point: Tensor, assumed: Noise) -> _Stage:
    outputs, measured = fitted_outputs(model, held.x, point), known_noise(held.y)
    if has_noise(model):
        measured = noise_of(model, held, outputs, point.new_zeros(1, 1), assumed)
    rows, likelihood = under_noise(model, held, measured, outputs)
    surprise = rows.total_loss(likelihood, outputs) + normaliser(held, measured)
    return _Stage(point, assumed, measured, surprise.nan_to_num(torch.inf))
