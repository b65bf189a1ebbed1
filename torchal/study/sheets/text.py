"""Users' words: tidied, and compared the way a person would."""

import re
import unicodedata
from collections.abc import Collection

_UNIT = re.compile(r" ?[(\[][^()\[\]]*[)\]]$")
_UNPRINTABLE = re.compile(
    r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f-\x9f\u200b\ud800-\udfff\ufeff\ufffe\uffff]"
)


def clean(text: str) -> str:
    """Text on one line, without control characters or stray spaces."""
    if text.isascii() and text.isprintable() and "  " not in text:
        return text.strip()
    return " ".join(_UNPRINTABLE.sub(" ", unicodedata.normalize("NFC", text)).split())


def matches(name: str, texts: Collection[str]) -> list[int]:
    """Where `texts` spell `name`: exactly, or else in any case, or else with a unit after it."""
    wanted = folded(name)
    return (
        [i for i, text in enumerate(texts) if text == name]
        or [i for i, text in enumerate(texts) if folded(text) == wanted]
        or [i for i, text in enumerate(texts) if folded(without_unit(folded(text))) == wanted]
    )


def without_unit(text: str) -> str:
    return _UNIT.sub("", text)


def folded(text: str) -> str:
    """Without what a reader overlooks: letter case and width, underscores, a closing full stop."""
    return unicodedata.normalize("NFKC", text).casefold().replace("_", " ").removesuffix(".")
