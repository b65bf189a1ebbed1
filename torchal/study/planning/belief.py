"""What is believed about the parameters now, and the precision that more runs would give."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import scipy.special
import torch
from torch import Tensor

from torchal.design import optimal_design
from torchal.design.scenarios import scenarios
from torchal.estimation import Fit
from torchal.estimation.fitting import quiet_fit
from torchal.estimation.solve.plan import traits_of
from torchal.models import Model
from torchal.models.modules.curves import Curve
from torchal.numerics.information import Information
from torchal.study.config.syntax import Aim, Span
from torchal.study.planning.goal import Goal, in_plain_words
from torchal.study.setup.lab import Lab
from torchal.study.setup.model import responses
from torchal.study.storage.record import MAX_RUNS, Run

_USUAL_SLOPES = (0.5, 2.0)
_DEPTH = 1e-3
"""How far below its top a range that begins at 0 is taken to reach."""
_SETTLED_FREEDOM = 3
"""With fewer degrees of freedom, the user's own guess at the noise is the better one."""


class Outlook:
    def __init__(self, lab: Lab, goal: Goal, runs: Sequence[Run]) -> None:
        self.lab, self.goal = lab, goal
        self.done = [run for run in runs if run.status == "done"]
        self.pending = [run for run in runs if run.status == "pending"]
        self.counted = lab.rows([run.settings for run in (*self.done, *self.pending)])
        """The rows that are measured or on their way."""
        self._bound = lab.bound

    @cached_property
    def fit(self) -> Fit | None:
        """None until there are as many results as parameters."""
        enough = 1 if self._bound.has_prior else len(self._bound.start)
        return self._fit() if len(self.done) >= enough else None

    @cached_property
    def reported(self) -> Fit | None:
        """The fit, with errors from the residuals if those scatter more than was stated."""
        return self.fit if self.excess is None else self._fit(errors="sandwich")

    def _fit(self, **options: Any) -> Fit:
        config, x = self.lab.config, self.counted[: len(self.done)]
        y, planned = responses(config, [run.value for run in self.done]), config.likelihood.trials
        trials = [run.trials or planned for run in self.done] if planned else None
        return quiet_fit(self.lab.model, x, y, trials=trials, seed=config.seed, **options)

    @cached_property
    def fitted(self) -> Tensor | None:
        """The fit's parameters, (P,)."""
        if self.fit is None:
            return None
        return torch.cat([value.flatten() for value in self.fit.parameters.values()])

    @cached_property
    def margins(self) -> list[float]:
        """Half the width of each aim's interval, from the results so far."""
        if self.fit is None:
            return []
        if self.excess is None:
            return self.goal.margins(self.fit, self.fit.freedom)
        return [self.excess * each for each in self.goal.margins(self.fit, self._spare)]

    @cached_property
    def excess(self) -> float | None:
        """How many times the stated noise the results scatter, if that is clearly too much.

        Counts often do. The goal is then judged by the scatter, as in a quasi-likelihood fit.
        """
        if self.fit is None or not self.fit.overdispersed:
            return None
        return math.sqrt(self.fit.overdispersion or 1.0)

    @property
    def _spare(self) -> int:
        return len(self.done) - len(self._bound.start)

    @cached_property
    def estimate(self) -> Tensor | None:
        """The fit's parameters, once they are settled enough to plan by."""
        if self.fit is None or not self.fit.converged:
            return None
        return self.fitted if all(map(Aim.is_determined, self.goal.aims, self.margins)) else None

    @property
    def is_met(self) -> bool:
        pairs = zip(self.margins, self.goal.aims, strict=False)
        is_narrow = all(margin <= aim.margin for margin, aim in pairs)
        return self.goal.is_set and self.estimate is not None and is_narrow

    @property
    def is_finished(self) -> bool:
        """Whether more runs would be wasted."""
        return self.is_met

    @cached_property
    def needs_guesses(self) -> bool:
        """Whether the best runs depend on the parameters, as they do not for a polynomial."""
        return not (traits_of(self._bound).is_quadratic and self._bound.is_linear)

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
        if not self._bound.likelihood.estimates_dispersion:
            return self.excess or 1.0
        guess = self.lab.config.likelihood.sd
        enough = _SETTLED_FREEDOM if guess else 1
        if self.fit is None or self._spare < enough:
            return guess
        sd = float(self.fit.sd or 0.0)
        return sd if sd > 0 else guess

    def model_at(self, theta: Tensor) -> Model:
        """For designs, which take an unknown sd as 1: a prior keeps its weight against the data."""
        model = self._bound.at(theta)
        prior_sd = model.stated_prior_sd and model.stated_prior_sd / (self.noise or 1.0)
        return replace(model, prior_sd=prior_sd)

    def forecast(self, rows: Tensor) -> Tensor | None:
        """Half-widths, (S, aims), once `rows` and the pending runs are in; None if unknowable."""
        if self.noise is None or (self.estimate is None and self.unguessed):
            return None
        theta = (
            scenarios(self._bound, self.ranges) if self.estimate is None else self.estimate[None]
        )
        shares = torch.cat([self._shares(), rows.new_ones(len(rows))])
        root = self._root(theta, torch.cat([self.counted, rows]), shares)
        return self._margins(theta, root, len(shares), self.noise)

    def shortfall(self, n: int) -> float:
        """The worst margin over its limit after `n` evenly spread runs; infinite if unknown."""
        candidates = self.lab.candidates
        spread = torch.linspace(0, len(candidates) - 1, n, device=candidates.device).round().long()
        margins = self.forecast(candidates[spread]) if self.goal.is_set else None
        if margins is None or (self.estimate is None and self.done):
            return math.inf
        return float((margins / self.goal.limits).amax(1).median())

    def runs_needed(self) -> float | None:
        """How many more runs, beyond those pending, would meet the goal at the estimates.

        It is infinite if the study's limit would not do, and None before there is a settled fit.
        """
        if self.estimate is None or self.noise is None or not self.goal.is_set:
            return None
        theta, count = self.estimate[None], len(self.counted)
        known = self._root(theta, self.counted, self._shares())
        shortfall = float((self._margins(theta, known, count, self.noise) / self.goal.limits).max())
        if shortfall <= 1:
            return 0
        rough = min(max(count * (shortfall**2 - 1) / 2, 1.0), MAX_RUNS)
        counts = torch.logspace(0, math.log10(MAX_RUNS), 2000, dtype=theta.dtype, device="cpu")
        counts = counts.round().unique().to(theta.device)
        added = counts.sqrt()[:, None, None] * self._typical_run(rough)
        roots = torch.cat([known.expand(len(counts), -1, -1), added], 1)
        met = self._margins(theta, roots, count + counts, self.noise) <= self.goal.limits
        return next(iter(counts[met.all(1)].long().tolist()), math.inf)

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
        controls = lab.rows([typical | control for control in lab.config.controls()])
        each = 1 / max(lab.config.round.size, len(controls) + 1)
        shares = [weights * (1 - each * len(controls)), weights.new_full((len(controls),), each)]
        return self._root(theta, torch.cat([rows, controls]), torch.cat(shares))

    @property
    def unguessed(self) -> list[str]:
        """A curve's heights that have no guess. The settings say nothing of those."""
        module, given = self.lab.model.module, self.lab.config.parameters
        heights = module.linear_parameters if isinstance(module, Curve) else ()
        return [name for name in heights if name not in given or given[name].start is None]

    def _shares(self) -> Tensor:
        """Each counted row's information, relative to a run with the planned number of trials."""
        planned = self.lab.config.likelihood.trials or 1
        shares = [(run.trials or planned) / planned for run in (*self.done, *self.pending)]
        return self.counted.new_tensor(shares)

    def _root(self, theta: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
        return self._bound.information_root(theta, rows[None], shares[None])

    def _margins(self, theta: Tensor, root: Tensor, count: Any, noise: float) -> Tensor:
        prior = noise * self._bound.prior_precision.sqrt().diag()
        information = Information.of(root, prior.nan_to_num(0.0).expand(len(root), -1, -1))
        freedom = (count - information.rank).cpu().numpy()
        if not self._bound.likelihood.estimates_dispersion and self.excess is None:
            freedom = freedom + math.inf
        reach = root.new_tensor(scipy.special.stdtrit(freedom, (1 + self.goal.confidence) / 2))
        margins = noise * reach[:, None] * self.goal.errors(theta, information)
        return margins.nan_to_num(math.inf, math.inf)
