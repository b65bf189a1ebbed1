"""The design plots show the numbers that the design reports."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import torchal as tal
from torchal.plot.design import prediction_variance, sensitivity

UNIT = tal.Gaussian(sd=1.0)


def axes():
    return Figure().subplots()


def test_the_sensitivity_curve_of_a_quadratic():
    design = tal.optimal_design(tal.Model(tal.Polynomial(2), UNIT), tal.Box(-1, 1))
    drawn = sensitivity(design, axes())
    x, y = drawn.lines[0].get_data()
    assert y == pytest.approx(1 - 1.5 * x**2 * (1 - x**2), abs=1e-6)
    assert drawn.collections[0].get_offsets().ravel().tolist() == pytest.approx([-1, 1, 0, 1, 1, 1])


def test_the_prediction_variance_of_the_lecture():
    plan = tal.score(tal.Model(tal.Polynomial(2), UNIT), [-1, 0, 1], tal.Box(-1, 1))
    x, y = prediction_variance(plan, axes()).lines[0].get_data()
    assert np.interp([0, 0.5, 0.7071], x, y) == pytest.approx([1, 0.71875, 0.625], abs=1e-4)


@pytest.mark.parametrize(
    ("terms", "space"),
    [(["a", "b"], tal.Box([-1, -1], 1)), ("y ~ 0 + (a + b + c)**2", tal.Simplex(3))],
)
def test_two_dimensions_are_a_map(terms, space):
    design = tal.optimal_design(tal.Model(tal.ResponseSurface(terms), UNIT), space)
    surface, marks = sensitivity(design, axes()).collections
    assert surface.get_array().max() == pytest.approx(1)
    assert len(marks.get_offsets()) == len(design.points)


def test_more_dimensions_are_a_profile():
    model = tal.Model(tal.ResponseSurface("y ~ a + b + c + I(c**2)"), UNIT)
    design = tal.optimal_design(model, tal.Box([-1] * 3, 1))
    x, y = sensitivity(design, axes(), along="b").lines[0].get_data()
    assert y == pytest.approx((4 + x**2) / 5, abs=1e-6)
    with pytest.raises(ValueError, match="along 'z'"):
        sensitivity(design, axes(), along="z")


def test_bins_show_their_mean_sensitivity():
    design = tal.optimal_design(tal.Model(tal.Polynomial(3), UNIT), tal.Bins(0, 1, 5))
    assert sensitivity(design, axes()).lines[0].get_ydata() == pytest.approx(1, abs=1e-6)


def test_categories_are_shown_by_their_labels():
    module = tal.ResponseSurface("y ~ x + kind", levels={"kind": ["A", "$B"]})
    space = tal.Grid({"x": tal.Continuous(0, 1), "kind": ["A", "$B"]})
    drawn = sensitivity(tal.optimal_design(tal.Model(module, UNIT), space), axes())
    assert [label.get_text() for label in drawn.get_yticklabels()] == ["A", "$B"]


def test_a_limited_mixture_names_its_own_corners():
    model = tal.Model(tal.ResponseSurface("y ~ 0 + a + b + c"), UNIT)
    drawn = sensitivity(tal.optimal_design(model, tal.Simplex(3, low=[0.1, 0.2, 0])), axes())
    assert [text.get_text() for text in drawn.texts] == ["a = 0.8", "b = 0.9", "c = 0.7"]
    assert all(drawn.viewLim.contains(*text.xy) for text in drawn.texts)


def test_the_rows_of_a_pool_are_not_joined():
    pool = tal.Points(np.random.default_rng(0).standard_normal((100, 3)))
    design = tal.optimal_design(tal.Model(tal.ResponseSurface("y ~ a + b + c"), UNIT), pool)
    assert sensitivity(design, axes()).lines[0].get_linestyle() == "None"


def test_a_singular_design_is_shown_on_the_whole_space():
    design = tal.optimal_design(
        tal.Model(tal.Polynomial(2), UNIT), tal.Box(-1, 1), tal.IOptimal([0])
    )
    assert prediction_variance(design, axes()).get_xlim() == pytest.approx((-1.1, 1.1))
