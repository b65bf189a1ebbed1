import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torchal as tal
from torchal.models.arrays import as_device, as_rows
from torchal.models.model import BoundModel


def plane(**settings):
    return tal.Model(tal.Formula("a*u + b*v", {"a": 1, "b": 2}), tal.Gaussian(0.5), **settings)


def bind(model, width=2):
    return BoundModel(model, torch.ones(3, width, dtype=torch.float64))


def test_a_polynomials_information_is_its_moments_over_the_variance():
    x = np.linspace(-1, 2, 300_000)  # several tiles
    found = tal.fisher(tal.Model(tal.Polynomial(3), tal.Gaussian(0.3), prior_sd=0.1), x)
    moments = [[np.mean(x ** (i + j)) for j in range(4)] for i in range(4)]
    np.testing.assert_allclose(found, np.array(moments) / 0.09, rtol=1e-11)


def test_a_perceptrons_information_follows_its_named_parameters():
    module, x = tal.SigmoidPerceptron(2), np.linspace(-3, 3, 11)[:, None]
    amplitude, weight, bias = (p.detach().numpy().ravel() for p in module.parameters())
    unit = 1 / (1 + np.exp(-(x * weight + bias)))
    slope = amplitude * unit * (1 - unit)
    jacobian = np.hstack([unit, slope * x, slope])
    found = tal.fisher(tal.Model(module, tal.Gaussian()), x)
    np.testing.assert_allclose(found, jacobian.T @ jacobian / 11, rtol=1e-12)


def test_outputs_are_not_summed():
    x = np.array([[1.0, 2], [3, -1]])
    found = tal.fisher(tal.Model(nn.Linear(2, 3, bias=False), tal.Gaussian(2.0)), x)
    np.testing.assert_allclose(found, np.kron(np.eye(3), x.T @ x / 2) / 4)


def test_information_survives_a_large_logit():
    found = tal.fisher(tal.Model(tal.Formula("a*x", {"a": 37}), tal.Bernoulli()), [1])
    assert found.item() == pytest.approx(math.exp(-37), rel=1e-12, abs=0)


def test_frozen_parameters_get_no_column():
    model = plane(frozen="a")
    assert tal.fisher(model, [[1, 3]]).tolist() == [[36]]
    assert model.module.a.requires_grad


@pytest.mark.parametrize("table", [dict, pd.DataFrame])
def test_columns_are_matched_by_name(table):
    data = table({"note": ["first", None], "v": [3, 4], "u": [1, 2]})
    assert plane().rows(data).tolist() == bind(plane()).rows(data).tolist() == [[1, 3], [2, 4]]
    with pytest.raises(ValueError, match=r"no column named 'v'; its columns are \['u', 'V'\]"):
        plane().rows(table({"u": [1], "V": [2]}))
    with pytest.raises(ValueError, match=r"x\['v'\].*'<LOD' in row 1"):
        plane().rows(table({"u": [1, 2], "v": [2, "<LOD"]}))


def test_columns_without_names_go_by_position():
    assert plane().rows(pd.DataFrame(np.array([[1, 2]]))).tolist() == [[1, 2]]
    unnamed = tal.Model(nn.Linear(2, 1), tal.Gaussian())
    assert unnamed.rows(pd.DataFrame({"v": [1], "u": [2]})).tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"takes 2 input\(s\) a row, \['u', 'v'\]"):
        plane().rows([1, 2, 3])
    with pytest.raises(ValueError, match="several columns named 'u'"):
        plane().rows(pd.DataFrame([[1, 2, 3]], columns=["u", "v", "u"]))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "empty"),
        (3.0, "single number"),
        ([1, math.inf], "inf in row 1"),
        ([[1, 2], [3]], "rectangular"),
        ([[1, 2], [3, "x"]], "'x' in row 1, column 1"),
        ([1, None], "nan in row 1"),
        (pd.DataFrame({"a": pd.array([1, None], dtype="Int64"), "b": [1, 2.0]}), "nan in row 1"),
        (np.ma.array([1, 2], mask=[False, True]), "nan in row 1"),
        (np.array([1j]), "complex"),
        (torch.tensor([1j]), "complex"),
        (np.array([1], dtype="timedelta64[h]"), "durations"),
        ({"a": [1], "b": [1, 2]}, "one length"),
    ],
)
def test_bad_inputs(values, message):
    with pytest.raises(ValueError, match=message):
        as_rows(values, "x")


def test_limits_come_from_the_model_and_from_submodules():
    assert not bind(plane()).is_bounded
    module = nn.Sequential(nn.Linear(2, 1, bias=False), tal.MichaelisMenten())
    bound = bind(
        tal.Model(module, tal.Gaussian(), bounds={"0.weight": ([-1, -2], None), "1.K": (-5, 5)})
    )
    assert bound.is_bounded
    assert bound.lower.tolist() == [-1, -2, -math.inf, 0]
    assert bound.upper.tolist() == [math.inf, math.inf, math.inf, 5]
    assert bound.positive.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bounds": {"c": (0, 1)}}, r"bounds names 'c'.*\['a', 'b'\]"),
        ({"positive": ["c"]}, "positive names 'c'"),
        ({"frozen": ["a", "b"]}, "no trainable parameters"),
        ({"bounds": {"a": 3}}, r"give \(low, high\)"),
        ({"bounds": {"a": (1, 1)}}, "leaves no room"),
        ({"bounds": {"a": (math.nan, 2)}}, "leaves no room"),
        ({"bounds": {"b": (0, 1)}}, "b starts at 2, but must be between 0 and 1"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        bind(plane(**settings))


@pytest.mark.parametrize("name", ["mps", "xla", "hpu", "meta", "cuda:99", "gpu"])
def test_a_device_that_cannot_compute_in_float64_is_refused_briefly(name):
    with pytest.raises(ValueError, match=f"device='{name}' is not available here") as refusal:
        as_device(name)
    assert len(str(refusal.value)) < 350


def test_a_prior_that_is_yet_to_be_learnt_counts_as_none():
    model = tal.Model(tal.Polynomial(1), tal.Gaussian(), prior_sd="auto")
    bound = BoundModel(model, model.rows([0, 1]))
    assert (bound.learns_prior, bound.has_prior) == (True, False)
    assert not bound.prior_precision.any()
    with pytest.raises(ValueError, match="prior_sd='automatic'"):
        tal.Model(model.module, model.likelihood, prior_sd="automatic")


def test_a_module_on_mps_is_told_where_to_go():
    model = plane()
    model.module.parameters = lambda: iter([SimpleNamespace(device=torch.device("mps"))])
    with pytest.raises(ValueError, match=r"no float64.*module\.cpu\(\)"):
        tal.fisher(model, [[1, 2]])


def test_information_is_refused_where_it_would_depend_on_groups():
    with pytest.raises(ValueError, match=r"fisher cannot serve.*score\(groups=\)"):
        tal.fisher(plane(random=["a"]), [[1, 2]])


def test_tiles_leave_room_for_the_activations():
    pooled = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.Tanh(), nn.AdaptiveAvgPool2d(1))
    model = tal.Model(pooled.extend([nn.Flatten(), nn.Linear(16, 1)]), tal.Gaussian())
    bound = BoundModel(model, torch.rand(2, 1, 96, 96, dtype=torch.float64))
    for jacobian in (False, True):
        part = bound.tiles(1, 10_000, jacobian=jacobian)[1][0]
        assert 2**23 < part.stop * 2 * 16 * 96**2 <= 2**26 / 4
