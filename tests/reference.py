"""Slow, obviously right NumPy versions of the paper's cubic example."""

import numpy as np
import scipy.optimize

EDGES = np.linspace(0, 1, 6)
POWERS = np.add.outer(np.arange(4), np.arange(4))


def cubic(x):
    return 3 * x * (2 * x - 1) * (5 * x - 4)


def features(x):
    return np.vander(x, 4, increasing=True)


def bin_moments():
    """E[f f'] for x uniform on each bin, integrated by hand."""
    low, high = EDGES[:-1, None, None], EDGES[1:, None, None]
    return (high ** (POWERS + 1) - low ** (POWERS + 1)) / (POWERS + 1) / (high - low)


def beta_moments(a, b):
    """E[f f'] under Beta(a, b)."""
    moments = np.cumprod([1.0, *((a + k) / (a + b + k) for k in range(6))])
    return moments[POWERS]


def trace(population, w, xi):
    mixture = w * population + (1 - w) * np.tensordot(xi, bin_moments(), 1)
    return np.trace(np.linalg.solve(mixture, population))


def best_plan(population, fixed_w=None):
    """Eq. 3.2 by SLSQP, over the masses (1 - w) xi and w."""
    cells = np.concatenate([bin_moments(), population[None]])

    def value_and_slopes(masses):
        inverse = np.linalg.inv(np.tensordot(masses, cells, 1))
        return np.trace(inverse @ population), -np.tensordot(cells, inverse @ population @ inverse)

    masses = scipy.optimize.minimize(
        value_and_slopes,
        np.full(6, 1 / 6),
        jac=True,
        method="SLSQP",
        bounds=[(1e-12, 1)] * 5 + [(0, 1) if fixed_w is None else (fixed_w, fixed_w)],
        constraints={"type": "eq", "fun": lambda masses: masses.sum() - 1},
        options={"ftol": 1e-14, "maxiter": 500},
    ).x
    return masses[-1], masses[:-1] / masses[:-1].sum()


def ala2(t1, t2, budget, from_q, uniforms, noise):
    """The paper's ALA2, step by step. Slot s uses from_q[s] or uniforms[s], and noise[s]."""
    x = []

    def gather_from_q(until):
        while len(x) < until:
            x.append(from_q[len(x)])

    def gather_from_r(xi):
        while len(x) < budget:
            choice, place = uniforms[len(x)]
            x.append((np.searchsorted(np.cumsum(xi), choice, side="right") + place) / 5)

    def estimate_plan():
        design = features(np.array(x))
        return best_plan(design.T @ design / len(x))

    gather_from_q(t1)  # Step 1
    w0, xi0 = estimate_plan()  # Step 2
    if w0 < t1 / budget:  # Step 3
        case = "1"
        gather_from_r(xi0)
    else:
        gather_from_q(t2)
        w1, xi1 = estimate_plan()
        if w1 < t2 / budget:
            case = "2a"
        else:
            case = "2b"
            gather_from_q(round(w1 * budget))
        gather_from_r(xi1)
    x = np.array(x)
    theta = np.linalg.lstsq(features(x), cubic(x) + noise, rcond=None)[0]  # Step 4
    return case, x, theta
