"""Everything that rests on torch's private names or on the wording of its messages."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torchal.numerics.chunks import is_out_of_memory

UNBATCHED_KERNEL = "There is a performance drop"
"""How vmap's warning begins where it has to loop."""

CAST = torch.ops.aten._to_copy.default
UNCHECKED_VIEW = "_unsafe_view"

_REARRANGES = re.compile(
    "(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Select|Slice|Cat|Clone|ToCopy|Alias)Backward"
)


class DispatchMode(TorchDispatchMode):
    """Sees each of this thread's operations, beneath autograd and `torch.func`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes a second


def out_of_place(operation: Any) -> Any:
    """The twin of an operation such as `add_` that leaves its argument alone, if there is one."""
    packet = getattr(torch.ops.aten, operation.overloadpacket.__name__.removesuffix("_"), None)
    return getattr(packet, operation._overloadname, operation)


def draws_globally(operation: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether this call would take numbers from one of the process's own generators."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return False
    formals = operation._schema.arguments
    given = {formal.name: formal.default_value for formal in formals}
    given |= dict(zip(given, args, strict=False)) | dict(kwargs)
    # Attention, recurrences and RReLU carry the tag even with their dropout switched off.
    switches = (given.get(name, True) for name in ("dropout", "dropout_p", "train", "training"))
    return given.get("generator") is None and all(each is None or each for each in switches)


def recurrence_settings(args: tuple[Any, ...]) -> int | None:
    """Where `dropout` and then `training` lie in a call such as `torch.lstm` by an `nn.RNNBase`.

    That is 5 for plain sequences and 6 for packed ones.
    """
    return None if len(args) != 9 else 5 if isinstance(args[3], bool) else 6


def recurrence_input_layer(function: Any, args: tuple[Any, ...]) -> tuple[Tensor, Any] | None:
    """The first weight that such a call applies to its plain sequences, and its bias or None."""
    fused = function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
    if not fused or recurrence_settings(args) != 5:
        return None
    return args[2][0], args[2][2] if args[3] else None


def raise_if_out_of_memory(error: Exception) -> None:
    """Running out of memory says nothing about a module, so no fallback may swallow it."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        raise error
    if is_out_of_memory(error):
        raise MemoryError(str(error)) from error


def register_container(kind: type, flatten: Any, unflatten: Any) -> None:
    """Let `vmap` map over the tensors inside a class."""
    _pytree.register_pytree_node(kind, flatten, unflatten)


def write_count(tensor: Tensor) -> int:
    return tensor._version


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's register of its own parameters, which takes any name."""
    return module._parameters


def is_plainly_called(module: nn.Module) -> bool:
    """Whether calling the module runs its class's forward, with no hook or submodule."""
    hooks = module._forward_hooks, module._forward_pre_hooks
    backward = module._backward_hooks, module._backward_pre_hooks
    shared = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    return not any((*hooks, *backward, *shared, module._modules, "forward" in vars(module)))


def with_parts(
    module: nn.Module, parameters: Mapping[int, Tensor], child: Callable[[nn.Module], nn.Module]
) -> dict[str, Any]:
    """A module's attributes, with its `parameters` replaced by id and each `child` mapped."""
    return vars(module) | {
        "_parameters": {key: parameters.get(id(p), p) for key, p in module._parameters.items()},
        "_buffers": dict(module._buffers),
        "_modules": {key: m if m is None else child(m) for key, m in module._modules.items()},
    }


class _Uncompiled(nn.Module):
    """Takes the place of `torch.compile`'s wrapper, so that the parameters keep their names."""

    _orig_mod: nn.Module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        with suppress(AttributeError):
            return super().__getattr__(name)
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._orig_mod, name)


def uncompile(part: nn.Module) -> None:
    """Make a private copy of a compiled module run as it was written."""
    if (original := part._modules.get("_orig_mod")) is not None:
        object.__setattr__(part, "__class__", _Uncompiled)
        vars(part).clear()
        nn.Module.__init__(part)
        part._orig_mod, part.training = original, False


def last_step(outputs: Tensor) -> str:
    """The last operation that computed `outputs`, such as "softmax", as autograd recorded it."""
    node = outputs.grad_fn
    while node is not None and _REARRANGES.match(node.name()):
        node = next((source for source, _ in node.next_functions if source is not None), None)
    return "" if node is None else node.name().partition("Backward")[0].lower()


class _OnThisThread:
    """Stands for the pattern of a warning filter."""

    def __init__(self, start: str) -> None:
        self._start, self._thread = start, threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread and message.startswith(self._start)


@contextmanager
def quietly(start: str = "") -> Iterator[None]:
    """Hide this thread's warnings that begin with `start`.

    `catch_warnings` would hide other threads' too, and undo any filter that they set meanwhile.
    """
    filters: Any = warnings.filters
    entry = ("ignore", _OnThisThread(start), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the forward may have reset the filters
            filters.remove(entry)
