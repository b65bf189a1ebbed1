"""Population designs, against PopED's figures for warfarin and against dense algebra."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.linalg import block_diag
from torch import nn

import torchal as tal
from torchal.errors import DesignError, TooFewRunsError

ORAL = "conc ~ {}*KA/(V*KA - CL)*(exp(-CL/V*time) - exp(-KA*time))"
MEANS = {"CL": 0.15, "V": 8, "KA": 1}
VARIANCES = {"CL": 0.07, "V": 0.02, "KA": 0.6}
WARFARIN = tal.Model(
    tal.Formula(ORAL.format(70), MEANS),
    tal.Gaussian(sd=0.1, power=1, floor=5),
    positive=list(MEANS),
    random={name: variance**0.5 for name, variance in VARIANCES.items()},
)
HOURS = tal.Box(0.01, 120)
LINE = tal.Formula("y ~ a + b*x", {"a": 0.5, "b": -1})


def dense(jacobian, covariance, slopes):
    """The information of normal responses, given their covariance's slopes in its parameters."""
    whitened = [np.linalg.solve(covariance, each) for each in slopes]
    spread = [[np.trace(a @ b) / 2 for a in whitened] for b in whitened]
    return block_diag(jacobian.T @ np.linalg.solve(covariance, jacobian), spread)


def warfarin(times):
    def curve(cl, v, ka, t=np.array(times)):  # noqa: B008
        return 70 * ka / (v * ka - cl) * (np.exp(-cl / v * t) - np.exp(-ka * t))

    means = np.array([*MEANS.values()])
    jacobian = np.stack([curve(*(means + 1e-20j * step)).imag * 1e20 for step in np.eye(3)], 1)
    slopes = [np.outer(each, each) for each in (jacobian * means).T]
    slopes += [np.diag(curve(*means) ** 2), np.eye(len(times))]
    return dense(jacobian, np.tensordot([*VARIANCES.values(), 0.01, 0.25], slopes, 1), slopes)


def schedules(plan):
    return [plan.points[plan.groups == each].squeeze(1).tolist() for each in plan.groups.unique()]


def errors(plan):
    return torch.cat([each.flatten() for each in plan.stderr.values()]).numpy()


def test_the_standard_schedule_has_popeds_errors():
    times, subjects = np.repeat([0.5, 1, 2, 6, 24, 36, 72, 120], 32), np.tile(range(32), 8)
    scored = tal.score(WARFARIN, times, HOURS, groups=subjects)
    assert list(scored.stderr)[3:] == ["var(CL)", "var(V)", "var(KA)", "var(noise)", "var(floor)"]
    percent = 100 * errors(scored) / [*MEANS.values(), *VARIANCES.values(), 0.01, 0.25]
    expected = [5.096246, 3.031164, 14.260384, 29.761226, 36.681388, 26.74864, 32.011719, 25.637971]
    np.testing.assert_allclose(percent, expected, rtol=1e-6)
    assert scored.value + 8 * math.log(256) == pytest.approx(55.39645, abs=1e-5)
    plan = tal.exact_design(WARFARIN, HOURS, n=256, groups=32, spacing=0.5, effort=0.5)
    first, *others = schedules(plan)
    assert others == [first] * 31
    assert np.diff(first).min() > 0.5 - 1e-8
    best = np.linalg.slogdet(32 * warfarin(first))[1]
    assert best > 56.7
    assert 0.8 < scored.efficiency < math.exp((55.39645 - best) / 8)


def test_the_schedule_is_the_best_of_all_on_listed_times():
    times = [0.5, 1, 2, 4, 8, 24, 48, 96]
    every = itertools.combinations(times, 5)
    best = max(every, key=lambda each: np.linalg.slogdet(warfarin(each))[1])
    plan = tal.exact_design(WARFARIN, tal.Points(times), n=5, groups=1, spacing=0.1, effort=0.3)
    assert [times[index] for index in plan.indices] == list(best)


def test_sparse_subjects_are_split_among_schedules():
    plan = tal.exact_design(WARFARIN, HOURS, groups=[2] * 5 + [3], effort=0.1)
    assert [len(each) for each in schedules(plan)] == [2] * 5 + [3]
    information = sum(map(warfarin, schedules(plan)))
    np.testing.assert_allclose(errors(plan) ** 2, np.linalg.inv(information).diagonal(), rtol=1e-6)


def test_a_dose_is_shared_within_a_subject():
    model = replace(WARFARIN, module=tal.Formula(ORAL.format("dose"), MEANS))
    space = tal.Grid(
        {"time": tal.Stepped(1, 72, 1), "dose": [20, 70]},
        constraint=lambda x: (x[:, 1] < 50) | (x[:, 0] <= 36),
    )
    options = {"shared": "dose", "spacing": {"time": 2}, "over": {"KA": (0.5, 2)}, "effort": 0.05}
    plan = tal.exact_design(model, space, n=8, groups=2, **options)
    for (dose, *others), times in (zip(*each, strict=True) for each in schedules(plan)):
        assert set(others) == {dose}
        assert np.diff(times).min() >= 2
        assert dose == 20 or times[-1] <= 36


def test_counts_and_known_variances():
    model = tal.Model(LINE, tal.Poisson(), random={"a": 0.4, "b": tal.GroupSd(0.3, "known")})
    x = np.array([0, 1, 2.0])
    rows = np.vander(x, 2, increasing=True)
    covariance = np.diag(np.exp(x - 0.5)) + rows @ np.diag([0.16, 0.09]) @ rows.T
    expected = np.linalg.inv(dense(rows, covariance, [np.ones((3, 3))])).diagonal()
    scored = tal.score(model, x, tal.Box(0, 2), groups=["a", "a", "a"])
    np.testing.assert_allclose(errors(scored) ** 2, expected)


def test_each_output_has_its_own_noise():
    model = tal.Model(nn.Linear(1, 2), tal.Gaussian([0.5, 2]), random={"bias[1]": 0.7})
    x = np.array([0, 1, 3.0])
    rows = np.hstack([np.kron(x[:, None], np.eye(2)), np.tile(np.eye(2), (3, 1))])
    slopes = [np.outer(rows[:, 3], rows[:, 3]), np.diag(rows[:, 2]), np.diag(rows[:, 3])]
    information = dense(rows, np.tensordot([0.49, 0.25, 4], slopes, 1), slopes)
    scored = tal.score(model, x, tal.Box(0, 3), groups=[0] * 3)
    np.testing.assert_allclose(errors(scored) ** 2, np.linalg.inv(information).diagonal())


def test_one_sample_cannot_tell_a_subjects_level_from_noise():
    model = tal.Model(LINE, tal.Gaussian(1), random={"a": 0.4})
    with pytest.raises(TooFewRunsError, match=r"var\(a\), var\(noise\) undetermined"):
        tal.exact_design(model, tal.Box(0, 1), n=4, groups=4, effort=0.1)
    plan = tal.exact_design(model, tal.Box(0, 1), tal.COptimal("b"), n=4, groups=4, effort=0.1)
    assert plan.stderr["b"] == pytest.approx(1.16**0.5)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"random": ["V"]}, {}, "how much V varies"),
        ({"likelihood": tal.Gaussian()}, {}, "give its sd"),
        ({"separate": ["CL"], "random": {"V": 0.1}}, {}, "separate="),
        ({}, {"groups": None}, "add groups="),
        ({}, {"group_sd": 1}, "leave group_sd out"),
        ({}, {"given": [1.0]}, "neither given nor cost"),
        ({}, {"spacing": 50}, "Only 3 new runs fit"),
    ],
)
def test_bad_input_is_named(changes, options, message):
    with pytest.raises((ValueError, DesignError), match=message):
        tal.exact_design(replace(WARFARIN, **changes), HOURS, **{"n": 8, "groups": 2} | options)
