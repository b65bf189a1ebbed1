import pytest
import torch
from torch import nn

import torchal as tal
from tests.pool.networks import normal
from torchal.models.derivatives.checks import checked_copy
from torchal.pool.outputs import Positions, Responses, leading_factors


def softmax_information(logits):
    chances = logits.double().softmax(-1)
    return chances.diag_embed() - chances[:, :, None] * chances[:, None]


@pytest.mark.parametrize("rank", [1, 3])
def test_a_classifier_keeps_nearly_its_leading_eigenvalues_and_invents_nothing(rank):
    logits = 4 * normal(100, 200)
    factors = leading_factors(tal.Categorical(), logits, rank, seed=0)
    information = softmax_information(logits)
    best = torch.linalg.eigvalsh(information)[:, -rank:].sum(-1)
    assert (factors.square().sum((1, 2)) / best).mean() > 0.97
    assert torch.linalg.eigvalsh(information - factors.mT @ factors).min() > -1e-12


def test_spare_rank_and_certainty_give_zeros():
    logits = torch.tensor([[0.0, 1.0, -2000.0, -2000.0], [2000.0, 0.0, 0.0, 0.0]])
    factors = leading_factors(tal.Categorical(), logits, 3, seed=0)
    torch.testing.assert_close(factors.mT @ factors, softmax_information(logits))


def test_outputs_with_equal_noise_get_the_same_mixtures_in_every_row():
    factors = leading_factors(tal.Gaussian(sd=0.5), normal(5, 9), 2, seed=0)
    torch.testing.assert_close(factors, factors[:1].expand(5, -1, -1))
    torch.testing.assert_close(factors[0] @ factors[0].T, 4 * torch.eye(2).double())


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (nn.Linear(3, 4), (5, 3), 2),
        (nn.Conv1d(3, 4, 1), (3, 5), 1),
        (nn.Conv1d(4, 4, 1), (4, 4), 1),
        (nn.Conv2d(1, 4, 1), (1, 2, 3), 1),
        (nn.Linear(1, 4), (2, 3, 1), 3),
    ],
)
def test_each_position_has_classes_of_its_own(layer, shape, axis):
    rows = normal(6, *shape)
    logits, positions = 3 * layer(rows).detach(), Positions(checked_copy(layer, rows, ()))
    weights, _ = Responses(tal.Categorical(), 4, positions, 0).weights(logits, rows, rank=4000)
    found = weights.movedim(axis + 1, -1).flatten(2)[0]
    each = leading_factors(tal.Categorical(), logits.movedim(axis, -1)[0].reshape(-1, 4), 1, 0)
    expected = torch.block_diag(*(each.mT @ each))
    torch.testing.assert_close(found.T @ found, expected, rtol=0, atol=0.03)
    assert len(tal.select(tal.Model(layer, tal.Categorical()), rows, 3).indices) == 3
