"""A typed formula as an nn.Module with named inputs and parameters."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchal.models.arrays import as_names
from torchal.models.columns import input_columns
from torchal.models.derivatives.torch_compat import own_parameters
from torchal.models.modules.operations import OPERATIONS, cap_infinity, zero_at_limits
from torchal.models.modules.parser import Step, depends, names, parse, subtree
from torchal.tokens import split_response


class Formula(nn.Module):
    """A module from text, as in `Formula("rate ~ Vm*conc/(K+conc)", {"Vm": 200, "K": 0.1})`.

    The names in `start` are the parameters, and the rest are the inputs, in order of appearance.
    With `inputs`, those are the inputs, in that order, and parameters not in `start` start at 1.
    """

    is_typed_formula = True  # its derivatives may spare the command the import of torch.func

    def __init__(
        self,
        formula: str,
        start: Mapping[str, float] | None = None,
        *,
        inputs: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        response, begin = split_response(formula)
        self.response = response
        """The name on the left of `~`, if there is one."""
        self.formula = formula
        """The text, as it was given."""
        steps = parse(formula, begin)
        if not isinstance(start, Mapping | None):
            raise TypeError(f"start={start!r} is not valid; pass a dict such as {{'K': 0.1}}.")
        self._inputs, values = _assign_roles(names(steps), start or {}, inputs)
        if self.response in (*self._inputs, *values):
            raise ValueError(f"{self.response!r} is on both sides of the formula; rename one.")
        self.input_names: tuple[str, ...] | None = self._inputs
        """The inputs, in the order of a row's columns."""
        self._expression = Expression(steps, self._inputs)
        add_scalars(self, values)

    def forward(self, x: Tensor) -> Tensor:
        columns = input_columns(self, x, self._inputs)
        return self._expression(columns | own_parameters(self))

    def extra_repr(self) -> str:
        return repr(self.formula)


class Expression:
    """Parsed steps, made safe for inputs at which they reach a limit, such as dose 0."""

    def __init__(self, steps: tuple[Step, ...], inputs: Collection[str]) -> None:
        self.steps = steps
        self.first_input = next(iter(inputs))
        self.guarded = _guarded(steps, inputs)
        self.capped = _capped(steps)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it never changes

    def __call__(self, values: Mapping[str, Any]) -> Tensor:
        """The result, (n,), given (n,) for each input and a scalar for each parameter."""
        column = values[self.first_input]
        results: list[Tensor] = []
        for index, (operation, operands, value) in enumerate(self.steps):
            if operation == "name":
                known = value in values  # the only name that may have no value is pi
                result = values[str(value)] if known else _number(math.pi, column)
            elif operation == "number":
                result = _number(float(value), column)
            elif operation == "**" and self.steps[operands[1]].operation == "number":
                result = results[operands[0]] ** float(self.steps[operands[1]].value)  # faster
            else:
                result = OPERATIONS[operation].apply(*(results[i] for i in operands))
            if index in self.guarded:
                result = zero_at_limits(result, len(column))
            results.append(cap_infinity(result) if index in self.capped else result)
        return results[-1].expand(len(column))


def add_scalars(module: nn.Module, values: Mapping[str, Any]) -> None:
    """Register float64 scalar parameters, even under names such as `half` that a Module uses."""
    for name, value in values.items():
        if name == "training":
            raise ValueError(f"PyTorch reserves the name {name!r}; rename that parameter.")
        number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if not isinstance(number, numbers.Real) or not math.isfinite(number):
            raise ValueError(f"{name}={value!r} is not a valid start; use a finite number.")
        own_parameters(module)[name] = nn.Parameter(
            torch.tensor(float(number), dtype=torch.float64)
        )


def _number(value: float, like: Tensor) -> Tensor:
    return torch.full((), value, dtype=like.dtype, device=like.device)


def _assign_roles(
    used: list[str], start: Mapping[str, float], inputs: Sequence[str] | None
) -> tuple[tuple[str, ...], dict[str, float]]:
    """The inputs, and each parameter's start."""
    if unused := [name for name in start if name not in used]:
        raise ValueError(
            f"There is a starting value for {unused}, which the formula does not use; its names "
            f"are {used}."
        )
    others = [name for name in used if name not in start and name != "pi"]
    columns = tuple(others) if inputs is None else as_names(inputs, "inputs")
    if both := [name for name in columns if name in start]:
        raise ValueError(f"{both} are in both start and inputs; a name is one or the other.")
    values = dict(start) | {name: 1.0 for name in others if name not in columns}
    if not values:
        raise ValueError(
            f"None of the formula's names, {used}, is a parameter; give each parameter a starting "
            "value."
        )
    if not columns:
        raise ValueError(
            f"All of the formula's names, {used}, are parameters; give the inputs no starting "
            "value."
        )
    return columns, values


def _guarded(steps: tuple[Step, ...], inputs: Collection[str]) -> frozenset[int]:
    """Where a function of the parameters alone meets the rows, inside something nonlinear."""
    by_row = depends(steps, lambda name: name in inputs)
    by_parameter = depends(steps, lambda name: name not in inputs)
    inside = [False] * len(steps)
    guarded = set()
    for index in reversed(range(len(steps))):
        operation, operands, _ = steps[index]
        for place, operand in enumerate(operands):
            linear = operation in ("+", "-", "*", "negate") or (operation, place) == ("/", 0)
            inside[operand] = inside[index] or not linear
            if inside[operand] and by_row[index] and by_parameter[operand] and not by_row[operand]:
                guarded.add(operand)
    return frozenset(guarded)


def _capped(steps: tuple[Step, ...]) -> frozenset[int]:
    """Powers on both sides of a quotient: x^h / (K^h + x^h) is inf / inf at x = 0 if h < 0."""
    kinds: list[int] = []  # equal for equal subexpressions
    seen: dict[Step, int] = {}
    for step in steps:
        canonical = step._replace(operands=tuple(kinds[i] for i in step.operands))
        kinds.append(seen.setdefault(canonical, len(seen)))

    def unbounded(step: Step) -> bool:
        varying_power = step.operation == "**" and steps[step.operands[1]].operation != "number"
        return varying_power or step.operation == "exp"

    powers, capped = {i for i, step in enumerate(steps) if unbounded(step)}, set()
    for step in steps:
        if step.operation == "/" and powers:
            above, below = (powers.intersection(subtree(steps, side)) for side in step.operands)
            shared = {kinds[i] for i in above} & {kinds[i] for i in below}
            capped |= {i for i in above | below if kinds[i] in shared}
    return frozenset(capped)
