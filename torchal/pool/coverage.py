"""A first batch that stands for the whole pool, chosen with no labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchal.models.arrays import Array, require_count
from torchal.models.derivatives.batch import Inputs, tensors_in
from torchal.models.model import Model
from torchal.numerics.chunks import slices
from torchal.pool.chunking import Runner, require_pool_model
from torchal.pool.layers import CONVOLUTIONS
from torchal.pool.outputs import padding_mask
from torchal.pool.reading import named_by, read_rows
from torchal.pool.rows import Rows

_SAMPLE, _ROUND = 6144, 768
"""So many random rows of the pool are compared at a time, for at most so many picks."""
_REACH = 0.5
"""The kernel's squared length scale, as a share of the mean squared distance between rows."""
_RECHECKED = 64


def cover(
    model: Model,
    pool: Any,
    n: int,
    *,
    given: Any = None,
    exclude: Array | None = None,
    seed: int = 0,
) -> Tensor:
    """The indices, (n,), of a first batch to label: rows that between them are near all the others.

    It needs no labels and no trained head. A table of numbers is compared in its standardised
    columns, texts in a transformer's mean token, and anything else in the features that the last
    linear layer takes, or failing that in the outputs. The arguments are those of `select`.
    """
    require_pool_model(model, "cover")
    n, seed = require_count(n, "n"), require_count(seed, "seed", minimum=0)
    model = named_by(model, pool, given)
    rows = read_rows(pool, "pool", model)
    available = rows.available(pool, exclude, n).numpy()
    features = _features(model, rows)
    earlier = read_rows([] if given is None else given, "given", model)
    known = [features(earlier.spread(_SAMPLE))] if earlier.count else []
    generator, picks = np.random.default_rng(seed), []
    for part in slices(n, _ROUND):
        drawn = np.sort(generator.permutation(np.flatnonzero(available))[:_SAMPLE])
        points = features(rows.only(torch.from_numpy(drawn)))
        chosen = _facilities(points, known, part.stop - part.start, _is_table(rows))
        known.append(points[chosen])
        picks.append(drawn[chosen])
        available[picks[-1]] = False
    return rows.numbers(torch.from_numpy(np.concatenate(picks)))


def _facilities(points: Tensor, known: list[Tensor], n: int, standardise: bool) -> list[int]:
    """Greedy facility location: each pick most raises the rows' likeness to their nearest pick."""
    sd, mean = torch.std_mean(points, 0, correction=0)
    scale = torch.ones_like(sd)
    if standardise:  # an indicator of a rare level has a tiny sd, but is no more telling for that
        scale = torch.maximum(sd, (points.amax(0) - points.amin(0)) / 10).where(sd > 0, 1)
    ours, *others = (((each - mean) / scale).float() for each in (points, *known))
    reach = (2 * _REACH * ours.square().sum(1).mean()).clamp(min=1e-30)

    def likeness(rows: Tensor) -> Tensor:
        return torch.cdist(rows, ours).square_().div_(-reach).exp_()

    served = torch.zeros_like(ours[:, 0])
    for rows in others:
        served = served.maximum(likeness(rows).amax(0))
    kernel = likeness(ours)
    chosen: list[int] = []
    # Gains only fall, so a stale one is a bound, and only the leaders need a fresh look.
    bounds = kernel.sum(1)
    while len(chosen) < n:
        leaders = bounds.topk(min(_RECHECKED, len(bounds) - len(chosen))).indices
        bounds[leaders] = kernel[leaders].sub_(served).clamp_(min=0).sum(1)
        best = int(leaders[bounds[leaders].argmax()])
        if bounds[best] >= bounds.max():
            chosen.append(best)
            served, bounds[best] = served.maximum(kernel[best]), -1
    return chosen


def _is_table(rows: Rows) -> bool:
    probe = rows.probe
    return isinstance(probe, Tensor) and probe.ndim == 2 and probe.is_floating_point()


def _features(model: Model, pool: Rows) -> Callable[[Rows], Tensor]:
    """A map from rows to float64 points, (n, d)."""
    if _is_table(pool):
        return lambda rows: rows.table(model.device)
    run = Runner(model, pool)

    def of_chunk(rows: Inputs) -> Tensor:
        with _LastLayer() as last:
            outputs = run(rows)
        return _pooled(last.features(rows, outputs), rows)

    def of_rows(rows: Rows) -> Tensor:
        rows = rows.by_length()
        points = torch.cat([chunk for _, chunk in run.chunker.map(of_chunk, rows)])
        rows.require_finite(points, f"The module's last layer on {rows.name}", 0)
        return points[rows.indices.argsort()]

    return of_rows


class _LastLayer(TorchFunctionMode):
    """Keeps the argument of the last linear layer or convolution, with its channels last."""

    argument: Tensor | None = None
    normalised: Tensor | None = None
    """The last result of a layer normalisation on a sequence."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear:
            self.argument = args[0]
        elif func in CONVOLUTIONS:
            self.argument = args[0].movedim(1, -1)
        result = func(*args, **(kwargs or {}))
        if func is functional.layer_norm and result.ndim == 3:
            self.normalised = result
        return result

    def features(self, rows: Inputs, outputs: Tensor) -> Tensor:
        # A text encoder's new head reads one token through untrained layers. All of them say more.
        if self.normalised is not None:
            tokens = self.normalised.shape[:2]
            is_text = all(part.shape[:2] == tokens for part in tensors_in(rows))
            if is_text and padding_mask(rows, tokens) is not None:
                return self.normalised
        if self.argument is not None and len(self.argument) == len(rows):
            return self.argument
        return outputs


def _pooled(features: Tensor, rows: Inputs) -> Tensor:
    """(n, d): the mean over any positions that are not padding."""
    values = features.double().reshape(len(rows), -1, features.shape[-1])
    mask = padding_mask(rows, features.shape[:-1])
    if mask is None:
        return values.mean(1)
    weights = mask.flatten(1)[..., None]
    return values.where(weights, 0).sum(1) / weights.sum(1).clamp(min=1)
