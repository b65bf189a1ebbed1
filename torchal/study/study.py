"""A campaign's folder, and everything that can be done with it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from torchal.estimation import Fit
from torchal.models.data import require_count
from torchal.study import config, importing, record, report, telling
from torchal.study.booking import Suggestion, book, is_sheet_of, sheet_rows, untouched_round
from torchal.study.files import decodings, locked, read_bytes, require_unused, write_whole
from torchal.study.goal import Goal
from torchal.study.lab import Lab
from torchal.study.outlook import Outlook
from torchal.study.own_code import UserModule
from torchal.study.record import Record, Run
from torchal.study.scoring import Score, score_plan
from torchal.study.sheets import sheet_bytes
from torchal.study.status import Status, status_of
from torchal.study.tables import Source
from torchal.study.telling import Told
from torchal.study.templating import new_config
from torchal.study.text import counted

Where = str | os.PathLike[str]


class Study:
    """The study in `folder`. Every call reads its files afresh, and changes all or nothing.

    A study whose model is Python code needs that `module`: an nn.Module, or "file.py:name".
    """

    def __init__(self, folder: Where, *, module: UserModule = None) -> None:
        self.folder, self._module = Path(folder), module
        self._parsed: tuple[str, Lab] | None = None
        if not (self.folder / config.FILE).is_file():
            raise ValueError(f"There is no {config.FILE} in {folder}; `torchal init` makes one.")

    @classmethod
    def create(
        cls, folder: Where, *, data: Source = None, module: UserModule = None, **sections: Any
    ) -> Self:
        """Write a commented study.toml, and import earlier `data`.

        The keywords are the file's own: `model`, `likelihood`, `parameters`, `settings`, `round`
        and `goal` take dicts. With no model, it is an IC50 study, to be edited.
        """
        folder = Path(folder)
        if module is not None:
            named = os.fspath(module) if isinstance(module, str | Path) else type(module).__name__
            sections["model"] = {"module": named, **sections.get("model", {})}
        text = new_config(folder.resolve().name, sections)
        lab = Lab(config.parse(text), module)
        if [] not in lab.config.settings.values():
            Goal(lab, folder)
        earlier = (
            [] if data is None else importing.add(lab, record.EMPTY, data, again=False).changed
        )
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            for name in (config.FILE, record.FILE):
                if os.path.lexists(folder / name):
                    raise ValueError(f"{folder} already holds a study; choose another folder.")
            write_whole(folder / config.FILE, text.encode())
            record.save(folder, record.EMPTY.updated(earlier))
        return cls(folder, module=module)

    def __repr__(self) -> str:
        return f"Study({str(self.folder)!r})"

    @property
    def runs(self) -> tuple[Run, ...]:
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
        if n is not None and require_count(n, "n") > config.MAX_ROUND:
            raise ValueError(f"A round of {n:,} runs is over the limit of {config.MAX_ROUND:,}.")
        with locked(self.folder):
            lab, kept = self._open()
            waiting = untouched_round(kept)
            if replace and (more or not waiting):
                raise ValueError("--replace needs a latest round without results, and no --more.")
            is_new = more or replace or not waiting
            number = len(kept.rounds) + is_new
            path = Path(sheet or self.folder / f"round-{number}.{'xlsx' if xlsx else 'csv'}")
            if not is_new and n not in (None, len(waiting)):
                raise ValueError(
                    f"Round {number} has {counted(len(waiting), 'run')} that await results. Add "
                    f"--more to book {n} beside them, or --replace to withdraw them."
                )
            if is_new or not is_sheet_of(path, waiting):
                require_unused(path)
                sheet_bytes(path, [])  # refuses an unknown format before anything is booked
                if replace:
                    kept = kept.updated([_withdrawn(run) for run in waiting])
                if is_new:
                    kept = book(self._outlook(lab, kept), kept, n or lab.config.round.runs)
                    # The record goes first: a lost sheet is written again by the next call.
                    record.save(self.folder, kept)
                write_whole(path, sheet_bytes(path, sheet_rows(lab, kept.of_round(number))))
        return Suggestion(kept.rounds[-1], kept.of_round(number), path, is_new)

    def tell(self, sheet: Source, *, correct: bool = False) -> Told:
        """Record results by their ids. Only with `correct` may they differ from earlier ones."""
        return self._change(lambda lab, kept: telling.tell(lab, kept, sheet, correct=correct))

    def add(self, data: Source, *, again: bool = False) -> Told:
        """Import runs that were not suggested. Only with `again` do the same rows come in twice."""
        return self._change(lambda lab, kept: importing.add(lab, kept, data, again=again))

    def fit(self) -> Fit:
        outlook = self._outlook(*self._open())
        if outlook.fit is None:
            raise ValueError(f"{counted(len(outlook.done), 'result')} cannot be fitted; add more.")
        return outlook.fit

    def status(self) -> Status:
        lab, kept = self._open()
        return status_of(self._outlook(lab, kept), kept)

    def score(self, plan: Source) -> Score:
        """Judge a `plan`, one row for each run, beside the round that `suggest` would make."""
        lab, kept = self._open()
        own = lab.layout.read_settings(plan)
        if len(own) > config.MAX_ROUND:
            raise ValueError(
                f"A plan of {len(own):,} runs is over the limit of {config.MAX_ROUND:,}."
            )
        # A plan is an alternative to a round that has not begun, not an addition to it.
        kept = kept.updated([_withdrawn(run) for run in untouched_round(kept)])
        return score_plan(self._outlook(lab, kept), kept, own)

    def export(self, sheet: Where) -> Path:
        """Write every run to a new sheet, which can be edited and told back."""
        (lab, kept), path = self._open(), Path(sheet)
        require_unused(path)
        write_whole(path, sheet_bytes(path, sheet_rows(lab, kept.runs, by_round=True)))
        return path

    def report(self, page: Where | None = None) -> Path:
        """Write one self-contained HTML page. It replaces an earlier report, but no other file."""
        (lab, kept), path = self._open(), Path(page or self.folder / "report.html")
        if not report.is_report(path):
            require_unused(path)
        write_whole(path, report.page(self._outlook(lab, kept), kept, self._text()).encode())
        return path

    def _change(self, find: Callable[[Lab, Record], Told]) -> Told:
        with locked(self.folder):
            lab, kept = self._open()
            told = find(lab, kept)
            if told.changed:
                record.save(self.folder, kept.updated(told.changed))
        return told

    def _text(self) -> str:
        return next(decodings(read_bytes(self.folder / config.FILE, megabytes=1), config.FILE))

    def _open(self) -> tuple[Lab, Record]:
        text = self._text()
        if self._parsed is None or self._parsed[0] != text:
            self._parsed = text, Lab(config.parse(text), self._module)
        lab, kept = self._parsed[1], record.load(self.folder)
        lab.require_settings_of(kept.runs)
        return lab, kept

    def _outlook(self, lab: Lab, kept: Record) -> Outlook:
        return Outlook(lab, Goal(lab, self.folder), kept.runs)


def _withdrawn(run: Run) -> Run:
    return run.model_copy(update={"status": "withdrawn"})
