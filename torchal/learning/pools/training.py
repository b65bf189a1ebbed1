"""A model from some of a pool's rows, by the user's own training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchal.learning.pools.maps import stacked
from torchal.learning.pools.pool import copied
from torchal.models.heads import is_linear_estimator, linear_head
from torchal.models.likelihoods import Likelihood
from torchal.models.model import Model
from torchal.pool.chunking import outputs_over

Train = Callable[[Any, Any, Tensor], Any]
"""Takes a copy of the module, rows in the pool's own form and their labels; returns a module."""

_NEVER = 30.0
"""How far below the other logits that of a class with no labels is put."""


@dataclass(frozen=True, eq=False, repr=False)
class Trained:
    """What `train` made of the labels. It stands in for a `Fit`, and has no standard errors."""

    model: Model
    """The Trainer's model, with the trained module as its `module`."""

    def predict(self, x: Any) -> Tensor:
        """The module's output in eval mode, on rows in any form that a pool takes."""
        values = outputs(self.model, x)
        return values.squeeze(1) if values.ndim == 2 else values

    def __repr__(self) -> str:
        return f"Trained({type(self.model.module).__name__})"


def outputs(model: Model, rows: Any) -> Tensor:
    """(n, c), or (n, ...) with NaN past the end of a shorter row, in float64."""
    indices, chunks = zip(*outputs_over(model, rows), strict=True)
    is_ragged = len({chunk.shape[1:] for chunk in chunks}) > 1
    values = stacked([row for chunk in chunks for row in chunk]) if is_ragged else torch.cat(chunks)
    return values[torch.cat(indices).argsort()].double()


def as_told(likelihood: Likelihood, y: Tensor) -> Tensor:
    """Encoded labels, (n, c), as class numbers, or as floats if any has probabilities."""
    labels = likelihood.decode(y)
    return y.squeeze(1) if labels.is_floating_point() or (y.amax(1) < 1).any() else labels


def trained(train: Train, model: Model, x: Any, labels: Tensor, output_count: int) -> Trained:
    if labels.is_floating_point():
        dtype = next(model.module.parameters()).dtype
        labels = labels.to(torch.promote_types(dtype, torch.float32), copy=True)
    with torch.enable_grad():
        module = train(
            copied(model.module), x, labels.to(x.device if torch.is_tensor(x) else "cpu")
        )
    if isinstance(module, nn.Module):
        return Trained(replace(model, module=module))
    if not is_linear_estimator(module):
        raise TypeError(
            f"train returned a {type(module).__name__}; return the trained module, or a fitted "
            "scikit-learn linear model."
        )
    head = linear_head(module, model.likelihood)
    if hasattr(module, "classes_") and model.likelihood.traits(output_count).is_choice:
        head = _with_all_classes(head, module.classes_.tolist(), output_count)
    # It may have been fitted to some of a table's columns, or to all in another order.
    inputs = getattr(module, "feature_names_in_", model.inputs)
    return Trained(Model(head, model.likelihood, model.prior_sd, inputs=inputs))


def _with_all_classes(head: nn.Linear, seen: list[int], count: int) -> nn.Linear:
    """scikit-learn scores only the classes that it has met, so its columns would name others."""
    weight, bias = head.weight.detach(), head.bias.detach()
    # The mean of the logits is never above their largest, whatever the row.
    wide, shift = weight.mean(0).repeat(count, 1), (bias.mean() - _NEVER).repeat(count)
    wide[seen], shift[seen] = weight, bias
    head.weight, head.bias = nn.Parameter(wide), nn.Parameter(shift, head.bias.requires_grad)
    head.out_features = count
    return head
