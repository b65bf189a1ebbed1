"""How much work to take at a time on a device."""

import ctypes
import platform

import torch

# By default glibc gives each tile's arrays back to the system, and the next tile faults them in
# again: a third of the time in a plain process, and three quarters in a Dask worker. These are the
# limits that glibc itself moves up to once a process has freed a large block.
if platform.libc_ver()[0] == "glibc":
    _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**26)


def slices(total: int, size: int) -> list[slice]:
    """Near-equal slices of at most `size` (and at least 1) that cover range(total)."""
    count = -(-total // max(size, 1))
    return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]


def memory_budget(device: torch.device) -> int:
    """How many float64 numbers a long computation may keep alive."""
    if device.type == "cpu":
        return 2**26
    backend = torch.get_device_module(device)
    free, _ = backend.mem_get_info(device)
    cached = backend.memory_reserved(device) - backend.memory_allocated(device)
    return (free + cached) // 8 // 3


def tile_size(device: torch.device) -> int:
    """How many numbers one intermediate array should hold.

    A CPU is fastest on tiles that stay in its cache, a GPU on tiles that dwarf a kernel launch.
    """
    return 2**19 if device.type == "cpu" else memory_budget(device) // 16
