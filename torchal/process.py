"""What the command may do with a process of its own, and a library may not do with its caller's."""

import atexit
import ctypes
import gc
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def is_ours() -> bool:
    """Whether Python was started for these arguments, and not by a program that set them."""
    given = sys.argv[1:]
    return bool(given) and sys.orig_argv[-len(given) :] == given


@contextmanager
def hurried(*, runs_other_code: bool) -> Iterator[None]:
    """Searching torch's objects for cycles, and freeing them at exit, is a third of a command."""
    gc.set_threshold(2_000_000)
    atexit.register(gc.freeze)
    # These are about a workbook's styles and extensions, on which no cell depends.
    warnings.filterwarnings("ignore", module="openpyxl")
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        # A long column's memory is used again, where glibc would map and clear it each time.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**28)
    codes: list[int] = []
    if not runs_other_code:  # which may have left a file for Python to close
        atexit.register(_leave, codes)  # before any library's own handler, so it runs after them
    try:
        yield
    except SystemExit as leaving:
        codes += [leaving.code] if isinstance(leaving.code, int) else []
        raise


def _leave(codes: list[int]) -> None:
    for code in codes:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(code)
