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
