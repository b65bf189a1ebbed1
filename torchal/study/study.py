"""A campaign's folder, and everything that can be done with it.

Importing torch takes a second, so what needs the model is imported by the methods that use it.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torchal.files import write_whole
from torchal.prose import counted, listed
from torchal.study.config.recorded import require_settings_of
from torchal.study.config.schema import FILE, Config, parse
from torchal.study.config.sections import MAX_ROUND
from torchal.study.planning.booking import (
    Suggestion,
    is_sheet_of,
    map_beside,
    sheet_rows,
    untouched_round,
    write_sheets,
)
from torchal.study.sheets.cells import as_cell
from torchal.study.sheets.formats import sheet_bytes
from torchal.study.sheets.numerals import spell
from torchal.study.sheets.table import Source
from torchal.study.storage import imports, record, tell
from torchal.study.storage.files import as_text, locked, read_bytes, require_unused
from torchal.study.storage.record import Record, Run
from torchal.study.storage.tell import Told

if TYPE_CHECKING:
    from torchal.estimation import Fit
    from torchal.study.output.status import Status
    from torchal.study.planning.belief import Outlook
    from torchal.study.planning.scoring import Score
    from torchal.study.setup.lab import Lab
    from torchal.study.setup.own_code import UserModule

Where = str | os.PathLike[str]


class Study:
    """The study in `folder`. Every call reads its files afresh, and changes all or nothing.

    A study whose model is Python code needs that `module`: an nn.Module, or "file.py:name".
    """

    def __init__(self, folder: Where, *, module: "UserModule" = None) -> None:
        self.folder = Path(folder)
        """Where the study's files are."""
        self._module = module
        self._built: dict[str, Lab] = {}
        self._seen: dict[str, tuple[Record, Outlook]] = {}
        if not (self.folder / FILE).is_file():
            raise ValueError(f"There is no {FILE} in {folder}; `torchal init` makes one.")

    @classmethod
    def create(
        cls, folder: Where, *, data: Source = None, module: "UserModule" = None, **sections: Any
    ) -> Self:
        """Write a commented study.toml, and import earlier `data`.

        The keywords are the file's own: `model`, `likelihood`, `parameters`, `settings`, `round`
        and `goal` take dicts, and `compounds` a dict or a list of names. With no model, it is an
        IC50 study, to be edited.
        """
        from torchal.study.config.template import new_config
        from torchal.study.planning.goal import Goal
        from torchal.study.setup.checks import require_link_scale
        from torchal.study.setup.lab import Lab

        folder = Path(folder)
        if module is not None:
            named = os.fspath(module) if isinstance(module, str | Path) else type(module).__name__
            sections["model"] = {"module": named, **sections.get("model", {})}
        text = new_config(folder.resolve().name, sections)
        lab = Lab(parse(text), module)
        if [] not in lab.config.settings.values():
            for name in lab.config.compounds or [""]:
                part = Lab(lab.config.part(name), module) if name else lab
                Goal(part, folder)
                require_link_scale(part.model, part.candidates, is_new=True)
        earlier = [] if data is None else imports.add(lab, record.EMPTY, data).changed
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            # study.toml goes last, so the same call can be made again after a failure.
            is_left_over = not os.path.lexists(folder / record.FILE) or _holds_only(folder, earlier)
            if os.path.lexists(folder / FILE) or not is_left_over:
                raise ValueError(f"{folder} already holds a study; choose another folder.")
            record.save(folder, record.EMPTY.updated(earlier))
            write_whole(folder / FILE, text.encode())
        return cls(folder, module=module)

    def __repr__(self) -> str:
        return f"Study({str(self.folder)!r})"

    @property
    def runs(self) -> tuple[Run, ...]:
        """Every run, oldest first, with its `id`, `round`, `settings`, `status` and `value`."""
        return record.load(self.folder).runs

    def suggest(
        self,
        n: int | None = None,
        *,
        sheet: Where | None = None,
        xlsx: bool = False,
        more: bool = False,
        replace: bool = False,
    ) -> Suggestion:
        """Book a round of `n` runs, controls included, and write its `sheet`.

        While the latest round has no result, that round is given again. `more` books another
        beside it, and `replace` withdraws it first.
        """
        from torchal.models.arrays import require_count
        from torchal.study.planning.sharing import book

        if n is not None and require_count(n, "n") > MAX_ROUND:
            raise ValueError(f"A round of {n:,} runs is over the limit of {MAX_ROUND:,}.")
        with locked(self.folder):
            config, kept = self._open()
            waiting = untouched_round(kept)
            if replace and (more or not waiting):
                raise ValueError(
                    "`replace=True` needs a latest round without results, and no `more=True`."
                )
            is_new = more or replace or not waiting
            number = len(kept.rounds) + is_new
            path = Path(sheet or self.folder / f"round-{number}.{'xlsx' if xlsx else 'csv'}")
            twin = None if sheet or xlsx else path.with_suffix(".xlsx")
            if not is_new and n not in (None, len(waiting)):
                raise ValueError(
                    f"Round {number} has {counted(len(waiting), 'run')} that await results. Add "
                    f"`more=True` to book {n} beside them, or `replace=True` to withdraw them."
                )
            if is_new or not is_sheet_of(path, waiting):
                require_unused(path)
                # An old map would send the doses to the wrong wells.
                for each in filter(None, (path, twin) if is_new and config.round.plate else ()):
                    require_unused(map_beside(each))
                sheet_bytes(path, [])  # refuses an unknown format before anything is booked
                if replace:
                    kept = kept.updated([_withdrawn(run) for run in waiting])
                if is_new:
                    kept = book(config, self._outlooks(config, kept), kept, n or config.round.size)
                    # The record goes first: a lost sheet is written again by the next call.
                    record.save(self.folder, kept)
            return write_sheets(config.layout, kept, path, twin, is_new)

    def tell(
        self, sheet: Source, *, correct: bool = False, again: bool = False, round: int | None = None
    ) -> Told:
        """Record results by id or by well. Only with `correct` may they differ from earlier ones.

        `again` says that results which equal imported ones are new runs. A plate reader's grid
        needs its `round` if that is not the only one that awaits results.
        """
        return self._change(
            lambda config, kept: tell.tell(
                config,
                kept,
                sheet,
                partial(self._lab, config),
                correct=correct,
                again=again,
                number=round,
            )
        )

    def add(
        self,
        data: Source,
        *,
        where: Mapping[str, Any] | None = None,
        again: bool = False,
        new_only: bool = False,
    ) -> Told:
        """Import runs that were not suggested: all rows, or those with the values in `where`.

        For rows that equal recorded ones, `again` says that they are new runs, and `new_only` that
        they are not.
        """
        chosen = {name: spell(as_cell(value)) for name, value in (where or {}).items()}
        return self._change(
            lambda config, kept: imports.add(
                self._lab(config), kept, data, chosen, again=again, new_only=new_only
            )
        )

    def fit(self, compound: str = "") -> "Fit":
        """The model fitted to the results, or in a study of several, to one `compound`'s."""
        outlook = self._outlook(*self._open(), compound)
        if outlook.fit is None:
            raise ValueError(f"{counted(len(outlook.done), 'result')} cannot be fitted; add more.")
        return outlook.fit

    def status(self) -> "Status":
        """The estimates, whether the goal is met, and how many more runs it needs."""
        from torchal.study.output.status import status_of

        config, kept = self._open()
        return status_of(config, self._outlooks(config, kept), kept)

    def score(self, plan: Source, compound: str = "") -> "Score":
        """Judge a `plan`, one row for each run, beside the round that `suggest` would make.

        In a study of several, it is a plan for one `compound`.
        """
        from torchal.study.planning.scoring import score_plan

        config, kept = self._open()
        own = _part(config, compound).layout.read_settings(plan)
        if len(own) > MAX_ROUND:
            raise ValueError(f"A plan of {len(own):,} runs is over the limit of {MAX_ROUND:,}.")
        # A plan is an alternative to a round that has not begun, not an addition to it.
        kept = kept.updated([_withdrawn(run) for run in untouched_round(kept)])
        return score_plan(self._outlook(config, kept, compound), kept.of_compound(compound), own)

    def export(self, sheet: Where) -> Path:
        """Write every run to a new sheet, which can be edited and told back."""
        (config, kept), path = self._open(), Path(sheet)
        require_unused(path)
        write_whole(path, sheet_bytes(path, sheet_rows(config.layout, kept.runs, by_round=True)))
        return path

    def report(self, page: Where | None = None) -> Path:
        """Write one self-contained HTML page. It replaces an earlier report, but no other file."""
        from torchal.study.output import report

        (config, kept), path = self._open(), Path(page or self.folder / "report.html")
        if not report.is_report(path):
            require_unused(path)
        text = report.page(config, self._outlooks(config, kept), kept, self._text())
        write_whole(path, text.encode())
        return path

    def _change(self, find: Callable[[Config, Record], Told]) -> Told:
        with locked(self.folder):
            config, kept = self._open()
            told = find(config, kept)
            if told.changed:
                record.save(self.folder, kept.updated(told.changed))
        return told

    def _text(self) -> str:
        return as_text(read_bytes(self.folder / FILE, megabytes=1), FILE)

    def _open(self) -> tuple[Config, Record]:
        config, kept = parse(self._text()), record.load(self.folder)
        require_settings_of(config, kept.runs)
        return config, kept

    def _lab(self, config: Config, compound: str = "") -> "Lab":
        from torchal.study.setup.lab import Lab

        # The order of the settings matters to a module, and dicts are equal in any order.
        if compound not in self._built or repr(self._built[compound].config) != repr(config):
            self._built[compound] = Lab(config, self._module)
        return self._built[compound]

    def _outlook(self, config: Config, kept: Record, compound: str) -> "Outlook":
        from torchal.study.planning.belief import Outlook
        from torchal.study.planning.goal import Goal
        from torchal.study.setup.limits import Detection

        lab, last = self._lab(_part(config, compound), compound), self._seen.get(compound)
        # `status` and then `suggest` would otherwise make the same fit twice.
        if last is None or last[0] != kept or last[1].lab is not lab or config.goal.population:
            numbers = [run.value for run in kept.having("done")]
            detection = Detection(config, numbers, [run.censoring for run in kept.runs])
            runs = kept.of_compound(compound).runs
            self._seen[compound] = kept, Outlook(lab, Goal(lab, self.folder), runs, detection)
        return self._seen[compound][1]

    def _outlooks(self, config: Config, kept: Record) -> dict[str, "Outlook"]:
        return {name: self._outlook(config, kept, name) for name in config.compounds or [""]}


def _part(config: Config, compound: str) -> Config:
    if compound not in (config.compounds or [""]):
        known = f"name one of {listed([*config.compounds])}" if config.compounds else "name none"
        raise ValueError(f"`compound=NAME` is {compound!r:.60}; for this study, {known}.")
    return config.part(compound)


def _holds_only(folder: Path, runs: list[Run]) -> bool:
    """Whether the folder's record has these results, and nothing else that could be lost."""
    old, new = (
        [run.model_dump(exclude={"id", "told"}) for run in each]
        for each in (record.load(folder).runs, runs)
    )
    return old == new


def _withdrawn(run: Run) -> Run:
    return run.model_copy(update={"status": "withdrawn"})
