import itertools

import numpy as np
import pytest

import torchal as tal
from torchal.errors import DesignError

LINE = tal.Model(tal.Polynomial(1), tal.Gaussian(1.0))


def test_runs_that_would_be_repeats_line_up_from_the_ends():
    plan = tal.exact_design(LINE, tal.Box(0, 10), n=6, spacing=0.37, effort=0.3)
    np.testing.assert_allclose(plan.points[:, 0], [0, 0.37, 0.74, 9.26, 9.63, 10], atol=1e-12)


def test_sampling_times_are_the_best_of_all_that_keep_their_distance():
    def log_volume(times):
        t = np.array(times)
        slow, fast = np.exp(-0.1 * t), np.exp(-t)
        return np.linalg.slogdet((f := np.stack([slow - fast, t * slow, t * fast])) @ f.T)[1]

    curve = tal.Formula("a*(exp(-k*t) - exp(-r*t))", {"a": 1, "k": 0.1, "r": 1})
    times = [0.25, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 11, 12, 14, 16, 24]
    allowed = (t for t in itertools.combinations(times, 6) if np.diff(t).min() >= 1.5)
    plan = tal.exact_design(tal.Model(curve, tal.Gaussian()), tal.Points(times), n=6, spacing=1.5)
    assert plan.points[:, 0].tolist() == list(max(allowed, key=log_volume))


def test_given_runs_keep_their_distance_along_a_named_input():
    model = tal.Model(tal.ResponseSurface("dose + time"), tal.Gaussian(1.0))
    space = tal.Grid({"time": tal.Stepped(0, 1, 0.1), "dose": tal.Continuous(0, 1)})
    given = {"time": [0, 1], "dose": [0, 1]}
    plan = tal.exact_design(model, space, n=4, given=given, spacing={"time": 0.2}, effort=0.1)
    assert sorted(plan.columns["time"]) == [0.2, 0.4, 0.6, 0.8]


def test_more_runs_than_fit_are_refused():
    assert tal.exact_design(LINE, tal.Box(0, 0.9), n=4, spacing=0.3, effort=0.1).n == 4
    with pytest.raises(DesignError, match="Only 4 new runs fit"):
        tal.exact_design(LINE, tal.Box(0, 0.9), n=5, spacing=0.3)


def test_distinct_settings_fill_the_widest_gaps():
    plan = tal.exact_design(LINE, tal.Box(0, 8), n=8, given=[3], distinct=5, spacing=1, effort=0.1)
    x = plan.points[:, 0].numpy()
    np.testing.assert_allclose(np.unique(x), [0, 1.5, 5.5, 8], atol=0.03)
    assert plan.efficiency == pytest.approx(np.std([3, *x]) / np.std([3, *[0] * 4, *[8] * 4]), 0.02)
    with pytest.raises(DesignError, match=r"only 3 in all.*not distinct=4"):
        tal.exact_design(LINE, tal.Box(0, 8), n=8, distinct=4, spacing=3, effort=0.1)
