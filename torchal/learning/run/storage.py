"""A run as a JSON file. It holds what was asked and told, and nothing that a strategy concluded.

So no strategy needs to be saved, a user's own included. Its memory comes back when the loop is
played again on the same labels.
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
from torchal.learning.loop import Loop, enqueued, recorded
from torchal.learning.strategy import Batch
from torchal.models.model import BoundModel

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

    @staticmethod
    def of(
        batch: Batch, model: BoundModel, budget: int, given: int, checked: int, error: float | None
    ) -> "Saved":
        y, names = batch.data.y[0].cpu().numpy(), model.columns.names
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
            raise ValueError(f"{path} has been changed, and its parts disagree; restore a copy.")
        return saved

    def restore(self, loop: Loop, *, replay: bool) -> Batch:
        """The batch. If `loop` would have asked for other rows, it is given all of these."""
        model = loop.setting.model
        if self.inputs and model.columns.names:
            require_alike("inputs", tuple(self.inputs), model.columns.names)
        empty = loop.begin(self.seed, range(self.replicate, self.replicate + 1))
        asked = _rows(self.asked, empty.data.x, "input shape")
        x, y = _rows(self.x, empty.data.x, "input shape"), _rows(self.y, empty.data.y, "outputs")
        if not (model.likelihood.usable(y).all() and x.isfinite().all()):
            raise ValueError(
                f"The state holds labels that {model.likelihood} rules out; open it with a Trainer "
                "like the one that started it."
            )
        batch = replace(enqueued(empty, asked[:, : self.unplanned]), given=self.unplanned)
        while replay:
            told = slice(batch.labels, batch.asked.shape[1])
            batch = recorded(batch, x[:, told], y[:, told], self.ids[told])
            if told.stop == len(self.asked):
                return batch
            batch = loop.plan(batch)
            replay = _agree(batch.asked, asked[:, : batch.asked.shape[1]])
        return loop.adopt(recorded(enqueued(empty, asked), x, y, self.ids))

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


def _agree(planned: Tensor, saved: Tensor) -> bool:
    """Another machine may round the same plan differently."""
    return planned.shape == saved.shape and torch.allclose(planned, saved, rtol=1e-12, atol=0)
