"""What takes the steps: torch, on any device and for any objective, or else generated code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchal.numerics.optimiser.fisher import Root
from torchal.numerics.optimiser.step import Rules, State, Trial, step

Evaluate = Callable[[Tensor, Tensor, bool], Trial]
"""Takes points, (P, B), their problems' numbers, (B,), and whether to find Fisher matrices."""


class Evaluation(NamedTuple):
    """A `Trial` with the problems on the first axis, as the rest of the package has them."""

    value: Tensor
    gradient: Tensor
    root: Tensor | None
    """As in `Root`; None unless asked for."""

    def trial(self) -> Trial:
        return Trial(self.value, self.gradient.T, None if self.root is None else Root(self.root))


class Objective(Protocol):
    def __call__(self, point: Tensor, rows: Tensor, with_root: bool) -> Evaluation:
        """Evaluate the problems numbered `rows`, (B,), at `point`, (B, P)."""


class Holding(NamedTuple):
    """When a Fisher matrix is held, and left to the curvature pairs to correct."""

    near: float
    refresh: int


class Walker(Protocol):
    def evaluate(self, point: Tensor, rows: Tensor, with_fisher: bool) -> Trial: ...

    def walk(
        self, state: State, rows: Tensor, rules: Rules, iterations: range, holding: Holding | None
    ) -> tuple[State, int]:
        """The state after the first of these `iterations` or more, and how many were made."""

    def wastes(self, ended: int, total: int) -> bool:
        """Whether it would be quicker to take out the searches that have ended."""


@dataclass(frozen=True)
class TorchWalker:
    evaluate: Evaluate
    work: float = torch.inf
    """How many derivatives one problem's evaluation takes. Without end, none is ever spent idly."""

    @classmethod
    def of(cls, objective: Objective, work: float = torch.inf) -> "TorchWalker":
        return cls(lambda point, *rest: objective(point.T, *rest).trial(), work)

    def walk(
        self, state: State, rows: Tensor, rules: Rules, iterations: range, holding: Holding | None
    ) -> tuple[State, int]:
        if rows.is_cpu or self.work == torch.inf:  # looking after each one is free, or worth it
            iterations = iterations[:1]
        for iteration in iterations:
            refreshes, with_fisher = None, state.fisher is not None
            if with_fisher and holding is not None:
                far = state.promised > state.value.abs() * holding.near
                refreshes = far | ((iteration + 1) % holding.refresh == 0)
                with_fisher = len(iterations) > 1 or bool((refreshes > state.status.bool()).any())
            state = step(state, self.evaluate(state.target, rows, with_fisher), rules, refreshes)
        return state, len(iterations)

    def wastes(self, ended: int, total: int) -> bool:
        return ended * (self.work + 64) > 10_000 + 32 * total
