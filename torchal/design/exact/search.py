"""From an approximate optimum to the best exact plan that can be found."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchal.design.continuous.merging import distinguishable
from torchal.design.exact.annealing import anneal, chain_count, descend
from torchal.design.exact.exchange import COST_ROUNDING, RIDGE, Chains, Rules, Terms, log_volume
from torchal.design.exact.polish import polish
from torchal.design.exact.spacing import Spacing, crowded
from torchal.design.exact.starts import backbone, roundings
from torchal.design.identifiability import undetermined
from torchal.design.problem import Cells, Problem
from torchal.design.spaces import Region
from torchal.design.weights.allocation import Optimum, Resources
from torchal.design.weights.solver import best_of_blocks
from torchal.errors import DesignError, TooFewRunsError
from torchal.numerics.information import Information
from torchal.numerics.matching import first_rows, nearest_rows, row_ranks, same_rows
from torchal.prose import listed

MAX_RUNS = 100_000
_SHORTLIST, _COARSE_LIST = 8192, 512
"""Candidates to anneal on. Where settings move later, fewer leave room for more chains."""
_HOST_NUMBERS = 2**20
_POLISH_GAIN = 0.1
"""A plan that is so far behind on the grid will not catch up by leaving it."""


class Search:
    """Candidates, with a blank one last if the number of runs is free, and plans on them."""

    def __init__(
        self,
        problem: Problem,
        optimum: Optimum,
        resources: Resources,
        repeats: bool,
        distinct: int,
        generator: np.random.Generator,
        effort: float,
        spacing: Spacing | None = None,
        rival: Tensor | None = None,
    ) -> None:
        """A `rival` is rows of the space that may be close to a better plan than any found."""
        self.problem, self.optimum, self.resources = problem, optimum, resources
        self.generator, self.effort, self.spacing = generator, effort, spacing
        space, cells = problem.space, optimum.grid
        moves = isinstance(space, Region) and not space.is_listed and repeats and not distinct
        self.region = space if isinstance(space, Region) and moves else None
        cells = cells.join(optimum.support) if moves else cells
        if rival is not None and moves:
            cells = cells.join(problem.cells(rival))
        self._rival = None if rival is None else nearest_rows(rival, cells.points)
        if spacing is not None:
            given = [] if problem.given is None else [problem.given]
            anchors = torch.cat([optimum.support.points, *given])
            rows = spacing.widened(space, cells.points, anchors, int(resources.n or 1))
            cells = cells if rows is cells.points else problem.cells(rows)
        self.origins = torch.arange(len(cells.points), device=cells.costs.device)
        if isinstance(space, Region) and not (moves or spacing) and 0 < len(space.axes) <= 2:
            merit = optimum.allocation.sensitivity(cells)
            self.origins = distinguishable(problem, space, cells, merit)
            cells = cells.take(self.origins)
        elif distinct:
            self.origins = first_rows(cells.points)
            cells = cells.take(self.origins)
        taken, settings = torch.zeros_like(cells.costs), 0
        if problem.given is not None and (distinct or not repeats):
            taken, settings = _taken(cells.points, problem.given), len(first_rows(problem.given))
        places = None if spacing is None else spacing.values(cells.points)
        if spacing is not None and problem.given is not None:
            taken = crowded(spacing.values(cells.points), spacing.values(problem.given)).to(taken)
        self.slots = self._count_slots(cells, taken, repeats, distinct - settings)
        if has_blank := resources.n is None:
            blank = cells.take(self.origins.new_zeros(1))
            cells = cells.join(Cells(blank.points, 0 * blank.factors, 0 * blank.costs))
            taken = pad(taken, (0, 1))
        budget = None if resources.budget is None else resources.budget * (1 + COST_ROUNDING)
        self.cells = cells
        self.rules = Rules(
            repeats, taken, distinct - settings, cells.costs, budget, has_blank, places=places
        )

    def best_plan(self) -> tuple[Cells, Tensor]:
        """Cells, and the index of each run among them."""
        problem = self.problem
        if self.spacing is None:
            plan, kept = backbone(problem, self.cells.factors, self.rules, self.slots)
        else:
            places, free = self.spacing.values(self.cells.points), self.rules.taken == 0
            plan, kept = self.spacing.packed(places, free, self.slots), self.slots
        self._require_allowed(plan)
        if not self._is_regular(plan):
            volume = Terms.of(problem, RIDGE, determinant=True)
            spanning = self._improve(volume, plan, kept, 0.1)[0]
            plan, kept = (spanning, self.slots) if self._is_regular(spanning) else (plan, kept)
        is_regular = self._is_regular(plan)
        if not is_regular and problem.matrix.target is None:
            raise self._too_few(plan)
        terms = Terms.of(problem, 0.0 if is_regular else RIDGE)
        if is_regular and problem.matrix.target is not None:
            self.rules = replace(self.rules, least_volume=self._least_volume(terms, plan))
        plans = self._perfect() or self._improve(terms, plan, kept, self.effort)
        if self._rival is not None and self._is_regular(self._rival):
            everything = terms.lift(self.cells.factors)
            plans += descend(terms, everything, self.rules, self._rival[None], self.effort).runs
        plans = [each for each in [*plans, plan] if not is_regular or self._is_regular(each)]
        if not is_regular and self.rules.missing <= 0:  # a singular optimum is easy to walk past
            plans += roundings(plan, 0, self._ideal_runs(), self.rules, 8, self.generator)
        losses = [problem.loss(*self._tally(each)) for each in plans]
        if min(losses) == math.inf:
            raise self._too_few(plans[0])
        if self.region is None:
            best = plans[losses.index(min(losses))]
            return self.cells, best[self.cells.costs[best] > 0]
        leaders = sorted({round(loss, 9): i for i, loss in enumerate(losses)}.items())
        finished = [
            polish(problem, self.region, terms, self.rules, *self._tally(plans[i]))
            for loss, i in leaders[: math.ceil(2 * self.effort)]
            if loss < leaders[0][0] + _POLISH_GAIN
        ]
        cells, counts = min(finished, key=lambda each: problem.loss(*each))
        return cells, torch.repeat_interleave(counts.long())

    def _perfect(self) -> list[Tensor]:
        """The approximate optimum itself, if its runs are whole and the rules allow them."""
        rules, ideal = self.rules, self._ideal_runs()
        plan = torch.repeat_interleave(ideal.round().long())
        is_free = rules.repeats and rules.missing <= 0 and rules.budget is None
        if not is_free or len(plan) != self.slots or not self._is_regular(plan):
            return []
        is_best = self.problem.loss(*self._tally(plan)) < self.optimum.allocation.loss + 1e-9
        return [plan] if is_best and rules.least_volume is None else []

    def _improve(self, terms: Terms, plan: Tensor, kept: int, effort: float) -> list[Tensor]:
        """Locally best plans, the best first."""
        ideal = self._ideal_runs()
        chosen = self._shortlist(plan, ideal)
        rules = self.rules.among(chosen)
        factors = terms.lift(self.cells.factors[:, chosen])
        plan = torch.searchsorted(chosen, plan)
        count = chain_count(factors, self.slots)
        starts = roundings(plan, kept, ideal[chosen], rules, count, self.generator)
        # The steps are small and many, so a GPU would spend its time on launching them.
        host = "cpu" if factors.numel() < _HOST_NUMBERS else factors.device
        posed = terms.to(host), factors.to(host), rules.to(host)
        chains = Chains(*posed, starts.to(host))
        leader = chosen[starts[int(chains.loss.argmin())]]
        slack = self.problem.loss(*self._tally(leader)) - self.optimum.allocation.loss
        chains = descend(*posed, anneal(chains, self.generator, effort, slack), effort)
        plans = chosen[chains.runs[chains.loss.argsort(stable=True)[:8]].to(chosen.device)]
        if len(chosen) < len(ideal):
            everything = terms.lift(self.cells.factors)
            leaders = 1 if self.region is None else 4
            plans[:leaders] = descend(terms, everything, self.rules, plans[:leaders], effort).runs
        return list(plans)

    def _least_volume(self, terms: Terms, plan: Tensor) -> Tensor | None:
        """How close to singular a plan may come, given a regular one, if the criterion allows any.

        Every direction may shrink to one run's share, and all together by 10,000 more.
        """
        reference = self.problem.reference
        seen = torch.linalg.matrix_rank(self.problem.target @ reference.basis, rtol=1e-4)
        if (seen >= reference.rank).all():
            return None
        cells, counts = self._tally(plan)
        volume = log_volume(terms.inverse_root(terms.lift(cells.factors), counts[None]))
        shrinkage = reference.rank * (1 + counts.sum() / reference.rank).log() + math.log(1e4)
        return volume[: len(seen)] - shrinkage[:, None]

    def _ideal_runs(self) -> Tensor:
        """The approximate optimum's runs, each moved to the closest candidate."""
        support, ideal = self.optimum.support, torch.zeros_like(self.cells.costs)
        points = self.cells.points[: len(ideal) - self.rules.has_blank]
        return ideal.index_add_(
            0, nearest_rows(support.points, points), self.optimum.allocation.runs
        )

    def _shortlist(self, plan: Tensor, ideal: Tensor) -> Tensor:
        """The candidates to anneal on, in order."""
        count = len(ideal) - self.rules.has_blank
        size = _SHORTLIST if self.region is None else _COARSE_LIST
        if count <= size:
            return torch.arange(len(ideal), device=plan.device)
        scores = self.optimum.allocation.sensitivity(self.cells)[:count]
        leaders = (
            scores.topk(size // 2).indices,
            best_of_blocks(scores[None], min(size // 2, 1024))[0],
        )
        last = plan.new_tensor([len(ideal) - 1])
        return torch.cat([*leaders, plan, torch.where(ideal > 0)[0], last]).unique()

    def _tally(self, plan: Tensor) -> tuple[Cells, Tensor]:
        used, counts = plan[self.cells.costs[plan] > 0].unique(return_counts=True)
        return self.cells.take(used), counts.to(self.cells.costs.dtype)

    def _is_regular(self, plan: Tensor) -> bool:
        rank = self.problem.information(*self._tally(plan)).rank
        return bool((rank >= self.problem.reference.rank).all())

    def _count_slots(self, cells: Cells, taken: Tensor, repeats: bool, missing: int) -> int:
        n, budget = self.resources
        free = len(taken) - int(taken.sum())
        if n is None:
            assert budget is not None
            ample = (
                2 * float(self.optimum.allocation.runs.sum()) + cells.factors.shape[-1] + missing
            )
            n = min(budget / float(cells.costs.min()) + 1e-9, ample, math.inf if repeats else free)
            if n < 1:
                raise DesignError(
                    f"budget={budget:g} buys no run: the cheapest costs {cells.costs.min():g}, and "
                    f"{free} candidates are unused. Raise the budget, or widen the space."
                )
        if n > MAX_RUNS:
            raise ValueError(
                f"A plan of up to {int(n):,} runs is over the limit of {MAX_RUNS:,}; round the "
                "weights of optimal_design instead."
            )
        if not repeats and n > free:
            raise DesignError(
                f"n={n:g} is more than the {free} unused candidates; lower it, or allow repeats."
            )
        if missing > min(n, free):
            raise DesignError(
                f"distinct needs {missing} new settings, but there are at most {int(n)} runs and "
                f"{free} unused settings; lower it, add runs, or widen the space."
            )
        return int(n)

    def _require_allowed(self, plan: Tensor) -> None:
        if self.rules.budget is None:
            return
        spent = float(self.cells.costs[plan].sum())
        used = plan[(self.cells.costs[plan] > 0) & (self.rules.taken[plan] == 0)].unique()
        if spent > self.rules.budget or len(used) < self.rules.missing:
            raise DesignError(
                f"budget={self.resources.budget:g} is too little for the runs asked for, even at "
                "the cheapest settings; raise it, or ask for fewer runs or distinct settings."
            )

    def _too_few(self, plan: Tensor) -> TooFewRunsError:
        problem = self.problem
        information = problem.information(*self._tally(plan))
        limits = [f"{k}={v:g}" for k, v in self.resources._asdict().items() if v is not None]
        rank, needed = int(information.rank.min()), int(problem.reference.rank.max())
        names = listed(undetermined(problem.model, information, problem.reference))
        per_run = int(Information.of(self.optimum.support.factors[0]).rank.max().clamp(min=1))
        more = math.ceil((needed - rank) / per_run)
        return TooFewRunsError(
            f"Too few runs for {problem.criterion!r}: with {' and '.join(limits)}, the best plan "
            f"determines {rank} of the {needed} combinations of parameters that the space can, and "
            f"leaves {names} undetermined. Allow {more} more "
            "run(s), pass earlier runs as given, or set prior_sd.",
            more,
        )


def _taken(points: Tensor, given: Tensor) -> Tensor:
    """1 for each candidate that a given row uses up. A setting listed twice takes two."""
    own, matched = row_ranks(points), same_rows(given, points)
    theirs = own[matched[matched >= 0]]
    ordered, order = own.sort(stable=True)
    place = torch.arange(len(own), device=own.device) - torch.searchsorted(ordered, ordered)
    used = place < theirs.bincount(minlength=len(own))[ordered]
    return points.new_zeros(len(points)).index_copy_(0, order, used.to(points.dtype))
