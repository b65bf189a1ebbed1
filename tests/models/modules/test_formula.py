import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.special
import torch

import torchal as tal
from torchal.models.derivatives.function import ModuleFunction
from torchal.models.modules.operations import FUNCTIONS
from torchal.tokens import MAX_CHARACTERS


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def test_names_and_values():
    formula = tal.Formula("rate ~ Vm*conc/(K+conc)", {"K": 0.1, "Vm": 200})
    assert (formula.response, formula.input_names) == ("rate", ("conc",))
    assert {name: p.item() for name, p in formula.named_parameters()} == {"K": 0.1, "Vm": 200}
    assert list(formula.state_dict()) == ["K", "Vm"]
    for module in (formula, copy.deepcopy(formula), pickle.loads(pickle.dumps(formula))):
        assert module(column(0.1, 0.3)).tolist() == pytest.approx([100, 150])


def test_inputs_fix_the_order_and_the_rest_start_at_one():
    formula = tal.Formula("a*u + b*v", {"b": 2}, inputs=["v", "u"])
    assert formula([[10, 1]]).tolist() == [21]
    assert formula.response is None


def test_any_name_will_do():
    text = "yield = half*`dose (mg)` + lambda*Sepal.Length + forward + τ"
    formula = tal.Formula(text, {"half": 1, "lambda": 2, "forward": 3, "τ": 4})
    data = {"Sepal.Length": [1, 2], "dose (mg)": [5, 6]}
    assert formula(data).tolist() == [14, 17]
    assert tal.fisher(tal.Model(formula, tal.Gaussian()), data).diag().tolist() == [30.5, 2.5, 1, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x^2*a", -18),
        ("a^x^2", 512),
        ("a**-x*4", 0.5),
        ("x - a - 1", 0),
        ("x/a/2", 0.75),
        ("x*-a + +1", -5),
        ("1e-1*x + .5*a + 2.", 3.3),
        ("2^x*a", 16),
        ("pi*a + x", 2 * math.pi + 3),
        ("(x > a + 1) + 2*(x >= a + 1) + 4*(x != a) + 8*(x == a)", 6),
        ("where(x < a, 1, a) + min(x, a) + max(x, 5)", 9),
        ("x \N{MINUS SIGN} 2\N{MULTIPLICATION SIGN}a", -1),
    ],
)
def test_arithmetic(text, expected):
    assert tal.Formula(text, {"a": 2})(column(3)).item() == pytest.approx(expected)


@pytest.mark.parametrize("name", [name for name, f in FUNCTIONS.items() if f.operands == 1])
def test_functions_and_their_derivatives(name):
    spelling = {"ln": "log", "lgamma": "gammaln", "sigmoid": "expit", "pnorm": "ndtr"}
    known = spelling.get(name, name)
    reference = getattr(np, known, None) or getattr(math, known, None)
    reference = np.vectorize(reference or getattr(scipy.special, known))
    x = column(0.002, 0.4, 1.6)
    function = ModuleFunction(tal.Formula(f"{name}(a*x)", {"a": 0.4}), x)
    outputs, jacobian = function.jacobian(function.start[None], x[None])
    np.testing.assert_allclose(outputs[0], reference(0.4 * x.numpy()), rtol=1e-13)
    slope = (reference(0.40001 * x.numpy()) - reference(0.39999 * x.numpy())) / 2e-5
    np.testing.assert_allclose(jacobian[0, ..., 0], slope, rtol=1e-5)
    assert function._unrolled is not None


HILLS = [
    "low + (high - low)/(1 + (x/K)^h)",
    "high + (low - high)/(1 + (K/x)^h)",
    "low + (high - low)/(1 + exp(h*(log(x) - log(K))))",
    "low + (high - low)/(1 + 10^((log10(x) - log10(K))*h))",
    "low + (high - low)*sigmoid(h*log(K/x))",
    "high + (low - high)*x^h/(K^h + x^h)",
    "low + (high - low)*K^h/(K^h + x^h)",
    "high + (low - high)*(x/K)^h/(1 + (x/K)^h)",
]


@pytest.mark.parametrize("slope", [0.3, 0.8, 1.0, 1.5, -0.8])
@pytest.mark.parametrize("text", HILLS)
def test_dose_zero_gives_the_limit_however_the_curve_is_written(text, slope):
    x = column(0, 0.5, 4)
    function = ModuleFunction(tal.Formula(text, {"low": 1, "high": 9, "K": 2, "h": slope}), x)
    share = np.array([slope > 0, *(1 / (1 + (np.array([0.5, 4]) / 2) ** slope))])
    bend = 8 * share * (1 - share)
    expected = np.stack([1 - share, share, bend * slope / 2, -bend * np.log([1, 0.25, 2])], axis=1)
    assert function._unrolled is not None
    for way in (function._unrolled, function._looped):
        outputs, jacobian = way.jacobian(function.start[None], x[None])
        np.testing.assert_allclose(outputs[0, :, 0], 1 + 8 * share)
        np.testing.assert_allclose(jacobian[0, :, 0], expected, atol=1e-13)


def test_an_undefined_formula_is_not_hidden():
    model = tal.Model(tal.Formula("a*log(b*x)", {"a": 1, "b": 1}), tal.Gaussian())
    with pytest.raises(ValueError, match="output is NaN in row 1"):
        tal.fisher(model, [1, -1, 2])
    with pytest.raises(ValueError, match="output is infinite in row 0"):
        tal.fisher(model, [0, 1, 2])


def test_ryegrass_with_its_controls(reference_data):
    data = pd.read_csv(reference_data / "classic" / "ryegrass.csv")
    formula = tal.Formula("rootl ~ c+(d-c)/(1+(conc/e)**b)", {"b": 0.5, "c": 0, "d": 8, "e": 1})
    fit = tal.fit(tal.Model(formula, tal.Gaussian()), data, data["rootl"], restarts=0)
    found = [float(value) for value in fit.parameters.values()]
    assert found == pytest.approx([2.98222, 0.48141, 7.79296, 3.05795], rel=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at its end"),
        ("y ~ a*", "at its end"),
        ("y ~ a x", r"'x' \(character 7\).*operator"),
        ("y ~ 2x + a", "operator"),
        ("y ~ (a + x", r"or '\)'"),
        ("y ~ a(x + 1)", "no such function"),
        ("y ~ exp(a, x)", "takes 1 argument"),
        ("y ~ a*x[0]", r"'\['"),
        ("y ~ a*x; 1", "';'"),
        ("y ~ a*1e999*x", "too large"),
        ("y ~ 0 < x < a", "a < b < c"),
        ("log(y) ~ a*x", "must be one name"),
        ("y ~ a*x*y", "both sides"),
        ("y ~ b*x", r"starting value for \['a'\]"),
        ("y ~ a", "are parameters"),
        ("(" * 500 + "a*x" + ")" * 500, "nested more than 100"),
        ("-" * 5000 + "a*x", "nested more than 100"),
        ("a" + "+x" * MAX_CHARACTERS, "limit is 10,000"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_formulas(text, message):
    with pytest.raises(ValueError, match=message):
        tal.Formula(text, {"a": 1})


@pytest.mark.parametrize("value", [math.nan, "1", None, [1, 2]])
def test_bad_starts(value):
    with pytest.raises(ValueError, match="not a valid start"):
        tal.Formula("a*x", {"a": value})


@pytest.mark.parametrize("wrap", ["{}", "I({})", "C({})", "{{{}}}", "exp({})"])
def test_text_never_runs(wrap, tmp_path):
    text = "y ~ a + x + " + wrap.format(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="cannot be read"):
        tal.Formula(text, {"a": 1})
    with pytest.raises(ValueError, match="cannot be read"):
        tal.ResponseSurface(text)
    assert not list(tmp_path.iterdir())


def test_the_longest_formula_works():
    count = MAX_CHARACTERS // 2 - 1
    model = tal.Model(tal.Formula("x" + "+a" * count, {"a": 1}), tal.Gaussian())
    assert tal.fisher(model, [1, 2]).item() == count**2
