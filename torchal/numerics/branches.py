"""Shortcuts that skip work which would change nothing, taken only where asking is free."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_BRANCHLESS = ContextVar("branchless", default=False)


def somewhere(mask: Tensor) -> bool:
    """Whether `mask` may hold anywhere. Asking would stall a GPU, so there it always may."""
    return not mask.is_cpu or _BRANCHLESS.get() or bool(mask.count_nonzero())


def is_branchless() -> bool:
    return _BRANCHLESS.get()


@contextmanager
def branchless() -> Iterator[None]:
    """No shortcut is taken inside, so that one recording of a function serves all its inputs."""
    token = _BRANCHLESS.set(True)
    try:
        yield
    finally:
        _BRANCHLESS.reset(token)
