"""study.toml: what it may say. Reading it runs no code."""

import difflib
import math
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from torchal.study.config.syntax import (
    Aim,
    Factor,
    Mixture,
    Span,
    as_number,
    read_factor,
    read_parameter,
    read_range,
)
from torchal.study.sheets.numerals import spell
from torchal.study.sheets.plates import well_names
from torchal.study.sheets.rows import Layout, spellings
from torchal.study.sheets.text import clean, folded
from torchal.study.storage.record import COMPOUND, CONTROL, Settings, require_format
from torchal.tokens import split_response, transformed_response

FILE = "study.toml"
MAX_ROUND = 2000
MAX_FACTORS = 30
MAX_COMPOUNDS = 200
RESERVED = ("id", "order", "round", "trials", "status", "note")
"""The columns that sheets use for themselves."""


def _name(text: str) -> str:
    if not 0 < len(text) <= 200 or clean(text) != text:
        raise ValueError(f"{text!r:.60} is not a name; use 1 to 200 letters, without stray spaces")
    return text


def slug(text: str) -> str:
    """A name that can begin an id."""
    return re.sub(r"\W+", "-", text).strip("-")[:40] or "study"


def _keyword(value: Any) -> Any:
    return folded(value).strip().replace(" ", "-") if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Name = Annotated[str, AfterValidator(_name)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0)]
Size = Annotated[Finite, Field(ge=0)]
Count = Annotated[int, Field(ge=1, le=10**9)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _knows_every_key(cls, given: Any) -> Any:
        for key in given if isinstance(given, Mapping) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1)
                remedy = f"did you mean {close[0]}?" if close else f"use {list(cls.model_fields)}"
                raise ValueError(f"there is no key {key!r:.60}; {remedy}")
        return given


class ModelSection(_Section):
    curve: Annotated[str | None, BeforeValidator(_keyword)] = None
    formula: str | None = None
    surface: str | None = None
    module: Name | None = None
    response: Name | None = None
    dose: Positive | Name | None = None
    prior_sd: Positive | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if [self.curve, self.formula, self.surface, self.module].count(None) != 3:
            raise ValueError("give exactly one of curve, formula, surface and module")
        if self.response not in (None, _name(self.response_name)):
            raise ValueError(f"response is {self.response!r}, but the formula's left side differs")
        return self

    @property
    def response_name(self) -> str:
        if transformed := transformed_response(self.formula or self.surface or ""):
            return transformed[0]
        return split_response(self.text)[0] or self.response or "response"

    @property
    def transform(self) -> str | None:
        """A left side such as log(y)."""
        transformed = transformed_response(self.formula or self.surface or "")
        return transformed and transformed[1]

    @property
    def text(self) -> str:
        """The formula or the surface, with one name for what it predicts."""
        text = self.formula or self.surface or ""
        found = transformed_response(text)
        return f"`{found[1].replace('`', '')}` ~{found[2]}" if found else text


class LikelihoodSection(_Section):
    family: Annotated[
        Literal["gaussian", "bernoulli", "binomial", "poisson"], BeforeValidator(_keyword)
    ] = "gaussian"
    sd: Positive | None = None
    sd_is_known: bool = False
    power: Annotated[Size | Literal["auto"] | None, BeforeValidator(_keyword)] = None
    floor: Size = 0.0
    lower_limit: Finite | None = None
    upper_limit: Finite | None = None
    trials: Count | None = None
    link: Annotated[Literal["logit", "probit", "cloglog"], BeforeValidator(_keyword)] = "logit"

    @model_validator(mode="after")
    def _suits_the_family(self) -> Self:
        allowed = {
            "gaussian": {"sd", "sd_is_known", "power", "floor", "lower_limit", "upper_limit"},
            "bernoulli": {"link"},
            "binomial": {"link", "trials"},
            "poisson": set(),
        }[self.family]
        if extra := sorted(self.model_fields_set - allowed - {"family"}):
            raise ValueError(f"{extra[0]} does not go with the {self.family} family; remove it")
        if self.family == "binomial" and self.trials is None:
            raise ValueError("the binomial family needs trials, the tries in one run")
        if self.sd_is_known and self.sd is None:
            raise ValueError("sd_is_known needs sd")
        if self.sd_is_known and self.power == "auto":
            raise ValueError("a known sd needs a number as its power")
        low, high = self.lower_limit, self.upper_limit
        if low is not None and high is not None and low >= high:
            raise ValueError(f"lower_limit is {low:g}, which is not below upper_limit")
        return self


class Parameter(_Section):
    guess: Finite | None = None
    range: Annotated[tuple[float, float], PlainValidator(read_range)] | None = None
    fixed: Annotated[Finite, Field(strict=True)] | None = None
    bounds: tuple[float, float] | None = None
    positive: bool = False

    @model_validator(mode="after")
    def _range_is_within_bounds(self) -> Self:
        low, high = self.bounds or (-math.inf, math.inf)
        if self.range and not low <= self.range[0] < self.range[1] <= high:
            raise ValueError(f"its range reaches beyond its bounds, {low:g} to {high:g}; narrow it")
        return self

    @property
    def start(self) -> float | None:
        if self.fixed is not None or self.guess is not None or self.range is None:
            return self.guess if self.fixed is None else self.fixed
        low, high = self.range
        return low * (high / low) ** 0.5 if low * high > 0 else (low + high) / 2


class RoundSection(_Section):
    runs: Annotated[int, Field(ge=1, le=MAX_ROUND)] | None = None
    plate: Literal[96, 384] | None = None
    edges: bool = True
    sd: Size | dict[Name, Size] | None = None
    controls: Annotated[list[dict[str, Finite | str]], BeforeValidator(_listed)] = []
    shared: Annotated[list[str], BeforeValidator(_listed)] = []
    allowed: str | None = None
    mixture: Annotated[Mixture, PlainValidator(Mixture.read)] | None = None

    @property
    def size(self) -> int:
        return self.runs or (len(well_names(self.plate, edges=self.edges)) if self.plate else 16)

    def wells(self, n: int) -> list[str]:
        """Where `n` runs go. Without a plate, the names are empty."""
        wells = well_names(self.plate, edges=self.edges, count=n) if self.plate else [""] * n
        if len(wells) < n:
            raise ValueError(
                f"A round is one plate, which has room for {len(wells)} runs and not {n}; book "
                "the rest as another round, with `more=True`."
            )
        return wells


Aims = Annotated[list[Annotated[Aim, PlainValidator(Aim.read)]], BeforeValidator(_listed)]
Parameters = dict[Name, Annotated[Parameter, BeforeValidator(read_parameter)]]


class Compound(_Section):
    aim: Aims = []
    parameters: Parameters = {}
    retired: bool = False


class GoalSection(_Section):
    aim: Aims = []
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    population: Name | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        self.require_prediction_alone()
        return self

    def require_prediction_alone(self) -> None:
        predictions = [aim for aim in self.aim if aim.is_prediction]
        if predictions and (len(self.aim) > 1 or predictions[0].unit):
            raise ValueError('an aim for prediction stands alone, as in "prediction within 2"')
        if self.population and not predictions:
            raise ValueError('population goes with an aim such as "prediction within 2"')
        if len(self.aim) > 100:
            raise ValueError("there are more aims than the limit of 100")


class Recipe(_Section):
    """All that a fit needs to know."""

    model: ModelSection
    likelihood: LikelihoodSection = LikelihoodSection()
    parameters: Parameters = {}
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @model_validator(mode="after")
    def _curve_gives_the_mean(self) -> Self:
        """Taken for a logit or a log rate, a curve's IC50 would not be where the effect is half."""
        if self.model.curve is not None and (family := self.likelihood.family) != "gaussian":
            example = (
                'log rate, such as "count ~ log(top/(1 + (dose/IC50)^slope))"'
                if family == "poisson"
                else 'logit, such as "killed ~ slope*log(dose/LD50)" at doses above 0'
            )
            raise ValueError(
                f"A named curve is for measurements; for {family} data, give a formula for the "
                + example
            )
        if self.model.transform and (family := self.likelihood.family) != "gaussian":
            raise ValueError(
                f"{family} data are fitted as they are; write {self.model.response_name} in place "
                f"of {self.model.transform}"
            )
        return self


class Config(Recipe):
    format: Annotated[int, Field(ge=1)]
    name: Annotated[str, AfterValidator(slug)]
    settings: Annotated[
        dict[Name, Annotated[Factor, PlainValidator(read_factor)]],
        Field(min_length=1, max_length=MAX_FACTORS),
    ]
    round: RoundSection = RoundSection()
    goal: GoalSection = GoalSection()
    compounds: Annotated[dict[Name, Compound], Field(max_length=MAX_COMPOUNDS)] = {}

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        columns = [
            *self.layout.inputs,
            self.model.response_name,
            *["well"] * bool(self.round.plate),
        ]
        if CONTROL in map(folded, self.compounds):
            raise ValueError(f"[compounds] {CONTROL} is the name of a run without one; rename it")
        if taken := [name for name in columns if name in RESERVED or columns.count(name) > 1]:
            raise ValueError(f"sheets already have a column named {taken[0]!r}; use another name")
        if unknown := [name for name in self.round.shared if name not in self.settings]:
            raise ValueError(f"[round] shared names {unknown[0]!r}, which is not in [settings]")
        if self.model.curve or self.model.formula:  # these take no labels, so 05 is 5
            for name in self.labels:
                self.take_as_numbers(name)
        for name in self.round.mixture.components if self.round.mixture else ():
            if name not in self.settings or name in self.labels:
                raise ValueError(f"[round] mixture names {name!r}, which is not a numeric setting")
        self.controls()
        for name in self.compounds:
            self.part(name)
        return self

    def part(self, name: str) -> "Config":
        """A study of one compound alone. With no name, it is this one."""
        if (own := self.compounds.get(name)) is None:
            return self
        goal = self.goal.model_copy(update={"aim": own.aim or self.goal.aim})
        goal.require_prediction_alone()
        controls = [
            {key: value for key, value in control.items() if key != COMPOUND}
            for control in self.round.controls
            if self._level(COMPOUND, control.get(COMPOUND, CONTROL)) in (name, CONTROL)
        ]
        return self.model_copy(
            update={
                "compounds": {},
                "goal": goal,
                "parameters": self.parameters | own.parameters,
                "round": self.round.model_copy(update={"controls": controls}),
            }
        )

    def take_as_numbers(self, name: str) -> None:
        numbers = [as_number(label) for label in self.labels[name]]
        if None not in numbers:
            self.settings[name] = sorted({number or 0.0 for number in numbers})

    @property
    def labels(self) -> dict[str, list[str]]:
        """The categories of each setting that has them."""
        return {
            name: list(map(str, factor))
            for name, factor in self.settings.items()
            if not isinstance(factor, Span) and factor and isinstance(factor[0], str)
        }

    @property
    def layout(self) -> Layout:
        trials = "trials" if self.likelihood.family == "binomial" else None
        own = {COMPOUND: [*self.compounds, CONTROL]} if self.compounds else {}
        return Layout([*own, *self.settings], own | self.labels, self.model.response_name, trials)

    def extent(self, name: str) -> tuple[float, float] | None:
        """The least and the greatest value of a numeric setting."""
        factor = self.settings.get(name, [])
        if isinstance(factor, Span):
            return factor.low, factor.high
        return None if name in self.labels or not factor else (float(factor[0]), float(factor[-1]))

    def controls(self) -> list[Settings]:
        """One for each control run. It leaves out what the round shares."""
        needed = [name for name in self.layout.inputs if name not in self.round.shared]
        runs: list[Settings] = []
        for control in self.round.controls:
            if self.compounds and COMPOUND not in control:
                if all(map(as_number, control.values())):
                    raise ValueError(
                        f"[round] controls: {control} has no setting of 0, so it may hold a "
                        f'compound; add its name, or {COMPOUND} = "{CONTROL}" if it has none'
                    )
                control = {COMPOUND: CONTROL, **control}
            count = as_number(control.get("runs", 1)) or 0.0
            if set(control) - {"runs"} != set(needed) or count not in range(1, MAX_ROUND + 1):
                raise ValueError(
                    f"[round] controls: {control} is not valid; give {needed}, and a whole "
                    "number of runs"
                )
            runs += [{name: self._level(name, control[name]) for name in needed}] * int(count)
            if len(runs) > MAX_ROUND:
                raise ValueError(f"[round] controls: a round has at most {MAX_ROUND:,} runs")
        return runs

    def _level(self, name: str, value: float | str) -> float | str:
        labels = self.layout.labels
        named = spellings(spell(value), labels.get(name, ()))
        level = named[0] if len(named) == 1 else as_number(value)
        if level is None or level not in labels.get(name, [level]):
            raise ValueError(f"[round] controls: {value!r:.60} is not a possible {name}")
        return level


Schema = TypeVar("Schema", bound=Recipe)


def plain(value: Any) -> Any:
    """Only what TOML has: arrays become lists, and a key whose value is None is dropped."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items() if item is not None}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(plain, value)) if isinstance(value, list | tuple | range) else value


def validated(schema: type[Schema], content: Mapping[str, Any], name: str) -> Schema:
    """Raises one ValueError that lists every fault."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        lines = []
        for fault in error.errors()[:20]:
            section, *keys = [clean(str(part))[:60] for part in fault["loc"]] or [""]
            is_table = keys or isinstance(content.get(section), Mapping)
            place = " ".join([f"[{section}]", *keys[:1]]) if is_table else section
            problem = (
                fault["msg"].removeprefix("Value error, ").replace("Field required", "missing")
            )
            if fault["type"] not in ("value_error", "missing"):
                problem = f"{problem[0].lower()}{problem[1:]} (it is {fault['input']!r:.60})"
            lines.append(": ".join(part for part in (name, place, problem) if part))
        raise ValueError("\n".join(lines)) from None


def parse(text: str) -> Config:
    # Other editors and web pages leave these behind, and none of them can be seen.
    text = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text)).replace("\xa0", " ")
    try:
        content = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{FILE} cannot be read: {error}. Text goes between straight double quotes, numbers "
            "take a decimal point and no unit, and a key is given once."
        ) from None
    require_format(content.get("format"), FILE)
    return validated(Config, content, FILE)
