"""What a forward does besides computing, seen from its own thread alone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchal.errors import ModuleError
from torchal.models.derivatives.torch_compat import DispatchMode, draws_globally

_TEMPLATES = ("new", "type_as", "expand_as", "view_as", "reshape_as", "to")


class NoDraws(DispatchMode):
    """Refuses a random forward before it has moved any generator."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if draws_globally(operation, args, kwargs or {}):
            raise is_random(self._name)
        return operation(*args, **(kwargs or {}))


class Made(DispatchMode):
    """Counts the numbers in every new tensor."""

    count = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            parts = result if isinstance(result, list | tuple) else [result]
            self.count += sum(part.numel() for part in parts if isinstance(part, Tensor))
        return result


class Exits(TorchFunctionMode):
    """Notes whether a value that needs a gradient leaves autograd's sight.

    If none does, the gradient is right by construction, at any scale of inputs and parameters.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_tracked = _needs_gradient([args, [*(kwargs or {}).values()]])
        result = func(*args, **(kwargs or {}))
        if is_tracked and not self.found:
            self.found = _is_exit(getattr(func, "__name__", ""), args, result)
        return result


def _is_exit(name: str, args: tuple[Any, ...], result: Any) -> bool:
    if name == "register_hook":
        return True
    if not torch.is_grad_enabled():  # as in a custom Function, whose backward may be anything
        return name == "__setitem__" or _holds_values(result)
    if name.startswith("new_") or name.endswith("_like"):
        return False
    if name in _TEMPLATES and not _needs_gradient(args[0]):
        return False
    return _holds_values(result) and not _needs_gradient(result)


def _needs_gradient(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return any(map(_needs_gradient, item))
    return isinstance(item, Tensor) and item.requires_grad


def _holds_values(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return any(map(_holds_values, item))
    return (
        item.is_floating_point()
        if isinstance(item, Tensor)
        else isinstance(item, float | np.ndarray)
    )


def is_random(name: str) -> ModuleError:
    return ModuleError(
        f"{name} is random, or keeps state between calls, even in eval mode. Leave noise to the "
        "likelihood, and pass training=self.training to functional dropout."
    )
