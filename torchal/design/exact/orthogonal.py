"""Two-level orthogonal arrays, which a search by exchanges seldom finds."""

import math

import numpy as np
import torch
from torch import Tensor

from torchal.design.aliasing import worst_correlation
from torchal.design.continuous.peaks import Bounds, explore, peaks_from, searched_from
from torchal.design.problem import Problem
from torchal.design.spaces import Region
from torchal.design.weights.allocation import Optimum, Resources, allocate
from torchal.numerics.matching import first_rows

_MAX_RUNS = 256
_TRIES = 32


def screen(problem: Problem, n: int, generator: np.random.Generator) -> Tensor | None:
    """`n` rows from the orthogonal array of the closest size, if there is one.

    For D, one or two runs past a multiple of four best repeat rows that are themselves orthogonal.
    """
    spare = n % 4
    if spare < 3 and (rows := array_on_ends(problem, [n - spare], None, generator)) is not None:
        signs = (2 * rows - sum(rows.aminmax(dim=0))).sign()
        return torch.cat([rows, rows[[0, int((signs @ signs[0] + 1).abs().argmin())][:spare]]])
    larger = array_on_ends(problem, [n - spare + 4], None, generator) if spare else None
    return None if larger is None else larger[:n]


def proof_for(problem: Problem, plan: Tensor) -> Optimum | None:
    """The approximate optimum, if it shows that no plan is better than this `screen`."""
    space, grid, n = problem.space, problem.candidates(), len(plan)
    rows, factors = plan[: n - n % 4], (plan != plan[0]).any(0).sum()
    is_plain = problem.matrix.target is None and problem.theta.shape[1] == factors + 1
    if n % 4 == 3 or (n % 4 and (problem.fixed.numel() or not is_plain)) or len(rows) <= factors:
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
    return Optimum(grid, cells, proof, checked_on) if loss < proof.bound + 1e-8 else None


def array_on_ends(
    problem: Problem, sizes: list[int], shared: Tensor | None, generator: np.random.Generator
) -> Tensor | None:
    """Rows for groups of these `sizes`, if the model may be first-order and the space has them."""
    shape = problem.model.row_shape
    if len(shape) != 1 or shape[0] < max(2, problem.theta.shape[1] - 1):
        return None
    low, high = problem.candidates().points.aminmax(dim=0)
    varies = high > low
    is_shared = (torch.zeros_like(varies) if shared is None else shared)[varies].cpu().numpy()
    if (signs := orthogonal_array(sizes, is_shared, generator)) is None:
        return None
    rows = low.repeat(len(signs), 1)
    rows[:, varies] = high[varies].where(signs.to(low.device) > 0, low[varies])
    return rows if problem.space.nearest(rows).equal(rows) else None


def orthogonal_array(
    sizes: list[int], shared: np.ndarray, generator: np.random.Generator
) -> Tensor | None:
    """Orthogonal columns of -1 and 1, if a construction is known. Within each group, the `shared`
    ones are constant, and the others balanced.

    Of those tried, it has the least aliasing with two-factor interactions, and the fewest repeats.
    """
    n, factors = sum(sizes), len(shared)
    if not 2 <= factors < n <= _MAX_RUNS:
        return None
    arrays = []
    for source in _sources(n, is_grouped=len(sizes) > 1):
        source = source[:, source.sum(0) == 0]
        sums = np.abs(np.add.reduceat(source, np.cumsum([0, *sizes[:-1]]))).sum(0)
        pools = (shared, source[:, sums == n]), (~shared, source[:, sums == 0])
        if any(pool.shape[1] < kind.sum() for kind, pool in pools):
            continue
        for _ in range(max(_TRIES // len(sizes), 1) if factors < 32 else 1):
            array = np.empty((n, factors))
            for kind, pool in pools:
                array[:, kind] = pool[:, generator.permutation(pool.shape[1])[: kind.sum()]]
            arrays.append(torch.from_numpy(array))
    return min(
        arrays, key=lambda a: (round(worst_correlation(a)[0], 9), -len(first_rows(a))), default=None
    )


def _sources(n: int, *, is_grouped: bool) -> list[np.ndarray]:
    """Matrices with orthogonal columns. A fold-over clears the main effects of interactions."""

    def products(size: int) -> list[np.ndarray]:
        """With sorted rows, many of their columns are constant or balanced in adjacent runs."""
        outer = [each for each in range(1, size if is_grouped else 2) if size % each == 0]
        pairs = ((_sorted_hadamard(each), _sorted_hadamard(size // each)) for each in outer)
        return [np.kron(a, b) for a, b in pairs if a is not None and b is not None]

    mirror, halves = np.array([[1.0], [-1.0]]), [] if n % 2 else products(n // 2)
    within = [np.kron(half, mirror) for half in halves[:1] if is_grouped]
    return products(n) + [np.kron(mirror, half) for half in halves] + within


def _sorted_hadamard(n: int) -> np.ndarray | None:
    if (matrix := hadamard(n)) is None:
        return None
    matrix = matrix * matrix[:, :1]
    return matrix[np.lexsort(matrix.T[::-1])]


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
