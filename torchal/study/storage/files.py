"""Reading files of a limited size, and keeping writers out of each other's way."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import chardet
import filelock

from torchal.errors import ReadError

LOCK_SECONDS = 120.0

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
"""A table of numbers has too few words to tell one code page from another."""


def read_bytes(path: Path, megabytes: int) -> bytes:
    with path.open("rb") as file:
        content = file.read(megabytes * 2**20 + 1)
    if len(content) > megabytes * 2**20:
        raise ReadError(f"{path.name} is larger than the limit of {megabytes} MB.")
    return content


def as_text(content: bytes, name: str, encoding: str | None = None) -> str:
    """Unicode or Windows-1252, unless the `encoding` is named."""
    found = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)
    try:
        return content.decode(encoding or found["encoding"] or "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise ReadError(
            f"{name} is not text in {encoding or 'Unicode or Windows-1252'}; save it as UTF-8, or "
            "for a table name its code page with `encoding=NAME`."
        ) from None


def require_unused(path: Path) -> None:
    if os.path.lexists(path):
        raise ValueError(f"{path} exists, and is never overwritten; move it, or name another file.")
    if not path.parent.is_dir():
        raise ValueError(f"There is no folder {path.parent}; make it, or name another file.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system frees the lock of a process that dies."""
    try:
        with filelock.FileLock(folder / ".lock", timeout=LOCK_SECONDS):
            yield
    except filelock.Timeout as error:
        raise ValueError(
            f"Another command has been working on {folder} for {LOCK_SECONDS:g} s; "
            "try again when it has finished."
        ) from error
