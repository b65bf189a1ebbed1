"""How much work to take at a time on a device."""

import torch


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
    glibc also gives larger tiles back to the system, and the next one must fault them in again.
    """
    return 2**17 if device.type == "cpu" else memory_budget(device) // 16
