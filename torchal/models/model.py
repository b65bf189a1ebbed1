"""A module, a likelihood and a prior, and the Fisher information that they imply."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Self

import torch
from torch import Tensor, nn

from torchal.errors import UndefinedError
from torchal.models.arrays import (
    Array,
    as_names,
    finite_rows,
    require_finite,
    require_positive,
)
from torchal.models.bounds import Bounds, no_limits, read_limits, require_parameters
from torchal.models.columns import Columns, column_names
from torchal.models.derivatives.batch import Forward
from torchal.models.derivatives.function import ModuleFunction
from torchal.models.group_sd import Random, read_random
from torchal.models.heads import is_linear_estimator, linear_head
from torchal.models.likelihoods import Likelihood
from torchal.numerics.chunks import halving_tiles, slices, tile_size
from torchal.numerics.linalg import gram, root_of_tiles

NARROW = 64
"""With so few derivatives a row, a gradient is hardly cheaper than a Jacobian."""

_LONG = 2048


@dataclass(frozen=True)
class Model:
    """Any `nn.Module` plus a likelihood. The module is never changed.

    Its current trainable parameters are the start of a fit and the guess at which information is
    computed. `prior_sd=s` puts an N(0, s^2) prior on each of them, and with `"auto"` a fit
    chooses the widths by the evidence.

    The other settings take names from `named_parameters()`: `bounds={"K": (0, 10)}`, with None for
    no limit; `positive=["K"]`; and `frozen=["slope"]`, which acts as `requires_grad=False` does.

    In a fit to groups, each has its own value of the `separate` parameters, and the `random` ones
    vary between them: on the log scale if positive. `random={"ka": 0.8}` guesses that sd, and a
    `GroupSd` states it or gives it a prior.

    `inputs` names the columns of a module that does not name its own, so that tables are matched
    to them. Without it, each call takes the names from its first table or named space.

    `forward=lambda module, batch: ...` is for a module that is not simply called on its inputs. A
    fitted scikit-learn linear model may stand in for `module`, and becomes an `nn.Linear`.
    """

    module: nn.Module
    likelihood: Likelihood
    prior_sd: float | Literal["auto"] | None = None
    bounds: Bounds = field(default_factory=dict, kw_only=True, hash=False)
    positive: Collection[str] = field(default=(), kw_only=True)
    frozen: Collection[str] = field(default=(), kw_only=True)
    separate: Collection[str] = field(default=(), kw_only=True)
    random: Random = field(default=(), kw_only=True, hash=False)
    inputs: Sequence[str] | None = field(default=None, kw_only=True)
    forward: Forward | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.likelihood, Likelihood):
            raise TypeError(
                f"likelihood={self.likelihood!r} is not valid; pass one such as Gaussian(sd=0.3)."
            )
        if not isinstance(self.module, nn.Module):
            if not is_linear_estimator(self.module):
                raise TypeError(
                    f"module={self.module!r} is not valid; pass an nn.Module instance, or a fitted "
                    "scikit-learn linear model."
                )
            if self.inputs is None and hasattr(self.module, "feature_names_in_"):
                object.__setattr__(self, "inputs", self.module.feature_names_in_)
            object.__setattr__(self, "module", linear_head(self.module, self.likelihood))
        if self.forward is not None and not callable(self.forward):
            raise TypeError(
                f"forward={self.forward!r} is not valid; pass lambda module, batch: ..."
            )
        if self.prior_sd is not None and self.prior_sd != "auto":
            require_positive(self.prior_sd, "prior_sd")
        if not isinstance(self.bounds, Mapping):
            raise TypeError(f"bounds={self.bounds!r} is not valid; pass {{name: (low, high)}}.")
        object.__setattr__(self, "bounds", dict(self.bounds))
        for setting in ("positive", "frozen", "separate"):
            object.__setattr__(self, setting, as_names(getattr(self, setting), setting))
        for setting in ("bounds", "positive", "frozen", "separate"):
            require_parameters(self.module, getattr(self, setting), setting)
        object.__setattr__(self, "random", read_random(self.random))
        if both := [name for name in self.random if name.split("[")[0] in self.separate]:
            raise ValueError(f"{both[0]} is both separate and random; choose one.")
        if self.inputs is not None:
            names = (self.inputs,) if isinstance(self.inputs, str) else tuple(self.inputs)
            if len(set(names)) < len(names) or Columns.of(self.module, names).names != names:
                raise ValueError(
                    f"inputs={self.inputs!r} is not valid; name each column once, and leave it "
                    "out for a module that names its own."
                )
            object.__setattr__(self, "inputs", names)

    @property
    def columns(self) -> Columns:
        # What is known of a row before any is seen.
        return Columns.of(self.module, self.inputs)

    def named_by(self, *sources: object) -> "Model":
        # This model, with the names of the first table or space that has any, if it has none.
        names = None if self.columns.names else next(filter(None, map(column_names, sources)), None)
        return self if names is None else dataclasses.replace(self, inputs=names)

    def require_one_group(self, user: str, remedy: str = "") -> None:
        # Only a fit is told each row's group. Elsewhere these settings would be ignored.
        if setting := "separate" if self.separate else "random" if self.random else None:
            raise ValueError(
                f"{user} cannot serve a model with {setting}={list(getattr(self, setting))}, which "
                f"is for fit(groups=); for one group, pass dataclasses.replace(model, "
                f"separate=(), random=()).{remedy and ' '}{remedy}"
            )

    @property
    def stated_prior_sd(self) -> float | None:
        # The prior's width, unless there is none or a fit has yet to choose it.
        return None if self.prior_sd == "auto" else self.prior_sd

    @property
    def device(self) -> torch.device:
        """Where the module's parameters are, and so where all work on the model is done."""
        device = next((p.device for p in self.module.parameters()), torch.device("cpu"))
        if device.type == "mps":
            raise ValueError(
                "The module is on 'mps', which has no float64, and torchal needs that; move it "
                "with module.cpu()."
            )
        return device

    def rows(self, values: Array, name: str = "x") -> Tensor:
        """Inputs as float64 rows. Columns are matched by name if the inputs have names."""
        return self.columns.rows(values, name, self.device)


def require_model(model: object, examples: str = "") -> None:
    if not isinstance(model, Model):
        raise TypeError(
            f"model is a {type(model).__name__}; pass Model(module, likelihood){examples}."
        )


class BoundModel(ModuleFunction):
    """A model's snapshot for inputs like `rows`, on their device, batched over replicates.

    `theta` is (R, P), and `x` is (R, n, ...) or (1, n, ...).
    """

    _seeks_start = True

    def __init__(self, model: Model, rows: Tensor) -> None:
        self._model = model
        self.columns = dataclasses.replace(model.columns, shape=tuple(rows.shape[1:]))
        super().__init__(model.module, rows, model.frozen, model.forward)
        self.likelihood = model.likelihood
        self.likelihood.check_last_step(self.last_step)
        self.device = rows.device
        prior_sd = model.stated_prior_sd
        self.has_prior, self.learns_prior = prior_sd is not None, model.prior_sd == "auto"
        self.prior_precision = torch.full_like(self.start, (prior_sd or torch.inf) ** -2)
        named = self.unflatten(self.start)
        limits = read_limits(self.module, named, model.bounds, model.positive)
        self.is_bounded = limits is not None
        self.limits = limits or no_limits(self.start)
        self.lower, self.upper, self.positive = self.limits

    def rows(self, values: Array, name: str = "x") -> Tensor:
        """More inputs, as `Model.rows` gives them, which must be like those that were bound."""
        return self.columns.rows(values, name, self.device)

    def data_start(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor | None:
        """The start, (R, P), that the module finds from data, if it has `starting_values`.

        `y`, (R, n, c), is on the scale of the module's output, and `weights` is (R, n).
        """
        find = getattr(self.module, "starting_values", None)
        if find is None or not self._seeks_start:
            return None
        known = y.isfinite()
        weights = known.to(y.dtype) if weights is None else known * weights[..., None]
        found = find(x.expand(len(y), *x.shape[1:]), torch.where(known, y, 0.0), weights)
        parts = [
            found.get(name, own).expand(len(y), *own.shape).reshape(len(y), -1)
            for name, own in self.unflatten(self.start).items()
        ]
        theta = torch.cat(parts, dim=1).clamp(self.lower, self.upper)
        return torch.where(theta.isfinite() & self.limits.contain(theta), theta, self.start)

    def at(self, theta: Tensor) -> Model:
        """A new model whose module holds `theta`, (P,)."""
        return dataclasses.replace(self._model, module=self.module_at(theta))

    def copy(self) -> Self:
        """A shallow one, which shares the recorded operations as `copy.copy` would not."""
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        return model

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        model = self.copy()
        model.likelihood = likelihood
        model._model = dataclasses.replace(self._model, likelihood=likelihood)
        return model

    def without_data_start(self) -> Self:
        model = self.copy()
        model._seeks_start = False
        return model

    def factors(self, theta: Tensor, x: Tensor) -> Tensor:
        """Fisher factors F, (R, n, c, P): a row's information is F'F."""
        return self.likelihood.factors(*self.jacobian(theta, x))

    def tiles(
        self, replicates: int, rows: int, *, jacobian: bool = True
    ) -> tuple[list[slice], list[slice]]:
        """Slices of the replicates and of the rows, such that one pair's Jacobian is small.

        With `jacobian=False` they are sized for a forward and a backward pass alone.
        """
        count, outputs = self.start.shape[0], self.output_count
        inputs = math.prod(self.row_shape)
        if not jacobian and replicates == 1 and self.is_linear:
            width, least = max(count, inputs, 8 * outputs), 64
        elif jacobian or count <= NARROW:
            # A tile much shorter than it is wide would spend its time on the P x P result.
            width, least = count * outputs, -(-4 * count // outputs)
        else:
            width, least = max(8 * inputs, outputs, 128), 64
        size = tile_size(self.device)
        if jacobian and outputs == 1:  # each column costs operations of its own, so keep it long
            least = max(least, min(4 * size // width, _LONG))
        capacity = max(size // width, least)
        capacity = min(capacity, self.most_rows(jacobian=jacobian))
        if 0 < replicates * rows <= capacity:
            return [slice(0, replicates)], [slice(0, rows)]
        return slices(replicates, capacity // rows), slices(rows, capacity)

    def information_root(self, theta: Tensor, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """U, (R, P, P), with U'U the rows' summed information, without the prior.

        `weights` are one for each row, (R, n), or for each output, (R, n, c).
        """
        x = x.expand(len(theta), *x.shape[1:])
        if weights is not None:
            weights = (weights if weights.ndim == 3 else weights[..., None]).expand(
                *x.shape[:2], -1
            )
        groups, parts = self.tiles(len(theta), x.shape[1])

        def tiles(group: slice) -> Iterator[Tensor]:
            for part in parts:
                factors = self.factors(theta[group], x[group, part])
                if weights is not None:
                    factors = factors * weights[group, part, :, None].sqrt()
                yield factors.flatten(1, 2)

        return torch.cat([root_of_tiles(partial(tiles, group)) for group in groups])


@halving_tiles
def fisher(model: Model, x: Array) -> Tensor:
    """The mean expected information per row of `x`, (P, P), at the module's current parameters.

    Parameters are in the order of the trainable `named_parameters()`. The prior is left out, and
    an unknown sd counts as 1.
    """
    model.require_one_group(
        "fisher", "For the errors that subjects would give, use score(groups=)."
    )
    rows = model.rows(x)
    bound = BoundModel(model, rows)
    information = bound.start.new_zeros(len(bound.start), len(bound.start))
    for part in bound.tiles(1, len(rows))[1]:
        outputs, jacobian = bound.jacobian(bound.start[None], rows[None, part])
        factors = bound.likelihood.factors(outputs, jacobian)
        information += gram(factors.flatten(1, 2))[0]
        if not (information.trace() + outputs.sum()).isfinite():
            require_defined(outputs[0], jacobian[0], rows[part], first_row=part.start)
            require_finite(factors[0].square(), "The information", first_row=part.start)
    return information.div_(len(rows))


def require_defined(outputs: Tensor, jacobian: Tensor, rows: Tensor, first_row: int = 0) -> None:
    """Name the first row whose outputs, (n, c), or Jacobian, (n, c, P), are not finite."""
    if (outputs.sum() + jacobian.sum()).isfinite():
        return
    remedies = {
        "output": "change the parameters, or leave the row out",
        "gradient": "keep parameters off a point such as 0 in sqrt(b). If the row is a limit, such "
        "as dose 0 in x**h or log(x), use a Formula, or replace the input by 1 with torch.where "
        "before the operation and mask the result after it",
    }
    for (part, remedy), values in zip(remedies.items(), (outputs, jacobian), strict=True):
        (bad,) = torch.where(~finite_rows(values))
        if len(bad):
            row = int(bad[0])
            kind = "NaN" if values[row].isnan().any() else "infinite"
            raise UndefinedError(
                f"The model's {part} is {kind} in row {first_row + row}, whose inputs begin "
                f"{rows[row].flatten()[:6].tolist()}; {remedy}.",
                first_row + row,
            )
