"""Arrangements of points that spaces are built from. They are made on the CPU."""

import math
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from torchal.models.arrays import Array, as_tensor, require_finite
from torchal.models.population import Quadrature
from torchal.numerics.chunks import tile_size

MAX_NODES = 20_000_000
"""The most rows that a space will lay out."""


def per_input(**settings: Array) -> list[Tensor]:
    """Settings, each one number or one per input, as vectors of a common length."""
    vectors = {name: as_tensor(values, name, "cpu") for name, values in settings.items()}
    lengths = {vector.numel() for vector in vectors.values() if vector.ndim}
    if len(lengths) > 1 or 0 in lengths or any(vector.ndim > 1 for vector in vectors.values()):
        found = ", ".join(f"{name}={vector.tolist()}" for name, vector in vectors.items())
        raise ValueError(f"{found} do not describe a space; give one number, or one per input.")
    expanded = [vector.expand(max(lengths, default=1)) for vector in vectors.values()]
    for name, vector in zip(vectors, expanded, strict=True):
        require_finite(vector, name)
    return expanded


def require_ordered(low: Tensor, high: Tensor, *, strict: bool) -> None:
    if (low >= high if strict else low > high).any():
        raise ValueError(
            f"The space is empty: low={low.tolist()} and high={high.tolist()}; "
            "make low less than high for every input."
        )


def require_size(rows: int, what: str, remedy: str) -> None:
    if rows > MAX_NODES:
        raise ValueError(f"{what} needs {rows:,} rows, and the limit is {MAX_NODES:,}; {remedy}.")


def evenly(low: float, high: float, count: int) -> Tensor:
    return torch.linspace(low, high, count, dtype=torch.float64, device="cpu")


def product(axes: list[Tensor]) -> Tensor:
    """Every combination of one value from each axis, (n, axes), the last varying fastest."""
    return torch.cartesian_prod(*axes).reshape(-1, len(axes))


def product_rule(rules: list[Quadrature]) -> Quadrature:
    nodes, weights = zip(*rules, strict=True)
    return Quadrature(product(list(nodes)), product(list(weights)).prod(-1))


def equally_weighted(nodes: Tensor) -> Quadrature:
    return Quadrature(nodes, nodes.new_full((len(nodes),), 1 / len(nodes)))


def gauss(count: int, power: int = 0) -> Quadrature:
    """Gauss's rule on [0, 1], for a density in proportion to (1 - u)^power."""
    if power:
        from scipy.special import roots_jacobi  # slow to import

    rule = roots_jacobi(count, power, 0) if power else np.polynomial.legendre.leggauss(count)
    roots, weights = map(torch.from_numpy, rule)
    return Quadrature((roots + 1) / 2, weights / weights.sum())


def sobol(count: int, inputs: int) -> Tensor:
    """Evenly spread points of the unit cube, (count, inputs), the same on every call."""
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(inputs, scramble=True, seed=0)
        return engine.draw(count, dtype=torch.float64)


def graded(count: int, per_decade: int) -> Tensor:
    """`count` even steps over [0, 1], and geometric ones toward its ends.

    A curve often does everything of interest in the first thousandth of its range of doses.
    """
    even = evenly(0, 1, count)
    if per_decade == 0:
        return even
    top = math.log10(per_decade / 2 / count)
    near = 10 ** evenly(-8, top, round((8 + top) * per_decade))
    return torch.cat([even, near, 1 - near[near > 1e-5][::2]]).unique()


def lattice(components: int, parts: int) -> Tensor:
    """Every mixture whose proportions are multiples of 1 / parts."""
    places = parts + components - 1
    bars = [(-1, *cuts, places) for cuts in combinations(range(places), components - 1)]
    return (torch.tensor(bars, dtype=torch.float64, device="cpu").diff() - 1) / parts


def break_stick(fractions: Tensor) -> Tensor:
    """Mixtures, (n, k + 1), whose components in turn take these fractions of what is left."""
    ones = fractions.new_ones(len(fractions), 1)
    return torch.cat([fractions, ones], 1) * torch.cat([ones, (1 - fractions).cumprod(1)], 1)


def nearest_rows(rows: Tensor, among: Tensor) -> Tensor:
    """The index in `among` of the row closest to each of `rows`, with inputs scaled by range."""
    low, high = among.flatten(1).aminmax(dim=0)
    scale = torch.where(high > low, high - low, 1.0)
    among, rows = (((each.flatten(1) - low) / scale).nan_to_num(0.0) for each in (among, rows))
    if len(rows) * len(among) <= 8 * tile_size(rows.device):
        return distances(rows, among).argmin(1)
    from scipy.spatial import KDTree  # slow to import

    return torch.from_numpy(KDTree(among.cpu()).query(rows.cpu())[1]).to(rows.device)


def first_rows(rows: Tensor) -> Tensor:
    """The index of the first of each set of equal rows, in order."""
    firsts = np.unique(rows.flatten(1).cpu().numpy(), axis=0, return_index=True)[1]
    return torch.from_numpy(np.sort(firsts)).to(rows.device)


def distances(left: Tensor, right: Tensor) -> Tensor:
    """Between rows, and accurate for close ones too."""
    return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")
