"""Fits whose answers NIST certifies or R prints."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import torch
from torch import nn

import torchal as tal
from experiments.nist import LINEAR, NONLINEAR, Regression, correct_digits, read_problem


def flat(named):
    return torch.cat([values.flatten() for values in named.values()]).numpy()


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", NONLINEAR)
def test_nist_nonlinear(reference_data, name, start):
    problem = read_problem(reference_data / "nist", name)
    model = tal.Model(Regression(NONLINEAR[name], problem.starts[start]), tal.Gaussian())
    fit = tal.fit(model, problem.x, problem.y)
    assert fit.converged
    assert fit.identified
    assert correct_digits(fit.parameters["b"], problem.estimates) >= 6
    assert correct_digits(fit.stderr["b"], problem.errors) >= (2 if name == "Lanczos1" else 4)


@pytest.mark.parametrize("start", [0, 0.3])
@pytest.mark.parametrize("name", LINEAR)
def test_nist_linear_is_within_a_digit_of_qr(reference_data, name, start):
    problem = read_problem(reference_data / "nist", name)
    rows, width = problem.x.shape
    module = nn.Linear(width, 1, bias=False)
    nn.init.constant_(module.weight, start)
    fit = tal.fit(tal.Model(module, tal.Gaussian()), problem.x, problem.y)
    q, r = np.linalg.qr(problem.x)
    estimates = scipy.linalg.solve_triangular(r, q.T @ problem.y)
    sd = np.linalg.norm(problem.y - problem.x @ estimates) / (rows - width) ** 0.5
    errors = sd * np.linalg.norm(scipy.linalg.solve_triangular(r, np.eye(width)), axis=1)
    assert fit.converged
    for found, by_qr, certified in [
        (fit.parameters, estimates, problem.estimates),
        (fit.stderr, errors, problem.errors),
    ]:
        assert correct_digits(flat(found), certified) >= correct_digits(by_qr, certified) - 1


def binomial(link):
    return "killed ~ a + b*log10_dose", {"a": 0, "b": 0}, tal.Binomial(link=link)


CLASSICS = [
    ("rate ~ Vm*conc/(K+conc)", {"Vm": 200, "K": 0.1}, tal.Gaussian()),
    ("rate ~ Vm*conc/(K+conc)", {"Vm": 1, "K": 1}, tal.Gaussian()),
    (
        "density ~ A+(B-A)/(1+exp((xmid-log(conc))/scal))",
        {"A": 0, "B": 2, "xmid": 1, "scal": 1},
        tal.Gaussian(),
    ),
    ("rootl ~ c+(d-c)/(1+(conc/e)**b)", {"b": 0.8, "c": 0, "d": 8, "e": 1}, tal.Gaussian()),
    *map(binomial, ["logit", "probit", "cloglog"]),
    ("breaks ~ i + b*B + m*M + h*H", dict.fromkeys("ibmh", 0), tal.Poisson()),
]


def classic(folder, number):
    reference = json.loads((folder / "classic" / "reference_fits.json").read_text())[number]
    table = pd.read_csv(folder / "classic" / reference["file"])
    if reference["subset"] != "all":
        column, value = reference["subset"].split("==")
        table = table[table[column].astype(str) == value]
    if "wool" in table:
        table = table.assign(B=table.wool == "B", M=table.tension == "M", H=table.tension == "H")
    formula, start, likelihood = CLASSICS[number]
    module = tal.Formula(formula, start)
    fit = tal.fit(
        tal.Model(module, likelihood), table, table[module.response], trials=table.get("n")
    )
    return fit, reference


@pytest.mark.parametrize("number", range(len(CLASSICS)))
def test_classic_fits(reference_data, number):
    fit, reference = classic(reference_data, number)
    np.testing.assert_allclose(flat(fit.parameters), reference["refit_estimate"], rtol=3e-6)
    # The probit reference stopped early: its score is 6e-5, which shows in its errors' sixth digit.
    np.testing.assert_allclose(flat(fit.stderr), reference["refit_se_expected_information"], 1e-5)
    published = reference.get("published_sigma") or reference["published_deviance"]
    assert (fit.sd or fit.deviance) == pytest.approx(published, rel=5e-4)


def test_overdispersed_counts_are_pointed_out(reference_data):
    fit, _ = classic(reference_data, 7)
    assert fit.overdispersion == pytest.approx(4.2615, rel=1e-4)  # R's quasipoisson
    assert fit.overdispersed
    assert "use sandwich errors" in " ".join(fit.summary().split())
