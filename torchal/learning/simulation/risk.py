"""A Trainer's risk: its expected loss over many simulated runs."""

import math
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchal.estimation.compiled.choice import repeated
from torchal.learning.loop import Loop, recorded
from torchal.learning.run.result import Result
from torchal.learning.run.state import State
from torchal.learning.simulation.oracles import Loss, NoiseAveraged, Truth, World, make_world
from torchal.learning.strategy import Batch, Setting, Strategy
from torchal.learning.trainer import Trainer
from torchal.models.arrays import Array, Device, as_device, require_count
from torchal.models.derivatives.copies import float64_copy
from torchal.models.likelihoods import Likelihood
from torchal.models.model import Model
from torchal.numerics.chunks import halved, halving_tiles, memory_budget, slices

_CPU_CHUNK = 2500
"""Enough replicates to hide Python's overhead. More only fall out of the cache."""

_Outcome = tuple[np.ndarray, np.ndarray]
"""Not tensors: each one that another process returns would hold a file descriptor."""


@dataclass(frozen=True, repr=False)
class Risk:
    """The losses of simulated runs, and their summary."""

    losses: Tensor
    """One per replicate, on the CPU."""
    failed: Tensor
    """Replicates whose final fit did not converge or that met a NaN. Their losses still count."""
    _least_loss: Callable[[], float | None]

    @property
    def failures(self) -> int:
        """How many replicates `failed`."""
        return int(self.failed.sum())

    @property
    def mean(self) -> float:
        """Over all replicates that have a loss, converged or not; a NaN is no loss."""
        return float(self.losses.nanmean())

    @property
    def stderr(self) -> float:
        """The standard error of `mean`."""
        losses = self.losses[~self.losses.isnan()]
        if len(losses) < 2 or losses.isinf().any():
            return math.inf
        return float(losses.std() / len(losses) ** 0.5)

    @cached_property
    def excess(self) -> float:
        """`mean`, less the best loss within the model: the part that more labels could remove."""
        if (least := self._least_loss()) is None:
            raise ValueError("excess needs the KL loss; pass truth, and leave loss= out.")
        return self.mean - least

    def __getstate__(self) -> dict[str, object]:
        # Only numbers are pickled, since the truth is often a lambda.
        return vars(self) | {"_least_loss": partial(_as_given, self._least_loss())}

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
    executor: Executor | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Risk:
    """Run `trainer` many times, as one tensor program, and score each final fit.

    `truth(x)` is the true module output, which need not lie in the model. Labels scatter around it
    by `noise`, by default the model's likelihood, and the loss is KL(truth || fit) averaged over
    the population. To replay recorded data, pass `oracle` and `loss` in place of `truth`.

    A replicate's draws depend only on `seed` and its number, so strategies that share a seed are
    compared on common random numbers. `chunk_size` replicates are run at a time, here or as one
    task of `executor`. By default a `progress` bar shows on a terminal, after two seconds.
    """
    world = partial(make_world, truth=truth, noise=noise, oracle=oracle, loss=loss)
    job = _Job.of(trainer, world, seed, device)
    return job.run(replicates, executor, chunk_size, progress)


def conditional_risk(
    trainer: Trainer,
    replicates: int = 1000,
    seed: int = 0,
    *,
    device: Device = None,
    executor: Executor | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Risk:
    """`risk` with the model as its own truth, and the noise integrated out.

    A run's loss is tr(G I^-1) / 2, with I the information in its inputs and its prior. That is the
    expected KL loss for a linear Gaussian model with no prior, where its standard error is about
    a tenth of `risk`'s. For other models it is a first-order approximation. It assumes a plain
    final fit, so it refuses `Auto`.
    """
    job = _Job.of(trainer, NoiseAveraged, seed, device)
    if type(trainer.strategy).conclude is not Strategy.conclude:
        raise ValueError(
            f"{type(trainer.strategy).__name__} makes its own final fit, from which the noise "
            "cannot be integrated out; use risk()."
        )
    return job.run(replicates, executor, chunk_size, progress)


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
    _require_fixed_budget(trainer)
    world = make_world(trainer.loop.setting, truth, noise, None, None)
    batch = play(trainer.loop, world, seed, range(replicate, replicate + 1))
    return trainer.result(State(batch, trainer.budget, trainer.loop.setting.model))


@dataclass(frozen=True)
class _Job:
    """Plain data, from which any thread or process can build its own loop and world."""

    model: Model
    build_trainer: Callable[[Model], Trainer]
    build_world: Callable[[Setting], World]
    seed: int
    device: torch.device | str
    """Only what runs the replicates need have it."""

    @staticmethod
    def of(
        trainer: Trainer, world: Callable[[Setting], World], seed: int, device: Device
    ) -> "_Job":
        _require_fixed_budget(trainer)
        bound = trainer.loop.setting.model
        model = bound.at(bound.start)
        model.module.cpu()
        names = "strategy", "population", "budget", "restarts", "preconditioned"
        rebuild = partial(Trainer, **{name: getattr(trainer, name) for name in names})
        seed = require_count(seed, "seed", minimum=0)
        return _Job(model, rebuild, world, seed, bound.device if device is None else device)

    def run(
        self,
        replicates: int,
        executor: Executor | None,
        chunk_size: int | None,
        progress: bool | None,
    ) -> Risk:
        numbers = range(require_count(replicates, "replicates"))
        is_elsewhere = executor is not None and str(self.device) != "cpu"
        loop = replace(self, device="cpu").loop() if is_elsewhere else self.loop()
        world = self.build_world(loop.setting)
        if chunk_size is None and executor is not None and is_elsewhere:
            chunk_size = executor.submit(self.chunk_size).result()
        size = _chunk_size(loop) if chunk_size is None else require_count(chunk_size, "chunk_size")
        chunks = [numbers[part] for part in slices(len(numbers), size)]
        pending: Iterator[_Outcome]
        if executor is None:
            pending = map(partial(_score, loop, world, self.seed, len(chunks)), chunks)
        else:
            pending = executor.map(partial(self.task, len(chunks)), chunks)

        outcomes = []
        hidden = None if progress is None else not progress
        with tqdm(total=len(numbers), unit="run", delay=2, leave=False, disable=hidden) as bar:
            for chunk, outcome in zip(chunks, pending, strict=True):
                outcomes.append(outcome)
                bar.update(len(chunk))
        losses, failed = map(torch.from_numpy, _joined(outcomes))
        _report_missing(losses)
        return Risk(losses, failed, world.least_loss)

    def loop(self) -> Loop:
        module = float64_copy(self.model.module, as_device(self.device))
        return self.build_trainer(replace(self.model, module=module)).loop

    def chunk_size(self) -> int:
        return _chunk_size(self.loop())

    def task(self, chunks: int, replicates: range) -> _Outcome:
        loop = self.loop()
        return _score(loop, self.build_world(loop.setting), self.seed, chunks, replicates)


def _require_fixed_budget(trainer: Trainer) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}; pass Trainer(model, ...).")
    if trainer.until is not None:
        raise ValueError(
            f"until={trainer.until} cannot be simulated, since all replicates take the same number "
            "of labels; leave it out, or call trainer.run with several seeds."
        )


def play(loop: Loop, world: World, seed: int, replicates: range) -> Batch:
    """Spend the budget of each of these replicates."""
    batch, budget = loop.begin(seed, replicates), loop.setting.budget
    uniform = batch.streams.uniform("noise", budget, batch.data.y.shape[2])
    while batch.labels < budget:
        batch = loop.plan(batch)
        x = batch.queue
        draws = uniform[:, batch.labels : batch.labels + x.shape[1]]
        y = world.respond(x.flatten(0, 1), draws.flatten(0, 1))
        batch = recorded(batch, x, y.unflatten(0, x.shape[:2]))
    return batch


@halving_tiles
def _score(loop: Loop, world: World, seed: int, chunks: int, replicates: range) -> _Outcome:
    """Each replicate's loss, and whether it failed, in one of so many `chunks`."""
    outcomes = []
    for part in slices(len(replicates), halved(len(replicates))):
        with repeated(chunks):
            batch = play(loop, world, seed, replicates[part])
            losses, failed = world.score(loop.strategy, batch)
        failed |= ~losses.isfinite()
        for look in batch.looks:
            failed |= look.failed
        outcomes.append((losses.detach().cpu().numpy(), failed.cpu().numpy()))
    return _joined(outcomes)


def _joined(outcomes: list[_Outcome]) -> _Outcome:
    losses, failed = map(np.concatenate, zip(*outcomes, strict=True))
    return losses, failed


def _chunk_size(loop: Loop) -> int:
    setting = loop.setting
    model = setting.model
    data = 8 * setting.budget * (math.prod(model.row_shape) + model.output_count)
    size = len(model.start) + 4
    searches = 8 * (setting.restarts + 2) * size * min(size, 4 * data)
    size = memory_budget(model.device) // (data + searches + loop.strategy.footprint(setting))
    return max(min(size, _CPU_CHUNK) if model.device.type == "cpu" else size, 1)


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
            stacklevel=4,
        )


def _as_given(value: float | None) -> float | None:
    return value
