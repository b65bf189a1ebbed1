"""The one place where a user's Python is run."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchal.models.derivatives.torch_compat import DispatchMode, draws_globally

UserModule = nn.Module | str | Path | None
"""A module, or "file.py:name" where the name is a module or makes one with no arguments."""


class _OwnDraws(DispatchMode):
    """Gives every command the same random start, from a generator that is not the process's."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if draws_globally(operation, args, kwargs := kwargs or {}):
            # Of an operation's forms, torch picks the one that takes a generator.
            return operation.overloadpacket(*args, **kwargs | {"generator": self._generator})
        return operation(*args, **kwargs)


def trusted(own: UserModule, named: str) -> nn.Module:
    """The user's module. What a study's own files name is never run."""
    if own is None:
        raise ValueError(
            f"This study's model is Python code, {named!r}, which runs only if you name it "
            "yourself. Read the file, and if you trust it add `module=FILE.py:NAME`."
        )
    if isinstance(own, nn.Module):
        return own
    file, separator, name = str(own).rpartition(":")
    if not separator or not name.isidentifier() or not file.endswith(".py"):
        raise ValueError(f"{str(own)!r} does not name a module; write it as FILE.py:NAME.")
    spec = importlib.util.spec_from_file_location(f"torchal_model_{Path(file).stem}", file)
    assert spec is not None
    assert spec.loader is not None
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with _OwnDraws():
            spec.loader.exec_module(code)
            found = getattr(code, name)
            module = found if isinstance(found, nn.Module) else found()
    except Exception as error:  # a user's code may raise anything
        raise ValueError(f"{own} failed: {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise ValueError(f"{own} gave a {type(module).__name__}; it must give an nn.Module.")
    return module
