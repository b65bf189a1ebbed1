"""Run a module over rows, in chunks that suit their shape."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchal.errors import ModuleError
from torchal.models.arrays import require_row_shape
from torchal.models.derivatives.batch import Inputs, row_shapes
from torchal.models.derivatives.probe import trial
from torchal.models.derivatives.snapshot import Snapshot, recording
from torchal.models.derivatives.torch_compat import raise_if_out_of_memory
from torchal.models.model import Model, require_model
from torchal.numerics.chunks import tile_size
from torchal.pool.layers import Taps
from torchal.pool.reading import named_by, read_rows
from torchal.pool.rows import Rows

_Result = TypeVar("_Result")


class Chunker:
    """`rows_for` sizes a chunk of rows like these. `prepare` tries a new shape of one tensor."""

    def __init__(
        self,
        pool: Rows,
        device: torch.device,
        rows_for: Callable[[Inputs], int],
        prepare: Callable[[Inputs], object],
    ) -> None:
        self._probe, self._device = pool.probe.to(device), device
        self._rows_for, self._prepare = rows_for, prepare
        self._sizes: dict[object, int] = {}

    def map(
        self, compute: Callable[[Inputs], _Result], rows: Rows
    ) -> Iterator[tuple[int, _Result]]:
        """Each chunk's first position and its result. A failure names the rows."""
        for first, batch in rows.chunks(self._size_for(self._probe, "pool"), self._device):
            with _naming(rows, first, len(batch)):
                size = self._size_for(batch, rows.name)
            # Longer sequences than the pool's first must go fewer at a time.
            for chunk in batch.split(size):
                with _naming(rows, first, len(chunk)):
                    result = compute(chunk)
                yield first, result
                first += len(chunk)

    def _size_for(self, rows: Inputs, name: str) -> int:
        """Any shape is fine if the module takes it."""
        shapes, usual = row_shapes(rows), row_shapes(self._probe)
        if shapes not in self._sizes:
            if shapes != usual and isinstance(rows, Tensor):
                try:
                    self._prepare(rows[:2])
                except ModuleError:
                    require_row_shape(shapes[0], name, usual[0], "the pool's first row")
            self._sizes[shapes] = min(max(self._rows_for(rows), 1), 2**16)
        return self._sizes[shapes]


class Runner:
    """A model's eval-mode copy in its own dtype, for plain forward passes over rows like `pool`."""

    def __init__(self, model: Model, pool: Rows) -> None:
        with trial():
            rows = pool.probe.to(model.device)
            self.snapshot = Snapshot(model.module, rows, model.frozen, model.forward, precise=False)
        self._device = model.device
        self.chunker = Chunker(pool, model.device, self._rows_for, self.snapshot.adapt)

    def __call__(self, rows: Inputs) -> Tensor:
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return self.snapshot.run(self.snapshot.module, self.snapshot.checked(rows))

    def _rows_for(self, rows: Inputs) -> int:
        with Taps({}) as taps:
            self(rows[:1])
        return max(8 * tile_size(self._device) // taps.largest, 8)


def outputs_over(model: Model, pool: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The pool's indices, (n,), and the model's outputs there, (n, ...), a chunk at a time."""
    model = named_by(model, pool)
    rows = read_rows(pool, "pool", model).by_length()
    if rows.count:
        run, indices = Runner(model, rows), rows.indices
        for first, outputs in run.chunker.map(run, rows):
            yield indices[first : first + len(outputs)], outputs


def require_pool_model(model: Model, user: str) -> None:
    require_model(model, ", such as Model(network, Gaussian()) or Model(network, Categorical())")
    model.require_one_group(user)


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Autograd on and autocast off, on this thread, whatever the caller has set."""
    with recording(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def _naming(rows: Rows, first: int, count: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, TypeError) as error:
        raise_if_out_of_memory(error)
        low, high = rows.indices[first : first + count].aminmax()
        raise ValueError(
            f"The module failed on one of rows {low} to {high} of {rows.name}: "
            f"{str(error).rstrip('.')}. Correct that row, or leave it out."
        ) from error
