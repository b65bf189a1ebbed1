"""A model, a criterion and the runs already made: what any design for them is judged by."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchal.design.criteria import AOptimal, Criterion, require_criterion
from torchal.design.identifiability import is_redundant, require_centred, undetermined
from torchal.design.losses import TraceCriterion, squared_lengths, transform
from torchal.design.scenarios import scenarios
from torchal.design.spaces import Bins, Points, Region, Space, require_space
from torchal.design.weights.problem import loss_offset
from torchal.errors import InestimableError, TargetError, UndefinedError
from torchal.models.arrays import Array, as_tensor
from torchal.models.model import BoundModel, Model, require_defined, require_model
from torchal.numerics.information import Information, compress
from torchal.numerics.matching import nearest_rows
from torchal.prose import listed

Cost: TypeAlias = Callable[[Tensor], Array] | Array
"""The cost of a run: one number, one for each of a space's points, or a function of rows."""

MAX_PARAMETERS = 2000
MAX_FACTORS = 2**28
"""The most numbers (2 GB) that the candidates' Fisher factors may take."""
_SCAN_ROWS, _SCAN_NUMBERS = 2**14, 2**21


class Cells(NamedTuple):
    points: Tensor
    """(K, ...): the inputs, or the centres of bins."""
    factors: Tensor
    """(S, K, m, P)"""
    costs: Tensor
    """(K,)"""

    def take(self, index: Tensor | slice) -> "Cells":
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
        require_model(model, ", or fit.model")
        model = model.named_by(space, given, criterion)
        self.space = require_space(space).bind(model)
        if isinstance(space, Points):
            space.require_same_index(cost, "cost")
        self.criterion = require_criterion(criterion)
        self.cost = cost
        rows = self.space.cells(model.device)[0].flatten(0, 1)
        model.columns.require_fits(rows, "The space")
        self.model = self._bind(model, rows)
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
        self.redundant: list[str] = []
        self._grid: Cells | None = None

    def candidates(self) -> Cells:
        """The space's cells, which can estimate the target. Call this before asking for a loss."""
        self._grid = self._grid or self._checked_cells()
        return self._grid

    def _checked_cells(self) -> Cells:
        cells = self.cells_of(self.space)
        if isinstance(self.space, Region) and not self.space.is_listed:
            overlooked = self._overlooked(self.space, cells)
            cells = cells.join(self.cells(overlooked)) if len(overlooked) else cells
        mean = compress(cells.factors.flatten(1, 2)) / len(cells.points) ** 0.5
        self.reference = Information.of(mean, self.fixed)
        """The information of one run spread over the whole space, and of what is given."""
        if self.reference.unseen.any():
            self.redundant = undetermined(self.model, self.reference)
            self._require_estimable(cells)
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
        factors = theta.new_empty(len(theta), len(rows), model.output_count, theta.shape[1])
        groups, parts = model.tiles(len(theta), len(rows))
        for group in groups:
            for part in parts:
                factors[group, part] = model.factors(theta[group], rows[None, part])
        if strict and not factors.sum().isfinite():
            scenario, row = (int(i[0]) for i in torch.where(~factors.sum((2, 3)).isfinite()))
            outputs, jacobian = model.jacobian(theta[None, scenario], rows[None, None, row])
            require_defined(outputs[0], jacobian[0], rows[None, row], first_row=row)
            raise UndefinedError(
                f"The information is not finite at the inputs {rows[row].flatten()[:6].tolist()}, "
                f"where the module returns {outputs.flatten()[:6].tolist()}; leave them out of the "
                "space, or change the parameters.",
                row,
            )
        return factors

    def costs(self, rows: Tensor) -> Tensor:
        """The cost of each row. Where costs are listed, it is that of the closest cell."""
        if self.cost is None:
            return rows.new_ones(len(rows))
        if callable(self.cost):
            return _checked_costs(self.cost(rows.to("cpu", copy=True)), len(rows), rows.device)
        if self._listed_costs is None:
            return _checked_costs(self.cost, len(rows), rows.device)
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

    def information(self, cells: Cells, runs: Tensor) -> Information:
        """Of what is given, and so many `runs`, (K,), on these cells or on a stack of such."""
        factors = (cells.factors * runs.sqrt()[:, None, None]).flatten(-3, -2)
        return Information.of(factors, self.fixed.expand(*factors.shape[:-2], -1, -1))

    def loss(self, cells: Cells, runs: Tensor) -> float:
        """The mean loss of those runs: infinite if they miss the target, or are not defined."""
        return float(
            self.losses(self.information(cells, runs)).mean().nan_to_num(math.inf, math.inf)
        )

    def losses(self, information: Information) -> Tensor:
        """Each scenario's loss, (S,). It is infinite if the target cannot be estimated."""
        losses = loss_offset(information, self.matrix, self.target)
        if self.matrix.target is None:
            return losses.masked_fill(information.rank < self.reference.rank, math.inf)
        focused = self.matrix.focus(self.target @ information.basis)[0]
        return torch.where(losses.isinf(), losses, focused)

    def value(self, losses: Tensor, runs: float) -> float:
        """The criterion for the information per observation, after so many new runs."""
        per_observation = losses + math.log(runs + self.given_count)
        return float(self.matrix.value(per_observation[None], self.reference.rank[None]))

    def _bind(self, model: Model, rows: Tensor) -> BoundModel:
        model.require_one_group(
            "A design",
            "For subjects with random=, or for blocks, add groups= to exact_design or score.",
        )
        return BoundModel(model, rows)

    def _overlooked(self, region: Region, grid: Cells) -> Tensor:
        """Rows of a much finer scan that tell more than any of the grid, as a narrow peak does."""
        scenarios, _, outputs, size = grid.factors.shape
        count = min(_SCAN_ROWS, _SCAN_NUMBERS // (outputs * size)) // scenarios
        is_affordable = count >= 2 * len(grid.points) and not self.model.is_looped
        if region.continuous.sum() > 2 or not is_affordable:
            return grid.points[:0]
        rows = region.sample(count).to(self.model.device)
        if len(rows) == 0:
            return rows
        scan = self.factors(rows, strict=False)
        scan = scan.where(scan.sum((0, 2, 3), keepdim=True).isfinite(), 0.0)
        basis = Information.of(grid.factors.flatten(1, 2), scan.flatten(1, 2)).basis
        known, found = (squared_lengths(transform(f, basis)) for f in (grid.factors, scan))
        excess, best = (found / known.amax(1, keepdim=True)).amax(0).topk(min(256, len(rows)))
        return rows[best[excess > 1.1]]

    def _require_estimable(self, cells: Cells) -> None:
        """Raise unless the directions that no cell sees are harmless, and project those out."""
        reference = self.reference
        wants_all = self.matrix.target is None or (
            isinstance(self.criterion, AOptimal) and self.criterion.parameters is None
        )
        space, device = self.space, self.model.device
        rows = space.uniform(device).nodes if isinstance(space, Bins) else cells.points
        every = rows if self.given is None else torch.cat([rows, self.given])
        require_centred(self.model, self.theta, every, reference.rank)
        if wants_all:
            if isinstance(space, Region) and space.constraint is not None:
                # What only a constraint hides is no redundancy of the model's.
                rows = torch.cat([rows, space.scatter(1024).to(device), space.faces().to(device)])
            is_harmless = is_redundant(self.model, self.theta, rows, self.given, reference.rank)
        else:
            is_harmless = bool(reference.sees(self.target).all())
        if reference.rank.min() == 0 or not is_harmless:
            where = "" if len(self.theta) == 1 else " at all of the values in over"
            raise InestimableError(
                f"No design on this space can estimate the target of {self.criterion!r}{where}: "
                f"the space determines only {int(reference.rank.min())} combination(s) of the "
                f"{self.theta.shape[1]} parameters, and leaves {listed(self.redundant)} "
                "undetermined. Widen the space, change the parameters' values, freeze some, aim "
                "at predictions on the space with IOptimal(), or set prior_sd.",
                self.redundant,
            )
        if wants_all and self.matrix.target is not None:
            self.target = self.target - reference.null @ torch.linalg.pinv(reference.null)
            self.matrix = TraceCriterion(self.target)

    def _require_size(self) -> None:
        scenarios, size = self.theta.shape
        rows = self.space.cells()[0].shape[:2].numel()
        numbers = scenarios * rows * self.model.output_count * size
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
            raise TargetError(
                f"The gradient of the target of {self.criterion!r} is {state} at the parameters' "
                "values; change the quantity or the population, or start the parameters elsewhere."
            )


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
