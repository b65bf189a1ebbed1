"""Kanamori's asymptotic theory (Lemma 2.1, Theorem 3.1, Corollary 3.1), for any model."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.functional import hessian, jacobian

from torchal.design.spaces import Space
from torchal.learning.strategies.ala import ALA, optimal_mixture
from torchal.learning.trainer import Trainer
from torchal.models.arrays import Array, as_tensor, require_count
from torchal.models.derivatives.snapshot import recording
from torchal.models.model import Model
from torchal.numerics.information import Information
from torchal.numerics.linalg import gram_root


class Asymptotics:
    """The best two-stage plan over `space`, and the risk of ALA as the budget grows.

    The module's current parameters are taken as the truth, and the prior, which fades, is left out.
    A *trace* is tr G (wG + (1 - w) H)^-1, the limit of 2T times the risk.
    """

    @recording()
    def __init__(self, model: Model, space: Space, population: Any) -> None:
        setting = Trainer(model, ALA(space), population, budget=1).loop.setting
        self._model = setting.model
        self._nodes, self._node_weights = setting.population.quadrature(model.device)
        # Copies, since autograd refuses whatever the space made under inference_mode.
        self._cell_nodes, self._cell_weights = map(
            torch.clone, setting.bind(space).cells(model.device)
        )
        theta = self._model.start[None]
        self._root = self._model.information_root(
            theta, self._nodes[None], self._node_weights[None]
        )
        factors = self._model.factors(theta, self._cell_nodes.flatten(0, 1)[None])
        optimum = optimal_mixture(
            self._root, factors, self._cell_weights, torch.zeros_like(self._root)
        )
        if not optimum.value.isfinite():
            raise ValueError(
                "The module's gradient is zero, NaN or infinite on the population or the space; "
                "set its parameters to a guess at the truth."
            )
        self._masses = optimum.weights[0]

        self.share = float(self._masses[-1])
        """w*: the share of labels that should come from the population (eq. 2.4)."""
        self.weights = self._masses[:-1] / (1 - self.share) if self.share < 1 else None
        """xi*: each bin's or point's probability. None where w* is 1."""
        self.trace = float(optimum.value)
        """The best plan's trace."""
        self.efficiency = float(optimum.efficiency)
        """A proved lower bound on the optimal trace over `trace`."""
        self.passive_trace = float(Information.from_root(self._root).rank)
        """d: the number of directions that the population identifies."""

    def __repr__(self) -> str:
        weights = None if self.weights is None else self.weights.round(decimals=5).tolist()
        return f"Asymptotics(share={self.share:.5g}, weights={weights}, trace={self.trace:.7g})"

    def trace_at(self, share: float, weights: Array) -> float:
        """The trace of the plan (w, xi); infinite if it cannot predict across the population."""
        xi = as_tensor(weights, "weights", self._model.device)
        if (
            not 0 <= share <= 1
            or xi.shape != self._masses[:-1].shape
            or not (xi >= 0).all()
            or not xi.any()
        ):
            raise ValueError(
                f"share={share} with weights={xi.tolist()} is not a plan; give a share from 0 to 1 "
                f"and {len(self._masses) - 1} weights that are 0 or more, not all 0."
            )
        masses = torch.cat([(1 - share) * xi / xi.sum(), xi.new_tensor([share])])
        return float(Information.from_root(self._mixture_root(masses)).trace(self._root))

    def risk(self, budget: int, pilot: int | None = None) -> float:
        """The best plan's risk (2.1) or, given a `pilot`, ALA's expansion (3.6), (3.7) or (3.8)."""
        risk = self.trace / (2 * require_count(budget, "budget"))
        if pilot is not None and require_count(pilot, "pilot") > budget:
            raise ValueError(f"pilot={pilot} is above budget={budget}; lower it.")
        if pilot is None or self.share == 1:
            return risk
        risk += self._estimation_cost / (budget * pilot)
        return risk + self.B * pilot / budget**2 if self.share == 0 else risk

    def optimal_pilot(self, budget: int) -> int:
        """t_op (3.9). It needs a large budget: at 200 labels it can be three times too high."""
        self._require("optimal_pilot", self.share == 0 and self.B > 0, "w* = 0; use best_pilot()")
        pilot = round(math.sqrt(require_count(budget, "budget") * self.A / self.B))
        return max(1, min(budget, pilot))

    @property
    def A(self) -> float:
        """The cost, A/(Tt), of estimating xi from a pilot of t, where w* = 0."""
        self._require("A", self.share == 0, "w* = 0")
        return self._estimation_cost

    @cached_property
    @recording()
    def B(self) -> float:
        """The cost, Bt/T^2, of spending t labels on the pilot, where w* = 0."""
        self._require("B", self.share == 0, "w* = 0")
        slopes = jacobian(self._trace, self._face_masses)
        return float(slopes[-1] - slopes @ self._face_masses) / 2

    @property
    def C(self) -> float:
        """The cost, C/(Tt), of estimating (w, xi) from a pilot of t, where 0 < w* < 1."""
        self._require("C", 0 < self.share < 1, "0 < w* < 1")
        return self._estimation_cost

    @property
    def alpha(self) -> Tensor:
        """t times the covariance of the estimated xi, (K, K), where w* = 0."""
        self._require("alpha", self.share == 0, "w* = 0")
        return self._plan_covariance()[1:, 1:]

    @property
    def beta(self) -> Tensor:
        """t times the covariance of the estimated (w, xi), (K + 1, K + 1), where 0 < w* < 1."""
        self._require("beta", 0 < self.share < 1, "0 < w* < 1")
        return self._plan_covariance()

    def _require(self, name: str, holds: bool, regime: str) -> None:
        if not holds:
            raise ValueError(
                f"Here w* = {self.share:.4g}, but {name} is defined only for {regime}."
            )

    # The rest works on the face of the simplex where cells have mass, with the population last.

    @cached_property
    @recording()
    def _face(self) -> Tensor:
        return torch.where(self._masses[:-1] > 0)[0]

    @property
    def _face_masses(self) -> Tensor:
        return torch.cat([self._masses[self._face], self._masses[-1:]])

    def _mixture_root(self, masses: Tensor) -> Tensor:
        weights = (masses[:-1, None] * self._cell_weights).flatten()
        nodes, theta = self._cell_nodes.flatten(0, 1), self._model.start
        cells = self._model.information_root(theta[None], nodes[None], weights[None])
        return gram_root(torch.cat([cells, masses[-1].sqrt() * self._root], 1))

    @cached_property
    def _basis(self) -> Tensor:
        """Coordinates in which the best plan's matrix is the identity, so it inverts accurately."""
        basis = Information.from_root(self._mixture_root(self._masses)).basis[0]
        return basis[:, basis.any(0)]

    def _trace(
        self, masses: Tensor, node_weights: Tensor | None = None, theta: Tensor | None = None
    ) -> Tensor:
        """The trace, differentiable in the plan, the population's weights and the parameters."""
        theta = self._model.start if theta is None else theta
        node_weights = self._node_weights if node_weights is None else node_weights

        def information(nodes: Tensor, weights: Tensor) -> Tensor:
            factors = self._model.factors(theta[None], nodes[None])[0] @ self._basis
            return (factors * weights[:, None, None]).flatten(0, 1).T @ factors.flatten(0, 1)

        population = information(self._nodes, node_weights)
        weights = (masses[:-1, None] * self._cell_weights).flatten()
        cells = information(self._cell_nodes[self._face].flatten(0, 1), weights)
        return torch.linalg.solve(cells + masses[-1] * population, population).trace()

    @cached_property
    @recording()
    def _curvature(self) -> Tensor:
        return hessian(self._trace, self._face_masses)

    @cached_property
    @recording()
    def _mass_covariance(self) -> Tensor:
        """The delta method through the optimality conditions: (A.21) and (A.31)."""
        if self._model.likelihood.estimates_dispersion and not self._model.is_linear:
            raise ValueError("A pilot's error depends on the noise; give the likelihood its sd.")

        def slopes(node_weights: Tensor, theta: Tensor) -> Tensor:
            def trace(masses: Tensor) -> Tensor:
                return self._trace(masses, node_weights, theta)

            return jacobian(trace, self._face_masses, create_graph=True)

        by_node, by_parameter = jacobian(slopes, (self._node_weights, self._model.start))
        if self._model.is_looped:  # its Jacobians carry no graph, so autograd found zeros
            by_parameter = _differences(partial(slopes, self._node_weights), self._model.start)
        centred = by_node - (by_node @ self._node_weights)[:, None]
        # The pilot's inputs and its noise are independent sources of error (A.32).
        errors = torch.cat(
            [
                centred * self._node_weights.sqrt(),
                by_parameter @ Information.from_root(self._root).basis[0],
            ],
            1,
        )
        free = (self._face_masses > 0).double()
        along_face = torch.diag(free) - torch.outer(free, free) / free.sum()
        on_face = along_face @ self._curvature @ along_face
        # Cells that all but coincide, as at the ends of a Box's grid, count as one.
        shifts = torch.linalg.pinv(on_face, rtol=1e-9, hermitian=True) @ along_face @ errors
        return shifts @ shifts.T

    @property
    def _estimation_cost(self) -> float:
        return float((self._mass_covariance * self._curvature).sum()) / 4

    @recording()
    def _plan_covariance(self) -> Tensor:
        def plan(masses: Tensor) -> Tensor:
            cells = torch.zeros_like(self._masses[:-1]).index_copy(0, self._face, masses[:-1])
            return torch.cat([masses[-1:], cells / (1 - masses[-1])])

        change = jacobian(plan, self._face_masses)
        return change @ self._mass_covariance @ change.T


def _differences(function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    """The Jacobian of `function` by central differences."""
    steps = 1e-5 * torch.where(point == 0, 1.0, point.abs())
    changes = [function(point + move) - function(point - move) for move in steps.diag()]
    return torch.stack(changes, 1).detach() / (2 * steps)
