"""A GPU stalls whenever the host reads or sends a tensor, so that must not grow with the job."""

import pytest
import scipy.stats
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchal as tal
from experiments.paper.problems import UNIT_BINS, cubic, cubic_model
from torchal.estimation.observations import Observations
from torchal.estimation.solve.search import search
from torchal.models.model import BoundModel
from torchal.numerics.optimiser.lbfgs import LBFGS

WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique2", "unique_dim", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
    *("item", "is_nonzero", "allclose", "linalg_svd", "linalg_eigh"),  # as inference mode has them
}


class RoundTrips(TorchDispatchMode):
    """Counts the operations that wait for the device: reads, transfers and indexing by a mask."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        places = {leaf.device for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)}
        masked = name in ("index", "index_put_", "index_put") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        is_search = name == "where" and len(args) == 1
        if any(place.type != "cpu" for place in places):
            self.count += len(places) > 1 or masked or name in WAITING or is_search
        return result


def plane(device):
    return tal.Model(torch.nn.Linear(5, 1).to(device), tal.Gaussian(sd=1))


def rows(count):
    return torch.randn(count, 5, generator=torch.Generator().manual_seed(0))


def risk_of(strategy):
    def job(device, count):
        trainer = tal.Trainer(cubic_model(device), strategy, scipy.stats.beta(6, 5), 30)
        return tal.risk(trainer, cubic, count, progress=False)

    return job


JOBS = {
    "risk of ALA2": risk_of(tal.ALA2(UNIT_BINS)),
    "risk of Auto": risk_of(tal.Auto()),
    "risk of Sequential": risk_of(tal.Sequential(UNIT_BINS, tal.IOptimal())),
    "fisher": lambda device, count: tal.fisher(plane(device), rows(count)),
    "fit": lambda device, count: (
        tal.fit(plane(device), rows(count), rows(count)[:, 0].sin()).stderr
    ),
    "optimal_design": lambda device, count: tal.optimal_design(
        plane(device), tal.Points(rows(count))
    ),
    "exact_design": lambda device, count: tal.exact_design(
        plane(device), tal.Points(rows(count)), n=8, effort=0.02
    ),
    "select": lambda device, count: tal.select(plane(device), rows(count), 8),
}


def added_by_a_thousand_more(job, device):
    counts = []
    for size in (100, 1100):
        with RoundTrips() as trips:
            job(device, size)
        counts.append(trips.count)
    return counts[1] - counts[0]


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_there_is_no_round_trip_for_each_replicate_or_row(job, device):
    assert added_by_a_thousand_more(job, device) < 250


@pytest.mark.parametrize("read", [torch.Tensor.cpu, torch.Tensor.tolist, lambda row: row[row > 0]])
def test_a_round_trip_for_each_row_would_be_seen(read, device):
    def job(device, count):
        return [read(row) for row in rows(count).to(device)]

    assert added_by_a_thousand_more(job, device) >= 1000


def test_a_search_reads_the_device_only_every_few_steps(device):
    x = torch.linspace(0, 4, 20, dtype=torch.float64, device=device).expand(3, -1)[..., None]
    module = tal.Formula("a*exp(-k*x) + c", {"a": -3, "k": 0.05, "c": 4}).to(device)
    model = BoundModel(tal.Model(module, tal.Gaussian(1), positive=["k"]), x[0])
    data = Observations(x, 2 * x + (5 * x).sin())  # a line, which the curve only ever nears
    solver, starts = LBFGS(max_iterations=50), model.start.expand(3, 1, -1)
    with RoundTrips() as trips:
        found = search(model, model.likelihood, data, starts, None, solver)
    assert trips.count < found.iterations.min() / 4
