"""study.toml: what it may say. Reading it runs no code."""

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from torchal.study.config.sections import (
    MAX_ROUND,
    Compound,
    GoalSection,
    LikelihoodSection,
    ModelSection,
    Name,
    Parameters,
    RoundSection,
    Section,
)
from torchal.study.config.syntax import (
    Factor,
    Span,
    as_number,
    read_factor,
)
from torchal.study.sheets.numerals import spell
from torchal.study.sheets.rows import Layout, spellings
from torchal.study.sheets.text import clean, folded
from torchal.study.storage.record import COMPOUND, CONTROL, Settings, require_format

FILE = "study.toml"
MAX_FACTORS = 30
MAX_COMPOUNDS = 200
RESERVED = ("id", "order", "round", "trials", "status", "note")
"""The columns that sheets use for themselves."""


def slug(text: str) -> str:
    """A name that can begin an id."""
    return re.sub(r"\W+", "-", text).strip("-")[:40] or "study"


class Recipe(Section):
    """All that a fit needs to know."""

    model: ModelSection
    likelihood: LikelihoodSection = LikelihoodSection()
    parameters: Parameters = Field(default_factory=dict)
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
    compounds: dict[Name, Compound] = Field(default_factory=dict, max_length=MAX_COMPOUNDS)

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
