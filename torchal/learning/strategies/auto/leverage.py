"""How much a label at each candidate would move the predictions, and how to sample by that."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from torchal.design.greedy.picks import greedy
from torchal.design.losses import TraceCriterion, squared_lengths, transform
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.plan import traits_of
from torchal.learning.strategies.auto.candidates import Candidates
from torchal.learning.strategies.auto.sample import Sample
from torchal.learning.strategy import Setting
from torchal.models.model import BoundModel
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram_root

_DISTINCT_PROBES = 8
_PROBE_SHORTLIST = 128


@dataclass(frozen=True)
class Leverage:
    """The candidates as the latest fits see them. The leading axis is R, or 1."""

    values: Tensor
    """h, (R, K): the expected squared effect of a label. Its mean is about P."""
    lens: Tensor
    """Turns a row's score into that effect, (R, P, P)."""
    factors: Tensor
    """(R, K, c, P)."""
    prior: Tensor
    """(R, P)."""
    target: Tensor
    """A root of the population's information, (R, P, P)."""

    @staticmethod
    def of(
        setting: Setting, candidates: Candidates, data: Observations, fits: Estimate
    ) -> "Leverage":
        model = setting.model
        if setting.has_fixed_information:
            factors = model.factors(model.start.expand(len(candidates.rows), -1), candidates.rows)
            prior = model.prior_precision.expand(len(factors), -1)
        else:
            factors, prior = fits.factors(model, candidates.rows), fits.prior_precision(model)
        factors = factors.nan_to_num_(0, 0, 0)

        def root(weights: Tensor) -> Tensor:
            return gram_root((factors * weights.sqrt()[..., None, None]).flatten(1, 2))

        target = root(candidates.population)
        unmoved = torch.equal(candidates.population, candidates.mass)
        sampled = gram_root(target if unmoved else root(candidates.mass), prior / setting.budget)
        basis = Information.from_root(sampled).basis
        lens = basis @ (target @ basis).mT
        values = squared_lengths(transform(factors, lens))
        if traits_of(model).saturates:
            jacobian = fits.in_coordinates(model.jacobian(fits.theta, candidates.rows)[1])
            reach = squared_lengths(transform(jacobian, lens)).nan_to_num_(0, 0)
            values += _hedge(values, reach, candidates.mass, *_surprises(model, data, fits))
        return Leverage(values.nan_to_num_(0, 0).add_(1e-12), lens, factors, prior, target)

    def exponent(self, sample: Sample, scores: Tensor, weights: Tensor) -> Tensor:
        """The power of h to sample by, (R, 1), given the labelled rows' scores, (R, n, P).

        If the noise's variance goes as h^b, Neyman's allocation is h^((1 + b) / 2). The slope b
        comes from one scoring step of a gamma regression, shrunk to 0 unless it is clear.
        """
        leverage = sample.at_chosen(self.values)
        # A fit leans toward its high-leverage rows, which hides part of their noise.
        variance = squared_lengths((scores @ self.lens)[:, :, None]) * (
            1 / leverage + weights / weights.shape[1]
        )
        excess = variance / variance.mean(1, keepdim=True) - 1
        level = leverage.log() - leverage.log().mean(1, keepdim=True)
        spread = level.square().sum(1, keepdim=True)
        slope = (excess * level).sum(1, keepdim=True) / spread
        freedom = max(scores.shape[1] - scores.shape[2], 0)
        doubt = excess.square().sum(1, keepdim=True) / (freedom * spread)
        # Leaning less on leverage is the safe side, so leaning more takes two standard errors.
        doubt = torch.where(slope > 0, 4 * doubt, doubt)
        slope = slope * (1 - doubt / slope.square()).clamp(min=0)
        return (1 + slope.nan_to_num(0)) / 2

    def density(self, mass: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor]:
        """Probabilities, (R, K), and the share of random sampling's variance they save, (R, 1)."""
        tilt = (exponent * self.values.log()).exp_()
        density, passive = mass * tilt, mass * self.values
        total = density.sum(1, keepdim=True)
        variance = total * torch.div(passive, tilt, out=tilt).sum(1, keepdim=True)
        return density.div_(total), (1 - variance / passive.sum(1, keepdim=True)).nan_to_num(0)

    def add_probes(self, sample: Sample, count: Tensor) -> Sample:
        """Fill the last `count` slots, (R, 1), with the points that a right model would choose."""
        replicates, slots = sample.chosen.shape
        rank = torch.arange(slots, device=count.device) - (slots - count)
        width = -(-self.values.shape[1] // _PROBE_SHORTLIST)
        eligible = (self.values * sample.candidates.probes)[:, None]
        best, shortlist = (
            part[:, 0] for part in max_pool1d(eligible, width, ceil_mode=True, return_indices=True)
        )
        owners = torch.arange(len(self.factors), device=count.device)[:, None]
        drawn = self.factors[owners, sample.chosen].mul_((rank < 0)[..., None, None])
        copies = (count / _DISTINCT_PROBES).clamp(min=1)
        picks = greedy(
            self.factors[owners, shortlist] * copies.sqrt()[..., None, None],
            TraceCriterion(self.target),
            min(int(count.max()), _DISTINCT_PROBES),
            fixed=gram_root(drawn.flatten(1, 2), self.prior.expand(replicates, -1)),
            available=best > 0,
        )
        rank = rank[:, sample.first :]
        order = picks.indices.gather(1, (rank.clamp(min=0) / copies).long())
        return sample.with_probes(shortlist.expand(replicates, -1).gather(1, order), rank >= 0)


def _surprises(model: BoundModel, data: Observations, fits: Estimate) -> tuple[Tensor, Tensor]:
    """The variance, (R, 1), that counts have beyond the model's where it is sure of them.

    First as seen, then with half a surprise added, as Jeffreys's prior does.
    """
    outputs = fits.outputs(model, data.x)
    information = model.likelihood.information(outputs)
    excess = (data.slope(model.likelihood, outputs).square() - information).nan_to_num(0)
    sure = 1 / (1 + 5 * information / information.mean((1, 2), keepdim=True))
    seen, total = (sure * excess).sum((1, 2)).clamp(min=0)[:, None], sure.sum((1, 2))[:, None]
    return seen / total, (seen + 0.5) / total


def _hedge(leverage: Tensor, reach: Tensor, mass: Tensor, seen: Tensor, feared: Tensor) -> Tensor:
    """Further leverage, (R, K), given the squared effect, `reach`, of a surprise of size 1.

    A wrong label where the model is sure moves the fit most, and the model would never look there.
    """
    mean = (mass * leverage).sum(1, keepdim=True)
    # Surprises get at most as much say as the model does.
    most = mean / (mass * reach).sum(1, keepdim=True)
    seen, feared = seen.minimum(most), feared.minimum(most)
    # Mere fear lifts an input only to the average, or a short run would be spent in the tails.
    return seen * reach + ((feared - seen) * reach).minimum(mean)
