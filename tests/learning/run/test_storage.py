import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import scipy.stats
import torch
from torch import nn

import torchal as tal
from experiments.paper.problems import CUBIC, UNIT_BINS, cubic

FORMAT_1 = Path(__file__).with_name("format-1.json")
BETA = scipy.stats.beta(2, 3)
STRATEGIES = {
    "auto": tal.Auto(),
    "ala2": tal.ALA2(UNIT_BINS, 8, 14),
    "sequential": tal.Sequential(tal.Box(0, 1), tal.DOptimal(), batch=4),
    "space-filling": tal.SpaceFilling(),
}


def wavy(x):
    return cubic(x) + 0.3 * torch.sin(200 * x)


def build(strategy=None, budget=40, **options):
    return tal.Trainer(CUBIC, strategy, BETA, budget, batch=7, **options)


def step(trainer, state):
    """Answer all but the first row asked, backwards and in single precision."""
    x = trainer.ask(state)
    x = x[len(x) > 1 :].flip(0).float().double()
    return trainer.tell(state, x, wavy(x))


@pytest.mark.parametrize("given", [None, ([0.1, 0.2, 0.9], [1.0, 1.1, 0.8])], ids=["new", "given"])
@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
def test_a_run_that_is_saved_at_every_step_is_the_same_run(strategy, given, tmp_path):
    trainer, path = build(strategy), tmp_path / "run.json"
    kept = loaded = trainer.start(3, given=given)
    while not kept.done:
        loaded.save(path)
        kept, loaded = step(trainer, kept), step(build(strategy), build(strategy).load(path))
    loaded.save(path)
    ours, theirs = trainer.result(kept), trainer.result(trainer.load(path))
    assert torch.equal(ours.x, theirs.x)
    assert torch.equal(ours.fit.covariance, theirs.fit.covariance)
    assert [stage.labels for stage in ours.stages] == [stage.labels for stage in theirs.stages]


def test_another_process_goes_on(tmp_path):
    trainer = build()
    state = step(trainer, step(trainer, step(trainer, trainer.start(1))))
    state.save(tmp_path / "run.json")
    program = (
        "import scipy.stats, sys, torchal as tal\n"
        "model = tal.Model(tal.Polynomial(3), tal.Gaussian(0.3))\n"
        "trainer = tal.Trainer(model, population=scipy.stats.beta(2, 3), budget=40, batch=7)\n"
        "print(trainer.ask(trainer.load(sys.argv[1])).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "run.json"])
    assert json.loads(printed) == trainer.ask(state).tolist()


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
def test_format_1_opens_whole_under_any_strategy(strategy):
    stored, trainer = json.loads(FORMAT_1.read_text()), build(strategy)
    state = trainer.load(FORMAT_1)
    assert repr(state) == "State(10 of 40 labels, and 2 given)"
    assert state.x.tolist() == stored["x"]
    assert state.y[:, None].tolist() == stored["y"]
    waiting = [row for id_, row in enumerate(stored["asked"]) if id_ not in stored["ids"]]
    assert trainer.ask(state).tolist() == waiting[:7]
    assert len(trainer.run(wavy, state=state).y) == 42


def test_a_missing_output_stays_missing(tmp_path):
    trainer = tal.Trainer(tal.Model(nn.Linear(1, 2), tal.Gaussian()), tal.Passive(), BETA, 5)
    state = trainer.start()
    trainer.tell(state, trainer.ask(state)[:1], [[1.5, torch.nan]]).save(tmp_path / "run.json")
    assert "NaN" not in (tmp_path / "run.json").read_text()
    assert trainer.load(tmp_path / "run.json").y.nan_to_num(-1).tolist() == [[1.5, -1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-40], "cut short"),
        (lambda text: "[1, 2]", "no saved run"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade torchal"),
        (lambda text: text.replace('"ids": [0,', '"ids": [1,'), "disagree"),
        (lambda text: text.replace('"seed"', '"sead"'), "disagree"),
        (lambda text: text.replace('"budget": 40', '"budget": 50'), "budget=50"),
    ],
)
def test_a_spoilt_file_is_refused(change, message, tmp_path):
    (tmp_path / "run.json").write_text(change(FORMAT_1.read_text()))
    with pytest.raises(ValueError, match=message):
        build().load(tmp_path / "run.json")


def test_a_trainer_for_other_data_is_refused(tmp_path):
    def trainer(columns, likelihood):
        table = pd.DataFrame(torch.eye(3)[:, : len(columns)].numpy(), columns=columns)
        return tal.Trainer(tal.Model(nn.Linear(len(columns), 1), likelihood), None, table, 5)

    first, path = trainer(["a", "b"], tal.Gaussian()), tmp_path / "run.json"
    first.start(given=([[0, 1]], [0.5])).save(path)
    with pytest.raises(ValueError, match=r"inputs=\('a', 'b'\)"):
        trainer(["b", "a"], tal.Gaussian()).load(path)
    with pytest.raises(ValueError, match="rules out"):
        trainer(["a", "b"], tal.Poisson()).load(path)
    with pytest.raises(ValueError, match="input shape"):
        build().load(path)
