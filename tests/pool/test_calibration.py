import copy

import pytest
import torch
from torch import nn

import torchal as tal
from tests.pool.networks import normal, perceptron
from torchal.pool import select


def clusters(counts):
    """Rows around one centre for each class, their classes, and a head that scores them."""
    classes = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    centres, head = normal(len(counts), 24, seed=1), nn.Linear(24, len(counts))
    head.weight.data, head.bias.data = centres, -centres.square().sum(1) / 2
    return centres[classes] + 1.5 * normal(len(classes), 24), classes, head


def scaled(head, factor):
    head = copy.deepcopy(head)
    for parameter in head.parameters():
        parameter.data *= factor
    return head


@pytest.mark.parametrize("factor", [0.03, 100])
def test_how_unsure_or_overconfident_a_head_is_changes_no_pick(factor):
    x, _, head = clusters([20] * 30)
    first, second = (tal.Model(scaled(head, f), tal.Categorical()) for f in (factor, 2 * factor))
    picked = select(first, x, 20, width=128)
    assert picked.indices.equal(select(second, x, 20, width=128).indices)
    assert 0.6 < (picked.sharpness * first.module(x)).softmax(1).amax(1).mean() < 0.92


def test_an_unsure_head_does_not_get_the_rows_that_it_already_knows():
    x, classes, head = clusters([40] * 30)
    model, is_wrong = tal.Model(scaled(head, 0.1), tal.Categorical()), head(x).argmax(1) != classes
    calibrated, plain = (
        is_wrong[select(model, x, 150, given=x[::8], width=256, calibrate=c).indices].sum()
        for c in (True, False)
    )
    assert calibrated > 2 * plain


def test_rare_classes_get_more_than_their_part_of_the_pool():
    x, _, head = clusters([200] * 5 + [20] * 5)
    model = tal.Model(head, tal.Categorical())
    is_rare = head(x).argmax(1) >= 5
    balanced, plain = (is_rare[select(model, x, 100, target=t).indices] for t in (None, x))
    assert balanced.sum() > 1.2 * plain.sum()


def test_a_head_of_zeros_is_left_as_it_is():
    x, _, head = clusters([20] * 3)
    assert select(tal.Model(scaled(head, 0), tal.Categorical()), x, 5).sharpness == 1


@pytest.mark.parametrize("width", [None, 32])
def test_a_networks_picks_do_not_depend_on_the_inputs_offset(width):
    module, pool = perceptron(2, 12, 1).double(), normal(300, 2).double()
    moved, offset = copy.deepcopy(module), torch.tensor([293.0, 1.7e9]).double()
    moved[0].bias.data -= moved[0].weight.data @ offset
    plain, shifted = (
        select(tal.Model(each, tal.Gaussian()), x, 12, width=width)
        for each, x in ((module, pool), (moved, pool + offset))
    )
    assert shifted.indices.equal(plain.indices)
