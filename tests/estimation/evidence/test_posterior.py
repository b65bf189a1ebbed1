import pytest
import torch

import torchal as tal
from tests.estimation.evidence.networks import draws, natural, noisy, perceptron, unit_rows
from torchal.estimation.evidence.posterior import Posterior
from torchal.estimation.evidence.units import Units
from torchal.estimation.observations import Observations
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.fisher import solve_regular


@pytest.mark.parametrize("rows", [3, 7, 20])
def test_either_side_gives_the_dense_answers(rows):
    factors, slopes, ridge = draws(2, rows, 7), draws(2, 4, 7, seed=1), draws(2, 7).exp()
    precision = factors.mT @ factors + torch.eye(7)
    posterior = Posterior.of(factors)
    torch.testing.assert_close(posterior.times(slopes), slopes @ precision.inverse())
    torch.testing.assert_close(posterior.log_volume, precision.logdet())
    torch.testing.assert_close(posterior.determined, 1 - precision.inverse().diagonal(0, 1, 2))
    expected = torch.linalg.solve(factors.mT @ factors + ridge.diag_embed(), slopes[:, 0])
    torch.testing.assert_close(solve_regular(factors, ridge, slopes[:, 0])[0], expected)


def test_standard_coordinates_are_the_network_on_standardised_data():
    x = natural(unit_rows(30))
    y, model = noisy(x), BoundModel(tal.Model(perceptron(4), tal.Gaussian()), x)
    units, u = Units.of(model, Observations(x[None], y[None, :, None])), model.start[None]
    scaled = (x - x.mean(0)) / (x.amax(0) - x.amin(0)) * 2
    expected, slopes = model.jacobian(u, scaled[None])
    outputs, jacobian = model.jacobian(units.theta(u), x[None])
    size = y.std(correction=0)
    torch.testing.assert_close((outputs - y.mean()) / size, expected)
    torch.testing.assert_close(units.chain(jacobian) / size, slopes)
    torch.testing.assert_close(units.standard(units.theta(u)), u)
