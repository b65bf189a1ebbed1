"""Named curves that find their own starting values.

Each is linear in some parameters. The others are searched on a grid that spans the inputs, with
the linear ones solved exactly at every node, so the start follows the units of x and y.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from torchal.errors import UndefinedError
from torchal.models.arrays import require_positive
from torchal.models.modules.formula import Formula
from torchal.numerics.chunks import slices, tile_size

_SEARCH_ROWS = 256
_DOSES = (
    "doses or concentrations of 0 or more. If these are logarithms, give the doses themselves: "
    "10^x for log10"
)


class Curve(Formula):
    """A formula in one input, whose fits need no guesses."""

    template: ClassVar[str]
    """The right side of the formula, with {x} for the input."""
    defaults: ClassVar[Mapping[str, float]]
    positive_parameters: ClassVar[tuple[str, ...]]
    linear_parameters: ClassVar[tuple[str, ...]]
    domain: ClassVar[str | None] = _DOSES
    """What to say of an input below 0, if the curve has no meaning there."""

    def __init__(self, input: str | None = None, **guesses: float) -> None:
        self._define(self.template, input, guesses)

    def _define(
        self, template: str, input: str | None, guesses: Mapping[str, float], *others: str
    ) -> None:
        if unknown := [name for name in guesses if name not in self.defaults]:
            raise ValueError(
                f"{type(self).__name__} has no parameter {unknown[0]!r}; its parameters are "
                f"{list(self.defaults)}."
            )
        inputs = [input or "x", *others]
        text = template.format(x=_quoted(inputs[0]), dose=_quoted(inputs[-1]))
        super().__init__(text, {**self.defaults, **guesses}, inputs=inputs)
        for name in self.positive_parameters:
            require_positive(guesses.get(name, 1.0), name)
        if input is None:
            self.input_names = None

    def check_inputs(self, rows: Tensor, name: str) -> None:
        """Raise an UndefinedError for the first of the `rows` that is outside the domain."""
        values = rows.flatten(1)[:, 0]
        if self.domain is not None and (values < 0).any():
            row = int((values < 0).nonzero()[0])
            column = self.input_names[0] if self.input_names else name
            raise UndefinedError(
                f"{column} holds {values[row]:g}, but this curve takes {self.domain}.", row
            )

    def grid(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        """Values to try, each (R, G), given the least and greatest input above 0, each (R, 1)."""
        raise NotImplementedError

    @torch.no_grad()
    def starting_values(self, x: Tensor, y: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """Each parameter, (R,), for R data sets: `x` is (R, n, k), `y` and `weights` (R, n, 1)."""
        if x.shape[1] > _SEARCH_ROWS:
            ranks = torch.linspace(0, x.shape[1] - 1, _SEARCH_ROWS, dtype=x.dtype, device=x.device)
            kept = x[..., :1].argsort(dim=1, stable=True)[:, ranks.long()]
            x, y, weights = (part.take_along_dim(kept, 1) for part in (x, y, weights))
        sizes = x[..., 0].abs()
        high = sizes.amax(1, keepdim=True)
        high = high.masked_fill(high == 0, 1)
        grid = self.grid(torch.where(sizes > 0, sizes, high).amin(1, keepdim=True), high)
        nodes = max(values.shape[1] for values in grid.values())
        found = [
            self._best({k: v[part] for k, v in grid.items()}, x[part], y[part], weights[part])
            for part in slices(len(x), tile_size(x.device) // (nodes * x.shape[1]))
        ]
        return {name: torch.cat([part[name] for part in found]) for name in found[0]}

    def _best(
        self, grid: dict[str, Tensor], x: Tensor, y: Tensor, weights: Tensor
    ) -> dict[str, Tensor]:
        held = {name: p for name, p in self.named_parameters() if not p.requires_grad}
        free = [name for name in self.linear_parameters if name not in held]
        shape = (*next(iter(grid.values())).shape, x.shape[1])
        values = {name: nodes[..., None] for name, nodes in grid.items()} | held
        values |= dict(zip(self._inputs, x[:, None].unbind(-1), strict=True))
        values = {name: value.expand(shape).flatten() for name, value in values.items()}

        def curve(unit: str | None) -> Tensor:
            linear = {name: self._solved(name, x.new_tensor(float(name == unit))) for name in free}
            return self._expression(values | linear).view(shape)

        scale, offset = weights.mT.sqrt(), curve(None)
        residuals = (y.mT - offset) * scale
        if free:
            basis = torch.stack([(curve(name) - offset) * scale for name in free], dim=-1)
            coefficients = _least_squares(basis, residuals)
            residuals = residuals - (basis @ coefficients[..., None])[..., 0]
            grid = grid | {k: self._solved(k, coefficients[..., i]) for i, k in enumerate(free)}
        best = residuals.square().sum(-1).nan_to_num(math.inf).argmin(1, keepdim=True)
        return {name: nodes.take_along_dim(best, 1)[:, 0] for name, nodes in grid.items()}

    def _solved(self, name: str, coefficient: Tensor) -> Tensor:
        """The value of a linear parameter at which its term has this coefficient."""
        return coefficient


class MichaelisMenten(Curve):
    """Vm x / (K + x): a rate that saturates at Vm, and is half of that at K.

    `input` names its column, and keywords are guesses, which a design needs and a fit does not.
    """

    template = "Vm*{x}/(K + {x})"
    defaults: ClassVar = {"Vm": 1.0, "K": 1.0}
    positive_parameters = ("K",)
    linear_parameters = ("Vm",)

    def grid(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        return {"K": _geometric(low / 4, high * 4, 32)}


class Emax(Curve):
    """E0 + Emax x / (ED50 + x): a baseline plus a saturating effect.

    `input` names its column, and keywords are guesses, which a design needs and a fit does not.
    """

    template = "E0 + Emax*{x}/(ED50 + {x})"
    defaults: ClassVar = {"E0": 0.0, "Emax": 1.0, "ED50": 1.0}
    positive_parameters = ("ED50",)
    linear_parameters = ("E0", "Emax")

    def grid(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        return {"ED50": _geometric(low / 4, high * 4, 32)}


class FourParameterLogistic(Curve):
    """Einf + (E0 - Einf) / (1 + (x / EC50)^slope): from E0 at dose 0 to Einf, rising or falling.

    The slope is positive, so each curve has one set of parameters. For an inhibitor, EC50 is the
    IC50.

    `input` names its column, and keywords are guesses, which a design needs and a fit does not.
    """

    template = "Einf + (E0 - Einf)/(1 + ({x}/EC50)^slope)"
    defaults: ClassVar = {"E0": 1.0, "Einf": 0.0, "EC50": 1.0, "slope": 1.0}
    positive_parameters = ("EC50", "slope")
    linear_parameters = ("E0", "Einf")

    def grid(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        slopes = _geometric(torch.full_like(low, 0.5), torch.full_like(low, 8), 5)
        return _crossed(EC50=_geometric(low / 2, high * 2, 32), slope=slopes)


class ExponentialDecay(Curve):
    """baseline + amplitude exp(-rate x). Freeze `baseline` for a decay to 0.

    `input` names its column, and keywords are guesses, which a design needs and a fit does not.
    """

    template = "baseline + amplitude*exp(-rate*{x})"
    defaults: ClassVar = {"baseline": 0.0, "amplitude": 1.0, "rate": 1.0}
    positive_parameters = ("rate",)
    linear_parameters = ("baseline", "amplitude")
    domain = None

    def grid(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        # Where the inputs begin late, a fast decay still fits, with a huge amplitude.
        return {"rate": _geometric(0.05 / high, torch.maximum(3 / low, 20 / high), 40)}


class OneCompartment(Curve):
    """The concentration at time x after an oral dose, absorbed at rate ka and eliminated at ke.

    It is dose ka (exp(-ke x) - exp(-ka x)) / (V (ka - ke)), written so that ka may equal ke.
    `dose` is a number, or the name of a second input. Swapping the rates and rescaling V gives the
    same curve, so the start keeps them in the order of the guesses: by default, ka > ke.

    `input` names its column, and keywords are guesses, which a design needs and a fit does not.
    """

    template = "{dose}*ka*{x}*exp(-min(ka, ke)*{x})*exprel(-abs(ka - ke)*{x})/V"
    defaults: ClassVar = {"ka": 1.0, "ke": 0.1, "V": 1.0}
    positive_parameters = ("ka", "ke", "V")
    linear_parameters = ("V",)
    domain = "times of 0 or more since the dose; leave out readings from before it"

    def __init__(
        self, input: str | None = None, *, dose: float | str = 1.0, **guesses: float
    ) -> None:
        if isinstance(dose, str):
            self._define(self.template, input or "time", guesses, dose)
        else:
            amount = repr(require_positive(dose, "dose"))
            self._define(self.template.replace("{dose}", amount), input, guesses)

    def grid(self, low: Tensor, high: Tensor) -> dict[str, Tensor]:
        rates = _geometric(0.1 / high, 5 / low, 24)
        slow, fast = torch.triu_indices(24, 24, offset=1, device=low.device)
        usual = self.get_parameter("ka") >= self.get_parameter("ke")
        return {
            "ka": rates[:, torch.where(usual, fast, slow)],
            "ke": rates[:, torch.where(usual, slow, fast)],
        }

    def _solved(self, name: str, coefficient: Tensor) -> Tensor:
        return 1 / coefficient


CURVES: dict[str, type[Curve]] = {
    "michaelis-menten": MichaelisMenten,
    "emax": Emax,
    "four-parameter-logistic": FourParameterLogistic,
    "exponential-decay": ExponentialDecay,
    "one-compartment": OneCompartment,
}


def _quoted(name: str) -> str:
    if not isinstance(name, str) or "`" in name:
        raise ValueError(
            f"input={name!r} is not valid; use a column's name, without backticks. Guesses are "
            "passed by keyword."
        )
    return name if name.isidentifier() else f"`{name}`"


def _geometric(low: Tensor, high: Tensor, count: int) -> Tensor:
    return low * (high / low) ** torch.linspace(0, 1, count, dtype=low.dtype, device=low.device)


def _crossed(**axes: Tensor) -> dict[str, Tensor]:
    (first, rows), (second, columns) = axes.items()
    return {
        first: rows.repeat_interleave(columns.shape[1], dim=1),
        second: columns.repeat(1, rows.shape[1]),
    }


def _least_squares(basis: Tensor, target: Tensor) -> Tensor:
    """Coefficients, (..., L), for (..., n, L) and (..., n). A slight ridge suits a mere start."""
    gram = basis.mT @ basis
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal += 1e-10 * diagonal + (diagonal == 0)
    return torch.linalg.solve_ex(gram, basis.mT @ target[..., None]).result[..., 0]
