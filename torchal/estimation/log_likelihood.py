"""The log-likelihood of many fits with its constants, so that models can be compared."""

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.noise import Noise, noise_of, with_noise
from torchal.models.model import BoundModel


def log_likelihood(model: BoundModel, data: Observations, fits: Estimate) -> Tensor:
    """(R,), with unknown noise at its likeliest size. A prior is left out."""
    data, outputs = data.filled(), fits.outputs(model, data.x)
    noise = fits.noise
    if model.likelihood.estimates_dispersion:
        noise = noise_of(model, data, outputs, torch.zeros_like(outputs[:, :1, 0]), noise)
    return log_likelihood_at(model, data, outputs, noise)


def log_likelihood_at(
    model: BoundModel, data: Observations, outputs: Tensor, noise: Noise
) -> Tensor:
    precision = torch.ones_like(data.y) if data.precision is None else data.precision
    peaks = model.likelihood.log_peak(outputs, data.y, precision)
    peaks = peaks - noise.variances.log()[:, None] / 2
    peaks = peaks.where(data.measured, 0.0)
    if data.weights is not None:
        peaks = peaks * data.weights[..., None]
    losses = with_noise(model, data, noise).total_loss(model.likelihood, outputs)
    return peaks.sum((1, 2)) - (losses / noise.dispersion).nan_to_num(0, torch.inf)
