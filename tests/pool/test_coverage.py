import pytest
import torch
from torch import nn

import torchal as tal
from tests.pool.networks import normal, perceptron
from torchal.pool import cover, coverage

GROUPS = torch.arange(12).repeat_interleave(torch.arange(12) * 4 + 15)
POOL = normal(12, 8, seed=1)[GROUPS] + 0.05 * normal(len(GROUPS), 8)
MODEL = tal.Model(perceptron(8, 3), tal.Categorical())


def test_every_cluster_gets_a_row_in_any_units():
    picks = cover(MODEL, POOL, 12)
    assert sorted(GROUPS[picks].tolist()) == [*range(12)]
    assert cover(MODEL, 1e3 + POOL.double() * 10.0 ** torch.arange(-4, 4), 12).equal(picks)


def test_clusters_that_have_labels_are_passed_over():
    picks = cover(MODEL, POOL, 6, given=POOL[GROUPS >= 6], exclude=range(0, len(POOL), 2))
    assert sorted(GROUPS[picks].tolist()) == [*range(6)]
    assert (picks % 2).all()


def test_images_are_compared_by_the_modules_features():
    model = tal.Model(nn.Sequential(nn.Flatten(), perceptron(8, 32, 3)), tal.Categorical())
    assert len(GROUPS[cover(model, POOL.view(-1, 2, 2, 2), 14)].unique()) == 12


def test_a_module_with_no_linear_layer_is_judged_by_its_outputs():
    model = tal.Model(
        nn.Sequential(nn.Embedding.from_pretrained(POOL, freeze=False)), tal.Gaussian()
    )
    assert len(GROUPS[cover(model, torch.arange(len(POOL)), 12)].unique()) == 12


@pytest.mark.parametrize("pool", [POOL[:50], torch.ones(50, 8)])
def test_a_batch_larger_than_a_round_repeats_no_row(pool, monkeypatch):
    monkeypatch.setattr(coverage, "_SAMPLE", 20)
    monkeypatch.setattr(coverage, "_ROUND", 8)
    assert sorted(cover(MODEL, pool, 50).tolist()) == [*range(50)]
