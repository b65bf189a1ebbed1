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

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)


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
    name: str
    argument: Tensor
    version: int
    """How often the argument had been written to. A later write would spoil the gradient."""
    zero: Tensor
    """Zeros in the shape of the result."""
    outer: Reader


class Taps(TorchFunctionMode):
    """Notes each linear, embedding or convolution of the `weights`, by id, and hides it from them.

    The slope in a result is read off the zero `shift` that is added to it.
    """

    def __init__(self, weights: dict[int, str], shifts: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._weights, self._shifts = weights, shifts
        self.uses: list[Use] = []
        self.terms: Counter[str] = Counter()
        """How many outer products a row adds to each weight's gradient."""
        self.activations = 0
        """How many numbers the forward has produced, and its outer products will take."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_watched = len(args) > 1 and id(args[1]) in self._weights
        if is_watched and (reader := _reader(func, *args[1:], **options)):
            result = self._tap(func, reader, *args, **options)
        else:
            result = (_look_up if func is functional.embedding else func)(*args, **options)
        self.activations += result.numel() if isinstance(result, Tensor) else 0
        return result

    def _tap(
        self,
        func: Any,
        reader: Reader,
        /,
        argument: Tensor,
        weight: Tensor,
        *rest: Any,
        **options: Any,
    ) -> Tensor:
        result: Tensor = func(argument, weight.detach(), *rest, **options)
        if self._shifts:
            result = result + self._shifts[len(self.uses)]
        name = self._weights[id(weight)]
        zero = result.new_zeros(()).expand_as(result)
        self.uses.append(Use(name, argument, write_count(argument), zero, reader))
        terms = result.numel() // weight.shape[1 if func is functional.embedding else 0]
        self.terms[name] += terms
        if func in _CONVOLUTIONS:
            self.activations += terms * weight[0].numel()
        return result


def _reader(func: Any, weight: Tensor, /, *rest: Any, **options: Any) -> Reader | None:
    """How to read the gradient of `weight` from this call, if it is a sum of outer products."""
    if func is functional.linear and weight.ndim == 2:
        return _linear
    if func is functional.embedding:
        is_plain = options.get("max_norm") is None and not options.get("scale_grad_by_freq")
        padding = options.get("padding_idx")
        return partial(_embedding, padding and padding % len(weight)) if is_plain else None
    if func in _CONVOLUTIONS:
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
