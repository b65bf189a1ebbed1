"""The `allowed` rule, as values that tell a search how far a setting is from its limits."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from torchal.models.modules.formula import Expression
from torchal.models.modules.parser import Step, depends, names, parse, subtree

Values: TypeAlias = Callable[[Tensor], Tensor]

_SIDES = {"<": 1, "<=": 1, ">": -1, ">=": -1}
_TRUTHS = {*_SIDES, "==", "!="}
_ROUNDING = 1e-14
"""Sides that differ by this share of their terms are equal, so that 0.1 + 0.2 counts as 0.3."""


class Rule:
    """Truths are joined by `*` for "and", and by `+` for "or"."""

    def __init__(self, text: str, inputs: Sequence[str]) -> None:
        self._steps, self._inputs = parse(text), inputs
        self.names = names(self._steps)
        self._parts = self._joined("*", len(self._steps) - 1)

    def allows(self, rows: Tensor) -> Tensor:
        return torch.stack([self._holds(part, rows) for part in self._parts]).all(0)

    def on_ranges(self, ranges: Collection[str]) -> tuple[Values | None, Values | None]:
        """A `Grid`'s constraint and equality, where the named settings are continuous."""
        moves = depends(self._steps, ranges.__contains__)
        ties = [part for part in self._parts if moves[part] and self._is_tie(part)]
        others = [part for part in self._parts if part not in ties]
        limits = [self._excess(part) for part in others]
        is_measured = any(moves[part] for part in others) and all(limits)
        if not is_measured:
            limits = [partial(self._holds, part) for part in others]
        return _columns(limits), _columns([self._difference(part) for part in ties])

    def _joined(self, operation: str, root: int) -> list[int]:
        """The truths that `operation` joins at `root`, or else `root` itself."""
        step = self._steps[root]
        if step.operation != operation or not all(map(self._is_truth, step.operands)):
            return [root]
        return [part for operand in step.operands for part in self._joined(operation, operand)]

    def _is_truth(self, root: int) -> bool:
        operation, operands, _ = self._steps[root]
        return operation in _TRUTHS or (operation in "*+" and all(map(self._is_truth, operands)))

    def _is_tie(self, root: int) -> bool:
        """Whether it is a linear equality."""
        varies = depends(self._steps, self._inputs.__contains__)

        def is_linear(step: Step) -> bool:
            operands = [varies[each] for each in step.operands]
            is_scaled = {"*": not all(operands), "/": not any(operands[1:])}.get(step.operation)
            return is_scaled or step.operation in ("+", "-", "negate") or not any(operands)

        inner = (self._steps[each] for each in subtree(self._steps, root)[:-1])
        return self._steps[root].operation == "==" and all(map(is_linear, inner))

    def _holds(self, root: int, rows: Tensor) -> Tensor:
        operation, operands, _ = self._steps[root]
        if not self._is_truth(root):
            return self._evaluate(self._steps[: root + 1], rows) > 0
        if operation in "*+":
            left, right = (self._holds(each, rows) for each in operands)
            return left & right if operation == "*" else left | right
        if operation in _SIDES:
            return self._overshoot(root, rows) <= 0
        gap, slack = self._difference(root)(rows).abs(), self._slack(root, rows)
        return gap <= slack if operation == "==" else gap > slack

    def _excess(self, root: int) -> Values | None:
        """Below 0 where it holds. None for a rule, such as a count, that changes by jumps."""
        operation, operands, _ = self._steps[root]
        if operation in "*+" and self._is_truth(root):
            left, right = map(self._excess, operands)
            join = torch.maximum if operation == "*" else torch.minimum
            return (lambda rows: join(left(rows), right(rows))) if left and right else None
        if operation not in _SIDES or any(map(self._is_truth, subtree(self._steps, root)[:-1])):
            return None
        return partial(self._overshoot, root)

    def _overshoot(self, root: int, rows: Tensor) -> Tensor:
        """An inequality's value, which is never 0, even on its limit."""
        operation = self._steps[root].operation
        tie = self._slack(root, rows) * (-1 if "=" in operation else 1)
        return (_SIDES[operation] * self._difference(root)(rows) + tie).nan_to_num(math.inf)

    def _slack(self, root: int, rows: Tensor) -> Tensor:
        """How far rounding may part a comparison's sides, in whatever units they have."""
        steps = list(self._steps[:root])

        def size(place: int) -> int:
            operation, operands, _ = self._steps[place]
            if place == root or operation in ("+", "-", "*"):
                steps.append(Step("*" if operation == "*" else "+", tuple(map(size, operands))))
            else:
                steps.append(Step("abs", (place,)))
            return len(steps) - 1

        size(root)
        return _ROUNDING * self._evaluate(tuple(steps), rows).nan_to_num(0.0, 0.0) + 1e-300

    def _difference(self, root: int) -> Values:
        return partial(self._evaluate, (*self._steps[:root], Step("-", self._steps[root].operands)))

    def _evaluate(self, steps: tuple[Step, ...], rows: Tensor) -> Tensor:
        return Expression(steps, self._inputs)(dict(zip(self._inputs, rows.unbind(1), strict=True)))


def _columns(functions: Sequence[Values | None]) -> Values | None:
    known = list(filter(None, functions))
    return (lambda rows: torch.column_stack([each(rows) for each in known])) if known else None
