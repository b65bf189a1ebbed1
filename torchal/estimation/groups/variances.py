"""The restricted likelihood (REML) of the variances between groups, in the linearised model.

With the noise whitened, a group's responses have the covariance V = I + Z D Z', for a diagonal D.
Everything here is made of sums over each group's rows, and so does not grow with them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchal.estimation.groups.effects import Linearisation, Marginal
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram_root, identity_like


class Solution(NamedTuple):
    """Generalised least squares at each of K values of D. Theta is in the `information`'s basis."""

    log_likelihood: Tensor
    """Restricted, and up to a constant, (K,)."""
    log_volume: Tensor
    """Half the log determinant of V, (K,)."""
    step: Tensor
    """To the estimate of theta, (K, P)."""
    root: Tensor
    """Of its covariance, (K, P, P)."""
    own: Tensor
    """Z' V^-1 Z, (K, G, q, q)."""
    shared: Tensor
    """Z' V^-1 X times the root, (K, G, q, P)."""
    pulls: Tensor
    """Z' V^-1 times the residuals, (K, G, q)."""


class Scores(NamedTuple):
    """Of the log-likelihood in the q variances."""

    slope: Tensor
    information: Tensor
    traces: Tensor
    """Each variance times its trace is the number of parameters that its effects are worth."""
    floor: Tensor
    """What rounding can leave of the information of a variance that the data do not show."""


class LinearMixed:
    """The model around `theta`, (1, P), and its `effects`, (1, G, q)."""

    def __init__(
        self, marginal: Marginal, local: Linearisation, theta: Tensor, effects: Tensor
    ) -> None:
        prior = marginal.prior
        factors = marginal.eliminated(local)[1]
        self.information = Information.from_root(gram_root(factors, prior[None]))
        basis, count = self.information.basis[0], len(marginal.groups)
        self.own_leverages = marginal.own_leverages(local)
        whitened = factors[:, :count] @ basis
        self.influences = whitened[0] @ basis.T
        """How far one sd of noise in each response moves theta, (m, P)."""
        self.leverages = whitened.square().sum(2) + self.own_leverages
        """Each response's, (1, m), through theta and the effects together."""

        fixed, self.grams = local.fixed @ basis, local.grams[0]
        mixed = marginal.summed(local.random[..., None] * fixed[..., None, :])[0]
        # The residuals are taken from the typical group's curve, as the effects are to be averaged.
        pulls = self.grams @ effects[0, ..., None] - local.pulls[0, ..., None]
        self._products = torch.cat([self.grams, mixed, pulls], dim=2)
        unseen = (~basis.any(0)).to(basis).diag()
        self._gram = fixed[0].T @ fixed[0] + basis.T @ (prior[:, None] * basis) + unseen
        slope = (local.gradient + prior * theta)[0] @ basis
        self._pull = (effects[0, ..., None] * mixed).sum((0, 1)) - slope

    def solved(self, sds: Tensor) -> Solution:
        """At `sds`, (K, q)."""
        count, scale = sds.shape[1], sds[:, None, :, None]
        grams = scale * self.grams * scale.mT
        lower = torch.linalg.cholesky_ex(grams + identity_like(grams)).L
        taken = torch.linalg.solve_triangular(lower, scale * self._products, upper=False)
        left = self._products - taken[..., :count].mT @ taken
        rest = taken[..., count:].flatten(1, 2)
        rest = rest.mT @ rest
        fixed = torch.linalg.cholesky_ex(self._gram - rest[:, :-1, :-1]).L
        root = torch.linalg.solve_triangular(fixed.mT, identity_like(fixed), upper=True)
        whitened = (self._pull - rest[:, :-1, -1])[:, None] @ root
        shared = left[..., count:-1] @ root[:, None]
        log_volume = lower.diagonal(0, 2, 3).log().sum((1, 2))
        explained = (rest[:, -1, -1] + whitened.square().sum((1, 2))) / 2
        return Solution(
            explained - log_volume - fixed.diagonal(0, 1, 2).log().sum(1),
            log_volume,
            (whitened @ root.mT)[:, 0],
            root,
            left[..., :count],
            shared,
            left[..., -1] - (shared * whitened[:, None]).sum(3),
        )


def scores(solution: Solution, restricted: bool = True) -> Scores:
    """At the first of the solutions."""
    own, shared = solution.own[0], solution.shared[0] * restricted
    inner, outer = shared @ shared.mT, torch.einsum("gjp,gjr->jpr", shared, shared).flatten(1)
    traces = (own - inner).diagonal(0, 1, 2).sum(0)
    information = ((own * (own - 2 * inner)).sum(0) + outer @ outer.T) / 2
    slope = (solution.pulls[0].square().sum(0) - traces) / 2
    return Scores(slope, information, traces, 1e-7 * own.diagonal(0, 1, 2).square().sum(0) + 1e-200)
