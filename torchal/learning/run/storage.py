"""A run as a JSON file. It holds what was asked and told, and nothing that a strategy concluded.

So no strategy needs to be saved, a user's own included. Its memory comes back when the loop is
played again on the same labels. A run on a pool has the pool's indices as its rows.
"""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchal.files import write_whole
from torchal.learning.loop import enqueued, recorded
from torchal.learning.strategy import Batch
from torchal.models.columns import Columns
from torchal.models.likelihoods import Likelihood

_KIND, _FORMAT = "torchal Trainer state", 1


@dataclass(frozen=True)
class Saved:
    """Format 1. Each field is a key of the file."""

    seed: int
    replicate: int
    budget: int
    given: int
    """The first labels, which the budget does not count."""
    unplanned: int
    """The first rows of `asked`, which this run's strategy did not choose."""
    checked: int
    error: float | None
    inputs: list[str] | None
    """The columns' names."""
    asked: list[Any]
    ids: list[int]
    """The row of `asked` that each label answers."""
    x: list[Any]
    y: list[list[float | None]]
    """One number for each output, as the likelihood encodes it; null where missing."""
    pool: dict[str, Any] | None = None
    """Only in a run on a pool: the fields of its `Ledger`."""

    @staticmethod
    def of(
        batch: Batch, columns: Columns, budget: int, given: int, checked: int, error: float | None
    ) -> "Saved":
        y, names = batch.data.y[0].cpu().numpy(), columns.names
        return Saved(
            seed=batch.streams.seed,
            replicate=batch.streams.replicates.start,
            budget=budget,
            given=given,
            unplanned=batch.given,
            checked=checked,
            error=error if error is not None and np.isfinite(error) else None,
            inputs=None if names is None else list(names),
            asked=batch.asked[0].tolist(),
            ids=list(batch.ids),
            x=batch.data.x[0].tolist(),
            y=np.where(np.isnan(y), None, y).tolist(),  # type: ignore[call-overload]
        )

    def write(self, path: str | os.PathLike[str]) -> None:
        content = {"kind": _KIND, "format": _FORMAT} | vars(self)
        if self.pool is None:
            del content["pool"]
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
        write_whole(Path(path), ("{\n" + ",\n".join(lines) + "\n}\n").encode())

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Saved":
        try:
            content = json.loads(Path(path).read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError):
            content = None
        if not isinstance(content, dict) or content.pop("kind", None) != _KIND:
            raise ValueError(
                f"{path} is no saved run, or is cut short; pass what state.save wrote."
            )
        if (version := content.pop("format", None)) != _FORMAT:
            raise ValueError(f"{path} is in format {version}; upgrade torchal to open it.")
        try:
            saved = Saved(**content)
            is_whole = saved._is_whole()
        except TypeError:
            is_whole = False
        if not is_whole:
            raise changed(path)
        return saved

    def restore(self, empty: Batch, likelihood: Likelihood) -> Batch:
        """`empty` with all that was asked and told, and no looks."""
        asked = _rows(self.asked, empty.data.x, "input shape")
        x, y = _rows(self.x, empty.data.x, "input shape"), _rows(self.y, empty.data.y, "outputs")
        if not (likelihood.usable(y).all() and x.isfinite().all()):
            raise ValueError(
                f"The state holds labels that {likelihood} rules out; open it with a Trainer "
                "like the one that started it."
            )
        return replace(recorded(enqueued(empty, asked), x, y, self.ids), given=self.unplanned)

    def _is_whole(self) -> bool:
        counts = self.seed, self.replicate, self.budget, self.given, self.unplanned, self.checked
        return (
            all(isinstance(count, int) and count >= 0 for count in (*counts, *self.ids))
            and len(self.x) == len(self.y) == len(self.ids) == len({*self.ids})
            and max(self.ids, default=-1) < len(self.asked) <= self.given + self.budget
            and self.given <= self.unplanned <= len(self.asked)
            and isinstance(self.error, float | None)
        )


def _rows(values: list[Any], like: Tensor, name: str) -> Tensor:
    rows = torch.from_numpy(np.array(values, dtype=float))[None].to(like) if values else like
    require_alike(name, tuple(rows.shape[2:]), tuple(like.shape[2:]))
    return rows


def require_alike(name: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        raise ValueError(
            f"The state is from a run with {name}={theirs}, but this Trainer has {name}={ours}; "
            "resume it with a Trainer like the one that started it, or use its labels in "
            "fit(model, state.x, state.y)."
        )


def other_kind(*, on_pool: bool) -> ValueError:
    theirs, ours = ("on", "none") if on_pool else ("without", "one")
    return ValueError(
        f"The state is from a run {theirs} a Pool, but this Trainer has {ours}; resume it with a "
        "Trainer like the one that started it."
    )


def changed(name: object) -> ValueError:
    return ValueError(f"{name} has been changed, and its parts disagree; restore a copy.")
