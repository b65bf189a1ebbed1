"""The benchmarks compare like with like. Nothing here depends on a time."""

import csv
import sys

import numpy as np
import pytest

from experiments.benchmarks import cuda, cuda_cases
from experiments.benchmarks.features import assays, fits
from experiments.benchmarks.features.feature import launch
from experiments.benchmarks.features.table import markdown, merged

UNIQUE = [
    each for each in fits.FEATURES if each.outcome not in ("", "the objective")
] + assays.FEATURES[:2]


@pytest.mark.parametrize("feature", UNIQUE, ids=lambda feature: feature.name)
def test_torchal_and_its_peer_get_the_same_answer(feature):
    ours, theirs = feature.jobs(feature.sizes[0], np.random.default_rng(1)).values()
    assert ours() == pytest.approx(theirs(), rel=1e-4)


def test_a_commands_memory_is_its_own():
    run, printed = launch([sys.executable, "-c", "print(len(b'x' * 100 * 2**20))"])
    assert printed == f"{100 * 2**20}\n"
    assert 100 < run.megabytes < 150  # this process, with torch, holds more


def test_the_table_has_a_line_for_each_feature():
    def rows(feature, tool, *seconds):
        common = {"feature": feature, "unit": "rows", "tool": tool, "peak_mb": 1200}
        pairs = zip((10, 1000), seconds, strict=True)
        return [common | {"size": size, "seconds": each} for size, each in pairs]

    table = rows("a", "torchal", 0.00123, 0.456) + rows("a", "b", 2, 31.4) + rows("c", "", 1, 1)
    table = merged(rows("c", "", 9, 9) + rows("gone", "", 9, 9) + table[:4], table[4:], [*"abc"])
    assert markdown(table).splitlines()[2:] == [
        "| a | 10 / 1,000 rows | 1.2 ms / 0.46 s | 1,200 | b | 2 s / 31 s | 1,200 |",
        "| c | 10 / 1,000 rows | 1 s / 1 s | 1,200 |  |  |  |",
    ]


def test_the_cuda_command_goes_on_past_a_failure(tmp_path, monkeypatch):
    assert tuple(cuda_cases.CASES) == cuda.CASES
    assert cuda.ROOT / "tests" / "test_devices.py" in cuda.device_tests()
    # The real cases import torch and fill their share of the time.
    (tmp_path / "rehearsal.py").write_text(
        "import sys; _, case, *_, result = sys.argv; assert case == 'sound'; "
        "print('{\"speedup\": 3}', file=open(result, 'w'))"
    )
    monkeypatch.setattr(cuda, "_CASES_MODULE", "rehearsal")
    cuda.Session(tmp_path, "cpu", 600).benchmark(["broken", "sound"], 0)
    steps = csv.DictReader((tmp_path / "steps.csv").read_text().splitlines())
    assert [step["outcome"] for step in steps] == ["failed", "passed"]
    assert (tmp_path / "benchmarks.csv").read_text().split() == ["speedup", "3"]
    assert "AssertionError" in (tmp_path / "broken.log").read_text()
