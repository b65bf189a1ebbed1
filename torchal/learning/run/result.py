"""What a run found."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy
from torch import Tensor

from torchal.design.design import Design
from torchal.estimation.evidence.result import EnsembleFit
from torchal.estimation.result import Fit
from torchal.estimation.solve.plan import FitPlan
from torchal.learning.strategy import Stage
from torchal.models.population import Population
from torchal.prose import counted

_VERDICTS = {
    True: "the data contradict the model",
    False: "no sign that the model is wrong",
    None: "these data cannot test the model",
}
_LEAST_LABELS, _LEAST_PER_INPUT, _ALWAYS_ENOUGH = 32, 8, 200
_ERROR_ROWS = 1024
_CONFIDENCE = 0.9
"""That the noise is no larger than `error` takes it to be."""


@dataclass(frozen=True, repr=False)
class Result:
    """A run's data, its final fit, and what each look estimated and decided."""

    x: Tensor
    """The inputs, (n, k), in the order that they were labelled."""
    y: Tensor
    """Their labels, (n,) or (n, c)."""
    fit: Fit
    """The final fit, with the strategy's weights if it has any."""
    stages: tuple[Stage, ...]
    """One for each time that the strategy looked at the labels."""
    reached: Design | None
    """If the space was too coarse for the population, the settings that the fit speaks for, each
    with the share of the population that is nearest to it. Otherwise None."""
    _population: Population = field(compare=False)

    @cached_property
    def contradicted(self) -> bool | None:
        """Whether the data reject the model's shape at the 1% level; see `fit.lack_of_fit()`.

        None if they cannot test it, as with no more distinct inputs than parameters.
        """
        return is_contradicted(self.fit)

    @cached_property
    def error(self) -> float:
        """The predictions' expected rms error over the population, in y's units, without the noise.

        It comes from the bands, which leave out a wrong model's bias, so it is infinite if the
        data contradict the model. It is also infinite while the labels are all alike, or too few
        for a network to tell a rough function from noise.
        """
        least = max(_LEAST_LABELS, _LEAST_PER_INPUT * self.x[0].numel())
        is_early = isinstance(self.fit, EnsembleFit) and len(self.x) < min(least, _ALWAYS_ENOUGH)
        if is_early or (self.y == self.y[0]).all() or self.contradicted:
            return math.inf
        rows = self._population.spread(np.random.default_rng(0), _ERROR_ROWS)
        variance, freedom = float(self.fit.band(rows).stderr.square().mean()), self.fit.freedom
        if freedom < math.inf:
            variance *= freedom / scipy.special.chdtri(max(freedom, 0.1), _CONFIDENCE)
        return math.sqrt(variance) if variance >= 0 and freedom > 0 else math.inf

    def __repr__(self) -> str:
        verdict = _VERDICTS[self.contradicted]
        head = f"Result({len(self.y)} labels, {counted(len(self.stages), 'look')}; {verdict})"
        return "\n".join([head, repr(self.fit), *caveats(self.reached)])


def is_contradicted(fit: Fit) -> bool | None:
    test = fit.lack_of_fit() if FitPlan(fit._model).affords_covariance else None
    return None if test is None else test.p_value < 0.01


def caveats(reached: Design | None) -> tuple[str, ...]:
    if reached is None:
        return ()
    return (
        "The space is too coarse or narrow for the population, so the estimates, intervals and "
        "tests speak only for the settings that it could reach. Elsewhere they hold only if the "
        "model is right.",
    )
