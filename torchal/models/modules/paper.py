"""The two models of Kanamori's paper. Nothing in the library treats them specially."""

import torch
from torch import Tensor, nn

from torchal.models.arrays import require_count, require_row_shape


class Polynomial(nn.Module):
    """c[0] + c[1] x + ... + c[degree] x^degree in one input, starting at 0.

    The parameter is named `coefficients`. This is eq. 4.4 of Kanamori's paper.
    """

    def __init__(self, degree: int) -> None:
        super().__init__()
        self.degree = require_count(degree, "degree", minimum=0)
        self.coefficients = nn.Parameter(torch.zeros(degree + 1, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        x = _rows(x, 1, "Polynomial")[:, 0]
        value = torch.zeros_like(x, dtype=self.coefficients.dtype)
        for coefficient in reversed(self.coefficients.unbind()):
            value = value * x + coefficient
        return value

    def extra_repr(self) -> str:
        return f"degree={self.degree}"


class SigmoidPerceptron(nn.Module):
    """The sum over i of amplitude[i] sigmoid(weight[i] . x + bias[i]).

    Parameters start as N(0, 1) draws that depend on `seed` alone. This is eq. 4.1 of Kanamori's
    paper.
    """

    def __init__(self, hidden: int, inputs: int = 1, *, seed: int = 0) -> None:
        super().__init__()
        self.hidden = require_count(hidden, "hidden")
        self.inputs = require_count(inputs, "inputs")
        generator = torch.Generator().manual_seed(seed)

        def draw(*shape: int) -> nn.Parameter:
            values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
            return nn.Parameter(values.to(torch.get_default_device()))

        self.amplitude = draw(hidden)
        self.weight = draw(hidden, inputs)
        self.bias = draw(hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = _rows(x, self.inputs, "SigmoidPerceptron").to(self.weight.dtype)
        return torch.sigmoid(nn.functional.linear(x, self.weight, self.bias)) @ self.amplitude

    def extra_repr(self) -> str:
        return f"hidden={self.hidden}, inputs={self.inputs}"


def _rows(x: Tensor, inputs: int, owner: str) -> Tensor:
    rows = x[:, None] if x.ndim == 1 else x
    require_row_shape(rows.shape[1:], "x", (inputs,), owner)
    return rows
