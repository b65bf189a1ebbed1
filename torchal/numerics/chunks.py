"""How much work to take at a time on a device."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MOST_HALVINGS = 6
_HALVINGS: ContextVar[list[int] | None] = ContextVar("halvings", default=None)
"""How often the outermost `halving_tiles` call has run out of memory."""


def slices(total: int, size: int) -> list[slice]:
    """Near-equal slices of at most `size` (and at least 1) that cover range(total)."""
    count = -(-total // max(size, 1))
    return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]


def memory_budget(device: torch.device) -> int:
    """How many float64 numbers a long computation may keep alive."""
    if device.type == "cpu":
        return halved(2**26)
    backend = torch.get_device_module(device)
    free, _ = backend.mem_get_info(device)
    cached = backend.memory_reserved(device) - backend.memory_allocated(device)
    return halved((free + cached) // 8 // 3)


def tile_size(device: torch.device) -> int:
    """How many numbers one intermediate array should hold.

    A CPU is fastest on tiles that stay in its cache, a GPU on tiles that dwarf a kernel launch.
    glibc also gives larger tiles back to the system, and the next one must fault them in again.
    """
    return halved(2**17) if device.type == "cpu" else memory_budget(device) // 16


def halving_tiles(job: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A `job` that runs out of memory is tried again, with tiles and budgets half as large.

    It must be safe to repeat. The sizes stay small until the outermost such job has ended.
    """

    @wraps(job)
    def retried(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        halvings = _HALVINGS.get() or [0]
        token, (before,) = _HALVINGS.set(halvings), halvings
        try:
            while True:
                try:
                    return job(*args, **kwargs)
                except (MemoryError, RuntimeError) as error:
                    if halvings[0] >= _MOST_HALVINGS or not is_out_of_memory(error):
                        halvings[0] = before  # a job around this one may have more to halve
                        raise
                halvings[0] += 1
        finally:
            _HALVINGS.reset(token)

    return retried


def is_out_of_memory(error: Exception) -> bool:
    """torch has a type for it on a GPU alone."""
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or "DefaultCPUAllocator" in str(error) or "std::bad_alloc" in str(error)


def halved(size: int) -> int:
    """Once for each time that the job in hand has run out of memory."""
    return size >> (_HALVINGS.get() or [0])[0]
