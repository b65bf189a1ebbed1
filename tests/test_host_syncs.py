"""A GPU stalls whenever the host reads a tensor, so reads must not grow with the job."""

import pytest
import scipy.stats
import torch

import torchal as tal
from experiments.paper.problems import CUBIC, UNIT_BINS, cubic
from tests.numerics.test_lbfgs import HostSyncs

PLANE = tal.Model(torch.nn.Linear(5, 1), tal.Gaussian(sd=1))


def rows(count):
    return torch.randn(count, 5, generator=torch.Generator().manual_seed(0))


def risk_of(strategy):
    trainer = tal.Trainer(CUBIC, strategy, scipy.stats.beta(6, 5), 30)
    return lambda count: tal.risk(trainer, cubic, count, progress=False)


JOBS = {
    "risk of ALA2": risk_of(tal.ALA2(UNIT_BINS)),
    "risk of Auto": risk_of(tal.Auto()),
    "risk of Sequential": risk_of(tal.Sequential(UNIT_BINS, tal.IOptimal())),
    "fisher": lambda count: tal.fisher(PLANE, rows(count)),
    "fit": lambda count: tal.fit(PLANE, rows(count), rows(count)[:, 0].sin()).stderr,
    "optimal_design": lambda count: tal.optimal_design(PLANE, tal.Points(rows(count))),
    "exact_design": lambda count: tal.exact_design(
        PLANE, tal.Points(rows(count)), n=8, effort=0.05
    ),
    "select": lambda count: tal.select(PLANE, rows(count), 8),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_there_is_no_read_for_each_replicate_or_row(job):
    counts = []
    for size in (100, 2100):
        with HostSyncs() as syncs:
            job(size)
        counts.append(syncs.count)
    assert counts[0] > 0
    assert counts[1] - counts[0] < 500
