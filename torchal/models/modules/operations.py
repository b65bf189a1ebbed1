"""Everything that a typed formula may compute."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Operation(NamedTuple):
    apply: Callable[..., Tensor]
    operands: int = 1


def _exprel(z: Tensor) -> Tensor:
    """(exp(z) - 1) / z, which is 1 at 0. Near there only the series has an accurate derivative."""
    near = z.abs() < 1e-3
    far = torch.where(near, 1.0, z)
    series = 1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120))))
    return torch.where(near, series, far.expm1() / far)


def _comparison(compare: Callable[[Tensor, Tensor], Tensor]) -> Operation:
    return Operation(lambda left, right: compare(left, right).to(left.dtype), 2)


class _ZeroAtLimits(torch.autograd.Function):
    """The identity, with 0 in place of a NaN gradient.

    At dose 0, 1 / (1 + (x/K)^h) reaches its limit through 0 or infinity, and no longer depends on
    K or h. The chain rule says 0 * inf. A formula that is undefined still shows it in its value.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0.0, math.inf, -math.inf)


def zero_at_limits(value: Tensor, rows: int) -> Tensor:
    """One copy of a scalar for each row, so that one row's NaN is gone before they are summed."""
    return _ZeroAtLimits.apply(value.expand(rows)) if torch.is_grad_enabled() else value


def cap_infinity(value: Tensor) -> Tensor:
    """A stand-in for infinity, large enough that u / (k + u) is 1 and small enough to square."""
    return torch.where(value == math.inf, 1e150, value)


FUNCTIONS = {
    "abs": Operation(torch.abs),
    "exp": Operation(torch.exp),
    "expm1": Operation(torch.expm1),
    "exprel": Operation(_exprel),
    "log": Operation(torch.log),
    "ln": Operation(torch.log),
    "log10": Operation(torch.log10),
    "log2": Operation(torch.log2),
    "log1p": Operation(torch.log1p),
    "sqrt": Operation(torch.sqrt),
    "sin": Operation(torch.sin),
    "cos": Operation(torch.cos),
    "tan": Operation(torch.tan),
    "asin": Operation(torch.asin),
    "acos": Operation(torch.acos),
    "atan": Operation(torch.atan),
    "arcsin": Operation(torch.asin),
    "arccos": Operation(torch.acos),
    "arctan": Operation(torch.atan),
    "sinh": Operation(torch.sinh),
    "cosh": Operation(torch.cosh),
    "tanh": Operation(torch.tanh),
    "erf": Operation(torch.erf),
    "erfc": Operation(torch.erfc),
    "lgamma": Operation(torch.lgamma),
    "sigmoid": Operation(torch.sigmoid),
    "pnorm": Operation(lambda z: 0.5 * torch.erfc(z * -math.sqrt(0.5))),
    "min": Operation(torch.minimum, 2),
    "max": Operation(torch.maximum, 2),
    "where": Operation(lambda test, yes, no: torch.where(test != 0, yes, no), 3),
}

OPERATIONS = FUNCTIONS | {
    "negate": Operation(operator.neg),
    "+": Operation(operator.add, 2),
    "-": Operation(operator.sub, 2),
    "*": Operation(operator.mul, 2),
    "/": Operation(operator.truediv, 2),
    "**": Operation(operator.pow, 2),
    "<": _comparison(operator.lt),
    "<=": _comparison(operator.le),
    ">": _comparison(operator.gt),
    ">=": _comparison(operator.ge),
    "==": _comparison(operator.eq),
    "!=": _comparison(operator.ne),
}
