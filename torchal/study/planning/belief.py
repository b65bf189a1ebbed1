"""What is believed about the parameters now, and the precision that more runs would give."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from torchal.design import optimal_design
from torchal.design.scenarios import scenarios
from torchal.estimation.uncertainty.forecast import Forecast, Need, Runs
from torchal.models import Gaussian, Model
from torchal.models.model import BoundModel
from torchal.models.modules.curves import Curve
from torchal.study.config.syntax import Span
from torchal.study.planning.analysis import Analysis
from torchal.study.planning.goal import Goal, in_plain_words
from torchal.study.setup.lab import Lab
from torchal.study.setup.limits import Detection
from torchal.study.storage.record import MAX_RUNS, Run

_USUAL_SLOPES = (0.5, 2.0)
_DEPTH = 1e-3
"""How far below its top a range that begins at 0 is taken to reach."""
_SETTLED_FREEDOM = 3
"""With fewer degrees of freedom, the user's own guess at the noise is the better one."""


class Outlook(Analysis):
    def __init__(self, lab: Lab, goal: Goal, runs: Sequence[Run], detection: Detection) -> None:
        super().__init__(lab, goal, runs, detection)
        self.pending = [run for run in runs if run.status == "pending"]
        self._counted = [*self.done, *self.pending]
        rows = lab.rows([run.settings for run in self._counted])
        self._is_treated = lab.is_treated(rows)
        self.counted = rows[self._is_treated]
        """The rows that are measured or on their way."""
        self._sizes = Counter(run.occasion for run in self._counted)

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The user's ranges. What a named curve was told nothing of may lie anywhere in reach."""
        given, module = self.lab.config.parameters, self.lab.model.module
        ranges = {n: p.range for n, p in given.items() if p.range and p.fixed is None}
        for name, (low, high) in ranges.items():
            if given[name].positive or name in getattr(module, "positive_parameters", ()):
                if low < 0:
                    raise ValueError(
                        f"{name} is positive, but its range begins at {low:g}; raise it."
                    )
                # A positive scale said to be "0 to 50" is as likely to be small as large.
                ranges[name] = low or _DEPTH * high, high
        if isinstance(module, Curve):
            sizes = self.lab.candidates[:, 0].abs()
            top = sizes.max().view(1, 1)
            is_range = isinstance(self.lab.config.settings[self.lab.inputs[0]], Span)
            least = sizes.where(sizes > (_DEPTH * top if is_range else 0), top).min().view(1, 1)
            for name, nodes in module.grid(least, top).items():
                if name not in given or given[name].start is None:
                    reach = float(nodes.min()), float(nodes.max())
                    ranges[name] = _USUAL_SLOPES if name == "slope" else reach
        return ranges

    @cached_property
    def noise(self) -> float | None:
        """What scales the errors: an sd, or a multiple of the stated noise. None if unknown."""
        if not self.lab.bound.likelihood.estimates_dispersion:
            return self.excess or 1.0
        return self._fitted_sd or self.lab.config.likelihood.sd

    @cached_property
    def limits(self) -> tuple[float | None, float | None] | None:
        """The limits of detection, if it is known how much a run loses to them."""
        return None if self.noise is None else self.detection.expected

    def model_at(self, theta: Tensor, *, limited: bool = True) -> Model:
        """For designs, which take an unknown sd as 1: a prior keeps its weight against the data."""
        bound, scale = self._limited if limited else self._unlimited
        model = bound.at(theta)
        return replace(model, prior_sd=model.stated_prior_sd and model.stated_prior_sd / scale)

    def forecast(self, rows: Tensor, *, by_rounds: bool = True) -> Tensor | None:
        """Half-widths, (S, aims), after the pending runs and a round of `rows`, if knowable."""
        if self.noise is None or (self.estimate is None and self.unguessed):
            return None
        theta = (
            scenarios(self.lab.bound, self.ranges) if self.estimate is None else self.estimate[None]
        )
        shares = torch.cat([self._shares(), rows.new_ones(len(rows))])
        root = self._root(theta, torch.cat([self.counted, rows]), shares)
        rounds = len(self._sizes) + 1 if by_rounds else math.inf
        return self._forecast(theta).margins(Runs(root, len(shares), rounds))

    def shortfall(self, n: int) -> float:
        """The noise's worst margin over its limit after `n` spread runs; infinite if unknown."""
        candidates = self.lab.candidates
        spread = torch.linspace(0, len(candidates) - 1, n, device=candidates.device).round().long()
        margins = self.forecast(candidates[spread], by_rounds=False) if self.goal.is_set else None
        if margins is None or (self.estimate is None and self.done):
            return math.inf
        return float((margins / self.goal.limits).amax(1).median())

    def need(self) -> Need | None:
        """None before there is a settled fit."""
        if not (self.goal.is_set and self.is_determined) or self.noise is None:
            return None
        assert self.estimate is not None
        theta, count = self.estimate[None], len(self.counted)
        known = Runs(self._root(theta, self.counted, self._shares()), count, len(self._sizes))
        forecast, limits = self._forecast(theta), self.goal.limits
        now = forecast.margins(known)
        if not self.pending:  # a forecast is symmetric, and the interval that is judged need not be
            judged = now.new_tensor([each.margin for each in self.progress])
            limits = limits * (now / judged).nan_to_num(1.0).clamp(0.5, 1)
        if (shortfall := float((now / limits).max())) <= 1:
            return Need(0 if self.pending else 1)
        rough = min(max(count * (shortfall**2 - 1) / 2, 1.0), MAX_RUNS)
        is_booked = self._counted[-1].round
        size = [*self._sizes.values()][-1] if is_booked else self.lab.config.round.size
        return forecast.need(known, self._typical_run(rough), size, limits, MAX_RUNS)

    @in_plain_words()
    def _typical_run(self, runs: float) -> Tensor:
        """The root of the mean information of so many well-chosen runs, controls included."""
        assert self.estimate is not None
        lab, theta = self.lab, self.estimate[None]
        design = optimal_design(
            self.model_at(self.estimate),
            lab.space,
            self.goal.criterion,
            given=self.counted,
            n=runs,
            tolerance=1e-3,
        )
        rows, weights = design.points, design.weights
        (typical,) = lab.settings(rows[weights.argmax(), None])
        controls = lab.informative([typical | control for control in lab.config.controls()])
        each = 1 / max(lab.config.round.size, len(controls) + 1)
        shares = [weights * (1 - each * len(controls)), weights.new_full((len(controls),), each)]
        return self._root(theta, torch.cat([rows, controls]), torch.cat(shares))

    @property
    def _fitted_sd(self) -> float | None:
        enough = _SETTLED_FREEDOM if self.lab.config.likelihood.sd else 1
        sd = 0.0 if self.fit is None or self.spare < enough else float(self.fit.sd or 0.0)
        return sd if sd > 0 else None

    @cached_property
    def _unlimited(self) -> tuple[BoundModel, float]:
        """The model under the noise that the fit found, and what its errors are to be scaled by."""
        bound = self.lab.bound
        if self.fit is not None and self._fitted_sd:
            bound = bound.with_likelihood(self.fit.model.likelihood)
        return bound, self.noise or 1.0

    @cached_property
    def _limited(self) -> tuple[BoundModel, float]:
        bound, scale = self._unlimited
        if self.limits is None:
            return bound, scale
        noise = cast(Gaussian, bound.likelihood)  # study.toml gives no other family any limits
        sd = scale * (noise.sd if isinstance(noise.sd, float) else 1.0)
        return bound.with_likelihood(replace(noise, sd=sd, limits=self.limits)), 1.0

    def _shares(self) -> Tensor:
        """Each counted row's information, relative to a run with the planned number of trials."""
        planned = self.lab.config.likelihood.trials or 1
        shares = [(run.trials or planned) / planned for run in self._counted]
        return self.counted.new_tensor(shares)[self._is_treated]

    def _root(self, theta: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
        return self._limited[0].information_root(theta, rows[None], shares[None])

    def _forecast(self, theta: Tensor) -> Forecast:
        if self.estimate is not None and self.fit is not None:
            spread = self.variation.found(self.fit)
        else:
            spread = self.variation.expected(theta, self.lab.candidates, self.noise or 1.0)
        bound, scale = self._limited
        is_known = not self.lab.bound.likelihood.estimates_dispersion and self.excess is None
        gradients = self.goal.gradients(theta)
        return Forecast(bound, gradients, spread, scale, is_known, self.goal.confidence)
