"""A formula's words, and the name on its left side. Reading them needs no torch."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

MAX_CHARACTERS = 10_000

_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<name>`[^`]+`|[^\W\d][\w.]*)"  # a word, or any text between backticks
    r"|(?P<symbol>\*\*|[<>=!]=|\S)"
)
_SPELLINGS = {"^": "**", "\N{MINUS SIGN}": "-", "\N{MULTIPLICATION SIGN}": "*"}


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


def transformed_response(text: str) -> tuple[str, str, str] | None:
    """For "log(y) ~ x": the name y, the left side and the right. None if the left is one name."""
    tokens = list(tokenize(require_formula(text), 0))
    end = next((i for i, token in enumerate(tokens) if token[:2] == ("symbol", "~")), 0)
    pairs = pairwise(tokens[: end + 1])
    names = {this.text for this, after in pairs if this.kind == "name" and after.text != "("}
    if end < 2:
        return None
    left = text[: tokens[end].position].strip()
    if len(names) != 1:
        raise ValueError(
            f"The formula's left side, {left[:60]!r}, must use one column, as log(y) does; put a "
            "name with spaces between backticks."
        )
    return names.pop(), left, text[tokens[end].position + 1 :]


def tokenize(text: str, begin: int) -> Iterator[Token]:
    for match in _TOKEN.finditer(text, begin):
        kind, word = str(match.lastgroup), match.group()
        word = word.strip("`") if kind == "name" else _SPELLINGS.get(word, word)
        yield Token(kind, word, match.start())
    yield Token("symbol", "", len(text))
