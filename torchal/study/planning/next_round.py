"""The next round: optimal runs, within what a round at the bench has to be."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from torchal.design import Grid, Points, exact_design
from torchal.design.exact.spacing import spread
from torchal.errors import DesignError, OffsetError, TooFewRunsError, UndefinedError
from torchal.prose import counted
from torchal.study.config.schema import Config
from torchal.study.config.syntax import Span
from torchal.study.planning.belief import Outlook
from torchal.study.planning.goal import in_plain_words
from torchal.study.planning.guesses import Stance, stances
from torchal.study.storage.record import Record, Settings

_SPARE_SETTINGS = 2
"""Settings beyond one for each parameter. Without any, every curve of the family fits."""
_BLIND_SHARE = 2 / 3
"""The share of a round's runs that get settings of their own when a bare guess is all there is."""
_BREADTH_SHARE = 1 / 8
_RESOLUTION = 40
"""Settings closer than one part in this many of a factor's extent test nothing between them."""
_EFFORT, _EFFORT_FOR_ONE_INPUT = 0.3, 0.02
"""Along one input, rounding the approximate optimum and exchanging leave nothing to anneal."""


def plan(
    outlook: Outlook, record: Record, n: int, shared: Settings | None = None
) -> tuple[list[Settings], Stance]:
    """`n` runs, the controls first. `shared` is given if the round's values are already chosen."""
    if n <= (controls := len(outlook.lab.config.controls())):
        raise DesignError(f"Each round has {counted(controls, 'control')}; ask for more runs.")
    outlook.lab.require_defined(outlook.lab.candidates, "change [settings], or the guesses")
    seed = seed_of(outlook.lab.config, record)
    measured = [run.settings for run in record.having("done")]
    censored = [run.settings for run in record.having("censored") if run.settings not in measured]
    if outlook.estimate is not None and outlook.limits:  # the design knows what a limit costs
        censored = []
    # The settings that were censored may be all that there are.
    *hopeful, last = product([censored, []] if censored else [[]], stances(outlook))
    for avoided, stance in hopeful:
        try:
            return _plan(outlook, stance, avoided, n, seed, shared or {}), stance
        except OffsetError:
            raise
        except (DesignError, UndefinedError):
            continue
    return _plan(outlook, last[1], [], n, seed, shared or {}), last[1]


def seed_of(config: Config, record: Record) -> int:
    return 10_000 * config.seed + len(record.rounds)


def forecast(outlook: Outlook, runs: Sequence[Settings]) -> str:
    """Over ranges, the median case and the ninth of ten."""
    margins = outlook.forecast(outlook.lab.informative(runs))
    if margins is None:
        lacking = ["sd"] * (outlook.noise is None) + outlook.unguessed
        return f"No forecast until there are results, or guesses at: {', '.join(lacking)}."
    ordered = margins.sort(0).values
    typical, poor = (ordered[int(share * len(ordered))].tolist() for share in (0.5, 0.9))
    parts = [
        f"{aim.target} {aim.wording(usual)}"
        + ("" if bad <= 1.01 * usual else f" (if unlucky, {aim.wording(bad)})")
        for aim, usual, bad in zip(outlook.goal.aims, typical, poor, strict=True)
    ]
    parts += [f"and {outlook.goal.unfollowed} more"] * bool(outlook.goal.unfollowed)
    where = "at the estimates" if outlook.estimate is not None else "from the guesses"
    return f"Forecast {where}, {100 * outlook.goal.confidence:g}% confidence: {'; '.join(parts)}."


@in_plain_words()
def _plan(
    outlook: Outlook, stance: Stance, censored: list[Settings], n: int, seed: int, shared: Settings
) -> list[Settings]:
    lab, size = outlook.lab, len(outlook.lab.bound.start)

    def optimal(space: Grid | Points, count: int, given: Tensor, **options: Any) -> Tensor:
        effort = _EFFORT if len(lab.inputs) > 1 else _EFFORT_FOR_ONE_INPUT
        options |= {"over": stance.over, "seed": seed, "effort": effort}
        criterion = outlook.goal.criterion
        return exact_design(stance.model, space, criterion, count, given=given, **options).points

    def whole_plots(count: int) -> Tensor:
        """The fewest rounds, from `count` on, that can reach the goal's target."""
        try:
            plots = {"groups": count, "shared": lab.config.round.shared}
            return optimal(lab.space, count * n, outlook.counted, **plots)
        except TooFewRunsError:
            if count >= size:
                raise
            return whole_plots(count + 1)

    later: list[Settings] = []
    if names := lab.config.round.shared:
        # One round cannot tell what a shared factor does, so plan ahead and make the first.
        ahead = lab.settings(whole_plots(1))
        shared = shared or {name: ahead[0][name] for name in names}
        rounds = [ahead[start : start + n] for start in range(0, len(ahead), n)]
        this = next((runs for runs in rounds if runs[0] | shared == runs[0]), None)
        later = [run for runs in rounds if runs is not this for run in runs]
    controls = [shared | control for control in lab.config.controls()]
    if controls:
        lab.require_defined(lab.rows(controls), "change [round] controls")
    space = lab.restricted(shared, censored) if shared or censored else lab.space
    known = torch.cat([outlook.counted, lab.informative(controls + later)])
    least = len(controls) + size - len(set(map(tuple, known.tolist())))
    if n < least and not lab.bound.has_prior:
        raise DesignError(
            f"A round of {counted(n, 'run')} cannot determine the model's {size} parameters; "
            f"ask for {least} or more."
        )
    rows = optimal(space, n - len(controls), known)
    wanted = max(size + _SPARE_SETTINGS, int(_BLIND_SHARE * n) if stance.is_blind else 0)
    widened = partial(spread, _ruler(outlook), space.cells(rows.device)[0][:, 0])
    rows, _ = widened(rows, known, wanted, n)
    # Old runs are soon outnumbered, so each round also keeps a little breadth of its own.
    rows, _ = widened(rows, lab.informative(controls), size + 1, int(_BREADTH_SHARE * n))
    return controls + lab.settings(rows)


def _ruler(outlook: Outlook) -> Callable[[Tensor], Tensor]:
    """Rows on scales from 0 to `_RESOLUTION`, along which a dilution series is evenly spaced."""
    lab = outlook.lab
    levels = [column.unique() for column in lab.candidates.T]

    def along(name: str, grid: Tensor, column: Tensor) -> Tensor:
        factor = lab.config.settings[name]
        if not isinstance(factor, Span):
            return torch.searchsorted(grid, column).to(column.dtype) / max(len(grid) - 1, 1)
        share = ((column - factor.low) / (factor.high - factor.low)).clamp(min=0)
        # A curve over a range that reaches down to 0 may do all its bending near there.
        is_deep = outlook.needs_guesses and 0 <= 100 * factor.low <= factor.high
        return share ** (1 / 3) if is_deep else share

    return lambda rows: (
        _RESOLUTION * torch.stack(list(map(along, lab.inputs, levels, rows.T.contiguous())), dim=1)
    )
