"""Every choice that a fit makes by the size of its model and its data."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchal.estimation.observations import Observations
from torchal.models.adapted import AdaptedModel
from torchal.models.likelihoods.traits import Traits
from torchal.models.model import NARROW, BoundModel
from torchal.numerics.optimiser.lbfgs import LBFGS, Opening, Quorum

DEFAULT_RESTARTS = 3

MAX_PARAMETERS = 4000
"""Past this, a dense covariance would take gigabytes and minutes."""


@dataclass(frozen=True)
class FitPlan:
    """How to fit `model` to data sets of so many `rows`. The number of data sets plays no part."""

    model: BoundModel
    rows: int = 0

    @classmethod
    def of(cls, model: BoundModel, data: Observations) -> "FitPlan":
        return cls(model, data.y.shape[1])

    @property
    def affords_fisher(self) -> bool:
        """Whether Fisher matrices pay for themselves. A linear model needs only a few.

        Nor does it take more to fit many groups' copies of a small model than to fit one.
        """
        is_copied = isinstance(self.model, AdaptedModel) and FitPlan(self.model.base).affords_fisher
        if self._parameters <= 200:
            return True
        return self._parameters <= 2000 and (is_copied or self.model.is_linear)

    @property
    def affords_covariance(self) -> bool:
        return self._parameters <= MAX_PARAMETERS

    @property
    def overfits(self) -> bool:
        """Whether a network's plain fit would follow the noise.

        That goes on well past one response for each parameter, and the longer the more spare units
        there are to chase single rows.
        """
        return self._responses < min(max(self._parameters / 10, 2), 10) * self._parameters

    @property
    def affords_evidence(self) -> bool:
        """Whether whole Jacobians, and their Gram matrices on the shorter side, take seconds."""
        return self._derivatives <= 2**25 and self._gram_cost <= 2**32

    def require_evidence(self) -> None:
        if not self.affords_evidence:
            raise ValueError(
                f"prior_sd='auto' cannot serve {self._responses:,} responses and "
                f"{self._parameters:,} parameters; give prior_sd a number, or freeze some layers."
            )

    @property
    def affords_posterior(self) -> bool:
        """Whether one whole Jacobian, of at most 2 GB, and its Gram matrix take under a minute."""
        return self._derivatives <= 2**28 and self._gram_cost <= 2**40

    def require_posterior(self) -> None:
        if not self.affords_posterior:
            raise ValueError(
                f"{self._responses:,} responses and {self._parameters:,} parameters are too many "
                "for errors and bands; freeze some layers, or use fewer labels."
            )

    def members(self, restarts: int) -> int:
        """The size of an ensemble. It shrinks where one member's search takes many seconds."""
        affordable = 2 if self.model.is_looped else max(2**31 // self._gram_cost, 3)
        return min(2 * (restarts + 1), affordable)

    @property
    def affords_probes(self) -> bool:
        """Whether to spend a Jacobian, or a search, on each parameter."""
        return self.affords_probing(self._parameters) and not self.model.is_looped

    def affords_probing(self, count: int) -> bool:
        """Whether to spend a Jacobian on each of so many parameters."""
        return count <= 50

    @property
    def affords_second_fit(self) -> bool:
        """Whether it is quick enough to fit again, only to learn more of the first fit."""
        return self.affords_fisher and not self.model.is_looped

    def affords_profiles(self, count: int) -> bool:
        """Whether to spend some dozens of Jacobians on each end of so many intervals.

        They matter most where few responses bear on each parameter, and never to a network.
        """
        budget = 2**23 if self._responses < 50 * self._parameters else 2**20
        return (
            self.affords_second_fit and not self.has_layers and count * self._derivatives <= budget
        )

    @property
    def affords_refinement(self) -> bool:
        """Whether the Jacobian is small enough for sums in twice the precision."""
        return self._derivatives <= 2**16

    @property
    def is_wide(self) -> bool:
        """Whether a Fisher matrix costs many gradients. A linear model's is held or sampled."""
        return self._parameters * self.model.output_count > NARROW

    @property
    def holds_fisher(self) -> bool:
        """Whether it saves time to hold a Fisher matrix, and correct it by curvature pairs."""
        return self.is_wide or self.has_many_rows or self.model.is_looped

    @property
    def work(self) -> float:
        """What one evaluation costs, in derivatives. A looped module's may be anything."""
        return math.inf if self.model.is_looped or self._derivatives > 2**16 else self._derivatives

    @property
    def can_compile(self) -> bool:
        """The step's code grows as the cube of the parameters."""
        return self._parameters <= 24 and not self.holds_fisher

    def repays_compiling(self, searches: int, repeats: int) -> bool:
        """Whether `repeats` batches of so many `searches` would take torch longer than that.

        Both are rough seconds. Compiling counts at half its cost, since it is kept on disk.
        """
        iterations = 1 if self.model.is_linear else 10 + 3 * self._parameters
        is_quadratic = traits_of(self.model).is_quadratic
        search = 4e-7 + 4e-9 * self._derivatives + (0 if is_quadratic else 3e-8) * self._responses
        compiling = 0.05 + (2e-4 if self.model.is_bounded else 5e-5) * self._parameters**3
        return repeats * iterations * (2.5e-4 + searches * search) > compiling

    @property
    def has_layers(self) -> bool:
        shapes = self.model.shapes.values()
        return not self.model.is_linear and any(len(shape) > 1 for shape in shapes)

    def opening(self, starts: int) -> Opening | None:
        """How each of a data set's starts takes its first steps.

        A network's weights are all of one size. Its first start steps with care, and the rest
        boldly. A formula's parameters may be as large as they start, which holds in any units,
        and which every other start supposes.
        """
        start = self.model.start
        numbers = torch.arange(starts, dtype=start.dtype, device=start.device)
        if self.has_layers:
            return Opening(start.new_ones(len(start), starts), torch.where(numbers > 0, 0.1, 100.0))
        if starts == 1:
            return None
        return Opening(start.abs().outer(numbers % 2), torch.ones_like(numbers))

    @property
    def has_inner_solver(self) -> bool:
        """Whether the module is taken for an adaptive solver, which some parameters keep busy."""
        return self.affords_fisher and self.model.is_looped

    @property
    def restarts(self) -> int:
        """The default. With a tiny Jacobian, many starts take hardly longer than one."""
        if not self.affords_second_fit:
            return 0
        return 15 if self._derivatives <= 2**11 else DEFAULT_RESTARTS

    @property
    def scouts(self) -> int:
        """How many starts to look at for a fit that the usual ones led nowhere."""
        return min(max(2**24 // self._derivatives, 64), 2048)

    @property
    def sample_size(self) -> int:
        """A linear model needs fewer: it has one optimum, so a poor sample only costs steps."""
        return max(2**11, 16 * self._parameters) if self.model.is_linear else 2**13

    @property
    def scatter_rows(self) -> int:
        """How many rows show the noise's shape. Each is scored under hundreds of shapes."""
        return min(self.rows, 2**11)

    @property
    def group_start_rows(self) -> int:
        """How many of a group's rows suggest its starting values."""
        return min(self.rows, 2**8)

    @property
    def tested_outputs(self) -> int:
        """Lack of fit tests more outputs in so many mixtures, or it would cost their cube."""
        return min(self.model.output_count, 8)

    @property
    def has_many_rows(self) -> bool:
        """Whether work on a sample first is worth its while."""
        return self.rows >= 8 * self.sample_size

    def sample_numbers(self) -> Tensor:
        """Rows at even steps, with an irrational jitter that no period can match."""
        steps = torch.arange(self.sample_size, dtype=torch.float64, device=self.model.device)
        return ((steps + (steps * 5**0.5).frac()) * (self.rows / self.sample_size)).long()

    def precise_solver(self, starts: int, max_iterations: int) -> LBFGS:
        """One that leaves each parameter within about 1e-7 standard errors of the optimum."""
        # An adaptive solver's gradient is good to about 7 digits: a stricter search would wander.
        tolerance = 1e-12 if self.has_inner_solver else 1e-17
        # The module's own start is as well served by its twin with solved amplitudes.
        favourites = 1 if self.model_starts_itself else 2
        return LBFGS(tolerance, max_iterations, quorum=Quorum(max(3, starts // 4), favourites))

    @property
    def model_starts_itself(self) -> bool:
        return hasattr(self.model.module, "starting_values")

    @property
    def _parameters(self) -> int:
        return len(self.model.start)

    @property
    def _derivatives(self) -> int:
        return self._responses * self._parameters

    @property
    def _responses(self) -> int:
        return self.rows * self.model.output_count

    @property
    def _gram_cost(self) -> int:
        return self._derivatives * min(self._responses, self._parameters)


def sample_rows(model: BoundModel, data: Observations) -> Observations:
    """A few thousand rows that stand in for very many, wherever a rough answer will do."""
    plan = FitPlan.of(model, data)
    return data if plan.rows <= plan.sample_size else data[:, plan.sample_numbers()]


def traits_of(model: BoundModel) -> Traits:
    return model.likelihood.traits(model.output_count, model.device)
