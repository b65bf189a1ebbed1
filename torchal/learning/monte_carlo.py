"""A Trainer's risk: its expected loss over many simulated runs."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchal.learning.loop import Loop
from torchal.learning.strategy import Batch
from torchal.learning.trainer import Result, State, Trainer
from torchal.learning.world import Loss, Truth, World, make_world
from torchal.models.data import Array, Device, as_device, require_count
from torchal.models.likelihoods import Likelihood
from torchal.numerics.chunks import memory_budget, slices
from torchal.numerics.lbfgs import Status

_CPU_CHUNK = 2500
"""Enough replicates to hide Python's overhead. More only fall out of the cache."""


@dataclass(frozen=True, repr=False)
class Risk:
    """The losses of simulated runs, and their summary."""

    losses: Tensor
    """One per replicate, on the CPU."""
    failed: Tensor
    """Replicates whose final fit did not converge or that met a NaN. Their losses still count."""
    _least_loss: Callable[[], float]

    @property
    def failures(self) -> int:
        return int(self.failed.sum())

    @property
    def mean(self) -> float:
        """Over all replicates that have a loss, converged or not; a NaN is no loss."""
        return float(self.losses.nanmean())

    @property
    def stderr(self) -> float:
        losses = self.losses[~self.losses.isnan()]
        return float(losses.std() / len(losses) ** 0.5) if len(losses) > 1 else math.inf

    @cached_property
    def excess(self) -> float:
        """`mean`, less the best loss within the model: the part that more labels could remove."""
        return self.mean - self._least_loss()

    def __repr__(self) -> str:
        return (
            f"Risk(mean={self.mean:.5g}, stderr={self.stderr:.2g}, "
            f"replicates={len(self.losses)}, failures={self.failures})"
        )


def risk(
    trainer: Trainer,
    truth: Truth | None = None,
    replicates: int = 1000,
    seed: int = 0,
    *,
    noise: Likelihood | None = None,
    oracle: Callable[..., Array] | None = None,
    loss: Loss | None = None,
    device: Device = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Risk:
    """Run `trainer` many times, as one tensor program, and score each final fit.

    `truth(x)` is the true module output, which need not lie in the model. Labels scatter around it
    by `noise`, by default the model's likelihood, and the loss is KL(truth || fit) averaged over
    the population. To replay recorded data, pass `oracle` and `loss` in place of `truth`.

    A replicate's draws depend only on `seed` and its number, so strategies that share a seed are
    compared on common random numbers. `chunk_size` replicates are run at a time.
    """
    replicates = require_count(replicates, "replicates")
    seed = require_count(seed, "seed", minimum=0)
    loop = trainer.loop if device is None else trainer.loop.to(as_device(device))
    world = make_world(loop.setting, truth, noise, oracle, loss)
    size = _chunk_size(loop) if chunk_size is None else require_count(chunk_size, "chunk_size")

    outcomes = []
    with tqdm(total=replicates, unit="run", delay=2, leave=False, disable=not progress) as bar:
        for chunk in slices(replicates, size):
            outcomes.append(_score(loop, world, _play(loop, world, seed, range(replicates)[chunk])))
            bar.update(chunk.stop - chunk.start)
    losses, failed = map(torch.cat, zip(*outcomes, strict=True))
    _report_missing(losses)
    return Risk(losses, failed, world.least_loss)


def simulate(
    trainer: Trainer,
    truth: Truth,
    seed: int = 0,
    *,
    replicate: int = 0,
    noise: Likelihood | None = None,
) -> Result:
    """One replicate of `risk`, run alone, with its data, fit and stages."""
    seed = require_count(seed, "seed", minimum=0)
    replicate = require_count(replicate, "replicate", minimum=0)
    world = make_world(trainer.loop.setting, truth, noise, None, None)
    batch = _play(trainer.loop, world, seed, range(replicate, replicate + 1))
    return trainer.result(State(batch, trainer.budget))


def _play(loop: Loop, world: World, seed: int, replicates: range) -> Batch:
    """Spend the budget of each of these replicates."""
    batch, budget = loop.begin(seed, replicates), loop.setting.budget
    uniform = batch.streams.uniform("noise", budget, batch.data.y.shape[2])
    while batch.labels < budget:
        batch = loop.plan(batch)
        x = batch.queue
        draws = uniform[:, batch.labels : batch.labels + x.shape[1]]
        y = world.respond(x.flatten(0, 1), draws.flatten(0, 1))
        batch = loop.record(batch, x, y.unflatten(0, x.shape[:2]))
    return batch


def _score(loop: Loop, world: World, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each replicate's loss, and whether it failed."""
    _, fits = loop.strategy.conclude(loop.setting, batch)
    # A fit that never began still sits at its start, whose loss would mean nothing.
    losses = world.losses(fits).masked_fill(fits.status == Status.NOT_FINITE, math.nan)
    failed = (fits.status != Status.CONVERGED) | ~losses.isfinite()
    for look in batch.looks:
        failed |= look.failed
    return losses.cpu(), failed.cpu()


def _chunk_size(loop: Loop) -> int:
    setting = loop.setting
    function = setting.model.function
    data = 8 * setting.budget * (math.prod(function.row_shape) + function.output_count)
    searches = 8 * (setting.restarts + 2) * (len(function.start) + 4) ** 2
    size = memory_budget(setting.model.device) // (
        data + searches + loop.strategy.footprint(setting)
    )
    return size if setting.model.device.type == "cuda" else min(size, _CPU_CHUNK)


def _report_missing(losses: Tensor) -> None:
    (missing,) = torch.where(losses.isnan())
    cause = (
        "a label, or the module's output or gradient, was NaN or infinite. Make the oracle or the "
        "truth, and the module at its start, finite over the population and the space."
    )
    if len(missing) == len(losses):
        raise ValueError(f"No replicate has a loss: {cause}")
    if len(missing):
        warnings.warn(
            f"{len(missing)} of {len(losses)} replicates, first number {int(missing[0])}, have no "
            f"loss and are not in the mean: {cause}",
            RuntimeWarning,
            stacklevel=3,
        )
