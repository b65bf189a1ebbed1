"""Labels for each token or pixel."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import torchal as tal
from tests.pool.networks import normal

LENGTHS = 2 + torch.arange(120) % 5
IDS = torch.randint(1, 30, (120, 6), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(6) < LENGTHS[:, None]
TAGS = (IDS % 3).where(MASK, -100)
WORDS = [tags[mask].tolist() for tags, mask in zip(TAGS, MASK, strict=True)]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(0.1 * normal(30, 3), freeze=False)

    def forward(self, input_ids, attention_mask):
        return self.table(input_ids)


def padded(items):
    return {key: pad_sequence([item[key] for item in items], True) for key in items[0]}


def memorise(module, x, y):
    """It also checks that each label lies on its own token, and none on padding."""
    x = padded(x.dataset) if isinstance(x, DataLoader) else x
    ids, mask = x["input_ids"], x["attention_mask"]
    assert y.equal((ids % 3).where(mask, -100))
    module.table.weight.data[ids[mask], y[mask]] += 3
    return module


ITEMS = [{"input_ids": i[m], "attention_mask": m[m]} for i, m in zip(IDS, MASK, strict=True)]
POOLS = {
    "padded": {"input_ids": IDS, "attention_mask": MASK},
    "collated": DataLoader(ITEMS, 16, collate_fn=padded),
}


def tagging(rows=POOLS["padded"], **options):
    model, options = tal.Model(Tagger(), tal.Categorical()), {"train": memorise} | options
    return tal.Trainer(model, population=tal.Pool(rows), budget=24, batch=8, **options)


@pytest.mark.parametrize("form", POOLS)
def test_tokens_labels_are_trained_on_saved_and_measured(form, tmp_path):
    def oracle(indices):
        return [None if index % 7 == 0 else WORDS[index] for index in indices]

    trainer = tagging(POOLS[form], test=0.5)
    state = trainer.start(given=([1, 2], WORDS[1:3]))
    trainer.tell(state, trainer.ask(state), oracle(trainer.ask(state))).save(tmp_path / "run.json")
    other = tagging(POOLS[form], test=0.5)
    result = other.run(oracle, state=other.load(tmp_path / "run.json"))
    assert result.indices.equal(trainer.run(oracle, state=state).indices)
    assert result.y.equal(TAGS[result.indices])
    assert len(result.y) == 26
    wrong = (result.fit.predict(POOLS[form]).argmax(2) != TAGS) & MASK
    shares = wrong.sum(1) / LENGTHS
    assert result.test.estimate == pytest.approx(shares[result.test.indices].mean())
    assert result.test.low < shares.mean() < result.test.high


@pytest.mark.parametrize("labels", [WORDS, (IDS % 3).flip(1)])
def test_labels_find_their_tokens_behind_padding_on_the_left(labels):
    flip = (lambda words: words[::-1]) if labels is WORDS else (lambda row: row)
    trainer = tagging({key: part.flip(1) for key, part in POOLS["padded"].items()})
    result = trainer.run(lambda indices: [flip(labels[index]) for index in indices])
    assert result.y.equal(TAGS.flip(1)[result.indices])


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, 1], "of which 3 are not padding"), (1, "has shape"), ([0, 255, 1], "holds 255")],
)
def test_labels_that_do_not_suit_their_row_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        tagging().start(given=([1], [labels]))


def test_positions_need_the_users_training():
    with pytest.raises(TypeError, match="pass train="):
        tagging(train=None)


@pytest.mark.parametrize(
    ("likelihood", "channels", "stride"),
    [(tal.Categorical(), 2, 1), (tal.Categorical(), 2, 2), (tal.Bernoulli(), 1, 1)],
)
def test_pixels_are_judged_on_the_labels_own_grid(likelihood, channels, stride, tmp_path):
    images = normal(60, 1, 8, 6)
    masks, shapes = (images[:, 0] > 0.3).long(), set()
    layer = nn.Conv2d(1, channels, 1, stride, bias=False)
    layer.weight.data = torch.tensor([-1.0, 1.0])[-channels:].view(-1, 1, 1, 1)

    def train(module, x, y):
        assert y.flatten().bool().equal(x.flatten() > 0.3)
        shapes.add((y.shape[1:], y.dtype))
        return module

    model, pool = tal.Model(layer, likelihood), tal.Pool(images)
    trainer = tal.Trainer(model, population=pool, budget=16, batch=8, train=train, test=0.25)
    state = trainer.start()
    trainer.tell(state, trainer.ask(state), masks[trainer.ask(state)]).save(tmp_path / "run.json")
    test = trainer.run(lambda rows: masks[rows], state=trainer.load(tmp_path / "run.json")).test
    seen = nn.functional.interpolate(images[..., ::stride, ::stride], (8, 6), mode="bilinear")
    assert test.estimate == pytest.approx(((seen[:, 0] > 0) != masks)[test.indices].double().mean())
    assert shapes == {((8, 6), torch.long) if channels == 2 else ((1, 8, 6), torch.float32)}


def test_a_regression_on_pixels_leaves_out_those_with_no_label():
    images, layer = normal(40, 2, 3, 4), nn.Conv2d(2, 2, 1)
    truth = (layer(images).detach() + 2).where(images > -1, torch.nan)
    model, pool = tal.Model(layer, tal.Gaussian()), tal.Pool(images)
    trainer = tal.Trainer(model, population=pool, budget=8, train=lambda m, x, y: m, test=0.5)
    result = trainer.run(lambda rows: truth[rows])
    torch.testing.assert_close(result.y.float(), truth[result.indices], equal_nan=True)
    assert result.error == pytest.approx(2)
