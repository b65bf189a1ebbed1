"""Arithmetic typed by a user, parsed into a flat list of steps. No text ever runs as code."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from torchal.models.operations import FUNCTIONS

MAX_CHARACTERS = 10_000
MAX_NESTING = 100

_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<name>`[^`]+`|[^\W\d][\w.]*)"  # a word, or any text between backticks
    r"|(?P<symbol>\*\*|[<>=!]=|\S)"
)
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_PRECEDENCE = dict.fromkeys(_COMPARISONS, 1) | {"+": 2, "-": 2, "*": 3, "/": 3, "**": 5}
_SIGN_PRECEDENCE = 4
_SPELLINGS = {"^": "**", "\N{MINUS SIGN}": "-", "\N{MULTIPLICATION SIGN}": "*"}


class Step(NamedTuple):
    """One node of an expression. Its operands are earlier steps; the last step is the result."""

    operation: str
    """An operator, a function, "negate", "number" or "name"."""
    operands: tuple[int, ...] = ()
    value: float | str = ""


class Token(NamedTuple):
    kind: str
    text: str
    position: int


def require_formula(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"formula={text!r} is not valid; pass text such as 'y ~ a + b*x'.")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"The formula has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}; "
            "write a model this large as an nn.Module."
        )
    return text


def split_response(text: str) -> tuple[str | None, int]:
    """The name before `~` or `=`, if there is one, and where the right side begins."""
    tokens = list(tokenize(require_formula(text), 0))
    for index, token in enumerate(tokens):
        if token.kind == "symbol" and token.text in ("~", "="):
            if index == 0:
                return None, token.position + 1
            if index == 1 and tokens[0].kind == "name":
                return tokens[0].text, token.position + 1
            if token.text == "~":
                raise ValueError(
                    f"The formula's left side, {text[: token.position].strip()[:60]!r}, must be "
                    "one name; put a transformed response in a column of its own, and a name "
                    "with spaces between backticks."
                )
    return None, 0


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


def tokenize(text: str, begin: int) -> Iterator[Token]:
    for match in _TOKEN.finditer(text, begin):
        kind, word = str(match.lastgroup), match.group()
        word = word.strip("`") if kind == "name" else _SPELLINGS.get(word, word)
        yield Token(kind, word, match.start())
    yield Token("symbol", "", len(text))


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
