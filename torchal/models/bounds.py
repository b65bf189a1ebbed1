"""The limits that a model or its module puts on the parameters, as flat vectors."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from torchal.models.arrays import as_tensor
from torchal.numerics.optimiser.curvature import Limits

Bounds: TypeAlias = Mapping[str, tuple[Any, Any]]
"""A parameter's name -> (low, high): numbers, arrays of its shape, or None for no limit."""


def require_parameters(module: nn.Module, names: Iterable[str], setting: str) -> None:
    known = dict(module.named_parameters())
    for name in names:
        if name not in known:
            raise ValueError(
                f"{setting} names {name!r}, but the parameters of {type(module).__name__} are "
                f"{list(known)[:30]}; use one of those."
            )


def read_limits(
    module: nn.Module, start: Mapping[str, Tensor], bounds: Bounds, positive: Collection[str]
) -> Limits | None:
    """Limits on the parameters in `start`, if any. `bounds` replaces the module's own bounds."""
    declared = {
        prefix + name: pair
        for prefix, mapping in _declarations(module, "parameter_bounds")
        for name, pair in mapping.items()
    }
    signed = {
        prefix + name
        for prefix, names in _declarations(module, "positive_parameters")
        for name in names
    }
    if declared or signed:
        require_parameters(module, [*declared, *signed], "The module's own list of limits")
    pairs = declared | dict(bounds)
    signed |= set(positive)
    if not any(name in pairs or name in signed for name in start):
        return None
    parts = [
        _limits(name, value, pairs.get(name, (None, None)), name in signed)
        for name, value in start.items()
    ]
    return Limits(*(torch.cat(field) for field in zip(*parts, strict=True)))


def no_limits(start: Tensor) -> Limits:
    upper = torch.full_like(start, math.inf)
    return Limits(-upper, upper, torch.zeros_like(start, dtype=torch.bool))


def _declarations(module: nn.Module, attribute: str) -> Iterator[tuple[str, Any]]:
    for path, part in module.named_modules():
        if (declared := getattr(part, attribute, None)) is not None:
            yield f"{path}." if path else "", declared


def _limits(name: str, start: Tensor, pair: Any, positive: bool) -> Limits:
    label = f"bounds[{name!r}]"
    try:
        lower, upper = (
            as_tensor(default if end is None else end, label, start.device).expand_as(start)
            for end, default in zip(pair, (-math.inf, math.inf), strict=True)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{label}={pair!r} is not valid; give (low, high), each None, a number or an array of "
            f"shape {tuple(start.shape)}."
        ) from error
    lower = lower.clamp(min=0) if positive else lower
    if not (lower < upper).all():
        raise ValueError(
            f"{label}={pair!r} leaves no room{' above 0' if positive else ''}; put low below high, "
            "or hold the parameter still with frozen."
        )
    signs = torch.full_like(start, positive, dtype=torch.bool)
    limits = Limits(lower.flatten(), upper.flatten(), signs.flatten())
    outside = ~limits.contain(start.flatten())
    if outside.any():
        value, low, high = (part.flatten()[outside][0].item() for part in (start, lower, upper))
        needed = "positive" if positive and value <= 0 else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} starts at {value:g}, but must be {needed}; start it there.")
    return limits
