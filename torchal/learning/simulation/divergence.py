"""How far fitted models are from a known truth: the loss of Kanamori's paper."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from torchal.estimation.compiled.choice import generated_totals
from torchal.estimation.fitter import plain_estimate
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.noise import differs_by_output, grows
from torchal.estimation.solve.starts import starting_points
from torchal.models.likelihoods import Likelihood
from torchal.models.model import BoundModel
from torchal.numerics.quadrature import Quadrature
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
        nodes, weights = self.population
        variances = fits.noise.variances
        if fits.ensemble is None:
            shared = nodes[None], self.true_outputs[None], weights[None]
            point = torch.cat([fits.theta, variances], 1)
            if (losses := generated_totals(self.model, self._terms, point, *shared)) is not None:
                return losses
        groups, parts = self.model.tiles(len(fits.theta), len(nodes))
        losses = torch.zeros_like(fits.objective)
        for group in groups:
            chosen = fits.select(group)
            for part in parts:
                outputs = chosen.outputs(self.model, nodes[None, part])
                terms = self._terms(
                    outputs, variances[group], self.true_outputs[part], weights[part]
                )
                losses[group] += terms.sum(1)
        return losses

    def _terms(self, outputs: Tensor, variances: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
        return weights * self.model.likelihood.kl(outputs, variances[:, None], truth, self.noise)

    def least(self) -> float:
        """The smallest divergence found within the model."""
        return float(self(self.best()))

    def best(self) -> Estimate:
        """The fit to the expected loss."""
        nodes, weights = self.population
        model = BoundModel(
            dataclasses.replace(self.model.at(self.model.start), prior_sd=None), nodes
        )
        y = self.noise.mean(self.true_outputs)
        unknown = model.likelihood.estimates_dispersion
        if self.noise.traits(y.shape[1], y.device).is_normal and (unknown or grows(model)):
            # A loss that is quadratic in y has the same mean at one sd either side as under noise.
            sd = self.noise.noise_variance(y).sqrt()
            y, nodes = torch.cat([y - sd, y + sd]), torch.cat([nodes, nodes])
            weights = torch.cat([weights, weights]) / 2
        streams = Streams(0, range(1), model.device)
        data = Observations(nodes[None], y[None], weights[None])
        starts = starting_points(model, data, streams, _RESTARTS_FOR_LEAST, "least")
        best = plain_estimate(model, data, starts)
        if unknown:  # the nodes are the whole population, and spend no degrees of freedom
            outputs = model.outputs(best.theta, nodes[None])
            squares = model.likelihood.slope(outputs, y).square()
            variances = weights @ (squares / model.likelihood.information(outputs))
            dispersion = variances.mean(1)
            spread = variances / dispersion if differs_by_output(model) else best.spread
            best = best._replace(dispersion=dispersion, spread=spread)
        return best
