"""torchal's own fit to some of a pool's rows."""

from dataclasses import replace

import torch
from torch import Tensor

from torchal.estimation.fitter import checked_fit
from torchal.estimation.observations import Observations
from torchal.estimation.result import Fit
from torchal.estimation.solve.plan import FitPlan
from torchal.learning.pools.pool import BoundPool
from torchal.learning.run.result import is_contradicted
from torchal.learning.strategy import Batch, Setting
from torchal.models.model import BoundModel, Model
from torchal.models.population import Recorded
from torchal.numerics.matching import nearest_rows
from torchal.numerics.optimiser.lbfgs import LBFGS
from torchal.numerics.streams import Streams

_SAMPLE = 4096
_WEIGHTED = "Each label is weighted by the share of the pool nearest to it, as the model is wrong."


def population_of(pool: BoundPool) -> Recorded:
    """Enough of the pool to stand for it."""
    return Recorded(pool.table(pool.spread(_SAMPLE)).cpu().numpy())


def own_fit(
    model: Model,
    population: Recorded,
    x: Tensor,
    y: Tensor,
    seed: int,
    restarts: int,
    solver: LBFGS,
) -> Fit:
    """Picks are no sample of the pool, so a wrong model is fitted where the pool lies instead."""
    bound, data = BoundModel(model, x), Observations(x[None], y[None].to(x.device))
    setting = Setting(bound, population, len(x), restarts, solver)
    batch = Batch(Streams(seed, range(1), x.device), data, data.x, data.x)
    fitter = setting.fitter(batch, wary=FitPlan(bound).affords_covariance)
    starts = setting.starts(batch)
    fit = checked_fit(bound, data, fitter(data, starts))
    if not is_contradicted(fit):
        return fit
    rows = torch.cat([torch.from_numpy(population.rows).to(x), x])
    shares = torch.bincount(nearest_rows(rows, x), minlength=len(x)).to(x)
    data = replace(data, weights=shares[None] / shares.mean())
    return checked_fit(bound, data, fitter(data, starts), [_WEIGHTED])
