import numpy as np
import pandas as pd
import pytest
import torch

import torchal as tal
from torchal.models.model import BoundModel
from torchal.models.modules.curves import CURVES

X = np.array([0, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16] * 2)

# The textbook curve, and each parameter's value and its powers of the units of x and of y.
TRUTHS = {
    "michaelis-menten": (lambda x, a, k: a * x / (k + x), [(7, 0, 1), (1.5, 1, 0)]),
    "emax": (lambda x, a, b, k: a + b * x / (k + x), [(2, 0, 1), (-5, 0, 1), (0.7, 1, 0)]),
    "four-parameter-logistic": (
        lambda x, a, b, k, h: b + (a - b) / (1 + (x / k) ** h),
        [(1, 0, 1), (9, 0, 1), (1.2, 1, 0), (0.8, 0, 0)],
    ),
    "exponential-decay": (
        lambda x, a, b, k: a + b * np.exp(-k * x),
        [(1, 0, 1), (6, 0, 1), (0.6, -1, 0)],
    ),
    "one-compartment": (
        lambda x, a, e, v: a / (v * (a - e)) * (np.exp(-e * x) - np.exp(-a * x)),
        [(1.7, -1, 0), (0.2, -1, 0), (0.3, 0, -1)],
    ),
}


def estimates(fit):
    return [float(value) for value in fit.parameters.values()]


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1), (1e-9, 1e9), (1e9, 1e-9)])
@pytest.mark.parametrize("name", CURVES)
def test_a_curve_fits_without_guesses_in_any_units(name, x_unit, y_unit):
    curve, parameters = TRUTHS[name]
    truth = [value * x_unit**i * y_unit**j for value, i, j in parameters]
    model = tal.Model(CURVES[name](), tal.Gaussian())
    fit = tal.fit(model, X * x_unit, curve(X * x_unit, *truth), restarts=0)
    np.testing.assert_allclose(estimates(fit), truth, rtol=1e-7)


@pytest.mark.parametrize("name", CURVES)
def test_starts_are_found_for_many_data_sets_and_skip_missing_responses(name):
    curve, parameters = TRUTHS[name]
    truth = np.array([value for value, _, _ in parameters])
    x = torch.tensor(np.tile(X, 20))[None, :, None]
    y = torch.tensor(curve(x.numpy(), *truth)).repeat(40, 1, 1)
    y[1, ::4] = torch.nan
    y[2] = torch.nan
    model = tal.Model(CURVES[name](), tal.Gaussian())
    with torch.device("meta"):
        bound = BoundModel(model, x[0])
        starts = bound.data_start(x, y)
    np.testing.assert_allclose(starts[[0, 1, -1]], [truth] * 3, rtol=0.5)
    assert bound.limits.contain(starts).all()
    assert bound._unrolled is not None


@pytest.mark.parametrize("name", CURVES)
def test_dose_zero_alone_is_harmless(name):
    x = torch.zeros(1, 3, 1, dtype=torch.float64)
    model = tal.Model(CURVES[name](), tal.Gaussian())
    assert tal.fisher(model, x[0]).isfinite().all()
    assert BoundModel(model, x[0]).data_start(x, x + 1).isfinite().all()


def test_frozen_parameters_are_held_and_bounds_kept_while_starting():
    x = torch.tensor(X)[None, :, None]
    y = 100 / (1 + x / 2)
    curve = tal.FourParameterLogistic(E0=100, Einf=0, slope=1)
    model = tal.Model(curve, tal.Gaussian(), frozen=["E0", "Einf", "slope"])
    assert BoundModel(model, x[0]).data_start(x, y).item() == pytest.approx(2, rel=0.15)
    model = tal.Model(curve, tal.Gaussian(), frozen=["E0", "slope"], bounds={"EC50": (0.5, 1.5)})
    assert BoundModel(model, x[0]).data_start(x, y)[0, 1] == 1.5


def test_one_compartment_with_equal_rates_and_a_dose_column():
    curve = tal.OneCompartment("t", dose="mg", ka=0.5, ke=0.5, V=2)
    data = {"mg": np.full(len(X), 4.0), "t": X}
    value = X * np.exp(-0.5 * X)
    np.testing.assert_allclose(curve(data).detach(), value)
    np.testing.assert_allclose(tal.OneCompartment(dose=4, ka=0.5, ke=0.5, V=2)(X).detach(), value)
    jacobian = np.stack([value * (2 - X / 2), -value * X / 2, -value / 2], axis=1)
    found = tal.fisher(tal.Model(curve, tal.Gaussian()), data)
    np.testing.assert_allclose(found, jacobian.T @ jacobian / len(X))


def test_one_compartment_keeps_the_order_of_the_guessed_rates():
    y = TRUTHS["one-compartment"][0](X, 0.2, 1.7, 0.3)
    fit = tal.fit(tal.Model(tal.OneCompartment(ka=1, ke=2), tal.Gaussian()), X, y, restarts=0)
    assert estimates(fit) == pytest.approx([0.2, 1.7, 0.3])


@pytest.mark.parametrize(
    ("curve", "file", "rows", "response", "published"),
    [
        (tal.MichaelisMenten, "Puromycin", "state == 'treated'", "rate", [212.68374, 0.0641213]),
        (
            tal.FourParameterLogistic,
            "ryegrass",
            "conc >= 0",
            "rootl",
            [7.79296, 0.48141, 3.05795, 2.98222],
        ),
        (
            tal.FourParameterLogistic,
            "DNase",
            "Run == 1",
            "density",
            [-0.0078972, 2.377239, np.exp(1.507403), 1 / 1.062579],
        ),
    ],
)
def test_published_fits(curve, file, rows, response, published, reference_data):
    data = pd.read_csv(reference_data / "classic" / f"{file}.csv").query(rows)
    fit = tal.fit(tal.Model(curve("conc"), tal.Gaussian()), data, data[response])
    assert estimates(fit) == pytest.approx(published, rel=2e-5)


def test_bad_guesses():
    with pytest.raises(ValueError, match=r"no parameter 'Km'.*\['Vm', 'K'\]"):
        tal.MichaelisMenten(Km=1)
    with pytest.raises(ValueError, match="slope=-1"):
        tal.FourParameterLogistic(slope=-1)
    with pytest.raises(ValueError, match="by keyword"):
        tal.MichaelisMenten(200)
    with pytest.raises(ValueError, match=r"\['rate'\] are in both"):
        tal.ExponentialDecay("rate")
