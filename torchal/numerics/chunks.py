"""How much work to take at a time on a device."""

import torch

# glibc hands freed memory back to the system above twice the largest block that it has seen freed,
# and then each tile faults its pages in again, which can take a third of the time. Showing it one
# large block, never touched, raises that mark.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def slices(total: int, size: int) -> list[slice]:
    """Near-equal slices of at most `size` (and at least 1) that cover range(total)."""
    count = -(-total // max(size, 1))
    return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]


def memory_budget(device: torch.device) -> int:
    """How many float64 numbers a long computation may keep alive."""
    if device.type != "cuda":
        return 2**26
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (free + cached) // 8 // 3


def tile_size(device: torch.device) -> int:
    """How many numbers one intermediate array should hold.

    A CPU is fastest on tiles that stay in its cache, a GPU on tiles that dwarf a kernel launch.
    """
    return memory_budget(device) // 16 if device.type == "cuda" else 2**19
