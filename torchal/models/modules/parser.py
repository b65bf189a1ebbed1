"""Arithmetic typed by a user, parsed into a flat list of steps. No text ever runs as code."""

import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from torchal.models.modules.operations import FUNCTIONS
from torchal.tokens import Token, require_formula, tokenize

MAX_NESTING = 100

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_PRECEDENCE = dict.fromkeys(_COMPARISONS, 1) | {"+": 2, "-": 2, "*": 3, "/": 3, "**": 5}
_SIGN_PRECEDENCE = 4


class Step(NamedTuple):
    """One node of an expression. Its operands are earlier steps; the last step is the result."""

    operation: str
    """An operator, a function, "negate", "number" or "name"."""
    operands: tuple[int, ...] = ()
    value: float | str = ""


def parse(text: str, begin: int = 0) -> tuple[Step, ...]:
    """The steps that compute `text[begin:]`."""
    parser = _Parser(require_formula(text), begin)
    parser.expression(0, 0)
    parser.expect("")
    return tuple(parser.steps)


def names(steps: tuple[Step, ...]) -> list[str]:
    """The distinct names, in order of appearance."""
    return list(dict.fromkeys(str(step.value) for step in steps if step.operation == "name"))


def subtree(steps: tuple[Step, ...], root: int) -> range:
    """The steps that compute step `root`, which are always consecutive."""
    first = root
    while steps[first].operands:
        first = steps[first].operands[0]
    return range(first, root + 1)


def depends(steps: tuple[Step, ...], test: Callable[[str], bool]) -> list[bool]:
    """Whether each step reads a name that passes `test`."""
    found: list[bool] = []
    for operation, operands, value in steps:
        found.append(test(str(value)) if operation == "name" else any(found[i] for i in operands))
    return found


def refuse(text: str, token: Token, reason: str) -> NoReturn:
    place = f"{token.text[:40]!r} (character {token.position + 1})" if token.text else "its end"
    near = text[max(token.position - 40, 0) : token.position + 40]
    raise ValueError(f"The formula {near!r} cannot be read at {place}: {reason}.")


class _Parser:
    """Precedence climbing. Each method leaves its result as the last step."""

    def __init__(self, text: str, begin: int) -> None:
        self.text = text
        self.pending = list(tokenize(text, begin))[::-1]
        self.steps: list[Step] = []

    @property
    def symbol(self) -> str | None:
        return self.pending[-1].text if self.pending[-1].kind == "symbol" else None

    def expression(self, above: int, depth: int) -> int:
        if depth > MAX_NESTING:
            refuse(self.text, self.pending[-1], f"it is nested more than {MAX_NESTING} deep")
        left, compared = self.operand(depth), False
        while (precedence := _PRECEDENCE.get(self.symbol or "", 0)) > above:
            operator = self.pending.pop()
            if compared:
                refuse(self.text, operator, "write a < b < c as (a < b)*(b < c)")
            compared = operator.text in _COMPARISONS
            # A power groups from the right: 2^3^2 is 2^9.
            right = self.expression(precedence - (operator.text == "**"), depth + 1)
            left = self.emit(Step(operator.text, (left, right)))
        return left

    def operand(self, depth: int) -> int:
        token = self.pending.pop()
        if token.kind == "number":
            if math.isinf(float(token.text)):
                refuse(self.text, token, "the number is too large")
            return self.emit(Step("number", value=float(token.text)))
        if token.kind == "name":
            if self.symbol == "(":
                return self.call(token, depth)
            return self.emit(Step("name", value=token.text))
        if token.text in ("+", "-"):
            signed = self.expression(_SIGN_PRECEDENCE, depth + 1)
            return self.emit(Step("negate", (signed,))) if token.text == "-" else signed
        if token.text != "(":
            refuse(self.text, token, "expected a number, a name or '('")
        inner = self.expression(0, depth + 1)
        self.expect(")")
        return inner

    def call(self, function: Token, depth: int) -> int:
        if function.text not in FUNCTIONS:
            known = ", ".join(FUNCTIONS)
            refuse(
                self.text,
                function,
                f"no such function; write a product with *, or use one of {known}",
            )
        operands: list[int] = []
        while self.symbol == ("," if operands else "("):
            self.pending.pop()
            operands.append(self.expression(0, depth + 1))
        self.expect(")")
        if len(operands) != (count := FUNCTIONS[function.text].operands):
            refuse(self.text, function, f"it takes {count} argument(s), not {len(operands)}")
        return self.emit(Step(function.text, tuple(operands)))

    def expect(self, symbol: str) -> None:
        if self.symbol != symbol:
            wanted = "an operator such as + or *" + (f", or {symbol!r}" if symbol else "")
            refuse(self.text, self.pending[-1], f"expected {wanted}")
        self.pending.pop()

    def emit(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1
