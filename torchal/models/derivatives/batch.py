"""Rows that come in several parts, such as tokens and their mask, and calling a module on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from torchal.models.derivatives.torch_compat import register_container

Forward: TypeAlias = Callable[[nn.Module, Any], Any]
"""A user's way to call a module on a batch."""


class Batch:
    """Named arrays with one row each along the first axis. It slices and converts as a tensor does.

    A part that is not numbers, such as text, is a NumPy array of objects. The module gets the parts
    `by_name`, or else in order.
    """

    def __init__(self, parts: Mapping[str, Any], by_name: bool) -> None:
        self.parts, self.by_name = dict(parts), by_name

    def __len__(self) -> int:
        return len(next(iter(self.parts.values())))

    def __getitem__(self, index: Any) -> "Batch":
        on_host = index.cpu().numpy() if isinstance(index, Tensor) else index
        parts = {k: v[index if isinstance(v, Tensor) else on_host] for k, v in self.parts.items()}
        return Batch(parts, self.by_name)

    def __iter__(self) -> Iterator["Batch"]:
        return (self[place] for place in range(len(self)))

    def split(self, size: int) -> list["Batch"]:
        return [self[first : first + size] for first in range(0, len(self), size)]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        parts = {k: function(v) if isinstance(v, Tensor) else v for k, v in self.parts.items()}
        return Batch(parts, self.by_name)

    def to(self, device: torch.device) -> "Batch":
        return self.map(lambda part: part.to(device))

    def unpacked(self) -> Any:
        """As the user gave it: a dict, a tuple, or its only part."""
        parts = {k: v if isinstance(v, Tensor) else v.tolist() for k, v in self.parts.items()}
        values = tuple(parts.values())
        return parts if self.by_name else values if len(values) > 1 else values[0]


register_container(
    Batch,
    lambda batch: (list(batch.parts.values()), (list(batch.parts), batch.by_name)),
    lambda parts, form: Batch(dict(zip(form[0], parts, strict=True)), form[1]),
)

Inputs: TypeAlias = Tensor | Batch


def parts_of(rows: Inputs) -> list[Any]:
    return list(rows.parts.values()) if isinstance(rows, Batch) else [rows]


def tensors_in(rows: Inputs) -> list[Tensor]:
    return [part for part in parts_of(rows) if isinstance(part, Tensor)]


def row_shapes(rows: Inputs) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(part.shape[1:]) for part in tensors_in(rows))


def each_tensor(rows: Inputs, function: Callable[[Tensor], Tensor]) -> Inputs:
    return rows.map(function) if isinstance(rows, Batch) else function(rows)


def join(batches: Sequence[Any]) -> Inputs:
    """Batches of one form and row shape, end to end."""
    first = batches[0]
    if len(batches) == 1:
        return first
    if not isinstance(first, Batch):
        return torch.cat(list(batches))
    joins = {
        k: torch.cat if isinstance(v, Tensor) else np.concatenate for k, v in first.parts.items()
    }
    parts: dict[str, Any] = {k: [batch.parts[k] for batch in batches] for k in joins}
    return Batch({k: joins[k](parts[k]) for k in joins}, first.by_name)


def call(module: nn.Module, rows: Inputs, forward: Forward | None) -> Any:
    """What the module returns. Of a mapping such as a `ModelOutput`, that is the logits."""
    batch = rows.unpacked() if isinstance(rows, Batch) else rows
    if forward is not None:
        outputs = forward(module, batch)
    elif isinstance(batch, dict):
        outputs = module(**batch)
    else:
        outputs = module(*batch) if isinstance(batch, tuple) else module(batch)
    return outputs.get("logits", outputs) if isinstance(outputs, Mapping) else outputs
