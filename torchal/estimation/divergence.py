"""How far fitted models are from a known truth: the loss of Kanamori's paper."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from torchal.estimation.estimate import Estimate, draw_starts, estimate
from torchal.estimation.objective import Observations
from torchal.models.likelihoods import Gaussian, Likelihood
from torchal.models.model import BoundModel
from torchal.models.population import Quadrature
from torchal.numerics.streams import Streams

_RESTARTS_FOR_LEAST = 30


@dataclass(frozen=True)
class Divergence:
    """KL(truth || fit), averaged over a population."""

    model: BoundModel
    population: Quadrature
    true_outputs: Tensor
    """At the population's nodes, (m, c)."""
    noise: Likelihood

    def __call__(self, fits: Estimate) -> Tensor:
        """(R,)."""
        groups, parts = self.model.tiles(len(fits.theta), len(self.true_outputs))
        nodes, weights = self.population
        losses = torch.zeros_like(fits.objective)
        for group in groups:
            dispersion = fits.dispersion[group, None, None]
            for part in parts:
                outputs = self.model.function.outputs(fits.theta[group], nodes[None, part])
                kl = self.model.likelihood.kl(
                    outputs, dispersion, self.true_outputs[part], self.noise
                )
                losses[group] += kl @ weights[part]
        return losses

    def least(self) -> float:
        """The smallest divergence found within the model, by a fit to the true means."""
        nodes, weights = self.population
        model = BoundModel(
            dataclasses.replace(self.model.at(self.model.start), prior_sd=None), nodes
        )
        means = self.noise.mean(self.true_outputs)
        starts = draw_starts(
            model, Streams(0, range(1), model.device), _RESTARTS_FOR_LEAST, "least"
        )
        best = estimate(model, Observations(nodes[None], means[None], weights[None]), starts)
        if model.likelihood.estimates_dispersion and isinstance(self.noise, Gaussian):
            best = best._replace(
                dispersion=self.noise.variance(means).mean() + 2 * best.objective / means.shape[1]
            )
        return float(self(best))
