"""Functions of the parameters, their gradients, and the names of the parameters' entries."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchal.models.derivatives.snapshot import gradient, recording
from torchal.models.model import BoundModel

Quantity: TypeAlias = Callable[[dict[str, Tensor]], Any] | str
"""A function of the dict of trainable parameters, or the name of a parameter or of an entry."""

_EXITS = (Tensor.__float__, Tensor.__array__, Tensor.item, Tensor.tolist, torch.tensor)


def entry_names(model: BoundModel) -> list[str]:
    """A name for each of the P entries, such as "K" or "weight[0,1]"."""
    return [
        name if shape.numel() == 1 else f"{name}[{','.join(map(str, index))}]"
        for name, shape in model.shapes.items()
        for index in product(*map(range, shape))
    ]


def entry_indices(model: BoundModel, names: Iterable[str], setting: str) -> list[int]:
    """Where the named parameters, or single entries, lie in the flat vector."""
    places = model.unflatten(torch.arange(len(model.start), device="cpu"))
    known = {name: [index] for index, name in enumerate(entry_names(model))}
    known |= {name: indices.flatten().tolist() for name, indices in places.items()}
    indices = []
    for name in names:
        found = known.get(name) or known.get(str(name).replace(" ", ""))
        if found is None:
            raise ValueError(
                f"{setting} names {name!r}, but the trainable parameters are "
                f"{list(places)[:30]}; use one of those, or an entry such as "
                f"{entry_names(model)[-1]!r}."
            )
        indices += found
    return indices


def quantity_jacobian(
    model: BoundModel, quantity: Quantity, theta: Tensor
) -> tuple[Tensor, Tensor]:
    """The quantity's values, (R, q), and their derivatives, (R, q, P), at `theta`, (R, P)."""
    if isinstance(quantity, str):
        indices = entry_indices(model, [quantity], "The quantity")
        identity = torch.eye(theta.shape[1], dtype=theta.dtype, device=theta.device)
        return theta[:, indices], identity[indices].expand(len(theta), -1, -1)

    def evaluate(vector: Tensor) -> Tensor:
        with _StaysInTorch():
            return _as_vector(quantity(_Parameters(model.unflatten(vector))))

    with recording():
        leaf = theta.detach().clone().requires_grad_()
        try:
            values = torch.vmap(evaluate)(leaf) if len(leaf) > 1 else evaluate(leaf[0])[None]
        except RuntimeError:  # such as a branch on a parameter's value
            values = torch.stack([evaluate(vector) for vector in leaf])
        if not values.requires_grad:
            raise ValueError(
                "The quantity does not depend on the parameters that it is given; compute it from "
                "its argument, with torch functions in place of math or NumPy ones."
            )
        columns = [gradient(column.sum(), leaf) for column in values.unbind(1)]
    return values.detach(), torch.stack(columns, dim=1)


class _Parameters(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise ValueError(
            f"The quantity asks for {name!r}, but the trainable parameters are {list(self)[:30]}; "
            "use those, and write a frozen one as a number."
        )


class _StaysInTorch(TorchFunctionMode):
    """Refuses to turn a parameter into a plain number, whose share of the error would be lost."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXITS and args:
            parts = args[0] if isinstance(args[0], list | tuple) else args[:1]
            if any(isinstance(part, Tensor) and part.requires_grad for part in parts):
                raise ValueError(
                    "The quantity passes a parameter through math, NumPy, float(), .item() or "
                    "torch.tensor(), which hides its uncertainty; use torch functions instead."
                )
        return func(*args, **(kwargs or {}))


def _as_vector(value: Any) -> Tensor:
    parts = value if isinstance(value, list | tuple) else [value]
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(
            f"The quantity returned {value!r}; it must return a tensor, or a list of tensors, "
            "computed from the parameters with torch functions."
        )
    return torch.cat([part.flatten() for part in parts])
