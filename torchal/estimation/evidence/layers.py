"""A network's layers, found by watching one forward pass for products with its weights."""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchal.models.derivatives.snapshot import gradient, recording
from torchal.models.derivatives.torch_compat import recurrence_input_layer
from torchal.models.model import BoundModel
from torchal.numerics.streams import Streams

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_SUMS = (torch.add, Tensor.add, Tensor.__add__)
_PROBE_ROWS = 4
_FEW_WEIGHTS = 12
SILENT = 1e-60
"""Stands for 0 in weights that must still be told apart by their values."""

_FOUND: WeakKeyDictionary[BoundModel, list["Layer"]] = WeakKeyDictionary()


class Layer(NamedTuple):
    """One affine map, as the places of its parameters in theta."""

    weights: Tensor
    """(units, inputs, taps), with more than one tap only for a convolution."""
    biases: Tensor | None
    """(units,)."""
    is_first: bool
    """Whether no other layer comes before it."""
    reach: Tensor | None = None
    """The derivative of the module's outputs in its units, (c, units), if that is constant."""

    @property
    def places(self) -> Tensor:
        weights = self.weights.flatten()
        return weights if self.biases is None else torch.cat([weights, self.biases])


def layers_of(model: BoundModel, x: Tensor) -> list[Layer]:
    """The layers with free, unbounded weights, in their order, given data sets, (R, n, ...)."""
    if model not in _FOUND:
        has_matrix = any(len(shape) > 1 for shape in model.shapes.values())
        _FOUND[model] = _find(model, x[0, :_PROBE_ROWS]) if has_matrix else []
    return _FOUND[model]


def is_network(model: BoundModel, x: Tensor) -> bool:
    """Whether the module has hidden layers. A few weights written out by hand are a formula."""
    is_formula = len(model.start) <= _FEW_WEIGHTS and not any(
        isinstance(part, nn.Linear) for part in model.module.modules()
    )
    return not is_formula and not model.is_linear and len(layers_of(model, x)) > 1


@recording()
def layer_inputs(model: BoundModel, rows: Tensor) -> list[Tensor]:
    """What each layer is given, (observations, inputs), for as many rows as fit, if all are silent.

    So an input that still varies, or is large, comes through no layer.
    """
    theta, distinct = model.start.clone(), _distinct(model, 0)
    for layer in layers_of(model, rows[None]):
        theta[layer.places] = SILENT**2 * distinct[layer.places]
    with _Watch(model, theta) as watch:
        model.call(theta, rows[:: math.ceil(len(rows) / model.most_rows())])
    return [use.inputs for use in watch.uses]


class _Use(NamedTuple):
    layer: Layer
    weight: Tensor
    inputs: Tensor
    result: Tensor


class _Watch(TorchFunctionMode):
    """Notes the first use of each weight. The module holds copies, so they are known by value."""

    def __init__(self, model: BoundModel, theta: Tensor) -> None:
        super().__init__()
        self.theta, self.uses = theta, list[_Use]()
        free = model.lower.isinf() & model.upper.isinf()
        places = model.unflatten(torch.arange(len(theta), device=theta.device)).values()
        self._unused = [place for place in places if free[place].all()]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if len(args) < 2 or not isinstance(inputs := args[0], Tensor):
            return result
        bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
        if func is functional.linear and (weights := self._claim(args[1])) is not None:
            self._note(weights.reshape(-1, inputs.shape[-1], 1), args[1], bias, inputs, result)
        elif func in _PRODUCTS and (weights := self._claim(args[1])) is not None:
            self._note(
                weights.reshape(inputs.shape[-1], -1).T[..., None], args[1], None, inputs, result
            )
        elif func in _CONVOLUTIONS and inputs.shape[1] == args[1].shape[1]:
            if (weights := self._claim(args[1])) is not None:
                self._note(weights.flatten(2), args[1], bias, inputs.movedim(1, -1), result)
        elif (own := recurrence_input_layer(func, args)) is not None:
            if (weights := self._claim(own[0])) is not None:
                self._note(weights[..., None], *own, inputs, result[0])
        elif func in _SUMS and self.uses and inputs is (last := self.uses[-1]).result:
            layer = last.layer
            biases = self._biases(args[1], layer.weights) if layer.biases is None else layer.biases
            self.uses[-1] = last._replace(layer=layer._replace(biases=biases))
        return result

    def _note(
        self, places: Tensor, weight: Tensor, bias: object, inputs: Tensor, result: Tensor
    ) -> None:
        earlier = [use.weight for use in self.uses if use.weight.requires_grad]
        is_first = not (earlier and inputs.requires_grad) or all(
            slope is None
            for slope in torch.autograd.grad(
                inputs.sum(), earlier, retain_graph=True, allow_unused=True
            )
        )
        layer = Layer(places, self._biases(bias, places), is_first)
        # A copy, since the next operation may work in place.
        inputs = inputs.detach().reshape(-1, places.shape[1]).clone()
        self.uses.append(_Use(layer, weight, inputs, result))

    def _biases(self, candidate: object, weights: Tensor) -> Tensor | None:
        fits = isinstance(candidate, Tensor) and candidate.numel() == len(weights)
        places = self._claim(candidate) if fits else None
        return None if places is None else places.flatten()

    def _claim(self, tensor: object) -> Tensor | None:
        """The places of the parameter that `tensor` is, or is the transpose of."""
        for number, own in enumerate(self._unused):
            for places in (own, own.T) if own.ndim == 2 else (own,):
                alike = isinstance(tensor, Tensor) and tensor.shape == places.shape
                if alike and self.theta[places].equal(tensor):  # type: ignore[arg-type]
                    del self._unused[number]
                    return places
        return None


@recording()
def _find(model: BoundModel, rows: Tensor) -> list[Layer]:
    passes = []
    for seed in range(2):
        with _Watch(model, _distinct(model, seed).requires_grad_()) as watch:
            outputs = model.call(watch.theta, rows.clone())
        passes.append([_slopes(outputs, use) for use in watch.uses])
    layers = []
    for use, *slopes in zip(watch.uses, *passes, strict=False):
        both = torch.cat(slopes)
        is_last = both.any() and torch.allclose(both, both[0], rtol=1e-9, atol=0)
        layers.append(use.layer._replace(reach=both[0] if is_last else None))
    return layers


def _slopes(outputs: Tensor, use: _Use) -> Tensor:
    """Each row's derivative of the outputs in a layer's units, (n, c, units), if it has one."""
    rows, units = len(outputs), len(use.layer.weights)
    if use.result.numel() != rows * units or not use.result.requires_grad:
        return outputs.new_zeros(1)
    slopes = [gradient(output.sum(), use.result).reshape(rows, units) for output in outputs.T]
    return torch.stack(slopes, 1)


def _distinct(model: BoundModel, seed: int) -> Tensor:
    """Parameters of which no two tensors are equal, as they may be at the start."""
    normal = Streams(seed, range(1), model.device).normal("layers", len(model.start))[0]
    theta = model.start.lerp(model.scatter(normal), 0.1)
    return theta.where(model.limits.contain(theta), model.start)
