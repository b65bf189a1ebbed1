import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from torch import nn

import torchal as tal
from torchal.plot.fit import fit as plot_fit

DOSES = np.repeat([0, *0.01 * 3.0 ** np.arange(8)], 3)
NOISE = np.random.default_rng(0).normal(size=len(DOSES))


def draw(fit, **options):
    figure = Figure()
    axes = plot_fit(fit, figure.subplots(2), **options)
    figure.savefig(io.BytesIO(), dpi=30)
    return axes


def test_a_dilution_series_keeps_dose_zero_and_rings_the_outlier():
    y = 100 / (1 + DOSES / 0.5) + 2 * NOISE + 30 * (np.arange(len(DOSES)) == 10)
    fit = tal.fit(tal.Model(tal.FourParameterLogistic("$dose"), tal.Gaussian()), DOSES, y)
    main, lower = draw(fit, ylabel="cost in $ or $\\oops")
    grid, curve = main.lines[0].get_data()
    assert (main.get_xscale(), grid[0], lower.get_xlabel()) == ("symlog", 0, "$dose")
    np.testing.assert_allclose(curve, fit.predict(grid))
    band, points, ring = main.collections
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(fit.band(grid).high.max())
    np.testing.assert_allclose(points.get_offsets(), np.column_stack([DOSES, y]))
    np.testing.assert_allclose(ring.get_offsets(), [[DOSES[10], y[10]]])
    np.testing.assert_allclose(lower.collections[0].get_offsets()[:, 1], fit.residuals)


def test_several_inputs_are_drawn_against_the_fitted_mean():
    x = np.column_stack([DOSES, NOISE[::-1]])
    fit = tal.fit(tal.Model(nn.Linear(2, 1), tal.Gaussian()), x, DOSES + NOISE)
    main, _ = draw(fit)
    np.testing.assert_allclose(main.collections[0].get_offsets()[:, 0], fit.predict(x))


def test_classes_get_a_curve_each():
    fit = tal.fit(tal.Model(nn.Linear(1, 3), tal.Categorical()), NOISE, np.arange(27) % 3)
    main, _ = draw(fit)
    np.testing.assert_allclose(sum(line.get_ydata() for line in main.lines), 1)
    with pytest.raises(ValueError, match="log_x needs inputs of 0 or more"):
        draw(fit, log_x=True)


def test_a_row_of_no_weight_is_marked_as_left_out():
    model = tal.Model(tal.Polynomial(1), tal.Gaussian())
    main, _ = draw(tal.fit(model, DOSES, NOISE, weights=np.arange(len(DOSES)) != 4))
    _, crosses, points = main.collections
    assert crosses.get_label() == "left out"
    assert crosses.get_offsets().tolist() == [[DOSES[4], NOISE[4]]]
    assert points.get_offsets()[:, 1].count() == len(DOSES) - 1


def test_groups_get_a_curve_each_and_censored_readings_a_mark():
    x, groups = np.tile(np.arange(5.0), 2), ["old"] * 5 + ["new"] * 5
    y = np.append(x[:5], 2 * x[:5]) + np.sin(np.arange(10)) / 4
    module = tal.Formula("y ~ a + b*x", {"a": 0, "b": 1})
    model = tal.Model(module, tal.Gaussian(limits=(0.5, None)), separate=["b"])
    axes, _ = tal.plot.fit(tal.fit(model, x, y, groups=groups), Figure().subplots(2))
    assert {"old", "new", "below its limit"} <= set(axes.get_legend_handles_labels()[1])
    assert [line.get_ydata()[-1] for line in axes.lines] == pytest.approx([4, 8], abs=0.3)
