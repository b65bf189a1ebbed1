import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.parametrize("told", [0, 7, 20, 47, 60])
def test_a_loaded_run_ends_as_if_never_stopped_and_trains_no_past_round(blobs, tmp_path, told):
    def oracle(indices):
        return blobs.y[indices].where(indices % 9 > 0, torch.nan)

    trainer = blobs.trainer(test=0.2, until=0.01)
    state = trainer.start(3)
    while state.spent < told:
        asked = trainer.ask(state)[: told - state.spent]
        state = trainer.tell(state, asked, oracle(asked))
    state.save(tmp_path / "run.json")
    whole = trainer.run(oracle, 3)

    blobs.calls.clear()
    other = blobs.trainer(test=0.2, until=0.01)
    loaded = other.load(tmp_path / "run.json")
    assert blobs.calls == []
    resumed = other.run(oracle, state=loaded)
    assert resumed.indices.equal(whole.indices)
    assert resumed.fit.model.module.weight.equal(whole.fit.model.module.weight)
    assert (resumed.test.low, resumed.test.high) == (whole.test.low, whole.test.high)


def test_another_process_ends_the_run_as_this_one_would(blobs, tmp_path):
    trainer = blobs.trainer(test=0.2)
    state = blobs.answer(trainer, trainer.start(5))
    asked = trainer.ask(state)[:7]
    trainer.tell(state, asked, blobs.y[asked]).save(tmp_path / "run.json")
    program = f"""
from tests.learning.pools.conftest import Blobs
trainer = (blobs := Blobs()).trainer(test=0.2)
result = trainer.run(blobs.oracle, state=trainer.load({str(tmp_path / "run.json")!r}))
print([result.indices.tolist(), result.test.high])
"""
    root = Path(__file__).parents[3]
    indices, high = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=root))
    whole = trainer.run(blobs.oracle, 5)
    assert indices == whole.indices.tolist()
    assert high == pytest.approx(whole.test.high)


def test_a_larger_budget_goes_on_with_the_same_test_sample(blobs, tmp_path):
    trainer = blobs.trainer(budget=20, test=0.25)
    state = blobs.answer(trainer, trainer.start())
    state.save(tmp_path / "run.json")
    larger = blobs.trainer()
    result = larger.run(blobs.oracle, state=larger.load(tmp_path / "run.json"))
    assert len(result.indices.unique()) == 60
    assert len(result.test.indices) == 15
    assert result.test.indices[:5].equal(trainer.result(state).test.indices)


def test_only_the_same_pool_takes_a_run_over(blobs, tmp_path):
    path = tmp_path / "run.json"
    blobs.trainer().start().save(path)
    blobs.trainer(rows=blobs.x.half().float().numpy()).load(path)
    with pytest.raises(ValueError, match="another order"):
        blobs.trainer(rows=blobs.x.flip(0)).load(path)
    with pytest.raises(ValueError, match="had 400 rows, and this one has 399"):
        blobs.trainer(rows=blobs.x[1:]).load(path)
    with pytest.raises(ValueError, match=r"test=0\.0, but this Trainer has test=0\.2"):
        blobs.trainer(test=0.2).load(path)


@pytest.mark.parametrize(
    "change", [{"skipped": [400]}, {"tested": [1]}, {"other": 0}, {"maps": [{}]}]
)
def test_a_changed_file_is_refused(blobs, tmp_path, change):
    path = tmp_path / "run.json"
    blobs.trainer().start().save(path)
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"pool": content["pool"] | change}))
    with pytest.raises(ValueError, match="has been changed"):
        blobs.trainer().load(path)


def test_format_1_opens_whole(blobs):
    rows = torch.arange(160.0).sin().view(40, 4)
    path = Path(__file__).with_name("format-1.json")
    trainer, content = blobs.trainer(rows=rows, budget=20, batch=8), json.loads(path.read_text())
    state = trainer.load(path)
    assert state.indices.tolist() == [row[0] for row in content["x"]]
    assert state.y.equal(state.indices % 3)
    assert (state.given, state.spent, len(state.skipped), len(trainer.ask(state))) == (2, 6, 1, 1)
    result = trainer.run(lambda indices: indices % 3, state=state)
    assert len(result.test.indices) == 5
