"""Users' words: tidied, and compared the way a person would."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection

_WORD_LETTERS = 5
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


def slips(counts: Counter[str]) -> dict[str, str]:
    """The labels that are a commoner one mistyped, with that one.

    Case tells labels apart, as in Co and CO, unless a whole word is in another case just once.
    """
    usual: dict[str, str] = {}
    found = {}
    for text, count in counts.most_common():
        meant = usual.setdefault(folded(text), text)
        plain = [unicodedata.normalize("NFKC", each).removesuffix(".") for each in (text, meant)]
        is_stray = count == 1 < counts[meant] and is_word(text) and is_word(meant)
        if text != meant and (is_stray or plain[0] == plain[1]):
            found[text] = meant
    return found


def is_word(text: str) -> bool:
    """Whether its case is a matter of habit. That of a short label, or of AaBbCc, has a meaning."""
    parts = re.findall(r"[^\W\d_]+", text)
    return len(text) >= _WORD_LETTERS and all(p.isupper() or p[1:] == p[1:].lower() for p in parts)


def without_unit(text: str) -> str:
    return _UNIT.sub("", text)


def folded(text: str) -> str:
    """Without what a reader overlooks: letter case and width, underscores, a closing full stop."""
    return unicodedata.normalize("NFKC", text).casefold().replace("_", " ").removesuffix(".")
