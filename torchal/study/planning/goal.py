"""What a study wants to know: as a design criterion, and as the widths of intervals."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from torchal.design.criteria import COptimal, Criterion, DOptimal, IOptimal
from torchal.errors import (
    DesignError,
    InestimableError,
    TargetError,
    TooFewRunsError,
)
from torchal.estimation import Fit
from torchal.estimation.uncertainty.delta_method import Method
from torchal.models.derivatives.snapshot import gradient, recording
from torchal.models.modules.formula import Expression
from torchal.models.modules.parser import names, parse
from torchal.models.quantities import entry_names, quantity_jacobian
from torchal.numerics.information import compress
from torchal.numerics.quadrature import Quadrature, equally_weighted
from torchal.prose import counted, listed
from torchal.study.config.schema import FILE
from torchal.study.config.syntax import Aim
from torchal.study.setup.lab import Lab

_FOLLOWED = 40


@dataclass(frozen=True)
class Progress:
    """How well one aim's target is known."""

    aim: Aim
    estimate: float | None
    low: float
    high: float
    """The interval's limits. For predictions, they are distances from the fitted mean."""

    @property
    def margin(self) -> float:
        """The distance to the further limit, on the aim's scale."""
        return self.aim.margin_of(self.estimate or 0.0, self.low, self.high)

    @property
    def is_met(self) -> bool:
        return self.margin <= self.aim.margin

    @property
    def is_determined(self) -> bool:
        return self.aim.is_determined(self.margin)

    def __str__(self) -> str:
        value = "" if self.estimate is None else f" = {self.estimate:.4g},"
        return f"{self.aim.target}{value} {self.aim.wording(self.margin)}"


class Goal:
    def __init__(self, lab: Lab, folder: Path) -> None:
        self._lab, self._folder = lab, folder
        self._entries = entry_names(lab.bound)
        self.confidence = lab.config.goal.confidence
        self.is_set = bool(lab.config.goal.aim)
        signs = zip(self._entries[:_FOLLOWED], lab.bound.positive.tolist(), strict=False)
        self.aims = lab.config.goal.aim or [
            Aim(name, math.inf, "-fold" if positive else "") for name, positive in signs
        ]
        """With no goal, the parameters are followed, and nothing is asked of them."""
        self.limits = lab.bound.start.new_tensor([aim.margin for aim in self.aims])
        self._predicts = self.aims[0].is_prediction
        self.unfollowed = 0 if self.is_set else len(self._entries) - len(self.aims)
        self.uses: dict[str, bool] = {}
        """The parameters that the aims are about, each with whether an aim on it is relative."""
        self._targets = [] if self._predicts else list(map(self._target, self.aims))

    @cached_property
    def criterion(self) -> Criterion:
        if not self.is_set:
            return DOptimal()
        if self._predicts:
            return IOptimal(self._population.nodes if self._lab.config.goal.population else None)
        return COptimal(lambda parameters: self._scaled(parameters) / self.limits)

    def estimates(self, theta: Tensor) -> list[float | None]:
        """Each aim's target at `theta`, (P,). A prediction has no single value."""
        return [float(target(theta)) for target in self._targets] or [None]

    def progress(self, fit: Fit, method: Method = None) -> list[Progress]:
        """For predictions, the interval is the root mean square of the band's."""
        if self._predicts:
            nodes, weights = self._population
            _, _, low, high = fit.band(nodes, self.confidence)
            margin = (
                float((weights @ (high - low).square()).sqrt().nan_to_num(math.inf, math.inf)) / 2
            )
            return [Progress(self.aims[0], None, -margin, margin)]
        pairs = zip(self.aims, self._targets, strict=True)
        return [self._progress(fit, aim, target, method) for aim, target in pairs]

    def gradients(self, theta: Tensor) -> Tensor:
        """For a `Forecast` at `theta`, (S, P), on each aim's own scale."""
        if self._predicts:
            return torch.stack([self._prediction_rows(each) for each in theta.split(1)])
        return quantity_jacobian(self._lab.bound, self._scaled, theta)[1][:, :, None]

    def _progress(
        self, fit: Fit, aim: Aim, target: Callable[[Tensor], Tensor], method: Method
    ) -> Progress:
        def quantity(parameters: dict[str, Tensor]) -> Tensor:
            return target(self._lab.flat(parameters))

        theta = self._lab.flat(fit.parameters)[None]
        value, slopes = quantity_jacobian(self._lab.bound, quantity, theta)
        if not (value.sum() + slopes.sum()).isfinite():
            return Progress(aim, float(value), -math.inf, math.inf)
        # Wald's limits of a formula's parameter may reach below 0, where a fold means nothing.
        is_named = aim.target in self._entries and method is None
        log = bool(aim.unit and value > 0) and not is_named
        found = fit.derive(
            aim.target if is_named else quantity, self.confidence, log=log, method=method
        )
        return Progress(aim, float(value), float(found.low), float(found.high))

    def _scaled(self, parameters: dict[str, Tensor]) -> Tensor:
        theta = self._lab.flat(parameters)
        values = [target(theta) for target in self._targets]
        pairs = zip(self.aims, values, strict=True)
        return torch.cat([value.abs().log() if aim.unit else value for aim, value in pairs])

    def _target(self, aim: Aim) -> Callable[[Tensor], Tensor]:
        """From the flat parameters to the value, (1,), of one of them or of a formula in them."""
        text = aim.target
        steps = parse(f"`{text}`" if text in self._entries else text)
        given = self._lab.config.parameters
        fixed = {name: each.fixed for name, each in given.items() if each.fixed is not None}
        used = [name for name in names(steps) if name != "pi"]
        places = {name: self._entries.index(name) for name in used if name in self._entries}
        if not places or set(used) - set(places) - set(fixed):
            raise ValueError(
                f"{FILE}: the goal is about {text!r}, but the parameters to be estimated are "
                f"{', '.join(self._entries[:30])}; name one of them, or a formula in them."
            )
        self.uses |= {name: self.uses.get(name) or bool(aim.unit) for name in places}
        expression = Expression(steps, places)
        return lambda theta: expression(
            {name: self.limits.new_tensor(value) for name, value in fixed.items()}
            | {name: theta[place : place + 1] for name, place in places.items()}
        )

    def _prediction_rows(self, theta: Tensor) -> Tensor:
        """Rows whose variances add up to the mean variance of the predicted response."""
        bound, (nodes, weights) = self._lab.bound, self._population
        outputs, jacobian = bound.jacobian(theta, nodes[None])
        with recording():
            outputs = outputs.detach().requires_grad_()
            slopes = gradient(bound.likelihood.mean(outputs).sum(), outputs)
        return compress(jacobian[:, :, 0] * slopes * weights.sqrt()[:, None])

    @cached_property
    def _population(self) -> Quadrature:
        lab, name = self._lab, self._lab.config.goal.population
        if name is None:
            return lab.space.uniform(lab.model.device)
        path = (self._folder / name).resolve()
        if not path.is_relative_to(self._folder.resolve()) or not path.is_file():
            raise ValueError(
                f"{FILE}: the population {name!r} is not a file in the study's folder; copy it "
                "there, so that the two travel together."
            )
        return equally_weighted(lab.rows(lab.layout.read_settings(path)))


@contextmanager
def in_plain_words() -> Iterator[None]:
    """Why no design reaches the goal, put for someone who has study.toml and no Python."""
    try:
        yield
    except InestimableError as error:
        raise DesignError(
            "No plan can reach the goal: at the guesses, these settings do not determine "
            f"{listed(error.undetermined)}. Add settings, change the guesses, or fix a parameter."
        ) from error
    except TooFewRunsError as error:
        raise DesignError(
            f"The round is too small for the goal; ask for {counted(error.more, 'more run')}."
        ) from error
    except TargetError as error:
        raise DesignError(
            "The goal cannot be aimed at from these guesses; change them or, for a parameter near "
            "0, ask for it within a number, not within a percentage or a fold."
        ) from error
