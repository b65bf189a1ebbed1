"""Catch a weight where it is used, so that its gradient can be left as outer products."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchal.models.derivatives.torch_compat import write_count

CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)


class Outer(NamedTuple):
    """For each of n rows, the matrix sum_t left[t] right[t]'. Both are (n, T, size).

    An integer `left`, (n, T), stands for one-hot vectors.
    """

    left: Tensor
    right: Tensor

    def formed(self, shape: torch.Size) -> Tensor:
        """The matrices, as (n, *shape)."""
        if self.left.is_floating_point():
            return (self.left.mT @ self.right).view(-1, *shape)
        places = self.left[..., None].expand_as(self.right)
        return self.right.new_zeros(len(places), *shape).scatter_add_(1, places, self.right)


Reader: TypeAlias = Callable[[Tensor, Tensor], Outer]
"""Maps all rows' arguments, and their slopes in the result, to the weight's gradients."""


class Use(NamedTuple):
    weight: str | None
    bias: str | None
    """The unknowns that this call used, of which there is at least one."""
    argument: Tensor
    version: int
    """How often the argument had been written to. A later write would spoil the gradient."""
    shift: Tensor
    """Zeros that were added to the result, from which its slope is read."""
    outer: Reader


class Taps(TorchFunctionMode):
    """Notes each linear, embedding or convolution of the `unknowns`, by id, and hides it from them.

    Under `vmap` the `shifts` must be made outside, one for each use.
    """

    def __init__(self, unknowns: dict[int, str], shifts: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._unknowns, self._shifts = unknowns, shifts
        self.uses: list[Use] = []
        self.terms: Counter[str] = Counter()
        """How many outer products the rows add to each unknown's gradient."""
        self.activations = 0
        """How many numbers the forward has kept for a backward pass, or will need after one."""
        self.largest = 0
        """How many numbers its largest result held."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_watched = any(id(item) in self._unknowns for item in args[1:3])
        if is_watched and (reader := _reader(func, *args[1:], **options)):
            result = self._tap(func, reader, list(args), options)
        else:
            result = (_look_up if func is functional.embedding else func)(*args, **options)
        if isinstance(result, Tensor):
            self.activations += result.numel() * result.requires_grad
            self.largest = max(self.largest, result.numel())
        return result

    def _tap(self, func: Any, reader: Reader, args: list[Any], options: dict[str, Any]) -> Tensor:
        weight, bias = (self._unknowns.get(id(item)) for item in [*args, None][1:3])
        args[1:3] = [item.detach() if id(item) in self._unknowns else item for item in args[1:3]]
        result: Tensor = func(*args, **options)
        if self._shifts:
            shift = self._shifts[len(self.uses)]
        else:
            shift = torch.zeros((), dtype=result.dtype, device=result.device)
            shift = shift.expand(result.shape).requires_grad_()
        self.uses.append(Use(weight, bias, args[0], write_count(args[0]), shift, reader))
        terms = result.numel() // args[1].shape[1 if func is functional.embedding else 0]
        self.terms.update(dict.fromkeys(filter(None, (weight, bias)), terms))
        if func in CONVOLUTIONS:
            self.activations += terms * args[1][0].numel()
        return result + shift


class AssumePadding(TorchFunctionMode):
    """Answers "no" where a forward asks whether `mask`, alone, is all ones, which `vmap` cannot.

    transformers asks so as to skip the mask. Applying it is right for every row.
    """

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self._size = mask.numel()
        self._derived = {id(mask): mask}  # holding a tensor keeps its id unique

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [item for item in args if isinstance(item, Tensor)]
        is_derived = bool(tensors) and all(id(item) in self._derived for item in tensors)
        if is_derived and not kwargs and self._asks(getattr(func, "__name__", ""), *args):
            return torch.tensor(False, device="cpu")
        result = func(*args, **(kwargs or {}))
        if is_derived and isinstance(result, Tensor):
            self._derived[id(result)] = result
        return result

    def _asks(self, name: str, value: Tensor, *rest: Any) -> bool:
        """Whether this is `mask.all()`, or the comparison in `mask.sum() == mask.numel()`."""
        if name in ("eq", "__eq__"):
            return value.ndim == 0 and isinstance(rest[0], int) and rest[0] == self._size
        return name == "all" and not rest


def _reader(func: Any, weight: Tensor, /, *rest: Any, **options: Any) -> Reader | None:
    """How to read the gradient of `weight` from this call, if it is a sum of outer products."""
    if func is functional.linear and weight.ndim == 2:
        return _linear
    if func is functional.embedding:
        is_plain = options.get("max_norm") is None and not options.get("scale_grad_by_freq")
        padding = options.get("padding_idx")
        return partial(_embedding, padding and padding % len(weight)) if is_plain else None
    if func in CONVOLUTIONS:
        settings: dict[str, Any] = {
            "bias": None,
            "stride": 1,
            "padding": 0,
            "dilation": 1,
            "groups": 1,
        }
        settings |= dict(zip(settings, rest, strict=False)) | options
        if settings["groups"] == 1:
            layout = settings["stride"], settings["padding"], settings["dilation"]
            return partial(_convolution, weight.shape[2:], *layout)
    return None


def _linear(argument: Tensor, slope: Tensor) -> Outer:
    slope = slope.reshape(len(slope), -1, slope.shape[-1])
    return Outer(slope, argument.reshape(*slope.shape[:2], -1))


def _embedding(padding: int | None, argument: Tensor, slope: Tensor) -> Outer:
    slope = slope.reshape(len(slope), -1, slope.shape[-1])
    tokens = argument.reshape(slope.shape[:2]).long()
    return Outer(tokens, slope if padding is None else slope * (tokens != padding)[..., None])


def _convolution(
    kernel: torch.Size, stride: Any, padding: Any, dilation: Any, argument: Tensor, slope: Tensor
) -> Outer:
    """A convolution is a linear layer on each patch of its argument."""
    axes = len(kernel)
    strides, dilations = (np.broadcast_to(each, axes).tolist() for each in (stride, dilation))
    spans = [(size - 1) * gap for size, gap in zip(kernel, dilations, strict=True)]
    if padding == "same":
        ends = [(span // 2, span - span // 2) for span in spans]
    else:
        ends = [(end, end) for end in np.broadcast_to(0 if padding == "valid" else padding, axes)]
    if any(map(any, ends)):
        argument = functional.pad(argument, [int(end) for pair in ends[::-1] for end in pair])
    # Gathering by the places of one channel's patches is several times as fast as `unfold`.
    channels, *image = argument.shape[-axes - 1 :]
    places = torch.arange(math.prod(image), device=argument.device).view(image)
    for axis, (span, step, gap) in enumerate(zip(spans, strides, dilations, strict=True)):
        places = places.unfold(axis, span + 1, step)[..., ::gap]
    places = places.reshape(-1, kernel.numel()).T.flatten()
    patches = argument.reshape(-1, math.prod(image)).index_select(1, places)
    patches = patches.view(
        len(argument), -1, channels * kernel.numel(), len(places) // kernel.numel()
    )
    return _linear(patches.mT, slope.movedim(-axes - 1, -1))


def _look_up(tokens: Tensor, table: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    """`embedding`, made safe for vmap, which lays the rows' tables end to end.

    It would then miss a token past the end of a table, and the padding in all but the first.
    """
    functional.embedding(tokens, torch.empty(len(table), 1, device=table.device))
    vectors = functional.embedding(tokens, table, **options)
    if padding_idx is None:
        return vectors
    return vectors.detach().where((tokens == padding_idx % len(table))[..., None], vectors)
