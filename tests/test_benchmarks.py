"""The benchmarks compare like with like. Nothing here depends on a time."""

import sys

import numpy as np
import pytest

from experiments.benchmarks.features import fits
from experiments.benchmarks.features.feature import launch
from experiments.benchmarks.features.table import markdown

UNIQUE = [each for each in fits.FEATURES if each.outcome not in ("", "the objective")]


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
    assert markdown(table).splitlines()[2:] == [
        "| a | 10 / 1,000 rows | 1.2 ms / 0.46 s | 1,200 | b | 2 s / 31 s | 1,200 |",
        "| c | 10 / 1,000 rows | 1 s / 1 s | 1,200 |  |  |  |",
    ]
