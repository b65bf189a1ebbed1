"""Refuse at once a selection that would run out of memory later."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from torchal.numerics.chunks import memory_budget
from torchal.pool.factors import Factors

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(count: int, factors: Factors) -> None:
    rank, width = factors.rank, factors.width
    # Beside the factors, greedy holds drafted products, moments, and some square matrices.
    per_row = 1.3 * rank * width * factors.dtype.itemsize + 8 * (8 * rank**2 + 8)
    needed, free = count * per_row + 8 * 16 * width**2, free_bytes(factors.device)
    if needed > free:
        raise MemoryError(
            f"Selecting from {count:,} rows at width={width} and rank={rank} needs about "
            f"{needed / 1e9:,.1f} GB on {factors.device}, but {free / 1e9:,.1f} GB are free; lower "
            "width or rank, or pass a random part of the pool."
        )


def free_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return 3 * 8 * memory_budget(device)  # which is a third of the free float64 numbers
    free: int = psutil.virtual_memory().available
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(file).read_text()) - psutil.Process().memory_info().rss)
    return free
