import os

import pytest
import scipy.stats
import torch

import torchal as tal
from experiments.paper import pilot_size
from experiments.paper.problems import CUBIC, UNIT_BINS, cubic
from experiments.sweep import parser

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        yield client


def test_a_worker_that_dies_midway_changes_no_loss(client, tmp_path):
    here, fuse = os.getpid(), tmp_path / "fuse"
    fuse.touch()

    def truth(x):
        if os.getpid() != here and len(x) > 1000:
            try:
                fuse.unlink()
            except FileNotFoundError:
                return cubic(x)
            os._exit(1)
        return cubic(x)

    trainer = tal.Trainer(CUBIC, tal.ALA(UNIT_BINS, 10), scipy.stats.beta(2, 3), 50)
    executor = client.get_executor(pure=False)
    spread = tal.risk(trainer, truth, 300, executor=executor, chunk_size=50)
    assert not fuse.exists()
    torch.testing.assert_close(
        spread.losses, tal.risk(trainer, cubic, 300, chunk_size=50).losses, rtol=1e-10, atol=0
    )


def test_a_script_takes_a_scheduler_address(client, tmp_path, monkeypatch):
    monkeypatch.setattr(pilot_size, "FIGURES", {"figure3": (2, 3)})
    monkeypatch.setattr(pilot_size, "PILOTS", (10, 20))
    pilot_size.main(parser("", 20).parse_args(["--output", str(tmp_path / "here")]))
    cluster = ["--scheduler", client.scheduler.address, "--chunk-size", "10"]
    with distributed.get_task_stream(client) as tasks:
        pilot_size.main(parser("", 20).parse_args(["--output", str(tmp_path / "there"), *cluster]))
    here, there = (tmp_path / folder / "figure3.csv" for folder in ("here", "there"))
    assert here.read_text() == there.read_text()
    assert len(tasks.data) == 2 * len(there.read_text().splitlines()[1:])
