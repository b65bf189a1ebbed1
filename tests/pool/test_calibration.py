import copy

import pytest
import torch
from torch import nn

import torchal as tal
from tests.pool.networks import normal, perceptron
from torchal.pool import select
from torchal.pool.calibration import calibration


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


@pytest.mark.parametrize("factor", [1e-4, 100])
def test_how_unsure_or_overconfident_a_head_is_changes_no_pick(factor):
    x, _, head = clusters([20] * 30)
    first, second = (tal.Model(scaled(head, f), tal.Categorical()) for f in (factor, 2 * factor))
    picked = select(first, x, 20, width=128)
    other = select(second, x, 20, width=128)
    assert picked.indices.equal(other.indices)
    assert picked.sharpness == pytest.approx(2 * other.sharpness, rel=0.02)


def test_an_unsure_heads_favourite_is_not_sharpened_into_its_only_answer():
    x, classes, head = clusters([20] * 30)
    logits = 0.01 * head(x).detach().double() + 0.5 * (torch.arange(30) == 0)
    assert (logits.argmax(1) == 0).float().mean() > 0.9
    corrected = calibration(logits, labels=60)(logits)
    assert (corrected.argmax(1) == classes).float().mean() > 0.7
    assert corrected.softmax(1).amax(1).mean() == pytest.approx(0.7, abs=1e-4)


def test_a_sure_classifier_is_trusted_once_it_has_many_labels():
    x, _, head = clusters([20] * 30)
    logits = head(x).detach().double()
    logits *= calibration(100 * logits, labels=450).sharpness * 100
    assert logits.softmax(1).amax(1).mean() == pytest.approx(0.95, abs=1e-4)
    assert calibration(logits, labels=60).sharpness < 1
    assert calibration(logits, labels=3000).sharpness == 1


def test_two_classes_have_one_exact_contrast():
    x, _, head = clusters([30, 30])
    model = tal.Model(head, tal.Categorical())
    one, both = select(model, x, 8), select(model, x, 8, rank=2)
    assert (one.rank, one.method) == (1, "exact")
    assert one.indices.equal(both.indices)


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
