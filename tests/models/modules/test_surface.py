import pickle

import formulaic
import numpy as np
import pandas as pd
import pytest
import torch

import torchal as tal

LEVELS = {"kind": ["p", "q", "r"], "batch": [1, 2]}


@pytest.fixture
def data():
    generator = np.random.default_rng(0)
    columns = {name: generator.choice(labels, 40) for name, labels in LEVELS.items()}
    return pd.DataFrame({"b": generator.random(40), "a": generator.random(40), **columns})


def names(module):
    return [name for name, _ in module.named_parameters()]


@pytest.mark.parametrize(
    "terms",
    [
        "(a + b + kind)**2 + I(a**2)",
        "0 + kind + kind:a",
        "kind*C(batch) - 1",
        "kind:C(batch) + log(a):b",
        "a*b*kind - a:b:kind",
    ],
)
def test_the_information_is_that_of_the_model_matrix(terms, data):
    surface = tal.ResponseSurface(terms, levels={k: v for k, v in LEVELS.items() if k in terms})
    matrix = formulaic.model_matrix(terms, data).to_numpy()
    found = tal.fisher(tal.Model(pickle.loads(pickle.dumps(surface)), tal.Gaussian()), data)
    np.testing.assert_allclose(found, matrix.T @ matrix / 40, atol=1e-14)


def test_a_full_quadratic_from_names(data):
    surface = tal.ResponseSurface(["a", "b", "batch"], levels={"batch": [2, 1]})
    assert surface.input_names == ("a", "b", "batch")
    y = 1 + 2 * data.a**2 - 3 * data.b * (data.batch == 1)
    fit = tal.fit(tal.Model(surface, tal.Gaussian(0.1)), data, y)
    expected = dict.fromkeys(["a", "b", "batch[T.1]", "b**2", "a:b", "a:batch[T.1]"], 0)
    expected |= {"Intercept": 1, "a**2": 2, "b:batch[T.1]": -3}
    assert {k: float(v) for k, v in fit.parameters.items()} == pytest.approx(expected, abs=1e-10)


def test_warpbreaks(reference_data):
    data = pd.read_csv(reference_data / "classic" / "warpbreaks.csv")
    levels = {"wool": ["A", "B"], "tension": ["L", "M", "H"]}
    surface = tal.ResponseSurface("breaks ~ wool + tension", levels=levels)
    fit = tal.fit(tal.Model(surface, tal.Poisson()), data, data[surface.response])
    assert list(fit.parameters) == ["Intercept", "wool[T.B]", "tension[T.M]", "tension[T.H]"]
    found = [float(value) for value in fit.parameters.values()]
    assert found == pytest.approx([3.69196, -0.20599, -0.32132, -0.51849], abs=1e-5)


def test_a_power_of_one_input_is_a_power_and_names_are_text():
    surface = tal.ResponseSurface("yield ~ `1/0 (mg)` + x^2")
    assert names(surface) == ["Intercept", "1/0 (mg)", "x**2"]
    assert tal.fisher(tal.Model(surface, tal.Gaussian()), [[2, 3]])[0].tolist() == [1, 2, 9]


def test_a_label_that_reads_as_a_number_is_never_taken_for_an_index():
    surface = tal.ResponseSurface("lot", levels={"lot": ["1", "2", "old"]})
    rows = tal.Model(surface, tal.Gaussian()).rows({"lot": [1, "1", 2, "old"]})
    assert rows.flatten().tolist() == [1, 1, 2, 3]


def test_labels_and_codes():
    model = tal.Model(tal.ResponseSurface("a + kind + batch", levels=LEVELS), tal.Gaussian())
    for rows in ([[0.5, "r", 2]], [[0.5, 2, 2]], {"batch": [2], "kind": ["r"], "a": [0.5]}):
        assert model.rows(rows).tolist() == [[0.5, 2, 2]]
    with pytest.raises(ValueError, match=r"x\['kind'\] holds 'R' in row 1.*\['p', 'q', 'r'\]"):
        model.rows([[0, "p", 1], [0, "R", 1]])
    with pytest.raises(ValueError, match=r"x\['batch'\] holds 0.0 in row 0"):
        model.rows(torch.zeros(1, 3))
    with pytest.raises(ValueError, match="holds 1 in row 0"):
        model.rows({"a": [0], "kind": [1], "batch": [1]})
    assert model.module(torch.tensor([[0, 0.5, 1]])).isnan()


@pytest.mark.parametrize(
    ("terms", "levels", "message"),
    [
        ("a + (b - 1)**2", None, r"inside I\(\)"),
        ("2*a", None, r"inside I\(\)"),
        ("a/b", None, r"inside I\(\)"),
        ("a b", None, "cannot be read"),
        ("y ~ 1", None, "no input"),
        ("y ~ a + y", None, "both sides"),
        ("C(kind)", None, "list the categories"),
        ("log(kind)", {"kind": [1, 2]}, "no arithmetic"),
        ("a + Kind", {"kind": [1, 2]}, "check its spelling"),
        ("kind", {"kind": ["p", "p"]}, "each once"),
        ("kind", {"kind": "pq"}, "list two or more"),
        ("*".join("abcdefghijklmnopqrstuvwxyz"), None, "20,000 products"),
        ("(a + b)**99", None, "20,000 products"),
        ("a:b", {"a": range(100), "b": range(100)}, "2,000 columns"),
        (":".join("abcdefg"), dict.fromkeys("abcdefg", (0, 1)), "6 categorical"),
        ([f"x{i}" for i in range(100)], None, "2,000 columns"),
    ],
)
def test_bad_surfaces(terms, levels, message):
    with pytest.raises(ValueError, match=message):
        tal.ResponseSurface(terms, levels=levels)
