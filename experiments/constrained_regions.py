"""Random regions with constraints, on which an independent search tries to beat the design's bound.

Each region is a union of pieces with smooth limits. SciPy's SLSQP climbs the sensitivity on every
piece, and its peaks join the support. The bound is beaten if those points allow a better design.
About half of the constraints are given as values, and the rest as booleans.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize

import torchal as tal
from experiments.common import parser, save

KINDS = ("cuts", "ellipsoid", "hole", "either", "mixture", "at most", "equality")
INPUTS = {"at most": (4, 7), "mixture": (3, 7), "equality": (3, 6)}
Function = Callable[[np.ndarray], Any]


class Piece(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    limits: Function = lambda x: -np.ones(1)
    equalities: Function | None = None


def region(kind: str, k: int, random: np.random.Generator) -> tuple[tal.Space, list[Piece]]:
    low, high = -np.ones(k), np.ones(k)
    normals = random.normal(size=(random.integers(1, 4), k))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    room, centre = random.uniform(0.2, 0.8, len(normals)), random.uniform(-0.4, 0.4, k)
    a, b, c = map(torch.from_numpy, (normals, room, centre))
    says_values = random.random() < 0.5

    def stated(excess: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], Any]:
        return excess if says_values else lambda x: excess(x) <= 0

    if kind == "cuts":
        space = tal.Box(low, high, constraint=stated(lambda x: x @ a.T - b))
        return space, [Piece(low, high, lambda x: normals @ x - room)]
    if kind in ("ellipsoid", "hole"):
        axes, sign = random.uniform(0.8, 1.4, k), 1 if kind == "ellipsoid" else -1
        r = torch.from_numpy(axes)
        space = tal.Box(
            low, high, constraint=stated(lambda x: sign * (((x - c) / r).norm(dim=1) - 1))
        )
        return space, [Piece(low, high, lambda x: sign * (np.sum(((x - centre) / axes) ** 2) - 1))]
    if kind == "either":
        space = tal.Box(low, high, constraint=stated(lambda x: b[0] - (x @ a[0]).abs()))
        above = Piece(low, high, lambda x: room[0] - normals[0] @ x)
        return space, [above, Piece(low, high, lambda x: room[0] + normals[0] @ x)]
    if kind == "equality":
        space = tal.Box(low, high, equality=lambda x: x @ a[0] - b[0] / 2)
        return space, [Piece(low, high, equalities=lambda x: normals[0] @ x - room[0] / 2)]
    low, high = np.zeros(k), random.uniform(0.55, 1, k)
    if kind == "mixture":
        limit = normals[0].mean() + 0.1
        mixture = tal.Simplex(k, low, high, constraint=stated(lambda x: x @ a[0] - limit))
        return mixture, [Piece(low, high, lambda x: normals[0] @ x - limit, lambda x: x.sum() - 1)]
    mixture = tal.Simplex(k, low, high, constraint=lambda x: (x > 0).sum(1) <= k - 2)
    used = (np.isin(range(k), chosen) for chosen in itertools.combinations(range(k), k - 2))
    return mixture, [Piece(low, high * each, equalities=lambda x: x.sum() - 1) for each in used]


class Surface(torch.nn.Module):
    """A quadratic. Where the inputs are tied, it has no terms that the tie makes redundant."""

    def __init__(self, kind: str, k: int) -> None:
        super().__init__()
        free = k - (kind in ("equality", "mixture", "at most"))
        self.pairs = np.triu_indices(free + 1)
        self.linear = torch.nn.Linear(len(self.pairs[0]), 1, bias=False).double()

    def terms(self, x: torch.Tensor) -> torch.Tensor:
        padded = torch.cat([torch.ones_like(x[:, :1]), x], 1)
        return padded[:, self.pairs[0]] * padded[:, self.pairs[1]]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(self.terms(x))


def peaks(height: Function, piece: Piece, starts: int, random: np.random.Generator) -> list[Any]:
    rules = [{"type": "ineq", "fun": lambda x: -piece.limits(x)}]
    rules += [{"type": "eq", "fun": piece.equalities}] if piece.equalities else []
    options = {"bounds": list(zip(piece.low, piece.high, strict=True)), "constraints": rules}
    places = random.uniform(-0.5, 1.5, (starts, len(piece.low))).clip(0, 1)
    ends = [
        minimize(lambda x: -height(x), x, method="SLSQP", tol=1e-11, **options).x
        for x in piece.low + (piece.high - piece.low) * places
    ]
    tied = piece.equalities or (lambda x: 0)
    return [x for x in ends if np.max(piece.limits(x)) < 1e-9 and abs(tied(x)) < 1e-9]


def trial(seed: int) -> dict[str, Any]:
    random, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    k = int(random.integers(*INPUTS.get(kind, (2, 5))))
    space, pieces = region(kind, k, random)
    module, is_d = Surface(kind, k), random.random() < 0.5
    model, criterion = (
        tal.Model(module, tal.Gaussian(1.0)),
        tal.DOptimal() if is_d else tal.AOptimal(),
    )
    began = time.process_time()
    design = tal.optimal_design(model, space, criterion)
    seconds = time.process_time() - began
    terms = module.terms(design.points)
    inverse = (terms.T * design.weights @ terms).inverse().numpy()
    form = inverse / len(inverse) if is_d else inverse @ inverse / inverse.trace()

    def height(x: np.ndarray) -> float:
        padded = np.append(1, x)
        row = padded[module.pairs[0]] * padded[module.pairs[1]]
        return row @ form @ row

    found = [x for piece in pieces for x in peaks(height, piece, 8 + 100 // len(pieces), random)]
    rival = tal.optimal_design(model, tal.Points(np.vstack([design.points, *found])), criterion)
    gain = np.exp((rival.value - design.value) / len(form)) if is_d else design.value / rival.value
    row = {"seed": seed, "kind": kind, "inputs": k, "criterion": "AD"[is_d], "seconds": seconds}
    row |= {"shortfall": 1 - design.efficiency, "peak": max(map(height, found)) - 1}
    if seed % 3 == 0:
        plan = tal.exact_design(model, space, criterion, n=len(form), effort=0.1)
        row["regular"] = np.linalg.matrix_rank(module.terms(plan.points)) == len(form)
    return row | {"beaten_by": gain * design.efficiency - 1}


def main() -> None:
    options = parser(__doc__, replicates=100).parse_args()
    seeds = range(options.seed, options.seed + options.replicates)
    save(options.output, "constrained_regions", [trial(seed) for seed in seeds])


if __name__ == "__main__":
    main()
