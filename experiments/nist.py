"""NIST's Statistical Reference Datasets for regression, as modules with certified answers."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, cos, exp, nn, sin

Curve = Callable[..., Tensor]
"""Takes the parameters, (P,), and then each input, (n,)."""


def _decays(b: Tensor, x: Tensor) -> Tensor:
    return b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x)


def _peaks(b: Tensor, x: Tensor) -> Tensor:
    first, second = (b[i] * exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + first + second


def _cubic_ratio(b: Tensor, x: Tensor) -> Tensor:
    return (b[0] + x * (b[1] + x * (b[2] + x * b[3]))) / (1 + x * (b[4] + x * (b[5] + x * b[6])))


def _cycles(b: Tensor, x: Tensor) -> Tensor:
    year, first, second = (2 * math.pi * x / period for period in (12, b[3], b[6]))
    seasons = b[0] + b[1] * cos(year) + b[2] * sin(year)
    return seasons + b[4] * cos(first) + b[5] * sin(first) + b[7] * cos(second) + b[8] * sin(second)


def _saturation(b: Tensor, x: Tensor) -> Tensor:
    return b[0] * (1 - exp(-b[1] * x))


def _echo(b: Tensor, x: Tensor) -> Tensor:
    return exp(-b[0] * x) / (b[1] + b[2] * x)


NONLINEAR: dict[str, Curve] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _echo,
    "Chwirut2": _echo,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _peaks,
    "Gauss2": _peaks,
    "Gauss3": _peaks,
    "Hahn1": _cubic_ratio,
    "Kirby2": lambda b, x: (b[0] + x * (b[1] + x * b[2])) / (1 + x * (b[3] + x * b[4])),
    "Lanczos1": _decays,
    "Lanczos2": _decays,
    "Lanczos3": _decays,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, weeks, heat: b[0] - b[1] * weeks * exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - torch.atan(b[2] / (x - b[3])) / math.pi,
    "Thurber": _cubic_ratio,
}

LINEAR = (
    *("Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius"),
    *(f"Wampler{number}" for number in range(1, 6)),
)


class Regression(nn.Module):
    """A curve whose parameters are one vector, `b`."""

    def __init__(self, curve: Curve, start: np.ndarray) -> None:
        super().__init__()
        self.curve = curve
        self.b = nn.Parameter(torch.tensor(start, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return self.curve(self.b, *x.unbind(1))


@dataclass(frozen=True)
class Problem:
    x: np.ndarray
    """(n, k). For a linear problem, the design matrix."""
    y: np.ndarray
    estimates: np.ndarray
    errors: np.ndarray
    starts: np.ndarray
    """NIST's far and near starts, (2, P); none for a linear problem."""


def read_problem(folder: Path, name: str) -> Problem:
    text = (folder / ("linear" if name in LINEAR else "nonlinear") / f"{name}.dat").read_text()
    data = np.loadtxt(text.splitlines()[60:])
    listed = re.findall(r"^\s*[bB](\d+)\s+=?([-+.\deE ]+)$", text, flags=re.MULTILINE)
    table = np.loadtxt([numbers for _, numbers in listed], ndmin=2).T
    x, y = data[:, 1:], np.log(data[:, 0]) if name == "Nelson" else data[:, 0]
    if name == "Longley":
        x = np.column_stack([np.ones(len(x)), x])
    elif name in LINEAR:
        x = x ** np.array([int(power) for power, _ in listed])
    return Problem(x, y, table[-2], table[-1], table[:-2])


def correct_digits(found: Tensor | np.ndarray, certified: np.ndarray) -> float:
    """The fewest significant digits on which any entry agrees, up to the 15 that NIST prints."""
    error = np.abs(np.asarray(found) - certified) / np.where(certified == 0, 1, np.abs(certified))
    return float(-np.log10(np.nan_to_num(error, nan=1).max().clip(1e-15, 1)))
