"""Parameters that are free in each group."""

import numpy as np
import pytest
import torch

import torchal as tal


def test_two_herbicides_have_rs_potency_ratio(lab, answers):
    table = lab("S.alba")
    model = tal.Model(tal.FourParameterLogistic(), tal.Gaussian(), separate=["EC50", "slope"])
    fit = tal.fit(model, table.Dose, table.DryMatter, groups=table.Herbicide)
    ratio, _, *limits = map(float, fit.ratio("EC50", "Bentazone", "Glyphosate"))
    assert [ratio, *limits] == pytest.approx(answers["groups_S.alba"]["potency_ratio"], rel=2e-3)
    assert float(fit.stderr["slope[Bentazone]"]) == pytest.approx(1.01637, rel=1e-4)
    residuals = torch.tensor(table.DryMatter) - fit.predict(fit.x, groups=fit.groups)
    assert float(residuals.square().sum()) == pytest.approx(8.51139896)
    with pytest.raises(ValueError, match="say which with groups="):
        fit.predict([1.0])
    with pytest.raises(ValueError, match="no group 'Water'"):
        fit.band([1.0], groups="Water")


def test_compounds_of_very_different_potency_are_all_found():
    potencies, dose = np.geomspace(1e-3, 1e3, 12), np.geomspace(1e-5, 1e5, 21)
    y = 100 / (1 + (dose / potencies[:, None]) ** 2) + np.random.default_rng(0).normal(
        0, 2, (12, 21)
    )
    model = tal.Model(tal.FourParameterLogistic(), tal.Gaussian(), separate="EC50")
    fit = tal.fit(model, np.tile(dose, 12), y.ravel(), groups=np.arange(12).repeat(21))
    found = [float(fit.parameters[f"EC50[{group}]"]) for group in range(12)]
    assert found == pytest.approx(potencies, rel=0.15)


def test_a_vector_that_is_separate_gives_each_group_its_own_fit():
    x, y = np.tile([0.0, 1, 2, 4], 2), np.array([1, 2, 2.5, 5, 3, 1, 0, -4])
    model = tal.Model(tal.Polynomial(1), tal.Gaussian(), separate=["coefficients"])
    fit = tal.fit(model, x, y, groups=list("aaaabbbb"))
    np.testing.assert_allclose(fit.parameters["coefficients[b]"], np.polyfit(x[4:], y[4:], 1)[::-1])


@pytest.mark.parametrize("setting", ["separate", "random"])
@pytest.mark.parametrize(
    "call",
    [
        tal.optimal_design,
        lambda model, space: tal.exact_design(model, space, n=4),
        lambda model, space: tal.score(model, [1.0, 5.0], space),
        lambda model, space: tal.Trainer(model, population=space, budget=4),
    ],
)
def test_calls_that_know_no_groups_refuse_them(call, setting):
    model = tal.Model(tal.MichaelisMenten(), tal.Gaussian(), **{setting: ["K"]})
    with pytest.raises(ValueError, match=rf"{setting}=\['K'\], which is for fit"):
        call(model, tal.Box(0, 5))


def test_a_ratio_of_uncertain_sign_has_fiellers_limits():
    model = tal.Model(tal.Formula("y ~ a*x", {"a": 1}), tal.Gaussian(1), separate=["a"])
    fit = tal.fit(model, [1, 1], [0.5, 10], groups=["faint", "clear"])
    roots = np.roots([100 - 1.96**2, -10, 0.25 - 1.96**2])
    assert list(map(float, fit.ratio("a", "faint", "clear")[2:])) == pytest.approx(
        sorted(roots), rel=1e-3
    )
    assert list(map(float, fit.ratio("a", "clear", "faint")[2:])) == [-np.inf, np.inf]
