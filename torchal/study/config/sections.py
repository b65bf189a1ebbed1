"""The sections of study.toml, each checked by itself."""

import difflib
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)

from torchal.study.config.syntax import (
    Aim,
    Mixture,
    read_parameter,
    read_range,
)
from torchal.study.sheets.plates import well_names
from torchal.study.sheets.text import clean, folded
from torchal.tokens import split_response, transformed_response

MAX_ROUND = 2000


def _name(text: str) -> str:
    if not 0 < len(text) <= 200 or clean(text) != text:
        raise ValueError(f"{text!r:.60} is not a name; use 1 to 200 letters, without stray spaces")
    return text


def _keyword(value: Any) -> Any:
    return folded(value).strip().replace(" ", "-") if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Name = Annotated[str, AfterValidator(_name)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0)]
Size = Annotated[Finite, Field(ge=0)]
Count = Annotated[int, Field(ge=1, le=10**9)]


class Section(BaseModel):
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


class ModelSection(Section):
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


class LikelihoodSection(Section):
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


class Parameter(Section):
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


class RoundSection(Section):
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


class Compound(Section):
    aim: Aims = []
    parameters: Parameters = {}
    retired: bool = False


class GoalSection(Section):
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
