"""The unlabelled inputs that `Auto` chooses among, and stratified draws from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchal.design.spaces import Space
from torchal.models.population import Population
from torchal.numerics.matching import neighbourly_order
from torchal.numerics.quadrature import Quadrature
from torchal.numerics.samplers import choose, golden
from torchal.numerics.streams import Streams

_PER_LABEL = 4
"""Candidates for each label of the budget."""
_FEWEST = 1024
_QUANTILES = 256
"""In each stratum of a subsample."""
_UNHEARD_OF = 1e-6
"""The population's rarest inputs, with this much probability in all, are not used as probes."""


@dataclass(frozen=True)
class Candidates:
    """K inputs, in an order that keeps neighbours together. The leading axis is R, or 1."""

    rows: Tensor
    """(R, K, ...)."""
    population: Tensor
    """Each row's probability under the population, (R, K)."""
    mass: Tensor
    """The same, once every input has moved to the nearest one that can be measured, (R, K)."""
    probes: Tensor
    """Which rows may be measured however rare they are, (R, K)."""

    @staticmethod
    def of(
        population: Population, space: Space | None, budget: int, device: torch.device
    ) -> "Candidates":
        """The population's quadrature nodes, and those of the space."""
        # The nodes' own error must be well below that of a sample of `budget` inputs.
        enough = _PER_LABEL * budget * (1 if population.row_shape == (1,) else 2)
        nodes, weights = population.quadrature(device, enough)
        if space is None:
            ascending, order = weights.sort(stable=True)
            common = ascending.cumsum(0) > _UNHEARD_OF
            rows, columns = nodes, [weights, weights, common[order.argsort()].to(weights)]
        else:
            rows, columns = _within(space, Quadrature(nodes, weights))
        rows, which = rows.unique(dim=0, return_inverse=True)
        sums = weights.new_zeros(3, len(rows)).index_add_(1, which, torch.stack(columns))
        order = neighbourly_order(rows.flatten(1) / _scales(rows.flatten(1), sums[1]))
        share, mass, probes = sums[:, None, order]
        return Candidates(rows[None, order], share, mass, probes > 0)

    def count_for(self, budget: int) -> int:
        """How many candidates one run works with."""
        total, enough = self.mass.shape[1], max(_PER_LABEL * budget, _FEWEST)
        return total if total <= 2 * enough else enough

    def thinned(self, budget: int, streams: Streams) -> "Candidates":
        """These, or if they are many a stratified subsample for each replicate."""
        count = self.count_for(budget)
        if count == self.mass.shape[1]:
            return self
        probes = self.probes.to(self.mass)
        pull = self.population + self.mass + 0.25 * probes / probes.sum()
        # A table of fine quantiles serves all the replicates, and is far quicker than searching.
        edges = (_unit(pull)[0].cumsum(0) * (count * _QUANTILES)).round().long()
        table = torch.repeat_interleave(edges.diff(prepend=edges.new_zeros(1)))
        places = torch.arange(count, device=pull.device) + streams.uniform("candidates", count)
        kept = table[(places * _QUANTILES).long().clamp_(max=len(table) - 1)]
        share, mass = ((part / pull)[0, kept] for part in (self.population, self.mass))
        return Candidates(self.rows[0, kept], _unit(share), _unit(mass), self.probes[0, kept])

    def take(self, index: Tensor) -> Tensor:
        """Each replicate's rows, (R, m, ...), for `index`, (R, m)."""
        return self.rows[torch.arange(len(self.rows), device=index.device)[:, None], index]


def stratified(rate: Tensor, uniform: Tensor, count: Tensor | int) -> Tensor:
    """Indices, (R, m), of which the first `count` are drawn in proportion to `rate`, (R or 1, K).

    The list is cut into `count` stretches of equal probability, and each gives one draw. That is
    never worse than independent draws, and far better for whatever varies smoothly along the list.
    """
    return choose(rate, (torch.arange(uniform.shape[1], device=uniform.device) + uniform) / count)


def spread_order(count: int, device: torch.device) -> Tensor:
    """A permutation whose every prefix covers range(count) evenly, by the golden ratio."""
    return golden(count, device, first=1).argsort().argsort()


def _within(space: Space, population: Quadrature) -> tuple[Tensor, list[Tensor]]:
    """Rows, with their probability before and after moving into the space, and the probes."""
    nodes, weights = population
    moved = space.nearest(nodes)
    grid = space.cells(nodes.device)[0].flatten(0, 1)
    # A population far from the space would pile up on a few of its points, which identify nothing.
    even = displacement(population, moved).mean().square().clamp(max=0.5)
    none, zeros = torch.zeros_like(weights), weights.new_zeros(len(grid))
    return torch.cat([nodes, moved, grid]), [
        torch.cat([weights, none, zeros]),
        torch.cat([none, (1 - even) * weights, zeros + even / len(grid)]),
        torch.cat([none, none, zeros + 1]),
    ]


def displacement(population: Quadrature, moved: Tensor) -> Tensor:
    """Each input's mean squared move from the nodes to `moved`, as a share of its variance."""
    nodes, weights = population
    return weights @ ((moved - nodes).flatten(1) / _scales(nodes.flatten(1), weights)).square()


def _scales(columns: Tensor, weights: Tensor) -> Tensor:
    """Each column's standard deviation, or 1 if it is constant."""
    shifted = columns - columns[:1]
    scale = (weights @ (shifted - weights @ shifted).square()).sqrt()
    return torch.where(scale > 0, scale, 1.0)


def _unit(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True)
