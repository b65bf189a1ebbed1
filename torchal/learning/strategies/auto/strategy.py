"""The default strategy: active learning that stays safe when the model is wrong.

A model with few parameters may have the wrong shape, so its inputs are drawn and weighted back to
the population (`weighted.py`). A network can take any shape, and its inputs go where they most
lower the variance of its predictions (`network.py`).
"""

from dataclasses import dataclass

import torch

from torchal.design.design import Design
from torchal.design.spaces import Space, require_space
from torchal.estimation.observations import Observations
from torchal.estimation.solve.estimates import Estimate
from torchal.learning.strategies.auto.candidates import displacement
from torchal.learning.strategies.auto.network import NetworkAuto
from torchal.learning.strategies.auto.weighted import WeightedAuto
from torchal.learning.strategy import Batch, Plan, Setting, Strategy

_COARSE = 0.05
"""A space is coarse if reaching it moves some input by this many of its sds, in rms."""


@dataclass(frozen=True)
class Auto(Strategy):
    """Choose informative inputs without trusting the model. There is nothing to tune.

    Inputs come from the population's own support or, given a `space`, from the nearest settings in
    it. A network gets a space-filling start, picks by integrated variance, and an ensemble fitted
    by the evidence. Any other model's final fit weights the labels to undo the bias of their
    choice, as far as the data call for, and has sandwich standard errors. If the data cannot
    identify it and it has no prior, it gets a weak one and says so.
    """

    space: Space | None = None

    def __post_init__(self) -> None:
        if self.space is not None:
            require_space(self.space)

    def prepare(self, setting: Setting) -> None:
        self._suited(setting).prepare(setting)

    def footprint(self, setting: Setting) -> int:
        return self._suited(setting).footprint(setting)

    def plan(self, setting: Setting, batch: Batch) -> Plan:
        return self._suited(setting).plan(setting, batch)

    def conclude(self, setting: Setting, batch: Batch) -> tuple[Observations, Estimate]:
        return self._suited(setting).conclude(setting, batch)

    def reach(self, setting: Setting) -> Design | None:
        if self.space is None:
            return None
        population = setting.population.quadrature(setting.model.device)
        moved = setting.bind(self.space).nearest(population.nodes)
        if displacement(population, moved).max() < _COARSE**2:
            return None
        points, which = moved.unique(dim=0, return_inverse=True)
        return Design(points, torch.bincount(which, population.weights))

    def _suited(self, setting: Setting) -> Strategy:
        space = None if self.space is None else setting.bind(self.space)
        return (NetworkAuto if NetworkAuto.suits(setting) else WeightedAuto)(space)
