"""A model from some of a pool's rows, by the user's own training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchal.learning.pools.pool import copied
from torchal.models.heads import is_linear_estimator, linear_head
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
        return outputs(self.model, x).squeeze(1)

    def __repr__(self) -> str:
        return f"Trained({type(self.model.module).__name__})"


def outputs(model: Model, rows: Any) -> Tensor:
    """(n, c), in float64."""
    return torch.cat([chunk for _, chunk in outputs_over(model, rows)]).double()


def trained(train: Train, model: Model, x: Any, y: Tensor) -> Trained:
    """`y`, (n, c), is as the likelihood encodes it."""
    labels = model.likelihood.decode(y)
    if labels.is_floating_point() or not (y.amax(1) == 1).all():  # or classes with probabilities
        dtype = next(model.module.parameters()).dtype
        labels = y.squeeze(1).to(torch.promote_types(dtype, torch.float32), copy=True)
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
    if hasattr(module, "classes_") and model.likelihood.traits(y.shape[1]).is_choice:
        head = _with_all_classes(head, module.classes_.tolist(), y.shape[1])
    return Trained(replace(model, module=head, frozen=(), forward=None))


def _with_all_classes(head: nn.Linear, seen: list[int], count: int) -> nn.Linear:
    """scikit-learn scores only the classes that it has met, so its columns would name others."""
    weight, bias = head.weight.detach(), head.bias.detach()
    # The mean of the logits is never above their largest, whatever the row.
    wide, shift = weight.mean(0).repeat(count, 1), (bias.mean() - _NEVER).repeat(count)
    wide[seen], shift[seen] = weight, bias
    head.weight, head.bias = nn.Parameter(wide), nn.Parameter(shift, head.bias.requires_grad)
    head.out_features = count
    return head
