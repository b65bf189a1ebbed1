"""Fits, their diagnostics and plots, and Fisher information. Every fit includes its errors."""

import io
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchal as tal
from experiments.benchmarks.features.feature import Feature, Jobs, Random

GROWTH = "size ~ top*exp(-lag*exp(-rate*day))"
GROWTH_START = {"top": 50.0, "lag": 3.0, "rate": 0.3}


def growth(day: Any, top: float = 62, lag: float = 4.4, rate: float = 0.21) -> Any:
    return top * np.exp(-lag * np.exp(-rate * day))


def growth_data(rows: int, random: Random) -> tuple[np.ndarray, np.ndarray]:
    day = random.uniform(0, 30, rows)
    return day, random.normal(growth(day), 2)


def growth_model(sd: float | None = None) -> tal.Model:
    return tal.Model(tal.Formula(GROWTH, GROWTH_START), tal.Gaussian(sd))


def first_error(fit: tal.Fit) -> float:
    return float(next(iter(fit.stderr.values())).flatten()[0])


def formula(rows: int, random: Random) -> Jobs:
    day, size = growth_data(rows, random)

    def by_scipy() -> float:
        return scipy.optimize.curve_fit(growth, day, size, [*GROWTH_START.values()])[1][0, 0] ** 0.5

    return {
        "torchal": lambda: first_error(tal.fit(growth_model(), day, size)),
        "SciPy curve_fit": by_scipy,
    }


def named_curve(rows: int, random: Random) -> Jobs:
    """The peer is given a start, which torchal has to find."""

    def emax(dose: np.ndarray, base: float, gain: float, half: float) -> np.ndarray:
        return base + gain * dose / (half + dose)

    dose = random.exponential(40, rows)
    effect = random.normal(emax(dose, 3, 17, 22), 1)
    model = tal.Model(tal.Emax(), tal.Gaussian())

    def by_scipy() -> float:
        return scipy.optimize.curve_fit(emax, dose, effect, [1, 10, 10])[1][0, 0] ** 0.5

    return {
        "torchal": lambda: first_error(tal.fit(model, dose, effect)),
        "SciPy curve_fit": by_scipy,
    }


def surface(rows: int, random: Random) -> Jobs:
    import pandas as pd

    terms = "y ~ (a + b + c + d)**2 + I(a**2) + I(b**2)"
    table = pd.DataFrame(random.uniform(-1, 1, (rows, 4)), columns=[*"abcd"])
    table["y"] = random.normal(table.a * table.b + table.c, 0.5)

    def by_torchal() -> float:
        model = tal.Model(tal.ResponseSurface(terms), tal.Gaussian())
        return first_error(tal.fit(model, table, table["y"]))

    def by_statsmodels() -> float:
        from statsmodels.formula.api import ols

        return ols(terms, table).fit().bse.iloc[0]

    return {"torchal": by_torchal, "statsmodels": by_statsmodels}


def logistic(rows: int, random: Random) -> Jobs:
    x = random.standard_normal((rows, 14))
    y = random.binomial(1, scipy.special.expit(x @ random.normal(0, 0.3, 14)))
    model = tal.Model(nn.Linear(14, 1, bias=False), tal.Bernoulli())

    def by_statsmodels() -> float:
        from statsmodels.api import Logit

        return Logit(y, x).fit(disp=False).bse[0]

    return {"torchal": lambda: first_error(tal.fit(model, x, y)), "statsmodels": by_statsmodels}


def softmax(rows: int, random: Random) -> Jobs:
    x = random.standard_normal((rows, 9))
    y = (x @ random.normal(0, 0.4, (9, 7)) + random.gumbel(size=(rows, 7))).argmax(1)
    model = tal.Model(nn.Linear(9, 7, bias=False), tal.Categorical())

    def by_torchal() -> float:
        fit = tal.fit(model, x, y)
        contrast = fit.derive(lambda p: p["weight"][1, 0] - p["weight"][0, 0], method="wald")
        return float(contrast.stderr)

    def by_statsmodels() -> float:
        from statsmodels.api import MNLogit

        return MNLogit(y, x).fit(disp=False).bse[0, 0]

    return {"torchal": by_torchal, "statsmodels": by_statsmodels}


def network(rows: int, random: Random) -> Jobs:
    """Each searches from the module's own start alone."""
    module = nn.Sequential(nn.Linear(2, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    x = random.uniform(-2, 2, (rows, 2))
    y = random.normal(np.sin(x[:, 0]) * x[:, 1], 0.2)
    start = nn.utils.parameters_to_vector(module.parameters()).detach().numpy()

    def hidden(theta: np.ndarray) -> np.ndarray:
        return np.tanh(x @ theta[:14].reshape(7, 2).T + theta[14:21])

    def residuals(theta: np.ndarray) -> np.ndarray:
        return np.concatenate([(hidden(theta) @ theta[21:28] + theta[28] - y) / 0.2, theta / 3])

    def jacobian(theta: np.ndarray) -> np.ndarray:
        units = hidden(theta)
        slope = (1 - units**2) * theta[21:28]
        weights = (slope[:, :, None] * x[:, None]).reshape(rows, 14)
        data = np.hstack([weights, slope, units, np.ones((rows, 1))])
        return np.vstack([data / 0.2, np.eye(29) / 3])

    model = tal.Model(module, tal.Gaussian(sd=0.2), prior_sd=3.0)
    return {
        "torchal": lambda: tal.fit(model, x, y, restarts=0).objective,
        "SciPy least_squares": lambda: (
            scipy.optimize.least_squares(residuals, start, jacobian, method="lm").cost
        ),
    }


def diagnostics(rows: int, random: Random) -> Jobs:
    """A Poisson fit with its summary, a band and studentised residuals."""
    x = random.standard_normal((rows, 5))
    y = random.poisson(np.exp(x @ random.normal(0, 0.3, 5)))
    model = tal.Model(nn.Linear(5, 1, bias=False), tal.Poisson())

    def by_torchal() -> float:
        fit = tal.fit(model, x, y)
        str(fit.summary()), fit.residuals
        return float(fit.band(x).high[0])

    def by_statsmodels() -> float:
        from statsmodels.api import GLM, families

        fit = GLM(y, x, families.Poisson()).fit()
        str(fit.summary()), fit.get_influence().resid_studentized
        return fit.get_prediction(x).conf_int()[0, 1]

    return {"torchal": by_torchal, "statsmodels": by_statsmodels}


def picture(rows: int, random: Random) -> Jobs:
    """The peer draws the points, the curve and the residuals, but no band."""
    day, size = growth_data(rows, random)
    fit = tal.fit(growth_model(), day, size)

    def by_torchal() -> None:
        figure = Figure()
        tal.plot.fit(fit, figure.subplots(2))
        figure.savefig(io.BytesIO())

    def by_hand() -> None:
        figure, grid = Figure(), np.linspace(0, 30, 200)
        above, below = figure.subplots(2)
        above.plot(day, size, "o", grid, growth(grid))
        below.plot(day, size - growth(day), "o")
        figure.savefig(io.BytesIO())

    return {"torchal": by_torchal, "matplotlib by hand": by_hand}


def information(rows: int, random: Random) -> Jobs:
    module = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 1)).double()
    x = torch.from_numpy(random.standard_normal((rows, 6)))
    model = tal.Model(module, tal.Gaussian(sd=1.0))

    def output(parameters: dict[str, Tensor], row: Tensor) -> Tensor:
        return torch.func.functional_call(module, parameters, row)[0]

    def by_hand() -> float:
        parameters = {name: value.detach() for name, value in module.named_parameters()}
        slopes = torch.vmap(torch.func.grad(output), (None, 0))(parameters, x)
        jacobian = torch.cat([slope.flatten(1) for slope in slopes.values()], 1)
        return float((jacobian.T @ jacobian / rows).trace())

    return {"torchal": lambda: float(tal.fisher(model, x).trace()), "torch.func by hand": by_hand}


ERROR = "a standard error"
FEATURES = [
    Feature("`fit`, a formula", "rows", (30, 200_000), formula, ERROR),
    Feature("`fit`, a named curve", "rows", (30, 200_000), named_curve, ERROR),
    Feature("`fit`, a response surface", "rows", (40, 200_000), surface, ERROR),
    Feature("`fit`, logistic", "rows", (300, 200_000), logistic, ERROR),
    Feature("`fit`, 7 classes", "rows", (500, 50_000), softmax, ERROR),
    Feature("`fit`, a 2-7-1 network", "rows", (200, 20_000), network, "the objective"),
    Feature("`fit` with diagnostics", "rows", (100, 200_000), diagnostics, "a band's top"),
    Feature("`plot.fit`", "rows", (30, 200_000), picture),
    Feature("`fisher`, a 6-24-1 network", "rows", (100, 200_000), information, "the trace"),
]
