"""The groups of rows in a table, and the parameters that differ between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchal.models import Model
from torchal.study.sheets.table import Table


@dataclass(frozen=True)
class Grouping:
    """Either `by` a column, with some parameters `shared`, or `random`, as in "Subject:ka,V"."""

    by: str | None = None
    shared: Sequence[str] = ()
    reference: str | None = None
    """The group that the others are compared with."""
    random: str | None = None

    def __post_init__(self) -> None:
        if self.by and self.random:
            raise ValueError("A fit has one kind of group; use --by or --random.")
        if (self.shared or self.reference) and not self.by:
            raise ValueError("--share and --reference go with --by COLUMN.")

    @property
    def columns(self) -> list[str]:
        """Rows are in one group if they agree in all of these, as in "block*batch"."""
        return _split([self.by or (self.random or "").partition(":")[0]], "*")

    def applied(self, model: Model) -> Model:
        own = [
            name
            for name, value in model.module.named_parameters()
            if value.requires_grad and name not in model.frozen
        ]
        named = _split(self.shared if self.by else (self.random or "").split(":", 1)[1:], ",")
        if unknown := [name for name in named if name not in own]:
            raise ValueError(
                f"There is no parameter {unknown[0]!r:.60} to estimate; use {', '.join(own[:30])}."
            )
        if self.random:
            return replace(model, random=named or (["Intercept"] if "Intercept" in own else own))
        if self.by and set(named) == set(own):
            raise ValueError("Every parameter is shared; share fewer, or leave --by out.")
        return replace(model, separate=[n for n in own if n not in named]) if self.by else model

    def labels(self, table: Table, rows: Sequence[int]) -> list[str] | None:
        for name in self.columns:
            table.mend_labels(name)
            for row in rows:
                if not table.text(row, name):
                    table.fault(row, name, "it is blank; write which group the row is in")
        if not self.columns:
            return None
        return [", ".join(table.text(row, name) for name in self.columns) for row in rows]


def _split(texts: Sequence[str], mark: str) -> list[str]:
    return [name for text in texts for part in text.split(mark) if (name := part.strip())]
