"""Private copies of a module, and the dtype that they compute in."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_NARROWING = (Tensor.float, Tensor.half, Tensor.bfloat16)


def float64_copy(module: nn.Module, device: torch.device) -> tuple[nn.Module, list[Tensor]]:
    """An independent eval-mode copy, and every tensor in it, registered or not.

    `module.double()` and `module.eval()` miss whatever is kept in a plain attribute or list.
    """

    def convert(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if tensor.is_floating_point() else None
        return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)

    memo: dict[int, Any] = {
        id(parameter): nn.Parameter(convert(parameter), parameter.requires_grad)
        for parameter in module.parameters()
    }
    duplicate = _copy(module, memo, convert)
    parts = list(memo.values())
    for part in parts:
        if isinstance(part, nn.Module) and part.training:
            part.eval()
    return duplicate, [part for part in parts if isinstance(part, Tensor)]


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
            vars(new).update(
                vars(part),
                _parameters={k: replacements.get(id(p), p) for k, p in part._parameters.items()},
                _buffers=dict(part._buffers),
                _modules={k: m if m is None else visit(m) for k, m in part._modules.items()},
            )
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
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(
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
