import pandas as pd
import pytest
import torch

import torchal as tal

X = [[1, 5], [0, 5], [1, 5], [1, -2], [1, 5]]
Y = [10, 20, 30, 40, 50]


def test_the_oracle_picks_evenly_among_the_responses_at_a_level():
    uniform = torch.tensor([0, 0.34, 0.99, 0.5, 0.5])
    answers = tal.Replay(X, Y).oracle([[1, 5], [1, 5], [1, 5], [1, -2], [0, 5]], uniform)
    assert answers.tolist() == [10, 30, 50, 40, 20]
    assert set(tal.Replay(X, Y).oracle([[1, 5]] * 50).tolist()) == {10, 30, 50}


def test_the_levels_are_the_distinct_inputs_in_order():
    assert tal.Replay(X, Y).levels.tolist() == [[0, 5], [1, -2], [1, 5]]


def test_an_unrecorded_level_is_refused():
    with pytest.raises(ValueError, match=r"x=\[0.0, -2.0\].*Points\(replay.levels\)"):
        tal.Replay(X, Y).oracle([[1, 5], [0, -2]])


def test_the_risk_of_a_resampled_mean_is_known():
    replay = tal.Replay(X, Y)
    constant = tal.Formula("y ~ mean + 0 * a * b", {"mean": 0})
    trainer = tal.Trainer(tal.Model(constant, tal.Gaussian()), tal.Passive(), replay.x, 4)
    world = {"oracle": replay.oracle, "loss": replay.loss, "replicates": 3000}
    risk = tal.risk(trainer, **world)
    assert risk.mean == pytest.approx(200 * (1 + 1 / 4), abs=4 * risk.stderr)
    torch.testing.assert_close(tal.risk(trainer, **world, chunk_size=700).losses, risk.losses)


def test_counts_are_compared_with_the_fitted_rate_and_not_its_log():
    replay = tal.Replay([0, 0, 1, 1], [10, 10, 30, 30])
    trainer = tal.Trainer(tal.Model(tal.Polynomial(1), tal.Poisson()), tal.Passive(), replay.x, 30)
    assert tal.risk(trainer, oracle=replay.oracle, loss=replay.loss, replicates=3).mean < 1e-6


def test_a_table_is_matched_by_name_to_the_model():
    # Every swapped row was recorded too, so a wrong order would go unnoticed.
    table = pd.DataFrame({"b": [0, 0, 1, 1], "note": list("wxyz"), "a": [0, 1, 0, 1]})
    model = tal.Model(tal.Formula("y ~ p * a + q * b", {"p": 0, "q": 0}), tal.Gaussian())
    replay = tal.Replay(table, table.a + 10 * table.b, model=model)
    assert replay.oracle({"b": [1], "a": [0]}).tolist() == [10]
    trainer = tal.Trainer(model, tal.Passive(), table, 20)
    assert trainer.run(replay.oracle).fit.parameters["q"].item() == pytest.approx(10)
    assert tal.risk(trainer, oracle=replay.oracle, loss=replay.loss, replicates=3).mean < 1e-12


@pytest.mark.parametrize("model", [None, tal.Model(torch.nn.Linear(2, 1), tal.Gaussian())])
def test_only_a_single_column_needs_no_names_to_match(model):
    assert tal.Replay({"a": [0, 1]}, [5, 6], model=model).oracle([1]).tolist() == [6]
    with pytest.raises(ValueError, match=r"\['a', 'b'\]; pass model="):
        tal.Replay({"a": [0, 1], "b": [1, 0]}, [5, 6], model=model)
