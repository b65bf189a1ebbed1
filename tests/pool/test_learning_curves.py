import csv
import math
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from experiments import learning_curves
from experiments.benchmarks.pool_selection import LABELLED, remaining_variance
from experiments.pools import pickers, tasks
from experiments.pools.networks import perceptron
from tests.pool.networks import jacobian, normal


def test_labels_to_match_follows_a_power_law():
    random = {labels: [labels**-0.5] * 2 for labels in (100, 200, 800)}
    assert learning_curves.labels_to_match(random, 0.05) == pytest.approx(400)
    assert learning_curves.labels_to_match(random, 0.01) == math.inf


def test_the_benchmarks_criterion_is_the_dense_one():
    network, labelled, population = perceptron(3, 6, 1), normal(8, 3), normal(20, 3, seed=1)
    known, wanted = (jacobian(network, rows)[:, 0] for rows in (labelled, population))
    ridge = pickers.PEER_NOISE**2 * known[:LABELLED].square().sum(1).mean()
    covariance = (known.T @ known / ridge + torch.eye(known.shape[1])).inverse()
    expected = (wanted @ covariance @ wanted.T).trace() / wanted.square().sum()
    assert remaining_variance(network, labelled, population) == pytest.approx(expected.item(), 1e-4)


def test_a_users_table_gets_paired_curves_that_are_kept(tmp_path, monkeypatch):
    x = np.random.default_rng(0).normal(size=120)
    frame = pd.DataFrame({"x": x, "site": ["a", "b"] * 60, "label": np.where(x > 0, "up", "down")})
    frame.to_csv(tmp_path / "own.csv", index=False)
    monkeypatch.setattr(tasks, "_EPOCHS", 0)
    monkeypatch.setattr(tasks, "_LEAST_STEPS", 3)
    options = f"--kind classes --batch 4 --replicates 2 --output {tmp_path}".split()

    def run(*more):
        monkeypatch.setattr(sys, "argv", ["", "--csv", str(tmp_path / "own.csv"), *options, *more])
        learning_curves.main()
        with (tmp_path / "learning_curves_own_runs.csv").open() as file:
            return sorted(tuple(row.values()) for row in csv.DictReader(file))

    runs = run()
    starts = {(seed, error) for _, _, seed, labels, error in runs if labels == "4"}
    assert len(starts) == 2
    assert {method for _, method, *_ in runs} == {"random", "margin", "torchal"}
    assert (tmp_path / "learning_curves_own.png").exists()
    monkeypatch.setitem(pickers.PICKERS, "torchal", None)
    assert run("--rerun", "margin") == runs
