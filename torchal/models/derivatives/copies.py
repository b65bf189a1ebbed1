"""Private copies of a module, and the dtype that they compute in."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchal.errors import ModuleError
from torchal.models.derivatives.torch_compat import raise_if_out_of_memory, uncompile, with_parts

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_NARROWING = (Tensor.float, Tensor.half, Tensor.bfloat16)


def private_copy(
    module: nn.Module, device: torch.device, dtype: torch.dtype | None = None
) -> tuple[nn.Module, list[Tensor]]:
    """An independent, uncompiled, eval-mode copy, and every tensor in it, registered or not.

    `module.to(dtype)` and `module.eval()` miss whatever is kept in a plain attribute or list.
    """

    def convert(tensor: Tensor) -> Tensor:
        kind = dtype if tensor.is_floating_point() else None
        return tensor.detach().to(device, kind, copy=True).requires_grad_(tensor.requires_grad)

    memo: dict[int, Any] = {
        id(parameter): nn.Parameter(convert(parameter), parameter.requires_grad)
        for parameter in module.parameters()
    }
    duplicate = _copy(module, memo, convert)
    parts = list(memo.values())
    for part in parts:
        if isinstance(part, nn.Module):
            uncompile(part)
            if isinstance(vars(part).get("forward"), AnyPrecision):
                del part.forward
            if part.training:
                part.eval()
    return duplicate, [part for part in parts if isinstance(part, Tensor)]


def float64_copy(module: nn.Module, device: torch.device) -> nn.Module:
    return private_copy(module, device, torch.float64)[0]


class AnyPrecision:
    """The forward of a float64 copy that is handed out: it answers in the dtype of its input.

    `widens` says that the module makes float32 tensors of its own.
    """

    def __init__(self, module: nn.Module, widens: bool) -> None:
        self._module, self._widens = module, widens

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = next(p.dtype for p in self._module.parameters() if p.is_floating_point())
        given = next((item.dtype for item in (*args, *kwargs.values()) if _is_real(item)), own)
        args = tuple(_as(item, own) for item in args)
        kwargs = {key: _as(item, own) for key, item in kwargs.items()}
        with Float64() if self._widens and own == torch.float64 else nullcontext():
            outputs = type(self._module).forward(self._module, *args, **kwargs)
        return _as(outputs, given)


def _is_real(item: object) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()


def _as(item: Any, dtype: torch.dtype) -> Any:
    return item.to(dtype) if _is_real(item) else item


def shallow_copy(module: nn.Module, replacements: Mapping[int, Tensor]) -> nn.Module:
    """A new tree of submodules, in which registered parameters are replaced by their id.

    Unlike `functional_call`, this changes no module even for a moment. So it is right for tied
    weights together with a submodule used twice, for threads, and for a backward pass that runs
    the forward again.
    """
    made: dict[int, nn.Module] = {}

    def visit(part: nn.Module) -> nn.Module:
        if id(part) not in made:
            made[id(part)] = new = object.__new__(type(part))
            vars(new).update(with_parts(part, replacements, visit))
        return made[id(part)]

    return visit(module)


def deep_copy(module: nn.Module, replacements: Mapping[int, Tensor]) -> nn.Module:
    """Slower than `shallow_copy`, but replaces a parameter in plain lists and dicts as well."""
    memo = {id(p): p for p in module.parameters()} | dict(replacements)
    return _copy(module, memo, lambda tensor: tensor)


def _copy(
    module: nn.Module, memo: dict[int, Any], convert: Callable[[Tensor], Tensor]
) -> nn.Module:
    try:
        with _CopyTensorsBy(convert):
            return copy.deepcopy(module, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise_if_out_of_memory(error)
        raise ModuleError(
            f"{type(module).__name__} cannot be copied ({error}); keep files, locks and "
            "connections outside the module."
        ) from error


class Float64(TorchFunctionMode):
    """Widens the float32 that a forward asks for, as in `x.float()` or `torch.zeros(n, hidden)`."""

    def __init__(self) -> None:
        super().__init__()
        self.was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NARROWING:
            func, self.was_needed = Tensor.double, True
        options = {key: self._widen(value) for key, value in (kwargs or {}).items()}
        return self._widen(func(*map(self._widen, args), **options))

    def _widen(self, item: Any) -> Any:
        if isinstance(item, Tensor) and item.dtype in _NARROW:
            self.was_needed = True
            return item.double()
        if isinstance(item, torch.dtype) and item in _NARROW:
            self.was_needed = True
            return torch.float64
        return item


class _CopyTensorsBy(TorchFunctionMode):
    """Takes over `deepcopy` of tensors, which refuses any that has a history."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return self.convert(args[0])
        return func(*args, **(kwargs or {}))
