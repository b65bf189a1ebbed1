import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torchal as tal

STRATEGIES = [tal.Auto(), tal.Passive(), tal.SpaceFilling()]


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize("test", [None, 0.3])
def test_a_whole_pool_is_asked_once(blobs, strategy, test):
    asked = []

    def oracle(indices):
        asked.append(indices)
        return blobs.y[indices]

    result = blobs.trainer(strategy, 50, blobs.x[:50], test=test).run(oracle)
    assert [len(each) for each in asked] == [20, 20, 10]
    assert sorted(result.indices.tolist()) == list(range(50))
    assert result.indices.equal(torch.cat(asked))
    assert result.x.equal(blobs.x[result.indices])
    assert result.y.equal(blobs.y[result.indices])


def test_the_rounds_are_cover_and_then_select_on_the_trained_module(blobs):
    trainer = blobs.trainer()
    state = trainer.start()
    first = trainer.ask(state)
    assert first.equal(tal.cover(trainer.model, blobs.x, 20))
    state = blobs.answer(trainer, state)
    model = trainer.result(state).fit.model
    assert trainer.ask(state).equal(
        tal.select(model, blobs.x, 20, given=blobs.x[first], exclude=first).indices
    )


@pytest.mark.parametrize(("strategy", "trainings"), [*zip(STRATEGIES, [3, 1, 1], strict=True)])
def test_no_labels_are_trained_on_twice_or_in_vain(blobs, strategy, trainings):
    blobs.trainer(strategy).run(blobs.oracle)
    assert len(blobs.calls) == trainings


def test_given_labels_steer_the_first_round_and_cost_nothing(blobs):
    given = torch.arange(100, 130)
    result = blobs.trainer(budget=20).run(blobs.oracle, given=(given.tolist(), blobs.y[given]))
    assert result.indices[:30].equal(given)
    assert len(result.indices.unique()) == 50
    assert [len(y) for _, y in blobs.calls] == [30, 50]


def test_one_class_is_not_trained_on(blobs):
    given = torch.where(blobs.y == 0)[0][:15]
    blobs.trainer().start(given=(given, blobs.y[given]))
    assert blobs.calls == []


def test_the_order_of_telling_changes_nothing(blobs):
    trainer = blobs.trainer(test=0.2)
    state = shuffled = trainer.start()
    for part in trainer.ask(state).flip(0).split(7):
        shuffled = trainer.tell(shuffled, part, blobs.y[part])
    again = blobs.trainer(test=0.2)
    assert trainer.ask(shuffled).equal(again.ask(blobs.answer(again, state)))


@pytest.mark.parametrize("blank", [None, math.nan])
@pytest.mark.parametrize("test", [None, 0.3])
def test_a_skipped_row_costs_nothing_and_is_not_asked_again(blobs, blank, test):
    asked = []

    def oracle(indices):
        asked.extend(indices.tolist())
        return [blank if index % 4 == 0 else int(blobs.y[index]) for index in indices]

    result = blobs.trainer(test=test).run(oracle)
    assert len(asked) == len(set(asked)) > 60
    assert result.indices.tolist() == [index for index in asked if index % 4]
    assert result.skipped.tolist() == [index for index in asked if index % 4 == 0]
    assert result.y.equal(blobs.y[result.indices])
    assert len(result.y) == 60
    assert test is None or len(result.test.indices) == pytest.approx(18, abs=1)


def test_none_skips_a_row_of_several_outputs(blobs):
    trainer = blobs.trainer()
    first, second = trainer.ask(state := trainer.start())[:2].tolist()
    state = trainer.tell(state, [first, second], [None, [0.2, 0.3, 0.5]])
    assert (state.skipped.tolist(), state.indices.tolist()) == ([first], [second])


def test_a_run_ends_when_skips_use_up_the_pool(blobs):
    trainer = blobs.trainer(budget=30, rows=blobs.x[:40], test=0.2)
    result = trainer.run(lambda indices: blobs.y[indices].where(indices < 25, math.nan))
    assert sorted(result.indices.tolist()) == list(range(25))


def test_a_sheet_comes_back_sorted_and_partly_filled(blobs, tmp_path):
    trainer, path = blobs.trainer(), tmp_path / "sheet.csv"
    state = trainer.start()
    asked = trainer.ask(state)
    labels = ["", *blobs.y[asked[1:]].tolist()]
    pd.DataFrame({"row": asked, "label": labels})[:15].sort_values("row").to_csv(path)
    sheet = pd.read_csv(path)
    state = trainer.tell(state, sheet["row"], sheet["label"])
    assert trainer.ask(state).equal(asked[15:])
    assert state.skipped.equal(asked[:1])
    assert state.y.equal(blobs.y[state.indices])
    assert state.spent == 14


def test_a_wrong_index_is_refused(blobs):
    trainer = blobs.trainer()
    state = trainer.start()
    first, second, third = trainer.ask(state)[:3].tolist()
    state = trainer.tell(state, [first, second], [0, None])
    other = next(index for index in range(400) if index not in trainer.ask(trainer.start()))
    for x, message in [
        ([third, first], "has another label already"),
        ([third, other], f"row {other}, which was not asked"),
        ([third, third], "more than once"),
        ([third, -1], "-1, which is not among"),
        ([third, 0.5], "0.5, which is not among"),
        (blobs.x[:2], "go by their indices"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.tell(state, x, [0, 1])


def test_a_sheet_that_is_filled_in_further_is_told_again_whole(blobs, tmp_path):
    trainer = blobs.trainer(budget=20, test=0.25)
    state = trainer.start()
    asked = trainer.ask(state)
    half = blobs.y[asked].where(torch.arange(20) % 2 == 0, math.nan)
    state = trainer.tell(trainer.tell(state, asked, half), asked, half)
    assert (state.spent, len(state.skipped), len(waiting := trainer.ask(state))) == (10, 10, 10)

    trainer.tell(state, asked, blobs.y[asked]).save(tmp_path / "run.json")
    state = trainer.load(tmp_path / "run.json")
    assert trainer.ask(state).equal(waiting)
    result = trainer.run(blobs.oracle, state=state)
    assert sorted(result.indices.tolist()) == sorted([*asked.tolist(), *waiting.tolist()])
    assert result.y.equal(blobs.y[result.indices])
    assert len(result.skipped) == 0


def test_labels_in_a_frames_order_are_not_paired_by_position(blobs):
    labels, trainer = pd.Series(blobs.y), blobs.trainer(budget=20)
    with pytest.raises(tal.RunError, match="in the rows' order"):
        trainer.run(lambda indices: labels[labels.index.isin(indices.tolist())])
    result = trainer.run(lambda indices: labels.loc[indices.tolist()])
    assert result.y.equal(blobs.y[result.indices])


def test_given_rows_of_a_shuffled_frame_are_the_rows_meant():
    frame = pd.DataFrame({"x": np.arange(50.0)}).sample(frac=1, random_state=0)
    model = tal.Model(tal.Polynomial(1), tal.Gaussian())
    trainer, known = tal.Trainer(model, population=tal.Pool(frame), budget=10), frame[:4]
    for x in (known.index, torch.arange(4)):
        assert trainer.start(given=(x, known["x"])).x.equals(known)
    with pytest.raises(ValueError, match="positions or its index labels"):
        trainer.start(given=(known.index.tolist(), known["x"]))


def test_a_bad_answer_keeps_the_good_labels(blobs):
    with pytest.raises(tal.RunError, match="classes from 0 to 2") as caught:
        blobs.trainer().run(lambda indices: [7, None, *blobs.y[indices[2:]]])
    state = caught.value.state
    assert (state.spent, len(state.skipped), len(blobs.trainer().ask(state))) == (18, 1, 1)


def test_until_stops_at_the_first_round_whose_upper_limit_is_low_enough(blobs):
    trainer, limits = blobs.trainer(budget=300, batch=40, until=0.3), []
    state = trainer.start()
    while not state.done:
        state = blobs.answer(trainer, state)
        limits.append(trainer.result(state).test.high)
    assert min(limits[:-1]) > 0.3 >= limits[-1] == state.error
    assert state.spent < 300
    assert len(blobs.calls) == len(limits)


def test_test_rows_are_never_trained_on(blobs):
    result = blobs.trainer(test=0.25).run(blobs.oracle)
    assert len(result.test.indices) == 15
    assert [len(x) for x, _ in blobs.calls] == [15, 30, 45]
    assert torch.cdist(blobs.calls[-1][0], blobs.x[result.test.indices]).min() > 0.01
    assert result.test.low < result.error < result.test.high


def test_a_function_picks_as_select_does(blobs):
    def last(model, pool, n, *, given, exclude, seed):
        return [index for index in range(len(pool)) if index not in exclude][-n:]

    indices = blobs.trainer(last, 40).run(blobs.oracle).indices
    assert indices[20:].tolist() == last(None, blobs.x, 20, given=0, exclude=indices[:20], seed=0)
    with pytest.raises(tal.RunError, match="distinct rows outside exclude") as caught:
        blobs.trainer(lambda model, pool, n, exclude, **_: exclude[:n]).run(blobs.oracle)
    assert caught.value.state.spent == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 401}, "at most 400"),
        ({"test": 20}, "share of the labels"),
        ({"test": 0, "until": 0.1}, "needs test labels"),
        ({"train": 3}, "train is a int"),
        ({"strategy": tal.ALA(tal.Bins(0, 1, 3))}, "cannot pick from a Pool"),
        ({"rows": torch.zeros(0, 4)}, "pool is empty"),
    ],
)
def test_bad_settings_are_refused_before_any_label(blobs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        blobs.trainer(**options)


def test_a_pool_and_a_population_are_not_confused(blobs):
    model = tal.Model(nn.Linear(4, 3), tal.Categorical())
    with pytest.raises(ValueError, match="pass population=Pool"):
        tal.Trainer(model, population=blobs.x, budget=10, train=blobs.train)
    plain, pooled = tal.Trainer(model, tal.Passive(), blobs.x, 60), blobs.trainer()
    for ours, theirs in [(plain, pooled), (pooled, plain)]:
        with pytest.raises(ValueError, match="a Pool, but this Trainer"):
            ours.ask(theirs.start())
    with pytest.raises(ValueError, match="cannot be simulated"):
        tal.risk(pooled, model.module, 2)


def test_the_picks_know_nothing_of_the_reserve(blobs, tmp_path):
    def picks(rows):
        trainer = blobs.trainer(rows=rows, test=0.25, train=train)
        result = trainer.run(blobs.oracle)
        return result.indices[~torch.isin(result.indices, result.test.indices)]

    def train(module, x, y):
        return blobs.train(module, torch.tensor(x.tolist()), y)

    moved = blobs.x.clone()
    moved[list(blobs.trainer(test=0.25).start().ledger.reserve), 0] += 5
    np.save(tmp_path / "rows.npy", moved.numpy())
    assert picks(blobs.x).equal(picks(np.load(tmp_path / "rows.npy", mmap_mode="r")))
