"""Catch a weight where it is used, so that its gradient can be left as outer products."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class Outer(NamedTuple):
    """For each of n rows, the matrix sum_t left[t] right[t]'. Both are (n, T, size).

    An integer `left`, (n, T), stands for one-hot vectors.
    """

    left: Tensor
    right: Tensor


class Use(NamedTuple):
    name: str
    argument: Tensor
    zero: Tensor
    """Zeros in the shape of the result."""
    padding: int | None

    def outer(self, argument: Tensor, slope: Tensor) -> Outer:
        """The weight's gradients, from all rows' arguments and slopes in the result."""
        slope = slope.reshape(len(slope), -1, slope.shape[-1])
        if argument.is_floating_point():
            return Outer(slope, argument.reshape(*slope.shape[:2], -1))
        tokens = argument.reshape(slope.shape[:2]).long()
        if self.padding is not None:
            slope = slope * (tokens != self.padding)[..., None]
        return Outer(tokens, slope)


class Taps(TorchFunctionMode):
    """Notes each `linear` or `embedding` of the `weights`, by id, and hides it from their gradient.

    The slope in a result is read off the zero `shift` that is added to it.
    """

    def __init__(self, weights: dict[int, str], shifts: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._weights, self._shifts = weights, shifts
        self.uses: list[Use] = []
        self.terms: Counter[str] = Counter()
        """How many outer products a row adds to each weight's gradient."""
        self.activations = 0
        """How many numbers the forward has produced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        plain = options.get("max_norm") is None and not options.get("scale_grad_by_freq")
        known = func in (functional.linear, functional.embedding) and len(args) > 1 and plain
        if known and id(args[1]) in self._weights and args[1].ndim == 2:
            argument, weight, *rest = args
            result = func(argument, weight.detach(), *rest, **options)
            if self._shifts:
                result = result + self._shifts[len(self.uses)]
            name, padding = self._weights[id(weight)], options.get("padding_idx")
            padding = None if padding is None else padding % len(weight)
            self.uses.append(Use(name, argument, result.new_zeros(()).expand_as(result), padding))
            self.terms[name] += result.numel() // result.shape[-1]
        elif func is functional.embedding:
            result = _look_up(*args, **options)
        else:
            result = func(*args, **options)
        self.activations += result.numel() if isinstance(result, Tensor) else 0
        return result


def _look_up(tokens: Tensor, table: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
    """`embedding`, made safe for vmap, which lays the rows' tables end to end.

    It would then miss a token past the end of a table, and the padding in all but the first.
    """
    functional.embedding(tokens, torch.empty(len(table), 1, device=table.device))
    vectors = functional.embedding(tokens, table, **options)
    if padding_idx is None:
        return vectors
    return vectors.detach().where((tokens == padding_idx % len(table))[..., None], vectors)
