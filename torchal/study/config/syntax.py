"""The short phrases of study.toml and the command line, such as "20 to 40 in steps of 5"."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, TypeAlias

from torchal.study.sheets.numerals import are_codes, brief, spell
from torchal.study.sheets.text import clean

MAX_LEVELS = 10_000

_MEANINGLESS_FOLD = 1000
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_RANGE = re.compile(
    rf"({_NUMBER}) to ({_NUMBER})(?: in steps of ({_NUMBER})| in ({_NUMBER})[- ]fold steps)?", re.I
)
_AIM = re.compile(rf"(.+) within ({_NUMBER})([- ]?fold| ?%)?", re.I)
_FORMS = '"0 to 10", "20 to 40 in steps of 5" or "100 to 0.01 in 2-fold steps"'


@dataclass(frozen=True)
class Span:
    """A setting that can be made anywhere from `low` to `high`."""

    low: float
    high: float


Factor: TypeAlias = Span | list[float] | list[str]


def as_number(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    text = str(value).strip()
    is_finite = len(text) < 400 and re.fullmatch(_NUMBER, text, re.I) and math.isfinite(float(text))
    return float(text) if is_finite else None


def with_numbers(typed: Mapping[str, str]) -> dict[str, float | str]:
    return {key: text if (x := as_number(text)) is None else x for key, text in typed.items()}


def _as_range(value: Any) -> tuple[float, float] | None:
    """From "0.01 to 50" or [0.01, 50]."""
    ends = value.lower().split(" to ") if isinstance(value, str) else value
    numbers = [as_number(end) for end in ends] if isinstance(ends, list | tuple) else []
    low, high = numbers if len(numbers) == 2 else (None, None)
    return None if low is None or high is None or not low < high else (low, high)


def read_range(value: Any) -> tuple[float, float]:
    if (ends := _as_range(value)) is None:
        raise ValueError(f'{value!r:.60} is not a range; write one such as "0.01 to 50"')
    return ends


def read_parameter(value: Any) -> Any:
    """A bare guess or range, as the table that it is short for."""
    if isinstance(value, Mapping):
        return value
    if (number := as_number(value)) is not None:
        return {"guess": number}
    if _as_range(value) is None:
        raise ValueError(
            f'{value!r:.60} is not valid; give a guess, or a range such as "0.01 to 50"'
        )
    return {"range": value}


def parameter_section(
    guesses: Mapping[str, str], fixed: Mapping[str, str], positive: Iterable[str]
) -> dict[str, Any]:
    """[parameters], from the command line's three ways to speak of one."""
    section: dict[str, Any] = with_numbers(guesses)
    section |= {name: {"fixed": value} for name, value in with_numbers(fixed).items()}
    for name in positive:
        section[name] = read_parameter(section.get(name, {})) | {"positive": True}
    return section


def read_factor(value: Any) -> Factor:
    """A range, or a list of numbers, series or labels. In one text, commas part the items."""
    items = _split(value) if isinstance(value, str) else value
    if isinstance(value, str) and re.fullmatch(
        rf"{_NUMBER} ?[-:\N{{EN DASH}}] ?{_NUMBER}", clean(value)[:400]
    ):
        raise ValueError(f"{value!r:.60} cannot be read; write it like {_FORMS}")
    items = items if isinstance(items, list | tuple) else [items]
    parts = [_item(item) for item in items]
    if len(parts) == 1 and isinstance(parts[0], Span):
        return parts[0]
    if any(isinstance(part, Span) for part in parts):
        raise ValueError("a range that is one of several items needs steps, as in " + _FORMS)
    levels = list(dict.fromkeys(x for part in parts if isinstance(part, list) for x in part))
    _require_few(len(levels))
    typed = {clean(x) for x in items if isinstance(x, str) and as_number(x) is not None}
    if not are_codes(typed) and not any(isinstance(x, str) for x in levels):
        return sorted(levels)
    texts = (
        [clean(item)] if isinstance(item, str) and clean(item) in typed else part
        for item, part in zip(items, parts, strict=True)
    )
    return list(dict.fromkeys(spell(x) for part in texts if isinstance(part, list) for x in part))


def _split(text: str) -> list[str]:
    """A bare 1,2,4 is a list, but "0, 1,000" and "0,5 to 10" have a comma within a number."""
    items = text.strip().split(",")
    is_bare = len(set(items)) == len(items) and not re.search(r" |,0\d", text.strip())
    if re.search(r"\d,\d", text) and not is_bare:
        raise ValueError(
            f"the commas in {text!r:.60} are unclear; write 0.5 and 1000, with no comma, and put "
            "a space after each comma that parts two items"
        )
    return items


def _item(item: Any) -> Span | list[Any]:
    if (number := as_number(item)) is not None:
        return [number]
    if not isinstance(item, str) or not (text := clean(item)) or len(text) > 200:
        raise ValueError(f"{item!r:.60} is not a number, a series or a label of up to 200 letters")
    if not (match := _RANGE.fullmatch(text)):
        if re.match(rf"{_NUMBER}( to |\.\.)", text, re.I):
            raise ValueError(f"{text!r} cannot be read; write it like {_FORMS}")
        return [text]
    first, last = float(match[1]), float(match[2])
    low, high = sorted((first, last))
    if low == high or not math.isfinite(high - low):
        raise ValueError(f"{text!r} needs two different, finite ends")
    if match[3]:
        if not 0 < (step := float(match[3])) < math.inf:
            raise ValueError(f"{text!r} needs a step above 0")
        _require_few((high - low) / step)
        step = math.copysign(step, last - first)
        start, end, stride = (Decimal(repr(x)) for x in (first, last, step))  # 3 x 0.1 is 0.3
        return [float(start + k * stride) for k in range(int((end - start) / stride) + 1)]
    if not match[4]:
        return Span(low, high)
    if low <= 0 or not 1 < (fold := float(match[4])) < math.inf:
        raise ValueError(f"{text!r} needs ends above 0 and a fold above 1; list 0 beside it")
    # The slack lets "100 to 0.049" reach 0.048828125.
    _require_few(steps := (math.log(high) - math.log(low) + 0.01) / math.log(fold))
    sign = 1 if last > first else -1
    return [float(f"{first * fold ** (sign * k):.12g}") for k in range(int(steps) + 1)]


def _require_few(levels: float) -> None:
    if levels > MAX_LEVELS:
        raise ValueError(f"that is more than the limit of {MAX_LEVELS:,} levels; give a range")


@dataclass(frozen=True)
class Mixture:
    """Settings that add up to a total, as in "oil + wax + water = 100"."""

    components: tuple[str, ...]
    total: float

    @classmethod
    def read(cls, text: Any) -> "Mixture":
        left, equals, right = text.partition("=") if isinstance(text, str) else ("", "", "")
        names = tuple(clean(name).strip("`") for name in re.split(r"[+,]", left))
        total = as_number(right.strip(" %")) if equals else 1.0
        if not 2 <= len(set(names)) == len(names) or not all(names) or not total or total < 0:
            raise ValueError(
                f'{text!r:.60} cannot be read; write it like "oil + wax + water = 100"'
            )
        return cls(names, total)

    def __str__(self) -> str:
        return f"{' + '.join(self.components)} = {spell(self.total)}"


@dataclass(frozen=True)
class Aim:
    """How narrow a confidence interval should become, such as "IC50 within 1.15-fold"."""

    target: str
    within: float
    unit: Literal["-fold", "%", ""]

    @classmethod
    def read(cls, text: Any) -> "Aim":
        match = _AIM.fullmatch(clean(text)) if isinstance(text, str) and len(text) < 1000 else None
        suffix = (match[3] or "").strip() if match else ""
        unit: Literal["-fold", "%", ""] = "%" if suffix == "%" else "-fold" if suffix else ""
        if not match or not (1 if unit == "-fold" else 0) < float(match[2]) < math.inf:
            raise ValueError(
                f'{text!r:.60} cannot be read; write it like "IC50 within 1.15-fold", '
                '"K within 10%", "Vm within 5" or "prediction within 2"'
            )
        return cls(match[1], float(match[2]), unit)

    @property
    def is_prediction(self) -> bool:
        return self.target.lower() in ("prediction", "predictions")

    @property
    def margin(self) -> float:
        """The widest half-interval allowed: in the target's units, as a share, or in logs."""
        return {"-fold": math.log(self.within), "%": self.within / 100, "": self.within}[self.unit]

    def in_units(self, margin: float) -> float:
        if self.unit == "-fold":
            return math.exp(margin) if margin < 700 else math.inf
        return 100 * margin if self.unit else margin

    def margin_of(self, estimate: float, low: float, high: float) -> float:
        """How far the further limit is, on the scale of `margin`."""
        if math.isnan(estimate + high - low) or (self.unit and not estimate):
            return math.inf
        if self.unit == "-fold":
            folds = low / estimate, high / estimate
            return max(abs(math.log(fold)) if fold > 0 else math.inf for fold in folds)
        return max(high - estimate, estimate - low) / (abs(estimate) if self.unit else 1)

    def is_determined(self, margin: float) -> bool:
        return margin < (math.log(_MEANINGLESS_FOLD) if self.unit == "-fold" else math.inf)

    def wording(self, margin: float) -> str:
        if not self.is_determined(margin):
            return "not determined"
        within = self.in_units(margin)
        digits = 4 if self.unit == "-fold" and within < 1.3 else 3
        return f"within {brief(within, digits)}{self.unit}"

    def __str__(self) -> str:
        return f"{self.target} within {self.within:g}{self.unit}"
