"""The next round: optimal runs, within what a round at the bench has to be."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchal.design import Grid, exact_design
from torchal.design.scenarios import scenarios
from torchal.models import Model
from torchal.study.numerals import counted
from torchal.study.outlook import Outlook
from torchal.study.record import Record, Settings

_SPARE_SETTINGS = 2
"""Settings beyond one for each parameter. Without any, every curve of the family fits."""
_RESOLUTION = 40
"""Settings closer than one part in this many of a factor's levels test nothing between them."""
_EFFORT = 0.3


@dataclass(frozen=True)
class Stance:
    """The parameter values that a round is planned for."""

    model: Model
    over: Any
    basis: str
    is_blind: bool = False
    """Whether it rests on a bare guess, which may be far off."""


def stances(outlook: Outlook) -> list[Stance]:
    """The best first. A young fit may allow curves that no run could tell apart."""
    lab, ranges = outlook.lab, outlook.ranges
    guessed = outlook.model_at(lab.bound.start)
    if not outlook.needs_guesses and outlook.estimate is None:
        return [Stance(guessed, None, "the form of the model")]
    spans = ", ".join(f"{name} {low:.3g} to {high:.3g}" for name, (low, high) in ranges.items())
    linear = getattr(lab.model.module, "linear_parameters", ())
    bare = set(lab.bound.function.shapes) - {*ranges, *linear, "slope"}
    basis = f"the ranges {spans}" if ranges else "the guesses"
    found = [Stance(guessed, ranges or None, basis, is_blind=bool(bare))]
    if outlook.estimate is not None:
        basis = f"the fit to {counted(len(outlook.done), 'result')}"
        over = _plausible(outlook) if outlook.needs_guesses else None
        found.insert(0, Stance(outlook.model_at(outlook.estimate), over, basis))
    return found


def plan(outlook: Outlook, record: Record, n: int) -> tuple[list[Settings], Stance]:
    """`n` runs, controls included, in a random order."""
    controls = len(outlook.lab.config.controls())
    if n <= controls:
        raise ValueError(
            f"Each round has {counted(controls, 'control')}; ask for more runs than that."
        )
    seed = 10_000 * outlook.lab.config.seed + len(record.rounds)
    measured = [run.settings for run in outlook.done]
    censored = [run.settings for run in record.having("censored") if run.settings not in measured]
    *hopeful, last = stances(outlook)
    for stance in hopeful:
        try:
            return _plan(outlook, stance, censored, n, seed), stance
        except ValueError:
            continue
    return _plan(outlook, last, censored, n, seed), last


def forecast(outlook: Outlook, runs: Sequence[Settings]) -> str:
    margins = outlook.forecast(outlook.lab.rows(runs))
    if margins is None:
        lacking = ["sd"] * (outlook.noise is None) + outlook.unguessed
        return f"No forecast until there are results, or a guess at {' and '.join(lacking)}."
    ordered = margins.sort(0).values
    typical, poor = (ordered[int(share * len(ordered))].tolist() for share in (0.5, 0.9))
    parts = [
        f"{aim.target} {aim.wording(usual)}"
        + ("" if bad <= 1.01 * usual else f" (if unlucky, {aim.wording(bad)})")
        for aim, usual, bad in zip(outlook.goal.aims, typical, poor, strict=True)
    ]
    where = "at the estimates" if outlook.estimate is not None else "from the guesses"
    return f"Forecast {where}, {100 * outlook.goal.confidence:g}% confidence: {'; '.join(parts)}."


def _plausible(outlook: Outlook) -> list[dict[str, Tensor]]:
    """Draws from the fit, without those that change the sign of what the user gave a range."""
    assert outlook.estimate is not None
    bound, estimate = outlook.lab.bound, outlook.estimate
    draws = [bound.function.unflatten(theta) for theta in scenarios(bound, outlook.fit)]
    signs = {
        name: math.copysign(1, low)
        for name, (low, high) in outlook.ranges.items()
        if low * high > 0
    }
    kept = [draw for draw in draws if all((draw[n] * sign > 0).all() for n, sign in signs.items())]
    return kept or [bound.function.unflatten(estimate)]


def _plan(
    outlook: Outlook, stance: Stance, censored: list[Settings], n: int, seed: int
) -> list[Settings]:
    lab, size = outlook.lab, len(outlook.lab.bound.start)

    def optimal(space: Grid, count: int, *given: Tensor) -> Tensor:
        rows = torch.cat([outlook.counted, *given])
        options: dict[str, Any] = {"over": stance.over, "seed": seed, "effort": _EFFORT}
        criterion = outlook.goal.criterion
        return exact_design(stance.model, space, criterion, count, given=rows, **options).points

    shared: Settings = {}
    later: list[Settings] = []
    if names := lab.config.round.shared:
        # One round cannot tell what a shared factor does, so plan ahead and make the largest part.
        ahead = lab.settings(optimal(lab.space, max(2 * n, 2 * size)))
        levels = Counter(tuple(run[name] for name in names) for run in ahead)
        shared = dict(zip(names, levels.most_common(1)[0][0], strict=True))
        later = [run for run in ahead if run | shared != run]
    controls = [shared | control for control in lab.config.controls()]
    space = lab.restricted(shared, censored) if shared or censored else lab.space
    known = torch.cat([outlook.counted, lab.rows(controls + later)])
    rows = optimal(space, n - len(controls), known[len(outlook.counted) :])
    wanted = max(size + _SPARE_SETTINGS, 2 * n // 3 if stance.is_blind else 0)
    runs = controls + lab.settings(_spread(rows, known, space, wanted))
    order = np.random.default_rng(seed).permutation(n)
    return [{name: runs[place][name] for name in lab.inputs} for place in order]


def _spread(rows: Tensor, known: Tensor, space: Grid, wanted: int) -> Tensor:
    """Move repeated runs into the widest gaps, until there are `wanted` different settings.

    `exact_design(distinct=)` would meet the count with near neighbours, which test no shape.
    """
    candidates = space.cells(rows.device)[0][:, 0]
    levels = [column.unique() for column in candidates.T]

    def places(x: Tensor) -> Tensor:
        """Ranks among each factor's levels, so that a dilution series is evenly spaced."""
        pairs = zip(levels, x.T.contiguous(), strict=True)
        ranks = [torch.searchsorted(each, column) / max(len(each) - 1, 1) for each, column in pairs]
        return torch.stack(ranks, 1).to(x.dtype)

    rows, spots = rows.clone(), places(candidates)
    for _ in range(len(rows)):
        taken = (places(torch.cat([rows, known])) * _RESOLUTION).round()
        settings, which, counts = taken.unique(dim=0, return_inverse=True, return_counts=True)
        repeats = counts[which[: len(rows)]]
        if len(settings) >= wanted or repeats.max() < 2:
            break
        gaps = torch.cdist(spots * _RESOLUTION, settings).amin(1)
        if gaps.max() < 1:
            break
        rows[repeats.argmax()] = candidates[gaps.argmax()]
    return rows
