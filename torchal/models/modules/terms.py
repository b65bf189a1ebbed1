"""Wilkinson's notation, such as "(a + b + kind)**2 + I(a**2)", as the columns of a model matrix.

formulaic expands the terms and decides which factors drop a level. It would run a factor as Python,
so it sees none of the user's words: each factor is cut out, parsed here and given a stand-in name.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchal.models.modules.parser import MAX_NESTING, Step, names, parse, refuse
from torchal.tokens import Token, tokenize

MAX_COLUMNS = 2_000
MAX_PRODUCTS = 20_000
"""Products formed while expanding, with repeats: (a + b + c)**2 forms 9."""
MAX_CROSSED = 6
"""Categorical factors in one term. Coding each further one takes ten times as long."""

_COLUMN_PART = re.compile(r"f(\d+)(?:\[(T\.)?(\d+)\])?")


class Factor(NamedTuple):
    label: str
    steps: tuple[Step, ...]


class Part(NamedTuple):
    """A column is a product of these: a factor's value, or whether it is at a level."""

    factor: int
    level: int | None


def model_columns(
    text: str, begin: int, levels: Mapping[str, tuple[Any, ...]]
) -> tuple[list[Factor], dict[str, tuple[Part, ...]]]:
    """The factors of `text[begin:]` in order of appearance, and the columns by name."""
    import formulaic  # slow to import, as is pandas
    import pandas as pd

    skeleton, factors = _cut_out_factors(text, begin, levels)
    labels = [levels.get(names(factor.steps)[0], ()) for factor in factors]
    try:
        tree = formulaic.parser.DefaultFormulaParser().get_ast(skeleton)
        require_small(_products(tree), MAX_PRODUCTS, "products of terms")
        terms = formulaic.Formula(skeleton)
    except (formulaic.errors.FormulaicError, TypeError) as error:
        raise ValueError(
            f"The terms {text[begin:].strip()[:80]!r} cannot be read; join names with +, -, * and "
            ":, as in 'a + b + a:b + I(a**2)'."
        ) from error
    widths = {f"f{number}": len(found) for number, found in enumerate(labels)}
    cells = sum(math.prod(widths.get(f.expr) or 1 for f in term.factors) for term in terms)
    require_small(cells, MAX_COLUMNS, "columns")
    crossed = (sum(bool(widths.get(f.expr)) for f in term.factors) for term in terms)
    require_small(max(crossed, default=0), MAX_CROSSED, "categorical factors in a term")
    example = {
        name: pd.Categorical([0], categories=range(width)) if width else [0.0]
        for name, width in widths.items()
    }
    columns = {}
    for column in terms.get_model_matrix(pd.DataFrame(example), context={}).columns:
        found = [
            (int(f), mark, int(k) if k else None) for f, mark, k in _COLUMN_PART.findall(column)
        ]
        name = ":".join(
            factors[f].label + ("" if k is None else f"[{mark}{labels[f][k]}]")
            for f, mark, k in found
        )
        if (name := name or "Intercept") in columns:
            raise ValueError(f"Two terms are both named {name!r}; rename that input.")
        columns[name] = tuple(Part(f, k) for f, _, k in found)
    return factors, columns


def require_small(count: float, limit: int, things: str) -> None:
    if count > limit:
        raise ValueError(
            f"The formula expands to more than the limit of {limit:,} {things}; use fewer inputs, "
            "levels or interactions."
        )


def _cut_out_factors(text: str, begin: int, levels: Mapping[str, Any]) -> tuple[str, list[Factor]]:
    """The formula in stand-in names, operators and small whole numbers only, and its factors."""
    tokens = list(tokenize(text, begin))
    skeleton: list[str] = []
    numbers: dict[tuple[Step, ...], tuple[int, Factor]] = {}
    index = depth = 0
    while index < len(tokens) - 1:
        token, stop = tokens[index], index + 1
        if token.kind == "name":
            stop = _factor_end(tokens, index)
            factor = _factor(text, tokens[index:stop], tokens[stop].position, levels)
            skeleton.append(f"f{numbers.setdefault(factor.steps, (len(numbers), factor))[0]}")
        elif token.kind == "number":
            exponent = skeleton[-2:] == [")", "**"] and re.fullmatch("[1-9][0-9]?", token.text)
            intercept = depth == 0 and token.text in ("0", "1") and tokens[stop].text in "+-"
            if not (exponent or (intercept and skeleton[-1:] in ([], ["+"], ["-"]))):
                refuse(text, token, "put arithmetic inside I(), as in I((x - 1)**2)")
            skeleton.append(token.text)
        elif token.text in ("+", "-", "*", ":", "(", ")") or (
            token.text == "**" and tokens[stop].kind == "number"
        ):
            depth += (token.text == "(") - (token.text == ")")
            if depth > MAX_NESTING:
                refuse(text, token, f"it is nested more than {MAX_NESTING} deep")
            skeleton.append(token.text)
        else:
            refuse(text, token, "join terms with +, -, * and :, and put arithmetic inside I()")
        index = stop
    if not numbers:
        raise ValueError(f"The formula {text!r} has no input; add a term.")
    return " ".join(skeleton), [factor for _, factor in numbers.values()]


def _factor_end(tokens: list[Token], first: int) -> int:
    """Where a name or a call ends, with any power of it. In x**2, nobody means x."""
    stop = first + 1
    if tokens[stop][:2] == ("symbol", "("):
        depth = 0
        for stop, token in enumerate(tokens[first + 1 : -1], start=first + 2):  # noqa: B007
            depth += (token[:2] == ("symbol", "(")) - (token[:2] == ("symbol", ")"))
            if depth == 0:
                break
    return stop + 2 if tokens[stop].text == "**" and tokens[stop + 1].kind == "number" else stop


def _factor(text: str, tokens: list[Token], end: int, levels: Mapping[str, Any]) -> Factor:
    head = tokens[0]
    wrapper = head.text if len(tokens) > 1 and tokens[1].text == "(" else None
    steps = parse(text[:end], tokens[1].position if wrapper in ("I", "C") else head.position)
    used = [name for name in names(steps) if name != "pi"]
    if not used:
        refuse(text, head, "a term must use an input")
    if wrapper == "C" and used[0] not in levels:
        refuse(text, head, f"list the categories in levels={{{used[0]!r}: [...]}}")
    if len(steps) > 1 and any(name in levels for name in used):
        refuse(text, head, "a categorical input takes no arithmetic")
    return Factor(used[0] if len(steps) == 1 else "".join(t.text for t in tokens), steps)


def _products(tree: Any) -> int:
    """A bound on the work of expanding formulaic's syntax tree, found without expanding it."""
    nodes = [tree]
    for node in nodes:
        nodes.extend(getattr(node, "args", ()))
    sizes: dict[int, int] = {}
    for node in reversed(nodes):
        parts = [sizes[id(part)] for part in getattr(node, "args", ())]
        symbol = node.operator.symbol if parts else ""
        size = math.prod(parts) if symbol == ":" else sum(parts) or 1
        if symbol == "*":
            size += math.prod(parts)
        elif symbol == "**":
            size = parts[0] ** int(node.args[1].token)
        sizes[id(node)] = min(size, MAX_PRODUCTS + 1)
    return sizes[id(tree)]
