import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import torchal as tal


def test_train_gets_a_fresh_copy_and_nothing_of_the_callers_changes(blobs):
    starts = []

    def train(module, x, y):
        starts.append(float(module.weight.detach().abs().sum()))
        return blobs.train(module, x, y)

    before = torch.get_rng_state()
    with torch.no_grad():
        result = blobs.trainer(train=train).run(blobs.oracle)
    assert starts == [0, 0, 0]
    assert not blobs.module.weight.any()
    assert torch.get_rng_state().equal(before)
    x, y = blobs.calls[-1]
    assert x.equal(blobs.x[result.indices.sort().values])
    assert y.equal(blobs.y[result.indices.sort().values])
    assert torch.allclose(result.fit.predict(blobs.x).float(), result.fit.model.module(blobs.x))


def test_draws_during_training_are_neither_reseeded_nor_rewound(blobs):
    draws = []

    def train(module, x, y):
        draws.append(torch.rand(()))
        return blobs.train(module, x, y)

    torch.manual_seed(0)
    blobs.trainer(train=train).run(blobs.oracle)
    draws.append(torch.rand(()))
    torch.manual_seed(0)
    assert draws == [torch.rand(()) for _ in range(4)]


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x.numpy(), torch.from_numpy),
        (
            lambda x: pd.DataFrame(x, columns=[*"abcd"]),
            lambda x: torch.tensor(x.values),
        ),
        (lambda x: {"input": x}, lambda x: x["input"]),
        (TensorDataset, lambda x: x[:][0]),
        (lambda x: DataLoader(TensorDataset(x), 64, shuffle=True), lambda x: x.dataset[:][0]),
    ],
)
def test_train_gets_rows_in_the_pools_own_form(blobs, wrap, unwrap):
    def train(module, x, y):
        return blobs.train(module, unwrap(x).float(), y)

    given = range(20), blobs.y[:20]
    result = blobs.trainer(rows=wrap(blobs.x), train=train, test=0.2).run(blobs.oracle, given=given)
    plain = blobs.trainer(test=0.2).run(blobs.oracle, given=given)
    assert result.indices.equal(plain.indices)
    assert result.error == pytest.approx(plain.error)


def test_a_loader_over_part_of_a_data_set_is_asked_for_that_part_alone(blobs):
    def train(module, x, y):
        assert isinstance(x.dataset, Subset)
        return blobs.train(module, x.dataset[:][0], y)

    rows = DataLoader(TensorDataset(blobs.x), 64, sampler=range(300, 400))
    assert blobs.trainer(rows=rows, train=train, test=0.2).run(blobs.oracle).indices.min() >= 300


@pytest.mark.parametrize("classes", [[0, 2], [1, 3, 4]])
def test_a_scikit_learn_head_keeps_its_classes_when_some_have_no_label(blobs, classes):
    heads, y = [], torch.tensor(classes)[blobs.y % len(classes)]

    def train(_, x, y):
        heads.append(LogisticRegression().fit(x, y))
        return heads[-1]

    model = tal.Model(nn.Linear(4, 5), tal.Categorical())
    trainer = tal.Trainer(model, population=tal.Pool(blobs.x), budget=40, batch=20, train=train)
    chances = trainer.run(lambda indices: y[indices]).fit.predict(blobs.x).softmax(1)
    assert np.allclose(chances[:, classes], heads[-1].predict_proba(blobs.x), atol=1e-5)


def test_a_scikit_learn_head_keeps_the_columns_that_it_was_fitted_to(blobs):
    frame, heads = pd.DataFrame(blobs.x, columns=[*"abcd"]), []

    def train(_, x, y):
        heads.append(LogisticRegression().fit(x[[*"cab"]], y))
        return heads[-1]

    chances = blobs.trainer(rows=frame, train=train).run(blobs.oracle).fit.predict(frame).softmax(1)
    assert np.allclose(chances, heads[-1].predict_proba(frame[[*"cab"]]), atol=1e-5)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda module, x, y: None, "return the trained module"),
        (lambda module, x, y: nn.Linear(4, 2), "2 outputs, but the model has 3"),
        (lambda module, x, y: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_failed_training_keeps_the_labels(blobs, train, message):
    with pytest.raises(tal.RunError, match=message) as caught:
        blobs.trainer(train=train).run(blobs.oracle)
    result = blobs.trainer().run(blobs.oracle, state=caught.value.state)
    assert result.indices.equal(blobs.trainer().run(blobs.oracle).indices)


def test_probabilities_reach_train_as_they_were_told(blobs):
    soft = 0.7 * torch.eye(3)[blobs.y] + 0.1
    result = blobs.trainer(budget=20).run(lambda indices: soft[indices])
    assert blobs.calls[0][1].equal(soft[result.indices.sort().values])


def test_a_transformer_with_lora_goes_through_the_loop():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, num_labels=3, **sizes)
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    network = peft.get_peft_model(transformers.BertForSequenceClassification(config), lora)
    ids = torch.randint(1, 20, (80, 6), generator=torch.Generator().manual_seed(0))
    rows = transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 3).long()})

    def train(module, x, y):
        module(**x, labels=y).loss.backward()
        torch.optim.SGD(module.parameters(), lr=1).step()
        return module

    model, pool = tal.Model(network, tal.Categorical()), tal.Pool(rows)
    with pytest.raises(TypeError, match="pass train="):
        tal.Trainer(model, population=pool, budget=30)
    trainer = tal.Trainer(model, population=pool, budget=30, batch=15, train=train, test=0.2)
    result = trainer.run(lambda indices: ids[indices, 0] % 3)
    assert len(result.indices.unique()) == 30
    assert result.x["input_ids"].equal(ids[result.indices])
    assert isinstance(result.fit.model.module, peft.PeftModel)
    assert all(parameter.grad is None for parameter in network.parameters())
