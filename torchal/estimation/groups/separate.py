"""Fits in which some parameters are free in each group."""

from dataclasses import replace

import torch
from torch import Tensor

from torchal.estimation.groups.model import GroupedModel
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.estimation.solve.pipeline import estimate
from torchal.estimation.solve.plan import FitPlan
from torchal.estimation.solve.starts import with_data_start
from torchal.numerics.optimiser.lbfgs import LBFGS


def separate_estimate(model: GroupedModel, data: Observations, theta: Tensor) -> Estimate:
    """From `theta`, (1, P), and from what each group's own rows suggest."""
    starts = theta[:, None]
    if not model.is_linear:
        starts = torch.stack([theta, _from_each_group(model, data.filled(), theta)], dim=1)
    return estimate(model, data, starts, solver=LBFGS(1e-14))


def _from_each_group(model: GroupedModel, data: Observations, theta: Tensor) -> Tensor:
    """The groups are a batch of data sets. One with fewer rows than the longest repeats them."""
    rows, numbers = model.split(data.x)
    counts, order = numbers[0].bincount(), numbers[0].argsort(stable=True)
    length = FitPlan(model.base, int(counts.max())).group_start_rows
    steps = torch.arange(length, device=theta.device) * counts[:, None] // length
    kept = order[(counts.cumsum(0) - counts)[:, None] + steps]
    each = replace(data, x=rows)[torch.zeros_like(kept), kept]
    given = theta[0, model.places[:-1]]
    found = with_data_start(model.base, each, given[:, None])[:, 0]
    start = theta[0].scatter(0, model.places[:-1].flatten(), found.flatten())
    shared = model.places[0] == model.places[-2]
    return start.index_copy(0, model.places[0, shared], found.median(0).values[shared])[None]
