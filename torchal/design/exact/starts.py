"""Plans to start a search from: allowed by the rules, and regular wherever that is possible."""

import numpy as np
import torch
from torch import Tensor

from torchal.design.exact.exchange import Rules
from torchal.design.greedy.picks import greedy
from torchal.design.losses import DeterminantCriterion, squared_lengths, transform
from torchal.design.problem import Problem
from torchal.numerics.information import Information
from torchal.numerics.samplers import choose


def backbone(problem: Problem, factors: Tensor, rules: Rules, slots: int) -> tuple[Tensor, int]:
    """One plan, (slots,), and how many of its first runs make it regular and varied enough."""
    middle = len(factors) // 2
    factors, fixed = factors[middle], problem.fixed[middle]
    free = rules.taken == 0
    if rules.has_blank:
        free[-1] = False
    if rules.budget is not None:
        return _cheapest(problem.reference.basis[middle], factors, fixed, rules, free, slots)
    parts = []
    needed = rules.missing if rules.repeats else slots
    if needed > 0:
        parts.append(_greedy(factors, fixed, needed, free))
        fixed = torch.cat([fixed, factors[parts[0]].flatten(0, 1)])
    if (more := min(factors.shape[-1], slots - max(needed, 0))) > 0:
        parts.append(_greedy(factors, fixed, more, None))
    head = torch.cat(parts)
    return head.repeat(-(-slots // len(head)))[:slots], len(head)


def roundings(
    plan: Tensor,
    kept: int,
    ideal: Tensor,
    rules: Rules,
    count: int,
    generator: np.random.Generator,
) -> Tensor:
    """`count` plans that keep the first runs of `plan`, and draw the rest from `ideal`, (K,)."""
    plans = plan.repeat(count, 1)
    places = len(plan) - kept
    wanted = (ideal - plan[:kept].bincount(minlength=len(ideal))).clamp(min=0)
    if rules.has_blank:
        places = min(places, int(wanted.sum().ceil()))
    if places == 0 or not rules.repeats or wanted.sum() == 0:
        return plans
    # Systematic sampling gives each candidate its ideal number, rounded up or down.
    steps = generator.permuted(np.tile(np.arange(places), (count, 1)), axis=1)
    uniform = torch.from_numpy((steps + generator.random((count, 1))) / places).to(plan.device)
    drawn = choose(wanted, uniform)
    old = plan[kept : kept + places]
    if rules.budget is not None:
        extra = (rules.costs[drawn] - rules.costs[old]).cumsum(1)
        drawn = drawn.where(extra <= rules.budget - rules.costs[plan].sum(), old)
    plans[:, kept : kept + places] = drawn
    return plans


def _greedy(factors: Tensor, fixed: Tensor, count: int, free: Tensor | None) -> Tensor:
    picks = greedy(
        factors[None],
        DeterminantCriterion(),
        count,
        fixed=fixed[None] if len(fixed) else None,
        repeats=free is None,
        available=None if free is None else free[None],
    )
    return picks.indices[0]


def _cheapest(
    basis: Tensor, factors: Tensor, fixed: Tensor, rules: Rules, free: Tensor, slots: int
) -> tuple[Tensor, int]:
    """Take the cheapest run that adds a direction, for as long as one does: a matroid's rule."""
    assert rules.budget is not None
    factors, seen = transform(factors, basis), fixed @ basis
    lengths = squared_lengths(factors)
    picks: list[int] = []
    while len(picks) < slots:
        null = Information.of(torch.cat([seen, seen.new_zeros(1, seen.shape[1])])[None]).null[0]
        novelty = squared_lengths(transform(factors, null / null.norm(dim=0).clamp(min=1e-300)))
        novelty = novelty * ((novelty > 1e-12 * lengths.clamp(min=1e-6)) & (free | rules.repeats))
        if not novelty.any():
            break
        least = rules.costs[novelty > 0].min()
        picks.append(int((novelty * (rules.costs <= least)).argmax()))
        seen = torch.cat([seen, factors[picks[-1]]])
    head = rules.costs.new_tensor(picks, dtype=torch.long)
    unused = free.index_fill(0, head, False)
    by_cost = rules.costs.argsort(stable=True)
    spare = by_cost[unused[by_cost]]
    variety = max(rules.missing - int((free & ~unused).sum()), 0)
    head = torch.cat([head, spare[:variety]])[:slots]
    filler = by_cost[:1].expand(slots) if rules.repeats or rules.has_blank else spare[variety:]
    # If even these cost too much, a plan that estimates less than everything may still do.
    for kept in range(len(head), -1, -1):
        plan = torch.cat([head[:kept], filler, head[kept:]])[:slots]
        if rules.costs[plan].sum() <= rules.budget:
            break
    return plan, kept
