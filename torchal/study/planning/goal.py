"""What a study wants to know: as a design criterion, and as the widths of intervals."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from torchal.estimation.uncertainty.intervals import critical_value
from torchal.models.derivatives.snapshot import gradient, recording
from torchal.models.modules.formula import Expression
from torchal.models.modules.parser import names, parse
from torchal.models.quantities import entry_names, quantity_jacobian
from torchal.numerics.information import Information, compress
from torchal.numerics.quadrature import Quadrature, equally_weighted
from torchal.prose import counted, listed
from torchal.study.config.schema import FILE
from torchal.study.config.syntax import Aim
from torchal.study.setup.lab import Lab

_SHOWN = 12


class Goal:
    def __init__(self, lab: Lab, folder: Path) -> None:
        self._lab, self._folder = lab, folder
        self._entries = entry_names(lab.bound)
        self.confidence = lab.config.goal.confidence
        self.is_set = bool(lab.config.goal.aim)
        signs = zip(self._entries[:_SHOWN], lab.bound.positive.tolist(), strict=False)
        self.aims = lab.config.goal.aim or [
            Aim(name, math.inf, "-fold" if positive else "") for name, positive in signs
        ]
        """With no goal, the parameters are followed, and nothing is asked of them."""
        self.limits = lab.bound.start.new_tensor([aim.margin for aim in self.aims])
        self._predicts = self.aims[0].is_prediction
        self._targets = [] if self._predicts else [self._target(aim.target) for aim in self.aims]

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

    def margins(self, fit: Fit, freedom: float) -> list[float]:
        """Half the width of each aim's interval. For predictions, its root mean square."""
        if self._predicts:
            nodes, weights = self._population
            errors = (weights @ fit.band(nodes).stderr.square()).sqrt()
        else:
            theta = torch.cat([value.flatten() for value in fit.parameters.values()])
            parts = quantity_jacobian(self._lab.bound, self._scaled, theta[None])
            is_defined = all(part.isfinite().all() for part in parts)  # the log of 0 is not
            errors = fit.derive(self._scaled).stderr if is_defined else math.inf * self.limits
        margins = errors.view(-1) * critical_value(self.confidence, freedom)
        return margins.nan_to_num(math.inf, math.inf).tolist()

    def errors(self, theta: Tensor, information: Information) -> Tensor:
        """Standard errors, (S, aims), on each aim's own scale. `theta` is (S or 1, P)."""
        if self._predicts:
            rows = torch.cat([self._prediction_rows(each) for each in theta.split(1)])
            variances = information.variances(rows).sum(-1, keepdim=True)
        else:
            rows = quantity_jacobian(self._lab.bound, self._scaled, theta)[1]
            variances = information.variances(rows)
        return variances.sqrt().nan_to_num(math.inf, math.inf)

    def _scaled(self, parameters: dict[str, Tensor]) -> Tensor:
        theta = torch.cat([value.flatten() for value in parameters.values()])
        values = [target(theta) for target in self._targets]
        pairs = zip(self.aims, values, strict=True)
        return torch.cat([value.abs().log() if aim.unit else value for aim, value in pairs])

    def _target(self, text: str) -> Callable[[Tensor], Tensor]:
        """From the flat parameters to the value, (1,), of one of them or of a formula in them."""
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
