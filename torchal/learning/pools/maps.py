"""Labels for each token or pixel. A row's labels are its *map*, and maps may differ in shape."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchal.learning.pools.pool import BoundPool
from torchal.models.arrays import Array, as_tensor
from torchal.models.derivatives.batch import row_shapes
from torchal.models.model import Model
from torchal.pool.chunking import Runner
from torchal.pool.outputs import Positions
from torchal.pool.reading import read_rows

IGNORED = -100
"""The class of a position that has no label, as in torch's losses. Among floats it is NaN."""


class Maps:
    """A map is held as `train` takes it: int32 classes, or floats laid out as the outputs are."""

    def __init__(self, pool: BoundPool, positions: Positions) -> None:
        self._pool, self._positions = pool, positions

    def read(self, indices: Tensor, y: Array, name: str) -> list[Tensor | None]:
        """A user's labels for these rows. A row with none at any position gives None."""
        answers = [*y] if hasattr(y, "__len__") else []
        if len(answers) != len(indices):
            raise ValueError(
                f"{name} has {len(answers)} entries for {len(indices)} rows; give each row an "
                "array with a label for each token or pixel, or None to skip it."
            )
        maps = []
        rows = self._outputs(self._pool.model, indices)
        for index, answer, row in zip(indices.tolist(), answers, rows, strict=True):
            label = f"{name} for row {index}"
            values = as_tensor(answer, label, "cpu")
            if self._pool.is_classifier:
                values[values == IGNORED] = math.nan
            is_blank = values.isnan().all()
            maps.append(None if is_blank else self._held(self._aligned(values, *row, label), label))
        return maps

    def first_labels(self, maps: Sequence[Tensor]) -> Tensor:
        """(n, 1) or (n, c): what stands for each map where the loop keeps one label a row."""
        flat = (self._channels_last(each).flatten(0, -2) for each in maps)
        width = 1 if self._pool.is_choice else self._pool.output_count
        firsts = [each[~each.isnan().all(1)][:1] for each in flat]
        return torch.cat([torch.empty(0, width, dtype=torch.float64, device="cpu"), *firsts])

    def losses(self, model: Model, indices: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """Each row's share of wrong answers, or its mean squared error, (n,)."""
        losses = []
        for (outputs, _, _), held in zip(self._outputs(model, indices), maps, strict=True):
            y = self._channels_last(held)
            if outputs.shape[:-1] != y.shape[:-1]:  # it answers on a coarser grid than its input's
                mode = "bilinear" if y.ndim == 3 else "nearest"
                grid = functional.interpolate(outputs.movedim(-1, 0)[None], y.shape[:-1], mode=mode)
                outputs = grid[0].movedim(0, -1)
            if self._pool.is_choice:
                loss = (outputs.argmax(-1, keepdim=True) - y).abs().clamp(max=1)
            elif self._pool.is_classifier:
                loss = ((model.likelihood.mean(outputs) > 0.5).double() - y).abs()
            else:
                loss = (model.likelihood.mean(outputs) - y).square()
            losses.append((loss + 0 * outputs[..., :1])[~y.isnan()].mean())
        return torch.stack(losses)

    def _outputs(self, model: Model, indices: Tensor) -> Iterator[tuple[Tensor, Tensor, Any]]:
        """Each row's outputs, (..., c), which of its positions are real, and its inputs' shapes."""
        rows = read_rows(self._pool.take(indices), "pool", model)
        if rows.count:
            run = Runner(model, rows)
            for row in rows.singly():
                outputs = run(row := row.to(model.device))
                is_real = self._positions.read(outputs, row)[1].cpu()
                outputs = outputs.movedim(self._positions.axis, -1)[0].double().cpu()
                yield outputs, is_real.view(outputs.shape[:-1]), row_shapes(row)

    def _aligned(
        self, values: Tensor, outputs: Tensor, is_real: Tensor, inputs: Any, name: str
    ) -> Tensor:
        """The labels with their channels last, and none on padding."""
        given, axes = tuple(values.shape), is_real.ndim
        width = 1 if self._pool.is_choice else outputs.shape[-1]
        values = self._channels_last(values) if values.ndim > axes else values[..., None]
        grid = values.shape[:-1]
        if values.shape[axes:] == (width,):
            if grid == is_real.shape:
                return values.where(is_real[..., None], math.nan)
            if grid == (int(is_real.sum()),):
                spread = values.new_full((len(is_real), width), math.nan)
                return spread.index_put_((is_real,), values)
            if axes > 1 and any(grid == shape[-axes:] for shape in inputs):
                return values
        padding = "" if is_real.all() else f", of which {int(is_real.sum())} are not padding"
        raise ValueError(
            f"{name} has shape {given}, but that row has {tuple(is_real.shape)} positions"
            f"{padding}; give {width} label(s) for each token or pixel, not each word, with "
            f"{IGNORED} or NaN where there is none."
        )

    def _held(self, values: Tensor, name: str) -> Tensor | None:
        known, count = values[~values.isnan().all(-1)], self._pool.output_count
        if len(known) == 0:
            return None
        if not self._pool.is_choice:
            self._pool.model.likelihood.encode(known, name, (len(known), count))
            return values.movedim(-1, self._channel_axis)
        if len(strays := known[~torch.isin(known, torch.arange(count, device="cpu"))]):
            raise ValueError(
                f"{name} holds {strays[0]:g}; give classes from 0 to {count - 1}, and {IGNORED} "
                "where a position has no label."
            )
        return values[..., 0].nan_to_num(IGNORED).int()

    def _channels_last(self, held: Tensor) -> Tensor:
        if held.is_floating_point():
            return held.movedim(self._channel_axis, -1)
        return held.double().where(held != IGNORED, math.nan)[..., None]

    @property
    def _channel_axis(self) -> int:
        return min(self._positions.axis, 0)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """(n, ...): maps or outputs, padded at their ends to one shape."""
    if not parts:
        return torch.empty(0, device="cpu")
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    fill = math.nan if parts[0].is_floating_point() else IGNORED
    dtype = torch.promote_types(parts[0].dtype, torch.long)
    whole = parts[0].new_full((len(parts), *shape), fill, dtype=dtype)
    for row, part in zip(whole, parts, strict=True):
        row[tuple(map(slice, part.shape))] = part
    return whole


def as_runs(held: Tensor) -> dict[str, list[Any]]:
    """For a file: a map's shape, and its runs of equal values, which in an image are long."""
    values, lengths = held.flatten().unique_consecutive(return_counts=True)
    plain = [None if math.isnan(value) else value for value in values.tolist()]
    return {"shape": list(held.shape), "values": plain, "lengths": lengths.tolist()}


def from_runs(runs: dict[str, list[Any]], is_choice: bool) -> Tensor:
    plain = as_tensor(runs["values"], "values", "cpu").numpy().repeat(runs["lengths"])
    values = torch.from_numpy(plain.reshape(runs["shape"]))
    return values.int() if is_choice else values
