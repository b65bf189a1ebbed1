"""The parameter values that a robust design averages over."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchal.design import layouts
from torchal.models.arrays import as_tensor
from torchal.models.distributions import is_scipy, scipy_quantiles
from torchal.models.model import BoundModel
from torchal.models.quantities import entry_indices, entry_names
from torchal.numerics.samplers import sobol

_DRAWS = 64


def scenarios(model: BoundModel, over: Any) -> Tensor:
    """Equally likely parameters, (S, P). What `over` does not name stays at the module's value.

    `over` is None; a dict from names to ranges (low, high) or SciPy distributions; a list of dicts
    of values; or a fit.
    """
    if over is None:
        return model.start[None]
    if isinstance(over, Mapping):
        theta = _spread(model, over)
    elif isinstance(over, Sequence) and over and all(isinstance(each, Mapping) for each in over):
        theta = torch.cat([_assign(model, each, 1) for each in over])
    elif hasattr(over, "sample") and hasattr(over, "parameters"):
        theta = _assign(model, over.sample(_DRAWS, seed=0), _DRAWS)
    else:
        raise TypeError(
            f'over={over!r} is not valid; pass ranges, as in {{"K": (0.1, 10)}}, a list of dicts '
            "of values, or a fit."
        )
    _, outside = torch.where(~(model.limits.contain(theta) & theta.isfinite()))
    if len(outside):
        values = theta[:, outside[0]]
        raise ValueError(
            f"over takes {entry_names(model)[outside[0]]} from {values.min():g} to "
            f"{values.max():g}, which the model does not allow; give a range within its bounds."
        )
    return theta


def _assign(model: BoundModel, values: Mapping[str, Any], count: int) -> Tensor:
    theta = model.start.repeat(count, 1)
    for name, value in values.items():
        places = entry_indices(model, [name], "over")
        entries = as_tensor(value, f"over[{name!r}]", model.device).reshape(count, -1)
        if entries.shape[1] not in (1, len(places)):
            raise ValueError(
                f"over[{name!r}] has {entries.shape[1]} values, but the parameter has "
                f"{len(places)}; give one for each entry."
            )
        theta[:, places] = entries.expand(count, len(places))
    return theta


def _spread(model: BoundModel, ranges: Mapping[str, Any]) -> Tensor:
    widths = [len(entry_indices(model, [name], "over")) for name in ranges]
    if sum(widths) <= 1:
        unit = (layouts.evenly(0, 31, 32)[:, None] + 0.5) / 32
    else:
        unit = sobol(_DRAWS if sum(widths) <= 4 else 2 * _DRAWS, sum(widths))
    if not ranges:
        return model.start[None]
    columns = zip(ranges.items(), unit.split(widths, 1), strict=True)
    return _assign(model, {name: _quantiles(name, r, u) for (name, r), u in columns}, len(unit))


def _quantiles(name: str, spread: Any, probability: Tensor) -> Any:
    if is_scipy(spread):
        return scipy_quantiles(spread, probability.numpy())
    label = f"over[{name!r}]"
    try:
        low, high = (as_tensor(end, label, "cpu").flatten() for end in spread)
        low, high = low.expand_as(probability), high.expand_as(probability)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{label}={spread!r} is not valid; give (low, high), or a SciPy distribution."
        ) from error
    if not ((low <= high) & (high - low).isfinite()).all():
        raise ValueError(f"{label}={spread!r} is not a range; give finite ends, the lower first.")
    # Someone unsure of a scale is unsure by a factor: 0.01 to 50 is not mostly above 5.
    return torch.where(
        low * high > 0, low * (high / low) ** probability, low.lerp(high, probability)
    )
