"""Many curves, groups, awkward noise and profile intervals. Every fit includes its errors."""

from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

import torchal as tal
from experiments.benchmarks.features.feature import Feature, Jobs, Random
from experiments.benchmarks.features.fits import (
    ERROR,
    GROWTH,
    GROWTH_START,
    first_error,
    growth,
    growth_data,
    growth_model,
)

DOSES = np.repeat(np.geomspace(1e-3, 100, 12), 2)
SIGMOID_START = {"low": 0.5, "high": 8.0, "mid": 4.0, "rate": 0.7}


def sigmoid(x: Any, low: Any, high: Any, mid: Any, rate: Any) -> Any:
    return low + (high - low) / (1 + np.exp(rate * (mid - x)))


def inhibition(dose: Any, top: Any, bottom: Any, half: Any, slope: Any) -> Any:
    return bottom + (top - bottom) / (1 + (dose / half) ** slope)


def plate(compounds: int, random: Random) -> np.ndarray:
    """Potencies over three decades."""
    ranges = (90, 110), (-5, 10), (-2, 1), (0.7, 1.5)
    top, bottom, potency, slope = (random.uniform(a, b, (compounds, 1)) for a, b in ranges)
    return random.normal(inhibition(DOSES, top, bottom, 10**potency, slope), 5)


def each_alone(model: tal.Model, curve: Any, start: list[float], x: Any, y: np.ndarray) -> Jobs:
    def by_torchal() -> float:
        return float(next(iter(tal.fit_many(model, x, y).stderr.values())).mean())

    @np.errstate(invalid="ignore")  # it tries negative potencies
    def by_scipy() -> float:
        return np.mean(
            [scipy.optimize.curve_fit(curve, x, row, start)[1][0, 0] ** 0.5 for row in y]
        )

    return {"torchal": by_torchal, "a curve_fit loop": by_scipy}


def many_curves(count: int, random: Random) -> Jobs:
    """Four parameters and 48 points."""
    x, ranges = np.linspace(0, 10, 48), [(0, 2), (8, 12), (4, 6), (0.8, 1.6)]
    y = random.normal(sigmoid(x, *(random.uniform(a, b, (count, 1)) for a, b in ranges)), 0.4)
    curve = tal.Formula("low + (high - low)/(1 + exp(rate*(mid - x)))", SIGMOID_START)
    return each_alone(tal.Model(curve, tal.Gaussian()), sigmoid, [*SIGMOID_START.values()], x, y)


def many_compounds(count: int, random: Random) -> Jobs:
    """The peer is given a start, which torchal has to find."""
    model = tal.Model(tal.FourParameterLogistic(), tal.Gaussian())
    return each_alone(model, inhibition, [100, 0, 1, 1], DOSES, plate(count, random))


def repeated(rows: int, random: Random) -> Jobs:
    """Ten data sets in turn."""
    model, sets = growth_model(), [growth_data(rows, random) for _ in range(10)]

    def by_lmfit() -> float:
        import lmfit

        curve = lmfit.Model(growth)
        return sum(curve.fit(y, day=x, **GROWTH_START).params["top"].stderr for x, y in sets)

    return {
        "torchal": lambda: sum(first_error(tal.fit(model, x, y)) for x, y in sets),
        "lmfit": by_lmfit,
    }


def profiles(rows: int, random: Random) -> Jobs:
    model, (day, size) = growth_model(), growth_data(rows, random)

    def by_lmfit() -> float:
        import lmfit

        fit = lmfit.Model(growth).fit(size, day=day, **GROWTH_START)
        return fit.conf_interval(sigmas=[0.95])["top"][-1][1]

    def by_torchal() -> float:
        return float(tal.fit(model, day, size).intervals(method="profile")["top"].high)

    return {"torchal": by_torchal, "lmfit": by_lmfit}


def censored(rows: int, random: Random) -> Jobs:
    """The peer minimises the same likelihood, without errors."""
    day, size = growth_data(rows, random)
    below, size = size < 5, size.clip(min=5)

    def loss(values: np.ndarray) -> float:
        z = (size - growth(day, *values[:3])) / np.exp(values[3])
        return np.mean(np.where(below, -scipy.special.log_ndtr(z), z**2 / 2 + values[3]))

    def by_torchal() -> float:
        fit = tal.fit(growth_model(), day, size, censored=-1 * below)
        return float(fit.parameters["top"] + 0 * first_error(fit))

    start = [*GROWTH_START.values(), 1.0]
    return {
        "torchal": by_torchal,
        "SciPy minimize": lambda: scipy.optimize.minimize(loss, start, tol=1e-7).x[0],
    }


def noise(likelihood: tal.Likelihood, rows: int, random: Random) -> Jobs:
    day = random.uniform(0, 30, rows)
    size = growth(day) * (1 + 0.05 * random.standard_t(8, rows))
    model = tal.Model(tal.Formula(GROWTH, GROWTH_START), likelihood)
    return {"torchal": lambda: first_error(tal.fit(model, day, size))}


def heavy_tails(rows: int, random: Random) -> Jobs:
    return noise(tal.StudentT(), rows, random)


def growing(rows: int, random: Random) -> Jobs:
    return noise(tal.Gaussian(power="auto"), rows, random)


def shared_ends(compounds: int, random: Random) -> Jobs:
    """Each compound has its own potency and slope, and all share the two plateaus."""
    x, labels = np.tile(DOSES, compounds), np.repeat(np.arange(compounds), len(DOSES))
    y = random.normal(inhibition(x, 100, 0, 10 ** random.uniform(-2, 1, compounds)[labels], 1), 5)
    model = tal.Model(tal.FourParameterLogistic(), tal.Gaussian(), separate=["EC50", "slope"])

    def joint(x: np.ndarray, top: float, bottom: float, *own: float) -> np.ndarray:
        potency, slope = np.reshape(own, (2, -1))[:, labels]
        return inhibition(x, top, bottom, np.exp(potency), slope)

    start = [100, 0, *[0] * compounds, *[1] * compounds]
    return {
        "torchal": lambda: first_error(tal.fit(model, x, y, groups=labels)),
        "SciPy curve_fit": lambda: scipy.optimize.curve_fit(joint, x, y, start)[1][0, 0] ** 0.5,
    }


def batches(groups: int, random: Random) -> Jobs:
    """A line whose intercept varies between groups of ten rows."""
    x, labels = random.uniform(-1, 1, 10 * groups), np.repeat(np.arange(groups), 10)
    y = random.normal(2 * x + random.normal(1, 0.7, groups)[labels], 0.5)
    model = tal.Model(tal.Formula("a + b*x", {"a": 0, "b": 0}), tal.Gaussian(), random=["a"])

    def by_statsmodels() -> float:
        from statsmodels.api import MixedLM

        return MixedLM(y, np.stack([x**0, x], 1), labels).fit().bse[0]

    return {
        "torchal": lambda: first_error(tal.fit(model, x, y, groups=labels)),
        "statsmodels": by_statsmodels,
    }


FEATURES = [
    Feature("`fit_many`, a formula", "curves", (100, 10_000), many_curves, ERROR),
    Feature("`fit_many`, a named curve", "curves", (100, 10_000), many_compounds, ERROR),
    Feature("`fit`, ten times over", "rows", (30, 20_000), repeated, "the errors' sum"),
    Feature("`fit` with profile intervals", "rows", (30, 20_000), profiles, "an upper limit"),
    Feature("`fit`, censored", "rows", (40, 200_000), censored, "an estimate"),
    Feature("`fit`, `StudentT`", "rows", (40, 200_000), heavy_tails, ERROR),
    Feature('`fit`, `power="auto"`', "rows", (40, 200_000), growing, ERROR),
    Feature("`fit`, `separate=`", "groups", (4, 100), shared_ends, ERROR),
    Feature("`fit`, `random=`", "groups", (8, 1000), batches, ERROR),
]
