"""A model, a criterion and the runs already made: what any design for them is judged by."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchal.design.criteria import AOptimal, Criterion, require_criterion
from torchal.design.layouts import nearest_rows
from torchal.design.objectives import TraceCriterion
from torchal.design.scenarios import scenarios
from torchal.design.spaces import Bins, Points, Space, require_space
from torchal.design.whitening import Information, compress
from torchal.models.data import Array, as_tensor
from torchal.models.model import BoundModel, Model, require_defined
from torchal.models.quantities import entry_names

Cost: TypeAlias = Callable[[Tensor], Array] | Array
"""The cost of a run: one number, one for each of a space's points, or a function of rows."""

MAX_PARAMETERS = 2000
MAX_FACTORS = 2**28
"""The most numbers (2 GB) that the candidates' Fisher factors may take."""


class Cells(NamedTuple):
    points: Tensor
    """(K, ...): the inputs, or the centres of bins."""
    factors: Tensor
    """(S, K, m, P)"""
    costs: Tensor
    """(K,)"""

    def take(self, index: Tensor) -> "Cells":
        return Cells(self.points[index], self.factors[:, index], self.costs[index])

    def join(self, other: "Cells") -> "Cells":
        return Cells(*map(torch.cat, zip(self, other, strict=True), (0, 1, 0)))


class Problem:
    """S is the number of parameter scenarios. Information here is a total, not a mean."""

    def __init__(
        self,
        model: Model,
        space: Space,
        criterion: Criterion,
        *,
        given: Array | None = None,
        cost: Cost | None = None,
        over: Any = None,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(
                f"model is a {type(model).__name__}; pass Model(module, likelihood), or fit.model."
            )
        self.space = require_space(space).bind(model)
        self.criterion = require_criterion(criterion)
        self.cost = cost
        self.model = BoundModel(model, self.space.cells(model.device)[0].flatten(0, 1))
        self.theta = scenarios(self.model, over)
        self._require_size()
        self.given = None if given is None or _is_empty(given) else self.model.rows(given, "given")
        self.given_count = 0 if self.given is None else len(self.given)
        self.fixed = self.fixed_at(self.theta)
        """(S, rows, P): the root of the prior's and the given rows' information."""
        self.matrix = self.criterion.matrix(
            self.model, self.theta, lambda: self.space.uniform(self.model.device)
        )
        self.target = self.fixed[:, :0] if self.matrix.target is None else self.matrix.target
        self._require_target()

    def candidates(self) -> Cells:
        """The space's cells, once they are known to be able to estimate the target."""
        cells = self.cells_of(self.space)
        mean = compress(cells.factors.flatten(1, 2)) / len(cells.points) ** 0.5
        self.reference = Information.of(mean, self.fixed)
        """The information of one run spread over the whole space, and of what is given."""
        self.redundant = self._check_identifiable()
        return cells

    def cells_of(self, space: Space) -> Cells:
        nodes, weights = space.cells(self.model.device)
        factors = self.factors(nodes.flatten(0, 1)).unflatten(1, nodes.shape[:2])
        listed = self._listed_costs if space is self.space else None
        costs = (self.costs(nodes.flatten(0, 1)) if listed is None else listed).view(len(nodes), -1)
        if len(weights) == 1:
            return Cells(nodes[:, 0], factors[:, :, 0], costs[:, 0])
        factors = compress((factors * weights.sqrt()[:, None, None]).flatten(2, 3))
        return Cells(weights @ nodes, factors, costs.expand(nodes.shape[:2]) @ weights)

    def cells(self, rows: Tensor, *, strict: bool = True) -> Cells:
        return Cells(rows, self.factors(rows, strict=strict), self.costs(rows))

    def factors(self, rows: Tensor, theta: Tensor | None = None, *, strict: bool = True) -> Tensor:
        """(S, n, c, P). If `strict`, a row at which the model is undefined is an error."""
        theta = self.theta if theta is None else theta
        model = self.model
        factors = theta.new_empty(
            len(theta), len(rows), model.function.output_count, theta.shape[1]
        )
        groups, parts = model.tiles(len(theta), len(rows))
        for group in groups:
            for part in parts:
                factors[group, part] = model.factors(theta[group], rows[None, part])
        if strict and not factors.sum().isfinite():
            scenario, row = (int(i[0]) for i in torch.where(~factors.sum((2, 3)).isfinite()))
            outputs, jacobian = model.function.jacobian(
                theta[None, scenario], rows[None, None, row]
            )
            require_defined(outputs[0], jacobian[0], rows[None, row], first_row=row)
            raise ValueError(
                f"The information is not finite at the inputs {rows[row].flatten()[:6].tolist()}, "
                f"where the module returns {outputs.flatten()[:6].tolist()}; leave them out of the "
                "space, or change the parameters."
            )
        return factors

    def costs(self, rows: Tensor) -> Tensor:
        """The cost of each row. Where costs are listed, it is that of the closest cell."""
        if callable(self.cost):
            return _checked_costs(self.cost(rows.to("cpu", copy=True)), len(rows), rows.device)
        if self._listed_costs is None:
            return _checked_costs(1.0 if self.cost is None else self.cost, len(rows), rows.device)
        nodes, weights = self.space.cells(rows.device)
        return self._listed_costs[nearest_rows(rows, torch.tensordot(nodes, weights, ([1], [0])))]

    @cached_property
    def _listed_costs(self) -> Tensor | None:
        if self.cost is None or callable(self.cost) or as_tensor(self.cost, "cost").numel() == 1:
            return None
        count = len(self.space.cells()[0]) if isinstance(self.space, Points | Bins) else 1
        return _checked_costs(self.cost, count, self.model.device)

    def fixed_at(self, theta: Tensor) -> Tensor:
        parts = [theta.new_zeros(len(theta), 0, theta.shape[1])]
        if self.model.has_prior:
            parts.append(self.model.prior_precision.sqrt().diag().expand(len(theta), -1, -1))
        if self.given is not None:
            parts.append(self.model.information_root(theta, self.given[None]))
            if not parts[-1].sum().isfinite():
                self.factors(self.given, theta)
        return compress(torch.cat(parts, 1))

    def information(self, factors: Tensor, runs: Tensor) -> Information:
        """Of what is given, and so many `runs`, (K,), on cells with these factors."""
        return Information.of((factors * runs.sqrt()[:, None, None]).flatten(1, 2), self.fixed)

    def losses(self, information: Information) -> Tensor:
        """Each scenario's loss, (S,). It is infinite if the target cannot be estimated."""
        losses = information.offset(self.matrix, self.target)
        if self.matrix.target is None:
            return losses.masked_fill(information.rank < self.reference.rank, math.inf)
        focused = self.matrix.focus(self.target @ information.basis)[0]
        return torch.where(losses.isinf(), losses, focused)

    def value(self, losses: Tensor, runs: float) -> float:
        """The criterion for the information per observation, after so many new runs."""
        per_observation = losses + math.log(runs + self.given_count)
        return float(self.matrix.value(per_observation[None], self.reference.rank[None]))

    def undetermined(self, information: Information) -> list[str]:
        """The parameters that this information leaves open, though the whole space would not."""
        identity = torch.eye(self.theta.shape[1], dtype=self.theta.dtype, device=self.theta.device)
        lost = information.variances(identity).isinf()
        if information is not self.reference:
            others = lost & self.reference.variances(identity).isfinite()
            lost = others if others.any() else lost
        flags = lost.any(0).tolist()
        return [name for name, flag in zip(entry_names(self.model), flags, strict=True) if flag]

    def _check_identifiable(self) -> list[str]:
        """Raise unless the target is estimable. Returns the harmlessly redundant parameters."""
        reference = self.reference
        if not reference.unseen.any():
            return []
        names = self.undetermined(reference)
        wants_all = self.matrix.target is None or (
            isinstance(self.criterion, AOptimal) and self.criterion.parameters is None
        )
        is_harmless = self._is_redundant() if wants_all else reference.sees(self.target).all()
        if reference.rank.min() == 0 or not is_harmless:
            raise ValueError(
                f"No design on this space can estimate the target of {self.criterion!r}: the "
                f"space determines only {int(reference.rank.min())} combination(s) of the "
                f"{self.theta.shape[1]} parameters, and leaves {listing(names)} undetermined. "
                "Widen the space, change the parameters' values, freeze some, or set prior_sd."
            )
        if wants_all and self.matrix.target is not None:
            self.target = self.target - reference.null @ torch.linalg.pinv(reference.null)
            self.matrix = TraceCriterion(self.target)
        return names

    def _is_redundant(self) -> bool:
        """Whether inputs between the space's rows, and nearby parameters, would show no more.

        That spares a softmax's shift or a pixel that is always 0, but not a cubic on three points,
        nor the rate of a decay whose amplitude was left at 0.
        """
        generator = torch.Generator().manual_seed(0)

        def uniform(*shape: int) -> Tensor:
            draws = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
            return draws.to(self.model.device)

        rows = self.space.cells(self.model.device)[0].flatten(0, 1)
        count = 4 * self.theta.shape[1] + 64
        first, second = rows[(uniform(2, count) * len(rows)).long()].flatten(2)
        between = first.lerp(second, uniform(count, 1))
        settings = len(rows[:10_000].unique(dim=0)) + self.given_count
        if self.reference.rank.max() >= settings * max(self.model.function.output_count - 1, 1):
            between = between + 0.1 * (between.abs() + 1) * uniform(*between.shape)  # too few rows
        module = self.model.function.module
        for name in getattr(module, "input_levels", {}):
            column = list(getattr(module, "input_names", ())).index(name)
            between[:, column] = first[:, column]
        scale = torch.where(self.theta == 0, 1.0, self.theta)
        theta = self.theta + 0.01 * scale * uniform(*self.theta.shape)
        parts = [self.model.information_root(theta, rows[None]), self.fixed_at(theta)]
        with suppress(ValueError, IndexError, RuntimeError):  # codes have nothing between them
            probes = between.view(count, *rows.shape[1:])
            parts.append(self.factors(probes, theta, strict=False).flatten(1, 2))
        nearby = Information.of(*(part.nan_to_num(0.0, 0.0, 0.0) for part in parts))
        return bool((nearby.rank <= self.reference.rank).all())

    def _require_size(self) -> None:
        scenarios, size = self.theta.shape
        rows = self.space.cells()[0].shape[:2].numel()
        numbers = scenarios * rows * self.model.function.output_count * size
        if size > MAX_PARAMETERS or numbers > MAX_FACTORS:
            raise ValueError(
                f"{rows:,} candidates, {size:,} parameters and {scenarios} scenario(s) need "
                f"{numbers:,} numbers; the limits are {MAX_PARAMETERS:,} parameters and "
                f"{MAX_FACTORS:,} numbers. Use fewer candidates or, for a network, select()."
            )

    def _require_target(self) -> None:
        if self.matrix.target is None:
            return
        sizes = torch.linalg.matrix_norm(self.target)
        if not (sizes.isfinite() & (sizes > 0)).all():
            state = "zero" if sizes.isfinite().all() else "not finite"
            raise ValueError(
                f"The gradient of the target of {self.criterion!r} is {state} at the parameters' "
                "values; change the quantity or the population, or start the parameters elsewhere."
            )


def listing(names: list[str]) -> str:
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return ", ".join(names[:12]) + more


def _checked_costs(values: Array, count: int, device: torch.device) -> Tensor:
    costs = as_tensor(values, "cost", device).flatten()
    if len(costs) not in (1, count):
        raise ValueError(
            f"cost has {len(costs)} values, not {count}; give one number, a function that returns "
            "one for each row or, with Points or Bins, one for each of them."
        )
    if len(bad := costs[~((costs > 0) & costs.isfinite())]):
        raise ValueError(f"cost holds {bad[0]:g}; every run must cost a finite amount above 0.")
    return costs.expand(count).contiguous()


def _is_empty(rows: Array) -> bool:
    if isinstance(rows, dict):
        return all(len(column) == 0 for column in rows.values())
    return getattr(rows, "ndim", 1) > 0 and hasattr(rows, "__len__") and len(rows) == 0
