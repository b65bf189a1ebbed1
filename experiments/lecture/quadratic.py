"""The lecture's running example: a quadratic on [-1, 1]."""

import numpy as np
import numpy.typing as npt

import torchal as tal

INTERVAL = tal.Box([-1.0], [1.0])
GRID = np.linspace(-1, 1, 401)


def model(device: str = "cpu") -> tal.Model:
    return tal.Model(tal.Polynomial(degree=2).to(device), tal.Gaussian(sd=1.0))


def gram(x: npt.ArrayLike) -> np.ndarray:
    """X'X."""
    return np.size(x) * tal.fisher(model(), x).numpy()


def prediction_variance(x: npt.ArrayLike, at: npt.ArrayLike) -> np.ndarray:
    """In units of the noise's variance, after measuring at `x`."""
    return tal.score(model(), x, INTERVAL).prediction_variance(at).numpy()


def repeats(x: np.ndarray) -> np.ndarray:
    """How often each input has come up before it, for stacking their markers."""
    return np.count_nonzero(np.tril(np.isclose(x, x[:, None]), -1), axis=1)
