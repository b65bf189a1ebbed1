"""Reading files of a limited size, and writing them whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import charset_normalizer
import filelock

LOCK_SECONDS = 120.0

_UNICODE = ("utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be")
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp932", "gbk", "cp949", "cp950")


def read_bytes(path: Path, megabytes: int) -> bytes:
    with path.open("rb") as file:
        content = file.read(megabytes * 2**20 + 1)
    if len(content) > megabytes * 2**20:
        raise ValueError(f"{path.name} is larger than the limit of {megabytes} MB.")
    return content


def decodings(content: bytes, name: str) -> Iterator[str]:
    """Each text that `content` could be, the likeliest first.

    A table of numbers has too few words to tell code pages apart, so the Western one leads.
    """
    matches = charset_normalizer.from_bytes(
        content, threshold=4.0, cp_isolation=[*_UNICODE, *_CODE_PAGES], preemptive_behaviour=False
    )
    if not matches:
        raise ValueError(f"{name} is not text; save it as UTF-8.")
    for match in sorted(matches, key=_preference):
        yield str(match).removeprefix("\N{BYTE ORDER MARK}")


def _preference(match: charset_normalizer.CharsetMatch) -> tuple[bool, ...]:
    return not match.bom, *(name not in match.could_be_from_charset for name in ("utf_8", "cp1252"))


def write_whole(path: Path, content: bytes) -> None:
    """After a kill or a full disk, `path` holds all of its old content or all of the new."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # a new file, or a drive without permissions
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}, so it was not written", str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # Windows cannot open a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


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
