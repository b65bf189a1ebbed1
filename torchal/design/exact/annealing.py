"""The search for an exact plan: simulated annealing of several plans side by side.

The work is counted in steps, never in seconds, so that a seed gives the same plan on any machine.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchal.design.exact.exchange import Chains, Rules, Terms

_HOT, _COLD = 0.1, 0.015
"""Temperatures, in units of the loss that moving one run of a good plan tends to cause."""

_QUORUM = 16
"""So many chains must agree on the best plan to end a search early."""

_STEP_OVERHEAD = 30_000
_WORK = 5e8
"""In arithmetic on one candidate: what a step costs by itself, and what a search may cost."""


def chain_count(factors: Tensor, slots: int) -> int:
    """As many plans as a step can take along for about the price of one."""
    terms, count, rank, _ = factors.shape
    return min(max(2, 2**14 // max(terms * count * rank**2, slots)), 64)


@torch.inference_mode()
def anneal(chains: Chains, generator: np.random.Generator, effort: float, slack: float) -> Tensor:
    """The best plan, (B, n), that each chain saw. `slack` is the most that the best can gain."""
    count, slots = chains.runs.shape
    size = chains.factors.shape[-1]
    # With many runs for each parameter, rounding the approximate optimum leaves little to find.
    sweeps, sweep = max(6 * size, 30), min(slots, 10 * size)
    steps = min(int(effort * sweeps * sweep), _affordable_steps(chains, effort))
    best_runs, best_loss = chains.runs.clone(), chains.loss
    goal = float(best_loss.min()) - slack + 1e-9
    leverage = chains.leverage()
    scale = min(leverage, 1.0) * leverage * float(chains.terms.weights.clamp(min=0).sum())
    scale /= 1 if chains.terms.target is None else size
    # Choosing the least of loss / T less Gumbel noise draws from the Boltzmann distribution.
    length = chains.counts.numel()
    noise = torch.from_numpy(-generator.gumbel(size=length + 2**16)).to(best_loss.device)
    order = torch.from_numpy(generator.permutation(slots)).to(best_loss.device)
    price = _price(chains, leverage)
    # Under a budget, a better plan can lie beyond a far worse one, so some chains start hotter.
    spread = 1.0 if chains.rules.budget is None else 100.0
    heat = (
        _HOT
        / _COLD
        * spread ** torch.linspace(0, 1, count, dtype=noise.dtype, device=noise.device)[:, None]
    )
    recent = torch.full_like(best_loss, math.inf)
    for step, offset in enumerate(generator.integers(2**16, size=steps).tolist()):
        if step % max(slots, 32) == 0:
            # Where many chains keep coming back to the best plan, cooling finds no better one.
            returns = (recent < best_loss.min() + 1e-9).sum()
            if best_loss.min() <= goal or (10 * step >= steps and returns >= _QUORUM):
                break
            recent = torch.full_like(best_loss, math.inf)
            chains.refresh()
        temperature = scale * _COLD * heat ** (1 - step / steps)
        handicap = temperature * noise[offset : offset + length].view(count, -1)
        slot = order[step % slots].expand(count, 1)
        chains.exchange(slot, handicap if price is None else handicap.add_(price))
        loss = chains.loss
        recent = loss.fmin(recent)
        better = loss < best_loss
        best_runs, best_loss = chains.runs.where(better[:, None], best_runs), loss.fmin(best_loss)
    return best_runs


@torch.inference_mode()
def descend(terms: Terms, factors: Tensor, rules: Rules, runs: Tensor, effort: float) -> Chains:
    """Exchange runs until no single exchange improves any plan."""
    chains = Chains(terms, factors, rules, runs)
    left = _affordable_steps(chains, effort / 4)
    while left > 0:
        before = chains.loss
        ordered, places = chains.runs.sort(stable=True)
        repeated = (ordered == ordered.roll(1, 1)).index_fill_(1, places.new_zeros(1), False)
        # One of a run's repeats speaks for them all.
        firsts = repeated.int().argsort(stable=True)[:, : min(int((~repeated).sum(1).max()), left)]
        for slots in places.gather(1, firsts).split(1, 1):
            chains.exchange(slots)
        chains.refresh()
        left = left - firsts.shape[1] if (chains.loss < before - 1e-11).any() else 0
    return chains


def _affordable_steps(chains: Chains, effort: float) -> int:
    terms, count, rank, size = chains.factors.shape
    arithmetic = terms * len(chains.runs) * count * rank**2 * (1 + size / 12)
    moments = 1 if chains.terms.target is None else 1.5
    return int(effort * _WORK / (moments * (rank * _STEP_OVERHEAD + arithmetic))) + 1


def _price(chains: Chains, leverage: float) -> Tensor | None:
    """About what each candidate's cost would gain if it were spent on other runs.

    With this charged, dropping a run is no steep step, so cheap and dear runs can trade places.
    """
    rules = chains.rules
    if not rules.has_blank or rules.budget is None:
        return None
    runs = float(chains.counts[:, :-1].sum(1).mean())
    return 0.9 * min(leverage * runs / chains.factors.shape[-1], 1.0) * rules.costs / rules.budget
