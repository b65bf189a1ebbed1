"""SciPy's and torch's distributions, behind one way to draw and one way to take quantiles."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent
from torch.overrides import TorchFunctionMode

_MAX_ATOMS = 10_000
_RANDOM = {
    *("bernoulli", "binomial", "cauchy", "exponential", "geometric", "log_normal", "multinomial"),
    *("normal", "poisson", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like"),
    *("random", "randperm", "sample_dirichlet", "standard_gamma", "uniform"),
}


def is_scipy(candidate: Any) -> bool:
    has_methods = hasattr(candidate, "rvs") or hasattr(candidate, "icdf")
    return has_methods and not isinstance(candidate, type | Distribution)


def scipy_draws(distribution: Any, generator: np.random.Generator, count: int) -> np.ndarray:
    # SciPy has two families of distributions, with different method names.
    if hasattr(distribution, "rvs"):
        draws = distribution.rvs(size=count, random_state=generator)
    else:
        draws = distribution.sample(count, rng=generator)
    return np.asarray(draws, dtype=np.float64).reshape(count, -1)


def scipy_quantiles(distribution: Any, probability: np.ndarray) -> np.ndarray:
    return (distribution.ppf if hasattr(distribution, "ppf") else distribution.icdf)(probability)


def is_discrete(distribution: Any) -> bool:
    """The newer family gives every distribution a `pmf`, and an atom an infinite density."""
    if not hasattr(distribution, "pmf"):
        return False
    return not hasattr(distribution, "pdf") or np.isinf(distribution.pdf(distribution.median()))


def atoms(distribution: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """A discrete distribution's values and their masses, if they are few enough to list.

    Its quantiles are not asked: SciPy may find a far one by adding up every mass before it.
    """
    whole = distribution.median() + np.arange(-_MAX_ATOMS, _MAX_ATOMS)
    drawn = scipy_draws(distribution, np.random.default_rng(0), _MAX_ATOMS)[:, 0]
    listed = getattr(distribution, "xk", ())  # rv_discrete(values=...)
    values = np.unique(np.concatenate([whole, drawn, listed]))
    masses = distribution.pmf(values)
    kept = masses > 1e-13
    return (values[kept], masses[kept]) if masses.sum() > 1 - 1e-9 else None


def torch_draws(
    distribution: Distribution, generator: np.random.Generator, count: int
) -> np.ndarray:
    with _OwnGenerators(int(generator.integers(2**63))):
        return _as_rows(distribution.sample((count,)))


def torch_quantiles(
    distribution: Distribution, unit: np.ndarray, device: torch.device
) -> np.ndarray:
    """Rows for points of the unit cube. Without an `icdf`, this is a NotImplementedError."""
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    shape = distribution.batch_shape + distribution.event_shape
    return _as_rows(distribution.icdf(torch.from_numpy(unit).to(device).view(-1, *shape)))


def torch_device(distribution: Distribution) -> torch.device:
    with _OwnGenerators(0):
        return distribution.sample().device


def _as_rows(draws: Tensor) -> np.ndarray:
    rows = draws[:, None] if draws.ndim == 1 else draws
    return rows.detach().to("cpu", torch.float64).numpy()


class _OwnGenerators(TorchFunctionMode):
    """Hands this thread's random operations a generator, since `sample` takes none."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(func, "__name__", "").strip("_") in _RANDOM and not kwargs.get("generator"):
            held = (each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
            device = torch.device(kwargs.get("device") or next(held, torch.get_default_device()))
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(self._seed)
            kwargs["generator"] = self._generators[device]
        return func(*args, **kwargs)
