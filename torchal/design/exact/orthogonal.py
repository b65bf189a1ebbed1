"""Two-level orthogonal arrays, which a search by exchanges seldom finds."""

import math

import numpy as np
import torch
from torch import Tensor

from torchal.design.aliasing import worst_correlation
from torchal.design.continuous.peaks import Bounds, explore, peaks_from, searched_from
from torchal.design.problem import Cells, Problem
from torchal.design.spaces import Region
from torchal.design.weights.allocation import Optimum, Resources, allocate
from torchal.numerics.matching import first_rows

_MAX_RUNS = 256
_TRIES = 32


def screen(
    problem: Problem, n: int, generator: np.random.Generator
) -> tuple[Cells, Optimum] | None:
    """An orthogonal array on the inputs' ends, if the space allows it and nothing is better.

    For D, one or two runs past a multiple of four best repeat rows that are themselves orthogonal.
    """
    space, shape, spare = problem.space, problem.model.row_shape, n % 4
    if spare == 3 or len(shape) != 1 or shape[0] < max(2, problem.theta.shape[1] - 1):
        return None
    grid = problem.candidates()
    low, high = grid.points.aminmax(dim=0)
    varies = high > low
    is_plain = problem.matrix.target is None and problem.theta.shape[1] == varies.sum() + 1
    if spare and (problem.fixed.numel() or not is_plain):
        return None
    if (signs := orthogonal_array(n - spare, int(varies.sum()), generator)) is None:
        return None
    rows = low.repeat(len(signs), 1)
    rows[:, varies] = high[varies].where(signs.to(low.device) > 0, low[varies])
    if not space.nearest(rows).equal(rows):
        return None
    cells, runs = problem.cells(rows, strict=False), torch.full_like(rows[:, 0], n / len(rows))
    if (loss := problem.loss(cells, runs)) == math.inf:
        return None
    bounds, checked_on = Bounds(), f"all {len(grid.points):,} points"
    bounds.add(best := allocate(problem, cells, Resources(n, None), 1e-10))
    if bounds.gap_after(grid) < 1e-8 and isinstance(space, Region) and not space.is_listed:
        starts = explore(problem, space, best.sensitivity, grid, rows, seed=0, effort=1)
        bounds.gap_after(peaks_from(problem, space, best.sensitivity, starts, 1e-10)[1])
        checked_on = searched_from(grid)
    proof = bounds.best()._replace(runs=runs, loss=loss)
    if not loss < proof.bound + 1e-8:
        return None
    repeats = [0, int((signs @ signs[0] + 1).abs().argmin())][:spare]
    return problem.cells(torch.cat([rows, rows[repeats]])), Optimum(grid, cells, proof, checked_on)


def orthogonal_array(n: int, factors: int, generator: np.random.Generator) -> Tensor | None:
    """Balanced, orthogonal columns of -1 and 1, (n, factors), if a construction is known.

    Of those tried, it has the least aliasing with two-factor interactions, and the fewest repeats.
    """
    if not 2 <= factors < n <= _MAX_RUNS or (whole := hadamard(n)) is None:
        return None
    sources = [whole[:, 1:] * whole[:, :1]]
    if 2 * factors <= n and (half := hadamard(n // 2)) is not None:
        sources.append(np.vstack([half, -half]))  # a fold-over clears the main effects
    arrays = [
        torch.from_numpy(source[:, generator.permutation(source.shape[1])[:factors]])
        for source in sources
        for _ in range(_TRIES if factors < 32 else 1)
    ]
    return min(arrays, key=lambda a: (round(worst_correlation(a)[0], 9), -len(first_rows(a))))


def hadamard(n: int) -> np.ndarray | None:
    """By Paley's two constructions on a prime, or else by doubling: every multiple of 4 to 48."""
    if n == 1:
        return np.ones((1, 1))
    if n % 4 == 0 and _is_prime(n - 1):
        return _conference(n - 1) + np.eye(n)
    doubling = np.array([[1, 1], [1, -1]])
    if n % 8 == 4 and _is_prime(n // 2 - 1):
        diagonal = np.kron(np.eye(n // 2), [[1, -1], [-1, -1]])
        return np.kron(_conference(n // 2 - 1), doubling) + diagonal
    half = None if n % 2 else hadamard(n // 2)
    return None if half is None else np.kron(doubling, half)


def _conference(prime: int) -> np.ndarray:
    """The quadratic characters of differences modulo `prime`, with a border."""
    numbers = np.arange(prime)
    character = np.where(np.isin(numbers, numbers**2 % prime), 1.0, -1.0) * (numbers > 0)
    matrix = np.pad(character[numbers[:, None] - numbers], (1, 0))
    matrix[0, 1:], matrix[1:, 0] = 1, character[-1]
    return matrix


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % each for each in range(2, math.isqrt(number) + 1))
