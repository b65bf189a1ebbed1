"""Inputs as they come, and never a wrong row."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import SVC
from torch import nn
from torch.utils import data

import torchal as tal
from tests.pool.networks import Wired, normal, perceptron
from torchal.pool import select, take
from torchal.pool.chunking import outputs_over

X, MASK, Y = normal(40, 3), (normal(40, 3, seed=1) > -0.5).long(), torch.arange(40) % 2
BODY = perceptron(3, 12, 1)
PLAIN = tal.Model(BODY, tal.Gaussian())
ITEMS = [{"x": x, "mask": mask, "label": y} for x, mask, y in zip(X, MASK, Y, strict=True)]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = BODY

    def forward(self, x, mask=None, scale=None):
        assert scale is None
        return {"logits": self.body(x if mask is None else x * mask), "loss": None}


MASKED = tal.Model(Masked(), tal.Gaussian())
FORMS = {
    "dict": {"mask": MASK, "x": X, "labels": Y},
    "dict of lists": {"x": X.tolist(), "mask": MASK.numpy(), "y": ["a"] * 40},
    "tuple": (X, MASK),
    "tensor data set": data.TensorDataset(X, MASK, Y),
    "subset": data.Subset(data.TensorDataset(X, MASK, Y), range(40)),
    "list of dicts": ITEMS,
    "loader": data.DataLoader(ITEMS, 7, shuffle=True),
    "collator": data.DataLoader(ITEMS, 7, collate_fn=lambda items: data.default_collate(items)),
    "dict and label": data.DataLoader([(item, 0) for item in ITEMS], 7),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [None, 16])
def test_every_part_but_the_label_reaches_the_module(form, width):
    pool, some = FORMS[form], [5, 2, 30]
    expected = select(PLAIN, X * MASK, 6, given=(X * MASK)[some], width=width)
    picked = select(MASKED, pool, 6, given=take(pool, some), width=width)
    assert picked.indices.equal(expected.indices)


@pytest.mark.parametrize("form", FORMS)
def test_outputs_over_taken_rows_are_those_rows_own(form):
    chunks = [outputs for _, outputs in outputs_over(MASKED, take(FORMS[form], [31, 4, 9]))]
    torch.testing.assert_close(torch.cat(chunks), BODY(X * MASK)[[31, 4, 9]])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_a_tables_rows_are_taken_by_position(make):
    table = make({"a": [10.0, 11.0, 12.0]})
    taken = take(table, torch.tensor([2, 0]))
    assert type(taken) is type(table)
    assert np.asarray(taken["a"]).tolist() == [12, 10]


def test_a_mask_or_a_frames_labels_take_the_rows_meant():
    frame = pd.DataFrame(X.numpy()).sample(frac=1, random_state=0)
    assert take(frame, frame.index[[4, 2]]).equals(frame.iloc[[4, 2]])
    for mask in (Y, Y.bool()):
        assert take({"x": X}, mask)["x"].equal(X[1::2])
    for indices in ([-1], [40], [1.5], Y.bool()[:9]):
        with pytest.raises(ValueError, match="indices from 0 to 39"):
            take(X, indices)


class Shards(data.IterableDataset):
    def __iter__(self):
        return iter(X.split(20)[data.get_worker_info().id])


class Batches(data.IterableDataset):
    def __iter__(self):
        return zip(X.split(6), Y.split(6), strict=True)


@pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded)")
def test_a_streams_rows_are_taken_as_its_loader_numbers_them():
    turns = data.DataLoader(Shards(), 4, num_workers=2)
    assert torch.stack([*take(turns, [5, 1]).dataset]).equal(X[[21, 1]])
    taken = take(data.DataLoader(Batches(), None), [8, 3])
    assert torch.cat([x for x, _ in taken]).equal(X[[8, 3]])
    assert len(select(PLAIN, X, 2, given=taken).indices) == 2


def test_a_last_number_is_a_label_only_if_the_forward_cannot_use_it():
    class Scaled(Masked):
        def forward(self, x, lengths=None):
            return self.body(x if lengths is None else x * lengths[:, None])

    model, pool = tal.Model(Scaled(), tal.Gaussian()), data.TensorDataset(X, Y)
    with pytest.raises(ValueError, match="which are inputs and which are labels"):
        select(model, pool, 3)
    assert select(MASKED, pool, 3).indices.equal(select(PLAIN, X, 3).indices)


@pytest.mark.parametrize("pick", [select, tal.cover])
def test_a_model_of_groups_is_refused(pick):
    with pytest.raises(ValueError, match="cannot serve a model with random="):
        pick(tal.Model(BODY, tal.Gaussian(), random=["0.bias"]), X, 3)


def test_forward_covers_any_other_call():
    def masked(module, batch):
        assert set(batch) == {"a", "b"}
        return module(batch["a"] * batch["b"])

    expected = select(PLAIN, X * MASK, 6).indices
    model = tal.Model(BODY, tal.Gaussian(), forward=masked)
    assert select(model, {"a": X, "b": MASK, "label": Y}, 6).indices.equal(expected)

    def encoded(module, texts):
        return module((X * MASK)[[int(text) for text in texts]].to(module[0].weight.dtype))

    model = tal.Model(BODY, tal.Gaussian(), forward=encoded)
    texts = [*map(str, range(40))]
    for pool in (texts, pd.Series(texts), np.array(texts)):
        assert select(model, pool, 6).indices.equal(expected)
    model = tal.Model(BODY, tal.Gaussian(), forward=lambda m, batch: encoded(m, batch["text"]))
    assert select(model, pd.DataFrame({"text": texts, "label": None}), 6).indices.equal(expected)


def test_forward_serves_a_fit_too():
    model = tal.Model(nn.Linear(1, 1), tal.Gaussian(1), forward=lambda module, x: module(x**2))
    fit = tal.fit(model, [0, 1, 2], [1, 4, 13])
    assert fit.predict([3]).item() == pytest.approx(28)


@pytest.mark.parametrize(
    ("model", "pool", "message"),
    [
        (PLAIN, data.TensorDataset(X, MASK, Y), "which are inputs and which are labels"),
        (MASKED, data.TensorDataset(X, MASK), "which are inputs and which are labels"),
        (MASKED, {"x": X, "text": ["a"] * 40}, "unexpected keyword argument 'text'"),
        (MASKED, {"x": X, "mask": MASK[:39]}, "have the lengths"),
        (MASKED, {"x": [[1.0], [1.0, 2.0]]}, "differ in length"),
        (MASKED, [{"x": X[:20]}, {"x": X[20:]}], "may be rows or batches"),
    ],
)
def test_no_part_is_dropped_or_guessed_at(model, pool, message):
    with pytest.raises(ValueError, match=message):
        select(model, pool, 2)


@pytest.mark.parametrize(
    "alter",
    [
        lambda rows: sorted(rows, key=lambda row: row.norm()),
        lambda rows: rows[::-1],
        lambda rows: rows[1:] + rows[:1],
        lambda rows: rows[:-1],
        lambda rows: sorted(rows, key=lambda row: not row.equal(X[37])),
    ],
)
def test_a_collator_that_moves_rows_is_refused(alter):
    loader = data.DataLoader(list(X), 8, collate_fn=lambda rows: torch.stack(alter(rows)))
    with pytest.raises(ValueError, match="sorts, drops or randomly alters"):
        select(PLAIN, loader, 3)


def test_items_that_are_lists_of_numbers_are_rows():
    picked = select(PLAIN, data.DataLoader(X.tolist(), 16), 5)
    assert picked.indices.equal(select(PLAIN, X, 5).indices)


@pytest.mark.parametrize("form", [Y, Y.float(), Y.tolist(), pd.Series(Y.numpy())])
def test_a_mask_of_zeros_and_ones_is_a_mask(form):
    assert sorted(select(PLAIN, X, 20, exclude=form).indices.tolist()) == [*range(0, 40, 2)]
    with pytest.raises(ValueError, match="mask of length 40"):
        select(PLAIN, X, 20, exclude=form[:30])


def test_a_frames_index_labels_are_never_taken_for_positions():
    frame = pd.DataFrame(X.numpy()).sample(frac=1, random_state=0)
    named = frame.rename(index="row {}".format)
    for pool, exclude in [
        (frame, frame.index[:35]),
        (frame, torch.arange(35)),
        (named, named.index[:35].tolist()),
        (named, range(35)),
    ]:
        assert sorted(select(PLAIN, pool, 5, exclude=exclude).indices.tolist()) == [*range(35, 40)]
    with pytest.raises(ValueError, match="positions or its index labels"):
        select(PLAIN, frame, 5, exclude=frame.index[:35].tolist())
    with pytest.raises(ValueError, match="different pandas indexes"):
        select(PLAIN, frame, 5, exclude=frame.sort_index()[0] > 0)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_scikit_learn_classifier_is_a_head(classes):
    frame, state = pd.DataFrame(X.double().numpy(), columns=[*"abc"]), torch.get_rng_state()
    head = LogisticRegression().fit(frame, np.arange(40) % classes)
    model = tal.Model(head, tal.Categorical())
    ((_, logits),) = outputs_over(model, frame[[*"cab"]])
    assert logits.softmax(1).numpy() == pytest.approx(head.predict_proba(frame))
    assert torch.get_rng_state().equal(state)


def test_other_scikit_learn_models():
    ridge = Ridge(fit_intercept=False).fit(X.numpy(), Y.numpy())
    model = tal.Model(ridge, tal.Gaussian())
    assert model.module(X)[:, 0].tolist() == pytest.approx(ridge.predict(X.numpy()), abs=1e-6)
    assert select(model, X, 3).parameters == 3
    with pytest.raises(ValueError, match="in pairs"):
        tal.Model(SVC(kernel="linear").fit(X, np.arange(40) % 3), tal.Categorical())
    with pytest.raises(TypeError, match="fitted scikit-learn"):
        tal.Model(LogisticRegression(), tal.Categorical())


def test_a_frozen_body_runs_once_in_its_own_dtype():
    body, head, seen = perceptron(3, 120, 120).requires_grad_(False), perceptron(120, 2), []
    module = Wired(
        lambda m, x: seen.append((len(x), x.dtype)) or m.head(m.body(x)), body=body, head=head
    )
    pool = normal(3000, 3)
    picked = select(tal.Model(module, tal.Categorical()), pool, 8)
    assert {dtype for _, dtype in seen} == {torch.float32}
    assert sum(count for count, _ in seen) < 1.1 * len(pool)
    assert (picked.method, picked.derivatives.way) == ("exact", "layers")
    assert picked.indices.equal(select(tal.Model(head, tal.Categorical()), body(pool), 8).indices)


@pytest.mark.parametrize("form", ["records", "list"])
def test_the_columns_of_dicts_are_matched_by_name(form):
    frame = pd.DataFrame(X.numpy(), columns=[*"abc"]).assign(label=0)
    pool, given = frame.to_dict(form), frame[[*"cab"]][:9].to_dict(form)
    expected = select(PLAIN, X, 4, given=X[:9])
    torch.testing.assert_close(select(PLAIN, pool, 4, given=given).gains, expected.gains)


def test_rows_taken_from_a_labelled_stream_may_be_given():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    picked = select(PLAIN, Stream(), 4, given=take(Stream(), [7, 3]))
    torch.testing.assert_close(picked.gains, select(PLAIN, X, 4, given=X[[7, 3]]).gains)
