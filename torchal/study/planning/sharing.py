"""A whole round: its runs shared among the compounds by need, in a random order."""

import math
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import torch

from torchal.errors import DesignError
from torchal.prose import counted
from torchal.study.config.schema import Config
from torchal.study.planning.belief import Outlook
from torchal.study.planning.next_round import forecast, plan, seed_of
from torchal.study.storage.record import (
    COMPOUND,
    CONTROL,
    Record,
    Round,
    Run,
    Settings,
    new_ids,
    now,
)


def book(config: Config, outlooks: Mapping[str, Outlook], record: Record, n: int) -> Record:
    """The record with a new round of `n` runs."""
    number, wells = len(record.rounds) + 1, config.round.wells(n)
    if config.compounds:
        planned, basis, expected = _several(config, outlooks, record, n)
    else:
        planned, stance = plan(outlooks[""], record, n)
        basis, expected = stance.basis, forecast(outlooks[""], planned)
    order = np.random.default_rng(seed_of(config, record)).permutation(n)
    inputs, trials = config.layout.inputs, config.likelihood.trials
    runs = [
        Run(
            id=id,
            round=number,
            well=well,
            trials=trials,
            settings={k: planned[i][k] for k in inputs},
        )
        for id, well, i in zip(new_ids(config.name, f"R{number}", n), wells, order, strict=True)
    ]
    entry = Round(
        number=number,
        booked=now(),
        seed=config.seed,
        version=versions(),
        basis=basis,
        forecast=expected,
        plate=config.round.plate,
    )
    return record.updated(runs, entry)


def versions() -> str:
    try:
        own = version("torchal")
    except PackageNotFoundError:
        own = "(not installed)"
    return f"torchal {own}, torch {torch.__version__}"


def _several(
    config: Config, outlooks: Mapping[str, Outlook], record: Record, n: int
) -> tuple[list[Settings], str, str]:
    """The runs, what they were planned from, and a forecast for each compound."""
    controls = config.controls()
    wanted = {name: each for name, each in outlooks.items() if not config.compounds[name].retired}
    if not wanted:
        raise DesignError("Every compound is retired; add one under [compounds].")
    counts = shares(
        {k: v for k, v in wanted.items() if not v.is_finished} or wanted, n - len(controls)
    )
    runs: list[Settings] = []
    shared: Settings = {}
    lines, bases = [], set()
    for name, outlook in outlooks.items():
        if not (count := counts.get(name)):
            reasons = {
                "it is retired": name not in wanted,
                "it is inactive": outlook.is_inactive,
                "its goal is met": outlook.is_met,
                "it waits for a later round": True,
            }
            lines.append(f"{name}: no runs; {next(filter(reasons.get, reasons))}.")
            continue
        known = len(outlook.lab.config.controls())
        own, stance = plan(outlook, record.of_compound(name), known + count, shared)
        shared = {key: own[0][key] for key in config.round.shared}
        for run in own[known:]:
            is_control = any(shared | each == run | {COMPOUND: CONTROL} for each in controls)
            runs.append(run | {COMPOUND: CONTROL if is_control else name})
        lines.append(f"{name}: {counted(count, 'run')}. {forecast(outlook, own)}")
        bases.add(stance.basis)
    basis = bases.pop() if len(bases) == 1 else "what is known of each compound"
    return [shared | each for each in controls] + runs, basis, "\n".join(lines)


def shares(outlooks: Mapping[str, Outlook], n: int) -> dict[str, int]:
    """Runs in proportion to each one's margin over its goal, which makes their squares' sum least.

    A compound gets enough runs to show its curve or none, and those with the fewest go first.
    """
    least = max(len(each.lab.bound.start) for each in outlooks.values()) + 2
    if n < least:
        raise DesignError(f"The round is too small; ask for {counted(least - n, 'more run')}.")
    names = sorted(outlooks, key=lambda name: len(outlooks[name].counted))[: n // least]
    even = n // len(names)
    shortfalls = {name: outlooks[name].shortfall(even) for name in names}
    # One whose need is not yet known gets an even share.
    counts = {name: least if math.isfinite(shortfalls[name]) else even for name in names}
    rivals = [name for name in names if math.isfinite(shortfalls[name])] or names

    for _ in range(n - sum(counts.values())):
        neediest = max(rivals, key=lambda name: (shortfalls[name] / counts[name], -counts[name]))
        counts[neediest] += 1
    return counts
