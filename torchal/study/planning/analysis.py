"""The fit to a study's results, and whether it meets the goal."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchal.estimation import Fit
from torchal.estimation.fitting import quiet_fit
from torchal.estimation.groups.rounds import excess_scatter, rejection, scatter_weight
from torchal.estimation.growth import with_growth
from torchal.estimation.inactivity import is_inactive
from torchal.estimation.solve.plan import traits_of
from torchal.models.modules.curves import Curve
from torchal.study.planning.goal import Goal, Progress
from torchal.study.planning.rounds import variation_of
from torchal.study.setup.lab import Lab
from torchal.study.setup.limits import Detection
from torchal.study.setup.model import with_noise_to_find
from torchal.study.sheets.cells import Limit
from torchal.study.storage.record import Run


class Analysis:
    def __init__(self, lab: Lab, goal: Goal, runs: Sequence[Run], detection: Detection) -> None:
        self.lab, self.goal, self.detection = lab, goal, detection
        self.variation = variation_of(lab, goal)
        self._limits: dict[str, Limit] = {
            run.id: limit for run in runs if (limit := detection.placed(run.censoring))
        }
        self.done = [run for run in runs if run.status == "done" or run.id in self._limits]
        """The runs that are fitted."""
        self.spare = len(self.done) - len(self._limits) - len(lab.bound.start)

    @cached_property
    def pooled(self) -> Fit | None:
        """The fit that takes all rounds as one. None until there is a number for each parameter."""
        enough = len(self.done) > len(self._limits) if self.lab.bound.has_prior else self.spare >= 0
        return self._fit() if enough else None

    @cached_property
    def fit(self) -> Fit | None:
        """The fit by which the goal is judged."""
        if self.excess is None:
            return self._by_rounds
        weights = [scatter_weight(self.excess, self.spare, self.goal.confidence)] * len(self.done)
        return self._in_rounds(self._fit(weights=weights, errors="model"))

    @cached_property
    def excess(self) -> float | None:
        return None if self._by_rounds is None else excess_scatter(self._by_rounds)

    @cached_property
    def progress(self) -> list[Progress]:
        return [] if self.fit is None else self.goal.progress(self.fit)

    @cached_property
    def estimate(self) -> Tensor | None:
        """The fit's parameters, (P,), once they are settled enough to plan by."""
        if self.fit is None or not self.fit.converged or self.is_inactive:
            return None
        is_settled = all(each.is_determined for each in self.goal.progress(self.fit, "wald"))
        return self.lab.flat(self.fit.parameters) if is_settled else None

    @cached_property
    def rejection(self) -> float | None:
        """The p-value of the test of the model's shape, if the data clearly reject it."""
        return None if self.fit is None else rejection(self.fit)

    @property
    def is_determined(self) -> bool:
        """Whether the interval of each aim has two ends."""
        return self.estimate is not None and all(each.is_determined for each in self.progress)

    @property
    def is_met(self) -> bool:
        is_sound = self.goal.is_set and self.estimate is not None and self.rejection is None
        return is_sound and all(each.is_met for each in self.progress)

    @property
    def is_finished(self) -> bool:
        """Whether more runs would be wasted."""
        return self.is_met or self.is_inactive

    @cached_property
    def is_inactive(self) -> bool:
        """Whether the results stay at the untreated level up to the top of a curve's one input."""
        lab, fit = self.lab, self.pooled
        if fit is None or self.spare < 3 or not self.goal.is_set:
            return False
        if len(lab.inputs) > 1 or not self.needs_guesses or fit.x.max() < lab.candidates.max():
            return False
        ends = torch.stack([lab.candidates.amin(0), lab.candidates.amax(0)])
        guessed = lab.bound.likelihood.mean(lab.bound.call(lab.bound.start, ends))[:, 0]
        return is_inactive(fit, None if self.unguessed else guessed)

    @cached_property
    def needs_guesses(self) -> bool:
        """Whether the best runs depend on the parameters, as they do not for a polynomial."""
        return not (traits_of(self.lab.bound).is_quadratic and self.lab.bound.is_linear)

    @property
    def unguessed(self) -> list[str]:
        """A curve's heights that have no guess. The settings say nothing of those."""
        module, given = self.lab.model.module, self.lab.config.parameters
        heights = module.linear_parameters if isinstance(module, Curve) else ()
        return [name for name in heights if name not in given or given[name].start is None]

    def by_round(self) -> dict[str, list[float | None]]:
        """Each aim's target as each round alone puts it, where the rounds may differ."""
        fit = self.fit if self.goal.uses and self.is_determined else None
        if fit is None or len(set(fit.groups or ())) < 2:
            return {}
        return {
            str(name): self.goal.estimates(self.lab.flat(parameters))
            for name, parameters in fit.by_group().group_parameters.items()
        }

    @cached_property
    def _by_rounds(self) -> Fit | None:
        return self.pooled and self._in_rounds(self.pooled)

    def _in_rounds(self, pooled: Fit) -> Fit:
        """Rounds are told apart only once the pooled estimates have been found."""
        if not pooled.converged or pooled.regularised:
            return pooled
        stated = with_noise_to_find(self.lab.config, self.lab.model).likelihood
        if self.is_inactive:
            return with_growth(pooled, stated)
        rounds, rows = [run.occasion for run in self.done], pooled.x
        return self.variation.fitted(pooled, rounds, rows[self.lab.is_treated(rows)], stated)

    def _fit(self, **options: Any) -> Fit:
        config, planned = self.lab.config, self.lab.config.likelihood.trials
        readings = [self._limits.get(run.id, (0, run.value)) for run in self.done]
        y, sides = self.detection.censored([x for _, x in readings], [side for side, _ in readings])
        return quiet_fit(
            self.lab.model,
            self.lab.rows([run.settings for run in self.done]),
            y,
            censored=sides if sides.any() else None,
            trials=[run.trials or planned for run in self.done] if planned else None,
            seed=config.seed,
            **options,
        )
