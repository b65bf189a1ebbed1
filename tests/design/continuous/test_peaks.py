import itertools

import pytest
import torch
from torch import nn

import torchal as tal


def edges(inputs, steps=201):
    """Rows along every edge of the cube."""
    corners = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=inputs - 1)))
    along = torch.linspace(-1, 1, steps).repeat(len(corners))[:, None]
    rows = torch.cat([along, corners.repeat_interleave(steps, 0)], 1).double()
    return torch.cat([rows.roll(shift, 1) for shift in range(inputs)])


@pytest.mark.parametrize(("inputs", "seed"), [(5, 0), (6, 1), (6, 21), (7, 10)])
def test_no_edge_of_a_box_beats_a_networks_bound(inputs, seed):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(inputs, 2), nn.Tanh(), nn.Linear(2, 1)).double()
    nn.init.normal_(network[0].weight)
    nn.init.ones_(network[2].weight)

    def slopes(x):
        units = network[:2](x).detach()
        inner = 1 - units**2
        return torch.cat(
            [(inner[..., None] * x[:, None]).flatten(1), inner, units, x[:, :1] ** 0], 1
        )

    model = tal.Model(network, tal.Gaussian(sd=1.0))
    design = tal.optimal_design(model, tal.Box([-1] * inputs, 1))
    support, others = slopes(design.points), slopes(edges(inputs))
    information = support.T @ (design.weights[:, None] * support)
    variances = (torch.linalg.solve(information, others.T).T * others).sum(1)
    assert design.efficiency > 1 - 1e-8
    assert variances.max() < len(information) * (1 + 1e-6)


def test_a_large_model_is_scored_to_a_tenth_of_a_percent():
    # For a trigonometric series, equally spaced runs around the circle are D-optimal.
    class Series(nn.Module):
        def __init__(self):
            super().__init__()
            self.terms = nn.Linear(72, 1)

        def forward(self, x):
            angles = x * torch.arange(1, 37, device=x.device)
            return self.terms(torch.cat([angles.sin(), angles.cos()], 1))

    model, circle = tal.Model(Series(), tal.Gaussian(sd=1.0)), tal.Box(0, 2 * torch.pi)
    plan = torch.arange(80, dtype=torch.float64) * 2 * torch.pi / 80
    assert 0.999 < tal.score(model, plan, circle).efficiency <= 1
