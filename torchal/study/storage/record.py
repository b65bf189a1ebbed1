"""Everything that was booked and measured, kept in one file that is replaced whole."""

import json
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, model_validator

from torchal.files import write_whole
from torchal.study.sheets.cells import Limit, limit_of
from torchal.study.sheets.numerals import spell
from torchal.study.storage.files import read_bytes

FORMAT = 2
FILE = "record.json"
MAX_RUNS = 100_000
COMPOUND = "compound"
"""The setting that says which of several compounds a run holds."""
CONTROL = "control"
"""The compound of a run that holds none, and so counts for each."""

Settings: TypeAlias = dict[str, float | str]
State: TypeAlias = Literal["pending", "done", "failed", "excluded", "censored", "withdrawn"]


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Result(_Entry):
    """What one row of a sheet said."""

    settings: Settings
    """The settings that were really applied."""
    status: State = "pending"
    """One of pending, done, failed, excluded, censored and withdrawn."""
    value: float | None = None
    """The result, if there is a number."""
    trials: PositiveInt | None = None
    """The tries behind a binomial count."""
    reported: str = ""
    """The words that stood in place of a number, such as "<LOD"."""
    limit: float | None = None
    """The number that a censored result lies beyond, if the sheet gave one."""
    note: str = ""
    """The sheet's note."""
    source: str = ""
    """The name of the file that the result came from."""
    told: str = ""
    """When it came, in UTC."""

    @property
    def censoring(self) -> Limit | None:
        """Which side of which limit it is on, if it is censored and its words say so."""
        said = limit_of(self.reported) if self.status == "censored" else None
        return said and Limit(said.side, self.limit)

    @model_validator(mode="after")
    def _done_has_a_value(self) -> Self:
        if self.status == "done" and self.value is None:
            raise ValueError("a run that is done needs a value")
        return self


class Run(Result):
    """One measurement. Only those whose status is "done" or "censored" are fitted."""

    id: str
    """What ties a row of a sheet to this run."""
    round: int
    """Its round's number, or 0 for imported data."""
    batch: int = 0
    """Which import it came in with, counting from 1."""
    well: str = ""
    """Its place on its round's plate, such as "B7"."""
    planned: Settings | None = None
    """What was suggested, if something else was applied."""
    replaced: tuple[Result, ...] = ()
    """What was recorded before each correction, oldest first."""

    @property
    def occasion(self) -> str:
        """The round or the import that it belongs to, in words."""
        return f"round {self.round}" if self.round else f"import {self.batch}"

    def revised(self, result: Result) -> "Run":
        """This run with a new result. Whatever it held before is kept."""
        planned = self.planned or self.settings
        earlier = Result(**{name: getattr(self, name) for name in Result.model_fields})
        return Run(
            **dict(result),
            id=self.id,
            round=self.round,
            batch=self.batch,
            well=self.well,
            planned=None if planned == result.settings or self.round == 0 else planned,
            replaced=(*self.replaced, earlier) if self.told else self.replaced,
        )


class Round(_Entry):
    number: int
    booked: str
    seed: int
    version: str
    """The versions of torchal and torch that planned it."""
    basis: str
    forecast: str
    plate: Literal[96, 384] | None = None
    """How many wells its plate has."""


class Record(_Entry):
    format: Literal[2]
    rounds: tuple[Round, ...]
    runs: tuple[Run, ...]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len({run.id.casefold() for run in self.runs}) < len(self.runs):
            raise ValueError("two runs have one id")
        if [each.number for each in self.rounds] != list(range(1, len(self.rounds) + 1)):
            raise ValueError("the rounds are not numbered 1, 2, 3 and so on")
        if any(not 0 <= run.round <= len(self.rounds) for run in self.runs):
            raise ValueError("a run belongs to a round that is not listed")
        wells = [(run.round, run.well) for run in self.runs if run.well]
        if len(set(wells)) < len(wells):
            raise ValueError("two runs of a round are in one well")
        return self

    def having(self, *states: State) -> list[Run]:
        return [run for run in self.runs if run.status in states]

    def of_round(self, number: int) -> list[Run]:
        return [run for run in self.runs if run.round == number]

    def of_compound(self, name: str) -> "Record":
        """Its runs, and the controls that were made beside them. With no name, every run."""
        if not name:
            return self
        own = {(run.round, run.batch) for run in self.runs if run.settings[COMPOUND] == name}
        runs = tuple(
            run
            for run in self.runs
            if run.settings[COMPOUND] in (name, CONTROL) and (run.round, run.batch) in own
        )
        return self.model_copy(update={"runs": runs})

    def updated(self, runs: list[Run], *rounds: Round) -> "Record":
        """With `runs` in place of those that have their ids, or else added."""
        merged = {run.id: run for run in (*self.runs, *runs)}
        if len(merged) > MAX_RUNS:
            raise ValueError(f"That makes {len(merged):,} runs, and the limit is {MAX_RUNS:,}.")
        return Record(format=2, rounds=(*self.rounds, *rounds), runs=tuple(merged.values()))


EMPTY = Record(format=2, rounds=(), runs=())


def new_ids(name: str, group: str, count: int) -> list[str]:
    """Ids such as drug-R1-kqtf-01, for a round or an import.

    The letters come from the system and not from the seed, so that neither a study of the same
    name nor a copy of this folder has these ids, and none can take the other's sheet.
    """
    letters = "".join(secrets.choice("bcdfghjkmnpqrstvwxz") for _ in range(4))
    width = max(len(str(count)), 2)
    return [f"{name}-{group}-{letters}-{place:0{width}}" for place in range(1, count + 1)]


def describe(settings: Settings) -> str:
    return ", ".join(f"{name} {spell(value)}" for name, value in settings.items())


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def require_format(found: object, name: str) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise ValueError(
            f"{name} is in format {found}, and this torchal reads up to {FORMAT}; upgrade it."
        )


def load(folder: Path) -> Record:
    if not (folder / FILE).exists():
        if any(folder.glob("round-[0-9]*")):
            raise ValueError(
                f"{folder} has sheets, but {FILE}, which holds its results, is missing; restore "
                "it. To start afresh, copy study.toml to an empty folder."
            )
        return EMPTY
    try:
        content = json.loads(read_bytes(folder / FILE, megabytes=256))
        require_format(content.get("format") if isinstance(content, dict) else None, FILE)
        if isinstance(content, dict) and content.get("format") == 1:
            return _upgraded(Record.model_validate(content | {"format": FORMAT}))
        return Record.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))!r}: {first['msg']}"
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = str(error)
    raise ValueError(
        f"{folder / FILE} is damaged ({cause}) and was left as it is; repair it, or restore a copy."
    )


def _upgraded(record: Record) -> Record:
    """Format 1 kept a limit only as words. The file itself changes with the next `save`."""
    limits = [(run, limit_of(run.reported)) for run in record.runs if run.reported]
    return record.updated([run.model_copy(update={"limit": x.value}) for run, x in limits if x])


def save(folder: Path, record: Record) -> None:
    """Write one line for each round and run, so that the file reads and compares well.

    The caller holds the folder's lock, so any draft that is lying about was left by a kill.
    """
    for draft in folder.glob(f".{FILE}.*.partial"):
        draft.unlink()
    rounds = _lines([each.model_dump(exclude_defaults=True) for each in record.rounds])
    runs = _lines(
        [
            {"id": run.id, "round": run.round, "status": run.status}
            | run.model_dump(exclude_defaults=True)
            for run in record.runs
        ]
    )
    text = f'{{\n"format": {FORMAT},\n"rounds": [{rounds}\n],\n"runs": [{runs}\n]\n}}\n'
    write_whole(folder / FILE, text.encode())


def _lines(entries: list[dict[str, Any]]) -> str:
    return ",".join(f"\n  {json.dumps(entry, ensure_ascii=False)}" for entry in entries)
